"""Each kernel, forward and backward, against its PyTorch reference in fp32, at a model's real sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import pointrft_kernels as ops
from pointrft.synthetic.random_model import ModelSizes

# Relative errors. One rounding to bf16 alone gives about 2e-3.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_BLOCK_SIZE = 64


@dataclass(frozen=True)
class KernelChecks:
    """`compute_error(name)` is the largest relative error among that kernel's outputs and gradients."""

    NAMES = (
        *("patches", "gather", "rotary", "rms_norm", "linear", "text_attention", "vision_attention"),
        *("decoding", "sampling", "cross_entropy", "policy_loss"),
    )

    sizes: ModelSizes
    device: torch.device
    dtype: torch.dtype
    token_grid: tuple[int, int] = (20, 29)
    response_lengths: tuple[int, ...] = (200, 1, 37, 263, 150)

    def compute_error(self, name: str) -> float:
        return float(getattr(self, f"_check_{name}")())

    def _check_patches(self) -> float:
        byte_count = len(self._images.byte_offsets) * 3 * self._images.patch_size**2
        pixels = torch.randint(256, (byte_count,), dtype=torch.uint8, device=self.device)
        mean, std = (0.48, 0.46, 0.41), (0.27, 0.26, 0.28)
        return self._compare(lambda x: ops.cut_patches(pixels, self._images, mean, std, x.dtype), (1,))

    def _check_gather(self) -> float:
        text, hidden_size = self._text, self.sizes.hidden_size
        return self._compare(
            lambda features, x: ops.gather_rows(ops.gather_rows(features, text.features, x), text.keys),
            (text.features.source_count, hidden_size),
            (len(text.token_ids), hidden_size),
        )

    def _check_rotary(self) -> float:
        text = self._build_rotation(self._text.positions)
        vision = ops.vision_rotation(self._images.positions, self._vision_shape[3], 1e4)
        return max(
            self._compare(lambda q, k: torch.cat(ops.rotate(q, k, text), 1), *self._text_shapes[:2]),
            self._compare(
                lambda qkv: torch.cat(ops.rotate(qkv[:, 0], qkv[:, 1], vision)), self._vision_shape
            ),
        )

    def _check_rms_norm(self) -> float:
        def normalize_twice(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
            normalized, total = ops.add_rms_norm(x, residual, weight, 1e-6)
            return ops.rms_norm(normalized, weight, 1e-6) + total

        sizes = self.sizes.hidden_size, self.sizes.vision_hidden_size
        token_count = len(self._text.token_ids)
        return max(self._compare(normalize_twice, *[(token_count, size)] * 2, (size,)) for size in sizes)

    def _check_linear(self) -> float:
        hidden_size, intermediate_size = self.sizes.hidden_size, self.sizes.intermediate_size

        def run_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
            return ops.fused_linear(ops.fused_linear(x / 64, [gate, up]), [down], swiglu_input=True)

        weight_shape = (intermediate_size, hidden_size)
        return self._compare(
            run_mlp, (len(self._text.token_ids), hidden_size), weight_shape, weight_shape, weight_shape[::-1]
        )

    def _check_text_attention(self) -> float:
        """With grouped key heads, and more keys than queries, which shows the mask's alignment."""

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            key, value = (ops.gather_rows(x, self._text.keys) for x in (key, value))
            return ops.packed_attention(query, key, value, self._text.segments, causal=True)

        return self._compare(attend, *self._text_shapes)

    def _check_vision_attention(self) -> float:
        def attend(qkv: Tensor) -> Tensor:
            query, key, value = qkv.unbind(1)
            segments = self._images.windows, self._images.images
            return torch.cat([ops.packed_attention(query, key, value, s, causal=False) for s in segments])

        return self._compare(attend, self._vision_shape)

    def _check_decoding(self) -> float:
        """Two sequences share a prompt. The first has a branching draft tree, and the second has no draft."""
        (_, num_heads, head_dim), (_, num_kv_heads, _), _ = self._text_shapes
        cu_rows, subtree_ends = np.array([0, 4, 5], np.int32), np.array([4, 3, 3, 4, 5], np.int32)
        prompts = ops.BlockTables(np.array([[4, 0], [4, 0]], np.int32), np.array([70, 70], np.int32))
        responses = ops.BlockTables(np.array([[1, 3], [2, 0]], np.int32), np.array([62, 5], np.int32))
        rotation = self._build_rotation(torch.arange(5, device=self.device).expand(3, -1))

        @torch.no_grad()
        def run_step(query: Tensor, key: Tensor, value: Tensor, blocks: Tensor) -> Tensor:
            cache = ops.SharedCache(*blocks)
            layout = ops.TaskLayout.from_cache(cache.keys, num_heads)
            tables = ops.plan_decode(cu_rows, subtree_ends, prompts, responses, layout)
            plan = ops.DecodePlan.from_tables(tables, layout, self.device)
            query = ops.rotate_and_cache(query, key, value, cache, plan.slots, rotation)
            return ops.decode_attention(query, cache, plan)

        shapes = [(5, count, head_dim) for count in (num_heads, num_kv_heads, num_kv_heads)]
        return self._compare(run_step, *shapes, (2, num_kv_heads, 5, _BLOCK_SIZE, head_dim))

    def _check_sampling(self) -> float:
        uniforms = torch.linspace(0.05, 0.95, 5, dtype=torch.float64, device=self.device)
        temperature = uniforms.new_full((1,), 0.25)

        @torch.no_grad()
        def sample(logits: Tensor) -> Tensor:
            return ops.sample_tokens(logits, uniforms, temperature, self._banned)[1]

        return self._compare(sample, (len(uniforms), self._vocab_size))

    def _check_cross_entropy(self) -> float:
        return self._compare_head(lambda *inputs: ops.cross_entropy(*inputs, chunk_rows=300))

    def _check_policy_loss(self) -> float:
        rewards = torch.arange(len(self.response_lengths), device=self.device).square().float()[None]
        banned = self._banned

        def compute_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> ops.HeadOutput:
            # Ratios lie well inside or well outside the clip range, where rounding cannot move them across.
            logprobs = ops.score_tokens(hidden, weight, targets, temperature=0.9, banned=banned).logprob
            old = logprobs + torch.arange(len(logprobs), device=self.device) % 3 * 0.6 - 0.6
            terms = ops.PolicyTerms(
                rewards,
                self._text.response,
                old,
                old + 0.1,
                logprobs - 0.5,
                kl_weight=0.1,
                entropy_weight=0.01,
            )
            return ops.policy_loss(hidden, weight, targets, terms, temperature=0.9, banned=banned)

        return self._compare_head(compute_loss)

    def _compare_head(self, compute_loss: Callable[[Tensor, Tensor, Tensor], ops.HeadOutput]) -> float:
        token_count, hidden_size = sum(self.response_lengths), self.sizes.hidden_size
        targets = torch.randint(self._vocab_size - 5, (token_count,), device=self.device)

        def run_head(hidden: Tensor, weight: Tensor) -> list[Tensor]:
            output = compute_loss(hidden, weight * hidden_size**-0.5, targets)
            return [output.loss, output.tokens.logprob, output.tokens.entropy]

        return self._compare(run_head, (token_count, hidden_size), (self._vocab_size, hidden_size))

    def _compare(self, function: Callable[..., Tensor | list[Tensor]], *shapes: Sequence[int]) -> float:
        def run_function(is_reference: bool) -> list[Tensor]:
            generator = torch.Generator(self.device).manual_seed(0)

            def draw_tensor(shape: Sequence[int]) -> Tensor:
                tensor = torch.randn(shape, generator=generator, device=self.device).to(self.dtype)
                return tensor.float() if is_reference else tensor

            leaves = [draw_tensor(shape).requires_grad_() for shape in shapes]
            with ops.references(is_reference):
                output = function(*(leaf.clone() for leaf in leaves))
                outputs = output if isinstance(output, list) else [output]
                results = [x.detach().clone() for x in outputs]
                if outputs[0].requires_grad:
                    cotangent = draw_tensor(outputs[0].shape).to(outputs[0].dtype)
                    results += torch.autograd.grad(outputs[0], leaves, cotangent)
            return results

        pairs = zip(run_function(is_reference=False), run_function(is_reference=True), strict=True)
        errors = [(actual.float() - expected).norm() / expected.norm() for actual, expected in pairs]
        return torch.stack(errors).max().nan_to_num(torch.inf).item()

    def _build_rotation(self, positions: Tensor) -> ops.Rotation:
        count = self._text_shapes[0][2] // 2
        return ops.mrope_rotation(positions, (count - 2 * (count // 3), count // 3, count // 3), 1e6)

    @cached_property
    def _plans(self) -> tuple[ops.TextPlan, ops.ImagePlan]:
        (height, width), patch_config = self.token_grid, ops.PatchConfig()
        responses = [[0] * length for length in self.response_lengths]
        group = ops.PromptGroup([0] * (height * width + 11), [(4, 0)], responses)
        side = patch_config.pixels_per_token
        text, images = ops.plan_batch([group], [(side * height, side * width)], patch_config)
        return text.to(self.device), images.to(self.device)

    @property
    def _text(self) -> ops.TextPlan:
        return self._plans[0]

    @property
    def _images(self) -> ops.ImagePlan:
        return self._plans[1]

    @property
    def _vocab_size(self) -> int:
        return self.sizes.vocab_size or 301

    @property
    def _banned(self) -> Tensor:
        return torch.arange(self._vocab_size, device=self.device) >= self._vocab_size - 5

    @property
    def _text_shapes(self) -> list[tuple[int, int, int]]:
        """Of the queries, the keys and the values."""
        sizes = self.sizes
        head_dim = sizes.head_dim or sizes.hidden_size // sizes.num_attention_heads
        head_counts = sizes.num_attention_heads, sizes.num_key_value_heads, sizes.num_key_value_heads
        return [(len(self._text.token_ids), count, head_dim) for count in head_counts]

    @property
    def _vision_shape(self) -> tuple[int, int, int, int]:
        num_heads = self.sizes.vision_num_heads
        return len(self._images.byte_offsets), 3, num_heads, self.sizes.vision_hidden_size // num_heads
