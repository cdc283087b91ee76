"""The answer matcher that the accuracy reward, validation, `eval --benchmark custom` and `annotate` share."""

import itertools
import operator
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from string import ascii_lowercase, ascii_uppercase
from typing import Self

from pointrft.config.reward import AccuracyRule, AccuracySettings
from pointrft.data.records import Example

from .answers import Label, match_exact, match_relaxed
from .normalization import Quantity, normalize_answer, parse_quantity, strip_markup

Tolerance = Callable[[Fraction, Fraction], bool]  # (answer, label)

_RELAXED_DATASETS = ("chartqa", "plotqa")
_RELATIVE_TOLERANCE = Fraction(5, 100)
_YEAR = re.compile(r"(?:1[89]|20)[0-9][0-9](?:\.0+)?")
_CHOICE_LETTER = re.compile(r"(?:option |choice )?(?:\(([a-z])\)[.:]?|([a-z])(?:[.):]|$)) ?(.*)")
_BOOLEANS = {"true": "yes", "false": "no"}
_WORDS = re.compile(r"[^\W\d_]{2}[^\W\d_]*+(?:[ ,'-]++[^\W\d_]{2}[^\W\d_]*+)*+")
_MATH_TIMEOUT_SECONDS = 5
_MAX_MATH_LENGTH = 1000


@dataclass(frozen=True)
class AnswerMatcher:
    rule: AccuracyRule = AccuracyRule.AUTO
    exact_years: bool = True
    normalize: bool = True

    @classmethod
    def from_settings(cls, settings: AccuracySettings) -> Self:
        return cls(settings.accuracy_rule, settings.exact_years, settings.normalize_answers)

    def is_correct(self, answer: str | None, example: Example) -> bool:
        return self.matches_label(answer, get_label(example))

    def matches_label(self, answer: str | None, label: Label) -> bool:
        if answer is None or not answer.strip():
            return False
        accepted = [text for text in (label.text, *label.alternatives) if text]
        if label.choices and self.normalize:
            return resolve_choice(answer, label.choices) in accepted
        if label.choices:
            accepted = [ascii_uppercase[label.choices.index(text)] for text in accepted]
        return any(self._matches_text(answer, text, label) for text in accepted)

    def resolve_rule(self, dataset: str) -> AccuracyRule:
        """`dataset` is the name of a published data set, or empty for a user's own rows."""
        if self.rule != AccuracyRule.AUTO:
            return AccuracyRule(self.rule)
        return AccuracyRule.RELAXED if dataset in _RELAXED_DATASETS else AccuracyRule.EXACT

    def describe_rule(self, datasets: Sequence[str]) -> str:
        """The rule that applies to rows of these data sets, for logs and results."""
        descriptions = {
            AccuracyRule.EXACT: "exact",
            AccuracyRule.RELAXED: "relaxed (within 5%" + ", years exact" * self.exact_years + ")",
            AccuracyRule.MATH: "math",
        }
        rules = sorted({descriptions[self.resolve_rule(dataset)] for dataset in set(datasets)})
        return " or ".join(rules) + ", without normalization" * (not self.normalize)

    def _matches_text(self, answer: str, expected: str, label: Label) -> bool:
        rule = self.resolve_rule(label.dataset)
        if not self.normalize:
            if rule is AccuracyRule.RELAXED:
                return match_relaxed(answer, expected, self.exact_years)
            return match_exact(answer, expected) or (
                rule is AccuracyRule.MATH and _verify_math(answer, expected)
            )
        answer_text, expected_text = normalize_answer(answer), normalize_answer(expected)
        row_unit = normalize_answer(label.unit) if label.unit else ""
        actual, target = parse_quantity(answer_text, row_unit), parse_quantity(expected_text, row_unit)
        if actual and target:
            tolerance = self._select_tolerance(rule, label.dataset, expected_text, target)
            is_equal = _match_quantities(actual, target, tolerance)
            # math-verify drops units and rounds to six decimals, so it does not decide between quantities.
            if is_equal or all(map(_has_no_symbols, (actual, target))):
                return is_equal
        elif _get_text_key(answer_text) == _get_text_key(expected_text):
            return True
        # It also reads a word as a product of symbols, which makes anagrams equal.
        is_words = _WORDS.fullmatch(answer_text) and _WORDS.fullmatch(expected_text)
        return rule is AccuracyRule.MATH and not is_words and _verify_math(answer, expected)

    def _select_tolerance(self, rule: AccuracyRule, dataset: str, text: str, target: Quantity) -> Tolerance:
        if not target.is_known_unit:
            return operator.eq
        if rule is AccuracyRule.RELAXED:
            # A label with a slash may be a season, such as 2019/20.
            if target.is_fraction or (self.exact_years and _YEAR.fullmatch(text)):
                return operator.eq
            return lambda actual, expected: abs(actual - expected) <= _RELATIVE_TOLERANCE * abs(expected)
        if self.rule == AccuracyRule.AUTO and dataset == "tabmwp":
            return lambda actual, expected: round(actual, 3) == round(expected, 3)
        return operator.eq


def get_label(example: Example) -> Label:
    """An example stores a choice as its letter, and a label stores its text."""
    accepted = [example.answer, *example.other_answers]
    if example.choices:
        by_letter = dict(zip(ascii_uppercase, example.choices, strict=False))
        accepted = [by_letter.get(text, text) for text in accepted]
    return Label(accepted[0], example.choices, example.unit, tuple(accepted[1:]), example.dataset)


def resolve_choice(answer: str, choices: Sequence[str]) -> str | None:
    """The one choice that `answer` names by its letter, its text, or both. A bare letter has priority."""
    by_letter = dict(zip(ascii_lowercase, choices, strict=False))
    text = normalize_answer(answer)
    match = _CHOICE_LETTER.fullmatch(text)
    lettered = by_letter.get(match[1] or match[2]) if match else None
    if (
        match
        and lettered is not None
        and (not match[3] or AnswerMatcher().matches_label(match[3], Label(lettered)))
    ):
        return lettered
    comparisons: tuple[Callable[[str], bool], ...] = (
        lambda choice: choice.strip() == answer.strip(),
        lambda choice: normalize_answer(choice) == text,
        lambda choice: AnswerMatcher().matches_label(answer, Label(choice)),
    )
    for is_match in comparisons:
        if candidates := set(filter(is_match, choices)):
            return candidates.pop() if len(candidates) == 1 else None
    return None


def get_answer_key(answer: str, choices: Sequence[str] = ()) -> Hashable:
    """Equal for two spellings of one answer, so that a majority vote counts them together."""
    if choices and (choice := resolve_choice(answer, choices)) is not None:
        return choices.index(choice), "choice"
    text = normalize_answer(answer)
    quantity = parse_quantity(text)
    return (quantity.value, quantity.unit) if quantity else _get_text_key(text)


def _get_text_key(text: str) -> str:
    # A question may list its options itself, so that the row has a letter as its label and no choices.
    if (match := _CHOICE_LETTER.fullmatch(text)) and not match[3]:
        return match[1] or match[2]
    return _BOOLEANS.get(text, text).replace(" ,", ",").replace(", ", ",")


def _match_quantities(actual: Quantity, target: Quantity, is_close: Tolerance) -> bool:
    if actual.unit == target.unit:
        return is_close(actual.value, target.value)
    if (actual.unit and target.unit) or not (actual.is_known_unit and target.is_known_unit):
        return False
    actual_ratio, target_ratio = (item.value / (100 if item.unit == "%" else 1) for item in (actual, target))
    return is_close(actual.value, target.value) or is_close(actual_ratio, target_ratio)


def _has_no_symbols(quantity: Quantity) -> bool:
    return quantity.is_known_unit or quantity.unit.replace(" ", "").isalpha()


def _verify_math(answer: str, expected: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # An unmatched closing brace would end the box early, and hide the rest of the answer.
    depths = itertools.accumulate((character == "{") - (character == "}") for character in answer)
    if len(answer) > _MAX_MATH_LENGTH or min(depths) < 0:
        return False
    # The timeout uses SIGALRM, which only the main thread can handle.
    timeout = _MATH_TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else 0
    gold, target = (
        parse(
            f"\\boxed{{{strip_markup(text)}}}",
            [LatexExtractionConfig(boxed_match_priority=0)],
            fallback_mode="no_fallback",
            extraction_mode="first_match",
            parsing_timeout=timeout,
        )
        for text in (expected, answer)
    )
    return bool(verify(gold, target, timeout_seconds=timeout))
