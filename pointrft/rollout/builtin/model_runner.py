"""Runs the model's prefill and decode passes on the paged KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pointrft.data.records import Prompt
from pointrft.model.vlm import VisionLanguageModel
from pointrft.processing.packing import pack_groups
from pointrft_kernels import (
    BlockTables,
    DecodePlan,
    QueryKeyNorm,
    Rotation,
    SharedCache,
    TaskLayout,
    decode_attention,
    move_cache_slots,
    plan_decode,
    rotate_and_cache,
    sample_tokens,
)
from pointrft_kernels.decode_plan import IntArray
from pointrft_kernels.plan import upload_tensors

from .drafting import DraftTrees

type FloatArray = NDArray[np.float32]
type StepArrays = Mapping[str, NDArray[Any]]

_PLAN_TABLES = [field.name for field in fields(DecodePlan) if field.name != "layout"]


class SlotMoves(NamedTuple):
    sources: IntArray
    destinations: IntArray


class DecodeBatch(NamedTuple):
    trees: DraftTrees
    token_indices: IntArray  # (rows,): the index in its response of the token that each row samples
    positions: IntArray  # (rows,)
    uniforms: NDArray[np.float64]  # (rows,)
    prompts: BlockTables
    responses: BlockTables
    moves: SlotMoves  # applied before the forward pass


class ModelRunner:
    """Launches each kernel from Python. A decode step synchronizes once, in `wait_for_samples`."""

    def __init__(self, model: VisionLanguageModel, cache: Tensor, banned: Tensor) -> None:
        """`cache` is (layers, 2, kv_heads, blocks, block_size, head_dim), `banned` a (vocab_size,) mask."""
        self._model, self.cache, self._banned = model, cache, banned
        self._layer_caches = [SharedCache(*layer) for layer in cache]
        self._layout = TaskLayout.from_cache(cache[0, 0], model.model_config.text.num_attention_heads)
        self._temperature = torch.ones(1, dtype=torch.float64, device=cache.device)
        self._samples = torch.empty(2, 0, dtype=torch.int32)

    def set_temperature(self, temperature: float) -> None:
        self._temperature.fill_(temperature)

    def run_prefill(
        self,
        prompts: Sequence[Prompt],
        slots: IntArray,
        prompt_indices: IntArray,
        uniforms: NDArray[np.float64],
        sequence_ids: IntArray,
    ) -> tuple[IntArray, FloatArray, IntArray]:
        """Stores the prompts' keys at `slots`. The other arrays have one entry per sequence.

        Returns each sequence's first token and its log-prob, and the position that follows each prompt.
        """
        inputs = self._upload({"slots": slots.astype(np.int64), "rows": prompt_indices, "uniforms": uniforms})

        def store_kv(layer_index: int, key: Tensor, value: Tensor) -> None:
            self._layer_caches[layer_index].store(inputs["slots"], key, value)

        # A response of one token adds no row, and requests the logits after the prompt.
        groups = [(Prompt(p.token_ids, p.images, p.image_offsets), [[0]]) for p in prompts]
        batch = pack_groups(groups, self._model.model_config.vision.patch_config)
        logits = self._model(batch.to(self.cache.device), F.linear, store_kv=store_kv)
        self._samples = self._sample(logits.index_select(0, inputs["rows"]), inputs["uniforms"])
        return *self.wait_for_samples(), batch.text.next_position.numpy()

    def launch_decode(self, batch: DecodeBatch) -> IntArray:
        """Returns the cache slot of each row."""
        trees = batch.trees
        tables = plan_decode(trees.cu_rows, trees.subtree_ends, batch.prompts, batch.responses, self._layout)
        inputs: StepArrays = {
            "token_ids": trees.token_ids,
            "positions": batch.positions,
            "uniforms": batch.uniforms,
        }
        self._launch_step({**tables, **inputs, **_get_move_arrays(batch.moves)})
        return tables["slots"]

    def wait_for_samples(self) -> tuple[IntArray, FloatArray]:
        """Each row's token id and log-prob."""
        token_ids, logprob_bits = self._samples.cpu().numpy()
        return token_ids, logprob_bits.view(np.float32)

    def move_slots(self, moves: SlotMoves) -> None:
        move_cache_slots(self.cache, *self._upload(_get_move_arrays(moves)).values())

    def _launch_step(self, arrays: StepArrays) -> None:
        self._samples = self._run_step(self._upload(arrays))

    @torch.inference_mode()
    def _run_step(self, inputs: Mapping[str, Tensor]) -> Tensor:
        plan = DecodePlan(self._layout, **{name: inputs[name] for name in _PLAN_TABLES})

        def attend(
            index: int,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            rotation: Rotation,
            norm: QueryKeyNorm | None,
        ) -> Tensor:
            cache = self._layer_caches[index]
            query = rotate_and_cache(query, key, value, cache, plan.slots, rotation, norm)
            return decode_attention(query, cache, plan)

        move_cache_slots(
            self.cache, inputs["move_sources"], inputs["move_destinations"], inputs["move_count"]
        )
        logits = self._model.decode(inputs["token_ids"], inputs["positions"], attend)
        return self._sample(logits, inputs["uniforms"])

    def _sample(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """Returns (2, rows) int32: token ids, and the bits of their log-probs, for one copy to the host."""
        token_ids, logprobs = sample_tokens(logits, uniforms, self._temperature, self._banned)
        return torch.stack([token_ids, logprobs.view(torch.int32)])

    def _upload(self, arrays: StepArrays) -> dict[str, Tensor]:
        tensors = [torch.from_numpy(array) for array in arrays.values()]
        tensors = tensors if self.cache.is_cpu else upload_tensors(tensors, self.cache.device)
        return dict(zip(arrays, tensors, strict=True))


def _get_move_arrays(moves: SlotMoves) -> dict[str, IntArray]:
    move_count = np.array([len(moves.sources)], np.int32)
    return {"move_sources": moves.sources, "move_destinations": moves.destinations, "move_count": move_count}
