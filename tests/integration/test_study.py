import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pointrft.data.readers import read_examples
from pointrft.evaluate.score import score_file
from pointrft.evaluate.settings import Scoring
from pointrft.grounding.syntax import Syntax
from pointrft.model.files import PretrainedModelFiles
from pointrft.recipe import iter_setting_fields, read_arguments
from pointrft.scoring.answers import Label
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.study import run as study_run
from pointrft.study.evaluations import plan_evaluations
from pointrft.study.naming import StudyManifest
from pointrft.study.results import compute_comparison_results
from pointrft.study.run import plan_study
from pointrft.study.settings import Study, StudyConfig
from pointrft.study.stages import plan_runs
from pointrft.study.tables import format_page
from pointrft.study.variants import Variant, build_comparisons, list_variants
from pointrft.synthetic import charts, held_out_charts
from pointrft.train.run import train
from pointrft.utils.errors import Interrupted, PointRftError
from tests.commands import run
from tests.stored_formats import copy_version_1_files
from tests.support import ROOT, read_jsonl, run_module, write_jsonl

SMALL_RECIPE, LARGE_RECIPE = (str(ROOT / "recipes" / f"study-{name}.toml") for name in ("small", "7b"))
QUICK_SETTINGS = (
    *("drawn.train_rows=8", "drawn.test_rows=3", "train.batch_size=2", "data.val=none"),
    *("sft.train.steps=2", "rft.train.steps=2", "rft.rollout.samples=2", "rft.data.max_response_tokens=4"),
    *("ablate.syntaxes=json", "ablate.sft_steps=1", "ablate.rft_steps=1", "benchmarks.lollipops=none"),
    # A random model earns no reward, so only the entropy gives RL a gradient.
    *("grpo.entropy_weight=0.1", "rft.train.schedule=constant"),
)
RFT_RUNS, ALL_RUNS = ["rft"] * 2, ["sft", "sft", "rft", "rft"]


def read_study(*arguments):
    return Study.from_values(read_arguments(arguments))


def forbid_training_and_generation(monkeypatch):
    monkeypatch.setattr(study_run, "train", lambda _: pytest.fail("trained again"))
    monkeypatch.setattr(
        "pointrft.evaluate.run.open_inference_engine", lambda *_: pytest.fail("generated again")
    )


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """A study that was interrupted once. Returns its directory, and each run with its starting step."""
    output, starts = tmp_path_factory.mktemp("study"), []

    def record_and_train(config):
        if config.output.name.startswith("xml-sft2-rft2") and "interrupted" not in starts:
            starts.append("interrupted")
            raise Interrupted
        metrics = config.output / "metrics.jsonl"
        starts.append(
            (config.output.name.partition("-seed")[0], len(read_jsonl(metrics)) if metrics.exists() else 0)
        )
        train(config)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(study_run, "train", record_and_train)
        with pytest.raises(Interrupted):
            run("study", SMALL_RECIPE, *QUICK_SETTINGS, f"output={output}")
        run("study", SMALL_RECIPE, *QUICK_SETTINGS, f"output={output}")
    return output, starts


def test_each_stage_runs_once_and_longer_runs_resume_from_shorter_ones(finished_study):
    output, starts = finished_study
    assert starts == [
        *(("xml-sft1", 0), ("json-sft2", 0), ("none-sft2", 0), ("xml-sft2", 1)),
        *(("xml-sft2-rft1", 0), ("none-sft2-rft2", 0), "interrupted", ("xml-sft2-rft2", 1)),
    ]
    assert not list(output.glob("runs/*/checkpoints"))


@pytest.mark.parametrize(
    "variant", [pytest.param(Variant(Syntax.XML, 2), marks=pytest.mark.soak), Variant(Syntax.XML, 2, 2)]
)
def test_a_run_that_resumed_from_a_shorter_one_equals_one_from_the_start(finished_study, variant, tmp_path):
    study = read_study(SMALL_RECIPE, *QUICK_SETTINGS, f"output={finished_study[0]}")
    planned = plan_study(study)[0][0, variant]
    train(planned.config.model_copy(update={"output": tmp_path}))
    resumed, uninterrupted = (
        next(model.glob("*.safetensors")).read_bytes()
        for model in (planned.model_directory, tmp_path / "model")
    )
    assert resumed == uninterrupted


def test_each_model_is_trained_and_prompted_with_its_own_syntax(finished_study):
    output = finished_study[0]
    records = {
        re.sub(r"(-seed0)?-\w{8}$", "", file.parents[1].name): json.loads(file.read_text())
        for file in output.glob("evaluations/*/bars-*/evaluation.json")
    }
    assert {name: (record["syntax"], record["direct"]) for name, record in records.items()} == {
        "base-direct": ("none", True),
        "base": ("none", False),
        "json-sft2": ("json", False),
        **dict.fromkeys(["none-sft2", "none-sft2-rft2"], ("none", False)),
        **dict.fromkeys(["xml-sft1", "xml-sft2", "xml-sft2-rft1", "xml-sft2-rft2"], ("xml", False)),
    }
    assert len({record["weights_fingerprint"] for record in records.values()}) == len(records) - 1
    for syntax in ("xml", "none"):
        [config] = output.glob(f"runs/{syntax}-sft2-rft2-*/config.toml")
        assert read_arguments([str(config)])["model.path"] == records[f"{syntax}-sft2"]["model"]


def test_the_tables_hold_every_comparison(finished_study):
    results = json.loads((finished_study[0] / "study.json").read_text())["comparisons"]
    assert {table["title"]: [row["model"] for row in table["rows"]] for table in results} == {
        "Main results": ["Base, direct answer", "Base", "Base-RFT", "Point-SFT", "Point-RFT"],
        "Points, after SFT": ["Without points", "With points"],
        "Points, after RL": ["Without points", "With points"],
        "Point syntax, after SFT": ["XML from 0", "JSON"],
        "SFT length": ["1 steps", "2 steps"],
        "RL length": ["0 steps", "1 steps", "2 steps"],
    }
    assert [list(row["tests"]) for row in results[0]["rows"]] == [["bars", "striped"]] * 4 + [[]]
    assert (finished_study[0] / "tables.md").read_text() == format_page(results)


def test_a_finished_study_trains_and_generates_nothing_even_after_a_move(
    finished_study, tmp_path, monkeypatch
):
    moved = shutil.copytree(finished_study[0], tmp_path / "moved")
    forbid_training_and_generation(monkeypatch)
    (moved / "tables.md").unlink()
    run("study", SMALL_RECIPE, *QUICK_SETTINGS, f"output={moved}")
    assert (moved / "tables.md").read_text() == (finished_study[0] / "tables.md").read_text()
    plan = run("study", SMALL_RECIPE, *QUICK_SETTINGS, f"output={moved}", "seeds=0,1", "--plan")
    assert (plan.count("done"), plan.count("to do")) == (7, 7)


@pytest.fixture
def list_new_runs(tied_model, chart_rows, tmp_path):
    """Returns a function that gives the stage of each run that has been renamed since the fixture's setup."""
    shutil.copytree(tied_model, tmp_path / "base")
    shutil.copytree(chart_rows.parent, tmp_path / "data")
    (tmp_path / "output").mkdir()
    (tmp_path / "reward.py").write_text("def score(response, example): return 0")
    settings = [f"model.path={tmp_path / 'base'}", f"data.train={tmp_path / 'data' / 'rows.jsonl'}"]
    settings += [
        f"output={tmp_path / 'output'}",
        f"reward.custom={tmp_path / 'reward.py'}:score",
        "benchmarks.a=a",
    ]

    def plan_names(*changes):
        runs, _ = plan_study(read_study(*settings, *changes))
        return {run.config.output.name: run.config.stage for run in runs.values()}

    original = plan_names()
    return lambda *changes: [stage for name, stage in plan_names(*changes).items() if name not in original]


def test_a_setting_renames_only_the_runs_that_it_affects(list_new_runs, tmp_path):
    rows = read_jsonl(tmp_path / "data" / "rows.jsonl")
    same, fewer = (
        write_jsonl(tmp_path / "data" / "a.jsonl", rows),
        write_jsonl(tmp_path / "data" / "b.jsonl", rows[1:]),
    )
    assert not list_new_runs(
        "memory.recompute=1", "rollout.engine=sglang", "guard.enabled=false", f"data.train={same}"
    )
    for change in (
        f"rft.data.train={fewer}",
        "rft.train.lr=0.1",
        "grpo.clip=0.1",
        "reward.accuracy_rule=math",
    ):
        assert list_new_runs(change) == RFT_RUNS
    for change in ("sft.train.lr=0.1", "prompt.frame=raw", "prompt.system=Hello"):
        assert list_new_runs(change) == ALL_RUNS


def append_comment(file):
    file.write_text(file.read_text() + ("{# changed #}" if file.suffix == ".jinja" else " + 1"))


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def clear_image(file):
    Image.new("RGB", Image.open(file).size).save(file)


@pytest.mark.parametrize(
    ("name", "change_file", "expected"),
    [
        ("data/rows/3.png", clear_image, ALL_RUNS),
        ("base/model.safetensors", flip_last_byte, ALL_RUNS),
        ("base/chat_template.jinja", append_comment, ALL_RUNS),
        ("reward.py", append_comment, RFT_RUNS),
    ],
)
def test_a_changed_file_renames_the_runs_that_read_it(list_new_runs, tmp_path, name, change_file, expected):
    change_file(tmp_path / name)
    assert list_new_runs() == expected


@pytest.mark.parametrize(("schedule", "trajectory_count"), [("constant", 4), ("cosine", 5)])
def test_only_a_constant_schedule_shares_a_trajectory(chart_rows, tmp_path, schedule, trajectory_count):
    settings = "model.path=m", "output=o", "benchmarks.a=a", f"data.train={chart_rows}", "ablate.sft_steps=1"
    study = read_study(*settings, f"train.schedule={schedule}")
    runs = plan_runs(study, list_variants(build_comparisons(study)), str, StudyManifest.read(tmp_path))
    assert len({run.trajectory_hash for run in runs.values()}) == trajectory_count


def test_a_study_of_format_version_1_keeps_its_runs_until_an_input_changes(tmp_path, monkeypatch):
    output = copy_version_1_files(tmp_path, monkeypatch) / "study"
    forbid_training_and_generation(monkeypatch)
    directories, expected_tables = set(output.glob("*/*")), (output / "tables.md").read_text()
    run("study", "recipes/study.toml")
    assert set(output.glob("*/*")) == directories and (output / "tables.md").read_text() == expected_tables

    def count_finished_runs(*changes):
        return run("study", "recipes/study.toml", *changes, "--plan").count("done")

    assert count_finished_runs() == count_finished_runs("reward.accuracy_rule=relaxed") == 4
    assert count_finished_runs("reward.accuracy_rule=exact") == 2
    assert count_finished_runs("prompt.system=Hello") == 0
    # A new seed is trained and scored with the tolerance of the stored one.
    runs, evaluations = plan_study(read_study("recipes/study.toml", "seeds=0,1"))
    rules = [item.config.reward.accuracy_rule for item in runs.values()]
    assert {*rules, *(item.scoring.rule for item in evaluations.values())} == {"relaxed"}
    clear_image(output.parent / "data" / "images" / "0.png")
    assert count_finished_runs() == 0


def test_a_changed_benchmark_image_is_refused(finished_study, tmp_path):
    output = shutil.copytree(finished_study[0], tmp_path / "copy")
    clear_image(next(output.glob("drawn-*/bars/0.png")))
    with pytest.raises(PointRftError, match="rows_fingerprint changed"):
        run("study", SMALL_RECIPE, *QUICK_SETTINGS, f"output={output}")


@pytest.mark.soak
def test_a_run_that_cannot_learn_stops_the_study_until_the_guard_is_disabled(tmp_path):
    arguments = "study", SMALL_RECIPE, *QUICK_SETTINGS, f"output={tmp_path}"
    with pytest.raises(PointRftError, match="cannot learn"):
        run(*arguments, "rft.guard.enabled=true", "guard.patience=1")
    assert "All tables" in run(*arguments)


@given(
    st.lists(st.integers(1, 600)), st.lists(st.integers(1, 600)), st.lists(st.sampled_from(["xml", "json"]))
)
def test_variants_come_once_and_after_what_they_start_from(sft_steps, rft_steps, syntaxes):
    lists = {"sft_steps": sft_steps, "rft_steps": rft_steps, "syntaxes": syntaxes}
    order = list_variants(
        build_comparisons(read_study(LARGE_RECIPE, *(f"ablate.{k}={v}" for k, v in lists.items())))
    )
    assert len({variant.name for variant in order}) == len(order)
    assert [variant.name for variant in order[:2]] == ["base-direct", "base"]
    assert all(
        order.index(variant.parent) < index for index, variant in enumerate(order) if variant.rft_steps
    )
    lengths = [v.sft_steps for v in order if v.syntax is Syntax.XML and not v.rft_steps]
    assert lengths == sorted({500, *sft_steps})


def test_results_and_paired_tests_are_those_of_each_row_against_the_reference(tmp_path):
    study = read_study(
        LARGE_RECIPE, "seeds=0,1", *(f"benchmarks.{name}=none" for name in ("iconqa", "tabmwp", "counting"))
    )
    table = build_comparisons(study)[0]

    def score_predictions(seed, variant, name):
        correct_count = (
            {"chartqa": 10, "charxiv": 2, "plotqa": 4}[name] + seed + 8 * (variant == table.reference)
        )
        wrap = "<think></think><answer>{}</answer>".format if variant.syntax else str
        rows = [{"answer": "1", "prediction": wrap(int(row < correct_count))} for row in range(20)]
        return score_file(write_jsonl(tmp_path / "rows.jsonl", rows), name, Scoring())

    lines = format_page(
        [compute_comparison_results(table, study.config.seeds, score_predictions)]
    ).splitlines()
    assert (
        "| Base | 52.50 (50.0, 55.0) | 12.50 (10.0, 15.0) | 22.50 (20.0, 25.0) | 17.50 (15.0, 20.0) |"
        in lines
    )
    header, *rows = (line.split(" | ") for line in lines if re.match(r"\| .* \| (Seed|\d) \| ", line))
    cells = {tuple(row[:3]): dict(zip(header, row, strict=True)) for row in rows}
    # Wilson's interval for 10 of 20, and a two-sided sign test on 8 rows that all went one way.
    expected = {"Overall": "50.00 (29.9-70.1)", "Minus Point-RFT": "-40.00", "p |": f"{2 * 0.5**8:.2g} |"}
    assert cells["| Base", "0", "chartqa"].items() >= expected.items()
    assert cells["| Base, direct answer", "0", "chartqa"].items() >= (expected | {"Format": ""}).items()
    assert cells["| Point-RFT", "1", "out-of-domain mean"]["Overall"].startswith("60.00 (")


def test_the_7b_study_has_the_papers_rule_one_prompt_and_a_judge_only_for_charxiv(tmp_path):
    study = read_study(LARGE_RECIPE, "eval.judge_url=http://127.0.0.1/v1", "eval.judge_model=j")
    comparisons = build_comparisons(study)
    assert len(list_variants(comparisons)) == 12
    evaluations = plan_evaluations(study, comparisons, [Variant(None)], {}, str, StudyManifest.read(tmp_path))
    assert [name for (*_, name), item in evaluations.items() if item.scoring.judge_url] == ["charxiv"]
    assert (
        evaluations[0, Variant(None), "chartqa"].prompt
        == study.rft.prompt.model_dump(exclude_none=True)
        != {}
    )
    matcher = AnswerMatcher.from_settings(study.rft.reward)
    assert matcher.matches_label("2015", Label("2016")) and not matcher.matches_label("7.", Label("seven"))
    assert not matcher.matches_label("1,000", Label("1000"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("seed=1", "use seeds"),
        ("seeds=", "seeds="),
        ("sft.prompt.syntax=json", "use ablate.syntaxes"),
        ("rft.model.path=m", "give it once"),
        ("train.stop_accuracy=0.5", "equal steps"),
        ("train.epochs=1", "use train.steps"),
        ("train.lrr=1", "did you mean train.lr"),
        ("sft.grpo.clip=0.1", "sft settings"),
        ("ablate.syntaxes=yaml", "ablate.syntaxes"),
        ("benchmarks.../up=x", "lowercase letters"),
        ("eval.judge_model=j", "a judge needs both"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(setting, message, tmp_path):
    with pytest.raises(PointRftError, match=message):
        run("study", SMALL_RECIPE, setting, f"output={tmp_path / 'study'}")
    assert not (tmp_path / "study").exists()


def test_a_missing_benchmark_stops_the_study_before_training(tied_model, chart_rows, tmp_path):
    settings = [f"model.path={tied_model}", f"data.train={chart_rows}", f"output={tmp_path}"]
    with pytest.raises(PointRftError, match=r"absent\.jsonl"):
        run("study", *settings, f"benchmarks.own={tmp_path / 'absent.jsonl'}")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["tables.md", "study.json", "summary.json"])
def test_study_and_demo_refuse_a_directory_that_they_did_not_mark(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(PointRftError, match="choose another output"):
        run("study", SMALL_RECIPE, f"output={tmp_path}")
    with pytest.raises(PointRftError, match="is not empty"):
        run("demo", f"--output={tmp_path}")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "{}"}


def test_drawn_test_charts_are_unseen_and_no_syntax_is_longer(finished_study):
    [directory] = finished_study[0].glob("drawn-*")
    names = ("train", "val", "bars", *held_out_charts.STYLES)
    images = [row.images[0] for name in names for row in read_examples(directory / f"{name}.jsonl")]
    assert len({Image.open(image).tobytes() for image in images}) == len(images) == 8 + 3 * 4
    [row, *_], lengths = read_examples(directory / "train.jsonl"), {}
    for syntax in Syntax:
        renderer = PretrainedModelFiles.open(directory / "base", {"syntax": syntax}).load_renderer()
        [prompt] = renderer.render_prompts([row])
        lengths[syntax] = (len(prompt.token_ids), len(renderer.render_target(row, prompt).token_ids))
    assert lengths[Syntax.XML] == lengths[Syntax.XML1] == lengths[Syntax.JSON] > lengths[Syntax.NONE]


@given(
    st.sampled_from(list(held_out_charts.STYLES.values())), st.tuples(*[st.sampled_from(charts.VALUES)] * 4)
)
def test_unseen_styles_keep_each_value_at_its_height(draw, values):
    chart = tuple(map(charts.Bar, charts.COLORS, range(4), values))
    image, empty = draw(chart), draw(())
    for bar in chart:
        column = [
            y for y in range(image.height) if image.getpixel((bar.top.x, y)) != empty.getpixel((bar.top.x, y))
        ]
        assert column[0] == bar.top.y


@pytest.mark.soak
def test_a_study_runs_on_two_ranks(tmp_path):
    output = run_module("pointrft", "study", SMALL_RECIPE, *QUICK_SETTINGS, f"output={tmp_path}", ranks=2)
    assert output.count("All tables") == 1 and len(list(tmp_path.glob("runs/*/model"))) == 7


def test_a_study_runs_with_qwen3_vl(tmp_path):
    settings = "drawn.model_type=qwen3_vl", "ablate.syntaxes=", "ablate.sft_steps=", "ablate.rft_steps="
    run("study", SMALL_RECIPE, *QUICK_SETTINGS, *settings, "benchmarks.striped=none", f"output={tmp_path}")
    frames = [
        json.loads(file.read_text())["frame"] for file in tmp_path.glob("evaluations/*/*/evaluation.json")
    ]
    assert frames == ["normalized_1000"] * 6
    assert "| Point-RFT | 0.00 |" in (tmp_path / "tables.md").read_text()


def test_the_demo_refuses_an_unsupported_model_type_before_writing(tmp_path):
    with pytest.raises(PointRftError, match=r"supported types are qwen2_5_vl .* qwen3_vl"):
        run("demo", f"--output={tmp_path / 'demo'}", "--model-type=llava")
    assert not (tmp_path / "demo").exists()


def test_the_docs_give_each_settings_description():
    page = (ROOT / "docs" / "study.md").read_text()
    for key, field in iter_setting_fields(StudyConfig):
        assert re.search(rf"^\| `{key}` \| .* \| {re.escape(field.description)} \|$", page, re.MULTILINE), key
