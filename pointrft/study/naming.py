"""The hashes in a study's directory names, and the names that format version 1 gave to the same contents."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pointrft.config import CONFIG_CLASSES, RunConfig
from pointrft.recipe import Values, iter_setting_defaults
from pointrft.runs.run_directory import VERSION_1_ACCURACY_SETTINGS
from pointrft.utils.errors import PointRftError
from pointrft.utils.json_files import read_json, write_json

FORMAT_VERSION = 2
RUNS_DIRECTORY, EVALUATIONS_DIRECTORY = "runs", "evaluations"
_MANIFEST_FILE = "manifest.json"

# The settings that format version 1 hashed, by section.
_VERSION_1_SETTINGS = {
    "model": "dtype freeze_vision",
    "lora": "rank alpha",
    "prompt": "syntax frame instruction min_pixels max_pixels",
    "data": "train_rows max_prompt_tokens max_response_tokens skip_bad_rows "
    "image_column question_column answer_column response_column regions_column",
    "train": "steps batch_size lr warmup_steps schedule beta1 beta2 weight_decay max_grad_norm",
    "rollout": "samples temperature",
    "grpo": "updates objective advantage loss_mean clip clip_high resample_rounds kl_weight entropy_weight "
    "importance_weights importance_cap",
    "reward": "format accuracy exact_years grounding overlong overlong_tokens custom",
}
_VERSION_1_KEYS = {"seed"} | {
    f"{section}.{name}" for section, names in _VERSION_1_SETTINGS.items() for name in names.split()
}


def compute_short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]


def select_version_1_settings(settings: Values, config: RunConfig) -> Values:
    """Drops each newer setting whose value reproduces version 1. Any other stays, and changes the hash."""
    neutral_values = dict(iter_setting_defaults(CONFIG_CLASSES[config.stage]))
    neutral_values |= {f"reward.{name}": value for name, value in VERSION_1_ACCURACY_SETTINGS.items()}
    return {
        key: value
        for key, value in settings.items()
        if key in _VERSION_1_KEYS or compute_short_hash(value) != compute_short_hash(neutral_values[key])
    }


@dataclass
class StudyManifest:
    """Maps version 1's hashes to the current ones.

    They did not cover images, templates or all weights. A directory with such a name is therefore bound to
    the inputs with which this version first opens it, and is not reused for any others.
    """

    output: Path
    initial_format_version: int
    version_1_hashes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, output: Path) -> Self:
        if not (record := read_json(file := output / _MANIFEST_FILE, missing_ok=True)):
            has_results = any((output / name).exists() for name in (RUNS_DIRECTORY, EVALUATIONS_DIRECTORY))
            return cls(output, 1 if has_results else FORMAT_VERSION)
        if (version := record["format_version"]) != FORMAT_VERSION:
            raise PointRftError(f"{file} has format version {version}; this release reads {FORMAT_VERSION}")
        return cls(output, record["initial_format_version"], record["version_1_hashes"])

    def write(self) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "initial_format_version": self.initial_format_version,
            "version_1_hashes": self.version_1_hashes,
        }
        write_json(self.output / _MANIFEST_FILE, record)

    def resolve_hash(self, inputs: object, get_version_1_inputs: Callable[[], object]) -> str:
        """Returns the hash that ends the name of the directory that is made from `inputs`."""
        current_hash = compute_short_hash(inputs)
        if self.initial_format_version > 1:
            return current_hash
        old_hash = compute_short_hash(get_version_1_inputs())
        if any(self.output.glob(f"*/*-{old_hash}")):
            self.version_1_hashes.setdefault(old_hash, current_hash)
        return old_hash if self.version_1_hashes.get(old_hash) == current_hash else current_hash
