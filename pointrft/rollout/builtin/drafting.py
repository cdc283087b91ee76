"""The Python side of the n-gram drafter in csrc/drafter.h."""

from collections.abc import Sequence
from typing import NamedTuple

from pointrft.rollout.history import ResponseHistory
from pointrft_kernels import Drafter
from pointrft_kernels.decode_plan import IntArray


class DraftBudget(NamedTuple):
    max_rows: int  # of a decode step, with one row for each running sequence
    max_draft_tokens: int  # of one sequence; 0 turns drafting off
    min_probability: float  # of a draft token's whole path


NO_DRAFTS = DraftBudget(0, 0, 1.0)


class DraftTrees(NamedTuple):
    """A tree for each running sequence, in depth-first order. Its root is the sequence's last token."""

    cu_rows: IntArray  # (sequences + 1,)
    sequence_ids: IntArray  # (rows,), as are the rest
    token_ids: IntArray
    depths: IntArray
    subtree_ends: IntArray


class HistoryIndex:
    """Keeps a drafter's n-gram counts equal to those of a `ResponseHistory`."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._responses: Sequence[IntArray] = ()

    def update(self, history: ResponseHistory) -> None:
        """Indexes only the responses that entered or left the history since the last call."""
        responses = list(history.responses)
        previous_ids, current_ids = set(map(id, self._responses)), set(map(id, responses))
        for response in self._responses:
            if id(response) not in current_ids:
                self._drafter.remove_history(response)
        for response in responses:
            if id(response) not in previous_ids:
                self._drafter.add_history(response)
        self._responses = responses
