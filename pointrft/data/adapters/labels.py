"""A label cell as the answers that the built-in accuracy reward accepts."""

from typing import Any

from pointrft.data.cells import convert_to_text, is_number
from pointrft.grounding.answer_spans import find_boxed_spans, find_tagged_spans


def parse_answers(label: Any) -> tuple[str, ...]:
    """Empty for a structured label. A list of numbers is structured: it may be a box or a point."""
    items = label if isinstance(label, list) else [label]
    if any(isinstance(item, list | dict | bytes) for item in items) or (
        len(items) > 1 and all(map(is_number, items))
    ):
        return ()
    return tuple(dict.fromkeys(filter(None, map(format_scalar, items))))


def format_scalar(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else convert_to_text(value, "answer").strip()


def extract_final_answer(text: str) -> str:
    """The last tagged or boxed answer in a worked solution, or else the text after any thinking."""
    spans = find_tagged_spans(text) or find_boxed_spans(text)
    return (text[slice(*spans[-1])] if spans else text.rpartition("</think>")[2]).strip()
