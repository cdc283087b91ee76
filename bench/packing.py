"""From resized images to patches in window order, positions, and features among the embeddings."""

import functools
import statistics
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import AutoImageProcessor, Qwen2_5_VLConfig, Qwen2_5_VLModel
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from pointrft.processing.packing import load_pixels, pack_groups
from pointrft_kernels import cut_patches, gather_rows

from .timing import BenchmarkResult, Outcome, compare_sides, measure_seconds
from .workload import Workload

# Patches, merged embeddings, text positions and patch positions.
type PackedTensors = tuple[Tensor, ...]
# One call takes milliseconds, too few to time alone.
_CALL_COUNT = 15


def benchmark_packing(workload: Workload) -> BenchmarkResult:
    """For Qwen2.5-VL. Both sides handle each image once, and fixed features replace the tower's output."""
    model_files, device, dtype = workload.model_files, workload.device, workload.dtype
    prompts = model_files.load_renderer().render_prompts(workload.draw_examples())
    vision, hidden_size = model_files.model_config.vision, model_files.model_config.text.hidden_size
    features = torch.randn(sum(p.image_tokens for p in prompts), hidden_size, device=device, dtype=dtype)
    embeddings = torch.randn(sum(len(p.token_ids) for p in prompts), hidden_size, device=device, dtype=dtype)
    load_pixels(prompts)

    def pack_ours() -> PackedTensors:
        batch = pack_groups([(prompt, [[0]]) for prompt in prompts], vision.patch_config).to(device)
        patches = cut_patches(
            batch.concatenate_pixels(), batch.images, vision.pixel_mean, vision.pixel_std, dtype
        )
        merged = gather_rows(features, batch.text.features, embeddings)
        return patches, merged, batch.text.positions.T, batch.images.positions.T

    processor = AutoImageProcessor.from_pretrained(model_files.path)
    config = Qwen2_5_VLConfig.from_pretrained(model_files.path)
    with torch.device("meta"):
        model = Qwen2_5_VLModel(config)
    images = [prompt.images[0].load_pixels().permute(2, 0, 1).contiguous() for prompt in prompts]
    # Ours are pinned too.
    images = [image.pin_memory() for image in images] if workload.on_gpu else images

    def pack_transformers() -> PackedTensors:
        inputs = processor(images=images, do_resize=False, return_tensors="pt", device=device)
        grid, input_ids = inputs["image_grid_thw"], torch.tensor([prompt.token_ids for prompt in prompts])
        is_image = input_ids == config.image_token_id
        positions, _ = model.get_rope_index(input_ids, mm_token_type_ids=is_image.int(), image_grid_thw=grid)
        order = get_vision_window_index(grid, spatial_merge_size=2, window_size=112, patch_size=14)[0].to(
            device
        )
        patch_positions = get_vision_position_ids(grid, 2).to(device).view(-1, 4, 2)[order].flatten(0, 1)
        patches = inputs["pixel_values"].to(device, dtype).view(len(order), 4, -1)[order].flatten(0, 1)
        merged = embeddings.masked_scatter(is_image.to(device).view(-1, 1), features[order.argsort()])
        return patches, merged, positions.flatten(1).T.to(device), patch_positions

    def run_repeatedly(pack: Callable[[], PackedTensors]) -> Outcome:
        seconds = statistics.median(measure_seconds(pack, device) for _ in range(_CALL_COUNT))
        patches, *others = pack()
        return Outcome(torch.cat([x[::97].flatten().float() for x in (patches[:, :196], *others)]), seconds)

    sides = {"ours": pack_ours, "transformers": pack_transformers}
    runs = {name: functools.partial(run_repeatedly, pack) for name, pack in sides.items()}
    timings = compare_sides(workload, [lambda: nullcontext(runs)])
    return BenchmarkResult({"packing": timings["transformers"].median / timings["ours"].median}, timings, {})
