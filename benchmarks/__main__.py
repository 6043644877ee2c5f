"""Runs `python -m benchmarks NAME [OPTIONS]`."""

import pkgutil
import sys

import typer

from doomcut.rollout.runtime.process import collect_garbage_seldom
from doomcut.scripts.console import show_logs
from doomcut.scripts.signals import stop_on_signals

# Only the chosen one is imported, because most load torch or Ray, and some measure memory.
BENCHMARKS = {
    "audits": "audits:main",
    "calibration": "calibration:app",
    "check": "check:main",
    "evaluation": "evaluation:main",
    "faults": "faults:main",
    "isolation": "isolation:main",
    "learning": "training:learning",
    "logs": "commands:logs",
    "memory": "memory:main",
    "online": "online:main",
    "proxy": "proxy:main",
    "scale": "scale:main",
    "step-time": "training:step_time",
    "throughput": "throughput:main",
    "training": "commands:training",
    "variance": "commands:variance",
    "webshop": "webshop:app",
}


def app_of(name: str) -> typer.Typer:
    """Returns the benchmark's command line. One with subcommands has made its own."""
    target = pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")
    if isinstance(target, typer.Typer):
        return target
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(target)
    return app


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in BENCHMARKS:
        sys.exit(f"usage: python -m benchmarks NAME [--help]\nNAME is one of: {', '.join(BENCHMARKS)}")
    name = sys.argv[1]
    collect_garbage_seldom()
    show_logs()
    stop_on_signals()
    app_of(name)(args=sys.argv[2:], prog_name=f"python -m benchmarks {name}")


if __name__ == "__main__":
    main()
