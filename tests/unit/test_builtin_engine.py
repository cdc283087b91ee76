import random

import pytest
import torch

from pointrft.model import cpu_matmul
from pointrft.model.files import PretrainedModelFiles
from pointrft.rollout.builtin import engine as engine_module
from pointrft.rollout.builtin import graph_runner
from pointrft.rollout.builtin.block_manager import BlockTable
from pointrft.rollout.builtin.drafting import DraftBudget
from pointrft.rollout.builtin.scheduler import Scheduler
from pointrft.rollout.history import ResponseHistory
from pointrft.utils.errors import PointRftError
from tests.engine_support import (
    CPU,
    WrongDrafter,
    build_history,
    build_requests,
    get_token_ids,
    load_engine,
    load_weights,
)
from tests.oracle import Oracle


@pytest.fixture(scope="module")
def requests(untied_model, tmp_path_factory):
    return build_requests(untied_model, tmp_path_factory.mktemp("images"), (9, 1, 14, 5))


@pytest.fixture(autouse=True)
def _use_large_draft_trees(monkeypatch):
    monkeypatch.setattr(engine_module, "CPU_DRAFT_BUDGET", DraftBudget(48, 48, 0.001))


def assert_same_responses(actual, expected):
    assert get_token_ids(actual) == get_token_ids(expected)
    for actual_group, expected_group in zip(actual, expected, strict=True):
        for actual_response, expected_response in zip(actual_group, expected_group, strict=True):
            assert actual_response.logprobs == pytest.approx(expected_response.logprobs, abs=1e-4)


def test_logprobs_with_drafts_match_transformers(backend, untied_model, requests, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "MIN_ONEDNN_ELEMENTS", 2000)
    if backend == "triton":
        monkeypatch.setattr(engine_module, "CPU_DRAFT_BUDGET", DraftBudget(8, 8, 0.001))
        requests = [requests[0]._replace(max_tokens=(7, 4))]
    engine, renderer = load_engine(untied_model)
    oracle = Oracle(untied_model, renderer.banned_token_ids)
    engine.set_history(build_history(engine.generate(requests, 0.7), error_rate=0.2))
    for request, responses in zip(requests, engine.generate(requests, 0.7), strict=True):
        for max_tokens, response in zip(request.max_tokens, responses, strict=True):
            assert len(response.token_ids) == max_tokens or response.token_ids[-1] in renderer.stop_token_ids
            expected, _ = oracle.score(request.prompt, response.token_ids, 0.7)
            assert response.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert engine.decode_stats.decoded_tokens > engine.decode_stats.sequence_steps


def test_greedy_decoding_takes_the_most_probable_token(untied_model, requests):
    engine, renderer = load_engine(untied_model)
    oracle = Oracle(untied_model)
    for request, (response, *_) in zip(requests, engine.generate(requests, 0), strict=True):
        logits = oracle.logits(request.prompt, response.token_ids)
        logits[:, list(renderer.banned_token_ids)] = -torch.inf
        assert logits.argmax(1).tolist() == response.token_ids


@pytest.mark.parametrize("seed", range(12))
def test_drafts_and_limits_change_no_token(untied_model, requests, seed, monkeypatch):
    generator, temperature = random.Random(seed), [0, 0.6, 1][seed % 3]
    stop_token_ids = tuple(generator.sample(range(256), 4))
    requests = [
        request._replace(max_tokens=tuple(generator.choices(range(1, 70), k=generator.randint(1, 4))))
        for request in requests
    ]
    plain, _ = load_engine(untied_model, 0, stop_token_ids)
    expected = plain.generate(requests, temperature)
    # Drafts continue past each stop token and each limit.
    unstopped = [request._replace(max_tokens=(80,) * len(request.max_tokens)) for request in requests]
    history = build_history(
        load_engine(untied_model, 0, (-1,))[0].generate(unstopped, temperature), 0.15, seed
    )

    max_model_len = max(len(request.prompt.token_ids) + max(request.max_tokens) for request in requests)
    limits = [
        {},
        {"cache_tokens": 1, "max_model_len": max_model_len},
        {"max_num_seqs": generator.randint(1, 3)},
        {"max_num_batched_tokens": 1},
    ][seed % 4]
    engine, _ = load_engine(untied_model, generator.choice([None, 2, 5]), stop_token_ids, **limits)
    engine.set_history(history)
    assert_same_responses(engine.generate(requests[::-1], temperature), expected[::-1])
    assert engine.decode_stats.decoded_tokens == plain.decode_stats.decoded_tokens
    assert engine.decode_stats.sequence_steps < 0.7 * plain.decode_stats.sequence_steps


@pytest.mark.parametrize("min_onednn_elements", [0, cpu_matmul.MIN_ONEDNN_ELEMENTS])
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_cpus_own_draft_budget_changes_no_bit_of_a_logprob(
    untied_model, requests, temperature, min_onednn_elements, monkeypatch
):
    monkeypatch.undo()
    monkeypatch.setattr(cpu_matmul, "MIN_ONEDNN_ELEMENTS", min_onednn_elements)
    requests = [request._replace(max_tokens=(60 - 9 * i, 7, 20)) for i, request in enumerate(requests)]
    plain, engine = (load_engine(untied_model, draft_tokens, (-1,))[0] for draft_tokens in (0, None))
    expected = plain.generate(requests, temperature)
    engine.set_history(build_history(expected, error_rate=0.15))
    assert engine.generate(requests, temperature) == expected
    assert engine.decode_stats.decode_steps < 0.8 * plain.decode_stats.decode_steps


@pytest.mark.parametrize("draft_tokens", [0, None])
def test_a_small_cache_preempts_and_changes_no_token(untied_model, requests, draft_tokens, monkeypatch):
    requests = [request._replace(max_tokens=(150, 120, 140)) for request in requests]
    expected = load_engine(untied_model, 0, (-1,))[0].generate(requests, 1)
    swapped_tables, swap_out = [], BlockTable.swap_out
    monkeypatch.setattr(
        BlockTable, "swap_out", lambda *args: swapped_tables.append(args[0]) or swap_out(*args)
    )
    monkeypatch.setattr("pointrft.rollout.builtin.scheduler._EXPECTED_RESPONSE_TOKENS", 1)
    engine, _ = load_engine(untied_model, draft_tokens, (-1,), cache_tokens=300, max_model_len=300)
    engine.set_history(build_history(expected, error_rate=0.2))
    assert_same_responses(engine.generate(requests, 1), expected)
    assert len(set(swapped_tables)) == 2, "both prompts and responses were swapped out"


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_drafter_that_is_always_wrong_changes_no_token(untied_model, requests, temperature):
    plain, renderer = load_engine(untied_model, 0)
    engine, _ = load_engine(untied_model)
    engine._drafter = drafter = WrongDrafter(engine._drafter, renderer.banned_token_ids[0])
    assert_same_responses(engine.generate(requests, temperature), plain.generate(requests, temperature))
    assert drafter.draft_count > 50 and engine.decode_stats == plain.decode_stats


def test_a_history_from_a_checkpoint_gives_the_same_bits(untied_model, requests):
    requests = [request._replace(max_tokens=(30, 30)) for request in requests]
    uninterrupted, history = load_engine(untied_model)[0], ResponseHistory(max_tokens=500)
    for _ in range(4):
        history.extend(build_history(uninterrupted.generate(requests, 0.5), 0.3).responses)
        uninterrupted.set_history(history)
    resumed, _ = load_engine(untied_model)
    resumed.set_history(ResponseHistory.from_bytes(history.to_bytes()))
    assert resumed.generate(requests, 0.5) == uninterrupted.generate(requests, 0.5)
    assert resumed.decode_stats == uninterrupted.decode_stats
    assert resumed.decode_stats.decoded_tokens > resumed.decode_stats.sequence_steps


def test_a_prompt_runs_once_and_a_finished_sequence_takes_no_row(untied_model, requests):
    engine, _ = load_engine(untied_model, 0, stop_token_ids=tuple(range(60)))
    row_counts = []
    engine._model.model.register_forward_pre_hook(lambda _, args: row_counts.append(len(args[0])))
    groups = engine.generate([request._replace(max_tokens=(200,) * 8) for request in requests], 1)
    responses = [token_ids for group in get_token_ids(groups) for token_ids in group]
    assert all(token_ids[-1] < 60 <= min(token_ids[:-1], default=60) for token_ids in responses)
    assert len({tuple(token_ids) for token_ids in responses}) > 25
    assert row_counts[0] == sum(len(request.prompt.token_ids) for request in requests)
    assert sum(row_counts[1:]) == sum(len(token_ids) - 1 for token_ids in responses)


def test_a_waiting_prompt_starts_before_the_longest_response_ends(untied_model, requests):
    engine, _ = load_engine(untied_model, 0, (-1,), max_num_seqs=2)
    engine.generate([r._replace(max_tokens=(n,)) for r, n in zip(requests, (31, 11, 11, 11), strict=True)], 1)
    assert engine.decode_stats.decode_steps == 30


def test_sequences_that_fit_all_start_before_the_first_decode_step(untied_model, requests):
    engine, _ = load_engine(untied_model, 0, (-1,), max_num_seqs=20, max_num_batched_tokens=1)
    engine.generate([requests[1]._replace(max_tokens=(4,))] * 20, 1)
    assert engine.decode_stats.decode_steps == 3


def test_released_memory_needs_new_weights(untied_model, requests):
    engine, _ = load_engine(untied_model)
    expected = engine.generate(requests, 1)
    engine.release_memory()
    assert not any(weight.any() for weight in engine._weights.values())
    with pytest.raises(RuntimeError, match="update_weights"):
        engine.generate(requests, 1)
    with pytest.raises(PointRftError, match="was not sent"):
        engine.update_weights([])
    load_weights(engine, PretrainedModelFiles.open(untied_model), torch.float32, CPU)
    assert_same_responses(engine.generate(requests, 1), expected)


def test_graphs_are_captured_once_and_padding_changes_no_token(untied_model, requests, monkeypatch, request):
    """A graph is replaced by its function, so this runs the static buffers and the padding rows."""
    requests = [requests[1]._replace(max_tokens=(4, 2, 3))]
    expected = load_engine(untied_model, 0)[0].generate(requests, 1)
    request.getfixturevalue("triton")
    captures = []
    monkeypatch.setattr(graph_runner, "GraphCapturer", lambda _: lambda run: captures.append(run) or run)
    monkeypatch.setattr(engine_module, "ModelRunner", lambda *args: graph_runner.GraphRunner(*args, 8))
    monkeypatch.setattr(engine_module, "CPU_DRAFT_BUDGET", DraftBudget(6, 6, 0.001))
    engine, _ = load_engine(untied_model)
    for _ in range(2):
        assert_same_responses(engine.generate(requests, 1), expected)
        engine.release_memory()
        load_weights(engine, PretrainedModelFiles.open(untied_model), torch.float32, CPU)
    assert len(captures) == 2 and engine.decode_stats.decode_steps < 3


def test_an_error_leaves_the_engine_usable(untied_model, requests, monkeypatch):
    engine, _ = load_engine(untied_model)
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_finish_sequence", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.generate(requests, 1)
    assert_same_responses(engine.generate(requests, 1), load_engine(untied_model, 0)[0].generate(requests, 1))
