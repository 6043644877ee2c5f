"""The `doomcut` command."""

import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from benchmarks.__main__ import app_of
from doomcut.scripts.cli import MISTAKES, app

DOOMCUT = Path(sys.executable).with_name("doomcut")


def doomcut(*arguments, fails=False, **options):
    """As a user runs it."""
    command = [DOOMCUT, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == fails, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr if fails else result.stdout


def invoke(*arguments, fails=False, app=app):
    """In this process, which has the libraries loaded and can lend its `ray_cluster`."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    if result.exception and not (fails and isinstance(result.exception, (SystemExit, *MISTAKES))):
        raise AssertionError(result.output) from result.exception
    assert result.exit_code == fails, result.output
    return f"{result.output}{result.exception}" if fails else result.stdout


def benchmark(name, *arguments, fails=False):
    """Runs `python -m benchmarks NAME` in this process."""
    return invoke(*arguments, fails=fails, app=app_of(name))
