"""The real SGLang on one GPU, in bf16. The tests print what they measure (`pytest -s`)."""

import importlib.util
import os
import re
import signal
import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

from pointrft.config import EngineSettings
from pointrft.distributed.context import init_distributed
from pointrft.doctor.trial_run import TRIAL_MODEL_SIZES
from pointrft.memory.planner import GIB
from pointrft.model.registry import MODEL_SPECS
from pointrft.rollout.history import ResponseHistory
from pointrft.rollout.interface import EngineLimits, Request
from pointrft.rollout.sglang.engine import SglangEngine
from pointrft.synthetic.random_model import QWEN_3B, write_random_model
from pointrft.synthetic.tokenizer import write_tokenizer
from pointrft.utils.errors import PointRftError
from tests.oracle import Oracle
from tests.sglang_support import (
    FINAL_NORM,
    measure_mean_gap,
    read_model_buckets,
    rename_final_norm,
    render_edge_case_prompts,
)
from tests.support import run_module

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs the `sglang` extra"),
]
DEVICE = torch.device("cuda", 0)
LIMITS = EngineLimits(torch.bfloat16, 8192, max_num_batched_tokens=2048, max_model_len=512, max_num_seqs=8)
# For the mean gap to transformers in fp32. Rounding to bf16 gives 0.003, and another seed's weights 0.6.
MAX_GAP = 0.02


def write_model(directory, seed, sizes=TRIAL_MODEL_SIZES):
    write_tokenizer(directory)
    return write_random_model(directory, sizes, seed, LIMITS.dtype, device=str(DEVICE))


def start_sglang(model_files, limits=LIMITS, **settings):
    renderer, log_directory = model_files.load_renderer(), model_files.path.parent
    engine_settings = EngineSettings(engine="sglang", **settings)
    return closing(
        SglangEngine(engine_settings, model_files, renderer, limits, DEVICE, 0, "SGLang", log_directory)
    )


def load_weights(engine, model_files):
    engine.update_weights(read_model_buckets(model_files, LIMITS.dtype, DEVICE))


def assert_samples_from(engine, model_files, temperature=1.0):
    """Returns the responses' token ids."""
    renderer = model_files.load_renderer()
    prompts = render_edge_case_prompts(renderer, model_files.path.parent)
    groups = engine.generate([Request(prompt, (48, 9)) for prompt in prompts], temperature)
    gap = measure_mean_gap(
        Oracle(model_files.path, renderer.banned_token_ids), prompts, groups, temperature or 1
    )
    print(f"temperature {temperature}: mean gap {gap:.4f}, {engine.decode_stats}")
    assert gap < MAX_GAP / (temperature or 1)
    responses = [response.token_ids for group in groups for response in group]
    assert not {token_id for response in responses for token_id in response} & set(renderer.banned_token_ids)
    return responses


@pytest.fixture
def models(tmp_path):
    """The same architecture before and after an update."""
    return [write_model(tmp_path / f"seed-{seed}", seed) for seed in range(2)]


@pytest.mark.parametrize("model_type", MODEL_SPECS)
def test_weights_arrive_by_cuda_ipc_after_each_release(tmp_path, model_type):
    sizes = replace(TRIAL_MODEL_SIZES, model_type=model_type)
    models = [write_model(tmp_path / f"seed-{seed}", seed, sizes) for seed in range(2)]
    with start_sglang(models[0]) as engine:
        engine.release_memory()
        with pytest.raises(PointRftError, match=f"{FINAL_NORM} was never written"):
            engine.update_weights(rename_final_norm(read_model_buckets(models[0], LIMITS.dtype, DEVICE)))
        for model_files in [*models, *models]:
            engine.release_memory()
            load_weights(engine, model_files)
            assert_samples_from(engine, model_files)


def test_cuda_ipc_works_with_expandable_segments_in_the_trainer(models, monkeypatch, request):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    request.addfinalizer(lambda: torch._C._accelerator_setAllocatorSettings("expandable_segments:False"))
    with start_sglang(models[0]) as engine:
        for model_files in models:
            engine.release_memory()
            load_weights(engine, model_files)
            assert_samples_from(engine, model_files)
    tensor = torch.empty(GIB, dtype=torch.uint8, device=DEVICE)
    assert any(s["is_expandable"] and s["total_size"] >= tensor.nbytes for s in torch.cuda.memory_snapshot())


def test_a_release_frees_the_weights_and_the_kv_cache(tmp_path):
    sizes = replace(QWEN_3B, num_hidden_layers=8, vision_depth=2, full_attention_every=2)
    model_files = write_model(tmp_path / "model", 0, sizes)
    limits = LIMITS._replace(cache_tokens=1 << 19, max_model_len=1 << 16)
    weight_bytes = sum(file.stat().st_size for file in model_files.path.glob("*.safetensors"))
    cache_bytes = limits.cache_tokens * sizes.num_hidden_layers * 2 * sizes.num_key_value_heads * 128 * 2
    prompts = render_edge_case_prompts(model_files.load_renderer(), tmp_path)
    with start_sglang(model_files, limits) as engine:
        for _ in range(3):
            load_weights(engine, model_files)
            assert torch.cuda.memory_reserved(DEVICE) < weight_bytes / 8
            engine.generate([Request(prompt, (16,)) for prompt in prompts], 1.0)
            free_before = torch.cuda.mem_get_info(DEVICE)[0]
            engine.release_memory()
            freed_bytes = torch.cuda.mem_get_info(DEVICE)[0] - free_before
            print(f"freed {freed_bytes / GIB:.2f} GiB, expected {(weight_bytes + cache_bytes) / GIB:.2f}")
            assert freed_bytes > 0.95 * (weight_bytes + cache_bytes)
        free_before = torch.cuda.mem_get_info(DEVICE)[0]
    time.sleep(2)
    print(f"a released engine held {(torch.cuda.mem_get_info(DEVICE)[0] - free_before) / GIB:.2f} GiB")


def test_weights_arrive_by_nccl_broadcast_and_a_crash_does_not_block_the_gpu(models, monkeypatch):
    # NCCL refuses two ranks on one GPU unless their host ids differ. It then uses loopback sockets.
    for name, value in {
        "NCCL_HOSTID": "engine",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_CUMEM_ENABLE": "0",
    }.items():
        monkeypatch.setenv(name, value)
    init_distributed()
    with start_sglang(models[0], layout="separate", timeout=120) as engine:
        monkeypatch.delenv("NCCL_HOSTID")
        for model_files in models:
            load_weights(engine, model_files)
            assert_samples_from(engine, model_files)

        def crash_before_first_bucket():
            (scheduler,) = (p for p in psutil.Process(engine.worker.pid).children() if "schedul" in p.name())
            os.kill(scheduler.pid, signal.SIGKILL)
            yield from read_model_buckets(models[0], LIMITS.dtype, DEVICE)

        with pytest.raises(PointRftError, match="SGLang died"):
            engine.update_weights(crash_before_first_bucket())
    assert torch.ones(4, device=DEVICE).sum().item() == 4
    torch.cuda.synchronize()


def test_drafts_from_the_history_are_accepted_and_keep_the_logprobs(models):
    # At this temperature a random model repeats itself often enough to be drafted, and still samples.
    model_files, history, low_temperature = models[0], ResponseHistory(), 0.25
    with start_sglang(model_files, draft_tokens=8) as engine:
        for temperature in (0, 0, low_temperature, 1):
            engine.release_memory()
            engine.set_history(history)
            load_weights(engine, model_files)
            history.extend(assert_samples_from(engine, model_files, temperature))
            if temperature == 0 and len(history.responses) > 16:
                assert engine.decode_stats.decoded_tokens > 2 * engine.decode_stats.sequence_steps


def test_doctor_runs_sglang(models):
    settings = [f"model.path={models[0].path}", "data.train=unused", "rollout.engine=sglang"]
    output = run_module("pointrft", "doctor", *settings, PYTHONPATH=os.environ.get("PYTHONPATH", ""))
    print(output)
    assert "CUDA toolkit: " in output
    assert float(re.search(r"Trial run: ok, .* log-prob gap (\S+)", output)[1]) < MAX_GAP
