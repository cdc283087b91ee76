"""The paper's six benchmarks: the rows that each one takes, and its scoring rule."""

from pathlib import Path
from typing import NamedTuple

from pointrft.scoring import rules
from pointrft.scoring.rules import Rule
from pointrft.utils.errors import PointRftError


class Benchmark(NamedTuple):
    rule: Rule | None  # None: the training reward's matcher
    strict_rule: Rule | None = None  # reported beside an official rule that accepts wrong answers
    split: str = "test"
    row_count: int | None = None  # the size of the paper's random subset
    judged: bool = False  # officially scored by a model


CUSTOM = "custom"
OUT_OF_DOMAIN = ("charxiv", "plotqa", "iconqa", "tabmwp", "counting")
BENCHMARKS = {
    "chartqa": Benchmark(rules.RELAXED, rules.EXACT_YEARS),
    "charxiv": Benchmark(rules.UNJUDGED, split="val", judged=True),
    "plotqa": Benchmark(rules.RELAXED, rules.EXACT_YEARS, row_count=2000),
    "iconqa": Benchmark(rules.EXACT, row_count=2000),
    "tabmwp": Benchmark(rules.TABMWP, rules.NO_NEAREST_CHOICE),
    "counting": Benchmark(rules.COUNT),
    CUSTOM: Benchmark(None),
}


def get_benchmark(name: str, paper_rule: bool = False) -> Benchmark:
    if name not in BENCHMARKS:
        raise PointRftError(f"unknown benchmark {name}; choose one of {', '.join(BENCHMARKS)}")
    if paper_rule:
        return BENCHMARKS[name]._replace(rule=rules.RELAXED, strict_rule=rules.EXACT_YEARS, judged=False)
    return BENCHMARKS[name]


def resolve_benchmark_paths(name: str, data: Path) -> dict[str, Path]:
    """For "all", `data` has a subdirectory for each benchmark. Their names are case-insensitive."""
    if name != "all":
        get_benchmark(name)
        return {name: data}
    directories = {path.name.lower(): path for path in data.glob("*")}
    if "superclevr" in directories:
        directories.setdefault("counting", directories["superclevr"])
    names = ("chartqa", *OUT_OF_DOMAIN)
    if missing := [name for name in names if name not in directories]:
        raise PointRftError(
            f"{data} needs a directory, or a link, for each benchmark, and lacks {', '.join(missing)}"
        )
    return {name: directories[name] for name in names}


def get_dataset_name(data: Path) -> str:
    """A user's data set is named after its file, or after its directory if the file is named for a split."""
    if data.is_file() and data.stem.partition("-")[0] in ("train", "val", "validation", "test", "metadata"):
        return f"{data.absolute().parent.name}/{data.stem.partition('-')[0]}"
    return data.stem if data.is_file() else data.resolve().name
