"""sft, rft, doctor and export."""

from pathlib import Path
from typing import Annotated

import typer

Recipe = Annotated[
    list[str] | None, typer.Argument(metavar="[RECIPE.toml] [key=value]...", show_default=False)
]


def sft(settings: Recipe = None) -> None:
    """Fine-tune on written responses. Needs output, model.path and data.train."""
    _run_stage("sft", settings or [])


def rft(settings: Recipe = None) -> None:
    """Train with GRPO on questions and answers. Needs output, model.path and data.train."""
    _run_stage("rft", settings or [])


def doctor(
    settings: Recipe = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="Plan for this many GPUs, not this node's.")] = None,
    gpu_gib: Annotated[float | None, typer.Option(min=1, help="Plan for GPUs with this much memory.")] = None,
) -> None:
    """Check versions, kernels and a recipe's engine on this machine, and print the recipe's memory plan."""
    from pointrft.doctor.run import run_doctor
    from pointrft.recipe import read_arguments

    run_doctor(read_arguments(settings or []), gpus, gpu_gib)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A directory such as RUN/checkpoints/step-000040.")],
    output: Annotated[Path, typer.Option(help="A new directory.")],
    model: Annotated[str | None, typer.Option(help="The run's base model, if it has been moved.")] = None,
) -> None:
    """Write a checkpoint's model as a Hugging Face directory."""
    from pointrft.train.checkpoint_export import export_checkpoint

    export_checkpoint(checkpoint, output, model)


def _run_stage(stage: str, arguments: list[str]) -> None:
    from pointrft.config import CONFIG_CLASSES
    from pointrft.recipe import build, read_arguments

    config = build(CONFIG_CLASSES[stage], read_arguments(arguments))
    from pointrft.train.run import train

    train(config)
