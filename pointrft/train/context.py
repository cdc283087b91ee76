"""The objects that a training step uses."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pointrft.processing.chat import ChatRenderer
from pointrft.rollout.interface import InferenceEngine
from pointrft.utils.errors import PointRftError

from .dataset import Dataset
from .engine import TrainEngine
from .timer import PhaseTimer


@dataclass(frozen=True)
class TrainerContext:
    data: Dataset
    renderer: ChatRenderer
    train_engine: TrainEngine
    inference_engine: InferenceEngine
    timer: PhaseTimer

    @contextmanager
    def activate_inference_engine(self) -> Iterator[InferenceEngine]:
        """Collective. Yields the engine with the current weights. The block must contain no collective.

        After a PointRftError on any rank the engine is closed, and the optimizer state is back on the device.
        """
        failure: PointRftError | None = None
        with self.train_engine.offload_optimizer_state():
            try:
                with self.train_engine.distributed.propagate_errors():
                    with (
                        self.timer.measure_phase("sync"),
                        self.train_engine.policy.stream_buckets() as buckets,
                    ):
                        self.inference_engine.update_weights(buckets)
                    yield self.inference_engine
                    self.inference_engine.release_memory()
            except PointRftError as error:
                # The optimizer state needs the engine's memory before a checkpoint can be saved.
                with suppress(PointRftError):
                    self.inference_engine.close()
                failure = error
        if failure:
            raise failure
