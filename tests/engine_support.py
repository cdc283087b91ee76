"""Built-in engines, requests and drafters for tests."""

import random

import numpy as np
import torch

from pointrft.data.records import Example
from pointrft.model.buckets import read_buckets
from pointrft.model.files import PretrainedModelFiles
from pointrft.model.vlm import VisionLanguageModel
from pointrft.rollout.builtin.engine import BuiltinEngine
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import EngineLimits, Request
from tests.support import write_noise_image

CPU = torch.device("cpu")


def load_engine(directory, draft_tokens=None, stop_token_ids=None, device=CPU, **limit_changes):
    model_files = PretrainedModelFiles.open(directory)
    renderer = model_files.load_renderer()
    renderer.stop_token_ids = stop_token_ids or renderer.stop_token_ids
    limits = EngineLimits(torch.float32, 10_000, 10_000, 512, 64)._replace(**limit_changes)
    engine = BuiltinEngine(model_files.model_config, renderer, limits, device, draft_tokens)
    load_weights(engine, model_files, limits.dtype, device)
    return engine, renderer


def load_weights(engine, model_files, dtype, device):
    shapes = VisionLanguageModel.build_on_meta(model_files.model_config).get_weight_shapes()
    engine.update_weights(read_buckets(model_files.path, shapes, dtype, device))


def build_requests(model_directory, image_directory, max_tokens):
    """Prompts with one image, none, two of unequal size, and one that another prompt has too."""
    wide = write_noise_image(image_directory / "wide.png", 170, 60, seed=0)
    tall = write_noise_image(image_directory / "tall.png", 56, 140, seed=1)
    images = [(wide,), (), (tall, wide), (tall,)]
    examples = [Example("", paths, "Why?" * (index + 1)) for index, paths in enumerate(images)]
    prompts = PretrainedModelFiles.open(model_directory).load_renderer().render_prompts(examples)
    return [Request(prompt, max_tokens, (7, index)) for index, prompt in enumerate(prompts)]


def get_token_ids(groups):
    return [[response.token_ids for response in group] for group in groups]


def build_history(groups, error_rate=0.0, seed=0):
    """Several copies of the responses with some tokens replaced, so that draft trees branch."""
    generator, history = random.Random(seed), ResponseHistory()
    history.extend(
        [
            generator.randrange(256) if generator.random() < error_rate else token
            for token in response.token_ids
        ]
        for group in groups
        for response in group
        for _ in range(3)
    )
    return history


class WrongDrafter:
    """Drafts a banned token, which can never be accepted."""

    def __init__(self, drafter, banned_token_id):
        self._drafter, self._banned_token_id = drafter, banned_token_id
        self._remaining, self.draft_count = {}, 0

    def __getattr__(self, name):
        return getattr(self._drafter, name)

    def add_sequence(self, sequence_id, group_id, token_id, max_tokens):
        self._remaining[sequence_id] = max_tokens
        self._drafter.add_sequence(sequence_id, group_id, token_id, max_tokens)

    def propose(self, sequence_ids, max_rows, *_):
        _, _, roots, _, _ = self._drafter.propose(sequence_ids, 0, 0, 1.0)
        self._remaining |= {index: self._remaining[index] - 1 for index in sequence_ids}
        has_capacity = (
            2 * len(roots) <= max_rows and min(self._remaining[index] for index in sequence_ids) > 1
        )
        self._size = size = 2 if has_capacity else 1
        self.draft_count += (size - 1) * len(roots)
        cu_rows = size * np.arange(len(roots) + 1, dtype=np.int32)
        depths = np.tile(np.arange(size, dtype=np.int32), len(roots))
        token_ids = np.where(depths == 0, roots.repeat(size), self._banned_token_id).astype(np.int32)
        return cu_rows, sequence_ids.repeat(size), token_ids, depths, cu_rows[1:].repeat(size)

    def accept(self, sampled, stop_token_ids):
        return self._drafter.accept(sampled[:: self._size], stop_token_ids) * self._size
