"""The `annotate` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from pointrft.annotate.settings import AnnotateSettings, PointerStyle
from pointrft.config.reward import AccuracyRule
from pointrft.utils.errors import raise_if_errors

from . import options
from .evaluation import RuleOption

logger = logging.getLogger(__name__)

Url = Annotated[str, typer.Option(help="An OpenAI-compatible URL, such as http://localhost:8000/v1.")]


def annotate(
    path: Annotated[Path, typer.Argument(help="Images and questions, in any layout that training reads.")],
    output: Annotated[Path, typer.Option(help="The JSON Lines file to write, or to resume.")],
    reasoner_url: Url,
    reasoner_model: Annotated[str, typer.Option(help="The model that writes the steps.")],
    pointer_url: Url,
    pointer_model: Annotated[str, typer.Option(help="The model that locates the points.")],
    pointer_style: Annotated[
        PointerStyle | None,
        typer.Option(help="The pointer's prompt and frame. By default the Qwen model in its name, or molmo."),
    ] = None,
    rule: RuleOption = AccuracyRule.AUTO,
    rows: Annotated[int | None, typer.Option(min=1, help="Label only a seeded sample of rows.")] = None,
    seed: options.Seed = 0,
    images: options.Images = None,
    column: options.Columns = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Skip rows that cannot be read, and list them.")
    ] = False,
    concurrency: Annotated[
        int, typer.Option(min=1, max=256, help="The number of concurrent requests.")
    ] = AnnotateSettings.concurrency,
    timeout: Annotated[
        float, typer.Option(min=0.01, help="Seconds to wait for one reply.")
    ] = AnnotateSettings.timeout,
    retries: Annotated[
        int, typer.Option(min=0, help="Retries after a rate limit, server error or timeout.")
    ] = AnnotateSettings.retries,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The token limit of a reply. It is doubled after a truncated one.")
    ] = AnnotateSettings.max_tokens,
    max_pixels: Annotated[
        int, typer.Option(min=56 * 56, help="Larger images are sent scaled down.")
    ] = AnnotateSettings.max_pixels,
) -> None:
    """Write grounded SFT data with a reasoner and a pointer.

    Their keys come from POINTRFT_REASONER_API_KEY and POINTRFT_POINTER_API_KEY.
    """
    from pointrft.annotate import run
    from pointrft.data.readers import ReadOptions, read_rows

    settings = AnnotateSettings(
        output=output,
        reasoner_url=reasoner_url,
        reasoner_model=reasoner_model,
        pointer_url=pointer_url,
        pointer_model=pointer_model,
        pointer_style=pointer_style,
        rule=rule,
        concurrency=concurrency,
        timeout=timeout,
        retries=retries,
        max_tokens=max_tokens,
        max_pixels=max_pixels,
    )
    examples, problems = read_rows(
        path, "train", ReadOptions(rows, seed, images, options.parse_column_mapping(column))
    )
    if not (skip_bad_rows and examples):
        raise_if_errors(f"{path} (--skip-bad-rows skips bad rows)", problems)
    for problem in problems:
        logger.warning("skipped %s", problem)
    run.annotate(examples, settings)
