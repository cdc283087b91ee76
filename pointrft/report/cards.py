"""Converts rows of predictions or SFT data to the cards that the report shows."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from pointrft.data.cells import parse_images
from pointrft.data.order import sample_subset
from pointrft.data.readers import read_examples
from pointrft.data.records import Box, Example
from pointrft.data.tables import Row
from pointrft.grounding.response import AnswerFormat, parse_response
from pointrft.grounding.steps import ReasoningStep, read_steps
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.utils.json_files import iter_jsonl

Verdict = Literal["right", "wrong", "malformed", "unlabeled"]


class Card(NamedTuple):
    row_id: str
    images: tuple[Path, ...]
    question: str
    label: str
    regions: Sequence[Box]
    steps: list[ReasoningStep]
    answer: str | None
    verdict: Verdict


class Gallery(NamedTuple):
    title: str
    verdict_counts: Counter[Verdict]  # of all rows, including those that are not shown
    cards: list[Card]


class Timeline(NamedTuple):
    title: str
    questions: list[dict[str, Card]]  # for each question, its card by checkpoint name


def read_prediction_cards(file: Path) -> dict[str, list[Card]]:
    """Returns the cards by validation set. The key is empty for rows that name no set."""
    cards = defaultdict(list)
    for row in iter_jsonl(file):
        cards[row.get("set", "")].append(_build_prediction_card(row, file.parent))
    return cards


def read_sft_cards(file: Path, matcher: AnswerMatcher) -> list[Card]:
    """A row is right if its response ends in the row's answer, or if the row has no answer."""

    def build_card(example: Example) -> Card:
        is_boxed = "<answer>" not in example.response and r"\boxed{" in example.response
        answer_format = AnswerFormat.BOXED if is_boxed else AnswerFormat.TAGS
        parsed = parse_response(example.response, answer_format)
        is_correct = not example.answer or matcher.is_correct(parsed.answer, example)
        return Card(
            example.id,
            example.images,
            example.question,
            example.answer,
            example.regions,
            read_steps(example.response, answer_format),
            parsed.answer,
            _get_verdict(parsed.well_formed, is_correct),
        )

    return list(map(build_card, read_examples(file)))


def build_gallery(title: str, cards: Sequence[Card], max_cards: int) -> Gallery:
    """Interleaves the verdicts, so that a rare one is shown too."""
    counts = Counter(card.verdict for card in cards)
    samples = (
        sample_subset((card for card in cards if card.verdict == verdict), max_cards, seed=0)
        for verdict in counts
    )
    interleaved = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*samples)))
    return Gallery(title, counts, list(itertools.islice(interleaved, max_cards)))


def build_timeline(title: str, checkpoints: Mapping[str, Iterable[Card]], max_questions: int) -> Timeline:
    """Selects among the questions that every checkpoint answered, preferring a changed verdict."""
    questions: dict[tuple[str, ...], dict[str, Card]] = defaultdict(dict)
    for name, cards in checkpoints.items():
        for card in cards:
            key = card.row_id, card.question, card.label, *(path.name for path in card.images)
            questions[key].setdefault(name, card)
    first, *_, last = checkpoints
    complete = [cards for cards in questions.values() if len(cards) == len(checkpoints)]
    complete.sort(key=lambda cards: cards[first].verdict == cards[last].verdict)
    return Timeline(title, complete[:max_questions])


def get_answer_format(row: Row) -> AnswerFormat:
    return AnswerFormat(row.get("answer_format") or AnswerFormat.TAGS)


def select_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """At most `max_count` evenly spaced items, including the first and the last."""
    return [items[round(index)] for index in np.linspace(0, len(items) - 1, min(max_count, len(items)))]


def _build_prediction_card(row: Row, directory: Path) -> Card:
    text, answer_format = row["prediction"], get_answer_format(row)
    parsed = parse_response(text, answer_format)
    is_bare = row["bare"] and parsed.answer is None
    return Card(
        row["id"],
        parse_images(row, "image", directory),
        row["question"],
        row["answer"],
        row.get("regions", ()),
        [] if is_bare else read_steps(text, answer_format),
        text if is_bare else parsed.answer,
        _get_verdict(row["bare"] or parsed.well_formed, row["correct"]),
    )


def _get_verdict(is_well_formed: bool, is_correct: bool | None) -> Verdict:
    if not is_well_formed:
        return "malformed"
    return "unlabeled" if is_correct is None else "right" if is_correct else "wrong"
