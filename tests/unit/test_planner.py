import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoImageProcessor, Qwen2_5_VLConfig, Qwen2_5_VLModel
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from pointrft.model.config import CLIP_MEAN, CLIP_STD
from pointrft_kernels import PatchConfig, PromptGroup, cut_patches, plan_batch

grids = st.lists(st.tuples(st.integers(1, 13), st.integers(1, 13)), min_size=1, max_size=3)


def plan(tokens_grids, gaps=(2, 2, 2, 2), responses=([1],)):
    """Text tokens are 0 and image tokens 1, as in transformers' token types."""
    prompt, starts = [0] * gaps[0], []
    for number, (height, width) in enumerate(tokens_grids):
        starts.append((len(prompt), number))
        prompt += [1] * (height * width) + [0] * gaps[number + 1]
    sizes = [(28 * height, 28 * width) for height, width in tokens_grids]
    grid = torch.tensor([[1, 2 * height, 2 * width] for height, width in tokens_grids])
    return prompt, grid, *plan_batch([PromptGroup(prompt, starts, responses)], sizes, PatchConfig())


@pytest.fixture(scope="module")
def transformers_model(tied_model):
    with torch.device("meta"):
        return Qwen2_5_VLModel(Qwen2_5_VLConfig.from_pretrained(tied_model))


@given(grids)
def test_windows_equal_transformers(tokens_grids):
    prompt, grid, text, images = plan(tokens_grids)
    order, bounds = get_vision_window_index(grid, spatial_merge_size=2, window_size=112, patch_size=14)
    positions = get_vision_position_ids(grid, 2).view(-1, 4, 2)[order].flatten(0, 1)
    assert images.windows.cu_seqlens_q.tolist() == bounds.tolist()
    assert images.positions.T.tolist() == positions.tolist()
    assert text.features.index[torch.tensor(prompt) == 1].tolist() == order.argsort().tolist()


@given(
    grids,
    st.lists(st.integers(1, 5), min_size=4, max_size=4),
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
)
def test_each_response_continues_the_prompts_positions(transformers_model, tokens_grids, gaps, lengths):
    prompt, grid, text, _ = plan(tokens_grids, gaps, [[0] * length for length in lengths])
    own = text.positions[:, len(prompt) :].split([length - 1 for length in lengths], 1)
    for length, positions in zip(lengths, own, strict=True):
        types = torch.tensor([prompt + [0] * (length - 1)])
        expected, _ = transformers_model.get_rope_index(types, mm_token_type_ids=types, image_grid_thw=grid)
        assert torch.cat([text.positions[:, : len(prompt)], positions], 1).tolist() == expected[:, 0].tolist()


def test_patches_equal_the_processors_in_window_order(any_backend, tied_model):
    tokens_grids = [(5, 3), (2, 6)]
    *_, grid, _, images = plan(tokens_grids)
    pixel_arrays = [torch.randint(0, 256, (28 * h, 28 * w, 3), dtype=torch.uint8) for h, w in tokens_grids]
    expected = AutoImageProcessor.from_pretrained(tied_model)(
        images=[p.numpy() for p in pixel_arrays], return_tensors="pt"
    )
    order, _ = get_vision_window_index(grid, spatial_merge_size=2, window_size=112, patch_size=14)
    first_frame = expected["pixel_values"].view(-1, 4, 3, 2, 196)[order, :, :, 0].reshape(-1, 588)
    actual = cut_patches(
        torch.cat([p.flatten() for p in pixel_arrays]), images, CLIP_MEAN, CLIP_STD, torch.float32
    )
    torch.testing.assert_close(actual, first_frame)


def test_the_cpu_kernel_refuses_a_patch_outside_the_pixels():
    *_, images = plan([(1, 1)])
    images.byte_offsets.add_(3)
    with pytest.raises(ValueError, match=r"byte offset is \d+, but must be from 0"):
        cut_patches(torch.zeros(28 * 28 * 3, dtype=torch.uint8), images, CLIP_MEAN, CLIP_STD, torch.float32)


@pytest.mark.parametrize(
    ("group", "sizes", "message"),
    [
        (PromptGroup([0], [], [[]]), [], "one or more tokens"),
        (PromptGroup([], [], [[0]]), [], "needs a prompt"),
        (PromptGroup([0], [(0, 0)], [[0]]), [(56, 28)], "pass the end"),
        (PromptGroup([0], [(0, 1)], [[0]]), [(28, 28)], "unknown image"),
        (PromptGroup([0], [], [[0]]), [(30, 28)], "multiples of 28"),
    ],
)
def test_bad_input_is_refused(group, sizes, message):
    with pytest.raises(ValueError, match=message):
        plan_batch([group], sizes, PatchConfig())
