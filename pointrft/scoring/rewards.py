"""Rewards: named, weighted functions of a sampled response and its row."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from pointrft.config.reward import RewardSettings
from pointrft.data.records import Example
from pointrft.utils.errors import PointRftError

from .custom_rewards import CustomReward, load_custom_rewards
from .matcher import AnswerMatcher
from .regions import compute_point_precision, compute_region_recall
from .responses import SampledResponse
from .reward_signatures import RewardBatch


class Reward(NamedTuple):
    """A built-in reward."""

    name: str
    weight: float
    function: Callable[[SampledResponse, Example], float]


class RewardSet:
    def __init__(
        self, builtin: Sequence[Reward], custom: Sequence[CustomReward] = (), max_steps: int = 0
    ) -> None:
        self._builtin, self._custom, self._max_steps = builtin, custom, max_steps
        self._is_conversational = True

    def check_examples(self, examples: Sequence[Example]) -> None:
        """Raises if the rewards cannot score this data set. Call it before the weights load."""
        weights = {reward.name: reward.weight for reward in self._builtin}
        if weights.get("grounding") and not any(example.regions for example in examples):
            raise PointRftError("reward.grounding needs rows with `regions`, and data.train has none")
        if weights.get("accuracy") and (unlabeled := next((row for row in examples if not row.answer), None)):
            raise PointRftError(
                f"{unlabeled.source}: the accuracy reward needs a text label. "
                "Set reward.accuracy=0 to score such rows with reward.custom alone."
            )
        self._is_conversational = any(example.images or example.messages for example in examples)
        one_per_layout = list({tuple(example.columns): example for example in examples}.values())
        for reward in self._custom:
            for example in one_per_layout:
                reward.check_signature([example])

    def compute_rewards(
        self, responses: Sequence[SampledResponse], examples: Sequence[Example], step: int = 0
    ) -> list[dict[str, float]]:
        """For each response, the weighted total as `reward` and each unweighted part as `reward/NAME`.

        `examples` has one entry per response. A custom reward's parts may differ between responses.
        """
        results = []
        for response, example in zip(responses, examples, strict=True):
            values = [(reward, float(reward.function(response, example))) for reward in self._builtin]
            terms = [reward.weight * value for reward, value in values]
            results.append((terms, {f"reward/{reward.name}": value for reward, value in values}))
        batch = RewardBatch(responses, examples, step, self._max_steps, self._is_conversational, {})
        for reward in self._custom if responses else ():
            for (terms, parts), score in zip(results, reward.compute_scores(batch), strict=True):
                if score.value is not None:
                    terms.append(reward.weight * score.value)
                    parts[f"reward/{reward.name}"] = score.value
                parts |= {f"reward/{reward.name}/{name}": value for name, value in score.parts.items()}
        return [{"reward": float(sum(terms)), **parts} for terms, parts in results]

    def close(self) -> None:
        for reward in self._custom:
            reward.close()


def load_rewards(settings: RewardSettings, max_response_tokens: int, max_steps: int = 0) -> RewardSet:
    """Imports the custom rewards and checks their signatures."""
    matcher = AnswerMatcher.from_settings(settings)

    def compute_overlong_penalty(response: SampledResponse, _: Example) -> float:
        """DAPO's penalty: from 0 to -1 over the last `overlong_tokens` before `max_response_tokens`."""
        excess = response.tokens - (max_response_tokens - settings.overlong_tokens)
        return -max(0, excess) / settings.overlong_tokens

    optional = (
        Reward("grounding", settings.grounding, _compute_grounding_reward),
        Reward("overlong", settings.overlong, compute_overlong_penalty),
    )
    builtin = [
        Reward("format", settings.format, lambda response, _: response.well_formed),
        Reward("accuracy", settings.accuracy, lambda response, row: matcher.is_correct(response.answer, row)),
        *(reward for reward in optional if reward.weight),
    ]
    return RewardSet(builtin, load_custom_rewards(settings), max_steps)


def is_reward_key(key: str) -> bool:
    return key.partition("/")[0] == "reward"


def average_metrics(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each key over the rows that have it."""
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: statistics.fmean(values) for name, values in columns.items()}


def _compute_grounding_reward(response: SampledResponse, example: Example) -> float:
    """Precision times recall, so that neither a single point nor many scattered points earn the maximum."""
    points, regions = response.points, example.regions
    return compute_point_precision(points, regions) * compute_region_recall(points, regions)
