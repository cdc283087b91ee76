"""One GRPO update's gradients. As a script on several ranks, it saves them for a test to compare."""

import random
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from pointrft.config import RftConfig
from pointrft.data.records import Example, Group, Response
from pointrft.distributed.context import destroy_distributed, init_distributed
from pointrft.memory.planner import plan_memory
from pointrft.model.files import PretrainedModelFiles
from pointrft.recipe import build
from pointrft.train.engine import TrainEngine
from pointrft.train.grpo import Grpo
from pointrft.train.run import detect_hardware
from pointrft.train.timer import PhaseTimer
from tests.support import write_noise_image


def build_groups(model_files, directory):
    generator, paths = random.Random(0), [directory / f"{index}.png" for index in range(2)]
    for seed, path in enumerate(paths):
        if not path.exists():
            write_noise_image(path, 800, 557, seed)
    prompts = model_files.load_renderer().render_prompts([Example("", (path,), "Why?") for path in paths])
    lengths = (200, 1, 37, 263, 150)
    return [
        Group(
            prompt,
            tuple(Response(generator.choices(range(256), k=length), [0.0] * length) for length in lengths),
            (0, 1, 0, 1, 0),
        )
        for prompt in prompts
    ]


def update_without_step(model_files, groups, settings):
    """Returns the update's metrics, and the engine with its gradients."""
    defaults = {"output": "unused", "model.path": str(model_files.path), "data.train": "unused"}
    config, distributed = (
        build(RftConfig, defaults | {"rollout.engine": "builtin"} | settings),
        init_distributed(),
    )
    plan = plan_memory(config, model_files.model_config, detect_hardware(distributed), 1024)
    engine = TrainEngine(config, model_files, plan, distributed)
    engine.step = lambda _: 0.0
    banned = model_files.load_renderer().build_banned_mask(
        model_files.model_config.text.vocab_size, distributed.device
    )
    metrics = Grpo(config, engine, banned, PhaseTimer(distributed.device)).update(1, groups)
    del engine.step
    return metrics, engine


def compute_gradients(model_files, groups, settings):
    settings = {"grpo.importance_weights": False, "rollout.max_gap": 1e9} | settings
    _, engine = update_without_step(model_files, groups, settings)
    gradients = {name: parameter.grad for name, parameter in engine.trained.items()}
    return {
        n: (g.full_tensor() if isinstance(g, DTensor) else g).cpu() for n, g in gradients.items()
    }, engine.plan


if __name__ == "__main__":
    model_files, directory = PretrainedModelFiles.open(sys.argv[1]), Path(sys.argv[2])
    for dtype in ("float32", "bfloat16"):
        settings = {"model.dtype": dtype, "memory.shard_size": 2}
        gradients, _ = compute_gradients(model_files, build_groups(model_files, directory), settings)
        if init_distributed().is_main_process:
            save_file(gradients, directory / f"{dtype}.safetensors")
    torch.cuda.synchronize()
    destroy_distributed()
