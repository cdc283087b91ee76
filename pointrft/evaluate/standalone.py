"""An inference engine on a saved model, without a trainer."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch

from pointrft.config import EngineSettings
from pointrft.distributed.context import DistributedContext
from pointrft.grounding.syntax import Syntax
from pointrft.memory.estimator import MemoryEstimator
from pointrft.memory.planner import plan_inference_memory
from pointrft.model.buckets import read_buckets
from pointrft.model.config import resolve_compute_dtype
from pointrft.model.files import PretrainedModelFiles
from pointrft.model.vlm import VisionLanguageModel
from pointrft.processing.chat import ChatRenderer
from pointrft.processing.style import get_default_instruction
from pointrft.rollout.factory import start_engine
from pointrft.rollout.interface import InferenceEngine

from .settings import Mode

_DIRECT_INSTRUCTION = "Answer with a single word, number or phrase."


def open_model(name: str, mode: Mode, overrides: Mapping[str, object]) -> PretrainedModelFiles:
    """The prompt style is that of `mode`, with the user's `overrides` applied on top."""
    model_files = PretrainedModelFiles.open(name, dict(overrides))
    if mode is Mode.SAVED:
        return model_files
    point_syntax = Syntax.XML if model_files.style.syntax is Syntax.NONE else model_files.style.syntax
    syntax = point_syntax if mode is Mode.POINTS else Syntax.NONE
    instruction = get_default_instruction(syntax, model_files.style.answer_format)
    instruction = _DIRECT_INSTRUCTION if mode is Mode.DIRECT else instruction
    style = model_files.style.apply_overrides(
        {"syntax": syntax, "instruction": overrides.get("instruction", instruction)}
    )
    return replace(model_files, style=style)


@contextmanager
def open_inference_engine(
    model_files: PretrainedModelFiles,
    renderer: ChatRenderer,
    settings: EngineSettings,
    dtype_name: str,
    max_model_len: int,
    distributed: DistributedContext,
    seed: int = 0,
) -> Iterator[InferenceEngine]:
    """Collective. `max_model_len` is the maximum number of tokens in one prompt and its response."""
    on_gpu = distributed.device.type == "cuda"
    dtype = resolve_compute_dtype(dtype_name, on_gpu)
    model = VisionLanguageModel.build_on_meta(model_files.model_config)
    with ExitStack() as stack:
        with distributed.propagate_errors():
            torch.cuda.empty_cache()
            free_bytes = torch.cuda.mem_get_info(distributed.device)[0] if on_gpu else None
            limits = plan_inference_memory(
                MemoryEstimator.from_model(model, dtype), dtype, free_bytes, max_model_len, settings.max_batch
            )
            engine = stack.enter_context(
                closing(start_engine(settings, model_files, renderer, limits, distributed, seed))
            )
            engine.update_weights(
                read_buckets(model_files.path, model.get_weight_shapes(), dtype, distributed.device)
            )
            if on_gpu:
                # An engine in another process has copied the buckets, but they stay allocated here until
                # their IPC handles are collected, and then stay in this process's caching allocator.
                torch.cuda.ipc_collect()
                torch.cuda.empty_cache()
        yield engine
