"""The child process that hosts an engine, with a small object in place of SGLang."""

import os
import re
from contextlib import closing
from pathlib import Path

import pytest

from pointrft.rollout.sglang.worker_process import WorkerProcess
from pointrft.utils.errors import PointRftError

WORKER_SOURCE = """
import os, time

class Worker:
    def crash(self):
        print("first line", "filler " * 5000, "ld: cannot find -lcudart", sep="\\n")
        os._exit(1)

    def hang(self):
        time.sleep(600)

    def divide(self, divisor):
        return 6 / divisor
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "fake_engine.py").write_text(WORKER_SOURCE)
    search_path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    environment = os.environ | {"PYTHONPATH": search_path}
    with closing(WorkerProcess("the worker", environment, timeout=120, log_directory=tmp_path)) as process:
        process.call("start", kind="fake_engine.Worker")
        yield process


def test_a_crash_keeps_the_whole_log_and_names_the_remedy(worker, tmp_path):
    with pytest.raises(PointRftError, match=r"(?s)the worker died during `crash`.*Set CUDA_HOME") as raised:
        worker.call("crash")
    worker.close()
    kept_log = Path(re.search(r"Its whole log is in (\S+)", str(raised.value))[1])
    assert kept_log.parent == tmp_path and kept_log.read_text().startswith("first line")
    assert "first line" not in str(raised.value)


def test_a_hung_call_times_out(worker):
    worker.timeout = 0.2
    with pytest.raises(PointRftError, match=r"did not answer `hang` within rollout\.timeout \(0\.2 s\)"):
        worker.call("hang")


def test_an_exception_is_reported_and_the_worker_survives_it(worker, tmp_path):
    assert worker.call("divide", divisor=2) == 3 and not list(tmp_path.glob("*.log"))
    with pytest.raises(PointRftError, match=r"(?s)failed in `divide`.*ZeroDivisionError"):
        worker.call("divide", divisor=0)
    assert worker.call("divide", divisor=3) == 2
