"""The `eval`, `score` and `ask` commands."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pointrft.config.reward import AccuracyRule
from pointrft.evaluate.settings import EvalSettings, Mode, Scoring
from pointrft.evaluate.tables import build_results_table
from pointrft.utils.errors import Interrupted, PointRftError
from pointrft.utils.logging import print_lines, print_table

from . import options

_BENCHMARK_NAMES = "chartqa, charxiv, plotqa, iconqa, tabmwp, counting, or custom for your own rows"

RuleOption = Annotated[
    AccuracyRule,
    typer.Option(help="relaxed is within 5%. auto is a published set's own rule, and exact on other data."),
]
PaperRuleOption = Annotated[
    bool, typer.Option("--paper-rule", help="ChartQA's official rule, instead of the benchmark's own.")
]
JudgeUrlOption = Annotated[
    str | None, typer.Option(help="An OpenAI-compatible URL for CharXiv. Its key is POINTRFT_JUDGE_API_KEY.")
]
JudgeModelOption = Annotated[str | None, typer.Option(help="The judge's name at that URL.")]


def evaluate(
    model: options.Model,
    benchmark: Annotated[str, typer.Option(help=f"{_BENCHMARK_NAMES}; or all.")],
    data: Annotated[Path, typer.Option(help="A file, directory or hub id. For all, a directory of the six.")],
    output: Annotated[Path, typer.Option(help="A new directory, or one to resume.")],
    mode: Annotated[Mode, typer.Option(help="What the prompt asks for.")] = Mode.SAVED,
    rule: RuleOption = AccuracyRule.AUTO,
    paper_rule: PaperRuleOption = False,
    judge_url: JudgeUrlOption = None,
    judge_model: JudgeModelOption = None,
    reward: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE:FUNCTION", help="A reward to report, written as in reward.custom."),
    ] = None,
    reward_kwarg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A keyword argument for the rewards.")
    ] = None,
    samples: Annotated[
        int, typer.Option(min=1, help="Responses per question, for pass@k and the majority vote.")
    ] = 1,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="By default 0 (greedy) for one sample, and 1 for several.")
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(min=0, help="The size of a seeded subset; 0 for all rows. By default as in the paper."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the subset and the sampling.")] = 0,
    images: options.Images = None,
    column: options.Columns = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Skips invalid rows, and lists them in a file.")
    ] = False,
    prompt: options.Prompt = None,
    max_prompt_tokens: options.Tokens = EvalSettings.max_prompt_tokens,
    max_response_tokens: options.Tokens = EvalSettings.max_response_tokens,
    engine: Annotated[Literal["auto", "builtin", "sglang"], typer.Option()] = "auto",
    dtype: options.Dtype = "auto",
    batch_size: Annotated[
        int, typer.Option(min=1, help="Rows per rank between two saves.")
    ] = EvalSettings.batch_size,
    as_json: options.AsJson = False,
) -> None:
    """Answer a benchmark's questions and score them. Runs under torchrun too, and resumes."""
    from pointrft.evaluate import run

    settings = EvalSettings(
        model=model,
        benchmark=benchmark,
        data=data,
        output=output,
        mode=mode,
        scoring=Scoring(rule=rule, paper_rule=paper_rule, judge_url=judge_url, judge_model=judge_model),
        rewards=tuple(reward or ()),
        reward_kwargs=tuple(reward_kwarg or ()),
        samples=samples,
        temperature=temperature,
        rows=rows,
        seed=seed,
        images=images,
        columns=options.parse_column_mapping(column),
        skip_bad_rows=skip_bad_rows,
        prompt=options.parse_prompt_overrides(prompt),
        max_prompt_tokens=max_prompt_tokens,
        max_response_tokens=max_response_tokens,
        engine=engine,
        dtype=dtype,
        batch_size=batch_size,
    )
    try:
        results = run.evaluate(settings)
    except KeyboardInterrupt:
        raise Interrupted("stopped; the same command resumes after the saved rows") from None
    if int(os.environ.get("RANK", 0)):
        return
    if as_json:
        print_lines(json.dumps(results, indent=2))
    else:
        benchmarks = results["benchmarks"]
        titles = {key: result.get("name", key) for key, result in benchmarks.items()}
        # A user's file may be named after a benchmark in the same directory.
        named = {key if title in benchmarks else title: benchmarks[key] for key, title in titles.items()}
        _print_results(named, results.get("out_of_domain"))


def score_predictions(
    file: Annotated[Path, typer.Argument(help="Rows with prediction and answer.")],
    benchmark: Annotated[str, typer.Option(help=f"{_BENCHMARK_NAMES}.")],
    second: Annotated[Path | None, typer.Argument(help="Another run on the same rows, to compare.")] = None,
    rule: RuleOption = AccuracyRule.AUTO,
    paper_rule: PaperRuleOption = False,
    judge_url: JudgeUrlOption = None,
    judge_model: JudgeModelOption = None,
    as_json: options.AsJson = False,
) -> None:
    """Score saved predictions: whole responses or bare answers."""
    from pointrft.evaluate.score import check_scoring, compare_predictions, score_file
    from pointrft.runs.evaluation_directory import get_verdicts_path

    scoring = Scoring(rule=rule, paper_rule=paper_rule, judge_url=judge_url, judge_model=judge_model)
    check_scoring([benchmark], scoring)
    runs = [
        score_file(
            path, benchmark, scoring, get_verdicts_path(path) if os.access(path.parent, os.W_OK) else None
        )
        for path in filter(None, (file, second))
    ]
    comparison = compare_predictions(*runs) if second else {}
    if as_json:
        extra = {"second": runs[1].result, "comparison": comparison} if second else {}
        print_lines(json.dumps(runs[0].result | extra, indent=2))
    elif second:
        _print_results({"first": runs[0].result, "second": runs[1].result})
        print_lines(
            f"Second minus first: {100 * comparison['difference']:+.2f} points. Only the first got "
            f"{comparison['only_first_right']} right, and only the second {comparison['only_second_right']}: "
            f"p = {comparison['p_value']:.3g} (McNemar's exact test)."
        )
    else:
        _print_results({benchmark: runs[0].result})


def ask(
    question: str,
    model: options.Model,
    image: Annotated[Path, typer.Option(help="The image to ask about.")],
    output: Annotated[
        Path | None, typer.Option(help="The marked image's path. By default ./NAME.points.png.")
    ] = None,
    max_response_tokens: options.Tokens = EvalSettings.max_response_tokens,
    dtype: options.Dtype = "auto",
) -> None:
    """Print a model's steps and answer, and save the image with its points."""
    import pointrft
    from pointrft.utils.filesystem import translate_write_errors

    output = output or Path(f"{image.stem}.points.png")
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp") or output.resolve() == image.resolve():
        raise PointRftError(f"--output {output} must be a .png, .jpg or .webp file other than the image")
    result = pointrft.ask(model, image, question, max_response_tokens, dtype)
    for step_number, tag, text in result.steps:
        if tag:
            coordinates = " ".join(f"({x:g}, {y:g})" for x, y in tag.points)
            text = f"{step_number}. {tag.label} at {coordinates}: {text}"
        print_lines(text)
    fallback = "none; the response reached --max-response-tokens" if result.truncated else "none"
    print_lines(f"Answer: {result.answer or fallback}")
    with translate_write_errors(output):
        result.image.save(output)
    print_lines(f"The marked image is in {output}")


def _print_results(results: Mapping[str, Any], mean: Mapping[str, Any] | None = None) -> None:
    header, rows, notes = build_results_table(results, mean)
    print_table(header, rows)
    print_lines("", "Percentages, with 95% intervals.", *notes)
