"""Runs `python -m benchmarks NAME [OPTIONS]`."""

import os
import sys
from importlib import import_module

import typer

from doomcut.rollout.runtime.process import collect_garbage_seldom
from doomcut.scripts.console import show_logs
from doomcut.scripts.signals import stop_on_signals

# Each is a module of this package. Only the chosen one is imported, because most load torch or Ray.
BENCHMARKS = (
    "audits",
    "calibration",
    "check",
    "clock",
    "collection",
    "evaluation",
    "faults",
    "forecast",
    "hidden-states",
    "isolation",
    "logs",
    "long-episodes",
    "memory",
    "online",
    "pool",
    "prior",
    "proxy",
    "scale",
    "step-time",
    "throughput",
    "training",
    "variance",
    "webshop",
)


def app_of(name: str) -> typer.Typer:
    """Returns the benchmark's command line. Its module has a `main`, or an `app` with subcommands."""
    module = import_module(f"benchmarks.{name.replace('-', '_')}")
    if hasattr(module, "app"):
        return module.app
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(module.main)
    return app


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in BENCHMARKS:
        sys.exit(f"usage: python -m benchmarks NAME [--help]\nNAME is one of: {', '.join(BENCHMARKS)}")
    name = sys.argv[1]
    collect_garbage_seldom()
    show_logs()
    stop_on_signals()
    try:
        app_of(name)(args=sys.argv[2:], prog_name=f"python -m benchmarks {name}")
    except ValueError as error:
        if os.environ.get("DOOMCUT_DEBUG"):
            raise
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
