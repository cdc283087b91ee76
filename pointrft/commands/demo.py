"""The `demo` command."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    output: Annotated[Path, typer.Option(help="A new directory for the charts, runs and marked images.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value]...", show_default=False)
    ] = None,
    model_type: Annotated[
        str | None, typer.Option(help="The tiny model's architecture: qwen2_5_vl (the default) or qwen3_vl.")
    ] = None,
) -> None:
    """Train a tiny model on drawn charts, with SFT and then GRPO. Downloads nothing."""
    from pointrft.demo.run import run_demo
    from pointrft.recipe import read_arguments

    run_demo(output, read_arguments(settings or []), model_type)
