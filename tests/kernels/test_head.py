import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from pointrft_kernels import PolicyTerms, cross_entropy, group_advantages, policy_loss, score_tokens
from tests.kernels.support import DTYPE, TOLERANCE
from tests.support import compute_relative_error


def draw_inputs(row_count, vocab_size, dtype=DTYPE, hidden_size=24):
    torch.manual_seed(0)
    hidden, weight = torch.randn(row_count, hidden_size), torch.randn(vocab_size, hidden_size) * 0.4
    return (
        hidden.to(dtype).requires_grad_(),
        weight.to(dtype).requires_grad_(),
        torch.randint(3, vocab_size, (row_count,)),
    )


def score_in_fp64(hidden, weight, targets, temperature=1.0, banned=()):
    logits = hidden.double() @ weight.double().T / temperature
    logits[:, list(banned)] = -1e9
    logprobs = logits.log_softmax(1)
    return logprobs[range(len(targets)), targets], -(logprobs.exp() * logprobs).sum(1)


def assert_same_gradients(actual, expected, leaves, tolerance=TOLERANCE):
    for gradient, reference in zip(
        torch.autograd.grad(actual * 0.3, leaves), torch.autograd.grad(expected * 0.3, leaves), strict=True
    ):
        assert compute_relative_error(gradient, reference) < tolerance


@pytest.mark.parametrize(
    ("row_count", "vocab_size", "chunk_rows"), [(13, 1001, 5), (1, 7, None), (3, 151936, 2)]
)
def test_cross_entropy_and_scoring_match_fp64(backend, row_count, vocab_size, chunk_rows):
    hidden, weight, targets = draw_inputs(row_count, vocab_size)
    logprob, entropy = score_in_fp64(hidden, weight, targets)
    output = cross_entropy(hidden, weight, targets, chunk_rows=chunk_rows)
    assert_same_gradients(output.loss, -logprob.sum(), (hidden, weight), tolerance=max(TOLERANCE, 1e-4))
    for stats in (output.tokens, score_tokens(hidden, weight, targets, chunk_rows=chunk_rows)):
        assert (
            compute_relative_error(stats.logprob, logprob) < TOLERANCE
            and compute_relative_error(stats.entropy, entropy) < TOLERANCE
        )


@pytest.mark.parametrize("off_policy", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kl_weight", [0, 0.3])
def test_policy_loss_matches_fp64(backend, off_policy, weighted, kl_weight):
    hidden, weight, targets = draw_inputs(40, 301)
    logprob, entropy = score_in_fp64(hidden, weight, targets, 0.8, banned=[0, 2])
    sampler, reference = (logprob.detach() + 0.5 * torch.randn(40) for _ in range(2))
    # Ratios lie well inside or well outside the clip range, where rounding cannot move them across.
    old = logprob.detach() + 0.6 * torch.randint(-1, 2, (40,)) + 0.02 * torch.rand(40)
    old = old if off_policy else logprob.detach()
    rewards = torch.tensor([[0, 1, 2, 2, 0.5], [0.35] * 5])
    response = torch.arange(40) // 4
    terms = PolicyTerms(
        rewards,
        response,
        old if off_policy else None,
        sampler if weighted else None,
        reference if kl_weight else None,
        importance_cap=1.5,
        kl_weight=kl_weight,
        entropy_weight=0.05,
    )
    banned = torch.zeros(301, dtype=torch.bool).index_fill(0, torch.tensor([0, 2]), True)
    output = policy_loss(hidden, weight, targets, terms, temperature=0.8, banned=banned, chunk_rows=16)

    advantage = torch.cat([(rewards[0] - rewards[0].mean()) / (rewards[0].std() + 1e-6), torch.zeros(5)])[
        response
    ]
    ratio, gap = (logprob - old).exp(), reference - logprob
    loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    loss = loss * ((old - sampler).exp().clamp(max=1.5) if weighted else 1)
    loss = loss + kl_weight * (gap.exp() - gap - 1) - 0.05 * entropy
    assert compute_relative_error(output.tokens.loss, loss) < TOLERANCE
    assert output.tokens.clipped.any() == off_policy
    assert_same_gradients(output.loss, loss.sum(), (hidden, weight))


@given(st.floats(-1e4, 1e4, width=32), st.integers(2, 16))
def test_equal_rewards_have_exactly_no_advantage(reward, samples):
    assert not group_advantages(torch.full((1, samples), reward)).any()


def test_equal_rewards_give_exactly_no_gradient(backend):
    hidden, weight, targets = draw_inputs(8, 50)
    policy_loss(
        hidden, weight, targets, PolicyTerms(torch.full((1, 8), 0.35), torch.arange(8))
    ).loss.backward()
    assert not hidden.grad.any() and not weight.grad.any()


def test_a_group_of_one_is_refused():
    with pytest.raises(ValueError, match="at least 2"):
        policy_loss(*draw_inputs(2, 9), PolicyTerms(torch.ones(2, 1), torch.arange(2)))


def test_a_huge_log_ratio_stays_finite(backend):
    hidden, weight, targets = draw_inputs(4, 50)
    distant_logprobs = score_tokens(hidden, weight, targets).logprob + torch.tensor([100, -100, 100, -100])
    terms = PolicyTerms(
        torch.tensor([[0.0, 1]]),
        torch.tensor([0, 0, 1, 1]),
        distant_logprobs,
        -distant_logprobs,
        distant_logprobs,
        kl_weight=0.1,
    )
    (loss := policy_loss(hidden, weight, targets, terms).loss).backward()
    assert loss.isfinite() and hidden.grad.isfinite().all() and weight.grad.isfinite().all()


def test_a_banned_target_stays_finite_and_nan_shows(backend):
    hidden, weight, targets = draw_inputs(2, 50)
    banned = torch.zeros(50, dtype=torch.bool).index_fill(0, targets, True)
    assert score_tokens(hidden, weight, targets, banned=banned).logprob.min() > -50
    with torch.no_grad():
        hidden[0, 0] = torch.nan
    policy_loss(
        hidden, weight, targets, PolicyTerms(torch.tensor([[0.0, 1]]), torch.arange(2))
    ).loss.backward()
    assert weight.grad.isnan().any()


def test_bf16_error_does_not_grow_with_the_number_of_chunks():
    hidden, weight, targets = draw_inputs(2048, 64, torch.bfloat16)
    (expected,) = torch.autograd.grad(-score_in_fp64(hidden, weight, targets)[0].sum(), weight)
    one, many = (
        compute_relative_error(
            torch.autograd.grad(cross_entropy(hidden, weight, targets, chunk_rows=n).loss, weight)[0],
            expected,
        )
        for n in (2048, 4)
    )
    assert many < 1.1 * one < 0.02


def test_half_precision_logits(triton):
    hidden, weight, targets = draw_inputs(9, 301, torch.float16)
    expected = -score_in_fp64(hidden, weight, targets)[0].sum()
    assert_same_gradients(cross_entropy(hidden, weight, targets).loss, expected, (hidden, weight), 5e-3)


def test_three_vocabulary_sized_matmuls_for_the_loss_and_one_for_scoring():
    hidden, weight, targets = draw_inputs(32, 200, torch.float32)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        cross_entropy(hidden, weight, targets, chunk_rows=8).loss.backward()
        score_tokens(hidden, weight, targets)
    assert counter.get_total_flops() == (3 + 1) * 2 * 32 * 200 * 24


@pytest.mark.parametrize("chunk_rows", [5, None])
def test_the_weight_gradient_is_added_to_main_grad(backend, chunk_rows):
    hidden, weight, targets = draw_inputs(13, 64)
    (expected,) = torch.autograd.grad(-0.3 * score_in_fp64(hidden, weight, targets)[0].sum(), weight)
    weight.main_grad = torch.ones(weight.shape)
    (0.3 * cross_entropy(hidden, weight, targets, chunk_rows=chunk_rows).loss).backward()
    assert weight.grad is None and compute_relative_error(weight.main_grad - 1, expected) < TOLERANCE
