"""A study's file: its own settings, and the training settings that it passes to each stage."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from pointrft.config import RftConfig, RunConfig, Section, UserPath
from pointrft.config.reward import AccuracyRule
from pointrft.recipe import Values, build, select_stage_values
from pointrft.runs.run_directory import VERSION_1_ACCURACY_SETTINGS
from pointrft.synthetic.held_out_charts import STYLES
from pointrft.utils.errors import PointRftError, raise_if_errors


def _parse_list(value: Any) -> Any:
    """On the command line a list is written 0,1,2. In a file, one integer is a list of one item."""
    if isinstance(value, int):
        return [value]
    return re.findall(r"[^\s,\[\]\"']+", value) if isinstance(value, str) else value


type UniqueList[Item] = Annotated[
    tuple[Item, ...], BeforeValidator(_parse_list), AfterValidator(lambda items: tuple(dict.fromkeys(items)))
]


class AblationSettings(Section):
    syntaxes: UniqueList[Literal["xml", "xml1", "json"]] = Field(
        default=(), description="Point syntaxes to compare with `xml`: `xml1` and `json`"
    )
    sft_steps: UniqueList[PositiveInt] = Field(
        default=(), description="SFT lengths to compare with the main run's `train.steps`"
    )
    rft_steps: UniqueList[PositiveInt] = Field(
        default=(), description="RL lengths to compare with the main run's `train.steps`"
    )


class EvaluationSettings(Section):
    rows: NonNegativeInt | None = Field(
        default=None, description="A seeded sample of each benchmark; 0 is all rows. Unset, as in the paper"
    )
    rule: AccuracyRule = Field(
        default=AccuracyRule.AUTO, description="`exact`, `relaxed` or `math` replaces each benchmark's rule"
    )
    paper_rule: bool = Field(default=False, description="Scores every benchmark by ChartQA's official rule")
    judge_url: str | None = Field(default=None, description="An OpenAI-compatible URL for CharXiv's judge")
    judge_model: str | None = Field(default=None, description="The judge's model name")
    skip_bad_rows: bool = Field(default=False, description="Skips and lists a benchmark's invalid rows")
    engine: Literal["auto", "builtin", "sglang"] = Field(
        default="auto", description="The inference engine for evaluations"
    )


class DrawnSettings(Section):
    train_rows: Annotated[int, Field(gt=0, le=5500)] | None = Field(
        default=None, description="Draws this many charts, at most 5,500, and makes a tiny base model"
    )
    test_rows: int = Field(default=500, gt=0, le=500, description="The drawn test charts, at most 500")
    model_type: str | None = Field(
        default=None, pattern=r"^\w+$", description="The tiny model's architecture, as in `demo --model-type`"
    )


class StudyConfig(Section):
    output: UserPath = Field(description="The study's directory")
    seeds: UniqueList[NonNegativeInt] = Field(
        default=(0,), min_length=1, description="Every variant is trained once for each"
    )
    ablate: AblationSettings = AblationSettings()
    eval: EvaluationSettings = EvaluationSettings()
    drawn: DrawnSettings = DrawnSettings()

    @property
    def drawn_directory(self) -> Path:
        parts = "drawn", self.drawn.train_rows, self.drawn.test_rows, self.drawn.model_type
        return self.output / "-".join(str(part) for part in parts if part)


# The training settings that a study sets itself, each with the remedy.
_RESERVED_KEYS = {
    "seed": "use seeds",
    "output": "each run gets a directory in the study's",
    "prompt.syntax": "use ablate.syntaxes",
    "prompt.instruction": "each syntax has its own",
    "train.epochs": "use train.steps, in which the ablations are counted",
    "train.stop_accuracy": "variants are compared at equal steps",
}
_BENCHMARK_PREFIX = "benchmarks."


@dataclass(frozen=True)
class Study:
    config: StudyConfig
    benchmarks: dict[str, Path]  # the first is in domain
    sft: RunConfig  # the templates, in which each variant sets its seed, syntax, steps and directories
    rft: RftConfig

    @classmethod
    def from_values(cls, values: Values) -> Self:
        """A training setting applies to both stages, or to one if it starts with `sft.` or `rft.`."""
        study_keys = [key for key in values if key.partition(".")[0] in StudyConfig.model_fields]
        config = build(StudyConfig, {key: values[key] for key in study_keys})
        training_values = _get_drawn_values(config) | {
            key: value for key, value in values.items() if key not in study_keys
        }
        benchmark_values = {
            key.removeprefix(_BENCHMARK_PREFIX): training_values.pop(key)
            for key in list(training_values)
            if key.startswith(_BENCHMARK_PREFIX)
        }
        sft, rft = (select_stage_values(training_values, stage) for stage in (RunConfig, RftConfig))
        problems = [f"{key}: {remedy}" for key, remedy in _RESERVED_KEYS.items() if key in sft | rft]
        if values.keys() & {"sft.model.path", "rft.model.path"}:
            problems.append("model.path: give it once, without sft. or rft.")
        raise_if_errors("settings that a study sets itself", problems)
        return cls(
            config,
            _parse_benchmarks(benchmark_values),
            _build_template("sft", RunConfig, sft | {"output": config.output}),
            _build_template("rft", RftConfig, rft | {"output": config.output}),
        )

    def with_version_1_rule(self) -> Self:
        """Uses the accuracy rule of format version 1 in both stages, unless the user has set another."""

        def update_config[Config: RunConfig](config: Config) -> Config:
            values = VERSION_1_ACCURACY_SETTINGS | config.reward.model_dump(exclude_unset=True)
            return config.model_copy(update={"reward": config.reward.model_validate(values)})

        return replace(self, sft=update_config(self.sft), rft=update_config(self.rft))


def _build_template[Config: RunConfig](stage: str, config_class: type[Config], values: Values) -> Config:
    try:
        return build(config_class, values)
    except PointRftError as error:
        raise PointRftError(f"{stage} {error}") from None


def _get_drawn_values(config: StudyConfig) -> Values:
    if not config.drawn.train_rows:
        return {}
    directory = config.drawn_directory
    return {
        "model.path": str(directory / "base"),
        "data.train": directory / "train.jsonl",
        "data.val": directory / "val.jsonl",
        **{f"{_BENCHMARK_PREFIX}{name}": directory / f"{name}.jsonl" for name in ("bars", *STYLES)},
    }


def _parse_benchmarks(values: Values) -> dict[str, Path]:
    raise_if_errors(
        "settings",
        [
            f"benchmarks.{name} must be a path, under a name of lowercase letters, digits, - and _"
            for name, path in values.items()
            if not re.fullmatch(r"[a-z0-9_-]+", name) or not isinstance(path, str | Path)
        ],
    )
    if not (paths := {name: Path(path).expanduser() for name, path in values.items() if path != "none"}):
        raise PointRftError("a study needs a benchmark, such as benchmarks.chartqa=data/ChartQA")
    return paths
