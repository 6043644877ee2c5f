"""`doomcut doctor`. Imports are inside the command, so that `--help` is quick."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ..console import messages, results

_STYLES = {"pass": "green", "warn": "yellow", "skip": "dim", "FAIL": "red"}


def doctor(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped config such as `quickstart`.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings as key=value.", show_default=False)
    ] = None,
    out: Annotated[Path, typer.Option(help="The JSON file for a bug report.")] = Path("doomcut-doctor.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(help="Comma-separated checks to make, with those that they need; by default all."),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(min=1, help="Seconds for each check. Starting an engine gets workers.start_timeout."),
    ] = 300,
) -> None:
    """Check that a job will run on its machines: GPUs, engine, hidden states, sleep and weight updates.

    Give it the job's config and overrides. It prints a line for each check, with a remedy for each warning
    and failure, and exits with 1 if a check fails.
    """
    from ...rollout import load_config
    from ..doctor.checks import chosen, examine
    from ..doctor.examiner import Examiner
    from ..doctor.report import Scrubber, write_report

    settings = load_config(config, overrides or ())
    names = chosen(name.strip() for each in only or () for name in each.split(","))
    if out.exists() and not (out.is_file() and b'"checks"' in out.read_bytes()):
        raise ValueError(f"{out} exists, and was not written by doctor; choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    done = []
    scrubber = Scrubber(settings)
    write_report(out, settings, done, finished=False)
    with tempfile.TemporaryDirectory(prefix="doomcut-doctor-", ignore_cleanup_errors=True) as scratch:
        examiner = Examiner(settings, Path(scratch), timeout)
        try:
            checks = examine(names, examiner.run)
            for name in names:
                with messages.status(name):
                    result = next(checks)
                done.append(result)
                for line in result.lines:
                    text = f"{line.status}  {name:<14} {line.text}"
                    if line.remedy:
                        text += f"\n{'':<21}{line.remedy}"
                    results.print(scrubber.text(text), style=_STYLES[line.status], soft_wrap=True)
                write_report(out, settings, done, finished=len(done) == len(names))
        finally:
            examiner.close(gently=len(done) == len(names))
    counts = Counter(line.status for result in done for line in result.lines)
    results.print(
        f"\n{counts['pass']} passed, {counts['FAIL']} failed, {counts['warn']} warned and {counts['skip']} "
        f"skipped, in {sum(result.seconds for result in done):.0f} s. For a bug report: {out}",
        soft_wrap=True,
    )
    if counts["FAIL"]:
        raise typer.Exit(1)
