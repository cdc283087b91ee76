"""transformers on an export alone, as docs/serving.md shows, against `pointrft eval`."""

import re
import shutil

import pytest

from pointrft.config import RunConfig
from pointrft.evaluate.run import evaluate
from pointrft.evaluate.settings import EvalSettings
from pointrft.recipe import build
from pointrft.train.run import train
from pointrft.utils.json_files import write_json
from tests.support import ROOT, read_jsonl

MAX_TOKENS = 12
# The sampling settings that Qwen's checkpoints ship with.
BASE_GENERATION_CONFIG = {"do_sample": True, "repetition_penalty": 1.05, "temperature": 0.1, "top_k": 1}


@pytest.mark.parametrize(
    ("model_fixture", "prompt_settings"),
    [("untied_model", {"prompt.system": "Be terse.", "prompt.max_pixels": 6272}), ("qwen3_untied_model", {})],
)
def test_the_documented_transformers_code_reproduces_eval(
    request, run_settings, chart_rows, tmp_path, model_fixture, prompt_settings
):
    base = shutil.copytree(request.getfixturevalue(model_fixture), tmp_path / "base")
    write_json(base / "generation_config.json", BASE_GENERATION_CONFIG)
    overrides = {"model.path": str(base), "train.steps": 1, "data.max_response_tokens": 512}
    train(build(RunConfig, run_settings | overrides | prompt_settings))
    export, output = run_settings["output"] / "model", tmp_path / "evaluation"
    evaluate(
        EvalSettings(
            model=str(export),
            benchmark="custom",
            data=chart_rows,
            output=output,
            rows=8,
            max_response_tokens=MAX_TOKENS,
        )
    )
    rows = read_jsonl(output / "custom.jsonl")

    code = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "serving.md").read_text())[0]
    generated = []
    for row in rows:
        replacements = {
            '"runs/rft/model"': repr(str(export)),
            '"chart.png"': repr(row["image"][0]),
            '"Which bar is tallest?"': repr(row["question"]),
            "2048": str(MAX_TOKENS),
        }
        namespace = {}
        exec(
            re.sub("|".join(map(re.escape, replacements)), lambda m, r=replacements: r[m[0]], code), namespace
        )
        generated.append(namespace["token_ids"].tolist())
    assert generated == [row["token_ids"] for row in rows]
    assert len(set(map(tuple, generated))) > 1
