"""Files for images that are embedded in a table, stored by content in the `datasets` cache."""

import hashlib
import os
import tempfile
from pathlib import Path

from pointrft.utils.filesystem import translate_write_errors

_DIRECTORY_NAME = "pointrft-images"


def store_image(content: bytes) -> Path:
    """Returns a file that holds `content`, and writes it if it does not exist."""
    digest = hashlib.sha256(content).hexdigest()
    file = Path(_get_datasets_cache(), _DIRECTORY_NAME, digest[:2], digest)
    if not file.exists() or file.stat().st_size != len(content):
        with translate_write_errors(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            # Every rank may be writing the same image.
            with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as staging_file:
                staging_file.write(content)
            Path(staging_file.name).replace(file)
    return file


def is_cached_image(path: Path) -> bool:
    """Whether `path` is in a Hugging Face cache, which users may delete."""
    from huggingface_hub import constants

    directory = path.parent.resolve()
    caches = (_get_datasets_cache(), Path(constants.HF_HUB_CACHE))
    return any(directory.is_relative_to(cache.resolve()) for cache in caches)


def _get_datasets_cache() -> Path:
    """Equals `datasets.config.HF_DATASETS_CACHE`, without the seconds that importing `datasets` takes."""
    from huggingface_hub import constants

    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME) / "datasets")
