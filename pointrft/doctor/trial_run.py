"""A short RFT run of a small random model, with a recipe's engine and layout, on all ranks."""

import itertools
import logging
import shutil
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from pointrft.config import EngineSettings, RftConfig, RunConfig
from pointrft.distributed.context import DistributedContext
from pointrft.recipe import build
from pointrft.runs.run_directory import read_metrics
from pointrft.synthetic.charts import generate_distinct_charts, write_rows
from pointrft.synthetic.random_model import ModelSizes, write_random_model
from pointrft.synthetic.tokenizer import write_tokenizer
from pointrft.train.run import train
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import translate_write_errors

logger = logging.getLogger(__name__)

# Head sizes of 128 and 80, as in released models, so that the same attention kernels run.
TRIAL_MODEL_SIZES = ModelSizes(
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    vision_hidden_size=160,
    vision_intermediate_size=428,
    vision_num_heads=2,
)
# The second step is the first with AdamW's state, and with an engine that resumes after generating.
_STEP_COUNT = 2
_PROMPTS_PER_RANK = 2


def run_trial(config: RunConfig, model_type: str, distributed: DistributedContext) -> str:
    """Collective. Returns a summary. Each step syncs weights, generates, releases and checks log-probs."""
    logger.info("Trial run: %d RFT steps of a small random model", _STEP_COUNT)
    row_count = _PROMPTS_PER_RANK * distributed.world_size
    directory = distributed.run_on_rank_zero(
        lambda: _write_inputs(config, model_type, distributed, row_count)
    )
    values = {f"rollout.{name}": getattr(config.rollout, name) for name in EngineSettings.model_fields} | {
        "output": directory / "run",
        "model.path": str(directory / "model"),
        "model.dtype": config.model.dtype,
        "data.train": directory / "rows.jsonl",
        "data.max_response_tokens": 16,
        "train.steps": _STEP_COUNT,
        "train.batch_size": row_count,
        "train.lr": 1e-3,
        "rollout.samples": 4,
        "rollout.max_batch": 8,
        "reward.custom": f"{__name__}:{hash_response.__name__}",
    }
    try:
        train(build(RftConfig, values))
    except PointRftError as error:
        raise PointRftError(f"the trial run in {directory} failed: {error}") from None
    metrics = distributed.run_on_rank_zero(lambda: read_metrics(directory / "run"))
    distributed.run_on_rank_zero(lambda: shutil.rmtree(directory, ignore_errors=True))
    max_gap = max(row.get("logprob_gap", 0) for row in metrics)
    return f"Trial run: ok, world size {distributed.world_size}, log-prob gap {max_gap:.1e}"


def hash_response(response: Any, row: Any) -> float:
    """A reward that differs within a group. A random model earns none of the real ones."""
    return zlib.crc32(response.text.encode()) / 2**32


def _write_inputs(
    config: RunConfig, model_type: str, distributed: DistributedContext, row_count: int
) -> Path:
    parent = Path(tempfile.gettempdir())
    if distributed.world_size > distributed.local_world_size:
        # All nodes must see the directory, as they must see the run's.
        parent = next(filter(Path.is_dir, config.output.resolve().parents))
    with translate_write_errors(parent):
        directory = Path(tempfile.mkdtemp(prefix="pointrft-doctor-", dir=parent))
        write_tokenizer(directory / "model")
        write_random_model(directory / "model", replace(TRIAL_MODEL_SIZES, model_type=model_type), seed=0)
        charts = list(itertools.islice(generate_distinct_charts(0), row_count))
        write_rows(directory / "rows.jsonl", charts, seed=0)
    return directory
