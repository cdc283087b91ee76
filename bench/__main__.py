"""python -m bench [NAME ...] --json FILE"""

import importlib
import json
import platform
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from pointrft.distributed.context import destroy_distributed
from pointrft_kernels.backend import INTERPRETED

from .results_file import ROOT, get_commit, record_result
from .timing import BenchmarkResult, retain_freed_memory
from .workload import MODELS, TOY_SHAPE, GroupShape, Workload

# By the module that holds each. A module is imported only on request, since its peer may be absent.
_DEFAULT_MODULES = {name: name for name in ("step", "update", "generate", "packing", "loss", "sync")} | {
    "step_long_tail": "step",
    "sft": "update",
}
_MODULES = _DEFAULT_MODULES | {name: name for name in ("drafts", "acceptance", "rollout", "scale")}
_MODULES |= {"sweep": "update"}
_MODULES |= dict.fromkeys(("surroundings", "recipes", "eval"), "command_line")
# `update` measures this too.
_ALIASES = {"update_sparse": "update"}
_SAMPLES = ROOT.parent / "shared" / "data"


def run_benchmarks(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of: {', '.join(_MODULES)}.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Where to record the results.")] = None,
    model: Annotated[
        str | None,
        typer.Option(help=f"Of: {', '.join(MODELS)}. 3b, or narrow on a CPU. For `acceptance`, a directory."),
    ] = None,
    depth: Annotated[float, typer.Option(help="The fraction of the model's layers to keep.")] = 1.0,
    prompts: Annotated[int | None, typer.Option(help="Groups in a run: 8 on a GPU, 4 on a CPU.")] = None,
    repeats: int = 3,
    chartqa: Annotated[
        Path | None,
        typer.Option("--chartqa", "--data", help="ChartQA's directory or other rows, for real images."),
    ] = None,
    traces: Annotated[Path | None, typer.Option(help="JSON Lines with `question` and `response`.")] = None,
    tokenizer: Annotated[Path | None, typer.Option(help="A model directory, to tokenize the traces.")] = None,
    trace_batches: Annotated[int, typer.Option(help="The last batches of the traces to measure.")] = 12,
    scratch: Annotated[Path | None, typer.Option(help="Keeps the random model between calls.")] = None,
    commit: Annotated[str | None, typer.Option(help="Recorded with the results, instead of git's.")] = None,
) -> None:
    """Times pointrft against its peers. With no name, runs every benchmark that has a peer."""
    names = list(dict.fromkeys(_ALIASES.get(name, name) for name in names or _DEFAULT_MODULES))
    on_gpu = torch.cuda.is_available()
    model = model or ("3b" if on_gpu else "narrow")
    is_known_model = model in MODELS or Path(model).is_dir()
    if unknown := [name for name in names if name not in _MODULES] + [model] * (not is_known_model):
        raise typer.BadParameter(f"unknown name {unknown[0]}")
    if model not in MODELS and (names != ["acceptance"] or depth != 1):
        raise typer.BadParameter("a model directory serves only `acceptance`, without --depth")
    if INTERPRETED:
        raise typer.BadParameter("unset TRITON_INTERPRET: the interpreter's times mean nothing")
    retain_freed_memory()
    if _SAMPLES.is_dir() and model != "toy":
        chartqa, tokenizer = chartqa or _SAMPLES / "chartqa", tokenizer or _SAMPLES / "qwen2.5-vl"
        traces = traces or _SAMPLES / "point-cot" / "chartqa_traces.jsonl"
    with tempfile.TemporaryDirectory(prefix="pointrft-bench-") as temporary:
        (scratch := scratch or Path(temporary)).mkdir(parents=True, exist_ok=True)
        shape, prompts = TOY_SHAPE if model == "toy" else GroupShape(), prompts or (8 if on_gpu else 4)
        workload = Workload(
            model, scratch, prompts, repeats, shape, chartqa, depth, traces, tokenizer, trace_batches
        )
        print(
            json.dumps(setup := describe_setup() | {"model": Path(model).name, "dtype": str(workload.dtype)})
        )
        options = {"commit": commit or get_commit(), "depth": depth, "prompts": prompts, "repeats": repeats}
        for name in names:
            module = importlib.import_module(f"bench.{_MODULES[name]}")
            result: BenchmarkResult = getattr(module, f"benchmark_{name}")(workload)
            _print_result(name, result)
            if json_file:
                timings = {side: timing._asdict() for side, timing in result.timings.items()}
                record_result(
                    json_file, name, setup, result.ratios, {**options, "timings": timings, **result.metrics}
                )
    destroy_distributed()


def describe_setup() -> dict[str, Any]:
    lines = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    processor = f"{next(iter(lines), platform.machine()).split(': ')[-1]}, {torch.get_num_threads()} threads"
    installed = {package.name.replace("-", "_"): package.version for package in metadata.distributions()}
    packages = "torch", "triton", "transformers", "trl", "liger_kernel", "sglang"
    return {
        "hardware": torch.cuda.get_device_name() if torch.cuda.is_available() else processor,
        "versions": {"python": platform.python_version()} | {name: installed.get(name) for name in packages},
    }


def _print_result(name: str, result: BenchmarkResult) -> None:
    print(f"\n{name}")
    for side, timing in result.timings.items():
        spread = f"{timing.min:.4g} to {timing.max:.4g}"
        print(f"  {side}: {timing.median:.4g} s ({spread}), {timing.peak_bytes / 2**20:,.0f} MiB")
    for key, value in result.metrics.items():
        print(f"  {key}: {f'{value:.4g}' if isinstance(value, float) else value}")
    for label, ratio in result.ratios.items():
        print(f"  {label}: {ratio:.2f}×", flush=True)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(run_benchmarks)
    app()
