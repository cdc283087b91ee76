"""Log records on stderr and in a log file, and a command's results on stdout."""

import logging
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .errors import Interrupted, PointRftError
from .filesystem import translate_write_errors

_package_logger = logging.getLogger("pointrft")
_CONTROL_CHARACTERS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
# rich assumes 80 columns for a pipe, and would wrap or cut cells to fit.
_PIPE_WIDTH = 10_000


def replace_control_characters(text: str) -> str:
    """Text from a model or a file must not send escape sequences to the terminal."""
    return text.translate(_CONTROL_CHARACTERS)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return replace_control_characters(super().format(record))


class _ConsoleHandler(logging.Handler):
    """Rank 0 prints every record. The other ranks print warnings and errors, with their rank."""

    def emit(self, record: logging.LogRecord) -> None:
        rank, is_problem = os.environ.get("RANK", "0"), record.levelno >= logging.WARNING
        if rank != "0" and not is_problem:
            return
        rank_prefix = f"rank {rank}: " if rank != "0" else ""
        level_prefix = f"{record.levelname.lower()}: " if is_problem else ""
        try:
            # sys.stderr is looked up for each record, because a progress bar redirects it.
            print(f"{rank_prefix}{level_prefix}{self.format(record)}", file=sys.stderr, flush=True)
        except OSError:
            # After SIGHUP the terminal is closed, and the run still has to save a checkpoint.
            self.handleError(record)


def configure_logging() -> None:
    """Sends the records of the `pointrft` logger to stderr. Calling it again changes nothing."""
    if _package_logger.level == logging.NOTSET:
        _package_logger.setLevel(logging.INFO)
    if not any(isinstance(handler, _ConsoleHandler) for handler in _package_logger.handlers):
        handler = _ConsoleHandler()
        handler.setFormatter(_Formatter())
        _package_logger.addHandler(handler)
        # A reward module or a library may add a root handler, which would print each record again.
        _package_logger.propagate = False


@contextmanager
def log_to_file(file: Path) -> Iterator[None]:
    """Also appends this process's records to `file`, with timestamps, and the error that ends the block."""
    with translate_write_errors(file):
        handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    _package_logger.addHandler(handler)
    with closing(handler):
        try:
            yield
        except (Exception, Interrupted) as error:
            # To the file alone: the caller prints it.
            is_expected = isinstance(error, PointRftError | Interrupted)
            message = str(error) if is_expected else traceback.format_exc()
            handler.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": message}))
            raise
        finally:
            _package_logger.removeHandler(handler)


def create_console(stderr: bool = False) -> Console:
    """A rich console that interprets no markup in the text that it prints."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def print_lines(*lines: str) -> None:
    """Prints a command's result to stdout."""
    for line in lines:
        print(replace_control_characters(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a command's result to stdout. The first column is left-aligned and the others right-aligned."""
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(_create_cell(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_create_cell, row))
    create_console().print(table)


def _create_cell(value: object) -> Text:
    return Text(replace_control_characters(str(value)))
