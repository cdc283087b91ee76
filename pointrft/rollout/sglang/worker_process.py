"""An object served from a child process, which can neither block its parent forever nor outlive it."""

import importlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pointrft.utils.errors import PointRftError

from .remedies import find_remedy

_LOG_TAIL_BYTES = 3000
# A remedy is chosen from the end of the log, because start-up logs harmless import errors.
_SEARCHED_LOG_BYTES = 12000


class WorkerProcess:
    """The first call, `start`, builds the object from `kind`, a dotted class name, and keyword arguments."""

    def __init__(
        self, name: str, environment: Mapping[str, str], timeout: float, log_directory: Path | None = None
    ) -> None:
        """After a failure the log is kept in `log_directory`, by default the system's temporary directory."""
        self._name, self.timeout, self._log_directory = name, timeout, log_directory
        self._temporary_directory = tempfile.TemporaryDirectory(
            prefix="pointrft-", ignore_cleanup_errors=True
        )
        self._log_file = Path(self._temporary_directory.name) / "log"
        self._pipe, child_pipe = multiprocessing.Pipe()
        with child_pipe, self._log_file.open("wb") as log:
            # In a new session the child does not get Ctrl-C, and one signal kills all of its descendants.
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(child_pipe.fileno())],
                env={**environment, "TMPDIR": self._temporary_directory.name, "PYTHONUNBUFFERED": "1"},
                pass_fds=[child_pipe.fileno()],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        # torch shares a CPU tensor only with processes that hold this key.
        self._pipe.send_bytes(multiprocessing.current_process().authkey)
        self._pending_method = ""
        self._has_timed_out = False
        self._timer = threading.Timer(0, self._handle_timeout)

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, method: str, **arguments: Any) -> Any:
        self.send(method, **arguments)
        return self.receive()

    def send(self, method: str, **arguments: Any) -> None:
        """Starts a call. Killing the child at the timeout also unblocks a parent that is writing to it."""
        self._pending_method = method
        self._timer = threading.Timer(self.timeout, self._handle_timeout)
        self._timer.daemon = True
        self._timer.start()
        with suppress(OSError):  # `receive` reports it
            self._pipe.send((method, arguments))

    def receive(self) -> Any:
        method = self._pending_method
        try:
            failure, result = self._pipe.recv()
        except (EOFError, OSError):
            event = f"died during `{method}`"
            if self._has_timed_out:
                event = f"did not answer `{method}` within rollout.timeout ({self.timeout:g} s)"
            with self._log_file.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _SEARCHED_LOG_BYTES))
                output = log.read()
            raise self._build_error(
                f"{event}. Its last output:\n{output[-_LOG_TAIL_BYTES:].decode(errors='replace')}",
                find_remedy(output.decode(errors="replace")),
            ) from None
        finally:
            self._timer.cancel()
        if failure:
            raise self._build_error(f"failed in `{method}`: {failure}", find_remedy(failure))
        return result

    def close(self) -> None:
        self._timer.cancel()
        self._kill()
        self._process.communicate()
        self._pipe.close()
        self._temporary_directory.cleanup()

    def _build_error(self, description: str, remedy: str | None) -> PointRftError:
        try:
            descriptor, kept_log = tempfile.mkstemp(".log", "sglang-", self._log_directory)
            os.close(descriptor)
            shutil.copyfile(self._log_file, kept_log)
            log_line = f"Its whole log is in {kept_log}"
        except OSError as error:
            log_line = f"Its log could not be kept: {error}"
        return PointRftError(
            "\n".join(filter(None, [f"{self._name} {description.rstrip()}", log_line, remedy]))
        )

    def _handle_timeout(self) -> None:
        self._has_timed_out = True
        self._kill()

    def _kill(self) -> None:
        # Once the child is reaped, its pid may belong to another process.
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _serve_calls(pipe: Connection) -> None:
    target: Any = None
    while True:
        method, arguments = pipe.recv()
        try:
            if method == "start":
                module_name, _, class_name = arguments.pop("kind").rpartition(".")
                target, result = getattr(importlib.import_module(module_name), class_name)(**arguments), None
            else:
                result = getattr(target, method)(**arguments)
        except PointRftError as error:
            pipe.send((str(error), None))
        except Exception:
            pipe.send((traceback.format_exc(), None))
        else:
            pipe.send((None, result))


def _exit_with_parent() -> None:
    """The parent never writes to stdin, which reaches EOF when the parent exits for any reason."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(_pipe.fileno(), False)
    multiprocessing.current_process().authkey = _pipe.recv_bytes()
    try:
        _serve_calls(_pipe)
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGKILL)
