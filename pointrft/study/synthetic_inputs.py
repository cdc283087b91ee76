"""The small study's inputs: the demo's charts, the same charts in unseen styles, and a tiny base model."""

import itertools
import shutil
from pathlib import Path

from pointrft.data.readers import read_examples
from pointrft.demo.run import get_model_sizes
from pointrft.grounding.syntax import Syntax
from pointrft.processing.style import get_default_instruction
from pointrft.synthetic import charts, held_out_charts
from pointrft.synthetic.random_model import write_random_model
from pointrft.synthetic.tokenizer import write_tokenizer
from pointrft.utils.filesystem import commit_staged_path, get_staging_path, translate_write_errors

from .settings import DrawnSettings

# Tokens for the other syntaxes, so that a step has the same length in each.
_PHRASES = (
    *map(get_default_instruction, (Syntax.JSON, Syntax.NONE)),
    *(
        '<points x1="',
        '" y1="',
        '[{"point_2d": [',
        ", ",
        '], "label": "the ',
        ' bar"}] It shows ',
        "It shows ",
    ),
)
_VAL_ROWS = 200


def write_synthetic_inputs(directory: Path, settings: DrawnSettings) -> None:
    """All seeds of a study share these, as they would share a pretrained model and its data."""
    if directory.exists():
        return
    sizes = get_model_sizes(settings.model_type)
    with translate_write_errors(directory):
        shutil.rmtree(staging := get_staging_path(directory), ignore_errors=True)
        remaining = charts.generate_distinct_charts(seed=0)
        test_charts = list(itertools.islice(remaining, settings.test_rows))
        for name, row_count in (("val", min(_VAL_ROWS, settings.test_rows)), ("train", settings.train_rows)):
            charts.write_rows(staging / f"{name}.jsonl", list(itertools.islice(remaining, row_count)), seed=0)
        for name in ("bars", *held_out_charts.STYLES):
            charts.write_rows(staging / f"{name}.jsonl", test_charts, seed=0)
        for name, draw_chart in held_out_charts.STYLES.items():
            for chart, row in zip(test_charts, read_examples(staging / f"{name}.jsonl"), strict=True):
                draw_chart(chart).save(row.images[0])
        write_tokenizer(staging / "base", (*charts.PHRASES, *_PHRASES))
        write_random_model(staging / "base", sizes, seed=0)
        commit_staged_path(directory)
