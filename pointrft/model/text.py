"""The language model. The caller supplies attention, so training and decoding run the same layers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from pointrft_kernels import QueryKeyNorm, Rotation, RowMap, gather_rows, mrope_rotation

from .config import TextConfig
from .layers import GatedMlp, Linear, RmsNorm, run_residual_block

# (layer index, query, key, value, rotation, norm) -> (tokens, heads, head_dim). It applies the norm and
# the rotation itself, because decoding fuses them with the cache write.
AttentionFunction = Callable[[int, Tensor, Tensor, Tensor, Rotation, QueryKeyNorm | None], Tensor]


class SelfAttention(nn.Module):
    def __init__(self, config: TextConfig, layer_index: int) -> None:
        super().__init__()
        self.config, self.layer_index = config, layer_index
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, query_size, bias=config.qkv_bias)
        self.k_proj = Linear(config.hidden_size, key_size, bias=config.qkv_bias)
        self.v_proj = Linear(config.hidden_size, key_size, bias=config.qkv_bias)
        self.o_proj = Linear(query_size, config.hidden_size, bias=False)
        if config.qk_norm:
            self.q_norm = RmsNorm(config.head_dim, config.rms_norm_eps)
            self.k_norm = RmsNorm(config.head_dim, config.rms_norm_eps)

    def forward(
        self, x: Tensor, rotation: Rotation, attend: AttentionFunction, output_rows: RowMap | None
    ) -> Tensor:
        """From (tokens, hidden_size) to (output rows, hidden_size)."""
        config = self.config
        heads = self.q_proj(x, [self.k_proj, self.v_proj]).view(len(x), -1, config.head_dim)
        query, key, value = heads.split([config.num_attention_heads, *[config.num_key_value_heads] * 2], 1)
        norm = None
        if config.qk_norm:
            norm = QueryKeyNorm(self.q_norm.weight, self.k_norm.weight, config.rms_norm_eps)
        attended = attend(self.layer_index, query, key, value, rotation, norm).flatten(1)
        output: Tensor = self.o_proj(attended if output_rows is None else gather_rows(attended, output_rows))
        return output


class DecoderLayer(nn.Module):
    def __init__(self, config: TextConfig, layer_index: int) -> None:
        super().__init__()
        self.input_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, layer_index)
        self.post_attention_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMlp(config.hidden_size, config.intermediate_size, bias=False)

    def forward(
        self,
        hidden: Tensor,
        residual: Tensor | None,
        rotation: Rotation,
        attend: AttentionFunction,
        output_rows: RowMap | None,
        recompute: bool,
    ) -> tuple[Tensor, Tensor]:
        """The layer's input and output are each `hidden + residual`, of shape (tokens, hidden_size)."""

        def run_block(hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            hidden, total = self.input_layernorm(hidden, residual)
            hidden = self.self_attn(hidden, rotation, attend, output_rows)
            total = total if output_rows is None else gather_rows(total, output_rows)
            hidden, total = self.post_attention_layernorm(hidden, total)
            return self.mlp(hidden), total

        return run_residual_block(run_block, hidden, residual, recompute)

    def list_linear_groups(self) -> list[list[Linear]]:
        """The layers of each group read one input, and run as one matmul."""
        attention, mlp = self.self_attn, self.mlp
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


class TextModel(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.config = config
        # Given a weight, the constructor skips a random initialization, which is slow on the meta device.
        embedding = torch.empty(config.vocab_size, config.hidden_size)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, _weight=embedding)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self,
        embeddings: Tensor,
        positions: Tensor,
        attend: AttentionFunction,
        output_rows: RowMap | None = None,
        recompute_fraction: float = 0.0,
        deepstack_inputs: Sequence[Tensor] = (),
    ) -> Tensor:
        """From (tokens, hidden_size) `embeddings` and (3, tokens) `positions` to (output rows, hidden_size).

        The last layer drops the other rows after its attention. `deepstack_inputs[n]` has the shape of
        `embeddings`, and is added to the output of layer n.
        """
        config = self.config
        rotation = mrope_rotation(
            positions, config.mrope_sections, config.rope_theta, config.mrope_interleaved
        )
        hidden, residual = embeddings, None
        for index, layer in enumerate(self.layers):
            rows = output_rows if index == config.num_hidden_layers - 1 else None
            recompute = index < recompute_fraction * config.num_hidden_layers
            hidden, residual = layer(hidden, residual, rotation, attend, rows, recompute)
            if index < len(deepstack_inputs):
                addend = deepstack_inputs[index]
                hidden = hidden + (addend if rows is None else gather_rows(addend, rows))
        output: Tensor = self.norm(hidden, residual)[0]
        return output
