"""SFT on conversations, from the data file to the gradients, against transformers alone."""

import pytest
import torch
from PIL import Image
from torch.distributed.tensor import DTensor
from transformers import AutoModelForImageTextToText, AutoProcessor

from pointrft.config import RunConfig
from pointrft.recipe import build
from pointrft.train.engine import TrainEngine
from pointrft.train.run import train
from tests.support import compute_relative_error, write_jsonl, write_noise_image

IGNORED_LABEL = -100
IMAGE_SIZES = {"wide.png": (170, 60), "tall.png": (56, 140)}
# Each row's images, and its turns as (role, parts). None is an image.
CONVERSATIONS = [
    (
        ["wide.png", "tall.png", "wide.png"],
        [
            ("system", ["Be brief."]),
            ("user", ["Compare ", None, " with ", None, "."]),
            ("assistant", ["The first is wider."]),
            ("user", ["Why?"]),
            ("assistant", ["It has more columns."]),
            ("user", [None, "\nAnd this?"]),
            ("assistant", ["The same."]),
        ],
    ),
    ([], [("user", ["Hello"]), ("assistant", ["Hi"]), ("user", ["2 + 5?"]), ("assistant", ["7"])]),
    (["tall.png"], [("system", ["Count."]), ("user", ["How many? ", None]), ("assistant", ["Twelve."])]),
]


def format_messages(turns):
    return [
        {
            "role": role,
            "content": [{"type": "text", "text": part} if part else {"type": "image"} for part in parts],
        }
        for role, parts in turns
    ]


def compute_expected_loss(model, processor, directory):
    """The mean over every assistant turn's tokens, with its end token."""
    loss_sum, token_count = 0, 0
    header_id, end_id = processor.tokenizer.convert_tokens_to_ids(["assistant\n", "<|im_end|>"])
    for names, turns in CONVERSATIONS:
        images = [Image.open(directory / name) for name in names] or None
        text = processor.apply_chat_template(format_messages(turns))
        inputs = processor(text=[text], images=images, return_tensors="pt")
        labels, is_target = inputs["input_ids"].clone(), False
        for index, token_id in enumerate(inputs["input_ids"][0].tolist()):
            if not is_target:
                labels[0, index] = IGNORED_LABEL
            is_target = token_id == header_id or (is_target and token_id != end_id)
        count = (labels != IGNORED_LABEL).sum()
        model.model.rope_deltas = None
        loss_sum += model(**inputs, labels=labels, use_cache=False).loss * count
        token_count += count
    return loss_sum / token_count


def test_loss_and_gradients_equal_transformers(family_model, tmp_path, monkeypatch):
    for seed, (name, size) in enumerate(IMAGE_SIZES.items()):
        write_noise_image(tmp_path / name, *size, seed)
    rows = [{"images": names, "messages": format_messages(turns)} for names, turns in CONVERSATIONS]
    gradients, step = {}, TrainEngine.step

    def record_gradients(engine, *arguments):
        for name, parameter in engine.trained.items():
            gradient = parameter.grad
            gradients[name] = (gradient.full_tensor() if isinstance(gradient, DTensor) else gradient).clone()
        return step(engine, *arguments)

    monkeypatch.setattr(TrainEngine, "step", record_gradients)
    settings = {
        "output": tmp_path / "run",
        "model.path": str(family_model),
        "data.train": write_jsonl(tmp_path / "rows.jsonl", rows),
        "train.steps": 1,
        "train.batch_size": len(rows),
    }
    (metrics,) = train(build(RunConfig, settings))

    model = AutoModelForImageTextToText.from_pretrained(family_model, dtype=torch.float32)
    loss = compute_expected_loss(model, AutoProcessor.from_pretrained(family_model), tmp_path)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = {
        name.replace("model.language_model.", "model.").replace("model.visual.", "visual."): parameter.grad
        for name, parameter in model.named_parameters()
    }
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert compute_relative_error(gradient, expected[name]) < 1e-4, name
