"""The time and memory of `doomcut evaluate`, on a set of logs and on many copies of it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from doomcut.rollout.transcripts import read_transcripts

from .sheets import Sheet, print_sheet


def main(logs: Path, copies: int = 10) -> None:
    """Each copy has tasks of its own."""
    episodes, rows = read_transcripts(logs), []
    for count in (1, copies):
        with tempfile.TemporaryDirectory() as scratch:
            with (path := Path(scratch, "logs.jsonl")).open("w") as file:
                for copy in range(count):
                    for each in episodes:
                        names = {"task": f"{copy} {each.task}", "unit": f"{copy} {each.unit}"}
                        print(
                            json.dumps(names | {"reward": each.reward, "messages": each.messages}), file=file
                        )
            command = [
                Path(sys.executable).with_name("doomcut"),
                "evaluate",
                path,
                "--out",
                Path(scratch, "out"),
            ]
            started = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            seconds = time.perf_counter() - started
        if status:
            raise RuntimeError("`doomcut evaluate` failed")
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        cpu_seconds = usage.ru_utime + usage.ru_stime
        rows.append(
            [f"{count * len(episodes):,}", f"{seconds:.0f}", f"{cpu_seconds:.0f}", f"{megabytes:,.0f}"]
        )
    print_sheet(Sheet("doomcut evaluate", ["Episodes", "Seconds", "CPU seconds", "Peak MB"], rows))
