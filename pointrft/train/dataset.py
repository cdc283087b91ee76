"""A run's rows: read, validated across all ranks, and batched by step."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from pointrft.config import DataSettings, RunConfig
from pointrft.data.adapters.common import NATIVE_COLUMNS
from pointrft.data.fingerprint import combine_row_digests, compute_row_digests, compute_rows_fingerprint_v1
from pointrft.data.order import get_batch_indices
from pointrft.data.overlap import find_shared_images
from pointrft.data.readers import READER_VERSION, ReadOptions, ReadResult, read_named_sets
from pointrft.data.records import Example
from pointrft.data.sources import is_test_split, name_sets
from pointrft.distributed.context import DistributedContext
from pointrft.processing.chat import ChatRenderer
from pointrft.processing.validation import (
    TokenLimits,
    ValidatedRows,
    get_rank_shard,
    validate_rows_distributed,
)
from pointrft.utils.errors import PointRftError, raise_if_errors
from pointrft.utils.filesystem import write_atomically

logger = logging.getLogger(__name__)


class SetSummary(NamedTuple):
    split: str  # "train" or "val"
    name: str
    row_count: int
    image_count: int  # distinct files


@dataclass(frozen=True)
class Dataset:
    train: list[Example]
    val: list[Example]  # the rows of every validation set
    max_sequence_length: int  # the maximum length of one prompt plus one response, in tokens
    fingerprint: str
    uses_instruction: bool  # whether the style's instruction is appended to any row
    problems: list[str]  # one for each skipped row
    config: RunConfig

    @classmethod
    def load(
        cls,
        config: RunConfig,
        renderer: ChatRenderer,
        distributed: DistributedContext,
        reader_version: int = READER_VERSION,
    ) -> Self:
        """Collective. With `reader_version=1`, the rows and the fingerprint are those of format version 1."""
        data = config.data
        limits = TokenLimits(data.max_prompt_tokens, data.max_response_tokens)
        needs_answer = not config.rft or bool(config.rft.reward.accuracy)
        with distributed.propagate_errors():
            for path in data.get_paths("val"):
                if is_test_split(path, "val"):
                    raise PointRftError(
                        f"data.val names a test split of a published benchmark, {path}; "
                        "validate on its validation split or on held-out training data"
                    )

        def load_split(split: str) -> ValidatedRows:
            with distributed.propagate_errors():
                rows = read_split(data, split, config.seed, reader_version)
            supervised = split == "train" and not config.rft
            validated = validate_rows_distributed(
                rows, renderer, limits, supervised, distributed, needs_answer
            )
            validated.raise_if_invalid(
                f"data.{split}", None if data.skip_bad_rows else "data.skip_bad_rows=true"
            )
            # Skipping bad rows must not drop a whole set.
            names = name_sets(data.get_paths(split)).keys() - {row.set_name for row in validated.examples}
            if names and (split == "val" or not data.train_rows):
                raise_if_errors(f"data.{split}: {min(names)} has no good row", validated.problems)
            return validated

        train, val = load_split("train"), load_split("val")
        examples = train.examples + val.examples
        if reader_version == 1:
            fingerprint = compute_rows_fingerprint_v1(examples)
        else:
            shards = distributed.all_gather_object(compute_row_digests(get_rank_shard(examples, distributed)))
            fingerprint = combine_row_digests(digest for shard in shards for digest in shard)
        return cls(
            train.examples,
            val.examples,
            max(train.get_max_sequence_length(limits), val.get_max_sequence_length(limits)),
            fingerprint,
            any(map(renderer.style.get_instruction, examples)),
            train.problems + val.problems,
            config,
        )

    @property
    def val_sets(self) -> dict[str, list[Example]]:
        return _group_by_set(self.val)

    @property
    def summaries(self) -> list[SetSummary]:
        return [
            SetSummary(split, name, len(rows), len({path for row in rows for path in row.images}))
            for split, examples in (("train", self.train), ("val", self.val))
            for name, rows in _group_by_set(examples).items()
        ]

    def get_batch(self, step: int) -> list[Example]:
        indices = get_batch_indices(len(self.train), self.config.train.batch_size, step, self.config.seed)
        return [self.train[index] for index in indices]

    def sample_replacement_batch(self, step: int, attempt: int) -> list[Example]:
        """Rows that replace a step's own. Sampling them does not advance the epoch."""
        generator = np.random.default_rng([self.config.seed, step, attempt])
        indices = generator.integers(len(self.train), size=self.config.train.batch_size)
        return [self.train[index] for index in indices]

    def write_row_lists(self, output: Path) -> None:
        """Lists the skipped rows, the images in both splits, and the ids of a subset."""

        def write_list(name: str, description: str, lines: list[str]) -> None:
            if lines:
                write_atomically(output / name, "".join(f"{line}\n" for line in lines))
                logger.info("%s: %d, listed in %s", description, len(lines), output / name)
            else:
                (output / name).unlink(missing_ok=True)

        write_list("skipped_rows.txt", "Bad rows left out", self.problems)
        shared = [f"{held_out} = {trained}" for trained, held_out in find_shared_images(self.train, self.val)]
        write_list("shared_images.txt", "Validation images that are also trained on", shared)
        if self.config.data.train_rows:
            write_list("train_ids.txt", "Training rows chosen", [example.id for example in self.train])
        if self.config.data.val_rows:
            write_list("val_ids.txt", "Validation rows chosen", [example.id for example in self.val])


def read_split(data: DataSettings, split: str, seed: int, reader_version: int = READER_VERSION) -> ReadResult:
    """`split` is "train" or "val". `train_rows` limits the total, and `val_rows` limits each set."""
    row_count, image_directory = getattr(data, f"{split}_rows"), getattr(data, f"{split}_images")
    columns = {column: name for column in NATIVE_COLUMNS if (name := getattr(data, f"{column}_column"))}
    options = ReadOptions(row_count, seed, image_directory, columns, reader_version)
    paths = name_sets(data.get_paths(split))
    set_groups = [paths] if split == "train" else [{name: path} for name, path in paths.items()]
    results = [read_named_sets(group, split, options) for group in set_groups]
    examples = [example for result in results for example in result.examples]
    if len(paths) > 1:
        examples = [replace(example, id=f"{example.set_name}/{example.id}") for example in examples]
    return ReadResult(examples, [problem for result in results for problem in result.problems])


def _group_by_set(examples: list[Example]) -> dict[str, list[Example]]:
    sets: dict[str, list[Example]] = {}
    for example in examples:
        sets.setdefault(example.set_name, []).append(example)
    return sets
