"""The command line, run inside the test's process."""

import json

from typer.testing import CliRunner

from pointrft.commands.cli import app


def run(*arguments, status=0):
    """Returns what was printed to stdout. A PointRftError is raised as it is."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def run_json(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status))
