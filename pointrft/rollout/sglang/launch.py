"""The environment and the options with which an engine starts."""

import os
import sys
from pathlib import Path
from typing import Any

import torch

from pointrft.config import EngineSettings
from pointrft.rollout.interface import EngineLimits

from . import rotary_hook
from .toolkit import find_cuda_home

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# SGLang reserves a few tokens of its cache and its context.
_RESERVED_TOKENS = 32

ENVIRONMENT = {
    # Without these, SGLang connects a socket to a public address to find its own.
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # Cached image features would outlive a weight update, a flush and a release.
    "SGLANG_VLM_CACHE_SIZE_MB": "0",
    # SharedPatches reaches the scheduler through pickle.
    "SGLANG_USE_PICKLE_IPC": "1",
}


def build_environment(on_gpu: bool) -> dict[str, str]:
    # SGLang's memory saver refuses expandable segments.
    excluded = (*_TORCHRUN_VARIABLES, *ALLOCATOR_VARIABLES)
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in excluded and not name.startswith("TORCHELASTIC_")
    } | ENVIRONMENT
    if not on_gpu:
        return environment | {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    # SGLang runs ninja, and preloads a library that needs the CUDA runtime, which pip installs beside torch.
    runtimes = Path(torch.__file__).parents[1].glob("nvidia/*/lib/libcudart.so.*")
    search_paths = {
        "PATH": [Path(sys.executable).parent],
        "LD_LIBRARY_PATH": [file.parent for file in runtimes],
    }
    for name, directories in search_paths.items():
        environment[name] = os.pathsep.join(filter(None, [environment.get(name), *map(str, directories)]))
    # Without the second variable, releasing the `cuda_graph` tag frees nothing.
    return environment | {"CUDA_HOME": str(find_cuda_home()), "SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"}


def build_options(
    model_path: Path, settings: EngineSettings, limits: EngineLimits, device: torch.device, seed: int
) -> dict[str, Any]:
    """Returns the keyword arguments of SGLang's Engine."""
    # With drafts, a running sequence holds cache slots for two trees: the one being verified and the next.
    reserved_tokens = _RESERVED_TOKENS + 2 * (settings.draft_tokens or 0)
    cache_tokens = min(limits.cache_tokens, limits.max_num_seqs * limits.max_model_len)
    options = {
        "model_path": str(model_path.resolve()),
        # Every weight comes from the trainer, so a skipped one cannot keep a plausible value from the files.
        "load_format": "dummy",
        "dtype": str(limits.dtype).removeprefix("torch."),
        "host": "127.0.0.1",
        "random_seed": seed,
        "context_length": limits.max_model_len + reserved_tokens,
        "max_running_requests": limits.max_num_seqs,
        "max_total_tokens": cache_tokens + reserved_tokens,
        # Only an upper bound: the memory plan sizes the cache, through max_total_tokens. SGLang's own
        # estimate is negative for a large chunked_prefill_size on a host with little memory.
        "mem_fraction_static": 0.92,
        "chunked_prefill_size": limits.max_num_batched_tokens,
        "watchdog_timeout": settings.timeout,
        # The scheduler would otherwise spin on a core throughout the update.
        "sleep_on_idle": True,
        # For some models on Hopper, SGLang defaults to a GPU pool for patches, which a release does not
        # free, and to 22 decode steps between prefills, which delays a rollout's later prompts.
        "mm_feature_transport": "cpu",
        "prefill_decode_interval": 0,
    }
    if limits.dtype != torch.float32:
        hook_factory = f"{rotary_hook.__name__}:{rotary_hook.create_hook.__name__}"
        options["forward_hooks"] = [{"target_modules": ["*.rotary_pos_emb"], "hook_factory": hook_factory}]
    if device.type != "cuda":
        return options | {"device": "cpu", "attention_backend": "torch_native"}
    if settings.draft_tokens:
        options |= build_draft_options(settings.draft_tokens)
    return options | {
        "base_gpu_id": device.index,
        "cuda_graph_max_bs_decode": limits.max_num_seqs,
        "enable_memory_saver": settings.layout == "colocated",
    }


def build_draft_options(draft_tokens: int) -> dict[str, Any]:
    """The n-gram drafter's settings, chosen by replaying Point-CoT's traces (docs/gpu.md)."""
    return {
        "speculative_algorithm": "NGRAM",
        # SGLang counts the tree's root, which is the last accepted token.
        "speculative_num_draft_tokens": draft_tokens + 1,
        # Drafts from earlier steps. The others come from a trie of the present step's responses.
        "speculative_ngram_external_sam_budget": draft_tokens // 2,
        "speculative_ngram_match_type": "PROB",
        "speculative_ngram_max_trie_depth": 12,
        "speculative_ngram_max_bfs_breadth": min(4, draft_tokens),
        # In trie nodes, which are allocated at start-up and reset at every flush. The default is 10 million.
        "speculative_ngram_capacity": 1 << 20,
    }
