"""Model directories as other tools write them, their fingerprints, and the settings of an export."""

import json
import random
import shutil

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, GenerationConfig

from pointrft.data.records import Example
from pointrft.model import weights as weights_module
from pointrft.model.files import PretrainedModelFiles
from pointrft.model.vlm import VisionLanguageModel
from pointrft.model.weights import compute_weights_fingerprint, open_weights, write_weights
from pointrft.utils.errors import PointRftError
from tests.oracle import Oracle
from tests.support import ROOT, write_noise_image

TEXT_ONLY_TEMPLATES = [
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}",
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}",
]


@pytest.fixture
def directory(tied_model, tmp_path):
    return shutil.copytree(tied_model, tmp_path / "model")


def update_json(file, changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def load_model(directory):
    """Reads what training reads, and returns the weights."""
    model_files = PretrainedModelFiles.open(directory)
    model_files.load_renderer()
    compute_weights_fingerprint(directory)
    shapes = VisionLanguageModel.build_on_meta(model_files.model_config).get_weight_shapes()
    with open_weights(directory, shapes) as stored:
        return {name: tensor[:].clone() for name, tensor in stored.items()}


def export_settings(directory, target, style_changes=None):
    target.mkdir()
    PretrainedModelFiles.open(directory, style_changes).write_settings(target, torch.float32)
    return target


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_5", "qwen2_vl", "llava", None])
def test_another_model_type_is_refused_with_the_supported_ones(tmp_path, model_type):
    update_json(tmp_path / "config.json", {"model_type": model_type})
    with pytest.raises(PointRftError, match=rf"{model_type!r} is not supported.*qwen2_5_vl .* qwen3_vl "):
        PretrainedModelFiles.open(tmp_path)


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        (None, {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("text_config", {"attention_bias": True}, "attention_bias"),
        ("text_config", {"rope_scaling": {"rope_type": "yarn", "factor": 3.0}}, "rope_scaling"),
        ("text_config", {"hidden_size": "wide"}, "hidden_size"),
        ("vision_config", {"hidden_act": "silu"}, "hidden_act"),
    ],
)
def test_an_unsupported_setting_is_named(qwen3_model, tmp_path, section, changes, message):
    file = shutil.copytree(qwen3_model, tmp_path / "model") / "config.json"
    update_json(file, {section: json.loads(file.read_text())[section] | changes} if section else changes)
    with pytest.raises(PointRftError, match=rf"config\.json: .*{message}"):
        PretrainedModelFiles.open(file.parent)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "LoRA adapter.*merge_and_unload"),
        (["adapter_config.json", "config.json", "model.safetensors"], "LoRA adapter"),
        (["checkpoint.json", "__0_0.distcp"], "pointrft export .* OUTPUT"),
        (["actor/model_world_size_8_rank_0.pt", "actor/huggingface/config.json"], "model_merger"),
        (["model_world_size_8_rank_0.pt", "huggingface/config.json"], "model_merger"),
        (["pytorch_model_fsdp_0/__0_0.distcp"], "sharded checkpoint"),
        (["config.toml", "model/config.json", "best/config.json"], "inside it: .*best, .*model"),
        (["config.toml", "checkpoints/step-000002/checkpoint.json"], "pointrft export .*step-000002"),
        ([], "no config.json.*save_pretrained"),
    ],
)
def test_a_directory_without_a_model_gets_its_remedy(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(PointRftError, match=message):
        PretrainedModelFiles.open(tmp_path)


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        ("preprocessor_config.json", None, "no preprocessor_config.json. Copy it from the base model"),
        ("tokenizer.json", None, "no tokenizer .* Copy it from the base model"),
        ("tokenizer.json", "tokenizer.json", "cannot load the tokenizer"),
        ("chat_template.jinja", None, "no chat template .* Copy it from the base model"),
        ("model.safetensors", "pytorch_model.bin", "save_pretrained` to write safetensors"),
        ("model.safetensors", "zero_to_fp32.py", "DeepSpeed checkpoint"),
        ("model.safetensors", "model.safetensors", r"cannot read .*model\.safetensors"),
    ],
)
def test_a_missing_or_corrupt_file_is_named(directory, removed, added, message):
    (directory / removed).unlink()
    if added:
        (directory / added).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(PointRftError, match=message):
        load_model(directory)


def test_a_directory_that_transformers_saved_gives_the_same_model(family_model, tmp_path):
    Oracle(family_model).model.save_pretrained(tmp_path, max_shard_size="100KB")
    AutoProcessor.from_pretrained(family_model).save_pretrained(tmp_path)
    actual, expected = map(PretrainedModelFiles.open, (tmp_path, family_model))
    assert (actual.model_config, actual.style) == (expected.model_config, expected.style)
    torch.testing.assert_close(load_model(tmp_path), load_model(family_model), rtol=0, atol=0)

    next(tmp_path.glob("model-00002-of-*.safetensors")).unlink()
    with pytest.raises(PointRftError, match=r"model-00002-of-\d+\.safetensors is missing"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "is_named"),
    [("tokenizer_config.json", False), ("tokenizer_config.json", True), ("processor_config.json", False)],
)
def test_a_template_inside_another_file_is_used(directory, file_name, is_named):
    template = (directory / "chat_template.jinja").read_text()
    (directory / "chat_template.jinja").unlink()
    named = [{"name": "tool_use", "template": ""}, {"name": "default", "template": template}]
    update_json(directory / file_name, {"chat_template": named if is_named else template})
    assert PretrainedModelFiles.open(directory).load_renderer().chat_template == template


@pytest.mark.parametrize("template", TEXT_ONLY_TEMPLATES)
def test_a_text_only_template_is_refused_unless_the_processor_has_its_own(directory, template):
    update_json(directory / "tokenizer_config.json", {"chat_template": template})
    assert "<|image_pad|>" in PretrainedModelFiles.open(directory).load_renderer().chat_template
    (directory / "chat_template.jinja").unlink()
    with pytest.raises(PointRftError, match=r"text-only template, replace it"):
        load_model(directory)


def test_an_export_drops_stale_classes_and_sampling_defaults(family_model, tmp_path):
    directory = shutil.copytree(family_model, tmp_path / "model")
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        update_json(directory / name, {"image_processor_type": "Qwen2_5_VLImageProcessor"})
    sampling = {"do_sample": True, "repetition_penalty": 1.05, "top_k": 1}
    update_json(directory / "generation_config.json", sampling)
    export = export_settings(directory, tmp_path / "export", {"system": "Be brief.", "max_pixels": 10_000})
    assert not any("Qwen2_5_VLImageProcessor" in file.read_text() for file in export.iterdir())

    renderer, processor = (
        PretrainedModelFiles.open(export).load_renderer(),
        AutoProcessor.from_pretrained(export),
    )
    image = write_noise_image(tmp_path / "a.png", 300, 200)
    content = [{"type": "image", "image": Image.open(image)}, {"type": "text", "text": "Why?"}]
    (token_ids,) = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True
    )
    assert list(token_ids) == renderer.render_prompt(Example("", (image,), "Why?"), {}).token_ids
    generation = GenerationConfig.from_pretrained(export)
    assert not (generation.do_sample or generation.repetition_penalty or generation.top_k)
    assert generation.eos_token_id == processor.tokenizer.convert_tokens_to_ids(
        ["<|im_end|>", "<|endoftext|>"]
    )
    assert processor.image_token_id in generation.suppress_tokens


def test_a_version_1_style_loads_and_a_future_one_is_refused(tmp_path):
    stored = ROOT / "tests" / "fixtures" / "v1" / "rft" / "best"
    values, style = (
        json.loads((stored / "pointrft.json").read_text()),
        PretrainedModelFiles.open(stored).style,
    )
    assert values.pop("format_version") == 1 and values.items() <= style.model_dump().items()
    export = export_settings(stored, tmp_path / "export")
    assert json.loads((export / "pointrft.json").read_text())["format_version"] == 2
    assert PretrainedModelFiles.open(export).style == style
    update_json(export / "pointrft.json", {"format_version": 3})
    with pytest.raises(PointRftError, match="format version 3"):
        PretrainedModelFiles.open(export)


def test_the_template_fingerprint_follows_the_template_but_not_an_exports_preamble(directory, tmp_path):
    fingerprint = PretrainedModelFiles.open(directory).compute_template_fingerprint()
    export = export_settings(directory, tmp_path / "export")
    assert PretrainedModelFiles.open(export).compute_template_fingerprint() == fingerprint
    with (export / "chat_template.jinja").open("a") as stream:
        stream.write("<think>")
    assert PretrainedModelFiles.open(export).compute_template_fingerprint() != fingerprint


def test_the_weights_fingerprint_changes_with_any_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(weights_module, "_HASH_RANGE_BYTES", 1 << 19)
    monkeypatch.setattr(weights_module, "_HASH_BLOCK_BYTES", 1 << 16)
    write_weights([(name, torch.zeros(400_000)) for name in "ab"], tmp_path, file_bytes=1)
    files, generator = sorted(tmp_path.glob("*.safetensors")), random.Random(0)
    fingerprints = {compute_weights_fingerprint(tmp_path), compute_weights_fingerprint(tmp_path)}
    assert (len(files), len(fingerprints)) == (2, 1)
    for file in files:
        content = bytearray(file.read_bytes())
        for index in (0, (1 << 19) - 1, 1 << 19, -1, *generator.sample(range(len(content)), 8)):
            content[index] ^= 1
            file.write_bytes(content)
            fingerprint = compute_weights_fingerprint(tmp_path)
            assert fingerprint not in fingerprints
            fingerprints.add(fingerprint)
