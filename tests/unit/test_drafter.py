import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointrft.rollout.builtin.drafting import DraftTrees, HistoryIndex
from pointrft.rollout.history import ResponseHistory
from pointrft_kernels import Drafter

responses = st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=20), max_size=12)


def start_sequences(drafter, first_token_ids, max_tokens=100, prompt=()):
    drafter.add_group(0, np.array(prompt, np.int32))
    for sequence_id, token_id in enumerate(first_token_ids):
        drafter.add_sequence(sequence_id, 0, token_id, max_tokens)


def propose(drafter, sequence_ids, max_rows=32, max_draft_tokens=32):
    return DraftTrees(*drafter.propose(sequence_ids, max_rows, max_draft_tokens, 1e-4))


@given(responses, st.integers(1, 40), st.integers(0, 9), st.integers(2, 6))
def test_trees_are_depth_first_and_within_every_limit(history, max_rows, max_draft_tokens, max_tokens):
    drafter = Drafter()
    for response in history:
        drafter.add_history(response)
    start_sequences(drafter, [0, 1, 2], max_tokens)
    trees = propose(drafter, [0, 1, 2], max_rows, max_draft_tokens)
    assert trees.cu_rows[-1] <= max(3, max_rows) and np.diff(trees.cu_rows).max() <= 1 + max_draft_tokens
    assert trees.token_ids[trees.cu_rows[:-1]].tolist() == [0, 1, 2] and trees.depths.max() + 1 < max_tokens
    depths = [*trees.depths, -1]
    for row, end in enumerate(trees.subtree_ends):
        assert end == next(later for later in range(row + 1, len(depths)) if depths[later] <= depths[row])
        children = [trees.token_ids[child] for child in range(row, end) if depths[child] == depths[row] + 1]
        assert len(set(children)) == len(children)


@given(responses, responses, st.randoms())
def test_drafts_depend_only_on_the_present_history(kept, removed, generator):
    fresh, used = Drafter(), Drafter()
    for response in kept:
        fresh.add_history(response)
    for response in generator.sample(kept + removed, len(kept + removed)):
        used.add_history(response)
    start_sequences(used, [3])
    used.accept([generator.randrange(6) for _ in propose(used, [0]).token_ids], [])
    used.index_accepted_tokens()
    used.clear_sequences()
    for response in removed:
        used.remove_history(response)
    for drafter in (fresh, used):
        start_sequences(drafter, [0, 1])
    np.testing.assert_equal(tuple(propose(used, [0, 1])), tuple(propose(fresh, [0, 1])))


def test_drafts_come_from_the_question_and_from_siblings():
    drafter = Drafter()
    start_sequences(drafter, [7, 20, 20], prompt=[1, 7, 8, 9])
    assert propose(drafter, [0]).token_ids.tolist() == [7, 8, 9]
    for token_id in (21, 22):
        drafter.accept([token_id] * len(propose(drafter, [1]).token_ids), [])
    drafter.index_accepted_tokens()
    assert propose(drafter, [2]).token_ids.tolist() == [20, 21, 22]


def test_acceptance_ends_at_a_mismatch_or_a_stop_token():
    for sampled, stop_token_ids, expected in [
        ([2, 3, 9, 5], [], 3),
        ([2, 3, 4, 5], [3], 2),
        ([2, 3, 4, 5], [], 4),
    ]:
        drafter = Drafter()
        drafter.add_history([1, 2, 3, 4])
        start_sequences(drafter, [1])
        assert propose(drafter, [0]).token_ids.tolist() == [1, 2, 3, 4]
        assert drafter.accept(sampled, stop_token_ids).tolist() == list(range(expected))


def test_removing_an_unknown_response_is_refused():
    with pytest.raises(ValueError, match="never added"):
        Drafter().remove_history([1])


def test_memory_is_bounded_over_500_steps():
    drafter, history, generator = Drafter(), ResponseHistory(max_tokens=4000), random.Random(0)
    index, byte_counts = HistoryIndex(drafter), []
    for step in range(500):
        start_sequences(drafter, [1, 2], prompt=generator.choices(range(10**5), k=20))
        for _ in range(10):
            drafter.accept(generator.choices(range(10**5), k=len(propose(drafter, [0, 1]).token_ids)), [])
            drafter.index_accepted_tokens()
        drafter.clear_sequences()
        history.extend(generator.choices(range(10**5), k=100) for _ in range(4))
        index.update(history)
        byte_counts += [drafter.count_bytes()] * (step % 50 == 49)
    assert max(byte_counts) < 1.05 * byte_counts[0] and history.token_count <= 4000
