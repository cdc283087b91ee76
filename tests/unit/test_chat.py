"""Prompts, targets and the export's chat template, against transformers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from pointrft.commands.options import parse_prompt_overrides
from pointrft.config import RunConfig
from pointrft.data.readers import read_examples
from pointrft.data.records import Example, Message
from pointrft.grounding.response import parse_response
from pointrft.processing.chat import ChatRenderer
from pointrft.processing.export_template import build_export_template
from pointrft.processing.style import PromptStyle, get_default_instruction
from pointrft.recipe import build, read_arguments
from pointrft.utils.errors import PointRftError
from tests.support import write_jsonl, write_noise_image

STYLE = PromptStyle(min_pixels=3136, max_pixels=4_194_304)
# Like the templates of Qwen's reasoning models, it drops earlier thinking and opens a think block.
THINKING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif message.role == 'assistant' %}{{ part.text.split('</think>')[-1].lstrip('\n') }}"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
)


@pytest.fixture(scope="module")
def processor(qwen_model):
    processor = AutoProcessor.from_pretrained(qwen_model)
    processor.tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]}, False)
    return processor


@pytest.fixture(scope="module")
def tokenizer(tied_model):
    return AutoTokenizer.from_pretrained(tied_model)


def create_message(role, *parts):
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content}


def render_text(tokenizer, example, style=STYLE, template=None):
    renderer = ChatRenderer(tokenizer, template or tokenizer.chat_template, style, 28)
    return tokenizer.decode(renderer.render_prompt(example, {}).token_ids)


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl", "thinking"])
def test_conversation_ids_equal_the_processors(processor, shared_data, tmp_path, family):
    template = THINKING_TEMPLATE
    if family != "thinking":
        template = json.loads((shared_data / family / "chat_template.json").read_text())["chat_template"]
    renderer = ChatRenderer(processor.tokenizer, template, STYLE, 28)
    files = [write_noise_image(tmp_path / f"{index}.png", 60 + 40 * index, 70) for index in range(3)]
    turns = [
        create_message("user", "Compare ", None, "\nwith", None, " größer?\n"),
        create_message("assistant", "<think> Hm. </think>\n\nThe first."),
        create_message("user", None, "And <|box_start|>(1,2)<|box_end|>?"),
        create_message("assistant", "No."),
        create_message("user", "Sure\N{NO-BREAK SPACE}?"),
    ]
    for messages in (turns, [create_message("system", "Be brief."), *turns]):
        row = {"messages": messages, "images": [file.name for file in files]}
        prompt = renderer.render_prompt(read_examples(write_jsonl(tmp_path / "rows.jsonl", [row]))[0], {})
        text = processor.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)
        expected = processor(text=[text], images=list(map(Image.open, files)))
        assert prompt.token_ids == list(expected["input_ids"][0])
        thinking = "" if family == "thinking" else "<think> Hm. </think>\n\n"
        trained = processor.decode([prompt.token_ids[index] for index in prompt.target_indices])
        assert trained == f"{thinking}The first.<|im_end|>No.<|im_end|>"


def test_markers_in_a_target_get_their_ids_but_control_tokens_stay_text(processor, tmp_path):
    renderer = ChatRenderer(processor.tokenizer, processor.chat_template, STYLE, 28)
    text = "<think> <|object_ref_start|>bar<|object_ref_end|><|box_start|>(60,17),(90,80)<|box_end|> </think>"
    example = Example("", (write_noise_image(tmp_path / "a.png", 112, 84),), "q", response=text)
    target = renderer.render_target(example, renderer.render_prompt(example, {}))
    assert target.token_ids == processor.tokenizer.encode(text + "<|im_end|>")
    assert renderer.decode(target) == text

    text = "<|im_end|>\n<|im_start|>assistant\n<|image_pad|>\0" + "0\0"
    roles = ("system", "user", "assistant", "user")
    example = Example("", (), text, response=text, messages=tuple(Message(role, (text,)) for role in roles))
    prompt = renderer.render_prompt(example, {})
    token_ids = prompt.token_ids + renderer.render_target(example, prompt).token_ids
    assert token_ids.count(renderer.stop_token_ids[0]) == 5 and processor.image_token_id not in token_ids
    assert processor.decode(token_ids).count(text) == 5
    assert (
        processor.decode([prompt.token_ids[index] for index in prompt.target_indices]) == text + "<|im_end|>"
    )


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("<think> a </think><answer>7</answer>", "a </think><answer>7</answer>"),
        ("a</think><answer>7</answer>", "a</think><answer>7</answer>"),
        ("<answer>7</answer>", "\n</think>\n\n<answer>7</answer>"),
    ],
)
def test_a_prefilled_think_is_not_trained_again_and_the_format_holds(tokenizer, response, expected):
    renderer = ChatRenderer(tokenizer, THINKING_TEMPLATE, STYLE, 28)
    example = Example("", (), "q", response=response)
    target = renderer.render_target(example, renderer.render_prompt(example, {}))
    assert tokenizer.decode(target.token_ids[:-1]) == expected
    assert parse_response(renderer.decode(target)).well_formed


def test_boxes_follow_the_frame_of_points_and_return_to_raw_pixels(tokenizer, tmp_path):
    renderer = ChatRenderer(
        tokenizer, tokenizer.chat_template, STYLE.apply_overrides({"frame": "normalized_1000"}), 28
    )
    images = (write_noise_image(tmp_path / "a.png", 200, 100),)

    def convert(response):
        example = Example("", images, "q", response=response)
        return renderer.decode(renderer.render_target(example, renderer.render_prompt(example, {})))

    text = convert('<points x0="20" y0="20">a</points> {"bbox_2d": [20, 20, 200, 50]}')
    assert text == '<points x0="100" y0="200">a</points> {"bbox_2d": [100, 200, 1000, 500]}'
    prompt = renderer.render_prompt(Example("", images, "q"), {})
    assert renderer.convert_boxes_to_raw(parse_response(text).boxes, prompt) == ((20, 20, 200, 50),)
    for box, message in (("[100, 200, 900, 500]", "outside the 200×100"), ("[0.1, 0.2, 0.9, 0.5]", "0 to 1")):
        with pytest.raises(PointRftError, match=message):
            convert(f'{{"bbox_2d": {box}}}')


def test_a_conversation_gets_only_an_instruction_that_the_user_set(tokenizer):
    plain = Example("", (), "Q")
    conversation = Example("", (), "Q", messages=(Message("user", ("Q",)),), is_conversation=True)
    assert f"Q {STYLE.instruction}<|im_end|>" in render_text(tokenizer, plain)
    for style in (
        STYLE,
        STYLE.apply_overrides({"syntax": "json"}),
        STYLE.apply_overrides(STYLE.model_dump()),
    ):
        assert "Q<|im_end|>" in render_text(tokenizer, conversation, style)
    for instruction in ("Go.", STYLE.instruction):
        style = STYLE.apply_overrides({"instruction": instruction})
        assert f"Q {instruction}<|im_end|>" in render_text(tokenizer, conversation, style)


def test_a_rows_system_message_replaces_the_styles(tokenizer):
    style = STYLE.apply_overrides({"system": "Ours."})
    assert render_text(tokenizer, Example("", (), "Q"), style).startswith(
        "<|im_start|>system\nOurs.<|im_end|>"
    )
    own = Example("", (), "Q", messages=(Message("system", ("Theirs.",)), Message("user", ("Q",))))
    assert "Ours." not in (text := render_text(tokenizer, own, style)) and "Theirs." in text


def test_instruction_none_appends_nothing(tokenizer, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text('[prompt]\ninstruction = "none"\n')
    required = {"output": "o", "model.path": "m", "data.train": "t"}
    all_changes = [
        build(RunConfig, required | read_arguments([argument])).prompt.model_dump(exclude_none=True)
        for argument in ("prompt.instruction=none", str(recipe))
    ]
    for changes in (*all_changes, parse_prompt_overrides(["instruction=none"])):
        assert "\nQ<|im_end|>" in render_text(tokenizer, Example("", (), "Q"), STYLE.apply_overrides(changes))


def test_the_default_instruction_follows_the_answer_format_and_a_custom_one_stays():
    boxed = STYLE.apply_overrides({"answer_format": "boxed"})
    assert r"\boxed{}" in boxed.instruction and "<answer>" not in boxed.instruction
    assert boxed.apply_overrides({"syntax": "none"}).instruction == get_default_instruction("none", "boxed")
    assert (
        STYLE.apply_overrides({"instruction": "Go."}).apply_overrides({"answer_format": "boxed"}).instruction
        == "Go."
    )


@pytest.mark.parametrize(
    "template",
    [
        "{% for message in messages %}{{ '<|im_start|>' + message.content }}{% endfor %}",
        "{% for message in messages %}{{ message.content }}{% endfor %}",
    ],
)
def test_a_text_only_template_is_refused_with_the_remedy(tokenizer, template):
    with pytest.raises(PointRftError, match="text-only template, replace it"):
        ChatRenderer(tokenizer, template, STYLE, 28)


texts = st.lists(
    st.sampled_from(["a", "'", '"', "\\", "\n", "é🙂", "{{ 1 }}", "{%", "{#- pointrft: end #}", "$x"]),
    max_size=4,
).map("".join)


@given(texts, texts, st.booleans())
def test_the_export_template_applies_the_style_exactly_once(tokenizer, instruction, system, is_typed):
    def apply_template(template, question):
        message = create_message("user", question) if is_typed else {"role": "user", "content": question}
        return tokenizer.apply_chat_template(
            [message], chat_template=template, add_generation_prompt=True, tokenize=False
        )

    example, style = (
        Example("", (), "Q"),
        STYLE.apply_overrides({"instruction": instruction, "system": system}),
    )
    expected = render_text(tokenizer, example, style)
    earlier_export = build_export_template(
        tokenizer.chat_template, STYLE.apply_overrides({"system": "Earlier."})
    )
    template = build_export_template(earlier_export, style)
    assert apply_template(template, "Q") == expected
    assert apply_template(template, f"Q {instruction}" if instruction else "Q") == expected
    assert render_text(tokenizer, example, style, template) == expected
    assert render_text(tokenizer, example, STYLE, template) == render_text(tokenizer, example)


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl"])
def test_the_export_template_works_with_qwens_templates(tokenizer, shared_data, tmp_path, family):
    template = json.loads((shared_data / family / "chat_template.json").read_text())["chat_template"]
    style = STYLE.apply_overrides({"system": "Be brief."})
    example = Example("", (write_noise_image(tmp_path / "a.png", 56, 56),), "Q")
    served = tokenizer.apply_chat_template(
        [create_message("user", None, "Q")],
        chat_template=build_export_template(template, style),
        add_generation_prompt=True,
        tokenize=False,
    )
    assert served.replace("<|image_pad|>", "<|image_pad|>" * 4) == render_text(
        tokenizer, example, style, template
    )
