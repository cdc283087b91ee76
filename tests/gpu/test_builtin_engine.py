"""The built-in engine with CUDA graphs."""

import warnings

import pytest
import torch

from pointrft.data.records import Group
from pointrft.model.files import PretrainedModelFiles
from pointrft.rollout.builtin.graph_runner import MAX_DRAFT_ROWS, GraphRunner
from tests.engine_support import build_history, build_requests, get_token_ids, load_engine, load_weights
from tests.gpu.gradients import update_without_step
from tests.gpu.support import MODEL_NAMES, write_shallow_model

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _use_the_largest_row_budget(monkeypatch):
    """The measured budget would depend on the other test processes that share the card."""
    measure = GraphRunner.measure_draft_rows
    monkeypatch.setattr(
        GraphRunner, "measure_draft_rows", lambda runner: max(measure(runner), MAX_DRAFT_ROWS)
    )


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_and_preemption_change_no_token_in_fp32(untied_model, tmp_path, device, temperature):
    requests = build_requests(untied_model, tmp_path, (150, 1, 90, 140))
    plain, _ = load_engine(untied_model, 0, (-1,), device)
    expected = plain.generate(requests, temperature)
    for limits in ({}, {"cache_tokens": 256, "max_model_len": 256}):
        engine, _ = load_engine(untied_model, None, (-1,), device, **limits)
        engine.set_history(build_history(expected, error_rate=0.15))
        assert get_token_ids(engine.generate(requests, temperature)) == get_token_ids(expected)
        assert engine.decode_stats.sequence_steps < 0.7 * plain.decode_stats.sequence_steps


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_logprobs_with_drafts_match_the_trainers_in_bf16(name, tmp_path, device, record_property):
    model_files = write_shallow_model(tmp_path / "model", name)
    requests = build_requests(model_files.path, tmp_path, tuple(range(1, 200, 12)))
    engine, _ = load_engine(model_files.path, None, None, device, dtype=torch.bfloat16)
    engine.set_history(build_history(engine.generate(requests, 0.02), error_rate=0.15))
    sampled = engine.generate(requests, 0.02)
    engine.close()
    assert engine.decode_stats.decoded_tokens > 1.1 * engine.decode_stats.sequence_steps
    rewards = tuple(float(index % 2) for index in range(len(sampled[0])))
    groups = [
        Group(r.prompt, tuple(responses), rewards) for r, responses in zip(requests, sampled, strict=True)
    ]
    # A low temperature makes a random model's tokens predictable, and multiplies the logits' error.
    metrics, _ = update_without_step(
        model_files, groups, {"rollout.temperature": 0.02, "rollout.max_gap": 1e9}
    )
    record_property("logit_gap", f"{0.02 * metrics['logprob_gap']:.2g}")
    assert 0.02 * metrics["logprob_gap"] < 0.01


def test_a_release_frees_memory_and_keeps_the_graphs(untied_model, tmp_path, device, monkeypatch):
    requests = build_requests(untied_model, tmp_path, (40, 40))
    engine, _ = load_engine(untied_model, 0, (-1,), device, cache_tokens=1 << 22, max_model_len=1 << 16)
    expected = engine.generate(requests, 1)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: pytest.fail("captured again"))
    engine.release_memory()
    driver = engine._cache_buffer._driver
    status, _ = driver.cuMemRetainAllocationHandle(engine._cache.data_ptr())
    assert status != driver.CUresult.CUDA_SUCCESS
    load_weights(engine, PretrainedModelFiles.open(untied_model), torch.float32, device)
    assert get_token_ids(engine.generate(requests, 1)) == get_token_ids(expected)


def test_a_decode_step_synchronizes_once(untied_model, tmp_path, device):
    engine, _ = load_engine(untied_model, None, (-1,), device)
    counts = []
    for max_tokens in (5, 5, 60):
        requests = build_requests(untied_model, tmp_path, (max_tokens,) * 2)
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as caught:
            engine.generate(requests, 1)
        torch.cuda.set_sync_debug_mode("default")
        counts.append(
            sum("synchroniz" in str(item.message) for item in caught) - engine.decode_stats.decode_steps
        )
    assert counts[2] == counts[1]
