import random

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import pointrft_kernels as ops
from tests.kernels.support import DTYPE, TOLERANCE, compute_attention, normalize_rms, rotate_by_angles
from tests.support import ON_GPU, compute_relative_error

BLOCK_SIZE = 64 if ON_GPU else 16
skip_on_gpu = pytest.mark.skipif(ON_GPU, reason="tests the CPU's kernel")


def draw_tree(generator, size):
    """Each node's ancestors and itself, in depth-first order."""
    paths = [[0]]
    for node in range(1, size):
        paths.append([*paths[-1][: generator.randint(1, len(paths[-1]))], node])
    return paths


def build_plan(cu_rows, subtree_ends, prompts, responses, cache, num_heads):
    """`prompts` and `responses` have a (block ids, length) pair for each sequence."""
    layout = ops.TaskLayout.from_cache(cache.keys, num_heads)
    tables = (
        ops.BlockTables(*(np.array(x, np.int32) for x in zip(*t, strict=True))) for t in (prompts, responses)
    )
    tables = ops.plan_decode(np.array(cu_rows, np.int32), np.array(subtree_ends, np.int32), *tables, layout)
    assert len(tables["tasks"]) <= layout.count_max_tasks(cu_rows[-1])
    return ops.DecodePlan.from_tables(tables, layout, cache.keys.device)


@pytest.mark.parametrize("seed", range(12 if ON_GPU else 3))
def test_each_row_attends_to_its_prompt_its_response_and_its_ancestors(backend, seed):
    check_tree_attention(seed)


@skip_on_gpu
@pytest.mark.parametrize("seed", range(12))
def test_the_cpu_kernel_attends_to_the_same_keys(seed, monkeypatch):
    monkeypatch.delattr("pointrft_kernels.decode._decode_attention_reference")
    check_tree_attention(seed)


@skip_on_gpu
def test_a_row_of_the_cpu_kernel_has_the_same_bits_in_a_tree_and_alone():
    cache, query = ops.SharedCache(*torch.randn(2, 2, 9, BLOCK_SIZE, 16)), 3 * torch.randn(5, 6, 16)
    prompt = [0, 1, 2], 40
    # The second sequence's root has the children 2 and 4, and row 3 is a child of row 2.
    plan = build_plan([0, 1, 5], [1, 5, 4, 4, 5], [prompt] * 2, [([3, 4], 20), ([5, 6], 14)], cache, 6)
    expected = ops.decode_attention(query, cache, plan)[4]
    ops.move_cache_slots(cache.keys, plan.slots[4:], plan.slots[2:], torch.tensor([1]))
    ops.move_cache_slots(cache.values, plan.slots[4:], plan.slots[2:], torch.tensor([1]))
    alone = build_plan([0, 1], [1], [prompt], [([5, 6], 15)], cache, 6)
    assert torch.equal(ops.decode_attention(query[4:], cache, alone)[0], expected)


@skip_on_gpu
def test_the_cpu_kernel_refuses_a_plan_for_other_tensors():
    cache, query = ops.SharedCache(*torch.randn(2, 1, 2, BLOCK_SIZE, 8)), torch.randn(1, 2, 8)
    for row_count, block_id in ((2, 1), (1, 2)):
        plan = build_plan([0, row_count], [row_count] * row_count, [([0], 3)], [([block_id], 0)], cache, 2)
        with pytest.raises(ValueError, match=r"`plan`'s (row count|block id) is 2, but must be from . to 1"):
            ops.decode_attention(query, cache, plan)


def check_tree_attention(seed):
    generator = random.Random(seed)
    num_kv_heads, group_size, head_dim = [(2, 7, 128 if ON_GPU else 24), (1, 8, 16), (2, 2, 64)][seed % 3]
    max_length, max_tree = (12 * BLOCK_SIZE, 130) if ON_GPU else (3 * BLOCK_SIZE, 13)
    free_blocks = generator.sample(range(256), 256)

    def draw_blocks(token_count):
        blocks = [free_blocks.pop() for _ in range(-(-token_count // BLOCK_SIZE))]
        slots = [block * BLOCK_SIZE + offset for block in blocks for offset in range(BLOCK_SIZE)]
        return blocks + [0] * (16 - len(blocks)), slots

    prompts, responses, cu_rows, subtree_ends, visible_slots = [], [], [0], [], []
    for sample_count in (2, 1):
        prompt_length = generator.randint(1, max_length)
        prompt_blocks, prompt_slots = draw_blocks(prompt_length)
        for _ in range(sample_count):
            length = generator.choice([0, BLOCK_SIZE - 1, generator.randint(0, max_length)])
            paths = draw_tree(generator, generator.choice([1, generator.randint(2, max_tree), max_tree]))
            blocks, slots = draw_blocks(length + len(paths))
            prompts.append((prompt_blocks, prompt_length))
            responses.append((blocks, length))
            cached_slots = prompt_slots[:prompt_length] + slots[:length]
            visible_slots += [cached_slots + [slots[length + node] for node in path] for path in paths]
            subtree_ends += [cu_rows[-1] + n + sum(n in path for path in paths) for n in range(len(paths))]
            cu_rows.append(cu_rows[-1] + len(paths))

    blocks = torch.randn(2, num_kv_heads, 256, BLOCK_SIZE, head_dim, dtype=DTYPE)
    expected_cache, cache = blocks.double().flatten(2, 3), ops.SharedCache(*blocks)
    heads = torch.randn(cu_rows[-1], (group_size + 2) * num_kv_heads, head_dim, dtype=DTYPE)
    query, key, value = heads.split([group_size * num_kv_heads, num_kv_heads, num_kv_heads], 1)
    angles = torch.randn(len(query), head_dim // 2)
    norm = ops.QueryKeyNorm(*torch.rand(2, head_dim, dtype=DTYPE) + 0.5, 1e-6) if seed % 2 else None
    plan = build_plan(cu_rows, subtree_ends, prompts, responses, cache, query.shape[1])
    rotated = ops.rotate_and_cache(
        query, key, value, cache, plan.slots, ops.Rotation(angles.cos(), angles.sin()), norm
    )
    output = ops.decode_attention(rotated, cache, plan)

    query, key = query.double(), key.double()
    if norm:
        query, key = normalize_rms(query, norm.query_weight), normalize_rms(key, norm.key_weight)
    query, key = rotate_by_angles(query, angles.double()), rotate_by_angles(key, angles.double())
    expected_cache[:, :, [slots[-1] for slots in visible_slots]] = torch.stack(
        [key, value.double()]
    ).transpose(1, 2)
    assert compute_relative_error(blocks.flatten(2, 3), expected_cache) < TOLERANCE / 10
    for row, slots in enumerate(visible_slots):
        keys, values = expected_cache[:, :, slots].transpose(1, 2)
        expected = compute_attention(query[row, None], keys, values, torch.tensor(True))[0]
        assert compute_relative_error(output[row], expected) < TOLERANCE


def test_moves_read_each_source_before_it_is_overwritten(backend):
    cache = torch.randn(2, 2, 1, 8, 16, 24, dtype=DTYPE)
    sources, destinations = torch.arange(11, 91).int(), torch.arange(10, 90).int()
    expected = cache.flatten(3, 4).clone()
    expected[:, :, :, 10:80] = expected[:, :, :, 11:81].clone()
    ops.move_cache_slots(cache, sources, destinations, torch.tensor([70]).int())
    assert torch.equal(cache.flatten(3, 4), expected)


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("vocab_size", [300, 152064 if ON_GPU else 4200])
def test_sampling_inverts_the_cdf_without_banned_tokens(backend, vocab_size, temperature):
    row_count = 256 if ON_GPU else 8
    logits = (4 * torch.randn(row_count, vocab_size)).to(DTYPE)
    banned = torch.rand(vocab_size) < 0.3
    banned[[0, -1]] = True
    uniforms = torch.rand(row_count, dtype=torch.float64)
    uniforms[0], uniforms[1] = 0, 1 - 2**-53
    temperatures = torch.tensor([temperature], dtype=torch.float64)
    token_ids, logprobs = ops.sample_tokens(logits.clone(), uniforms, temperatures, banned)

    expected = (logits.double() / (temperature or 1)).masked_fill(banned, -torch.inf).log_softmax(1)
    chosen = token_ids.long()[:, None]
    assert not banned[chosen].any()
    torch.testing.assert_close(logprobs.double(), expected.gather(1, chosen)[:, 0], atol=1e-4, rtol=0)
    if temperature:
        upper = expected.exp().cumsum(1).gather(1, chosen)[:, 0]
        assert ((upper - logprobs.exp() - 1e-5 <= uniforms) & (uniforms <= upper + 1e-5)).all()
    else:
        assert torch.equal(chosen[:, 0], expected.argmax(1))


def test_sampled_frequencies_follow_the_softmax():
    logits, banned = torch.randn(300), torch.arange(300) % 127 == 0
    uniforms, temperature = torch.rand(30_000, dtype=torch.float64), torch.tensor([2.0], dtype=torch.float64)
    token_ids, _ = ops.sample_tokens(logits.repeat(len(uniforms), 1), uniforms, temperature, banned)
    expected = (logits.double() / 2)[~banned].softmax(0) * len(uniforms)
    assert chisquare(token_ids.bincount(minlength=300)[~banned].cpu(), expected.cpu()).pvalue > 0.001


def test_nan_logits_give_a_valid_token_and_a_nan_logprob(backend):
    arguments = (
        torch.rand(2, dtype=torch.float64),
        torch.ones(1, dtype=torch.float64),
        torch.zeros(300).bool(),
    )
    token_ids, logprobs = ops.sample_tokens(torch.full((2, 300), torch.nan, dtype=DTYPE), *arguments)
    assert ((token_ids >= 0) & (token_ids < 300)).all() and logprobs.isnan().all()
