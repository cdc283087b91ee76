"""Generates responses to examples, parses and scores them, and converts them to saved rows."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pointrft.data.records import Example, Prompt, Response
from pointrft.data.tables import Row
from pointrft.grounding.frames import Point
from pointrft.grounding.response import AnswerFormat, parse_response
from pointrft.grounding.syntax import BrokenTagError, Syntax, rewrite_tags
from pointrft.processing.chat import ChatRenderer
from pointrft.processing.packing import load_pixels
from pointrft.runs.predictions import get_validation_path
from pointrft.scoring.matcher import AnswerMatcher, get_label
from pointrft.scoring.responses import SampledResponse
from pointrft.scoring.rewards import RewardSet, average_metrics, is_reward_key
from pointrft.utils.filesystem import translate_write_errors
from pointrft.utils.json_files import write_jsonl

from .interface import InferenceEngine, Request

# The decoded images of two batches are in memory at once.
_BATCH_SIZE = 256
# Far outside any image, but with few enough digits to be parsed as a coordinate again.
_MAX_COORDINATE = 1e6


@dataclass(frozen=True)
class Prediction:
    example: Example
    response: SampledResponse
    raw_text: str  # `response.text` with its points in raw pixels
    answer_format: AnswerFormat = AnswerFormat.TAGS


def parse_prediction(
    renderer: ChatRenderer, example: Example, prompt: Prompt, response: Response
) -> Prediction:
    def convert_to_raw(point: Point) -> Point:
        raw_point = renderer.get_coordinates(prompt).to_raw(point)
        return Point(*(round(max(-_MAX_COORDINATE, min(value, _MAX_COORDINATE)), 1) for value in raw_point))

    parsed = parse_response(text := renderer.decode(response), renderer.style.answer_format)
    tags, raw_text = renderer.convert_tags_to_raw(parsed.tags, prompt), text
    boxes = renderer.convert_boxes_to_raw(parsed.boxes, prompt)
    if tags or boxes:
        with suppress(BrokenTagError):
            syntax = renderer.style.syntax
            raw_text = rewrite_tags(text, Syntax.XML if syntax is Syntax.NONE else syntax, convert_to_raw)
    sampled = SampledResponse(
        thinking=parsed.thinking,
        answer=parsed.answer,
        tags=tags,
        well_formed=parsed.well_formed,
        text=text,
        tokens=len(response.token_ids),
        token_ids=tuple(response.token_ids),
        truncated=response.token_ids[-1] not in renderer.stop_token_ids,
        boxes=boxes,
        raw_sizes=tuple(image.raw_size for image in prompt.images),
        resized_sizes=tuple(image.size for image in prompt.images),
    )
    return Prediction(example, sampled, raw_text, renderer.style.answer_format)


def iter_prompt_batches(
    renderer: ChatRenderer, batches: Iterable[Sequence[Example]]
) -> Generator[list[Prompt], None, None]:
    """Renders the next batch and decodes its images on another thread while the caller generates."""

    def load_prompts(examples: Sequence[Example]) -> list[Prompt]:
        load_pixels(prompts := renderer.render_prompts(examples))
        return prompts

    with ThreadPoolExecutor(1, "pointrft-prefetch") as executor:
        futures = (executor.submit(load_prompts, examples) for examples in batches)
        for current, _ in itertools.pairwise(itertools.chain(futures, [None])):
            assert current is not None
            yield current.result()


def generate_predictions(
    engine: InferenceEngine, renderer: ChatRenderer, examples: Sequence[Example], max_tokens: int
) -> list[Prediction]:
    """One greedy response per example."""
    predictions = []
    batches = [examples[start : start + _BATCH_SIZE] for start in range(0, len(examples), _BATCH_SIZE)]
    for batch, prompts in zip(batches, iter_prompt_batches(renderer, batches), strict=True):
        outputs = engine.generate([Request(prompt, (max_tokens,)) for prompt in prompts], temperature=0)
        for example, prompt, (response,) in zip(batch, prompts, outputs, strict=True):
            predictions.append(parse_prediction(renderer, example, prompt, response))
    return predictions


def serialize_prediction(prediction: Prediction, bare: bool = False) -> Row:
    """`bare` is true if the prompt asked for the answer alone."""
    example, response, label = prediction.example, prediction.response, get_label(prediction.example)
    optional = {
        "other_answers": label.alternatives,
        "unlabeled": not label.text,
        "answer_format": prediction.answer_format is not AnswerFormat.TAGS and prediction.answer_format.value,
        "dataset": label.dataset,
        "part": example.part,
        "choices": example.choices,
        "unit": example.unit,
        "regions": example.regions,
    }
    return {
        "id": example.id,
        "source": example.source,
        "image": [str(path.absolute()) for path in example.images],
        "question": example.question,
        "answer": label.text,
        **{key: value for key, value in optional.items() if value},
        "prediction": prediction.raw_text,
        **({"generated": response.text} if response.text != prediction.raw_text else {}),
        "bare": bare,
        "truncated": response.truncated,
    }


def score_predictions(
    predictions: Sequence[Prediction], matcher: AnswerMatcher, rewards: RewardSet | None = None, step: int = 0
) -> list[Row]:
    """Serialized rows with `correct` and `well_formed`, and with `rewards` also `reward` and its parts."""
    responses, examples = [item.response for item in predictions], [item.example for item in predictions]
    scores = rewards.compute_rewards(responses, examples, step) if rewards else [{}] * len(predictions)
    return [
        serialize_prediction(prediction)
        | {
            "correct": matcher.is_correct(prediction.response.answer, prediction.example)
            if prediction.example.answer
            else None,
            "well_formed": prediction.response.well_formed,
            **score,
        }
        for prediction, score in zip(predictions, scores, strict=True)
    ]


def summarize_scored_rows(rows: Sequence[Row]) -> dict[str, float]:
    """The means of `score_predictions`' rows: `accuracy`, `format`, and any `reward` and `reward/NAME`."""
    verdicts = [row["correct"] for row in rows if row["correct"] is not None]
    return {"accuracy": sum(verdicts) / max(1, len(verdicts))} | average_metrics(
        {"format": row["well_formed"]} | {key: value for key, value in row.items() if is_reward_key(key)}
        for row in rows
    )


def save_validation_rows(run_directory: Path, step: int, rows: Iterable[Row]) -> None:
    with translate_write_errors(file := get_validation_path(run_directory, step)):
        file.parent.mkdir(exist_ok=True)
    write_jsonl(file, rows)
