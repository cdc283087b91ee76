"""The trainer's side of one SGLang engine."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from pointrft.config import EngineSettings
from pointrft.data.records import Response
from pointrft.model.buckets import Bucket
from pointrft.model.files import PretrainedModelFiles
from pointrft.model.vlm import VisionLanguageModel
from pointrft.processing.chat import ChatRenderer
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import DecodeStats, EngineLimits, Request
from pointrft.utils.errors import PointRftError, raise_if_errors

from .launch import build_environment, build_options
from .patches import PatchFormat
from .weight_transfer import BroadcastSender, SharedMemorySender
from .worker import GenerateRequest, GenerateResult, SglangWorker
from .worker_process import WorkerProcess

# Makes a banned token's probability exactly 0 at any temperature in use.
_BANNED_LOGIT_BIAS = -1e9
# Start-up may compile kernels and capture CUDA graphs, however short rollout.timeout is.
_START_TIMEOUT_SECONDS = 1800.0


class SglangEngine:
    def __init__(
        self,
        settings: EngineSettings,
        model_files: PretrainedModelFiles,
        renderer: ChatRenderer,
        limits: EngineLimits,
        device: torch.device,
        seed: int,
        name: str,
        log_directory: Path | None = None,
    ) -> None:
        """`device` is the engine's, which is not the trainer's in the separate layout."""
        self.decode_stats = DecodeStats()
        self.cached_prompt_tokens = 0
        self._renderer, self._name, self._max_num_seqs = renderer, name, limits.max_num_seqs
        self._is_colocated, self._uses_drafts = settings.layout == "colocated", bool(settings.draft_tokens)
        self._is_released, self._is_audited = False, False
        self._deferred_error: PointRftError | None = None
        self._weight_names = (
            VisionLanguageModel.build_on_meta(model_files.model_config).get_weight_shapes().keys()
        )
        vision = model_files.model_config.vision
        patch_format = PatchFormat(
            vision.patch_config.patch_size,
            vision.patch_config.merge_size,
            vision.temporal_patch_size,
            vision.pixel_mean,
            vision.pixel_std,
            limits.dtype,
        )
        environment = build_environment(on_gpu=device.type == "cuda")
        start_timeout = max(settings.timeout, _START_TIMEOUT_SECONDS)
        self.worker = WorkerProcess(name, environment, start_timeout, log_directory)
        try:
            self.worker.call(
                "start",
                kind=f"{SglangWorker.__module__}.{SglangWorker.__name__}",
                options=build_options(model_files.path, settings, limits, device, seed),
                patch_format=patch_format,
                max_model_len=limits.max_model_len,
            )
            self.worker.timeout = settings.timeout
            self._sender = (
                SharedMemorySender(self.worker)
                if self._is_colocated
                else BroadcastSender(self.worker, device, settings.timeout)
            )
        except BaseException:
            self.worker.close()
            raise

    def update_weights(self, buckets: Iterable[Bucket]) -> None:
        if self._deferred_error:
            raise self._deferred_error
        if self._is_released:
            _free_cached_gpu_memory()
            self.call_engine("resume_memory_occupation", tags=["weights"])
        baseline = {} if self._is_audited else self._randomize_weights()
        self.call_engine("begin_weight_update")
        sent_names = self._send_buckets(buckets)
        self.call_engine("end_weight_update")
        # Resuming commits the whole KV cache at once, and needs the memory that the buckets had.
        _free_cached_gpu_memory()
        if self._is_released:
            self.call_engine("resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
            self._is_released = False
        self._audit_weights(sent_names, baseline)
        self.worker.call("flush_when_idle")

    def set_history(self, history: ResponseHistory) -> None:
        """A failure is raised by the next `update_weights`, where the trainer propagates it to all ranks."""
        if not self._uses_drafts:
            return
        try:
            self.worker.call("set_history", responses=list(history.responses))
        except PointRftError as error:
            self._deferred_error = error

    def generate(self, requests: Sequence[Request], temperature: float) -> list[list[Response]]:
        """SGLang samples with the engine's seed and ignores those of the requests."""
        sampling_params = {
            "temperature": temperature,
            "top_p": 1.0,
            "top_k": -1,
            "stop_token_ids": list(self._renderer.stop_token_ids),
            "logit_bias": {str(token_id): _BANNED_LOGIT_BIAS for token_id in self._renderer.banned_token_ids},
        }
        worker_requests = [
            GenerateRequest(
                prompt.token_ids, [image.load_pixels().numpy() for image in prompt.images], max_tokens
            )
            for prompt, max_tokens, _ in requests
        ]
        groups: list[list[GenerateResult]] = []
        if requests:
            groups = self.worker.call("generate", requests=worker_requests, sampling_params=sampling_params)
        results = [result for group in groups for result in group]
        self.cached_prompt_tokens = sum(result.cached_tokens for result in results)
        self.decode_stats = compute_decode_stats(results, self._max_num_seqs)
        return [[Response(result.token_ids, result.logprobs) for result in group] for group in groups]

    def release_memory(self) -> None:
        if self._is_colocated and not self._is_released:
            self.worker.call("flush_when_idle")
            self.call_engine("release_memory_occupation")
            self._is_released = True

    def close(self) -> None:
        self.worker.close()
        self._sender.close()

    def call_engine(self, name: str, **arguments: object) -> None:
        """Calls a method of SGLang's Engine, and raises if it reports a failure."""
        self.worker.call("call_engine", name=name, **arguments)

    def _send_buckets(self, buckets: Iterable[Bucket]) -> set[str]:
        sent_names: set[str] = set()
        for bucket in buckets:
            self._sender.send(bucket)
            sent_names |= bucket.tensors.keys()
        return sent_names

    def _randomize_weights(self) -> dict[str, str]:
        """Returns the audit's baseline checksums. Call it after resuming, since a release loses the weights.

        Resumed memory may be all zeros, as a real bias may be, which would then appear to be unwritten.
        """
        self.worker.call("check_weights", action="reset_tensors")
        checksums: dict[str, str] = self.worker.call("check_weights", action="checksum")
        return checksums

    def _audit_weights(self, sent_names: set[str], baseline: dict[str, str]) -> None:
        """SGLang skips a name that it does not know and reports success, so the first load is audited."""
        errors = [f"{name} was not sent" for name in self._weight_names if name not in sent_names]
        if baseline:
            checksums = self.worker.call("check_weights", action="checksum")
            errors += [f"{name} was never written" for name in baseline if checksums[name] == baseline[name]]
        raise_if_errors(f"the weights of {self._name}", errors)
        self._is_audited = True


def compute_decode_stats(results: Sequence[GenerateResult], max_num_seqs: int) -> DecodeStats:
    """SGLang counts steps per sequence, so `decode_steps` is a lower bound if sequences had to queue."""
    step_counts = [result.decode_steps for result in results]
    return DecodeStats(
        decode_steps=max([math.ceil(sum(step_counts) / max_num_seqs), *step_counts]),
        sequence_steps=sum(step_counts),
        decoded_tokens=sum(len(result.token_ids) - 1 for result in results),
    )


def _free_cached_gpu_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
