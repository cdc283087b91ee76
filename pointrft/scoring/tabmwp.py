"""TabMWP's official rule: find the answer in the text, normalise it, and compare without tolerance."""

import re
from collections.abc import Sequence
from contextlib import suppress

from .answers import Label, find_choice

# The official scorer's repeats are unbounded, which takes quadratic time on a run of punctuation.
_UNSIGNED = r"[0-9$.,/:]{1,40}"
_SIGNED = r"[-0-9$.,/:]{0,40}[0-9]"
_CONCLUSION = re.compile(r"[Th]he answer is ")
# Without a conclusion, the answer is the last match of the first pattern that matches.
_ANSWER_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        rf"The table shows that ({_UNSIGNED}) ",
        rf" = ({_UNSIGNED})",
        *(rf" (?:{verbs}) ({_SIGNED})" for verbs in ("be|is", "are|was", "were")),
        rf" ({_UNSIGNED} [AP]\.M\.)",
        rf"({_SIGNED})",
    )
)
_LATEX_FRACTION = re.compile(r"\$?\\frac\{([-0-9.,]+)\}\{([0-9.,]+)\}\$?")
_UNSPACED_EQUALS = re.compile(r"(?<=[0-9])=(?=[-$0-9])")
_NUMERIC = re.compile(r"[-+]?[0-9,./]+")


def match_tabmwp(answer: str, label: Label, nearest_choice: bool = True) -> bool:
    """Officially, an answer that names no choice counts as the most similar one, or the first on a tie."""
    answer = _UNSPACED_EQUALS.sub(" = ", _LATEX_FRACTION.sub(r"\1/\2", answer.strip())).replace("−", "-")
    if not answer.endswith(".M."):
        answer = answer.removesuffix(".")
    conclusion = "".join(_CONCLUSION.split(answer, maxsplit=1)[1:])
    if label.choices:
        choice = find_choice(conclusion or answer, label.choices)
        return (choice or (nearest_choice and _find_nearest_choice(answer, label.choices))) == label.text
    extracted = conclusion or next(
        (matches[-1] for pattern in _ANSWER_PATTERNS if (matches := pattern.findall(answer))), answer
    )
    # The whole answer is tried too, for a choice question that was saved without its choices.
    return normalize_tabmwp_answer(label.text, label.unit) in (
        normalize_tabmwp_answer(extracted, label.unit),
        normalize_tabmwp_answer(answer, label.unit),
    )


def normalize_tabmwp_answer(text: str, unit: str) -> str:
    text = text.strip().removeprefix("$")
    text = text[:-1] if text.endswith((",", ".", "/")) else text
    if not _NUMERIC.fullmatch(text):
        return text.replace(unit, "").strip().lower()
    text = text.replace(",", "")
    with suppress(ValueError, ZeroDivisionError):
        numerator, denominator, *_ = *map(float, text.split("/")), 1
        return str(round(numerator / denominator, 3)).removesuffix(".0")
    return text


def _find_nearest_choice(answer: str, choices: Sequence[str]) -> str:
    words = answer.split(" ")
    vocabulary = set(words)

    def compute_overlap(choice: str) -> float:
        choice_words = choice.split(" ")
        return len(vocabulary.intersection(choice_words)) / max(len(words), len(choice_words))

    return max(choices, key=compute_overlap)
