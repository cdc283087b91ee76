"""`pointrft eval` and `pointrft ask`."""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
from PIL import Image
from tokenizers import Tokenizer

import pointrft
from pointrft.config.reward import RewardSettings
from pointrft.data.readers import read_examples
from pointrft.data.records import Example, Response
from pointrft.evaluate import ask
from pointrft.evaluate import run as evaluation
from pointrft.evaluate.settings import EvalSettings, Mode
from pointrft.evaluate.standalone import open_model
from pointrft.rollout import prediction
from pointrft.runs.predictions import get_validation_path
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.scoring.rewards import load_rewards
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import lock_output_directory
from tests.commands import run, run_json
from tests.stored_formats import copy_version_1_files
from tests.support import (
    ROOT,
    build_child_environment,
    read_jsonl,
    run_module,
    write_jsonl,
    write_noise_image,
)


@pytest.fixture
def settings(tied_model, chart_rows, tmp_path):
    return EvalSettings(
        model=str(tied_model),
        benchmark="custom",
        data=chart_rows,
        output=tmp_path / "out",
        max_response_tokens=6,
        batch_size=5,
    )


@pytest.fixture
def stub_engine(monkeypatch):
    """Replaces the model by a function from the prompt's text to the response's."""

    def install(respond):
        @contextmanager
        def open_stub_engine(model_files, renderer, *_):
            yield StubEngine(model_files.path, renderer, respond)

        for module in (evaluation, ask):
            monkeypatch.setattr(module, "open_inference_engine", open_stub_engine)

    return install


class StubEngine:
    def __init__(self, model, renderer, respond):
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.renderer, self.respond = renderer, respond

    def generate(self, requests, temperature):
        return [[self.create_response(request) for _ in request.max_tokens] for request in requests]

    def create_response(self, request):
        text = self.respond(self.renderer.decode(Response(request.prompt.token_ids)))
        return Response([*self.tokenizer.encode(text).ids, self.renderer.stop_token_ids[0]])


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def build_arguments(settings):
    names = ("model", "benchmark", "data", "output", "max_response_tokens", "batch_size")
    return ["eval", *(f"--{name.replace('_', '-')}={getattr(settings, name)}" for name in names)]


@pytest.fixture(scope="module")
def benchmarks_directory(shared_data, tmp_path_factory):
    """The real samples, with placeholders for the images that they lack."""
    root = tmp_path_factory.mktemp("six")
    for name in ("chartqa", "plotqa", "iconqa", "tabmwp"):
        (root / name).symlink_to(shared_data / name)
    (root / "CharXiv" / "images").mkdir(parents=True)
    shutil.copytree(shared_data / "charxiv" / "data", root / "CharXiv" / "data")
    (root / "superclevr" / "images").mkdir(parents=True)
    shutil.copy(
        shared_data / "superclevr" / "superclevr_test200_counting_problems.jsonl", root / "superclevr"
    )
    for example in read_examples(root / "CharXiv", "val") + read_examples(root / "superclevr", "test"):
        write_noise_image(example.images[0], 64, 48)
    return root


def test_all_six_benchmarks_are_evaluated_from_their_samples(settings, benchmarks_directory):
    settings = replace(
        settings, benchmark="all", data=benchmarks_directory, max_response_tokens=2, batch_size=64
    )
    results = run_json(*build_arguments(settings), "--prompt", "max_pixels=6272")
    rows = {"chartqa": 100, "charxiv": 30, "plotqa": 4, "iconqa": 30, "tabmwp": 30, "counting": 30}
    assert {name: result["rows"] for name, result in results["benchmarks"].items()} == rows
    assert {name: len(read_jsonl(settings.output / f"{name}.jsonl")) for name in rows} == rows
    assert list(results["benchmarks"]["iconqa"]["parts"]) == ["choose_img", "choose_txt", "fill_in_blank"]
    assert results == json.loads((settings.output / "results.json").read_text())


def test_the_out_of_domain_mean_weighs_five_benchmarks_equally(settings, benchmarks_directory, stub_engine):
    def respond(prompt):
        answer = next(labels) if len(prompts) >= 130 else "no idea"
        prompts.append(prompt)
        return f"<think>Look.</think><answer>{answer}</answer>"

    names, prompts = ("plotqa", "iconqa", "tabmwp", "superclevr"), []
    labels = (
        example.answer for name in names for example in read_examples(benchmarks_directory / name, "test")
    )
    stub_engine(respond)
    settings = replace(
        settings, benchmark="all", data=benchmarks_directory, batch_size=64, prompt={"max_pixels": 6272}
    )
    results = evaluation.evaluate(settings)
    assert [result["accuracy"] for result in results["benchmarks"].values()] == [0, 0, 1, 1, 1, 1]
    low, high = results["out_of_domain"]["accuracy_interval"]
    assert low < results["out_of_domain"]["accuracy"] == 0.8 < high
    rescored = run_json("score", "--benchmark", "tabmwp", settings.output / "tabmwp.jsonl")
    assert rescored | {"skipped": 0} == results["benchmarks"]["tabmwp"]


def test_a_killed_evaluation_resumes_on_two_ranks_with_the_same_result(settings, untied_model):
    results = evaluation.evaluate(settings := replace(settings, model=str(untied_model)))
    file = settings.output / "custom.jsonl"
    expected = read_jsonl(file)
    assert len({row["prediction"] for row in expected}) > 1
    expected[0]["prediction"] = "not generated again"
    file.write_text("".join(json.dumps(row) + "\n" for row in expected[:4])[:-30])
    (settings.output / "results.json").unlink()
    # 21 rows are left, so the last batch has none for the second rank.
    run_module("pointrft", *build_arguments(settings), ranks=2)
    assert read_jsonl(file) == expected
    assert json.loads((settings.output / "results.json").read_text()) == results


@pytest.mark.sglang
def test_sglang_gives_the_built_in_engines_predictions(settings, untied_model, tmp_path):
    evaluation.evaluate(settings := replace(settings, model=str(untied_model), rows=8))
    other = replace(settings, output=tmp_path / "sglang")
    path = f"{ROOT}:{ROOT / 'kernels'}:{ROOT / 'tests' / 'sglang_cpu'}"
    run_module("pointrft", *build_arguments(other), "--rows=8", "--engine=sglang", PYTHONPATH=path)
    assert read_jsonl(other.output / "custom.jsonl") == read_jsonl(settings.output / "custom.jsonl")


def test_other_weights_rows_or_prompts_are_refused(settings, untied_model, stub_engine):
    stub_engine(lambda _: "7")
    evaluation.evaluate(settings := replace(settings, rows=6))
    ids = json.loads((settings.output / "custom.rows.json").read_text())["ids"]
    assert [row["id"] for row in read_jsonl(settings.output / "custom.jsonl")] == ids and len(ids) == 6
    for change, message in (
        ({"model": str(untied_model)}, "weights_fingerprint changed"),
        ({"seed": 1}, "ids changed"),
        ({"mode": Mode.TEXT}, "syntax was 'xml', and is now 'none'"),
        ({"output": settings.data.parent}, "choose another output"),
    ):
        with pytest.raises(PointRftError, match=message):
            evaluation.evaluate(replace(settings, **change))
    with (
        lock_output_directory(settings.output, "evaluation"),
        pytest.raises(PointRftError, match="another evaluation"),
    ):
        evaluation.evaluate(settings)


def test_bad_rows_stop_an_evaluation_unless_skipped(settings, tmp_path, stub_engine):
    stub_engine(lambda _: "<think></think><answer>1</answer>")
    rows = [{"image": "missing.png", "question": "q", "answer": 1}, {"question": "q", "answer": 1}]
    settings = replace(settings, data=write_jsonl(tmp_path / "rows.jsonl", rows))
    with pytest.raises(PointRftError, match=r"(?s)--skip-bad-rows.*line 1: cannot read the image"):
        evaluation.evaluate(settings)
    result = evaluation.evaluate(replace(settings, skip_bad_rows=True))["benchmarks"]["custom"]
    assert (result["rows"], result["skipped"], result["accuracy"]) == (1, 1, 1)
    assert "missing.png" in (settings.output / "custom.skipped.txt").read_text()


@pytest.mark.parametrize(
    ("mode", "instruction", "accuracy", "format_fraction"),
    [
        (Mode.POINTS, "with related point(s) in XML", 0, 0),
        (Mode.TEXT, "<think> </think> and final answer", 0, 0),
        (Mode.DIRECT, "single word", 1, None),
    ],
)
def test_only_direct_mode_takes_a_bare_answer(
    settings, tmp_path, stub_engine, mode, instruction, accuracy, format_fraction
):
    stub_engine(lambda prompt: "7" if instruction in prompt else pytest.fail(prompt))
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q", "answer": 7}])
    result = evaluation.evaluate(replace(settings, data=data, mode=mode))["benchmarks"]["custom"]
    assert (result["accuracy"], result["format"]) == (accuracy, format_fraction)


def test_a_mode_keeps_the_syntax_and_instruction_that_the_user_gives(tied_model):
    assert "in JSON format" in open_model(tied_model, Mode.POINTS, {"syntax": "json"}).style.instruction
    assert open_model(tied_model, Mode.DIRECT, {"instruction": "Be brief."}).style.instruction == "Be brief."


RESPONSE = '<think>First. <points x0="28" y0="14">dot</points> It is \x1b[2Jred.</think><answer>red</answer>'


def test_saved_points_are_in_raw_pixels(settings, tmp_path, stub_engine):
    stub_engine(lambda _: RESPONSE)
    write_noise_image(tmp_path / "a.png", 560, 560)
    row = {"image": "a.png", "question": "q", "answer": "blue", "regions": [[270, 130, 290, 150]]}
    data = write_jsonl(tmp_path / "rows.jsonl", [row])
    results = evaluation.evaluate(replace(settings, data=data, prompt={"max_pixels": 56 * 56}))
    (saved,) = read_jsonl(settings.output / "custom.jsonl")
    assert '<points x0="280" y0="140">' in saved["prediction"] and saved["generated"] == RESPONSE
    pointing = results["benchmarks"]["custom"]["pointing"]
    assert (pointing["accuracy"], pointing["reasoned_wrong"], saved["correct"]) == (1, 1, False)


def test_eval_and_ask_use_the_default_frame_of_the_model(settings, qwen3_model, tmp_path, stub_engine):
    stub_engine(lambda _: RESPONSE)
    image = write_noise_image(tmp_path / "a.png", 500, 250)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"image": "a.png", "question": "q", "answer": "red"}])
    evaluation.evaluate(replace(settings, model=str(qwen3_model), data=data))
    (saved,) = read_jsonl(settings.output / "custom.jsonl")
    assert '<points x0="14" y0="3.5">' in saved["prediction"]
    assert pointrft.ask(qwen3_model, image, "q").text == saved["prediction"]


def test_ask_prints_steps_and_marks_the_point(tied_model, tmp_path, stub_engine, monkeypatch):
    stub_engine(lambda _: RESPONSE)
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (560, 560), "red").save("a.png")
    output = run("ask", "--model", tied_model, "--image", "a.png", "Colour?")
    assert output.splitlines()[:3] == ["First.", "1. dot at (28, 14): It is \ufffd[2Jred.", "Answer: red"]
    marked = Image.open("a.points.png")
    assert (marked.getpixel((21, 14)), marked.getpixel((300, 300))) == ((0, 0, 0), (255, 0, 0))
    with pytest.raises(PointRftError, match="other than the image"):
        run("ask", "--model", tied_model, "--image", "a.png", "--output", "./a.png", "Colour?")


def test_ask_in_python_equals_eval(settings):
    evaluation.evaluate(replace(settings, rows=1))
    (row,) = read_jsonl(settings.output / "custom.jsonl")
    result = pointrft.ask(settings.model, row["image"][0], row["question"], max_response_tokens=6)
    assert (result.text, result.truncated) == (row["prediction"], row["truncated"])


def test_scoring_and_reporting_do_not_import_torch():
    code = "import sys, pointrft.commands.cli, pointrft.evaluate.score, pointrft.report.page\n"
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=build_child_environment()) == b"False\n"


def test_other_images_or_another_chat_template_are_refused_and_nothing_is_written(
    settings, tmp_path, stub_engine
):
    stub_engine(lambda _: "7")
    model = shutil.copytree(settings.model, tmp_path / "model")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"image": "a.png", "question": "q", "answer": 7}])
    write_noise_image(tmp_path / "a.png", 56, 56)
    evaluation.evaluate(settings := replace(settings, data=data))
    expected = read_files(settings.output)
    write_noise_image(tmp_path / "a.png", 56, 56, seed=1)
    with pytest.raises(PointRftError, match="rows_fingerprint changed"):
        evaluation.evaluate(replace(settings, model=str(model)))
    write_noise_image(tmp_path / "a.png", 56, 56)
    (template,) = model.glob("chat_template.*")
    template.write_text(template.read_text().replace("assistant", "model"))
    with pytest.raises(PointRftError, match="chat_template_fingerprint changed"):
        evaluation.evaluate(replace(settings, model=str(model)))
    assert read_files(settings.output) == expected


def test_a_foreign_evaluation_json_is_not_overwritten(settings):
    settings.output.mkdir()
    (settings.output / "evaluation.json").write_text("{}")
    with pytest.raises(PointRftError, match="choose another output"):
        evaluation.evaluate(settings)
    assert read_files(settings.output) == {"evaluation.json": b"{}"}


def test_the_result_of_deleted_predictions_is_not_kept(settings, untied_model, stub_engine):
    stub_engine(lambda _: "7")
    evaluation.evaluate(settings := replace(settings, rows=2))
    (settings.output / "custom.jsonl").unlink()
    results = evaluation.evaluate(replace(settings, model=str(untied_model), benchmark="chartqa"))
    assert list(results["benchmarks"]) == ["chartqa"]


def test_version_1_evaluations_open_and_resume_with_their_rule(tmp_path, monkeypatch):
    root = copy_version_1_files(tmp_path, monkeypatch)
    expected = json.loads((root / "evaluation-finished/results.json").read_text())["benchmarks"]["custom"]
    expected_rows = read_jsonl(root / "evaluation-finished/custom.jsonl")
    arguments = [
        "eval",
        "--model=base",
        "--benchmark=custom",
        "--data=data/train.jsonl",
        "--max-response-tokens=8",
    ]
    for output in ("evaluation-finished", "evaluation-unfinished") * 2:
        result = run_json(*arguments, "--batch-size=2", "--output", output)["benchmarks"]["custom"]
        assert result.keys() > expected.keys()
        assert all(result[key] == pytest.approx(expected[key]) for key in expected)
        rows = read_jsonl(root / output / "custom.jsonl")
        assert [{key: row[key] for key in expected_rows[0]} for row in rows] == expected_rows
    write_noise_image(root / "data/images/0.png", 56, 56)
    with pytest.raises(PointRftError, match="rows_fingerprint changed"):
        run(*arguments, "--output", "evaluation-finished")


def test_own_rows_are_scored_by_the_training_rule_under_their_name(settings, tmp_path, stub_engine):
    stub_engine(lambda prompt: f"<think></think><answer>{'(B)' if 'blue' in prompt else 58}</answer>")
    rows = [{"question": "q", "answer": "blue", "choices": ["red", "blue"]}, {"question": "q", "answer": 60}]
    settings = replace(settings, data=write_jsonl(tmp_path / "colours.jsonl", rows))
    assert run(*build_arguments(settings)).splitlines()[1].split()[:3] == ["colours", "2", "50.00"]
    assert [row["correct"] for row in read_jsonl(settings.output / "custom.jsonl")] == [True, False]
    assert run_json(*build_arguments(settings), "--rule=relaxed")["benchmarks"]["custom"]["accuracy"] == 1


def test_samples_are_seeded_by_row_and_resume_after_a_partial_group(settings, tmp_path):
    results = evaluation.evaluate(settings := replace(settings, rows=4, samples=3, batch_size=3))
    expected = read_jsonl(file := settings.output / "custom.jsonl")
    assert [row["sample"] for row in expected] == [0, 1, 2] * 4
    assert len({row["prediction"] for row in expected}) == 12
    assert (results["benchmarks"]["custom"]["rows"], results["benchmarks"]["custom"]["pass@3"]) == (4, 0)
    write_jsonl(file, expected[:4])
    assert evaluation.evaluate(replace(settings, batch_size=2)) == results and read_jsonl(file) == expected
    with pytest.raises(PointRftError, match=r"temperature was 1.0, and is now 0.5"):
        evaluation.evaluate(replace(settings, temperature=0.5))
    with pytest.raises(PointRftError, match="needs a --temperature above 0"):
        evaluation.evaluate(replace(settings, temperature=0))


BOX_REWARD = """
def score(response, row):
    sizes = (*response.raw_sizes[0], *response.resized_sizes[0])
    return {"box": list(response.boxes[0]) == row.ground_truth["box"], "sizes": sizes == (560, 560, 56, 56)}
"""


def test_a_custom_reward_scores_structured_labels_with_boxes_in_raw_pixels(settings, tmp_path, stub_engine):
    stub_engine(lambda _: '<think></think><answer>{"bbox_2d": [1, 2, 3, 4]}</answer>')
    write_noise_image(tmp_path / "a.png", 560, 560)
    rows = [{"image": "a.png", "question": "q", "answer": {"box": [x, 20, 30, 40]}} for x in (10, 1)]
    (tmp_path / "reward.py").write_text(BOX_REWARD)
    arguments = build_arguments(replace(settings, data=write_jsonl(tmp_path / "rows.jsonl", rows)))
    options = "--prompt=max_pixels=3136", f"--reward={tmp_path / 'reward.py'}:score"
    result = run_json(*arguments, *options)["benchmarks"]["custom"]
    assert (result["reward"], result["reward/reward:score/box"], result["accuracy"]) == (1.5, 0.5, None)
    saved_rows = read_jsonl(settings.output / "custom.jsonl")
    assert [(row["reward"], row["correct"]) for row in saved_rows] == [(2, None), (1, None)]
    assert "1.5000" in run(*arguments, *options)


def test_the_next_batch_is_decoded_during_generation(settings, stub_engine, monkeypatch):
    loaded_batches = threading.Semaphore(0)
    monkeypatch.setattr(prediction, "load_pixels", lambda prompts: loaded_batches.release())
    expected_loads = iter([2, 1, 0])
    stub_engine(lambda _: str(all(loaded_batches.acquire(timeout=5) for _ in range(next(expected_loads)))))
    evaluation.evaluate(replace(settings, rows=3, batch_size=1))
    assert [row["prediction"] for row in read_jsonl(settings.output / "custom.jsonl")] == ["True"] * 3


def test_saved_validation_rows_have_their_verdicts_and_rewards(tied_model, tmp_path):
    renderer = open_model(tied_model, Mode.SAVED, {}).load_renderer()
    engine = StubEngine(tied_model, renderer, lambda _: "<think></think><answer>1,000</answer>")
    examples = [Example("", (), "q", answer, id=answer) for answer in ("1000", "990", "1000.0", "1", "")]
    rewards = load_rewards(RewardSettings(format=0.5), 8)
    rows = prediction.score_predictions(
        prediction.generate_predictions(engine, renderer, examples, 8), AnswerMatcher(), rewards
    )
    prediction.save_validation_rows(tmp_path, 3, rows)
    saved = [(row["correct"], row["reward"]) for row in read_jsonl(get_validation_path(tmp_path, 3))]
    assert saved == [(True, 1.5), (False, 0.5)] * 2 + [(None, 0.5)]
    expected = {"accuracy": 0.5, "format": 1, "reward": 0.9, "reward/format": 1, "reward/accuracy": 0.4}
    assert prediction.summarize_scored_rows(rows) == expected
