"""The `check` command."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pointrft.evaluate.settings import EvalSettings
from pointrft.utils.logging import print_lines, print_table

from . import options

_MAX_BAR_WIDTH = 40


def check(
    path: Annotated[
        Path, typer.Argument(help="A file, a published directory or a hub id. PATH@SPLIT names a split.")
    ],
    model: options.Model,
    against: Annotated[
        list[Path] | None, typer.Option(help="Evaluation data, to be searched for PATH's images.")
    ] = None,
    stage: Annotated[
        Literal["sft", "rft"] | None, typer.Option(help="By default sft, if any row has a response.")
    ] = None,
    allow_unlabeled: Annotated[
        bool,
        typer.Option("--allow-unlabeled", help="Accept structured or absent labels, for a custom reward."),
    ] = False,
    rows: Annotated[int | None, typer.Option(min=1, help="Check only a seeded subset of the rows.")] = None,
    seed: options.Seed = 0,
    images: options.Images = None,
    column: options.Columns = None,
    prompt: options.Prompt = None,
    max_prompt_tokens: options.Tokens = EvalSettings.max_prompt_tokens,
    max_response_tokens: options.Tokens = EvalSettings.max_response_tokens,
    as_json: options.AsJson = False,
) -> None:
    """Count a data set's tokens and list its bad rows. Loads no weights, and fails if a row is bad."""
    from pointrft.data.overlap import read_held_out_rows
    from pointrft.data.readers import ReadOptions, read_rows
    from pointrft.data.sources import find_first_split
    from pointrft.model.files import PretrainedModelFiles
    from pointrft.processing.dataset_stats import compute_dataset_stats
    from pointrft.processing.validation import TokenLimits

    columns = options.parse_column_mapping(column)
    split = find_first_split(path, "train", "test", "val")
    result = read_rows(path, split, ReadOptions(rows, seed, images, columns))
    held_out_sets = [
        read_held_out_rows(other, ReadOptions(images=images, columns=columns)) for other in against or []
    ]
    renderer = PretrainedModelFiles.open(
        model, options.parse_prompt_overrides(prompt), weights=False
    ).load_renderer()
    limits = TokenLimits(max_prompt_tokens, max_response_tokens)
    supervised = stage == "sft" if stage else None
    stats = compute_dataset_stats(result, held_out_sets, renderer, limits, supervised, not allow_unlabeled)
    (options.print_json if as_json else _print_stats)(stats)
    raise typer.Exit(1 if stats["problems"] or stats["not_compared"] else 0)


def _print_stats(stats: dict[str, Any]) -> None:
    print_lines(
        f"{stats['rows']} rows, {stats['good_rows']} good for {stats['stage']}, {stats['images']} images"
    )
    quantiles = ("min", "median", "p95", "max")
    if stats["lengths"]:
        print_lines("")
        print_table(
            ("", "total", *quantiles),
            (
                (kind.replace("_", " "), f"{stats[kind]:,}", *(f"{lengths[name]:,}" for name in quantiles))
                for kind, lengths in stats["lengths"].items()
            ),
        )
    for kind, lengths in stats["lengths"].items():
        _print_histogram(kind.replace("_", " "), lengths["histogram"])
    if shared := [f"{held_out} = {trained}" for trained, held_out in stats["shared_images"]]:
        _print_list("Evaluation images that are also in this data", shared)
    if stats["not_compared"]:
        _print_list("Evaluation rows or images that could not be compared", stats["not_compared"])
    _print_list("Bad rows", stats["problems"])


def _print_histogram(title: str, bins: list[dict[str, int]]) -> None:
    max_count = max(item["rows"] for item in bins)
    bars = [
        ("#" * math.ceil(item["rows"] * _MAX_BAR_WIDTH / max_count)).ljust(_MAX_BAR_WIDTH, "·")
        for item in bins
    ]
    print_lines("")
    print_table(
        (title, "rows", ""),
        (
            (f"{item['from']}-{item['to']}", f"{item['rows']:,}", bar)
            for item, bar in zip(bins, bars, strict=True)
        ),
    )


def _print_list(title: str, items: list[str]) -> None:
    print_lines("", f"{title}: {len(items):,}", *(f"  {item}" for item in items))
