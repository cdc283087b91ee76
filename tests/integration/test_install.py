"""The package as users install it, run outside the checkout. Its dependencies come from this environment."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, build_child_environment


def run_command(*command, cwd):
    environment = build_child_environment(PYTHONPATH="", CFLAGS="-g0", CXXFLAGS="-g0")
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


def install_and_run_the_demo(source, directory, *settings):
    venv.create(directory / "env")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory / "env"}))
    python = directory / "env" / "bin" / "python"
    run_command(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source, cwd=directory
    )
    # A directory named in a .pth file has its own .pth files ignored, so the editable install stays out.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    script = "import importlib.util, sys; print(*(importlib.util.find_spec(n).origin for n in sys.argv[1:]))"
    paths = run_command(python, "-c", script, "pointrft", "pointrft_kernels", cwd=directory).split()
    assert [path.startswith(str(packages)) for path in paths] == [True, True]
    run_command(python.with_name("pointrft"), "demo", "--output", "demo", *settings, cwd=directory)
    run_command(python.with_name("pointrft"), "report", "demo", cwd=directory)
    assert len(list((directory / "demo" / "pictures").glob("*.png"))) == 8
    assert (directory / "demo" / "report.html").exists()
    return json.loads((directory / "demo" / "summary.json").read_text())


@pytest.mark.install
def test_a_wheel_built_from_the_sdist_runs_a_short_demo(tmp_path):
    run_command(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    settings = "train.steps=2", "data.train_rows=64", "data.val_rows=8", "data.max_response_tokens=64"
    summary = install_and_run_the_demo(next(tmp_path.glob("*.whl")), tmp_path, *settings)
    assert all(set(summary[model]) == {"accuracy", "format"} for model in ("base", "sft", "rft"))


@pytest.mark.soak
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_an_install_from_a_git_url_runs_the_whole_demo(tmp_path, model_type):
    summary = install_and_run_the_demo(f"git+{ROOT.as_uri()}", tmp_path, f"--model-type={model_type}")
    assert summary["base"]["accuracy"] < 0.05 and summary["rft_blank_image"]["accuracy"] < 0.2
    assert summary["rft"]["accuracy"] >= max(0.9, summary["sft"]["accuracy"] + 0.05)
    assert summary["rft"]["format"] >= 0.98
