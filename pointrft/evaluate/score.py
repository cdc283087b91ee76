"""Scores saved predictions, and computes a benchmark's statistics from the verdicts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pointrft.config.reward import AccuracyRule
from pointrft.runs.predictions import SavedPrediction, read_saved_predictions
from pointrft.scoring.matcher import AnswerMatcher, get_answer_key
from pointrft.scoring.regions import compute_point_precision, compute_region_recall
from pointrft.scoring.rules import Rule
from pointrft.utils.errors import PointRftError

from .benchmarks import Benchmark, get_benchmark
from .settings import Scoring
from .statistics import compute_paired_test, compute_proportion, estimate_pass_at_k

Result = dict[str, Any]


class ScoredPredictions(NamedTuple):
    predictions: list[SavedPrediction]
    correct: list[bool]
    result: Result


def score_file(
    file: Path, name: str, scoring: Scoring, verdicts_file: Path | None = None
) -> ScoredPredictions:
    """`name` is a benchmark's. `verdicts_file` caches a judge's verdicts."""
    benchmark = select_benchmark(name, scoring)
    predictions = read_saved_predictions(file, accept_indices=name == "iconqa")
    return score_saved_predictions(predictions, name, benchmark, scoring, verdicts_file)


def select_benchmark(name: str, scoring: Scoring) -> Benchmark:
    """The benchmark, with the rule that `scoring` asks for."""
    benchmark = get_benchmark(name, scoring.paper_rule)
    if scoring.rule == AccuracyRule.AUTO:
        return benchmark
    return benchmark._replace(rule=None, strict_rule=None, judged=False)


def check_scoring(names: Sequence[str], scoring: Scoring) -> None:
    """Refuses contradictory options and a judge that would not be used, before any generation."""
    is_judged = [select_benchmark(name, scoring).judged for name in names]
    if scoring.paper_rule and scoring.rule != AccuracyRule.AUTO:
        raise PointRftError(f"--paper-rule and --rule {scoring.rule} each set the rule; give only one")
    if bool(scoring.judge_url) != bool(scoring.judge_model):
        raise PointRftError("a judge needs both --judge-url and --judge-model")
    if scoring.judge_url and not any(is_judged):
        raise PointRftError("only charxiv is scored by a judge, and not under --paper-rule or --rule")


def score_saved_predictions(
    predictions: list[SavedPrediction],
    name: str,
    benchmark: Benchmark,
    scoring: Scoring,
    verdicts_file: Path | None,
) -> ScoredPredictions:
    if benchmark.judged and scoring.judge_url:
        from .judge import judge_predictions

        rule_name = f"judged by {scoring.judge_model}"
        correct = judge_predictions(predictions, scoring, verdicts_file)
    else:
        matcher, datasets = AnswerMatcher(scoring.rule), [item.label.dataset for item in predictions]
        rule = benchmark.rule or Rule(matcher.describe_rule(datasets), matcher.matches_label)
        rule_name, correct = rule.name, _apply_rule(rule, predictions)
    # Among whole responses, one without any tag is malformed and not a bare answer.
    if any(item.well_formed is not None for item in predictions):
        predictions = [item._replace(well_formed=bool(item.well_formed)) for item in predictions]
    strict = _apply_rule(benchmark.strict_rule, predictions) if benchmark.strict_rule else []

    questions = _group_samples(predictions)
    parts = defaultdict(list)
    for indices in questions:
        parts[predictions[indices[0]].part].append(indices)
    result = {
        "benchmark": name,
        "rule": rule_name,
        "strict_rule": benchmark.strict_rule and benchmark.strict_rule.name,
        **_compute_statistics(questions, predictions, correct, strict),
        "truncated": sum(item.truncated for item in predictions),
        "parts": {
            part: _compute_statistics(part_questions, predictions, correct, strict)
            for part, part_questions in sorted(parts.items())
            if part and len(parts) > 1
        },
        "pointing": _compute_pointing_statistics(predictions, correct),
    }
    return ScoredPredictions(predictions, correct, result)


def compare_predictions(first: ScoredPredictions, second: ScoredPredictions) -> Result:
    """Rows are paired by id if all ids are unique, and otherwise by position."""
    runs = first, second
    if any(item.sample for run in runs for item in run.predictions):
        raise PointRftError("the runs cannot be paired: the test needs one response per question")
    by_id = all(len({item.id for item in run.predictions} - {""}) == len(run.predictions) for run in runs)
    first_indices, second_indices = (
        {item.id if by_id else str(index + 1): index for index, item in enumerate(run.predictions)}
        for run in runs
    )
    key_name = "id" if by_id else "row"
    if unpaired := sorted(first_indices.keys() ^ second_indices.keys()):
        raise PointRftError(
            f"the runs cannot be paired: {len(unpaired)} rows are in only one, "
            f"such as {key_name} {unpaired[0]}"
        )
    for key, index in first_indices.items():
        one, other = first.predictions[index], second.predictions[second_indices[key]]
        if one.label.text != other.label.text or len({one.question, other.question} - {""}) > 1:
            raise PointRftError(
                f"the runs cannot be paired: {key_name} {key} has another question or answer in each"
            )
    return compute_paired_test(first.correct, [second.correct[second_indices[key]] for key in first_indices])


def classify_error(prediction: SavedPrediction) -> str:
    """The cause of a wrong answer: the reasoning, if the response pointed into every region."""
    if not prediction.points:
        return "did_not_point"
    recall = compute_region_recall(prediction.points, prediction.regions)
    return "reasoned_wrong" if recall == 1 else "looked_wrong"


def _apply_rule(rule: Rule, predictions: Sequence[SavedPrediction]) -> list[bool]:
    return [item.answer is not None and rule.match(item.answer, item.label) for item in predictions]


def _group_samples(predictions: Sequence[SavedPrediction]) -> list[list[int]]:
    """The indices of each question's samples, which are consecutive."""
    questions: list[list[int]] = []
    for index, item in enumerate(predictions):
        if not (item.sample and questions and predictions[index - 1].id == item.id):
            questions.append([])
        questions[-1].append(index)
    return questions


def _compute_statistics(
    questions: Sequence[Sequence[int]],
    predictions: Sequence[SavedPrediction],
    correct: Sequence[bool],
    strict: Sequence[bool],
) -> Result:
    """A question without a label counts towards the format only."""
    labeled = [indices for indices in questions if predictions[indices[0]].label.text]
    sample_count = min(map(len, questions))
    formats = [[predictions[index].well_formed for index in indices] for indices in questions]
    inner = [[correct[index] for index in indices if predictions[index].well_formed] for indices in labeled]
    verdicts = [[correct[index] for index in indices] for indices in labeled]
    outcomes: dict[str, Sequence[Sequence[bool | None]]] = {
        "accuracy": verdicts,
        "format": [values for values in formats if None not in values],
        "inner": list(filter(None, inner)),
        "strict": [[strict[index] for index in indices] for indices in labeled if strict],
    }
    result: Result = {"rows": len(questions)}
    for name, groups in outcomes.items():
        result |= compute_proportion(name, [values.count(True) / len(values) for values in groups])
    if sample_count > 1:
        result["samples"] = sample_count
        for k in (*(2**power for power in range((sample_count - 1).bit_length())), sample_count):
            result |= compute_proportion(f"pass@{k}", [estimate_pass_at_k(values, k) for values in verdicts])
        result |= compute_proportion(
            "majority_vote", [correct[_select_majority(indices, predictions)] for indices in labeled]
        )
    return result


def _select_majority(indices: Sequence[int], predictions: Sequence[SavedPrediction]) -> int:
    """The first sample with the most frequent answer. A response without an answer does not vote."""
    votes = defaultdict(list)
    for index in indices:
        if answer := predictions[index].answer:
            votes[get_answer_key(answer, predictions[index].label.choices)].append(index)
    return max(votes.values(), key=len, default=indices)[0]


def _compute_pointing_statistics(
    predictions: Sequence[SavedPrediction], correct: Sequence[bool]
) -> Result | None:
    with_regions = [item for item in predictions if item.regions]
    with_points = [item for item in with_regions if item.points]
    if not with_points:
        return None
    causes = Counter(
        classify_error(item)
        for item, is_correct in zip(predictions, correct, strict=True)
        if item.regions and item.label.text and not is_correct
    )
    return {
        "rows": len(with_regions),
        "rows_with_points": len(with_points),
        "accuracy": fmean(compute_point_precision(item.points, item.regions) for item in with_points),
        "regions_found": fmean(compute_region_recall(item.points, item.regions) for item in with_regions),
        **{cause: causes[cause] for cause in ("looked_wrong", "reasoned_wrong", "did_not_point")},
    }
