"""All weights from the trainer to an engine, against saving them and loading them from disk."""

import functools
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path

import torch

from pointrft.config import EngineSettings, RunConfig
from pointrft.data.records import Prompt
from pointrft.model.buckets import read_buckets
from pointrft.rollout.factory import start_engine
from pointrft.rollout.interface import EngineLimits, Request
from pointrft.rollout.sglang.engine import SglangEngine

from .timing import BenchmarkResult, Outcome, compare_sides, measure_seconds
from .update import GradientEngine
from .workload import Workload


def prepare_sglang(workload: Workload) -> bool:
    """Returns whether SGLang can run. On a CPU it needs the tests' replacement for its kernel package."""
    if workload.model_name == "toy" or not importlib.util.find_spec("sglang"):
        return False
    if not workload.on_gpu:
        paths = [str(Path(__file__).parents[1] / "tests" / "sglang_cpu"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return True


def benchmark_sync(workload: Workload) -> BenchmarkResult:
    """To SGLang where it is installed, and otherwise to the built-in engine."""
    settings = EngineSettings(engine="sglang" if prepare_sglang(workload) else "builtin")
    model_files = workload.model_files
    policy = GradientEngine(workload, workload.build_config(RunConfig, {}), workload.build_groups()).policy
    limits = EngineLimits(workload.dtype, 4096, 2048, 256, max_num_seqs=8)
    engine = start_engine(settings, model_files, model_files.load_renderer(), limits, workload.distributed, 0)
    with closing(engine), tempfile.TemporaryDirectory(dir=workload.scratch_directory) as directory_name:
        directory, patterns = Path(directory_name), shutil.ignore_patterns("*.safetensors*")
        shutil.copytree(model_files.path, directory, ignore=patterns, dirs_exist_ok=True)

        def transfer_through_disk() -> None:
            model_files.write_weights(
                (item for bucket in policy.iter_buckets() for item in bucket.tensors.items()), directory
            )
            if isinstance(engine, SglangEngine):
                engine.call_engine("update_weights_from_disk", model_path=str(directory), load_format="auto")
            else:
                shapes = policy.model.get_weight_shapes()
                engine.update_weights(read_buckets(directory, shapes, workload.dtype, workload.device))

        def run_transfer(transfer: Callable[[], None]) -> Outcome:
            seconds = measure_seconds(transfer, workload.device)
            ((response,),) = engine.generate([Request(Prompt([1, 2, 3]), (4,))], 0)
            return Outcome(torch.tensor(response.logprobs), seconds)

        transfers = {
            "ours": lambda: engine.update_weights(policy.iter_buckets()),
            "disk": transfer_through_disk,
        }
        runs = {name: functools.partial(run_transfer, transfer) for name, transfer in transfers.items()}
        timings = compare_sides(workload, [lambda: nullcontext(runs)])
    ratio = timings["disk"].median / timings["ours"].median
    return BenchmarkResult({"sync": ratio}, timings, {"engine": settings.engine})
