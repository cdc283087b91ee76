"""What differs between model families: configs, processors, learned positions, decoding and exports."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoProcessor

from pointrft.data.records import Example
from pointrft.grounding.frames import Frame
from pointrft.grounding.response import parse_response
from pointrft.model.files import DEFAULT_MAX_PIXELS, PretrainedModelFiles
from pointrft.model.qwen3_vl.vision import InterpolatedPositionEmbedding
from pointrft.model.vlm import VisionLanguageModel
from pointrft.rollout.builtin import engine as engine_module
from pointrft.rollout.builtin.drafting import DraftBudget
from pointrft.synthetic.random_model import QWEN3_4B, write_settings
from pointrft.synthetic.tokenizer import write_tokenizer
from pointrft_kernels import PatchConfig, PromptGroup, plan_batch
from tests.engine_support import build_history, build_requests, get_token_ids, load_engine
from tests.oracle import Oracle
from tests.support import write_noise_image


@pytest.fixture(scope="module")
def released_qwen3(shared_data, tmp_path_factory):
    """Qwen3-VL-4B's files, without weights. It has Qwen2.5-VL's vocabulary and merges."""
    directory = tmp_path_factory.mktemp("released-qwen3")
    vocabulary_files = [shared_data / "qwen2.5-vl" / name for name in ("vocab.json", "merges.txt")]
    for file in (*(shared_data / "qwen3-vl").iterdir(), *vocabulary_files):
        shutil.copyfile(file, directory / file.name)
    return directory


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def plan_images(token_grids):
    """The ImagePlan of one prompt for each (height, width) in tokens."""
    groups = [
        PromptGroup([0] * (height * width + 2), [(1, index)], [[1]])
        for index, (height, width) in enumerate(token_grids)
    ]
    sizes = [(32 * height, 32 * width) for height, width in token_grids]
    return plan_batch(groups, sizes, PatchConfig(16, 2, 0))[1]


def test_the_released_qwen3_config_gives_the_4b_sizes_and_defaults(released_qwen3, tmp_path):
    write_tokenizer(tmp_path)
    model_files = PretrainedModelFiles.open(released_qwen3)
    assert model_files.model_config == write_settings(tmp_path, QWEN3_4B).model_config
    style = model_files.style
    assert (style.frame, style.min_pixels, style.max_pixels) == ("normalized_1000", 65536, DEFAULT_MAX_PIXELS)


def test_the_released_qwen3_files_give_the_processors_token_ids(released_qwen3, tmp_path):
    processor = AutoProcessor.from_pretrained(released_qwen3)
    files = (write_noise_image(tmp_path / "a.png", 70, 45), write_noise_image(tmp_path / "b.png", 500, 333))
    instruct_template = processor.chat_template
    # The Thinking models' generation prompt opens the reasoning.
    head, header, tail = instruct_template.rpartition(r"<|im_start|>assistant\n")
    shutil.copytree(released_qwen3, directory := tmp_path / "model")
    for prefill, template in (("", instruct_template), ("<think>\n", rf"{head}{header}<think>\n{tail}")):
        (directory / "chat_template.json").write_text(json.dumps({"chat_template": template}))
        renderer = PretrainedModelFiles.open(directory).load_renderer()
        response = "<think>\nThe größer one. </think><answer>2</answer>"
        example = Example("", files, "Which?", response=response)
        prompt = renderer.render_prompt(example, {})
        target = renderer.render_target(example, prompt)

        text = {"type": "text", "text": f"Which? {renderer.style.instruction}"}
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, text]}]
        chat = processor.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)
        expected = processor(
            text=[f"{chat}{response.removeprefix(prefill)}<|im_end|>"], images=list(map(Image.open, files))
        )
        assert prompt.token_ids + target.token_ids == list(expected["input_ids"][0])
        assert renderer.prefill == prefill and renderer.decode(target) == response


@pytest.mark.parametrize("seed", range(8))
def test_learned_positions_equal_bilinear_interpolation(seed):
    generator, grid_size = random.Random(seed), [1, 5, 48][seed % 3]
    token_grids = [(generator.randint(1, 40), generator.randint(1, 40)) for _ in range(1 + seed % 4)]
    embedding = InterpolatedPositionEmbedding(grid_size, 3)
    torch.nn.init.normal_(embedding.weight, generator=torch.Generator().manual_seed(seed))
    table = embedding.weight.double().T.reshape(1, 3, grid_size, grid_size)
    expected = [
        F.interpolate(table, (2 * height, 2 * width), mode="bilinear", align_corners=True)
        .view(3, height, 2, width, 2)
        .permute(1, 3, 2, 4, 0)
        .flatten(0, 3)
        for height, width in token_grids
    ]
    torch.testing.assert_close(
        embedding(plan_images(token_grids)), torch.cat(expected).float(), atol=5e-5, rtol=0
    )


def test_learned_positions_need_no_host_synchronization_and_no_op_per_image():
    # Reading a value of a meta tensor raises.
    embedding, ops_by_run = InterpolatedPositionEmbedding(6, 8).to("meta"), []
    for token_grids in ([(2, 3)], [(size, 9 - size) for size in range(1, 9)]):
        plan = plan_images(token_grids).to("meta")
        with OpRecorder() as recorder:
            embedding(plan)
        ops_by_run.append(recorder.ops)
    assert ops_by_run[0] == ops_by_run[1] != []


@pytest.mark.parametrize(
    ("model", "backend"),
    [("qwen3_model", "reference"), ("qwen3_untied_model", "reference"), ("qwen3_model", "triton")],
    indirect=["backend"],
)
def test_qwen3_decoding_with_drafts_matches_transformers(request, model, backend, tmp_path, monkeypatch):
    directory, row_budget = request.getfixturevalue(model), 8 if backend == "triton" else 48
    monkeypatch.setattr(engine_module, "CPU_DRAFT_BUDGET", DraftBudget(row_budget, row_budget, 0.001))
    requests = build_requests(directory, tmp_path, (9, 1, 14, 5))
    if backend == "triton":
        requests = [requests[0]._replace(max_tokens=(5, 3))]
    engine, renderer = load_engine(directory)
    first_groups = engine.generate(requests, 0.7)
    engine.set_history(build_history(first_groups, error_rate=0.2))
    groups = engine.generate(requests, 0.7)
    assert get_token_ids(groups) == get_token_ids(first_groups)
    assert engine.decode_stats.decoded_tokens > engine.decode_stats.sequence_steps
    oracle = Oracle(directory, renderer.banned_token_ids)
    for engine_request, responses in zip(requests, groups, strict=True):
        for response in responses:
            expected, _ = oracle.score(engine_request.prompt, response.token_ids, 0.7)
            assert response.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("frame", [None, *Frame])
def test_a_qwen3_target_point_hits_its_dot(qwen3_model, tmp_path, frame):
    image = Image.new("RGB", (1920, 1080), "white")
    image.paste("black", (1494, 294, 1506, 306))
    image.save(file := tmp_path / "dot.png")
    changes = {"max_pixels": 200_000} | ({"frame": frame} if frame else {})
    renderer = PretrainedModelFiles.open(qwen3_model, changes).load_renderer()
    example = Example("", (file,), "Where?", response='<points x0="1500" y0="300">dot</points>')
    prompt = renderer.render_prompt(example, {})
    tags = parse_response(renderer.decode(renderer.render_target(example, prompt))).tags
    ((x, y),) = tags[0].points
    size = prompt.images[0].size
    assert size == (576, 320)
    frame_sizes = {Frame.RESIZED: size, Frame.RAW: image.size, Frame.PERCENT: (100, 100)}
    frame_width, frame_height = frame_sizes.get(frame, (1000, 1000))
    pixel = prompt.images[0].load_pixels()[
        int(y * size.height / frame_height), int(x * size.width / frame_width)
    ]
    assert pixel.max() < 60
    assert renderer.convert_tags_to_raw(tags, prompt)[0].points[0] == pytest.approx((1500, 300), abs=2)


@pytest.mark.parametrize("model", ["tied_model", "untied_model", "qwen3_model", "qwen3_untied_model"])
def test_exported_weights_have_the_names_and_values_that_transformers_saves(request, model, tmp_path):
    directory = request.getfixturevalue(model)
    oracle, model_files = Oracle(directory), PretrainedModelFiles.open(directory)
    shapes = VisionLanguageModel.build_on_meta(model_files.model_config).get_weight_shapes()
    (export := tmp_path / "export").mkdir()
    model_files.write_weights(((name, oracle.parameters[name].detach()) for name in shapes), export)
    model_files.write_settings(export, torch.float32)
    oracle.model.save_pretrained(saved := tmp_path / "saved")
    weights = (load_file(path / "model.safetensors") for path in (export, saved))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    torch.testing.assert_close(Oracle(export).parameters, oracle.parameters, rtol=0, atol=0)
    assert replace(PretrainedModelFiles.open(export), path=directory, preprocessor={}) == replace(
        model_files, preprocessor={}
    )
