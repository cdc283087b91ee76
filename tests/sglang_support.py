"""Helpers for the tests that run the real SGLang, on a CPU and on a GPU."""

import os
import statistics

import pytest
from PIL import Image

from pointrft.data.records import Example, Message
from pointrft.model.buckets import Bucket, read_buckets
from pointrft.model.vlm import VisionLanguageModel
from tests.support import ROOT, write_noise_image

CPU_SEARCH_PATH = os.pathsep.join(map(str, [ROOT, ROOT / "kernels", ROOT / "tests" / "sglang_cpu"]))
FINAL_NORM = "model.norm.weight"


def use_cpu_engine(monkeypatch: pytest.MonkeyPatch):
    """For engines that this process starts."""
    monkeypatch.setenv("PYTHONPATH", CPU_SEARCH_PATH)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def imitate_release(release_memory):
    """On a CPU a release frees nothing, so the old weights would survive it."""

    def randomize_and_release(engine):
        engine.worker.call("check_weights", action="reset_tensors")
        release_memory(engine)

    return randomize_and_release


def read_model_buckets(model_files, dtype, device):
    shapes = VisionLanguageModel.build_on_meta(model_files.model_config).get_weight_shapes()
    return read_buckets(model_files.path, shapes, dtype, device)


def rename_final_norm(buckets):
    """SGLang drops a tensor whose name it does not know, and reports success."""
    for bucket in buckets:
        tensors = {
            "model.unknown.weight" if name == FINAL_NORM else name: t for name, t in bucket.tensors.items()
        }
        yield Bucket(bucket.flat, tensors)


def render_edge_case_prompts(renderer, directory):
    wide, tall = (
        write_noise_image(directory / "wide.png", 170, 60, 1),
        write_noise_image(directory / "tall.png", 56, 140, 2),
    )
    # The patches of these two are equal, so only the grid distinguishes them.
    blank_wide, blank_tall = directory / "blank_wide.png", directory / "blank_tall.png"
    Image.new("RGB", (448, 224), "white").save(blank_wide)
    Image.new("RGB", (224, 448), "white").save(blank_tall)
    image_sets = [
        (),
        (wide,),
        (wide, tall),
        (blank_wide,),
        (blank_tall,),
        (tall, blank_wide),
        (tall, blank_tall),
    ]
    conversation = (
        Message("system", ("Answer briefly.",)),
        Message("user", ("Compare ", 0, " with ", 1, ".")),
        Message("assistant", ("The first is wider.",)),
        Message("user", ("And ", 2, "?")),
    )
    examples = [Example("", images, "Why?") for images in image_sets]
    examples.append(
        Example("", (wide, tall, blank_wide), "And ?", messages=conversation, is_conversation=True)
    )
    return renderer.render_prompts(examples)


def measure_gaps(oracle, prompts, groups, temperature):
    """Each token's absolute difference between the engine's log-prob and that of transformers in fp32."""
    return [
        abs(actual - expected)
        for prompt, responses in zip(prompts, groups, strict=True)
        for response in responses
        for actual, expected in zip(
            response.logprobs, oracle.score(prompt, response.token_ids, temperature)[0].tolist(), strict=True
        )
    ]


def measure_mean_gap(oracle, prompts, groups, temperature=1.0):
    return statistics.fmean(measure_gaps(oracle, prompts, groups, temperature))
