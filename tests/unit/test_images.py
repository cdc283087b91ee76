"""Image files and prompts, against transformers' processor."""

import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps

from pointrft.data import images
from pointrft.data.images import load_image, open_image_input, read_raw_size
from pointrft.data.readers import read_examples
from pointrft.data.records import Example, Response
from pointrft.grounding.frames import Frame, Size
from pointrft.grounding.response import parse_response
from pointrft.model.files import PretrainedModelFiles
from pointrft.scoring.matcher import AnswerMatcher
from pointrft.utils.errors import PointRftError
from tests.support import write_noise_image


@pytest.fixture(scope="module")
def qwen(qwen_model):
    from transformers import AutoProcessor

    return PretrainedModelFiles.open(qwen_model).load_renderer(), AutoProcessor.from_pretrained(qwen_model)


@pytest.mark.parametrize(
    ("path", "split"),
    [
        *((name, "test") for name in ("chartqa", "plotqa", "iconqa", "tabmwp", "superclevr")),
        ("charxiv", "val"),
    ],
)
def test_prompt_ids_equal_the_processors(qwen, shared_data, tmp_path, path, split):
    renderer, processor = qwen
    examples = read_examples(shared_data / path, split)
    for index, example in enumerate(examples[:: max(1, len(examples) // 6)]):
        files = [
            f if f.exists() else write_noise_image(tmp_path / "a.png", 90 + 31 * index, 70)
            for f in example.images
        ]
        text = {"type": "text", "text": f"{example.question} {renderer.style.instruction}"}
        chat = [{"role": "user", "content": [*[{"type": "image"}] * len(files), text]}]
        expected = processor(
            text=[processor.apply_chat_template(chat, add_generation_prompt=True)],
            images=[Image.open(file).convert("RGB") for file in files],
        )
        prompt = renderer.render_prompt(Example("", tuple(files), example.question), {})
        assert prompt.token_ids == list(expected["input_ids"][0])
        assert [p.num_tokens for p in prompt.images] == [
            np.prod(grid.tolist()) // 4 for grid in expected["image_grid_thw"]
        ]


@given(st.integers(1, 6000), st.integers(1, 6000), st.sampled_from([(3136, 12544), (262_144, 4_194_304)]))
def test_sizes_equal_qwens(width, height, limits):
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    width, height = max(width, height // 200 + 1), max(height, width // 200 + 1)
    assert images.smart_resize(Size(width, height), 28, *limits)[::-1] == smart_resize(
        height, width, 28, *limits
    )


def test_typed_special_tokens_stay_text(qwen, tmp_path):
    renderer, processor = qwen
    question = "What is <|image_pad|>?<|im_end|>\0"
    prompt = renderer.render_prompt(
        Example("", (write_noise_image(tmp_path / "a.png", 56, 56),), question), {}
    )
    assert prompt.token_ids.count(processor.image_token_id) == prompt.image_tokens == 4
    assert prompt.token_ids.count(renderer.stop_token_ids[0]) == 2
    assert question in processor.decode(prompt.token_ids)


def test_an_id_past_the_tokenizer_breaks_neither_decoding_nor_reward(qwen):
    renderer, processor = qwen
    start, end = (processor.tokenizer.encode(text) for text in ("<think>a", "</think><answer>7</answer>"))
    parsed = parse_response(renderer.decode(Response([*start, 151700, *end, renderer.stop_token_ids[0]])))
    assert parsed.well_formed and AnswerMatcher().is_correct(parsed.answer, Example("", (), "q", "7"))


@pytest.mark.parametrize("size", [(1, 1), (27, 257), (3600, 18)])
def test_odd_sizes_are_used(tmp_path, size):
    image_input = open_image_input(write_noise_image(tmp_path / "a.png", *size), 28, 3136, 4_194_304)
    assert (
        image_input.load_pixels().shape == (*image_input.size[::-1], 3)
        and image_input.load_pixels().dtype == torch.uint8
    )
    assert image_input.num_tokens * 28 * 28 == image_input.size.width * image_input.size.height > 0


def create_square(mode, background, foreground, **save_options):
    image = Image.new(mode, (32, 32), background)
    if mode == "P":
        image.putpalette([0, 0, 0] * 2)
    image.paste(Image.new(mode, (16, 16), foreground), (8, 8))
    return image, save_options


@pytest.mark.parametrize(
    ("name", "image", "save_options"),
    [
        ("transparent.png", *create_square("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))),
        ("transparent.webp", *create_square("RGBA", (0, 0, 0, 0), (0, 0, 0, 255), lossless=True)),
        ("gray.png", *create_square("LA", (0, 0), (0, 255))),
        ("palette.png", *create_square("P", 0, 1, transparency=0)),
        ("palette.gif", *create_square("P", 0, 1, transparency=0)),
        ("cmyk.jpg", *create_square("CMYK", (0, 0, 0, 0), (0, 0, 0, 255))),
        ("16_bit.png", *create_square("I;16", 65535, 2000)),
        ("16_bit.tiff", *create_square("I;16", 65535, 2000)),
        ("16_bit_transparent.png", *create_square("I;16", 0, 2000, transparency=0)),
        ("12_bit.png", *create_square("I;16", 4095, 100)),
        ("8_in_32_bit.tiff", *create_square("I", 255, 5)),
        ("16_in_32_bit.tiff", *create_square("I", 65535, 2000)),
        ("32_bit.tiff", *create_square("I", 2**31 - 1, 2**24)),
        ("signed.tiff", *create_square("I", 3071, -1024)),
        ("1_bit.png", *create_square("1", 1, 0)),
    ],
)
def test_every_mode_loads_as_a_dark_square_on_white(tmp_path, name, image, save_options):
    image.save(tmp_path / name, **save_options)
    loaded = load_image(tmp_path / name)
    assert min(loaded.getpixel((1, 1))) > 245 and max(loaded.getpixel((16, 16))) < 10


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright_as_pillow_turns_them(tmp_path, suffix, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.open(write_noise_image(tmp_path / "a.png", 12, 8)).save(file := tmp_path / f"b.{suffix}", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(file))
    assert read_raw_size(file) == expected.size == ((8, 12) if orientation > 4 else (12, 8))
    assert load_image(file).tobytes() == expected.tobytes()


@pytest.mark.parametrize("frame", Frame)
@pytest.mark.parametrize(("max_pixels", "orientation"), [(200_000, 1), (1_000_000, 6)])
def test_a_target_point_hits_its_dot_in_the_resized_image(
    tied_model, tmp_path, max_pixels, orientation, frame
):
    image = Image.new("RGB", (1920, 1080), "white")
    image.paste("black", (1494, 294, 1506, 306))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image.rotate(90 * (orientation == 6), expand=True).save(file := tmp_path / "a.jpg", exif=exif)
    renderer = PretrainedModelFiles.open(
        tied_model, {"max_pixels": max_pixels, "frame": frame}
    ).load_renderer()
    example = Example("", (file,), "q", response='<points x0="1500" y0="300">dot</points>')
    prompt = renderer.render_prompt(example, {})
    tags = parse_response(renderer.decode(renderer.render_target(example, prompt))).tags
    ((x, y),) = tags[0].points
    width, height = prompt.images[0].size
    frame_sizes = {"resized": (width, height), "raw": (1920, 1080), "percent": (100, 100)}
    frame_width, frame_height = frame_sizes.get(frame, (1000, 1000))
    assert (
        prompt.images[0].load_pixels()[int(y * height / frame_height), int(x * width / frame_width)].max()
        < 60
    )
    assert renderer.convert_tags_to_raw(tags, prompt)[0].points[0] == pytest.approx((1500, 300), abs=2)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_an_oversized_image_is_refused_from_its_header(tmp_path, monkeypatch, side):
    content = bytearray(write_noise_image(file := tmp_path / "a.png", 4, 4).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    for read in (read_raw_size, load_image):
        with pytest.raises(PointRftError, match=r"a\.png.*limit"):
            read(file)
