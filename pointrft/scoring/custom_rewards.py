"""A user's reward function: loading it, checking its signature, and checking what it returns."""

import inspect
import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple

from pointrft.config.reward import RewardSettings
from pointrft.data.records import Example
from pointrft.utils.errors import PointRftError

from .responses import SampledResponse
from .reward_calls import RewardCall, RewardCaller
from .reward_signatures import Arguments, RewardBatch, select_convention
from .reward_sources import RewardSpec, import_reward_module, parse_reward_spec

# Parameter names that show a function to be written for another trainer.
_TRAINER_BY_PARAMETER = {
    **dict.fromkeys(("reward_input", "reward_inputs", "ground_truth", "ground_truths"), "easyr1"),
    **dict.fromkeys(("solution_str", "solution_strs", "data_source"), "verl"),
    **dict.fromkeys(("completions", "completion_ids"), "trl"),
}
_SECRET_NAME = re.compile(r"api_?key|secret|password|(?:access|auth|api|hf)_?token", re.IGNORECASE)


class Score(NamedTuple):
    value: float | None  # None if a TRL function does not apply to the row
    parts: dict[str, float]


class CustomReward:
    def __init__(
        self,
        name: str,
        spec: RewardSpec,
        module: ModuleType,
        settings: RewardSettings,
        kwargs: Mapping[str, Any],
    ) -> None:
        function = getattr(module, spec.function_name, None)
        if not callable(function):
            raise PointRftError(f"cannot import the reward {name}: {spec.location} has no such function")
        self.name, self.weight, self._trainer = name, spec.weight, spec.trainer
        self._signature = inspect.signature(function)
        self._convention = select_convention(spec.trainer, function, module)
        self._caller = RewardCaller(name, function, settings)
        self.kwargs = self._filter_kwargs(kwargs)
        # The arguments of a TRL function depend on the data's columns.
        self.check_signature([Example("", (), "")], allow_missing=spec.trainer == "trl")

    def check_signature(self, examples: Sequence[Example], allow_missing: bool = False) -> None:
        """Binds the arguments without calling the function, since a call may be slow or billed."""
        parameters = self._signature.parameters
        trainers = [
            _TRAINER_BY_PARAMETER[name] for name in list(parameters)[:2] if name in _TRAINER_BY_PARAMETER
        ]
        responses = [SampledResponse(None, None, (), False, "", 0)] * len(examples)
        args, kwargs = self._build_arguments(RewardBatch(responses, examples, 0, 0, True, {}))
        try:
            (self._signature.bind_partial if allow_missing else self._signature.bind)(*args, **kwargs)
            if trainers and not self._trainer:
                raise TypeError("the parameter names are those of another trainer")
        except TypeError as error:
            advice = "Pass other arguments with reward.custom_kwargs."
            if trainers and self._trainer not in trainers:
                advice = f"If it was written for {trainers[0]}, end the entry with @{trainers[0]}."
            elif not self._trainer:
                advice += " For another trainer's function, end the entry with @easyr1, @verl or @trl."
            raise PointRftError(
                f"the reward {self.name!r} has the wrong signature: it takes ({', '.join(parameters)}), "
                f"and is called with {self._convention.description}: {error}. {advice}"
            ) from None

    def compute_scores(self, batch: RewardBatch) -> list[Score]:
        batch, count = batch._replace(logged_metrics={}), len(batch.responses)
        sources = [example.source for example in batch.examples]
        if self._convention.is_batched:
            source = f"the batch that starts at {sources[0]}"
            (values,) = self._caller.call_all([RewardCall(source, *self._build_arguments(batch), count)])
            values = values.tolist() if hasattr(values, "tolist") else values
            if not isinstance(values, list | tuple) or len(values) != count:
                raise PointRftError(
                    f"{source}: the reward {self.name!r} returned {reprlib.repr(values)}, "
                    f"and not a list of {count} scores"
                )
        else:
            singles = (
                batch._replace(responses=[response], examples=[example])
                for response, example in zip(batch.responses, batch.examples, strict=True)
            )
            values = self._caller.call_all(
                [RewardCall(one.examples[0].source, *self._build_arguments(one)) for one in singles]
            )
        scores = [self._parse_score(value, source) for value, source in zip(values, sources, strict=True)]
        for name, logged in batch.logged_metrics.items():
            column = logged if isinstance(logged, list) else [logged] * count
            for score, value in zip(scores, map(_convert_to_float, column), strict=False):
                score.parts.update({} if value is None else {name: value})
        return scores

    def close(self) -> None:
        self._caller.close()

    def _build_arguments(self, batch: RewardBatch) -> Arguments:
        args, kwargs = self._convention.build_arguments(batch)
        return args, self._filter_kwargs(kwargs) | self.kwargs

    def _filter_kwargs(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        parameters = self._signature.parameters
        accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in kwargs.items() if accepts_any or name in parameters}

    def _parse_score(self, returned: object, source: str) -> Score:
        if returned is None and self._trainer == "trl":
            return Score(None, {})
        total, parts, total_key = _convert_to_float(returned), {}, self._convention.total_key
        if isinstance(returned, Mapping):
            # verl's dicts also hold text, such as the extracted answer.
            numbers = {str(name): _convert_to_float(value) for name, value in returned.items()}
            parts = {name: value for name, value in numbers.items() if value is not None}
            total = parts.pop(total_key, None)
            if not self._trainer and total_key not in returned and 0 < len(parts) == len(returned):
                total = sum(parts.values())
        if total is None:
            raise PointRftError(
                f"{source}: the reward {self.name!r} returned {reprlib.repr(returned)}, "
                f"and not a finite number or a dict with one under {total_key!r}"
            )
        return Score(total, parts)


def load_custom_rewards(settings: RewardSettings) -> list[CustomReward]:
    specs, kwargs = list(map(parse_reward_spec, settings.custom)), _parse_kwargs(settings.custom_kwargs)
    modules = {spec.location: spec for spec in specs}
    imported = {location: import_reward_module(spec) for location, spec in modules.items()}
    name_counts = Counter(spec.name for spec in specs)
    rewards = [
        CustomReward(
            spec.name if name_counts[spec.name] == 1 else f"{spec.location}:{spec.function_name}",
            spec,
            imported[spec.location],
            settings,
            kwargs,
        )
        for spec in specs
    ]
    if unused := [name for name in kwargs if not any(name in reward.kwargs for reward in rewards)]:
        raise PointRftError(f"reward.custom_kwargs: no custom reward has a parameter named {unused[0]!r}")
    return rewards


def _parse_kwargs(pairs: Sequence[str]) -> dict[str, Any]:
    kwargs = {}
    for pair in pairs:
        name, separator, text = pair.partition("=")
        if _SECRET_NAME.search(name):
            raise PointRftError(
                f"reward.custom_kwargs: {name} looks like a secret, and settings are written to the run's "
                "files, reports and trackers. Read it from an environment variable in the reward instead"
            )
        if not separator or not name.isidentifier():
            raise PointRftError(f"reward.custom_kwargs: {pair!r} does not have the form name=value")
        try:
            kwargs[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            kwargs[name] = text
    return kwargs


def _convert_to_float(value: Any) -> float | None:
    """None unless `value` is a finite number, or an array or tensor with no dimensions that holds one."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None
