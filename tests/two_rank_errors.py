"""Runs under torchrun with two ranks: `DIRECTORY key=value...`. Each scenario's error is on rank 1 alone."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from pointrft.commands import cli
from pointrft.recipe import read_arguments
from pointrft.train import trainer
from pointrft.utils.errors import PointRftError
from tests.training import call_in_step, run_stage


def main():
    directory, arguments = Path(sys.argv[1]), sys.argv[2:]
    settings, is_failing_rank = read_arguments(arguments), os.environ["RANK"] == "1"
    run_stage("rft", settings | {"output": directory / "uninterrupted"})

    offset = "not a number" if is_failing_rank else "0"
    with (
        call_in_step(2, lambda: os.environ.update(TEST_REWARD_OFFSET=offset)),
        pytest.raises(PointRftError, match="raised ValueError"),
    ):
        run_stage("rft", settings | {"output": directory / "resumed"})
    del os.environ["TEST_REWARD_OFFSET"]
    run_stage("rft", settings | {"output": directory / "resumed"})

    def raise_on_failing_rank():
        if is_failing_rank:
            raise PointRftError("an error between two collectives")

    trainer.ERROR_BARRIER_TIMEOUT = timedelta(seconds=3)
    sys.argv[1:] = ["rft", *arguments, f"output={directory / 'unsaved'}"]
    with call_in_step(2, raise_on_failing_rank):
        cli.main()


if __name__ == "__main__":
    main()
