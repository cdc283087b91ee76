from hypothesis import given
from hypothesis import strategies as st

from pointrft.data.order import get_batch_indices
from pointrft.data.records import Group, Prompt, Response
from pointrft.distributed.balance import partition_by_cost
from pointrft.train.schedule import GroupSlice, build_schedule, count_slice_tokens

shapes = st.lists(st.tuples(st.integers(1, 90), st.lists(st.integers(1, 200), max_size=6)), max_size=30)


@given(shapes, st.integers(1, 9), st.integers(1, 900), st.sampled_from([1, 4]))
def test_every_response_runs_once_within_the_budget_and_ranks_stay_in_step(shapes, ranks, budget, slack):
    group_budget = slack * budget
    groups = [Group(Prompt([0] * n), tuple(Response([0] * k) for k in lengths)) for n, lengths in shapes]
    expected = [GroupSlice(number, tuple(range(len(group.responses)))) for number, group in enumerate(groups)]
    plan = build_schedule(groups, expected, ranks, budget, group_budget, image_cost=0.4)
    assert len(plan) == ranks and len({len(batches) for batches in plan}) == 1
    assert all(any(round_) for round_ in zip(*plan, strict=True))
    parts = [part for batches in plan for batch in batches for part in batch]
    assert sorted((p.group, r) for p in parts for r in p.responses) == [
        (p.group, r) for p in expected for r in p.responses
    ]
    for batch in (batch for batches in plan for batch in batches):
        limit = group_budget if len(batch) == 1 else budget
        assert (
            sum(count_slice_tokens(groups, p) for p in batch) <= limit
            or sum(len(p.responses) for p in batch) == 1
        )
    assert all(
        part in parts
        for part in expected
        if part.responses and count_slice_tokens(groups, part) <= group_budget
    )


@given(st.lists(st.integers(1, 1000), min_size=1), st.integers(1, 9))
def test_bins_differ_by_at_most_one_item(costs, bins):
    loads = [sum(costs[item] for item in items) for items in partition_by_cost(costs, bins)]
    assert sum(loads) == sum(costs) and max(loads) - min(loads) <= max(costs)


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 99))
def test_each_epoch_holds_every_row_once(rows, batch_size, seed):
    taken = [
        row for step in range(1, 2 * rows + 1) for row in get_batch_indices(rows, batch_size, step, seed)
    ]
    assert all(
        sorted(taken[start : start + rows]) == list(range(rows)) for start in range(0, len(taken), rows)
    )
