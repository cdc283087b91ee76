"""Optional copies of a run's metrics, with marked sample images, in TensorBoard and Weights & Biases."""

import importlib.util
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from pointrft.config import RunConfig
from pointrft.data.images import load_image
from pointrft.data.records import Example
from pointrft.grounding.drawing import draw_points
from pointrft.grounding.syntax import Tag
from pointrft.recipe import flatten_config
from pointrft.runs.run_directory import Metrics
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import write_atomically

LOGGED_SAMPLE_COUNT = 4
# Stored in the run's directory, so that a resumed run continues the same charts.
_WANDB_ID_FILE = ".wandb-id"


class LoggedSample(NamedTuple):
    example: Example
    text: str
    tags: tuple[Tag, ...]  # in raw pixels


class Tracker(Protocol):
    def log(self, row: Metrics, samples: Sequence[LoggedSample]) -> None: ...

    def close(self) -> None: ...


def check_tracker_packages(config: RunConfig) -> None:
    for package in _select_tracker_classes(config):
        if not importlib.util.find_spec(package):
            raise PointRftError(f"the log.* settings need {package}; install pointrft's `{package}` extra")


@contextmanager
def open_trackers(config: RunConfig) -> Iterator[list[Tracker]]:
    with ExitStack() as stack:
        classes = _select_tracker_classes(config).values()
        yield [stack.enter_context(closing(tracker_class(config))) for tracker_class in classes]


def _select_tracker_classes(config: RunConfig) -> dict[str, Callable[[RunConfig], Tracker]]:
    """By the name of the package that each needs."""
    classes: dict[str, Callable[[RunConfig], Tracker]] = {}
    if config.log.tensorboard:
        classes["tensorboard"] = TensorBoardTracker
    if config.log.wandb_project:
        classes["wandb"] = WandbTracker
    return classes


class TensorBoardTracker:
    def __init__(self, config: RunConfig) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(config.output / "tensorboard")

    def log(self, row: Metrics, samples: Sequence[LoggedSample]) -> None:
        step = int(row["step"])
        for name, value in row.items():
            self._writer.add_scalar(name, value, step)
        for index, (example, text, tags) in enumerate(samples):
            # Indented, since TensorBoard would read it as Markdown and drop the tags.
            lines = f"{example.question}\n{text}".splitlines()
            self._writer.add_text(f"samples/{index}", "".join(f"    {line}\n" for line in lines), step)
            if example.images:
                image = np.asarray(draw_points(load_image(example.images[0]), tags))
                self._writer.add_image(f"samples/{index}", image, step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class WandbTracker:
    def __init__(self, config: RunConfig) -> None:
        import wandb

        if not (file := config.output / _WANDB_ID_FILE).exists():
            write_atomically(file, uuid.uuid4().hex)
        try:
            self._run = wandb.init(
                project=config.log.wandb_project,
                name=config.output.name,
                dir=config.output,
                id=file.read_text(),
                resume="allow",
                config=flatten_config(config),
                allow_val_change=True,
            )
        except wandb.Error as error:
            raise PointRftError(f"log.wandb_project: {error}") from None
        # W&B's own step cannot decrease, as `step` does after a resume from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")
        self._image_class = wandb.Image

    def log(self, row: Metrics, samples: Sequence[LoggedSample]) -> None:
        images = [
            self._image_class(
                draw_points(load_image(example.images[0]), tags), caption=f"{example.question}\n{text}"
            )
            for example, text, tags in samples
            if example.images
        ]
        finite = {name: value for name, value in row.items() if math.isfinite(value)}
        self._run.log(finite | ({"samples": images} if images else {}))

    def close(self) -> None:
        self._run.finish()
