"""Multiple-choice questions: the options go into the prompt, and the answer becomes a letter."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any, NamedTuple

from pointrft.data.cells import decode_literal, is_empty
from pointrft.data.image_values import is_image_name
from pointrft.data.records import Example, Message

from .labels import extract_final_answer, format_scalar

_LETTER_INSTRUCTION = "\nAnswer with the option's letter."
_LIST_KEY = re.compile(r"(answer_|multiple_)?(choices|options)|candidates")
_OPTION_KEY = re.compile(r"(?:option|choice)[ _-]?([a-z]|[0-9]{1,2})")
# "B", "(B)", "B." or "B: blue"
_LETTERED_TEXT = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)
_NEXT_OPTION = re.compile(r"(?<!\s)(?:\s*\n\s*|\s++(?=\(?[B-Z][.):]\s))")


class _Choices(NamedTuple):
    texts: list[str]
    has_letters: bool  # whether the row itself gives the options letters
    numbers: Sequence[int]  # each option's number in the row's keys, or else its index from 0


def append_choices(example: Example, choices: Sequence[str]) -> Example:
    """For a benchmark's row, whose `answer` is the text of the correct choice."""
    if example.answer not in choices[: len(ascii_uppercase)]:
        raise ValueError(f"the answer {example.answer!r} is not among the choices {list(choices)}")
    return replace(
        example,
        question=example.question + _format_options(choices) + _LETTER_INSTRUCTION,
        answer=ascii_uppercase[choices.index(example.answer)],
        choices=tuple(choices),
    )


def apply_option_columns(example: Example) -> Example:
    """Lists the options that the row's other columns hold, unless its last user turn already does."""
    choices, has_letters, numbers = _find_choices(example)
    if not choices:
        return example
    is_listed = all(
        choice in example.question and re.search(rf"(?<!\w){letter}[.):]", example.question)
        for letter, choice in zip(ascii_uppercase, choices, strict=False)
    )
    if is_listed and _is_reordered(example.question, choices):
        raise ValueError(f"the question lists the options {choices} in another order")
    letters = [
        _find_letter(answer, example.label, choices, has_letters or is_listed, numbers)
        for answer in example.answers
    ]
    # A conversation's reply may be prose, which is a valid SFT target though it is no label.
    if None in letters and (example.label is not None or not example.is_conversation):
        raise ValueError(
            f"the answer {example.answers[letters.index(None)]!r} is not among the options {choices}"
        )
    answers = list(dict.fromkeys(filter(None, letters)))
    suffix = "" if is_listed else _format_options(choices)
    # The prompt must not ask for a letter if the SFT target gives something else.
    target = extract_final_answer(example.response).strip("().")
    asks_for_letter = suffix and not example.is_conversation and (not example.response or target in answers)
    question = example.question + suffix + _LETTER_INSTRUCTION * bool(asks_for_letter)
    # Options that are images have no text of their own to match.
    names = [
        letter if "<image" in text else text for letter, text in zip(ascii_uppercase, choices, strict=False)
    ]
    return replace(
        example,
        question=question,
        messages=(*example.messages[:-1], Message("user", (question,))),
        answer=answers[0] if answers else "",
        other_answers=tuple(answers[1:]),
        choices=tuple(names),
        label=answers[0] if asks_for_letter and len(answers) == 1 else example.label,
    )


def _is_reordered(question: str, choices: Sequence[str]) -> bool:
    """Whether each choice follows a letter in `question`, and one never follows its own."""
    listed_letters = [
        re.findall(rf"(?<!\w)([A-Z])[.):]\s*+{re.escape(choice)}(?!\w)", question) for choice in choices
    ]
    return all(listed_letters) and not all(map(operator.contains, listed_letters, ascii_uppercase))


def _format_options(choices: Sequence[str]) -> str:
    options = (f"({letter}) {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False))
    return f"\nOptions: {' '.join(options)}"


def _find_choices(example: Example) -> _Choices:
    cells = {key.strip(): value for key, value in example.columns.items() if not is_empty(value)}
    for key, value in cells.items():
        if _LIST_KEY.fullmatch(key.lower()) and not is_empty(value := decode_literal(value)):
            return _parse_choices(value, key)
    options = {
        m[1].upper(): value for key, value in cells.items() if (m := _OPTION_KEY.fullmatch(key.lower()))
    }
    if len(options) < 2:
        # Lower-case columns `a` and `b` are options only if the answer is a letter too.
        is_letter = len(example.answer) == 1 and example.answer.isalpha()
        options = {
            key.upper(): value
            for key, value in cells.items()
            if len(key) == 1 and (key.isupper() or is_letter)
        }
        if not options.keys() >= {"A", "B"}:
            return _Choices([], False, ())
        options = {key: value for key, value in options.items() if key <= "J" or chr(ord(key) - 1) in options}
    return _parse_choices(options, "options")


def _parse_choices(value: Any, key: str) -> _Choices:
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC's and CommonsenseQA's form
        value = value["text"]
    has_letters = isinstance(value, dict)
    numbers: list[int] = []
    if isinstance(value, dict):
        options = _sort_options(value, key)
        value, numbers = list(options.values()), [int(name) for name in options if name.isdecimal()]
    elif isinstance(value, str):
        value = _NEXT_OPTION.split(value.strip())
    if not isinstance(value, list) or not 2 <= len(value) <= len(ascii_uppercase):
        raise ValueError(f'"{key}" must be a list of 2 to {len(ascii_uppercase)} options')
    if any(isinstance(item, list | dict | bytes) or is_image_name(item) or is_empty(item) for item in value):
        raise ValueError(
            f'each of "{key}" must be text. For options that are images, list the files in the image column '
            "and write <image> in their place"
        )
    choices = [format_scalar(item) for item in value]
    matches = [_LETTERED_TEXT.fullmatch(choice) for choice in choices]
    texts = [
        m[2] for letter, m in zip(ascii_uppercase, matches, strict=False) if m and m[1] == letter and m[2]
    ]
    if len(texts) == len(choices):
        choices, has_letters = texts, True
    return _Choices(choices, has_letters, numbers or range(len(choices)))


def _sort_options(options: Mapping[Any, Any], key: str) -> dict[str, Any]:
    values = {str(name).upper(): value for name, value in options.items() if not is_empty(value)}
    names = sorted(values, key=lambda name: (len(name), name))
    if not all(map(str.isdecimal, names)) and "".join(names) != ascii_uppercase[: len(names)]:
        raise ValueError(f'"{key}" must have consecutive letters from A, not {names}')
    return {name: values[name] for name in names}


def _find_letter(
    answer: str, label: Any, choices: Sequence[str], has_letters: bool, numbers: Sequence[int]
) -> str | None:
    """`answer` is an option's letter, its text, or its entry in `numbers`."""
    answer, letters = extract_final_answer(answer), ascii_uppercase[: len(choices)]
    folded = [choice.casefold() for choice in choices]
    by_text = None
    if answer.casefold() in folded:
        by_text = letters[choices.index(answer) if answer in choices else folded.index(answer.casefold())]
    by_position = None
    if (match := _LETTERED_TEXT.fullmatch(answer)) and (letter := match[1].upper()) in letters:
        if not match[2] or match[2].casefold() == folded[letters.index(letter)]:
            if has_letters:
                return letter
            by_position = letter
    elif answer.isdecimal() and int(answer) in numbers and (by_text is None or isinstance(label, int)):
        by_position = letters[numbers.index(int(answer))]
    if by_text and by_position and by_text != by_position:
        raise ValueError(
            f"the answer {answer!r} is both option {by_text}'s text and option {by_position}'s position; "
            f'write it as "({by_text}) {answer}" or "({by_position}) {choices[letters.index(by_position)]}"'
        )
    return by_text or by_position
