"""The calling conventions of reward functions: our own, EasyR1's, verl's and TRL's."""

import copy
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from pointrft.data.records import Example

from .responses import SampledResponse

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class RewardBatch(NamedTuple):
    responses: Sequence[SampledResponse]
    examples: Sequence[Example]  # one per response
    step: int  # counted from 1; 0 outside training
    max_steps: int
    is_conversational: bool  # whether TRL would hold the data set's prompts as messages
    logged_metrics: dict[str, Any]  # filled by TRL's `log_metric`


class Convention(NamedTuple):
    description: str  # the signature, for error messages
    build_arguments: Callable[[RewardBatch], Arguments]  # for a whole batch, or for a batch of one response
    is_batched: bool = False
    total_key: str = "overall"  # in a returned dict


def select_convention(trainer: str, function: Callable[..., Any], module: ModuleType) -> Convention:
    parameters = list(inspect.signature(function).parameters.values())
    if trainer == "easyr1":
        return _select_easyr1_convention(parameters, getattr(module, "REWARD_TYPE", None))
    if trainer == "verl":
        names = [parameter.name for parameter in parameters]
        if "solution_strs" in names:
            return _VERL_BATCH
        # The modules in verl's reward_score package take the first two arguments by position.
        return _VERL_SCORER if names[1:2] == ["ground_truth"] and "data_source" not in names else _VERL
    return _TRL if trainer == "trl" else _NATIVE


def _select_easyr1_convention(parameters: Sequence[inspect.Parameter], reward_type: object) -> Convention:
    """Files from before `REWARD_TYPE` show their form in their first two parameters."""
    first, *others = parameters or [inspect.Parameter("missing", inspect.Parameter.POSITIONAL_ONLY)]
    annotation = first.annotation
    annotation = annotation if isinstance(annotation, str) else (typing.get_origin(annotation) or annotation)
    type_name = str(getattr(annotation, "__name__", annotation)).partition("[")[0].lower()
    if others and others[0].name.startswith("ground_truth"):
        is_batched = type_name in ("list", "sequence") or others[0].name.endswith("s")
        return _EASYR1_TEXT_BATCH if is_batched else _EASYR1_TEXT
    if reward_type is None:
        is_single = first.name == "reward_input" or type_name in ("dict", "rewardinput")
        reward_type = "sequential" if is_single else "batch"
    return _EASYR1 if reward_type == "sequential" else _EASYR1_BATCH


def _build_easyr1_inputs(batch: RewardBatch) -> list[dict[str, Any]]:
    return [
        {"response": response.text, "response_length": response.tokens, "ground_truth": row.ground_truth}
        for response, row in zip(batch.responses, batch.examples, strict=True)
    ]


def _build_text_arguments(batch: RewardBatch) -> Arguments:
    texts = [response.text for response in batch.responses]
    return (texts, [row.ground_truth for row in batch.examples]), {}


def _build_verl_arguments(batch: RewardBatch) -> Arguments:
    (texts, labels), _ = _build_text_arguments(batch)
    return (), {
        "data_sources": [row.columns.get("data_source", "") for row in batch.examples],
        "solution_strs": texts,
        "ground_truths": labels,
        "extra_infos": [copy.copy(row.columns.get("extra_info") or {}) for row in batch.examples],
    }


def _unbatch(build_arguments: Callable[[RewardBatch], Arguments]) -> Callable[[RewardBatch], Arguments]:
    def build_single_arguments(batch: RewardBatch) -> Arguments:
        args, kwargs = build_arguments(batch)
        return tuple(values[0] for values in args), {
            name.removesuffix("s"): values[0] for name, values in kwargs.items()
        }

    return build_single_arguments


def _build_trl_arguments(batch: RewardBatch) -> Arguments:
    rows = list(map(_get_trl_columns, batch.examples))
    prompts: list[Any] = [row.question for row in batch.examples]
    completions: list[Any] = [response.text for response in batch.responses]
    if batch.is_conversational:
        prompts = list(map(_build_trl_prompt, batch.examples))
        completions = [[{"role": "assistant", "content": text}] for text in completions]
    return (), {
        **{name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}},
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [list(response.token_ids) for response in batch.responses],
        "trainer_state": SimpleNamespace(global_step=max(0, batch.step - 1), max_steps=batch.max_steps),
        "log_metric": lambda name, value: batch.logged_metrics.update({name: value}),
        "log_extra": lambda column, values: batch.logged_metrics.update({column: list(values)}),
    }


def _build_trl_prompt(example: Example) -> list[dict[str, str]]:
    return [
        {"role": message.role, "content": "".join(part for part in message.content if isinstance(part, str))}
        for message in example.get_messages()
    ]


def _get_trl_columns(example: Example) -> Mapping[str, Any]:
    """Reading a row consumes its label and question columns, so they are passed under their usual names."""
    return {
        **dict.fromkeys(("answer", "solution", "ground_truth", "label"), example.ground_truth),
        **dict.fromkeys(("question", "problem"), example.question),
        **example.columns,
    }


_NATIVE = Convention("(response, row)", lambda batch: ((batch.responses[0], batch.examples[0]), {}))
_EASYR1 = Convention("(reward_input)", lambda batch: ((_build_easyr1_inputs(batch)[0],), {}))
_EASYR1_BATCH = Convention("(reward_inputs)", lambda batch: ((_build_easyr1_inputs(batch),), {}), True)
_EASYR1_TEXT = Convention("(predict, ground_truth)", _unbatch(_build_text_arguments))
_EASYR1_TEXT_BATCH = Convention("(predicts, ground_truths)", _build_text_arguments, True)
_VERL = Convention(
    "(data_source, solution_str, ground_truth, extra_info)", _unbatch(_build_verl_arguments), False, "score"
)
_VERL_BATCH = Convention(
    "(data_sources, solution_strs, ground_truths, extra_infos)", _build_verl_arguments, True, "score"
)
_VERL_SCORER = Convention("(solution_str, ground_truth)", _unbatch(_build_text_arguments), False, "score")
_TRL = Convention("(prompts, completions, completion_ids, **columns)", _build_trl_arguments, True)
