"""The model variants of a study, and the comparisons between them."""

from typing import NamedTuple

from pointrft.grounding.syntax import Syntax

from .settings import Study

_SYNTAX_NAMES = {Syntax.XML: "XML from 0", Syntax.XML1: "XML from 1", Syntax.JSON: "JSON"}


class Variant(NamedTuple):
    """Equal variants are one model, regardless of their labels in the tables."""

    syntax: Syntax | None  # None: the base model answers directly
    sft_steps: int = 0
    rft_steps: int = 0

    @property
    def parent(self) -> "Variant":
        """The model that this one's last stage starts from."""
        return self._replace(rft_steps=0) if self.rft_steps else self._replace(sft_steps=0)

    @property
    def name(self) -> str:
        if not self.sft_steps:
            return "base" if self.syntax else "base-direct"
        return f"{self.syntax}-sft{self.sft_steps}" + f"-rft{self.rft_steps}" * bool(self.rft_steps)


class Comparison(NamedTuple):
    title: str
    rows: dict[str, Variant]
    reference: Variant  # every other row is tested against it
    benchmarks: tuple[str, ...]  # the first is in domain


def build_comparisons(study: Study) -> list[Comparison]:
    """The main table covers every benchmark, and the ablations only the one in domain."""
    sft, rft, ablate = study.sft.train.steps, study.rft.train.steps, study.config.ablate
    benchmarks = tuple(study.benchmarks)
    point_sft, point_rft = Variant(Syntax.XML, sft), Variant(Syntax.XML, sft, rft)
    base_sft, base_rft = Variant(Syntax.NONE, sft), Variant(Syntax.NONE, sft, rft)
    main_rows = {
        "Base, direct answer": Variant(None),
        "Base": Variant(Syntax.NONE),
        "Base-RFT": base_rft,
        "Point-SFT": point_sft,
        "Point-RFT": point_rft,
    }
    by_syntax = {
        _SYNTAX_NAMES[syntax]: Variant(syntax, sft) for syntax in (Syntax.XML, *map(Syntax, ablate.syntaxes))
    }
    by_sft = {f"{count} steps": Variant(Syntax.XML, count) for count in sorted({*ablate.sft_steps, sft})}
    by_rft = {
        f"{count} steps": Variant(Syntax.XML, sft, count) for count in sorted({0, *ablate.rft_steps, rft})
    }
    ablations = [
        ("Points, after SFT", {"Without points": base_sft, "With points": point_sft}, point_sft),
        ("Points, after RL", {"Without points": base_rft, "With points": point_rft}, point_rft),
        ("Point syntax, after SFT", by_syntax, point_sft),
        ("SFT length", by_sft, point_sft),
        ("RL length", by_rft, point_rft),
    ]
    return [
        Comparison("Main results", main_rows, point_rft, benchmarks),
        *(
            Comparison(title, rows, reference, benchmarks[:1])
            for title, rows, reference in ablations
            if len(rows) > 1
        ),
    ]


def list_variants(comparisons: list[Comparison]) -> list[Variant]:
    """In training order: each follows its parent and the shorter runs from which it can resume."""
    variants = {variant for comparison in comparisons for variant in comparison.rows.values()}
    return sorted(variants, key=lambda variant: (variant.rft_steps, variant.sft_steps, variant.syntax or ""))
