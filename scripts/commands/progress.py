"""Live progress: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ...rollout.gating.types import Metrics
from ..console import messages

_TITLES = {
    "labelled": "Collecting to calibrate",
    "gated": "Collecting with the gate",
    "collect": "Collecting",
}


class CollectionProgress:
    def __init__(self, phase: str, total: int, metrics: Callable[[], Metrics]) -> None:
        self._title = _TITLES[phase]
        self._total = total
        self._metrics = metrics
        self._bar = Progress(
            TextColumn(self._title),
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=messages,
            refresh_per_second=2,
            disable=not messages.is_terminal,
        )
        self._task = self._bar.add_task("", total=total)
        self._shown = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._show()
        if messages.is_terminal:
            self._bar.stop()

    def update(self) -> None:
        if time.monotonic() - self._shown >= (0.5 if messages.is_terminal else 20):
            self._show()

    def _show(self) -> None:
        self._shown = time.monotonic()
        metrics = self._metrics()
        parts = [f"{metrics['episodes/succeeded']} succeeded"]
        optional = {
            "episodes/aborted": "{} aborted",
            "saved/fraction_estimated": "~{:.0%} saved",
            "stop/error": "{} errors",
        }
        parts += [form.format(metrics[key]) for key, form in optional.items() if metrics[key]]
        parts.append(f"{metrics['throughput/tokens_per_second'] or 0:,.0f} tokens/s")
        done = metrics["episodes/total"]
        text = ", ".join(parts)
        self._bar.update(self._task, completed=done, description=text)
        if not messages.is_terminal:
            messages.print(f"{self._title}: {done}/{self._total} episodes, {text}", soft_wrap=True)
