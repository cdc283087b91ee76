PYTHON ?= python3
SGLANG_PYTHON ?= python3.12
DEMO_OUTPUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)
BIN := .venv/bin
SGLANG_BIN := .venv-sglang/bin
EXTRAS := dev,bench,tensorboard,wandb
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*)

.PHONY: install install-sglang demo test test-gpu test-sglang test-install soak lint

install: .venv/.installed
install-sglang: .venv-sglang/.installed

.venv/.installed: $(BUILD_INPUTS)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --editable '.[$(EXTRAS)]'
	touch $@

# SGLang needs an older Python, and pins its own torch and transformers.
.venv-sglang/.installed: $(BUILD_INPUTS)
	test -x $(SGLANG_BIN)/python || $(SGLANG_PYTHON) -m venv .venv-sglang
	$(SGLANG_BIN)/pip install --quiet $(PIP_OPTIONS) --editable '.[$(EXTRAS),sglang]'
	touch $@

demo: install
	$(BIN)/pointrft demo --output $(DEMO_OUTPUT)

test: install
	$(BIN)/pytest --numprocesses 2

test-gpu: install
	$(BIN)/pytest --gpu tests/kernels tests/gpu

test-sglang: install-sglang
	$(SGLANG_BIN)/pytest -m 'sglang and not soak'

test-install: install
	$(BIN)/pytest -m install

soak: install install-sglang
	$(BIN)/pytest -m 'soak and not sglang'
	$(SGLANG_BIN)/pytest -m 'soak and sglang'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
