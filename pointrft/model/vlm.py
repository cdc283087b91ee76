"""A vision-language model of any family, on packed batches. Parameters have Qwen2.5-VL's checkpoint names."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pointrft.processing.packing import PackedBatch
from pointrft_kernels import QueryKeyNorm, Rotation, gather_rows, packed_attention, rotate

from .config import ModelConfig
from .cpu_matmul import Matmul, pack_weights
from .layers import Linear
from .text import AttentionFunction, DecoderLayer, TextModel


class ParameterCounts(NamedTuple):
    total: int
    vision_blocks: int
    text_layers: int
    head: int  # also when it is tied to the embedding


class VisionLanguageModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.model_config, text = config, config.text
        self.visual = config.spec.build_vision_tower(config)
        self.model = TextModel(text)
        # A tied head has no parameter of its own, so nothing can untie it.
        self.lm_head = (
            None if text.tie_word_embeddings else nn.Linear(text.hidden_size, text.vocab_size, False)
        )
        self._packed_head: Matmul | None = None

    @classmethod
    def build_on_meta(cls, config: ModelConfig) -> Self:
        with torch.device("meta"):
            return cls(config)

    def get_weight_shapes(self) -> dict[str, torch.Size]:
        return {name: parameter.shape for name, parameter in self.named_parameters()}

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.model.embed_tokens).weight

    def list_fsdp_units(self) -> list[nn.Module]:
        """The repeated layers. The model itself is the root unit, which holds the other parameters."""
        return [*cast(nn.ModuleList, self.visual.blocks), *self.model.layers]

    def list_linear_groups(self) -> list[list[Linear]]:
        """Of the text layers."""
        layers = cast(Iterable[DecoderLayer], self.model.layers)
        return [group for layer in layers for group in layer.list_linear_groups()]

    def freeze_vision_tower(self) -> None:
        self.visual.requires_grad_(False)

    def count_parameters(self, trainable_only: bool = False) -> ParameterCounts:
        def count(parameters: Iterable[Tensor]) -> int:
            return sum(p.numel() for p in parameters if p.requires_grad or not trainable_only)

        modules = self, cast(nn.ModuleList, self.visual.blocks), self.model.layers
        total, vision_blocks, text_layers = (count(module.parameters()) for module in modules)
        return ParameterCounts(total, vision_blocks, text_layers, count([self.head_weight]))

    def assign_parameters(self, tensors: Mapping[str, Tensor]) -> None:
        """Makes the named parameters views of `tensors`, without a copy."""
        for name, tensor in tensors.items():
            module_name, _, attribute = name.rpartition(".")
            module = self.get_submodule(module_name)
            setattr(module, attribute, nn.Parameter(tensor, getattr(module, attribute).requires_grad))

    def set_weights_packed(self, packed: bool) -> None:
        """For inference on a CPU. Packed copies do not follow later changes of the parameters."""
        for group in self.list_linear_groups():
            biases = [] if group[0].bias is None else [layer.bias for layer in group]
            weights = [layer.weight for layer in group]
            group[0].packed_matmul = pack_weights(weights, biases) if packed else None
        self._packed_head = pack_weights([self.head_weight]) if packed else None

    def forward[Result](
        self,
        batch: PackedBatch,
        head: Callable[[Tensor, Tensor], Result],
        recompute_fraction: float = 0.0,
        store_kv: Callable[[int, Tensor, Tensor], None] | None = None,
    ) -> Result:
        """Returns `head(hidden, weight)`, for shapes (targets, hidden_size) and (vocab_size, hidden_size).

        The head runs in here because under FSDP its weight is unsharded only during this call.
        `recompute_fraction` of the layers save no activations. `store_kv` gets each layer's index, and its
        keys and values as (tokens, kv_heads, head_dim).
        """
        text = batch.text

        def attend(
            index: int,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            rotation: Rotation,
            norm: QueryKeyNorm | None,
        ) -> Tensor:
            if norm:
                query, key = norm.apply(query, key)
            query, key = rotate(query, key, rotation)
            if store_kv:
                store_kv(index, key, value)
            if len(text.keys.index) > len(key):
                key, value = gather_rows(key, text.keys), gather_rows(value, text.keys)
            return packed_attention(query, key, value, text.segments, causal=True)

        embeddings, deepstack_inputs = self.model.embed_tokens(text.token_ids), []
        if batch.pixels:
            features, *deepstack = self.visual(batch.concatenate_pixels(), batch.images, recompute_fraction)
            deepstack_inputs = [
                gather_rows(x, text.features, torch.zeros_like(embeddings)) for x in deepstack
            ]
            embeddings = gather_rows(features, text.features, fill=embeddings)
        hidden = self.model(
            embeddings, text.positions, attend, text.logits_indices, recompute_fraction, deepstack_inputs
        )
        return head(hidden, self.head_weight)

    def decode(self, token_ids: Tensor, positions: Tensor, attend: AttentionFunction) -> Tensor:
        """From (rows,) text `token_ids` and `positions` to (rows, vocab_size) logits."""
        hidden = self.model(self.model.embed_tokens(token_ids), positions.expand(3, -1), attend)
        return self._packed_head(hidden) if self._packed_head else F.linear(hidden, self.head_weight)
