"""The whole method at a small scale: draws charts, builds a tiny model, runs SFT and GRPO, and evaluates."""

import itertools
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pointrft.config import EngineSettings, RftConfig, RunConfig
from pointrft.data.images import load_image
from pointrft.data.readers import read_examples
from pointrft.distributed.context import DistributedContext, init_distributed
from pointrft.evaluate.standalone import open_inference_engine
from pointrft.grounding.drawing import draw_points
from pointrft.model.files import PretrainedModelFiles
from pointrft.model.registry import get_model_spec
from pointrft.recipe import Values, build, select_stage_values
from pointrft.rollout.prediction import (
    Prediction,
    generate_predictions,
    score_predictions,
    summarize_scored_rows,
)
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.synthetic import charts
from pointrft.synthetic.random_model import ModelSizes, write_random_model
from pointrft.synthetic.tokenizer import write_tokenizer
from pointrft.train.run import train
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import lock_output_directory, translate_write_errors
from pointrft.utils.json_files import write_json
from pointrft.utils.logging import configure_logging, print_lines, print_table

logger = logging.getLogger(__name__)

_MODEL_SIZES = ModelSizes(rope_theta=2)
_ROW_COUNTS = {"test": 500, "val": 200, "train": 5000}
_MARKED_IMAGE_COUNT = 8
_MAX_MODEL_LEN = 128
_SHARED_DEFAULTS = {
    "data.max_response_tokens": 32,
    "train.save_every": 200,
    # The paper's rule.
    "reward.accuracy_rule": "relaxed",
    "reward.normalize_answers": False,
}
_SFT_DEFAULTS = {
    "train.steps": 2000,
    "train.batch_size": 32,
    "train.lr": 2e-3,
    "train.beta2": 0.98,
    "train.warmup_steps": 30,
    "train.val_every": 5,
    "train.stop_accuracy": 0.5,
    # SFT generates only for validation, which takes less time than starting SGLang.
    "rollout.engine": "builtin",
}
_RFT_DEFAULTS = {
    "train.steps": 150,
    "train.batch_size": 32,
    "train.lr": 2e-4,
    "train.warmup_steps": 5,
    "train.schedule": "cosine",
    "train.val_every": 25,
    "rollout.samples": 8,
}
# This model confuses adjacent bar heights for longer: from an SFT accuracy of 0.5, GRPO ends near 0.8.
_SFT_DEFAULTS_BY_MODEL_TYPE: dict[str, Values] = {"qwen3_vl": {"train.stop_accuracy": 0.8}}


def run_demo(output: Path, settings: Values, model_type: str | None = None) -> dict[str, dict[str, float]]:
    """Collective. A setting applies to both stages, or to one if it starts with `sft.` or `rft.`."""
    configure_logging()
    sizes = get_model_sizes(model_type)
    sft, rft = _build_configs(output, settings, sizes.model_type)
    distributed = init_distributed()
    with ExitStack() as stack:
        with distributed.propagate_errors(), translate_write_errors(output):
            if distributed.is_main_process:
                if output.exists() and any(output.iterdir()):
                    raise PointRftError(f"{output} is not empty; give the demo a new directory")
                stack.enter_context(lock_output_directory(output, "demo"))
                _write_inputs(output, sizes, sft.seed)
        logger.info("SFT, until validation accuracy reaches %s", sft.train.stop_accuracy)
        sft_step_count = train(sft)[-1]["step"]
        logger.info("GRPO")
        train(rft)

        logger.info("Evaluating on %d unseen charts", _ROW_COUNTS["test"])
        predictions = _predict_test_rows(output, sft, rft, distributed)
        matcher = AnswerMatcher.from_settings(rft.reward)
        summary = {
            name: summarize_scored_rows(score_predictions(items, matcher))
            for name, items in predictions.items()
        }
        with distributed.propagate_errors(), translate_write_errors(output):
            if distributed.is_main_process:
                write_json(output / "summary.json", summary)
                _save_marked_images(predictions["rft"][:_MARKED_IMAGE_COUNT], output / "pictures")
                _print_summary(summary, sft, int(sft_step_count))
                print_lines(f"The model's points on unseen charts are in {output / 'pictures'}")
    return summary


def get_model_sizes(model_type: str | None) -> ModelSizes:
    try:
        spec = get_model_spec(model_type or _MODEL_SIZES.model_type)
    except ValueError as error:
        raise PointRftError(str(error)) from None
    return replace(_MODEL_SIZES, model_type=spec.model_type)


def _build_configs(output: Path, settings: Values, model_type: str) -> tuple[RunConfig, RftConfig]:
    shared = _SHARED_DEFAULTS | {
        f"data.{split}": output / "data" / f"{split}.jsonl" for split in ("train", "val")
    }
    # An unprefixed `rollout.*` setting is for RFT only.
    sft_settings = {key: value for key, value in settings.items() if not key.startswith("rollout.")}
    sft = shared | _SFT_DEFAULTS | {"output": output / "sft", "model.path": str(output / "base")}
    sft |= _SFT_DEFAULTS_BY_MODEL_TYPE.get(model_type, {})
    rft = shared | _RFT_DEFAULTS | {"output": output / "rft", "model.path": str(output / "sft" / "model")}
    rft_config = build(RftConfig, rft | select_stage_values(settings, RftConfig))
    return build(RunConfig, sft | select_stage_values(sft_settings, RunConfig)), rft_config


def _write_inputs(output: Path, sizes: ModelSizes, seed: int) -> None:
    logger.info("Drawing charts and building a tiny %s", get_model_spec(sizes.model_type).display_name)
    remaining = charts.generate_distinct_charts(seed)
    for split, count in _ROW_COUNTS.items():
        charts.write_rows(output / "data" / f"{split}.jsonl", list(itertools.islice(remaining, count)), seed)
    charts.draw_chart(()).save(output / "data" / "blank.png")
    write_tokenizer(output / "base", charts.PHRASES)
    write_random_model(output / "base", sizes, seed)


def _predict_test_rows(
    output: Path, sft: RunConfig, rft: RftConfig, distributed: DistributedContext
) -> dict[str, list[Prediction]]:
    """Collective. The last entry, with blank images, shows that the model needs the chart."""
    examples = read_examples(output / "data" / "test.jsonl")[distributed.rank :: distributed.world_size]
    blank_examples = [replace(example, images=(output / "data" / "blank.png",)) for example in examples]
    predictions, settings = {}, EngineSettings(engine="builtin")
    for name, model_directory, local_examples in (
        ("base", output / "base", examples),
        ("sft", sft.output / "model", examples),
        ("rft", rft.output / "model", examples),
        ("rft_blank_image", rft.output / "model", blank_examples),
    ):
        model_files = PretrainedModelFiles.open(model_directory)
        renderer = model_files.load_renderer()
        with open_inference_engine(
            model_files, renderer, settings, rft.model.dtype, _MAX_MODEL_LEN, distributed
        ) as engine:
            shard = generate_predictions(engine, renderer, local_examples, rft.data.max_response_tokens)
        predictions[name] = list(itertools.chain.from_iterable(distributed.all_gather_object(shard)))
    return predictions


def _print_summary(summary: dict[str, dict[str, float]], sft: RunConfig, sft_step_count: int) -> None:
    print_table(
        ["model", "accuracy", "format"],
        ([name, f"{scores['accuracy']:.3f}", f"{scores['format']:.3f}"] for name, scores in summary.items()),
    )
    if sft_step_count < sft.train.steps:
        print_lines(
            f"SFT was stopped early, at step {sft_step_count}, when validation accuracy reached "
            f"{sft.train.stop_accuracy}. The demo shows that GRPO learns, not that it beats longer SFT."
        )


def _save_marked_images(predictions: Sequence[Prediction], directory: Path) -> None:
    directory.mkdir()
    lines = []
    for index, prediction in enumerate(predictions):
        example, response = prediction.example, prediction.response
        draw_points(load_image(example.images[0]), response.tags).save(directory / f"{index}.png")
        lines.append(f"{index}.png  {example.question}  {response.text}\n")
    (directory / "responses.txt").write_text("".join(lines), encoding="utf-8")
