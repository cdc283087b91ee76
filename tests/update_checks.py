"""Compares whole updates with the oracle's. Tests call these on one rank, and run this module on several."""

import functools
import math
import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.distributed.launcher import LaunchConfig, elastic_launch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode

from pointrft.config import RftConfig, RunConfig
from pointrft.data.records import Example, Group, Response
from pointrft.distributed.context import destroy_distributed, init_distributed
from pointrft.memory.planner import plan_memory
from pointrft.model.files import PretrainedModelFiles
from pointrft.recipe import build
from pointrft.train.engine import TrainEngine, compute_supervised_loss
from pointrft.train.grpo import Grpo
from pointrft.train.run import detect_hardware
from pointrft.train.schedule import GroupSlice
from pointrft.train.timer import PhaseTimer
from tests.oracle import Oracle, compute_grpo_loss
from tests.support import compute_relative_error, write_noise_image

TOLERANCE = 1e-4
# The second group has equal rewards, and the first and third each have one advantage of exactly 0.
REWARDS = [(1, 0, 2), (0.35, 0.35, 0.35), (2, 1, 0), (0, 0, 1), (2, 0, 0)]
_IMAGE_SIZES = {"wide": (170, 60), "tall": (56, 140), "large": (150, 130)}
_IMAGES_BY_ROW = [("wide",), ("tall",), (), ("large", "tall"), ("wide",)]
_RESPONSE_LENGTHS = [(5, 1, 9), (3, 3, 2), (1, 12, 4), (50, 2, 7), (200, 6, 1)]

# The checks set an oracle's weights before each use, so they can share it.
load_oracle = functools.cache(Oracle)


def write_images(directory):
    for seed, (name, size) in enumerate(_IMAGE_SIZES.items()):
        write_noise_image(directory / f"{name}.png", *size, seed)
    return directory


def build_groups(model_directory, image_directory, rewards=REWARDS):
    """Rows with one image, none, two of unequal size, and one that another row has too."""
    renderer, generator = PretrainedModelFiles.open(model_directory).load_renderer(), random.Random(0)
    examples = [
        Example("", tuple(image_directory / f"{name}.png" for name in names), "Why?" * (index + 1))
        for index, names in enumerate(_IMAGES_BY_ROW)
    ]
    return [
        Group(
            prompt,
            tuple(Response([generator.randrange(256) for _ in range(length)]) for length in lengths),
            group_rewards,
            index % init_distributed().world_size,
        )
        for index, (prompt, lengths, group_rewards) in enumerate(
            zip(renderer.render_prompts(examples), _RESPONSE_LENGTHS, rewards, strict=False)
        )
    ]


def build_train_engine(config_class, model_directory, settings):
    required = {"output": "unused", "model.path": str(model_directory), "data.train": "unused"}
    config = build(config_class, required | settings)
    model_files, distributed = PretrainedModelFiles.open(model_directory), init_distributed()
    plan = plan_memory(config, model_files.model_config, detect_hardware(distributed), 512)
    return config, TrainEngine(config, model_files, plan, distributed)


def schedule_first_responses(train_engine, groups):
    return train_engine.build_schedule(groups, [GroupSlice(index, (0,)) for index in range(len(groups))])


def gather_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gather_weights(train_engine):
    return {
        name: tensor.clone()
        for bucket in train_engine.policy.iter_buckets(60_000)
        for name, tensor in bucket.tensors.items()
    }


def record_steps(train_engine):
    """Returns a list that gets the weights, gradients and adapters before each optimizer step."""
    records, original_step = [], train_engine.step

    def record_and_step(step):
        gradients = {
            name: gather_tensor(torch.zeros_like(p) if p.grad is None else p.grad)
            for name, p in train_engine.trained.items()
        }
        records.append((gather_weights(train_engine), gradients, train_engine.policy.gather_adapters()))
        return original_step(step)

    train_engine.step = record_and_step
    return records


def assert_gradients_match(actual, expected, tolerance=TOLERANCE):
    assert actual
    for name, gradient in actual.items():
        assert (error := compute_relative_error(gradient, expected[name])) < tolerance, (name, error)


def compute_adapter_gradients(adapters, merged_gradients, lora):
    """By the chain rule, from the gradients of the merged weights."""
    expected = {}
    for layer in {name.rpartition(".")[0] for name in adapters}:
        gradient = lora.alpha / lora.rank * merged_gradients[f"{layer}.weight"]
        expected[f"{layer}.lora_A"] = adapters[f"{layer}.lora_B"].T @ gradient
        expected[f"{layer}.lora_B"] = gradient @ adapters[f"{layer}.lora_A"].T
    return expected


def check_sft(model_directory, image_directory, settings, rows=slice(None), tolerance=TOLERANCE, steps=2):
    """The second step would detect unsharded weights that the first one left stale."""
    groups = build_groups(model_directory, image_directory)[rows]
    groups = [replace(group, responses=group.responses[:1]) for group in groups]
    _, train_engine = build_train_engine(RunConfig, model_directory, settings)
    records, oracle = record_steps(train_engine), load_oracle(model_directory)
    token_count = sum(len(group.responses[0].token_ids) for group in groups)
    schedule = schedule_first_responses(train_engine, groups)
    batches = train_engine.build_micro_batches(groups, schedule)
    for step in range(1, steps + 1):
        token_stats = train_engine.accumulate_gradients(batches, compute_supervised_loss, token_count)
        grad_norm = train_engine.step(step)
        weights, gradients, _ = records[-1]
        oracle.set_weights(weights)
        logprobs = [oracle.score(group.prompt, group.responses[0].token_ids)[0] for group in groups]
        expected = oracle.compute_gradients(-torch.cat(logprobs).mean())
        assert_gradients_match(gradients, expected, tolerance)
        expected_norm = torch.cat([expected[name].flatten() for name in gradients]).double().norm().item()
        assert grad_norm == pytest.approx(expected_norm, rel=tolerance)
        for slices, stats in zip(schedule[init_distributed().rank], token_stats, strict=True):
            batch_logprobs = [logprobs[group_slice.group] for group_slice in slices]
            assert not slices or compute_relative_error(stats.logprob, torch.cat(batch_logprobs)) < tolerance
    return train_engine


def check_grpo(model_directory, image_directory, settings, rewards=REWARDS, steps=2):
    """In the second step, the policy differs from its reference."""
    defaults = {"train.lr": 3e-3, "rollout.max_gap": 10, "grpo.importance_cap": 1.2}
    config, train_engine = build_train_engine(RftConfig, model_directory, defaults | settings)
    renderer, temperature = train_engine.model_files.load_renderer(), config.rollout.temperature
    vocab_size = train_engine.model_files.model_config.text.vocab_size
    banned_mask = renderer.build_banned_mask(vocab_size, torch.device("cpu"))
    grpo = Grpo(config, train_engine, banned_mask, PhaseTimer(torch.device("cpu")))
    records, oracle = record_steps(train_engine), load_oracle(model_directory, renderer.banned_token_ids)
    generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def compute_logprobs(groups, weights):
        oracle.set_weights(weights)
        return {
            id(r): oracle.score(g.prompt, r.token_ids, temperature)[0] for g in groups for r in g.responses
        }

    initial_weights = gather_weights(train_engine)
    for step in range(1, steps + 1):
        groups = build_groups(model_directory, image_directory, rewards)
        old_logprobs = reference_logprobs = compute_logprobs(groups, gather_weights(train_engine))
        if step > 1 and config.grpo.kl_weight:
            reference_logprobs = compute_logprobs(groups, initial_weights)
        # Noise imitates an inference engine's log-probs, so that the importance weights matter.
        for response in (response for group in groups for response in group.responses):
            noise = 0.3 * torch.randn(len(response.token_ids), generator=generator)
            object.__setattr__(response, "logprobs", (old_logprobs[id(response)] + noise).tolist())
        records.clear()
        metrics = grpo.update(step, groups)

        losses, update_count = [], config.grpo.updates
        assert len(records) == update_count
        for index, (weights, gradients, adapters) in enumerate(records):
            oracle.set_weights(weights)
            minibatch = groups[
                len(groups) * index // update_count : len(groups) * (index + 1) // update_count
            ]
            losses.append(compute_grpo_loss(oracle, minibatch, config, old_logprobs, reference_logprobs))
            expected = oracle.compute_gradients(losses[-1])
            expected |= compute_adapter_gradients(adapters, expected, config.lora)
            assert_gradients_match(gradients, expected)
        assert metrics["loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=TOLERANCE, abs=1e-6)
        assert metrics["logprob_gap"] > 0.05 and metrics["entropy"] > 1
    return metrics


def check_nan_on_one_rank(model_directory, image_directory):
    _, train_engine = build_train_engine(RunConfig, model_directory, {})
    groups, initial_weights = build_groups(model_directory, image_directory)[:2], gather_weights(train_engine)
    batches = train_engine.build_micro_batches(groups, schedule_first_responses(train_engine, groups))

    def compute_loss(batch, hidden, weight):
        return compute_supervised_loss(batch, hidden * (torch.nan if init_distributed().rank else 1), weight)

    train_engine.accumulate_gradients(batches, compute_loss, 10)
    assert math.isnan(train_engine.step(1))
    torch.testing.assert_close(gather_weights(train_engine), initial_weights, rtol=0, atol=0)


def check_deferred_reduce_scatter(model_directory, image_directory):
    """In bf16, where accumulating in the compute dtype would differ from reducing each micro-batch."""
    groups, results = build_groups(model_directory, image_directory), []
    for defer in (False, True):
        settings = {"model.dtype": "bfloat16", "memory.token_budget": 1, "memory.defer_reduce_scatter": defer}
        _, train_engine = build_train_engine(RunConfig, model_directory, settings)
        records = record_steps(train_engine)
        batches = train_engine.build_micro_batches(groups, schedule_first_responses(train_engine, groups))
        with CommDebugMode() as collectives:
            train_engine.accumulate_gradients(batches, compute_supervised_loss, 10)
        train_engine.step(1)
        counts = collectives.get_comm_counts().items()
        results.append((records[0][1], sum(count for op, count in counts if "reduce_scatter" in str(op))))
    (expected, eager_count), (gradients, deferred_count) = results
    assert_gradients_match(gradients, expected, 1e-6)
    assert eager_count == len(batches) * deferred_count > deferred_count


def check_sharded_sft(tied, untied, images):
    check_sft(tied, images, {"train.lr": 3e-3})
    resharding = {"memory.token_budget": 1, "memory.reshard": True, "memory.recompute": 1}
    check_sft(untied, images, {"train.lr": 3e-3} | resharding)


def check_two_ranks(tied, untied, images):
    # Fewer rows than ranks, with a frozen tower on replicas.
    check_sft(tied, images, {"model.freeze_vision": True, "memory.shard_size": 1}, rows=slice(1))
    check_sft(tied, images, {"model.dtype": "bfloat16"}, rows=slice(2), tolerance=0.1, steps=1)
    check_nan_on_one_rank(tied, images)
    check_deferred_reduce_scatter(untied, images)
    settings = {"grpo.updates": 2, "grpo.kl_weight": 0.5, "memory.token_budget": 70}
    settings |= {"memory.defer_reduce_scatter": True, "memory.reshard": True}
    assert check_grpo(untied, images, settings, REWARDS[:4], steps=1)["kl"] > 0
    check_grpo(untied, images, {"lora.rank": 3, "grpo.kl_weight": 0.5, "memory.recompute": 1}, REWARDS[:2])
    # One rank has the only live group, which has no image. Then no rank has one.
    check_grpo(tied, images, {}, rewards=[(1, 1, 1), (0, 0, 0), (0, 1, 1)], steps=1)
    check_grpo(tied, images, {}, rewards=[(1, 1, 1)] * 2, steps=1)


def check_four_ranks(tied, untied, images):
    """Fewer rows than ranks, with weights sharded within pairs of ranks and replicated across them."""
    check_sft(tied, images, {"memory.shard_size": 2, "memory.token_budget": 40}, rows=slice(3))
    for defer in (False, True):
        settings = {"memory.shard_size": 2, "memory.token_budget": 1, "memory.defer_reduce_scatter": defer}
        check_grpo(untied, images, settings)


def run_rank(images, *model_directories):
    """`model_directories` are a tied and an untied model of each family, whose order selects the checks."""
    check_ranks = check_two_ranks if init_distributed().world_size == 2 else check_four_ranks
    tied_models, untied_models = model_directories[::2], model_directories[1::2]
    for tied, untied in zip(tied_models, untied_models, strict=True):
        check_sharded_sft(tied, untied, images)
    check_ranks(tied_models[0], untied_models[-1], images)
    destroy_distributed()


def main(world_size, images, *model_directories):
    """Forks the ranks after the imports, which take longer than the checks."""
    for directory in model_directories:
        load_oracle(directory)
    config = LaunchConfig(
        *(1, 1, world_size),
        run_id="update-checks",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork",
    )
    elastic_launch(config, run_rank)(images, *model_directories)


if __name__ == "__main__":
    main(int(sys.argv[1]), *map(Path, sys.argv[2:]))
