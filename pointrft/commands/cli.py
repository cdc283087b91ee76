"""The command line."""

import os
import sys
import time
import traceback
from contextlib import suppress
from typing import NoReturn

import typer

from pointrft.utils.errors import Interrupted, PointRftError
from pointrft.utils.logging import configure_logging, replace_control_characters

from . import annotate, check, demo, evaluation, report, study, training

app = typer.Typer(
    help="Teach a vision-language model to point at the image while it reasons.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command()(demo.demo)
app.command()(training.sft)
app.command()(training.rft)
app.command()(training.doctor)
app.command()(training.export)
app.command()(annotate.annotate)
app.command()(study.study)
app.command()(check.check)
app.command("eval")(evaluation.evaluate)
app.command("score")(evaluation.score_predictions)
app.command()(report.report)
app.command()(evaluation.ask)


def main() -> None:
    # As under torchrun. OpenMP threads spin at each barrier, which makes a busy CPU up to 30 times slower.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    configure_logging()
    try:
        app(prog_name="pointrft")
    except PointRftError as error:
        rank = f"rank {os.environ['RANK']}: " if "RANK" in os.environ else ""
        _exit_with_error(f"{rank}error: {error}", 1)
    except Interrupted as interruption:
        _exit_with_error(str(interruption), 130)
    except Exception:
        _exit_with_error(traceback.format_exc(), 1)
    except SystemExit as system_exit:
        if not system_exit.code and (distributed := sys.modules.get("pointrft.distributed.context")):
            distributed.destroy_distributed()
        raise


def _exit_with_error(message: str, code: int) -> NoReturn:
    # After SIGHUP the terminal is closed.
    with suppress(OSError):
        sys.stdout.flush()
        print(replace_control_characters(message), file=sys.stderr, flush=True)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # torchrun ends all ranks as soon as one exits, and the others may have their own error to print.
        time.sleep(2)
        # An orderly exit would wait for NCCL, and so for ranks that are waiting for this one.
        os._exit(code)
    sys.exit(code)
