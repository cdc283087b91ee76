"""The `study` command."""

from typing import Annotated

import typer

from pointrft.utils.errors import Interrupted


def study(
    settings: Annotated[list[str], typer.Argument(metavar="STUDY.toml [key=value]...")],
    plan: Annotated[bool, typer.Option("--plan", help="List the training runs, and start none.")] = False,
) -> None:
    """Train and evaluate the paper's variants and ablations, and write their tables. Resumes."""
    from pointrft.recipe import read_arguments
    from pointrft.study.settings import Study

    parsed_study = Study.from_values(read_arguments(settings))
    from pointrft.study.run import run_study

    try:
        run_study(parsed_study, plan_only=plan)
    except KeyboardInterrupt:
        raise Interrupted("stopped; the same command resumes the study") from None
