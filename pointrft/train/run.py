"""Sets up a run. Every check that can refuse it comes before the weights load and before any write."""

import logging
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import torch

from pointrft.config import EngineSettings, RunConfig
from pointrft.distributed.context import DistributedContext, init_distributed
from pointrft.memory.planner import Hardware, plan_memory
from pointrft.model.config import resolve_compute_dtype
from pointrft.model.files import PretrainedModelFiles
from pointrft.processing.chat import ChatRenderer
from pointrft.rollout.factory import choose_engine, start_engine
from pointrft.runs.run_directory import LOG_FILE, Metrics
from pointrft.scoring.reward_sources import compute_reward_fingerprint
from pointrft.scoring.rewards import RewardSet, load_rewards
from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import lock_output_directory
from pointrft.utils.logging import configure_logging, log_to_file

from .background_writer import BackgroundWriter
from .checkpoint_format import FORMAT_VERSION, Manifest, check_fingerprints, load_tensors, verify_checksums
from .checkpoints import CheckpointManager
from .context import TrainerContext
from .dataset import Dataset
from .engine import TrainEngine
from .export import remove_instruction
from .fingerprints import compute_model_fingerprints
from .progress import log_run_summary
from .resume import StoredRun
from .rft import RftTask
from .sft import SftTask
from .timer import PhaseTimer
from .trackers import Tracker, check_tracker_packages, open_trackers
from .trainer import Task, Trainer
from .validation import Validator, check_best_metric

logger = logging.getLogger(__name__)


def train(config: RunConfig) -> list[Metrics]:
    """Collective. Runs or resumes the stage of `config`, and returns the metrics of every step."""
    configure_logging()
    distributed = init_distributed()
    with ExitStack() as stack:
        with distributed.propagate_errors():
            config, model_files = resolve_config(config, distributed)
            renderer = model_files.load_renderer()
            check_tracker_packages(config)
            if distributed.is_main_process:
                stack.enter_context(lock_output_directory(config.output, "run"))
        stored = distributed.run_on_rank_zero(lambda: StoredRun.read(config.output))
        config = stored.inherit_accuracy_rule(config)
        stored.check_settings(config)

        dataset, fingerprints = _load_inputs(config, model_files, renderer, stored, distributed)
        config = _resolve_step_count(config, len(dataset.train))
        stored.check_step_count(config)
        check_best_metric(config, list(dataset.val_sets))
        with distributed.propagate_errors():
            rewards = stack.enter_context(_open_rewards(config, dataset))
            reward_fingerprint = compute_reward_fingerprint(config.rft.reward.custom if config.rft else ())
            has_reward_changed = stored.check_reward(config, reward_fingerprint)
        _verify_checkpoint(stored, model_files, dataset, fingerprints, distributed)

        trackers: list[Tracker] = []
        with distributed.propagate_errors():
            if distributed.is_main_process:
                stack.enter_context(log_to_file(config.output / LOG_FILE))
                log_run_summary(config, dataset, distributed)
                dataset.write_row_lists(config.output)
                trackers = stack.enter_context(open_trackers(config))
        context = stack.enter_context(_open_context(config, model_files, renderer, dataset, distributed))
        task = build_task(config, context, rewards)
        if stored.checkpoint:
            load_tensors(stored.checkpoint, context.train_engine.get_state(), distributed)
            with distributed.propagate_errors():
                task.load_state(stored.checkpoint)
            logger.info(f"Resuming after step {stored.step}{', with a changed reward' * has_reward_changed}.")
        history = distributed.run_on_rank_zero(
            lambda: stored.prepare_directory(config, has_reward_changed, reward_fingerprint)
        )

        manifest = Manifest(
            format_version=FORMAT_VERSION,
            step=stored.step,
            inputs=fingerprints,
            files={},
            initial_format_version=stored.initial_format_version,
            model_directory=str(model_files.path.absolute()),
            uses_instruction=dataset.uses_instruction,
            reward_fingerprint=reward_fingerprint,
            reward_change_step=stored.step if has_reward_changed else stored.reward_change_step,
        )
        writer_group = stack.enter_context(distributed.open_cpu_group())
        writer = stack.enter_context(closing(BackgroundWriter(distributed)))
        checkpoints = CheckpointManager(config, context.train_engine, manifest, writer, writer_group)
        validator = Validator(config, context, rewards, writer)
        return Trainer(config, context, task, validator, checkpoints, writer, trackers, history).run()


def resolve_config(
    config: RunConfig, distributed: DistributedContext
) -> tuple[RunConfig, PretrainedModelFiles]:
    """Opens the model's files, and fills in the settings that follow from them and from this machine."""
    model_files = PretrainedModelFiles.open(config.model.path, config.prompt.model_dump(exclude_none=True))
    on_gpu = distributed.device.type == "cuda"
    dtype_name = str(resolve_compute_dtype(config.model.dtype, on_gpu)).removeprefix("torch.")
    resolved = {
        "model": config.model.model_copy(update={"dtype": dtype_name}),
        "prompt": config.prompt.model_validate(model_files.style.model_dump()),
        "rollout": config.rollout.model_copy(update={"engine": choose_engine(config.rollout, on_gpu)}),
    }
    return config.model_copy(update=resolved), model_files


def _resolve_step_count(config: RunConfig, row_count: int) -> RunConfig:
    if not (epochs := config.train.epochs):
        return config
    # Rounded first, because 1.1 × 100 is slightly above 110 in floating point.
    step_count = max(1, math.ceil(round(epochs * row_count / config.train.batch_size, 6)))
    train_settings = config.train.model_copy(update={"steps": step_count, "epochs": None})
    return config.model_copy(update={"train": train_settings})


def _load_inputs(
    config: RunConfig,
    model_files: PretrainedModelFiles,
    renderer: ChatRenderer,
    stored: StoredRun,
    distributed: DistributedContext,
) -> tuple[Dataset, dict[str, str]]:
    """Collective. Rank 0 hashes the weights while the rows load, which also fills its page cache."""
    with ThreadPoolExecutor(1, "pointrft-fingerprint") as executor:
        future = executor.submit(
            lambda: (
                compute_model_fingerprints(model_files, FORMAT_VERSION) if distributed.is_main_process else {}
            )
        )
        dataset = Dataset.load(config, renderer, distributed, reader_version=stored.initial_format_version)
        return dataset, {"the data": dataset.fingerprint} | distributed.run_on_rank_zero(future.result)


@contextmanager
def _open_rewards(config: RunConfig, dataset: Dataset) -> Iterator[RewardSet | None]:
    if not (rft := config.rft):
        yield None
        return
    with closing(load_rewards(rft.reward, rft.data.max_response_tokens, rft.train.steps)) as rewards:
        rewards.check_examples([*dataset.train, *dataset.val])
        yield rewards


def _verify_checkpoint(
    stored: StoredRun,
    model_files: PretrainedModelFiles,
    dataset: Dataset,
    fingerprints: dict[str, str],
    distributed: DistributedContext,
) -> None:
    """Collective. `fingerprints` are those of the current format version."""
    if not (stored.checkpoint and stored.manifest):
        return
    if not all(distributed.all_gather_object(stored.checkpoint.is_dir())):
        raise PointRftError(f"not all ranks can see {stored.checkpoint}; use a shared file system")
    if (version := stored.manifest.format_version) != FORMAT_VERSION:
        model_fingerprints = distributed.run_on_rank_zero(
            lambda: compute_model_fingerprints(model_files, version)
        )
        fingerprints = {"the data": dataset.fingerprint} | model_fingerprints
    check_fingerprints(stored.checkpoint, stored.manifest, fingerprints)
    verify_checksums(stored.checkpoint, stored.manifest, distributed)


@contextmanager
def open_trainer_context(
    config: RunConfig, model_files: PretrainedModelFiles, distributed: DistributedContext
) -> Iterator[TrainerContext]:
    """Collective. For callers that run a task's steps without a run's directory."""
    renderer = model_files.load_renderer()
    dataset = Dataset.load(config, renderer, distributed)
    with _open_context(config, model_files, renderer, dataset, distributed) as context:
        yield context


@contextmanager
def _open_context(
    config: RunConfig,
    model_files: PretrainedModelFiles,
    renderer: ChatRenderer,
    dataset: Dataset,
    distributed: DistributedContext,
) -> Iterator[TrainerContext]:
    plan = plan_memory(
        config, model_files.model_config, detect_hardware(distributed), dataset.max_sequence_length
    )
    # A run that never generates needs no engine process.
    settings = config.rollout if config.rft or dataset.val else EngineSettings(engine="builtin")
    limits = plan.get_engine_limits(dataset.max_sequence_length)
    with ExitStack() as stack:
        with distributed.propagate_errors():
            inference_engine = start_engine(
                settings, model_files, renderer, limits, distributed, config.seed, log_directory=config.output
            )
            stack.enter_context(closing(inference_engine))
            # The engine frees its device memory before the trainer allocates any.
            inference_engine.release_memory()
        export_files = model_files if dataset.uses_instruction else remove_instruction(model_files)
        train_engine = TrainEngine(config, export_files, plan, distributed)
        yield TrainerContext(
            dataset, renderer, train_engine, inference_engine, PhaseTimer(distributed.device)
        )


def build_task(config: RunConfig, context: TrainerContext, rewards: RewardSet | None) -> Task:
    if not config.rft:
        return SftTask(context)
    assert rewards is not None
    return RftTask(context, config.rft, rewards)


def detect_hardware(distributed: DistributedContext) -> Hardware:
    """Collective. All ranks must compute the same plan, so it is made for the smallest GPU."""
    if distributed.device.type != "cuda":
        return Hardware(distributed.world_size, distributed.local_world_size, None)
    node_sizes = set(distributed.all_gather_object(distributed.local_world_size))
    gpu_bytes = distributed.all_gather_object(
        torch.cuda.get_device_properties(distributed.device).total_memory
    )
    ranks_per_node = distributed.local_world_size if len(node_sizes) == 1 else distributed.world_size
    return Hardware(distributed.world_size, ranks_per_node, min(gpu_bytes))
