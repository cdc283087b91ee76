"""The `report` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from pointrft.config.reward import AccuracyRule
from pointrft.utils.errors import PointRftError

from .evaluation import RuleOption

logger = logging.getLogger(__name__)


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Directories of runs or evaluations, or SFT data to review."),
    ],
    output: Annotated[
        Path | None, typer.Option(help="By default report.html in the first directory.")
    ] = None,
    examples: Annotated[int, typer.Option(min=1, help="The maximum number shown of each set of rows.")] = 24,
    rule: RuleOption = AccuracyRule.AUTO,
) -> None:
    """Write one HTML page with curves, tables, and examples with their points."""
    from pointrft.report.page import write_report
    from pointrft.scoring.matcher import AnswerMatcher

    path = paths[0]
    output = output or (path / "report.html" if path.is_dir() else path.with_suffix(".report.html"))
    if output.suffix.lower() != ".html":
        raise PointRftError(f"--output {output} must end in .html")
    write_report(paths, output, examples, AnswerMatcher(rule))
    logger.info("The report is in %s", output)
