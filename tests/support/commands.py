"""The `doomcut` command, run as a user runs it."""

import subprocess
import sys
from pathlib import Path

DOOMCUT = Path(sys.executable).with_name("doomcut")


def doomcut(*arguments, fails=False, **options):
    command = [DOOMCUT, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == fails, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr if fails else result.stdout
