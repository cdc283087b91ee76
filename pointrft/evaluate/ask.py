"""Answers one question about one image."""

from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from pointrft.config import EngineSettings
from pointrft.data.images import load_image
from pointrft.data.records import Example
from pointrft.distributed.context import DistributedContext
from pointrft.distributed.cuda import check_cuda_works
from pointrft.grounding.drawing import draw_points
from pointrft.grounding.steps import ReasoningStep, read_steps
from pointrft.processing.validation import render_validated_prompt
from pointrft.rollout.prediction import generate_predictions
from pointrft.utils.errors import PointRftError

from .settings import EvalSettings, Mode
from .standalone import open_inference_engine, open_model


class AskResult(NamedTuple):
    steps: list[ReasoningStep]
    answer: str | None
    text: str  # the whole response, with its points in raw pixels
    image: Image.Image  # with each point marked by its step's number
    truncated: bool


def ask(
    model: str | Path,
    image: str | Path,
    question: str,
    max_response_tokens: int = EvalSettings.max_response_tokens,
    dtype: str = "auto",
) -> AskResult:
    """Loads the model for this one question, and decodes greedily."""
    if not question.strip():
        raise PointRftError("the question is empty")
    example = Example("the question", (Path(image),), question)
    check_cuda_works()
    model_files = open_model(str(model), Mode.SAVED, {})
    renderer = model_files.load_renderer()
    prompt = render_validated_prompt(example, renderer, EvalSettings.max_prompt_tokens, {})
    # No process group is initialized, since the caller may have its own.
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    distributed = DistributedContext(0, 1, 0, 1, device)
    settings = EngineSettings(engine="builtin", max_batch=1)
    max_model_len = len(prompt.token_ids) + max_response_tokens
    with open_inference_engine(model_files, renderer, settings, dtype, max_model_len, distributed) as engine:
        (prediction,) = generate_predictions(engine, renderer, [example], max_response_tokens)
    steps, response = read_steps(prediction.raw_text, prediction.answer_format), prediction.response
    marked_image = draw_points(load_image(Path(image)), [step.tag for step in steps if step.tag])
    return AskResult(steps, response.answer, prediction.raw_text, marked_image, response.truncated)
