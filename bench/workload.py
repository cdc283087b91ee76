"""The model, inputs and device that all sides of a benchmark share."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from pointrft.config import RunConfig
from pointrft.data.readers import read_examples
from pointrft.data.records import Example, Group, Response
from pointrft.distributed.context import DistributedContext, init_distributed
from pointrft.model.config import resolve_compute_dtype
from pointrft.model.files import PretrainedModelFiles
from pointrft.recipe import build
from pointrft.synthetic import charts
from pointrft.synthetic.random_model import (
    QWEN3_2B,
    QWEN3_8B,
    QWEN_3B,
    QWEN_7B,
    ModelSizes,
    write_random_model,
)
from pointrft.synthetic.tokenizer import write_tokenizer
from pointrft.utils.filesystem import get_staging_path
from pointrft.utils.json_files import write_jsonl

MODELS = {
    "3b": QWEN_3B,
    "7b": QWEN_7B,
    "qwen3-2b": QWEN3_2B,
    "qwen3-8b": QWEN3_8B,
    # An eighth of the 7B's widths and a quarter of its depths. The head keeps its fraction of the FLOPs.
    "narrow": ModelSizes(448, 2368, 7, 7, 1, 160, 428, 8, 2, 8, tie_word_embeddings=False, vocab_size=4736),
    # The same for Qwen3-VL's 8B.
    "qwen3-narrow": replace(
        ModelSizes(512, 1536, 9, 8, 2, 144, 538, 7, 2, tie_word_embeddings=False, vocab_size=4736),
        model_type=QWEN3_8B.model_type,
        position_grid_size=QWEN3_8B.position_grid_size,
        deepstack_layers=(2, 4, 6),
    ),
    "toy": ModelSizes(32, 64, 2, 2, 1, 32, 44, 2, 2, 2, tie_word_embeddings=False),
}
# No token has this id, so a response ends only at its seeded length.
NO_STOP_TOKENS = (-1,)
_MAX_RESPONSE_TOKENS = 2048


class GroupShape(NamedTuple):
    """The default is ChartQA's median."""

    image_grid: tuple[int, int] = (20, 29)  # in tokens
    text_tokens: int = 70
    samples: int = 5
    response_tokens: int = 200  # the mean
    long_tail: bool = False

    @property
    def image_tokens(self) -> int:
        return self.image_grid[0] * self.image_grid[1]

    def draw_lengths(self, seed: int) -> tuple[int, ...]:
        """A random model never stops by itself."""
        generator = random.Random(seed)
        weights = [
            generator.lognormvariate(0, 1) if self.long_tail else generator.uniform(0.75, 1.25)
            for _ in range(self.samples)
        ]
        scale = self.response_tokens * self.samples / sum(weights)
        return tuple(min(_MAX_RESPONSE_TOKENS, max(2, round(scale * weight))) for weight in weights)

    def get_rewards(self, is_live: bool) -> tuple[float, ...]:
        """In a live group every response has an advantage, so none can be skipped."""
        return tuple(float(is_live and sample % 2) for sample in range(self.samples))


TOY_SHAPE = GroupShape(image_grid=(2, 3), text_tokens=20, samples=2, response_tokens=6)


@dataclass(frozen=True)
class Workload:
    model_name: str
    scratch_directory: Path
    prompt_count: int
    repeat_count: int
    shape: GroupShape
    chartqa_directory: Path | None = None
    depth: float = 1.0  # the fraction of the model's layers to keep
    traces_file: Path | None = None
    tokenizer_directory: Path | None = None  # for the traces
    trace_batch_count: int = 12

    @property
    def distributed(self) -> DistributedContext:
        return init_distributed()

    @property
    def device(self) -> torch.device:
        return self.distributed.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return resolve_compute_dtype("auto", self.on_gpu)

    @cached_property
    def model_files(self) -> PretrainedModelFiles:
        """A model directory, or a random model that is written once for each scratch directory."""
        if self.model_name not in MODELS:
            return PretrainedModelFiles.open(self.model_name)
        sizes, directory = (
            MODELS[self.model_name],
            self.scratch_directory / f"{self.model_name}-{self.depth:g}",
        )
        if not directory.exists():
            vision_depth = max(2, round(sizes.vision_depth * self.depth))
            sizes = replace(
                sizes,
                num_hidden_layers=max(2, round(sizes.num_hidden_layers * self.depth)),
                vision_depth=vision_depth,
                full_attention_every=min(vision_depth, sizes.full_attention_every),
            )
            write_tokenizer(staging := get_staging_path(directory), charts.PHRASES)
            write_random_model(staging, sizes, 0, self.dtype, self.device.type)
            staging.rename(directory)
        return PretrainedModelFiles.open(directory)

    def build_config[Config: RunConfig](self, config_class: type[Config], settings: dict[str, Any]) -> Config:
        defaults = {
            "output": self.scratch_directory / "run",
            "model.path": str(self.model_files.path),
            "data.train": "unused",
            "rollout.engine": "builtin",
        }
        return build(config_class, defaults | settings)

    def draw_examples(self) -> list[Example]:
        """One chart each, with a question that pads the prompt to the shape's length."""
        (height, width), renderer = self.shape.image_grid, self.model_files.load_renderer()
        side = self.model_files.model_config.vision.patch_config.pixels_per_token
        examples = []
        for index, chart in enumerate(
            itertools.islice(charts.generate_distinct_charts(0), self.prompt_count)
        ):
            path = self.scratch_directory / f"chart-{index}-{side * height}x{side * width}.png"
            charts.draw_chart(chart).resize((side * width, side * height), Image.Resampling.NEAREST).save(
                path
            )
            bare = renderer.render_prompt(Example("", (path,), ""), {})
            question = "?" * (self.shape.text_tokens + bare.image_tokens - len(bare.token_ids))
            examples.append(Example(str(index), (path,), question, "1"))
        return examples

    def sample_chartqa_examples(self) -> list[Example]:
        """A seeded sample of ChartQA's training rows, or drawn charts if there is no `chartqa_directory`."""
        if self.chartqa_directory is None:
            return self.draw_examples()
        examples = read_examples(self.chartqa_directory)
        sampled = random.Random(0).sample(examples, min(self.prompt_count, len(examples)))
        return list(itertools.islice(itertools.cycle(sampled), self.prompt_count))

    def build_groups(self, live_fraction: float = 1.0) -> list[Group]:
        generator, groups = random.Random(0), []
        for index, prompt in enumerate(self.model_files.load_renderer().render_prompts(self.draw_examples())):
            responses = [
                Response(generator.choices(range(256), k=length), [0.0] * length)
                for length in self.shape.draw_lengths(index)
            ]
            rewards = self.shape.get_rewards(is_live=index < live_fraction * self.prompt_count)
            groups.append(Group(prompt, tuple(responses), rewards))
        return groups

    def write_examples(self, examples: Sequence[Example], name: str) -> Path:
        rows = (
            {
                "image": str(e.images[0].absolute()),
                "question": e.question,
                "answer": e.answer,
                "response": e.response,
            }
            for e in examples
        )
        write_jsonl(file := self.scratch_directory / name, rows)
        return file
