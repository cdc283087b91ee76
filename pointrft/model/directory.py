"""Finds a model's directory, and names the remedy for a directory that does not hold a whole model."""

from pathlib import Path

from pointrft.utils.errors import PointRftError

CONFIG_FILE = "config.json"

_DOWNLOADED_SETTINGS = ("*.json", "*.jinja", "merges.txt")
# The files that mark a checkpoint of each format, and how to convert it.
_CHECKPOINT_REMEDIES = {
    ("checkpoint.json",): "It is a training checkpoint: convert it with `pointrft export {directory} OUTPUT`",
    ("model_world_size_*.pt", "actor/model_world_size_*.pt", "../model_world_size_*.pt"): (
        "It is a sharded checkpoint of verl or EasyR1: merge it with that trainer's model_merger script"
    ),
    ("pytorch_model*.bin",): (
        "Its weights are pickles: load them with transformers and call `save_pretrained` to write safetensors"
    ),
    ("zero_to_fp32.py",): "It is a DeepSpeed checkpoint: run its zero_to_fp32.py with --safe_serialization",
    ("*.distcp", "*/*.distcp"): "It is a sharded checkpoint: merge it with the trainer that wrote it",
}


def find_model_directory(name: str, download_weights: bool) -> Path:
    """`name` is a directory or a hub id. The result has a config.json."""
    directory = Path(name).expanduser()
    if not directory.is_dir():
        # A mistyped local path must not be sent to the hub.
        if name.count("/") != 1 or directory.parent.is_dir() or name.startswith((".", "~")):
            raise PointRftError(f"there is no model directory {name}")
        directory = _download_model(name, download_weights)
    # Also beside a base model's weights, where transformers would apply the adapter.
    if (directory / "adapter_config.json").exists():
        raise PointRftError(
            f"{name} holds a LoRA adapter, not a whole model. Merge it into its base model with peft's "
            "`merge_and_unload`, and save the result with the processor. A pointrft run has the merged model "
            "in RUN/model"
        )
    if not (directory / CONFIG_FILE).exists():
        raise PointRftError(f"{name} has no {CONFIG_FILE}. {explain_missing_weights(directory)}")
    return directory


def explain_missing_weights(directory: Path) -> str:
    """What `directory` holds instead of a model, and the remedy."""
    for patterns, remedy in _CHECKPOINT_REMEDIES.items():
        if any(any(directory.glob(pattern)) for pattern in patterns):
            return remedy.format(directory=directory)
    if models := sorted(str(file.parent) for file in directory.glob(f"*/{CONFIG_FILE}")):
        return f"Pass one of the model directories inside it: {', '.join(models)}"
    if checkpoints := sorted(directory.glob("checkpoints/*/checkpoint.json")):
        return (
            f"It is an unfinished run: write a model with `pointrft export {checkpoints[-1].parent} OUTPUT`"
        )
    return "Pass a directory that transformers' `save_pretrained` wrote, or a hub id"


def _download_model(hub_id: str, download_weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*_DOWNLOADED_SETTINGS, *(["*.safetensors"] if download_weights else [])]
    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise PointRftError(f"{hub_id} is not a directory, and the hub did not supply it: {error}") from None
