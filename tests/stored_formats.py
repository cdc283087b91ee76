"""Files of format version 1, as an earlier release wrote them. See fixtures/v1/README.md."""

import shutil
from pathlib import Path

VERSION_1_DIRECTORY = Path(__file__).parent / "fixtures" / "v1"


def copy_version_1_files(tmp_path, monkeypatch):
    """Copies the files, makes the copy the working directory, and returns it."""
    root = shutil.copytree(VERSION_1_DIRECTORY, tmp_path / "v1")
    for file in root.rglob("*.jsonl"):
        file.write_bytes(file.read_bytes().replace(b"@ROOT@", bytes(root)))
    monkeypatch.chdir(root)
    return root
