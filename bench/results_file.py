"""Result files: the setup, and for each benchmark its ratios, timings, metrics and commit.

`bench/gpu_check` imports this module before any dependency is installed.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS_DIRECTORY = ROOT / "bench" / "results"
_SIGNIFICANT_DIGITS = 4


def get_commit() -> str:
    """Empty outside a git checkout."""
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    return (
        subprocess.run(command, capture_output=True, text=True).stdout.strip()
        if (ROOT / ".git").exists()
        else ""
    )


def read_results(file: Path) -> dict[str, Any]:
    results: dict[str, Any] = json.loads(file.read_text()) if file.exists() else {}
    return {"setup": {}, "ratios": {}, "details": {}} | results


def record_result(
    file: Path, name: str, setup: dict[str, Any], ratios: dict[str, float], details: dict[str, Any]
) -> None:
    """Replaces the entry `name`, and keeps the file's others."""
    results = read_results(file)
    results["setup"] |= setup
    results["ratios"] |= ratios
    results["details"][name] = details
    rounded = json.loads(
        json.dumps(results), parse_float=lambda text: float(f"{float(text):.{_SIGNIFICANT_DIGITS}g}")
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    (staging := file.with_suffix(".partial")).write_text(json.dumps(rounded, indent=1) + "\n")
    staging.replace(file)
