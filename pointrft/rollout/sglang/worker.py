"""Owns SGLang's Engine in the worker process. A scheduler that crashes kills this process too."""

import asyncio
import math
import os
import tempfile
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pointrft.utils.errors import PointRftError

from .draft_corpus import DraftCorpus
from .patches import PatchFormat, SharedPatches

_PATCH_THREADS = 4
_IDLE_POLL_SECONDS = 0.005


class GenerateRequest(NamedTuple):
    token_ids: list[int]
    images: list[NDArray[np.uint8]]  # (height, width, 3), resized as for the trainer
    max_tokens: tuple[int, ...]  # one entry per sample


class GenerateResult(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    cached_tokens: int  # prompt tokens found in the prefix cache
    decode_steps: int  # forward passes after the prefill


class SglangWorker:
    def __init__(self, options: dict[str, Any], patch_format: PatchFormat, max_model_len: int) -> None:
        # The scheduler's one-member process group would otherwise open a port on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.gettempdir()}/rendezvous"
        from sglang.srt.entrypoints.engine import Engine

        self._engine = Engine(**options)
        # Every flush runs the garbage collector, which takes 0.4 s unless start-up's objects are frozen.
        self._engine.freeze_gc()
        self._manager = self._engine.tokenizer_manager
        # SGLang would silently truncate a response to fit a smaller cache.
        if (capacity := self._manager.max_req_input_len) < max_model_len:
            raise PointRftError(
                f"its KV cache holds {capacity} tokens, and one sequence may need {max_model_len}"
            )
        self._patch_format, self._max_num_seqs = patch_format, options["max_running_requests"]
        self._patch_executor = ThreadPoolExecutor(_PATCH_THREADS)
        self._draft_corpus = DraftCorpus(self._manager)
        # SGLang runs its processor for every sample. Here it runs once a prompt, in `_process_images`.
        self._run_processor = self._manager.mm_processor.process_mm_data_async
        self._manager.mm_processor.process_mm_data_async = _get_processor_output

    def call_engine(self, name: str, **arguments: Any) -> None:
        """Calls a method of the Engine. They report a failure in their result instead of raising."""
        result = getattr(self._engine, name)(**arguments)
        if isinstance(result, tuple) and not result[0]:
            raise PointRftError(f"{name} was refused: {result[1]}")
        if not getattr(result, "success", True):
            raise PointRftError(f"{name} was refused: {result}")

    def flush_when_idle(self) -> None:
        """The overlap scheduler may still be running a batch after it has returned the last response.

        It refuses a flush until it is idle, whereas a release at that time would crash it.
        """
        while not self._engine.flush_cache().success:
            time.sleep(_IDLE_POLL_SECONDS)

    def check_weights(self, action: str) -> dict[str, str]:
        """`checksum` returns each parameter's checksum, and `reset_tensors` randomizes all parameters."""
        from sglang.srt.managers.io_struct import CheckWeightsReqInput

        request = CheckWeightsReqInput(action=action, skip_tensor_list=["rotary"])
        success, message, rank_reports, _ = self._run(self._manager.check_weights(request))
        if not success:
            raise PointRftError(message)
        checksums = rank_reports[0]["checksums"] if rank_reports else {}
        return {name: value for name, value in checksums.items() if name.endswith((".weight", ".bias"))}

    def set_history(self, responses: Sequence[NDArray[np.int32]]) -> None:
        self._run(self._draft_corpus.replace(responses))

    def generate(
        self, requests: Sequence[GenerateRequest], sampling_params: dict[str, Any]
    ) -> list[list[GenerateResult]]:
        # Groups in the scheduler's queue would hold their patches, and their prefixes could be evicted.
        group_size = max(len(request.max_tokens) for request in requests)
        group_slots = asyncio.Semaphore(math.ceil(self._max_num_seqs / group_size))

        async def generate_group(request: GenerateRequest) -> list[GenerateResult]:
            async with group_slots:
                return await self._generate_group(request, sampling_params)

        async def generate_all() -> list[list[GenerateResult]]:
            await self._draft_corpus.wait_until_loaded()
            return await asyncio.gather(*map(generate_group, requests))

        return self._run(generate_all())

    def _run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        loop: asyncio.AbstractEventLoop = self._engine.loop
        return loop.run_until_complete(coroutine)

    async def _generate_group(
        self, request: GenerateRequest, sampling_params: dict[str, Any]
    ) -> list[GenerateResult]:
        with ExitStack() as stack:
            loop, images = asyncio.get_running_loop(), []
            for pixels in request.images:
                image = await loop.run_in_executor(
                    self._patch_executor, SharedPatches, pixels, self._patch_format
                )
                images.append(stack.enter_context(closing(image)))
            output = await self._process_images(request.token_ids, images) if images else None

            async def generate_sample(max_tokens: int) -> GenerateResult:
                reply = await self._engine.async_generate(
                    input_ids=request.token_ids,
                    image_data=[{"format": "processor_output", "output": output}] if images else None,
                    sampling_params=sampling_params | {"max_new_tokens": max_tokens},
                    return_logprob=True,
                )
                return _parse_reply(reply["meta_info"], max_tokens)

            if len(request.max_tokens) > 1:
                # Concurrent requests are each prefilled in full. After this one they share its prefix.
                await generate_sample(1)
            return await asyncio.gather(*map(generate_sample, request.max_tokens))

    async def _process_images(self, token_ids: list[int], images: Sequence[SharedPatches]) -> Any:
        """Returns SGLang's MultimodalProcessorOutput: each image's offsets and hash, and M-RoPE positions."""
        from sglang.srt.managers.io_struct import GenerateReqInput

        # The processor only splits and hashes `pixel_values`, so it gets a one-column placeholder. Its hash
        # of the real patches would ignore the grid, and give a blank 196×112 and 112×196 the same features.
        placeholders = [torch.full((math.prod(image.grid_thw), 1), image.content_hash) for image in images]
        image_data = {
            "format": "processor_output",
            "pixel_values": torch.cat(placeholders),
            "image_grid_thw": torch.tensor([image.grid_thw for image in images]),
        }
        output = await self._run_processor(
            image_data=[image_data], input_text=token_ids, request_obj=GenerateReqInput(input_ids=token_ids)
        )
        for item, image in zip(output.mm_items, images, strict=True):
            item.feature = image
        return output


async def _get_processor_output(image_data: list[dict[str, Any]], **_: Any) -> Any:
    return image_data[0]["output"]


def _parse_reply(meta_info: dict[str, Any], max_tokens: int) -> GenerateResult:
    finish_reason, entries = meta_info["finish_reason"], meta_info["output_token_logprobs"]
    if finish_reason["type"] != "stop" and (finish_reason["type"], len(entries)) != ("length", max_tokens):
        raise PointRftError(f"a response ended after {len(entries)} of {max_tokens} tokens: {finish_reason}")
    return GenerateResult(
        [token_id for _, token_id, _ in entries],
        [logprob for logprob, _, _ in entries],
        meta_info["cached_tokens"],
        meta_info.get("spec_verify_ct", len(entries) - 1),
    )
