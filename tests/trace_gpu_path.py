"""Runs the GPU's code path on meta tensors, and prints counts as JSON.

`compile CAPABILITY ...` compiles each kernel as it is launched, for a card that need not be present.
`count` counts the launches of a decode step, and the bytes saved for the backward pass.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

import pointrft_kernels as ops
from pointrft.memory.estimator import MemoryEstimator
from pointrft.model.buckets import Bucket, order_for_fusion
from pointrft.model.vlm import VisionLanguageModel
from pointrft.processing.packing import PackedBatch
from pointrft.rollout.builtin.drafting import DraftTrees
from pointrft.rollout.builtin.model_runner import DecodeBatch, ModelRunner, SlotMoves
from pointrft.synthetic import random_model
from pointrft.synthetic.tokenizer import write_tokenizer

MODEL_NAMES = ("QWEN_7B", "QWEN_3B", "QWEN3_8B")


def build_model(name, layer_count=None):
    with tempfile.TemporaryDirectory() as directory:
        write_tokenizer(Path(directory))
        config = random_model.write_settings(Path(directory), getattr(random_model, name)).model_config
    if layer_count:
        text, vision = (replace(part, num_hidden_layers=layer_count) for part in (config.text, config.vision))
        config = replace(config, text=text, vision=vision)
    model = VisionLanguageModel.build_on_meta(config)
    bucket = Bucket.empty(order_for_fusion(model.get_weight_shapes()), torch.bfloat16, torch.device("meta"))
    model.assign_parameters(bucket.tensors)
    return model


def build_batch(model):
    patch_config = model.model_config.vision.patch_config
    size = (20 * patch_config.pixels_per_token, 29 * patch_config.pixels_per_token)
    plans = ops.plan_batch([ops.PromptGroup([0] * 650, [(15, 0)], [[1] * 201] * 5)], [size], patch_config)
    return PackedBatch(*plans, (torch.empty(*size, 3, dtype=torch.uint8),)).to("meta")


def build_decode_step(model):
    text, indices = model.model_config.text, np.arange(35, dtype=np.int32)
    shape = (text.num_hidden_layers, 2, text.num_key_value_heads, 99, 64, text.head_dim)
    banned = torch.empty(text.vocab_size, dtype=torch.bool, device="meta")
    runner = ModelRunner(model, torch.empty(shape, dtype=torch.bfloat16, device="meta"), banned)
    trees = DraftTrees(np.arange(36, dtype=np.int32), indices, indices, 0 * indices, indices + 1)
    tables = ops.BlockTables(indices[:, None], indices + 1)
    batch = DecodeBatch(trees, indices, indices, np.zeros(35), tables, tables, SlotMoves(indices, indices))
    return torch.no_grad()(lambda: runner.launch_decode(batch))


def launch_every_kernel(model):
    batch, vocab_size = build_batch(model), model.model_config.text.vocab_size
    banned = torch.empty(vocab_size, dtype=torch.bool, device="meta")
    logprobs, rewards = torch.empty(1005, device="meta"), torch.empty(7, 5, device="meta")
    response = batch.text.response.long()

    def run_heads(*inputs):
        inputs = (*inputs, batch.text.targets)
        ops.score_tokens(*inputs, banned=banned)
        for optional_logprobs in ((None, logprobs, None), (logprobs,) * 3):
            ops.policy_loss(*inputs, ops.PolicyTerms(rewards, response, *optional_logprobs), banned=banned)
        options = {"weights": logprobs, "advantage": "leave_one_out", "objective": "cispo"}
        ops.policy_loss(*inputs, ops.PolicyTerms(rewards, response, logprobs, **options))
        return ops.cross_entropy(*inputs).loss

    model(batch, run_heads).backward()
    build_decode_step(model)()


def read_resource_usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    counts = {name.lower(): int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {"name": kernel.name, "shared": kernel.metadata.shared, **counts}


def compile_kernels(*capabilities):
    compiled, usage = {}, {}

    def get_launcher(function, grid):
        def compile_kernel(*args, **options):
            if function.__module__.startswith("pointrft_kernels"):
                kernel = function.warmup(*args, grid=grid, **options)
                compiled[kernel.hash] = kernel

        return compile_kernel

    triton.JITFunction.__getitem__ = get_launcher
    models = [build_model(name, layer_count=1) for name in MODEL_NAMES]
    for capability in map(int, capabilities):
        # Triton caches kernels by device, so each target gets a device of its own.
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
                get_current_device=lambda capability=capability: capability,
                get_current_stream=lambda _: 0,
            )
        )
        for model in models:
            launch_every_kernel(model)
        usage[capability] = [read_resource_usage(kernel) for kernel in compiled.values()]
        compiled.clear()
    return usage


def count_decode_launches():
    launches = []

    class LaunchCounter(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            if not (function.is_view or "empty" in str(function) or "_unsafe_view" in str(function)):
                launches.append(str(function))
            return function(*args, **(kwargs or {}))

    triton.JITFunction.__getitem__ = lambda kernel, _: lambda *_, **__: launches.append(kernel.__name__)
    counts = {}
    for name in MODEL_NAMES:
        for layer_count in (2, 3):
            # A meta tensor has no values, so any read by the host would raise.
            run_step = build_decode_step(build_model(name, layer_count))
            run_step()  # builds the cached constants
            launches.clear()
            with LaunchCounter():
                run_step()
            counts[name] = len(launches) - counts.get(name, 0)
    return counts


def count_saved_bytes():
    triton.JITFunction.__getitem__ = lambda *_: lambda *_, **__: None
    counts = {}
    for name in MODEL_NAMES:
        model, storages = build_model(name), set()

        def record_storage(tensor, storages=storages):
            storages.add(tensor.untyped_storage())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
            model(build_batch(model), lambda hidden, _: hidden)
        storages.discard(model.head_weight.untyped_storage())
        estimator = MemoryEstimator.from_model(model, torch.bfloat16)
        planned = estimator.estimate_activations(1650, 580, 0) + estimator.vision_weight_copies
        counts[name] = {"saved": sum(storage.nbytes() for storage in storages), "planned": planned}
    return counts


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        print(json.dumps(compile_kernels(*sys.argv[2:])))
    else:
        print(json.dumps({"launches_per_layer": count_decode_launches(), "activations": count_saved_bytes()}))
