"""Packs prompts and responses into one micro-batch that holds each image and each prompt once."""

import functools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pointrft.data.images import ImageInput
from pointrft.data.records import Prompt
from pointrft_kernels import ImagePlan, PatchConfig, PromptGroup, TextPlan, plan_batch
from pointrft_kernels.plan import TensorRecord

_MAX_DECODING_THREADS = 8


@dataclass(frozen=True)
class PackedBatch(TensorRecord):
    text: TextPlan
    images: ImagePlan
    pixels: tuple[
        Tensor, ...
    ]  # each distinct image as (height, width, 3) uint8; `to` leaves them on the host

    def concatenate_pixels(self) -> Tensor:
        """The images' flat bytes on the plans' device, without an intermediate copy on the host."""
        sizes = [image.numel() for image in self.pixels]
        flat = self.text.token_ids.new_empty(sum(sizes), dtype=torch.uint8)
        for destination, image in zip(flat.split(sizes), self.pixels, strict=True):
            destination.copy_(image.reshape(-1), non_blocking=True)
        return flat


def pack_groups(
    groups: Sequence[tuple[Prompt, Sequence[Sequence[int]]]],
    patch_config: PatchConfig,
    require_image: bool = False,
) -> PackedBatch:
    """Packs (prompt, responses) pairs.

    `require_image` adds an unused one-token image to a batch that has none. Sharded ranks must all run the
    vision tower, or its collectives never complete.
    """
    image_indices: dict[Path, int] = {}
    pixels: list[Tensor] = []

    def get_image_index(image: ImageInput) -> int:
        if image.path not in image_indices:
            image_indices[image.path] = len(pixels)
            pixels.append(image.load_pixels())
        return image_indices[image.path]

    prompt_groups = [
        PromptGroup(
            prompt.token_ids,
            list(zip(prompt.image_offsets, map(get_image_index, prompt.images), strict=True)),
            responses,
            prompt.target_indices,
        )
        for prompt, responses in groups
    ]
    if require_image and not pixels:
        side = patch_config.pixels_per_token
        pixels.append(torch.zeros(side, side, 3, dtype=torch.uint8))
    text, images = plan_batch(prompt_groups, [(x.shape[0], x.shape[1]) for x in pixels], patch_config)
    return PackedBatch(text, images, tuple(pixels))


def load_pixels(prompts: Iterable[Prompt]) -> None:
    """Decodes the prompts' images concurrently. Each ImageInput keeps its own pixels."""
    images = {id(image): image for prompt in prompts for image in prompt.images if image.decoded is None}
    list(_get_thread_pool().map(_decode_image, images.values()))


def _decode_image(image: ImageInput) -> None:
    pixels = image.load_pixels()
    if torch.cuda.is_initialized():
        # An upload from pinned memory is faster, and does not block the host.
        image.decoded = pixels.pin_memory()


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_DECODING_THREADS, len(os.sched_getaffinity(0))), "pointrft-decode")
