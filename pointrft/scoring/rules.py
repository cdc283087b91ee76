"""The benchmarks' official rules, under the names that results carry."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .answers import Label, find_choice, match_exact, match_relaxed, match_value
from .tabmwp import match_tabmwp


class Rule(NamedTuple):
    name: str
    match: Callable[[str, Label], bool]


def _create_rule(name: str, compare: Callable[[str, str], bool]) -> Rule:
    """`compare` is not applied to a multiple-choice question."""

    def match_label(answer: str, label: Label) -> bool:
        if label.choices:
            return find_choice(answer, label.choices) == label.text
        return compare(answer, label.text)

    return Rule(name, match_label)


RELAXED = _create_rule("relaxed accuracy", match_relaxed)
EXACT_YEARS = _create_rule("relaxed, years exact", partial(match_relaxed, exact_years=True))
EXACT = _create_rule("exact match", match_exact)
COUNT = _create_rule("exact count", match_value)
UNJUDGED = _create_rule("rule-scored, no judge", match_value)
TABMWP = Rule("TabMWP's rule", match_tabmwp)
NO_NEAREST_CHOICE = Rule("no nearest choice", partial(match_tabmwp, nearest_choice=False))
