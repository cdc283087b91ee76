"""The fingerprints of a run's base model, under the names that a checkpoint's manifest gives them."""

from pointrft.model.files import PretrainedModelFiles
from pointrft.model.weights import compute_weights_fingerprint, compute_weights_fingerprint_v1


def compute_model_fingerprints(model_files: PretrainedModelFiles, format_version: int) -> dict[str, str]:
    if format_version == 1:
        return {"model.path": compute_weights_fingerprint_v1(model_files.path)}
    return {
        "model.path": compute_weights_fingerprint(model_files.path),
        "the chat template": model_files.compute_template_fingerprint(),
    }
