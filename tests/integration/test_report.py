"""`pointrft report`, in a real browser."""

import base64
import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from pointrft.config import RftConfig
from pointrft.recipe import build
from pointrft.report import curves, rollouts
from pointrft.report.contents import build_contents
from pointrft.report.discovery import find_inputs
from pointrft.runs import run_directory
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.utils.errors import PointRftError
from tests.commands import run
from tests.stored_formats import copy_version_1_files
from tests.support import read_jsonl, write_jsonl

SCRIPT = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def open_page():
    """Yields a function that opens a file, and returns the page and the URLs that it requested."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)

        def open_file(file):
            page, urls = browser.new_page(viewport={"width": 1280, "height": 900}), []
            page.on("request", lambda request: urls.append(request.url))
            page.goto(file.as_uri())
            return page, urls

        yield open_file
        browser.close()


@pytest.fixture(scope="module")
def experiment(tmp_path_factory, tied_model, chart_rows):
    """A real RFT run with two validation sets, and evaluations of its model and of the base model."""
    root = tmp_path_factory.mktemp("experiment")
    rows = [row | {"image": str(chart_rows.parent / row["image"])} for row in read_jsonl(chart_rows)]
    (root / "data").mkdir()
    easy, hard = (
        write_jsonl(root / "data" / "easy.jsonl", rows[:2]),
        write_jsonl(root / "data" / "hard.jsonl", rows[2:5]),
    )
    data = f"data.train={chart_rows}", f"data.val={easy},{hard}", "data.max_response_tokens=4"
    steps = "train.steps=2", "train.batch_size=2", "train.val_at_start=true", "train.save_every=0"
    run("rft", f"output={root / 'rft'}", f"model.path={tied_model}", "rollout.samples=3", *data, *steps)
    for name, model in (("eval-base", tied_model), ("eval-rft", root / "rft" / "model")):
        options = "--benchmark=custom", f"--data={hard}", "--rows=2", "--max-response-tokens=4"
        run("eval", "--model", model, "--output", root / name, *options)
    return root


def read_table(table):
    return [row.locator("th, td").all_inner_texts() for row in table.locator("tr").all()]


def test_the_page_shows_a_real_run_and_its_evaluations_and_fetches_nothing(experiment, open_page):
    run("report", experiment)
    page, urls = open_page(experiment / "report.html")
    assert [url for url in urls if not url.startswith("data:")] == [page.url]
    titles = page.eval_on_selector_all(
        "#training img", "all => all.filter(i => i.naturalWidth).map(i => i.alt)"
    )
    assert {"Loss", "Reward", "Validation", "Time by phase"} <= set(titles) and "KL" not in titles
    assert page.locator("#results h3").all_inner_texts() == ["eval-base", "eval-rft"]
    assert page.locator("#results td").all_inner_texts()[:3] == ["hard", "2", "0.00 (0.0-65.8)"]
    header, *rows = read_table(page.locator("#comparison table"))
    assert set(header) == {"", "step", "val/accuracy", "val/easy/accuracy", "val/hard/accuracy", "hard"}
    assert [(row[0], row[1], row[-1]) for row in rows] == [("rft", "2", "0.00"), ("eval-base", "", "0.00")]
    assert page.locator("#checkpoints h3").all_inner_texts() == ["rft: easy", "rft: hard", "hard"]
    captions = page.locator("#checkpoints details[open] .text > .note").all_inner_texts()
    expected = [*["step 0", "step 2"] * 2, "eval-base", "eval-rft"]
    assert [caption.removeprefix("malformed ") for caption in captions] == expected
    assert [group.locator(".card svg").count() for group in page.locator(".group").all()] == [3] * 4


def write_run(directory, image, step_count, settings):
    """Each step has a group with equal rewards, and then one whose best response points at x = 90."""
    directory.mkdir()
    values = {"output": directory, "model.path": "base", "data.train": "rows.jsonl"}
    run_directory.write_config(build(RftConfig, values | settings))
    steps = range(1, step_count + 1)
    metrics = [{"step": step, "reward": step / 500, "reward/format": 1, "kl": step**-1} for step in steps]
    run_directory.write_metrics(directory, [*metrics[:-1], metrics[-1] | {"val/accuracy": step_count / 1000}])
    (directory / "rollouts").mkdir()
    for step in range(1, step_count + 2):
        rows = [
            {
                "group": group,
                "image": [str(image)],
                "question": f"{SCRIPT} {group}?",
                "answer": "7",
                "response": f'<think><points x0="{x}" y0="20">bar</points> Here.</think><answer>{x}</answer>',
                "token_ids": [1, 2],
                "reward": reward,
                "reward/accuracy": reward,
                "advantage": reward - 0.5 * group,
                "finish_reason": "stop",
            }
            for group, x, reward in ((0, 10, 0), (0, 20, 0), (1, 30, 0), (1, 90, 1))
        ]
        write_jsonl(run_directory.get_rollouts_path(directory, step), rows)
    return directory


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """Returns the report on two runs, and the rollout files that it read."""
    root, read_files = tmp_path_factory.mktemp("comparison"), []
    Image.new("RGB", (100, 50), "white").save(image := root / "a.png")
    runs = [
        write_run(root / "long", image, 500, {"grpo.kl_weight": 0.1}),
        write_run(root / "short", image, 2, {"grpo.kl_weight": 0.2, "prompt.system": SCRIPT}),
    ]
    write_run(root / "unlisted", image, 1, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rollouts, "iter_jsonl", lambda file: read_files.append(file) or read_jsonl(file))
        run("report", *runs)
    return root / "long" / "report.html", read_files


def test_runs_are_compared_by_curves_results_and_differing_settings(comparison, open_page):
    page, _ = open_page(comparison[0])
    results, settings = map(read_table, page.locator("#comparison table").all())
    assert results == [["", "step", "val/accuracy"], ["long", "500", "50.00"], ["short", "2", "0.20"]]
    assert settings == [
        ["", "grpo.kl_weight", "prompt.system"],
        ["long", "0.1", "unset"],
        ["short", "0.2", SCRIPT],
    ]
    assert page.locator("#comparison .legend span").all_inner_texts() == ["long", "short"]
    colors = [line.get_attribute("stroke") for line in page.locator("#comparison .legend line").all()]
    svg = base64.b64decode(page.get_by_alt_text("kl", exact=True).get_attribute("src").partition(",")[2])
    assert len(set(colors)) == 2 and all(f"stroke: {color}".encode() in svg for color in colors)
    assert page.title() != "ran" and page.locator("script").count() == 0


def test_a_legend_is_below_its_plot(comparison, open_page):
    page, _ = open_page(comparison[0])
    page.locator("#training summary").first.click()
    figure = page.locator("#training figure").first
    plot, legend = figure.locator("img").bounding_box(), figure.locator(".legend").bounding_box()
    assert legend["y"] >= plot["y"] + plot["height"] - 0.5
    assert figure.locator(".legend span").all_inner_texts() == ["reward", "reward/format"]


def test_a_group_is_shown_side_by_side_with_each_responses_points(comparison, open_page):
    page, _ = open_page(comparison[0])
    best, worst = page.locator(".group").first.locator(".card").all()
    assert [card.locator("circle").get_attribute("cx") for card in (best, worst)] == ["90.0", "30.0"]
    assert "advantage +0.50 reward 1" in best.inner_text() and "accuracy 0" in worst.inner_text()
    assert best.bounding_box()["y"] == worst.bounding_box()["y"]


def test_a_long_run_reads_few_rollout_files_and_none_of_a_discarded_step(comparison):
    report, read_files = comparison
    assert [int(file.stem.removeprefix("step-")) for file in read_files] == [1, 167, 334, 500, 1, 2]
    assert report.stat().st_size < 500_000


def test_files_of_format_version_1_are_reported(tmp_path, monkeypatch):
    root = copy_version_1_files(tmp_path, monkeypatch)
    monkeypatch.setattr(curves, "_render_svg", lambda axes: b"")
    inputs = find_inputs([root / name for name in ("rft", "sft", "evaluation-finished", "study")])
    contents = build_contents(inputs, 24, AnswerMatcher())
    assert [(item.stage, len(item.legend)) for item in contents.comparisons] == [("rft", 3), ("sft", 3)]
    assert contents.tables["evaluation-finished"].rows[0][:2] == ["data/train", "4"]
    rows = {row[0]: row[1:] for row in contents.accuracy_table.rows}
    assert rows["study/runs/xml-sft2-seed0-55e36bb7"] == ["2", "", "0.00", ""]
    assert all(file.exists() for file in contents.list_images()) and len(contents.galleries) == 8


@pytest.fixture(scope="module")
def review(tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    image = Image.new("RGB", (2000, 1000), "white")
    image.paste("red", (1400, 200, 1600, 400))
    image.save(directory / "a.png")
    response = f'<think><points x0="1500" y0="300">{SCRIPT}</points> {SCRIPT}</think><answer>7</answer>'
    row = {"image": "a.png", "question": SCRIPT, "answer": 7, "response": response}
    other_rows = [row | {"answer": SCRIPT, "image": f"{SCRIPT}.png"}, row | {"response": f"<think>{SCRIPT}"}]
    write_jsonl(directory / "rows.jsonl", [row] * 30 + other_rows)
    run("report", directory, "--examples", 5)
    return directory / "report.html"


def test_markup_in_any_field_shows_as_text(review, open_page):
    page, _ = open_page(review)
    assert page.title() != "ran" and page.locator("script, img").count() == 0
    assert page.locator(".card.right").first.inner_text().count(SCRIPT) == 3
    assert "cannot read the image" in page.locator(".card.wrong").inner_text()
    assert f"<think>{SCRIPT}" in page.locator(".card.malformed").inner_text()


def test_the_filter_shows_one_verdict_and_rare_ones_are_in_the_page(review, open_page):
    page, _ = open_page(review)
    assert "30 right, 1 wrong, 1 malformed" in page.inner_text("#examples")
    for verdict, count in (("right", 3), ("wrong", 1), ("malformed", 1)):
        page.get_by_label(verdict, exact=True).check()
        assert page.locator(".card:visible .verdict").all_inner_texts() == [verdict] * count
    page.get_by_label("all", exact=True).check()
    assert page.locator(".card:visible").count() == 5


def test_a_mark_is_drawn_on_what_it_points_at(review, open_page):
    page, _ = open_page(review)
    pixels = np.asarray(Image.open(io.BytesIO(page.locator(".card.right svg").first.screenshot())), int)
    red = np.argwhere((pixels[..., 0] > 200) & (pixels[..., 1] < 60))
    dark = np.argwhere(pixels[..., :3].max(-1) < 80)
    assert len(dark) > 20 and dark.mean(0) == pytest.approx(red.mean(0), abs=1.5)
    assert red.mean(0) / pixels.shape[:2] == pytest.approx([0.3, 0.75], abs=0.02)


def test_one_file_is_reviewed_and_an_empty_directory_is_refused(chart_rows, tmp_path):
    with pytest.raises(PointRftError, match="holds no run"):
        run("report", tmp_path)
    run("report", chart_rows, "--output", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count('class="card right"') == 24
