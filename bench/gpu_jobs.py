"""The jobs of bench/gpu_check, in order of importance. Each runs in a process group of its own."""

import argparse
import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from .checkout import prepare_checkout
from .results_file import RESULTS_DIRECTORY, ROOT, get_commit, read_results, record_result


class Job(NamedTuple):
    part: str
    model: str
    benchmark: str
    options: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.model}/{self.benchmark}"


TESTS = Job("correctness", "tests", "pytest")
# With all its layers, the 7B's fp32 weights and gradients alone would fill the card.
_HALF_DEPTH = ("--depth=0.5",)
JOBS = (
    TESTS,
    Job("7b", "7b", "rollout"),
    Job("training", "3b", "update"),
    Job("generation", "3b", "step", ("--repeats=1",)),
    Job("training", "3b", "sft"),
    Job("training", "3b", "loss"),
    Job("training", "3b", "packing"),
    Job("7b", "7b", "update", _HALF_DEPTH),
    Job("generation", "3b", "step_long_tail", ("--repeats=1",)),
    Job("generation", "3b", "generate"),
    Job("commands", "3b", "recipes"),
    Job("commands", "7b", "recipes"),
    Job("commands", "3b", "eval"),
    Job("qwen3", "qwen3-2b", "update"),
    Job("commands", "qwen3-2b", "recipes"),
    Job("7b", "7b", "sft", _HALF_DEPTH),
    Job("generation", "3b", "sync", ("--repeats=1",)),
)
_JOB_TIMEOUT = 900
_TEST_PROCESS_COUNT = 4


def main(arguments: Sequence[str] | None = None) -> int:
    options, benchmark_options = _build_parser().parse_known_args(arguments)
    if unknown := set(options.selection) - {key for job in JOBS for key in (job.part, job.name)}:
        sys.exit(f"unknown part or job {unknown.pop()}; the jobs are {', '.join(job.name for job in JOBS)}")
    jobs = [job for job in JOBS if not options.selection or {job.part, job.name} & set(options.selection)]
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        jobs = [
            job if job is TESTS else Job(job.part, "toy", job.benchmark) for job in jobs if job.model != "7b"
        ]
        jobs = [job for job in dict.fromkeys(jobs) if job.part not in ("commands", "qwen3")]
    deadline, device_name = time.monotonic() + options.max_seconds, "cpu" if options.cpu else _get_gpu_name()
    commit, failed, files = options.commit or get_commit(), [], {}
    with tempfile.TemporaryDirectory(prefix="pointrft-check-") as temporary:
        scratch = options.scratch or Path(temporary)
        directory = options.results or (scratch if options.cpu else RESULTS_DIRECTORY)
        prepare_checkout(options.wheels, scratch)
        for job in jobs:
            file = files[job.model] = (
                directory / f"{re.sub(r'[^a-z0-9]+', '-', device_name.lower())}-{job.model}.json"
            )
            recorded = read_results(file)["details"].get(job.benchmark, {})
            if is_recorded(recorded, commit):
                print(f"{job.name}: already recorded for {commit}", flush=True)
                continue
            if job.benchmark == "rollout" and not any(o.startswith("--traces") for o in benchmark_options):
                print(f"{job.name}: skipped, since it needs --traces=FILE and --tokenizer=MODEL", flush=True)
                continue
            start = time.monotonic()
            if job is TESTS:
                status = _run_tests(options.cpu, scratch / "junit.xml", deadline)
                if (scratch / "junit.xml").exists():
                    details = {"commit": commit, **summarize_tests(scratch / "junit.xml")}
                    record_result(file, job.benchmark, {"hardware": device_name}, {}, details)
            else:
                command = [
                    "bench",
                    job.benchmark,
                    f"--model={job.model}",
                    f"--json={file}",
                    f"--scratch={scratch}",
                ]
                status = run_module(
                    [*command, f"--commit={commit}", *job.options, *benchmark_options], deadline
                )
            print(f"{job.name}: {status} after {time.monotonic() - start:.0f} s", flush=True)
            failed += [job.name] * (status != "passed")
        if options.json:
            results = {model: read_results(file) for model, file in files.items()}
            options.json.write_text(json.dumps({"failed": failed, **results}, indent=1) + "\n")
    print(f"{len(failed)} of {len(jobs)} jobs did not pass. {' '.join(failed)}")
    return int(bool(failed))


def is_recorded(details: dict[str, object], commit: str) -> bool:
    is_clean = bool(commit) and not commit.endswith("-dirty")
    return is_clean and details.get("commit") == commit and not details.get("failed")


def run_module(arguments: Sequence[str], deadline: float) -> str:
    """A crash, a hang or a CUDA fault costs only this job."""
    if (timeout := min(_JOB_TIMEOUT, deadline - time.monotonic())) <= 0:
        return "not started"
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, process_group=0) as process:
        try:
            return "failed" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def summarize_tests(junit_file: Path) -> dict[str, object]:
    """With the values that tests pass to pytest's `record_property`."""
    outcomes: dict[str, list[str]] = {"passed": [], "failed": [], "skipped": []}
    measurements: dict[str, str] = {}
    for case in ElementTree.parse(junit_file).iter("testcase"):
        name, tags = case.attrib["name"], {child.tag for child in case}
        outcomes[
            "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        ].append(name)
        measurements |= {
            f"{name}/{item.attrib['name']}": item.attrib["value"] for item in case.iter("property")
        }
    return {**outcomes, "passed": len(outcomes["passed"]), "measurements": dict(sorted(measurements.items()))}


def _run_tests(on_cpu: bool, junit_file: Path, deadline: float) -> str:
    junit_file.unlink(missing_ok=True)
    arguments = ["pytest", "tests/kernels", "--quiet", "--tb=short", f"--junitxml={junit_file}"]
    arguments += ["--override-ini=junit_family=xunit1"]
    if not on_cpu:
        arguments += ["tests/gpu", "--gpu"]
        arguments += [f"--numprocesses={_TEST_PROCESS_COUNT}"] * bool(importlib.util.find_spec("xdist"))
    return run_module(arguments, deadline)


def _get_gpu_name() -> str:
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True).splitlines()[0]
    except (OSError, subprocess.CalledProcessError):
        sys.exit("nvidia-smi finds no GPU; --cpu runs the jobs at toy sizes")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Runs the GPU tests and benchmarks. Any other --name=value goes to `python -m bench`.",
        allow_abbrev=False,
    )
    parts = ", ".join(dict.fromkeys(job.part for job in JOBS))
    parser.add_argument("selection", nargs="*", help=f"parts ({parts}) or jobs (3b/update); all by default")
    parser.add_argument(
        "--results", type=Path, help="the directory of result files; bench/results by default"
    )
    parser.add_argument("--json", type=Path, help="also write all results to this one file")
    parser.add_argument(
        "--wheels", type=Path, help="a directory of wheels for packages that are not installed"
    )
    parser.add_argument("--scratch", type=Path, help="keeps the random models between calls")
    parser.add_argument("--commit", help="recorded with the results, instead of git's")
    parser.add_argument("--max-seconds", type=float, default=math.inf, help="stop when this time has passed")
    parser.add_argument("--cpu", action="store_true", help="toy sizes, and Triton's interpreter in the tests")
    return parser
