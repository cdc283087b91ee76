"""The built-in inference engine: our own model code on unsharded weights, with no collectives."""

import math
from collections.abc import Iterable, Sequence

import torch

from pointrft.data.records import Response
from pointrft.model.buckets import Bucket, count_bucket_elements, order_for_fusion
from pointrft.model.config import ModelConfig
from pointrft.model.cpu_matmul import PADDED_ROW_COUNT
from pointrft.model.vlm import VisionLanguageModel
from pointrft.processing.chat import ChatRenderer
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import DecodeStats, EngineLimits, Request
from pointrft.utils.errors import PointRftError, raise_if_errors
from pointrft_kernels import Drafter, uses_triton

from .device_memory import reserve_buffer
from .drafting import NO_DRAFTS, DraftBudget, HistoryIndex
from .graph_runner import MAX_DRAFT_ROWS, GraphRunner
from .model_runner import ModelRunner
from .scheduler import SamplingParams, Scheduler

GPU_BLOCK_SIZE, CPU_BLOCK_SIZE = 64, 16
GPU_MIN_DRAFT_PROBABILITY = 0.001
# On a CPU only a few rows are free, and an improbable draft costs more than it gains. The budget is fixed so
# that runs repeat bit for bit.
CPU_DRAFT_BUDGET = DraftBudget(PADDED_ROW_COUNT, PADDED_ROW_COUNT - 1, min_probability=0.1)


class BuiltinEngine:
    def __init__(
        self,
        model_config: ModelConfig,
        renderer: ChatRenderer,
        limits: EngineLimits,
        device: torch.device,
        draft_tokens: int | None = None,
    ) -> None:
        """`draft_tokens` is the most draft tokens of one sequence in a step. None leaves it to the budget."""
        self._renderer, self._limits, self._device = renderer, limits, device
        self._draft_tokens = MAX_DRAFT_ROWS if draft_tokens is None else draft_tokens
        self._model = VisionLanguageModel.build_on_meta(model_config).requires_grad_(False)
        self._drafter, self._budget = Drafter(), NO_DRAFTS
        self._history_index = HistoryIndex(self._drafter)
        # Until `set_history` is called, the engine drafts from its own earlier responses.
        self._own_history: ResponseHistory | None = ResponseHistory()
        self._runner: ModelRunner | None = None
        self.decode_stats = DecodeStats()

        shapes = order_for_fusion(self._model.get_weight_shapes())
        self._weight_buffer = reserve_buffer(count_bucket_elements(shapes), limits.dtype, device)
        self._weights = Bucket.from_buffer(self._weight_buffer.tensor, shapes).tensors
        self._model.assign_parameters(self._weights)

        text, block_size = model_config.text, GPU_BLOCK_SIZE if device.type == "cuda" else CPU_BLOCK_SIZE
        # A prompt and a response each start a new block, so one sequence can waste up to two.
        block_count = 2 + math.ceil(max(limits.cache_tokens, limits.max_model_len) / block_size)
        block_count = min(
            block_count, limits.max_num_seqs * (2 + math.ceil(limits.max_model_len / block_size))
        )
        block_count += bool(self._draft_tokens) * MAX_DRAFT_ROWS // block_size
        shape = (text.num_hidden_layers, 2, text.num_key_value_heads, block_count, block_size, text.head_dim)
        self._cache_buffer = reserve_buffer(math.prod(shape), limits.dtype, device)
        self._cache = self._cache_buffer.tensor.view(shape)
        self._has_weights = False

    @torch.no_grad()
    def update_weights(self, buckets: Iterable[Bucket]) -> None:
        self._weight_buffer.allocate()
        missing = dict.fromkeys(self._weights)
        for bucket in buckets:
            destinations = [self._weights[name] for name in bucket.tensors]
            torch._foreach_copy_(destinations, list(bucket.tensors.values()))
            for name in bucket.tensors:
                missing.pop(name, None)
        raise_if_errors("the weights of the built-in engine", [f"{name} was not sent" for name in missing])
        self._model.set_weights_packed(True)
        self._has_weights = True

    def set_history(self, history: ResponseHistory) -> None:
        self._own_history = None
        if self._draft_tokens:
            self._history_index.update(history)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], temperature: float) -> list[list[Response]]:
        self.decode_stats = DecodeStats()
        if not requests:
            return []
        if not self._has_weights:
            raise RuntimeError("`update_weights` must be called before `generate`")
        length = max(len(request.prompt.token_ids) + max(request.max_tokens) for request in requests)
        if length > self._limits.max_model_len:
            raise PointRftError(
                f"a sequence of {length} tokens is over max_model_len ({self._limits.max_model_len})"
            )
        self._cache_buffer.allocate()
        runner = self._runner = self._runner or self._start_runner()
        runner.set_temperature(temperature)
        sampling = SamplingParams(temperature, self._renderer.stop_token_ids, self._renderer.banned_token_ids)
        scheduler = Scheduler(requests, sampling, runner, self._limits, self._drafter, self._budget)
        groups = scheduler.run()
        self.decode_stats = scheduler.stats
        if self._own_history is not None and self._draft_tokens:
            self._own_history.extend(response.token_ids for group in groups for response in group)
            self._history_index.update(self._own_history)
        return groups

    def release_memory(self) -> None:
        self._has_weights = False
        self._model.set_weights_packed(False)
        self._weight_buffer.release()
        self._cache_buffer.release()

    def close(self) -> None:
        self.release_memory()
        self._runner = None

    def _start_runner(self) -> ModelRunner:
        """Also sets the draft budget."""
        banned = self._renderer.build_banned_mask(self._model.model_config.text.vocab_size, self._device)
        budget = CPU_DRAFT_BUDGET
        if self._cache.is_cuda and uses_triton(self._cache):
            max_rows = max(self._limits.max_num_seqs, MAX_DRAFT_ROWS * bool(self._draft_tokens))
            runner: ModelRunner = (graphs := GraphRunner(self._model, self._cache, banned, max_rows))
            if self._draft_tokens:
                budget = DraftBudget(graphs.measure_draft_rows(), MAX_DRAFT_ROWS, GPU_MIN_DRAFT_PROBABILITY)
        else:
            runner = ModelRunner(self._model, self._cache, banned)
        if self._draft_tokens:
            self._budget = budget._replace(max_draft_tokens=min(budget.max_draft_tokens, self._draft_tokens))
        return runner
