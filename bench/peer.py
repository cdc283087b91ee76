"""transformers' model at its best settings."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AutoImageProcessor, AutoModelForImageTextToText

from pointrft.data.records import Prompt
from pointrft_kernels import get_attention_backend
from pointrft_kernels.attention import import_torch_varlen

from .workload import Workload


def load_model(workload: Workload, dtype: torch.dtype, use_liger: bool = True) -> Any:
    attention = "flash_attention_2" if workload.on_gpu and get_attention_backend() == "flash-attn" else "sdpa"
    model = AutoModelForImageTextToText.from_pretrained(
        workload.model_files.path, dtype=dtype, attn_implementation=attention, device_map=workload.device
    )
    if workload.on_gpu and attention == "sdpa":
        # Without flash-attn the tower would attend to one window at a time, in a Python loop.
        AttentionInterface.register("torch_flash", _call_vision_flash_attention)
        model.model.visual.config._attn_implementation = "torch_flash"
    if workload.on_gpu:
        # The same arithmetic as its Conv3d, so that cuDNN's choice of kernel cannot slow the peer.
        projection = (embedding := model.model.visual.patch_embed).proj
        embedding.forward = lambda x: F.linear(
            x.to(projection.weight.dtype), projection.weight.flatten(1), projection.bias
        )
    # cuDNN's attention makes a new plan for every length, and so for every decoded token.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    model.generate = sdpa_kernel(backends)(model.generate)
    if use_liger and workload.on_gpu and importlib.util.find_spec("liger_kernel"):
        from liger_kernel import transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(
            model=model, fused_linear_cross_entropy=False
        )
    return model


def _call_vision_flash_attention(_: object, *heads: Tensor, **options: Any) -> tuple[Any, None]:
    """The kernel that we use. transformers passes cu_seqlens to any attention with "flash" in its name."""
    query, key, value = (x[0].transpose(0, 1) for x in heads)
    cu_seqlens, max_seqlen = options["cu_seq_lens_q"], int(options["max_length_q"])
    return import_torch_varlen()(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), None


def load_trainable_model(workload: Workload) -> Any:
    """With fp32 master weights and bf16 compute on a GPU, as ours has."""
    model = load_model(workload, torch.float32)
    if workload.on_gpu:
        precision = MixedPrecisionPolicy(
            workload.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        for module in (*model.model.visual.blocks, *model.model.language_model.layers, model):
            unit = fully_shard(module, mp_policy=precision, reshard_after_forward=False)
            unit.set_reshard_after_backward(False, recurse=False)
    return model


def process_images(workload: Workload, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
    images = [Image.open(prompt.images[0].path).convert("RGB") for prompt in prompts]
    processor = AutoImageProcessor.from_pretrained(workload.model_files.path)
    return dict(processor(images=images, return_tensors="pt"))


class PaddedBatch:
    """Sequences that share one forward pass, on the device before any timing starts."""

    def __init__(
        self, workload: Workload, image_token_id: int, rows: Sequence[tuple[Prompt, list[int]]]
    ) -> None:
        # Padding on the right needs no mask, which keeps the fused attention kernel in use.
        input_ids = pad_sequence(
            [torch.tensor(p.token_ids + response) for p, response in rows], batch_first=True
        )
        inputs = {"input_ids": input_ids, "mm_token_type_ids": (input_ids == image_token_id).int()}
        inputs |= process_images(workload, [prompt for prompt, _ in rows])
        self._inputs = {name: tensor.to(workload.device) for name, tensor in inputs.items()}
        (prompt_length,) = {len(prompt.token_ids) for prompt, _ in rows}
        self._targets = self._inputs["input_ids"][:, prompt_length:]
        mask = pad_sequence([torch.ones(len(response)) for _, response in rows], batch_first=True)
        self._mask = mask.to(workload.device)

    def compute_logprobs(self, model: Any) -> Tensor:
        """(rows, longest response), and 0 past a response's end."""
        output = model(**self._inputs, use_cache=False, logits_to_keep=self._targets.shape[1] + 1)
        logprobs: Tensor = output.logits[:, :-1].log_softmax(2, dtype=torch.float32)
        return logprobs.gather(2, self._targets[:, :, None])[:, :, 0] * self._mask
