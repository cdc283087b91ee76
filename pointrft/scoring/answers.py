"""Labels, and the comparisons that the benchmarks' official rules are built from."""

import re
from collections.abc import Sequence
from decimal import Decimal
from string import ascii_uppercase
from typing import NamedTuple

_RELATIVE_TOLERANCE = 0.05
_YEAR = re.compile(r"(?:1[89]|20)[0-9][0-9]")
_CHOICE_LETTER = re.compile(r"\(([A-Za-z])\)|([A-Za-z])(?:[.)]?$|[.):] )")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]{1,3}(?:,[0-9]{3})++|[0-9]++)(?:\.[0-9]++)?|\.[0-9]++)")


class Label(NamedTuple):
    text: str  # with `choices`, the text of the correct one
    choices: tuple[str, ...] = ()
    unit: str = ""
    alternatives: tuple[str, ...] = ()  # other correct answers
    dataset: str = ""  # the published data set that the row is from


def match_relaxed(answer: str, label: str, exact_years: bool = False) -> bool:
    """ChartQA's rule: numbers within 5% of a nonzero label, and otherwise case-insensitive equality.

    That rule accepts 2010 for any year from 1915 to 2115, unless `exact_years` is set.
    """
    answer, label = answer.strip(), label.strip()
    actual, expected = _parse_float(answer), _parse_float(label)
    if actual is None or not expected:
        return answer.lower() == label.lower()
    if exact_years and _YEAR.fullmatch(label):
        return actual == expected
    return abs(actual - expected) / abs(expected) <= _RELATIVE_TOLERANCE


def match_exact(answer: str, label: str) -> bool:
    return answer.strip().lower() == label.strip().lower()


def match_value(answer: str, label: str) -> bool:
    """No tolerance, but "40,000" equals "40000.0", and case, spacing and a final full stop are ignored."""

    def parse_value(text: str) -> Decimal | str:
        text = " ".join(text.replace("−", "-").casefold().split()).removesuffix(".")
        return Decimal(text.replace(",", "")) if _PLAIN_NUMBER.fullmatch(text) else text

    return parse_value(answer) == parse_value(label)


def find_choice(answer: str, choices: Sequence[str]) -> str | None:
    """The choice whose letter starts `answer`, or else the first whose text equals it."""
    if match := _CHOICE_LETTER.match(answer.strip()):
        index = ascii_uppercase.index((match[1] or match[2]).upper())
        if index < len(choices):
            return choices[index]
    return next((choice for choice in choices if match_value(answer, choice)), None)


def _parse_float(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
