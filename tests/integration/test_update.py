"""The gradients of whole SFT and GRPO updates against transformers, for both model families."""

import itertools
import math

import pytest
import torch

from pointrft.config import RftConfig, RunConfig
from pointrft.train.engine import compute_supervised_loss
from pointrft.train.grpo import Grpo
from pointrft.train.sharding import get_local_shard
from pointrft.train.timer import PhaseTimer
from tests.support import run_module
from tests.update_checks import (
    REWARDS,
    build_groups,
    build_train_engine,
    check_grpo,
    check_sft,
    gather_weights,
    schedule_first_responses,
    write_images,
)

MODELS = ("tied_model", "untied_model", "qwen3_model", "qwen3_untied_model")
LOSS_VARIANTS = {
    "dapo": {"grpo.clip": 0.1, "grpo.clip_high": 0.4},
    "dr-grpo": {"grpo.advantage": "centred", "grpo.loss_mean": "constant"},
    "rloo": {"grpo.advantage": "leave_one_out"},
    "gspo": {
        "grpo.objective": "gspo",
        "grpo.loss_mean": "sequence",
        "grpo.clip": 0.05,
        "grpo.entropy_weight": 0.1,
    },
    "gspo-plain": {"grpo.objective": "gspo", "grpo.clip": 0.05, "grpo.importance_weights": False},
    "cispo": {"grpo.objective": "cispo", "grpo.clip": 1, "grpo.clip_high": 0.1},
}


def list_combinations(*axes, default_cases):
    """Every combination of `axes`. Those that are not in `default_cases` are marked `soak`."""
    return [
        pytest.param(*case, marks=() if case in default_cases else pytest.mark.soak)
        for case in itertools.product(*axes)
    ]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture
def model(request):
    return request.getfixturevalue(request.param)


def build_batches(train_engine, images):
    groups = build_groups(train_engine.model_files.path, images)
    return train_engine.build_micro_batches(groups, schedule_first_responses(train_engine, groups))


@pytest.mark.parametrize(
    ("model", "token_budget"),
    list_combinations(
        *(MODELS, [1, 100, 10_000]),
        default_cases=[*itertools.product(MODELS, [10_000]), ("tied_model", 1), ("qwen3_model", 100)],
    ),
    indirect=["model"],
)
def test_sft_matches_transformers_for_any_split(model, images, token_budget):
    check_sft(model, images, {"memory.token_budget": token_budget, "train.lr": 3e-3})


def test_a_batch_without_images_leaves_the_vision_tower_without_gradient(family_model, images):
    check_sft(family_model, images, {}, rows=slice(2, 3), steps=1)


@pytest.mark.parametrize(
    ("model", "token_budget", "update_count", "kl_weight"),
    list_combinations(
        *(MODELS, [1, 70, 10_000], [1, 2], [0, 0.5]),
        default_cases=[
            ("tied_model", 1, 1, 0.5),
            ("qwen3_untied_model", 70, 2, 0),
        ],
    ),
    indirect=["model"],
)
def test_grpo_matches_transformers(model, images, token_budget, update_count, kl_weight):
    settings = {
        "memory.token_budget": token_budget,
        "grpo.updates": update_count,
        "grpo.kl_weight": kl_weight,
    }
    metrics = check_grpo(model, images, settings)
    assert (metrics["kl"] > 0) == (kl_weight > 0)
    assert (metrics["clipped"] > 0) == (update_count > 1)


def test_temperature_and_entropy_match_transformers(tied_model, images):
    check_grpo(
        tied_model, images, {"rollout.temperature": 0.7, "grpo.entropy_weight": 0.1}, REWARDS[:3], steps=1
    )


def test_partial_recomputation_without_importance_weights_matches_transformers(family_model, images):
    check_grpo(
        family_model,
        images,
        {"grpo.importance_weights": False, "memory.recompute": 0.5},
        REWARDS[:3],
        steps=1,
    )


@pytest.mark.parametrize("variant", LOSS_VARIANTS)
@pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=pytest.mark.soak)], indirect=True
)
def test_loss_variants_match_their_plain_forms(backend, tied_model, images, variant):
    settings = {"grpo.updates": 3, "train.lr": 1e-2} | LOSS_VARIANTS[variant]
    metrics = check_grpo(tied_model, images, settings, rewards=[(1, 0, 2), (2, 0, 0), (0, 1, 1)], steps=1)
    assert metrics["clipped"] > 0


@pytest.mark.parametrize(
    "model", list_combinations(MODELS, default_cases=[("tied_model",), ("qwen3_model",)]), indirect=True
)
def test_lora_matches_transformers_and_its_base_is_the_reference(model, images):
    settings = {"lora.rank": 4, "grpo.kl_weight": 0.5, "grpo.updates": 2}
    assert check_grpo(model, images, settings, REWARDS[:3])["kl"] > 0


@pytest.mark.soak
@pytest.mark.parametrize("model", ["untied_model", "qwen3_untied_model"], indirect=True)
def test_sft_through_the_triton_kernels(triton, model, images):
    check_sft(model, images, {}, rows=slice(3), steps=1)


@pytest.mark.parametrize(
    "model", [pytest.param("tied_model", marks=pytest.mark.soak), "qwen3_model"], indirect=True
)
def test_grpo_through_the_triton_kernels(triton, model, images):
    settings = {"grpo.updates": 2, "grpo.kl_weight": 0.5, "grpo.entropy_weight": 0.1}
    check_grpo(model, images, settings, rewards=[(1, 0, 2), (0, 0, 1)], steps=1)


@pytest.mark.parametrize(
    ("world_size", "first_family"), list_combinations([2, 4], [0, 1], default_cases=[(2, 0)])
)
def test_several_ranks_match_transformers(request, images, world_size, first_family):
    models = MODELS[2 * first_family :] + MODELS[: 2 * first_family]
    run_module("tests.update_checks", world_size, images, *map(request.getfixturevalue, models))


def test_bf16_gradients_are_close_to_fp32_ones(family_model, images):
    check_sft(family_model, images, {"model.dtype": "bfloat16"}, rows=slice(4), tolerance=0.1)


def test_a_frozen_vision_tower_has_no_backward_pass_and_does_not_change(family_model, images):
    initial_weights = gather_weights(build_train_engine(RunConfig, family_model, {})[1])
    train_engine = check_sft(family_model, images, {"model.freeze_vision": True, "train.lr": 3e-3}, steps=1)
    for name, weight in gather_weights(train_engine).items():
        assert torch.equal(weight, initial_weights[name]) == name.startswith("visual."), name
    (batch,) = build_batches(train_engine, images)
    features = train_engine.policy.model.visual(batch.packed.concatenate_pixels(), batch.packed.images, 0)
    assert not any(tensor.requires_grad for tensor in features)


def test_each_image_and_prompt_runs_once_and_zero_advantage_responses_never(family_model, images):
    config, train_engine = build_train_engine(RftConfig, family_model, {"rollout.max_gap": 100})
    groups, model = build_groups(family_model, images), train_engine.policy.model
    for response in (response for group in groups for response in group.responses):
        object.__setattr__(response, "logprobs", [-5.0] * len(response.token_ids))
    batches = []
    model.register_forward_pre_hook(lambda _, args: batches.append(args[0]))
    banned_mask = torch.zeros(len(model.head_weight), dtype=torch.bool)
    Grpo(config, train_engine, banned_mask, PhaseTimer(torch.device("cpu"))).update(1, groups)

    (batch,) = batches
    trained = [(0, 1), (0, 2), (2, 0), (2, 2), *itertools.product((3, 4), range(3))]
    target_count = sum(len(groups[group].responses[response].token_ids) for group, response in trained)
    prompt_token_count = sum(len(groups[index].prompt.token_ids) for index in (0, 2, 3, 4))
    assert len(batch.text.targets) == target_count
    assert len(batch.text.token_ids) == prompt_token_count + target_count - len(trained)
    assert len(batch.images.images.query_lengths) == 3


def test_the_optimizer_equals_torch_adamw_even_with_no_gradient(tied_model, images):
    _, train_engine = build_train_engine(
        RunConfig, tied_model, {"train.lr": 1e-2, "train.max_grad_norm": 0.5}
    )
    copies = [p.detach().clone().requires_grad_() for p in train_engine.trained.values()]
    optimizer = torch.optim.AdamW(copies, lr=1e-2)
    for step, batches in enumerate([build_batches(train_engine, images), []], 1):
        train_engine.accumulate_gradients(batches, compute_supervised_loss, 10)
        for copy, parameter in zip(copies, train_engine.trained.values(), strict=True):
            copy.grad = parameter.grad.clone() if batches else torch.zeros_like(copy)
        assert train_engine.step(step) == pytest.approx(torch.nn.utils.clip_grad_norm_(copies, 0.5).item())
        optimizer.step()
        torch.testing.assert_close(list(train_engine.trained.values()), copies)


def test_a_non_finite_gradient_changes_nothing(tied_model, images):
    _, train_engine = build_train_engine(RunConfig, tied_model, {})
    initial_state = {name: tensor.clone() for name, tensor in train_engine.get_state().items()}
    train_engine.accumulate_gradients(build_batches(train_engine, images), compute_supervised_loss, 10)
    train_engine.trained["model.norm.weight"].grad[0] = torch.nan
    assert math.isnan(train_engine.step(1))
    torch.testing.assert_close(train_engine.get_state(), initial_state, rtol=0, atol=0)


def test_updates_below_bf16_resolution_accumulate(tied_model):
    _, train_engine = build_train_engine(RunConfig, tied_model, {"model.dtype": "bfloat16", "train.lr": 1e-6})
    weight = train_engine.trained["model.norm.weight"]
    weight.detach().fill_(0.02)
    for step in range(1, 101):
        weight.grad = torch.full_like(weight, 0.01)
        train_engine.step(step)
    assert get_local_shard(weight)[0].item() == pytest.approx(0.02 - 1e-4, abs=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloading_frees_and_restores_the_optimizer_state(tied_model, images, dtype):
    settings = {"model.dtype": dtype, "memory.offload_optimizer": True}
    _, train_engine = build_train_engine(RunConfig, tied_model, settings)
    train_engine.accumulate_gradients(build_batches(train_engine, images), compute_supervised_loss, 10)
    train_engine.step(1)
    moment = get_local_shard(train_engine.get_state()["exp_avg/model.norm.weight"])
    expected = moment.clone()
    with train_engine.offload_optimizer_state():
        resident_bytes = moment.untyped_storage().nbytes()
    assert resident_bytes == 0 and expected.any() and torch.equal(moment, expected)
