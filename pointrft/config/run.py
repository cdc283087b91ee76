"""The settings of a whole SFT or RFT run."""

from typing import Annotated, Literal, Self, cast

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from .base import Fraction, Section, UserPath, copy_field
from .data import DataSettings, PromptSettings
from .reward import AccuracySettings, RewardSettings
from .rollout import EngineSettings, MemorySettings, RolloutSettings

Stage = Literal["sft", "rft"]
_AdamBeta = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Section):
    path: str = Field(description="A Hugging Face directory or hub id of a supported model")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto",
        description="The compute dtype: `bfloat16` (`auto` on a GPU) or `float32` (`auto` on a CPU). "
        "Trained weights are always kept in fp32",
    )
    freeze_vision: bool = Field(default=False, description="The vision encoder gets no backward pass")


class LoraSettings(Section):
    rank: NonNegativeInt = Field(
        default=0, description="Above 0, only [adapters](training.md#lora) are trained"
    )
    alpha: PositiveFloat = Field(default=32.0, description="Adapters are scaled by alpha / rank")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class TrainSettings(Section):
    steps: PositiveInt = Field(default=500, description="The number of training steps")
    epochs: PositiveFloat | None = Field(
        default=None,
        description="Sets `train.steps` to epochs × rows / `train.batch_size`, rounded up. "
        "A later `train.steps=` argument unsets it",
    )
    batch_size: PositiveInt = Field(default=512, description="Rows in a step, over all ranks")
    lr: PositiveFloat = Field(default=5e-5, description="The peak learning rate")
    warmup_steps: NonNegativeInt = Field(default=0, description="Steps of linear warm-up")
    schedule: Literal["constant", "cosine"] = Field(
        default="constant", description="The learning rate after the warm-up: `constant` or `cosine`"
    )
    beta1: _AdamBeta = Field(default=0.9, description="AdamW's decay rate for the first moment")
    beta2: _AdamBeta = Field(default=0.999, description="AdamW's decay rate for the second moment")
    weight_decay: NonNegativeFloat = Field(
        default=0.01, description="AdamW's, applied to every trained parameter"
    )
    max_grad_norm: PositiveFloat = Field(default=1.0, description="The gradient is clipped to this norm")
    save_every: NonNegativeInt = Field(
        default=50,
        description="Steps between checkpoints; the last step is saved too. "
        "With 0, only a signal or an error saves one",
    )
    keep_checkpoints: PositiveInt = Field(default=2, description="Older checkpoints are deleted")
    val_every: PositiveInt = Field(
        default=50, description="Steps between validations; the last step is validated too"
    )
    val_at_start: bool = Field(default=False, description="Also validates the starting model, as step 0")
    best_metric: str | None = Field(
        default=None,
        description="The [validation metric](training.md#validation) that `best/` maximizes. "
        "Unset, it is `val/reward` with a custom reward and otherwise `val/accuracy`",
    )
    stop_accuracy: Fraction | None = Field(
        default=None, description="Ends the run when `val/accuracy` reaches this"
    )


class RftTrainSettings(TrainSettings):
    steps: PositiveInt = copy_field(TrainSettings, "steps", 100)
    batch_size: PositiveInt = copy_field(TrainSettings, "batch_size", 56)
    lr: PositiveFloat = copy_field(TrainSettings, "lr", 1e-6)
    save_every: NonNegativeInt = copy_field(TrainSettings, "save_every", 20)
    val_every: PositiveInt = copy_field(TrainSettings, "val_every", 10)
    accept_reward_change: bool = Field(
        default=False,
        description="Resumes although `reward.*` or a custom reward's source has changed. It is not stored",
    )


class GrpoSettings(Section):
    updates: PositiveInt = Field(
        default=1, description="Splits a step's prompts into this many optimizer steps"
    )
    objective: Literal["ppo", "gspo", "cispo"] = Field(
        default="ppo", description="`ppo`, `gspo` or `cispo`: see [the loss](training.md#the-loss)"
    )
    advantage: Literal["standardised", "centred", "leave_one_out"] = Field(
        default="standardised", description="`standardised`, `centred` or `leave_one_out`"
    )
    loss_mean: Literal["token", "sequence", "constant"] = Field(
        default="token", description="How the loss is averaged: `token`, `sequence` or `constant`"
    )
    clip: PositiveFloat = Field(default=0.2, description="The ratio is clipped below at 1 − clip")
    clip_high: PositiveFloat | None = Field(
        default=None, description="The ratio is clipped above at 1 + clip_high. Unset, it equals `grpo.clip`"
    )
    resample_rounds: NonNegativeInt = Field(
        default=0, description="Further batches drawn to replace groups whose rewards are all equal"
    )
    kl_weight: NonNegativeFloat = Field(
        default=0.0, description="β, for the KL term against the starting model"
    )
    entropy_weight: NonNegativeFloat = Field(default=0.0, description="The weight of an entropy bonus")
    importance_weights: bool = Field(
        default=True, description="Corrects for the log-prob gap between the inference engine and the trainer"
    )
    importance_cap: float = Field(default=2.0, ge=1, description="The largest importance weight")


class GuardSettings(Section):
    enabled: bool = Field(
        default=True, description="[Stops a run](training.md#guards) that collapses or cannot learn"
    )
    patience: PositiveInt = Field(
        default=10, description="Consecutive steps for which the condition must hold"
    )


class LogSettings(Section):
    tensorboard: bool = Field(
        default=False, description="Writes `tensorboard/`. Needs the `tensorboard` extra"
    )
    wandb_project: str | None = Field(
        default=None,
        description="Sends metrics, settings, sample images and their text to Weights & Biases. "
        "Needs the `wandb` extra",
    )
    images_every: PositiveInt = Field(
        default=10,
        description="Steps between sets of four marked samples, for TensorBoard and Weights & Biases",
    )
    rollouts_every: NonNegativeInt = Field(
        default=1,
        description="Steps between RFT's [saved rollouts](training.md#saved-rollouts). 0 saves none",
    )
    profile_step: PositiveInt | None = Field(
        default=None,
        description="Writes this step's torch profiler trace to `trace-rankN.json`, "
        "with phases named `pointrft/…`",
    )


class RunConfig(Section):
    """SFT's settings, which RFT's extend."""

    stage: Stage = Field(
        default="sft", description="The command that a recipe is for. The other one refuses it"
    )
    output: UserPath = Field(description="The [run's directory](training.md#a-runs-directory)")
    seed: NonNegativeInt = Field(
        default=0, description="For data order, subsets, sampling and LoRA's initial weights"
    )
    model: ModelSettings
    lora: LoraSettings = LoraSettings()
    prompt: PromptSettings = PromptSettings()
    data: DataSettings
    train: TrainSettings = TrainSettings()
    memory: MemorySettings = MemorySettings()
    rollout: EngineSettings = EngineSettings()
    log: LogSettings = LogSettings()
    reward: AccuracySettings = AccuracySettings()

    @property
    def rft(self) -> "RftConfig | None":
        """This config with its RFT sections, or None in the SFT stage."""
        return cast(RftConfig, self) if self.stage == "rft" else None

    @model_validator(mode="after")
    def _check_validation_settings(self) -> Self:
        for name in ("stop_accuracy", "val_at_start", "best_metric"):
            if getattr(self.train, name) != TrainSettings.model_fields[name].default and not self.data.val:
                raise ValueError(f"train.{name} needs data.val")
        return self


class RftConfig(RunConfig):
    stage: Stage = copy_field(RunConfig, "stage", "rft")
    train: RftTrainSettings = RftTrainSettings()
    rollout: RolloutSettings = RolloutSettings()
    grpo: GrpoSettings = GrpoSettings()
    reward: RewardSettings = RewardSettings()
    guard: GuardSettings = GuardSettings()

    @model_validator(mode="after")
    def _check_rft_limits(self) -> Self:
        if self.grpo.updates > self.train.batch_size:
            raise ValueError("grpo.updates is above train.batch_size, which would leave an update empty")
        if self.reward.overlong and self.reward.overlong_tokens > self.data.max_response_tokens:
            raise ValueError("reward.overlong_tokens is above data.max_response_tokens")
        return self


CONFIG_CLASSES: dict[str, type[RunConfig]] = {"sft": RunConfig, "rft": RftConfig}
