"""Chooses an inference engine and starts it."""

import importlib.util
from pathlib import Path

import numpy as np
import torch

from pointrft.config import EngineSettings
from pointrft.distributed.context import DistributedContext
from pointrft.model.files import PretrainedModelFiles
from pointrft.processing.chat import ChatRenderer
from pointrft.rollout.builtin.engine import BuiltinEngine
from pointrft.rollout.sglang.engine import SglangEngine
from pointrft.utils.errors import PointRftError

from .interface import EngineLimits, InferenceEngine


def choose_engine(settings: EngineSettings, on_gpu: bool) -> str:
    """Returns `builtin` or `sglang`. Raises if that engine cannot serve `settings` on this machine."""
    is_installed = importlib.util.find_spec("sglang") is not None
    engine = settings.engine
    if engine == "auto":
        engine = "sglang" if on_gpu and is_installed else "builtin"
    if engine == "sglang" and not is_installed:
        raise PointRftError(
            "rollout.engine=sglang needs SGLang; install pointrft's `sglang` extra, on Python 3.12"
        )
    if engine == "builtin" and settings.layout == "separate":
        raise PointRftError("rollout.layout=separate needs rollout.engine=sglang")
    if settings.draft_tokens and engine == "sglang" and (not on_gpu or torch.version.hip):
        # On other devices SGLang verifies drafts greedily at any temperature, which no log-prob would reveal.
        raise PointRftError("with rollout.engine=sglang, rollout.draft_tokens needs an NVIDIA GPU")
    return engine


def start_engine(
    settings: EngineSettings,
    model_files: PretrainedModelFiles,
    renderer: ChatRenderer,
    limits: EngineLimits,
    distributed: DistributedContext,
    seed: int,
    log_directory: Path | None = None,
) -> InferenceEngine:
    """If an SGLang engine fails, its log is kept in `log_directory`, or else in the temporary directory."""
    device = distributed.device
    if choose_engine(settings, device.type == "cuda") == "builtin":
        return BuiltinEngine(model_files.model_config, renderer, limits, device, settings.draft_tokens)
    if settings.layout == "separate" and device.type == "cuda":
        if (gpu_count := torch.cuda.device_count()) < 2 * distributed.local_world_size:
            raise PointRftError(
                f"rollout.layout=separate needs two GPUs for each rank, and this node has {gpu_count} GPUs "
                f"for {distributed.local_world_size} ranks"
            )
        device = torch.device("cuda", distributed.local_world_size + distributed.local_rank)
    engine_seed = int(np.random.default_rng([seed, distributed.rank]).integers(2**31))
    name = f"the SGLang engine of rank {distributed.rank}"
    return SglangEngine(settings, model_files, renderer, limits, device, engine_seed, name, log_directory)
