"""Commands that run the real SGLang, on a CPU."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pointrft.runs.run_directory import read_metrics
from tests.rewards import SEEDED
from tests.sglang_support import CPU_SEARCH_PATH
from tests.support import build_child_environment, build_python_command, format_arguments

pytestmark = pytest.mark.sglang
TIMEOUT_SECONDS = 2400


class Job:
    """A command, its descendant processes, and the addresses that they listen on."""

    def __init__(self, log_file, module, *arguments, ranks=None, **environment):
        self.log_file, self.descendants, self.listen_addresses = log_file, set(), set()
        with log_file.open("w") as log:
            self.process = subprocess.Popen(
                build_python_command(module, *arguments, ranks=ranks),
                env=build_child_environment(PYTHONPATH=CPU_SEARCH_PATH, **environment),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until(self, condition):
        """Also returns if the command exits."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.process.poll() is None and not condition():
            assert time.monotonic() < deadline, self.log_file.read_text()
            with suppress(psutil.Error):
                for process in psutil.Process(self.process.pid).children(recursive=True):
                    self.descendants.add(process)
                    connections = process.net_connections()
                    self.listen_addresses |= {c.laddr.ip for c in connections if c.status == "LISTEN"}
            time.sleep(0.5)

    def wait_for_exit(self, succeeds):
        """Returns the output, after checking that no process is left."""
        self.wait_until(lambda: False)
        output = self.log_file.read_text()
        assert (self.process.returncode == 0) == succeeds, output[-5000:]
        _, remaining = psutil.wait_procs(self.descendants, timeout=10)
        assert len(self.descendants) >= 3, output[-5000:]
        assert [process for process in remaining if process.status() != psutil.STATUS_ZOMBIE] == []
        return output

    def assert_listened_on_loopback_only(self):
        addresses = [
            ipaddress.ip_address(address.removeprefix("::ffff:")) for address in self.listen_addresses
        ]
        assert addresses and all(address.is_loopback for address in addresses)


@pytest.fixture
def start_rft(run_settings, tmp_path):
    """Every step has the same four images, so image features cached across an update would be reused."""
    settings = run_settings | SEEDED | {"rollout.engine": "sglang", "rollout.samples": 3, "train.lr": 3e-3}
    settings |= {"data.train_rows": 4, "train.batch_size": 4, "train.steps": 6, "data.max_response_tokens": 8}

    def start_job(changes, **options):
        log_file = tmp_path / "log"
        return Job(log_file, "tests.sglang_faults", "rft", *format_arguments(settings | changes), **options)

    return start_job


def assert_engines_followed_the_updates(output_directory, step_count):
    rows = read_metrics(output_directory)
    assert len(rows) == step_count
    assert all(row["grad_norm"] > 0 and 0 < row["logprob_gap"] < 1e-4 for row in rows)


def assert_both_ranks_report(output, message):
    for rank in (0, 1):
        pattern = f"rank {rank}: error: the SGLang engine of rank 1 .*{re.escape(message)}"
        assert re.search(pattern, output), output[-5000:]


def test_colocated_engines_follow_five_updates_and_a_crash_stops_both_ranks(start_rft, run_settings):
    job = start_rft({"train.steps": 7, "rollout.temperature": 0.8}, ranks=2, FAULT="crash", FAULT_STEP="7")
    output = job.wait_for_exit(succeeds=False)
    assert_engines_followed_the_updates(run_settings["output"], step_count=6)
    job.assert_listened_on_loopback_only()
    assert_both_ranks_report(output, "died during `generate`")
    kept_log = Path(re.search(r"Its whole log is in (\S+)", output)[1])
    assert "scheduler" in kept_log.read_text().lower()


@pytest.mark.parametrize(
    ("layout", "model_fixture", "ranks"),
    [
        ("separate", "qwen3_untied_model", None),
        pytest.param("separate", "untied_model", 2, marks=pytest.mark.soak),
        pytest.param("colocated", "qwen3_model", None, marks=pytest.mark.soak),
    ],
)
def test_engines_follow_five_updates(
    start_rft, run_settings, chart_rows, request, layout, model_fixture, ranks
):
    model = request.getfixturevalue(model_fixture)
    job = start_rft({"rollout.layout": layout, "model.path": model, "data.val": chart_rows}, ranks=ranks)
    job.wait_for_exit(succeeds=True)
    assert_engines_followed_the_updates(run_settings["output"], step_count=6)
    job.assert_listened_on_loopback_only()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("fault", "cause"), [("dropped tensor", "weight"), ("image cache", "image features")]
)
def test_a_silent_fault_stops_the_run_before_the_update(start_rft, run_settings, fault, cause):
    output = start_rft({}, FAULT=fault).wait_for_exit(succeeds=False)
    assert re.search(f"step 2: the log-probs .* on rank 0 differ.*{cause}", output), output[-5000:]
    assert len(read_metrics(run_settings["output"])) == 1


@pytest.mark.soak
def test_a_hung_engine_is_an_error_on_all_ranks(start_rft):
    output = start_rft({"rollout.timeout": 30}, ranks=2, FAULT="hang").wait_for_exit(succeeds=False)
    assert_both_ranks_report(output, "within rollout.timeout (30 s)")


@pytest.mark.soak
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_sigkill_leaves_no_process(start_rft, run_settings, signal_number):
    job = start_rft({"train.steps": 10_000, "guard.enabled": False})
    job.wait_until(lambda: len(read_metrics(run_settings["output"])) > 1)
    os.killpg(job.process.pid, signal_number)
    assert ("saved" in job.wait_for_exit(succeeds=False)) == (signal_number == signal.SIGINT)


@pytest.mark.soak
def test_doctor_runs_the_engine_on_all_ranks(tied_model, tmp_path):
    settings = [f"model.path={tied_model}", "data.train=unused", "rollout.engine=sglang"]
    job = Job(tmp_path / "log", "pointrft", "doctor", *settings, ranks=2)
    output = job.wait_for_exit(succeeds=True)
    assert output.count("Inference engine: sglang") == output.count("Trial run: ok, world size 2") == 1


@pytest.mark.soak
def test_the_demo_learns_as_it_does_with_the_builtin_engine(tmp_path):
    output = tmp_path / "demo"
    job = Job(tmp_path / "log", "pointrft", "demo", "--output", output, "rollout.engine=sglang")
    job.wait_for_exit(succeeds=True)
    summary = json.loads((output / "summary.json").read_text())
    assert 'engine = "sglang"' in (output / "rft" / "config.toml").read_text()
    assert summary["rft"]["accuracy"] >= max(0.9, summary["sft"]["accuracy"] + 0.1)
    assert summary["rft"]["format"] >= 0.98
