import json
import subprocess

import pytest
import torch
import torch.distributed.run

from pointrft.config import RftConfig, RunConfig
from pointrft.memory.planner import GIB, Hardware, plan_inference_memory, plan_memory
from pointrft.recipe import build, read_recipe
from pointrft.synthetic.random_model import QWEN3_2B, QWEN3_8B, QWEN_3B, QWEN_7B, write_settings
from pointrft.synthetic.tokenizer import write_tokenizer
from pointrft.utils.errors import PointRftError
from tests.support import ROOT

GPU_80GB, GPU_40GB = int(79.1 * GIB), int(39.4 * GIB)
# The longest sequence that the token limits allow, and that of ChartQA's largest image with a full response.
LIMIT_TOKENS, CHARTQA_TOKENS = 8192 + 2048, 2000 + 2048
# recipe -> model, world size, bytes of one GPU, longest sequence
RECIPES = {
    "sft-qwen3-vl-8b": ("qwen3-8b", 8, GPU_80GB, LIMIT_TOKENS),
    "rft-qwen3-vl-8b": ("qwen3-8b", 8, GPU_80GB, LIMIT_TOKENS),
    "sft-qwen3-vl-2b": ("qwen3-2b", 1, GPU_80GB, LIMIT_TOKENS),
    "rft-qwen3-vl-2b": ("qwen3-2b", 1, GPU_80GB, LIMIT_TOKENS),
    "sft-7b": ("7b", 8, GPU_80GB, LIMIT_TOKENS),
    "rft-7b": ("7b", 8, GPU_80GB, LIMIT_TOKENS),
    "rft-7b-authors": ("7b", 8, GPU_80GB, LIMIT_TOKENS),
    "rft-7b-lora": ("7b", 1, GPU_80GB, LIMIT_TOKENS),
    "sft-7b-40gb": ("7b", 8, GPU_40GB, LIMIT_TOKENS),
    "rft-7b-40gb": ("7b", 8, GPU_40GB, CHARTQA_TOKENS),
    "sft-3b": ("3b", 1, GPU_80GB, LIMIT_TOKENS),
    "rft-3b": ("3b", 1, GPU_80GB, CHARTQA_TOKENS),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    model_files = {}
    for name, sizes in {"3b": QWEN_3B, "7b": QWEN_7B, "qwen3-2b": QWEN3_2B, "qwen3-8b": QWEN3_8B}.items():
        write_tokenizer(directory := tmp_path_factory.mktemp(name))
        model_files[name] = write_settings(directory, sizes)
    return model_files


def plan_recipe(models, recipe, world_size=None, settings=None):
    model, default_world_size, gpu_bytes, max_model_len = RECIPES[recipe]
    values = read_recipe(ROOT / "recipes" / f"{recipe}.toml") | (settings or {})
    config = build(RftConfig if recipe.startswith("rft") else RunConfig, values)
    world_size = world_size or default_world_size
    return plan_memory(
        config, models[model].model_config, Hardware(world_size, min(8, world_size), gpu_bytes), max_model_len
    )


def test_model_sizes_equal_the_released_configs(models, shared_data):
    for name, file in {"3b": "config.json", "7b": "config.reconstructed.json"}.items():
        config = json.loads((shared_data / "qwen2.5-vl" / name / file).read_text())
        model_config = models[name].model_config
        assert model_config.spec.parse_config(config, {}) == model_config


def test_every_training_recipe_loads_and_fits_its_gpus(models):
    assert {file.stem for file in (ROOT / "recipes").glob("?ft-*.toml")} == set(RECIPES)
    for recipe, (_, _, gpu_bytes, max_model_len) in RECIPES.items():
        plan = plan_recipe(models, recipe)
        assert all(sum(sizes.values()) <= gpu_bytes + 1 for sizes in plan.phases.values()), recipe
        assert plan.token_budget >= 2048 and plan.cache_tokens >= max_model_len, recipe


def test_memory_is_saved_only_on_small_gpus(models):
    large_gpus, small_gpus = plan_recipe(models, "rft-7b"), plan_recipe(models, "rft-7b-40gb")
    assert (
        large_gpus.get_recompute_fraction(1650, 580) == 0
        and not large_gpus.offload_optimizer
        and not large_gpus.reshard
    )
    assert small_gpus.get_recompute_fraction(4096, 2048) > 0.5 and small_gpus.reshard
    assert plan_recipe(models, "rft-7b-40gb", settings={"memory.cache_tokens": 200_000}).offload_optimizer
    assert plan_recipe(models, "rft-7b", world_size=64).shard_size == 8
    assert plan_recipe(models, "rft-7b", world_size=16, settings={"memory.gpu_gib": 33}).shard_size == 16


def test_reduce_scatters_are_deferred_only_where_large_micro_batches_still_fit(models):
    for recipe in ("rft-3b", "sft-qwen3-vl-2b"):
        plan = plan_recipe(models, recipe, world_size=8)
        assert plan.defer_reduce_scatter and plan.token_budget >= 8192, recipe
        assert plan.get_recompute_fraction(plan.token_budget, plan.token_budget // 2) < 0.01
        assert plan.phases["update"]["unsharded gradients"] == 8 * plan.phases["update"]["gradients"]
        assert not plan_recipe(models, recipe, world_size=1).defer_reduce_scatter
    assert not plan_recipe(models, "rft-7b").defer_reduce_scatter


@pytest.mark.parametrize("token_budget", [None, 7000])
def test_a_run_without_recomputation_fits_a_micro_batch_of_image_tokens(models, token_budget):
    settings = {"memory.recompute": 0} | ({"memory.token_budget": token_budget} if token_budget else {})
    plan = plan_recipe(models, "rft-3b", 8, settings)
    assert not plan.defer_reduce_scatter and plan.token_budget >= 7000
    assert (
        plan.estimator.estimate_activations(plan.token_budget, plan.token_budget, 0) <= plan.activation_bytes
    )


def test_one_rank_has_no_reduce_scatter_to_defer(models):
    assert not plan_recipe(
        models, "rft-7b-lora", 1, {"memory.defer_reduce_scatter": True}
    ).defer_reduce_scatter


def test_the_cache_is_sized_for_the_sequences_of_a_step(models):
    plan = plan_recipe(models, "rft-7b")
    # Each rank has 7 prompts of up to 8,192 tokens, and 35 responses of up to 2,048.
    step_tokens = 7 * 8192 + 35 * 2048
    assert step_tokens <= plan.cache_tokens < 1.05 * step_tokens
    assert plan_recipe(models, "rft-7b", settings={"rollout.max_batch": 5}).cache_tokens == 32768


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name.startswith("rft")])
def test_a_cache_for_a_huge_step_leaves_headroom_beside_the_optimizer_state(models, recipe):
    plan = plan_recipe(models, recipe, settings={"train.batch_size": 4096})
    generate, gpu_bytes = plan.phases["generate"], RECIPES[recipe][2]
    assert plan.offload_optimizer or generate["optimizer state"] == plan.phases["update"]["optimizer state"]
    assert 0.94 * gpu_bytes < sum(generate.values()) <= 0.95 * gpu_bytes


def test_verifying_drafts_in_sglang_is_planned(models):
    def plan_workspace(engine):
        settings = {"train.batch_size": 512, "rollout.draft_tokens": 7, "rollout.engine": engine}
        return plan_recipe(models, "rft-7b", settings=settings).phases["generate"]["engine workspace"]

    # Four fp32 tensors of 320 sequences × 8 tree nodes × the vocabulary.
    assert plan_workspace("builtin") < 4 * 4 * 320 * 8 * 152064 <= plan_workspace("sglang")


def test_evaluation_leaves_headroom_or_says_what_it_needs(models):
    estimator = plan_recipe(models, "rft-7b").estimator
    limits = plan_inference_memory(estimator, torch.bfloat16, GPU_80GB, LIMIT_TOKENS, 256)
    assert (
        45 * GIB
        < limits.cache_tokens * estimator.kv_bytes_per_token
        < 0.95 * GPU_80GB - estimator.unsharded - 8 * GIB
    )
    with pytest.raises(PointRftError, match=r"generating needs 2\d\.\d GiB on the GPU, and 16\.0 are free"):
        plan_inference_memory(estimator, torch.bfloat16, 16 * GIB, LIMIT_TOKENS, 256)


def test_a_run_that_cannot_fit_names_what_to_change(models):
    with pytest.raises(
        PointRftError, match=r"cannot fit: its update phase needs 1\d\d\.\d GiB .* lora\.rank"
    ):
        plan_recipe(models, "rft-7b", world_size=1)


def test_the_slurm_example_passes_its_arguments_to_torchrun(tmp_path):
    for name, body in {"scontrol": "printf 'first\\nsecond\\n'", "srun": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "SLURM_JOB_NODELIST": "",
        "SLURM_NNODES": "2",
        "SLURM_JOB_ID": "7",
    }
    _, *arguments = subprocess.check_output(
        ["bash", ROOT / "recipes" / "two-nodes.slurm", "seed=1"], env=job, text=True
    ).split()
    parsed = torch.distributed.run.parse_args(arguments)
    assert (parsed.nnodes, parsed.rdzv_endpoint) == ("2", "first:29500")
    assert parsed.training_script_args == ["rft", "recipes/rft-7b.toml", "seed=1"]
