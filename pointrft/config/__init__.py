"""Every setting of a training run, with its default and its description."""

from .base import Section, UserPath
from .data import DataSettings, PromptSettings
from .reward import RewardSettings
from .rollout import EngineSettings, MemorySettings, RolloutSettings
from .run import (
    CONFIG_CLASSES,
    GrpoSettings,
    GuardSettings,
    LogSettings,
    LoraSettings,
    ModelSettings,
    RftConfig,
    RftTrainSettings,
    RunConfig,
    TrainSettings,
)

__all__ = [
    "CONFIG_CLASSES",
    "DataSettings",
    "EngineSettings",
    "GrpoSettings",
    "GuardSettings",
    "LogSettings",
    "LoraSettings",
    "MemorySettings",
    "ModelSettings",
    "PromptSettings",
    "RewardSettings",
    "RftConfig",
    "RftTrainSettings",
    "RolloutSettings",
    "RunConfig",
    "Section",
    "TrainSettings",
    "UserPath",
]
