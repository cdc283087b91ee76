"""Prints a recipe's memory plan."""

from pointrft.config import RunConfig
from pointrft.distributed.context import DistributedContext
from pointrft.memory.planner import GIB, Hardware, MemoryPlan, plan_memory
from pointrft.model.files import PretrainedModelFiles
from pointrft.train.dataset import Dataset
from pointrft.utils.logging import print_lines, print_table


def print_memory_plan(
    config: RunConfig, model_files: PretrainedModelFiles, hardware: Hardware, distributed: DistributedContext
) -> None:
    """Collective. Raises if the run cannot fit."""
    if hardware.gpu_bytes is None:
        if distributed.is_main_process:
            print_lines("Memory: there is no GPU to plan for. Describe one with --gpus and --gpu-gib.")
        return
    data = config.data
    if missing := [path for path in (*data.get_paths("train"), *data.get_paths("val")) if not path.exists()]:
        max_model_len = data.max_prompt_tokens + data.max_response_tokens
        source = f"from the token limits, since {missing[0]} is not on this machine"
    else:
        max_model_len = Dataset.load(config, model_files.load_renderer(), distributed).max_sequence_length
        source = "from the data"
    plan = plan_memory(config, model_files.model_config, hardware, max_model_len)
    if distributed.is_main_process:
        print_lines(
            f"Longest sequence: {max_model_len:,} tokens, {source}",
            f"{config.stage.upper()} on {hardware.world_size} × {hardware.gpu_bytes / GIB:.1f} GiB, "
            "in GiB on each GPU:",
        )
        _print_plan(plan)


def _print_plan(plan: MemoryPlan) -> None:
    phases = plan.phases or {}
    components = dict.fromkeys(name for sizes in phases.values() for name, size in sizes.items() if size)
    rows = [
        [name, *(f"{sizes[name] / GIB:.1f}" if sizes.get(name) else "" for sizes in phases.values())]
        for name in components
    ]
    totals = ["total", *(f"{sum(sizes.values()) / GIB:.1f}" for sizes in phases.values())]
    print_table(["", *phases], [*rows, totals])
    settings = {
        "shard_size": plan.shard_size,
        "reshard": plan.reshard,
        "token_budget": plan.token_budget,
        "defer_reduce_scatter": plan.defer_reduce_scatter,
        "offload_optimizer": plan.offload_optimizer,
    }
    if "generate" in phases:
        settings["cache_tokens"] = plan.cache_tokens
    recompute_fraction = plan.get_recompute_fraction(plan.token_budget, plan.token_budget // 2)
    print_lines(
        " ".join(f"memory.{name}={str(value).lower()}" for name, value in settings.items()),
        f"A full micro-batch that is half image tokens recomputes {recompute_fraction:.0%} of its layers.",
    )
