"""Runs `pointrft` with real SGLang engines that lose their weights at each release, as they do on a GPU.

FAULT names a fault to inject, and FAULT_STEP the `generate` call of the last rank at which a signal is sent.
"""

import itertools
import os
import signal

import psutil

from pointrft.commands.cli import main
from pointrft.rollout.sglang import launch
from pointrft.rollout.sglang.engine import SglangEngine
from tests.sglang_support import FINAL_NORM, imitate_release, rename_final_norm

FAULT, FAULT_STEP = os.environ.get("FAULT"), int(os.environ.get("FAULT_STEP", 2))
SIGNALS = {"crash": signal.SIGKILL, "hang": signal.SIGSTOP}
original_generate, original_send_buckets = SglangEngine.generate, SglangEngine._send_buckets
steps = itertools.count(1)


def send_buckets_dropping_a_tensor(self, buckets):
    """Starts after the first load, which is audited."""
    return original_send_buckets(self, rename_final_norm(buckets) if self._is_audited else buckets) | {
        FINAL_NORM
    }


def generate_after_signal(self, requests, temperature):
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if next(steps) == FAULT_STEP and is_last_rank:
        (scheduler,) = (
            child for child in psutil.Process(self.worker.pid).children() if "schedul" in child.name()
        )
        scheduler.send_signal(SIGNALS[FAULT])
    return original_generate(self, requests, temperature)


if __name__ == "__main__":
    SglangEngine.release_memory = imitate_release(SglangEngine.release_memory)
    if FAULT in SIGNALS:
        SglangEngine.generate = generate_after_signal
    if FAULT == "dropped tensor":
        SglangEngine._send_buckets = send_buckets_dropping_a_tensor
    if FAULT == "image cache":
        del launch.ENVIRONMENT["SGLANG_VLM_CACHE_SIZE_MB"]
    main()
