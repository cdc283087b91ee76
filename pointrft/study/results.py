"""Computes each comparison's results from scored predictions, as study.json stores them."""

from collections.abc import Callable, Sequence

from pointrft.evaluate.score import Result, ScoredPredictions, compare_predictions
from pointrft.evaluate.statistics import compute_mean_proportion

from .variants import Comparison, Variant


def compute_comparison_results(
    comparison: Comparison,
    seeds: Sequence[int],
    get_predictions: Callable[[int, Variant, str], ScoredPredictions],
) -> Result:
    """A paired test's `difference` is its row minus the reference."""
    benchmarks, reference = comparison.benchmarks, comparison.reference

    def build_row(label: str, variant: Variant, seed: int) -> Result:
        scored = {name: get_predictions(seed, variant, name) for name in benchmarks}
        accuracies, intervals = (
            [scored[name].result[key] for name in benchmarks[1:]] for key in ("accuracy", "accuracy_interval")
        )
        return {
            "model": label,
            "seed": seed,
            "benchmarks": {name: predictions.result for name, predictions in scored.items()},
            "out_of_domain": compute_mean_proportion("accuracy", accuracies, intervals)
            if accuracies
            else None,
            "tests": {
                name: compare_predictions(get_predictions(seed, reference, name), scored[name])
                for name in benchmarks
                if variant != reference
            },
        }

    return {
        "title": comparison.title,
        "reference": next(label for label, variant in comparison.rows.items() if variant == reference),
        "rows": [
            build_row(label, variant, seed) for label, variant in comparison.rows.items() for seed in seeds
        ],
    }
