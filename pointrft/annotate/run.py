"""An annotation run: resumes from the saved rows, and annotates the others concurrently."""

import asyncio
import logging
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from pointrft.config.reward import AccuracyRule
from pointrft.data.records import Example
from pointrft.data.tables import Row
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.utils.concurrency import run_concurrently
from pointrft.utils.errors import Interrupted, PointRftError, raise_if_changed
from pointrft.utils.json_files import write_json

from .annotator import Annotator
from .inputs import InputRows
from .progress import track_progress
from .rejection import RETRYABLE_REASONS, RejectionReason
from .settings import AnnotateSettings
from .stats import compute_stats, print_stats
from .trace import parse_trace
from .writer import AnnotationWriter, get_rejected_path, get_stats_path, open_annotation_writer

logger = logging.getLogger(__name__)

_RESUME_HINT = "finished rows are saved; the same command resumes from them"


def annotate(examples: Sequence[Example], settings: AnnotateSettings) -> dict[str, Any]:
    """Annotates the rows that the output lacks, and returns the statistics of all saved rows."""
    output = settings.output
    if output.suffix != ".jsonl":
        raise PointRftError(f"--output must end in .jsonl: {output}")
    annotator, inputs = Annotator(settings), InputRows(examples, output)
    with open_annotation_writer(output) as writer:
        _check_saved_rows(writer, inputs, settings)
        pending_ids = _prepare_resume(writer, inputs, annotator.matcher)
        logger.info(
            "%s rows to label, %s finished earlier. Answer rule: %s",
            f"{len(pending_ids):,}",
            f"{len(inputs.examples) - len(pending_ids):,}",
            annotator.matcher.describe_rule([example.dataset for example in examples]),
        )
        usage = {role: endpoint.usage for role, endpoint in annotator.endpoints.items()}
        try:
            with track_progress(len(pending_ids), usage) as advance_progress:
                asyncio.run(
                    _annotate_rows(pending_ids, inputs, annotator, writer, settings, advance_progress)
                )
        except KeyboardInterrupt:
            raise Interrupted(f"stopped: {_RESUME_HINT}") from None
        except PointRftError as error:
            raise PointRftError(f"{error}\n{_RESUME_HINT}") from None
        stats = {"labels": settings.provenance, **compute_stats(writer.iter_rows())}
        write_json(get_stats_path(output), stats)
    print_stats(stats)
    rule = annotator.matcher.resolve_rule(examples[0].dataset)
    options = [] if rule is AccuracyRule.EXACT else ["--rule", rule]
    logger.info(
        "Review the model-labelled rows with: pointrft report %s", shlex.join([str(output), *options])
    )
    if failures := {key: count for key, count in stats["rejected_for"].items() if key in RETRYABLE_REASONS}:
        raise PointRftError(
            f"{sum(failures.values()):,} rows failed ({', '.join(failures)}): see "
            f"{get_rejected_path(output)}. The kept rows are usable. The same command retries the others."
        )
    return stats


def _check_saved_rows(writer: AnnotationWriter, inputs: InputRows, settings: AnnotateSettings) -> None:
    unknown_count = 0
    for row in writer.iter_rows():
        if not _is_failed(row):
            subject = f"{settings.output} was labelled with other models; choose another --output"
            raise_if_changed(subject, row["labels"], settings.provenance)
            unknown_count += inputs.match_saved_row(row) is None
    if unknown_count:
        raise PointRftError(
            f"{settings.output} holds {unknown_count:,} rows that are not in this input, or whose images "
            "have moved; choose another --output"
        )


def _prepare_resume(writer: AnnotationWriter, inputs: InputRows, matcher: AnswerMatcher) -> list[str]:
    """Removes the saved rows that are to be retried, and returns the ids of the rows to annotate."""
    retried_ids = set()

    def update_row(row: Row) -> Row | None:
        if example := inputs.match_saved_row(row):
            row = inputs.upgrade_saved_row(row, example)
        if _is_failed(row) or (example and _is_now_correct(row, example, matcher)):
            retried_ids.add(row["id"])
            return None
        return row

    writer.rewrite_rows(update_row)
    finished_ids = {row["id"] for row in writer.iter_rows()}
    # Retried rows come last. Otherwise the same failures could stop every run before its other rows.
    return sorted((key for key in inputs.examples if key not in finished_ids), key=retried_ids.__contains__)


def _is_failed(row: Row) -> bool:
    """Format version 1 saved an empty reply as malformed."""
    reason = row.get("reason")
    return reason in RETRYABLE_REASONS or (reason == RejectionReason.MALFORMED and not row["reply"].strip())


def _is_now_correct(row: Row, example: Example, matcher: AnswerMatcher) -> bool:
    """Whether the current --rule accepts an answer that an earlier run rejected."""
    is_single_turn = all(message.role != "assistant" for message in example.messages)
    return (
        row.get("reason") == RejectionReason.WRONG_ANSWER
        and is_single_turn
        and matcher.is_correct(parse_trace(row["reply"]).answer, example)
    )


async def _annotate_rows(
    row_ids: Sequence[str],
    inputs: InputRows,
    annotator: Annotator,
    writer: AnnotationWriter,
    settings: AnnotateSettings,
    advance_progress: Callable[[], None],
) -> None:
    async def annotate_row(row_id: str) -> None:
        annotation = await annotator.annotate_example(inputs.examples[row_id])
        writer.append_row(inputs.build_row(row_id, *annotation))
        advance_progress()

    try:
        # The first row runs alone, so that a wrong pointer key wastes only one of the reasoner's replies.
        await run_concurrently(row_ids[:1], annotate_row, 1)
        await run_concurrently(row_ids[1:], annotate_row, settings.concurrency)
    finally:
        await annotator.close()
