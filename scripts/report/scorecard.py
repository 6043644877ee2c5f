"""Runs side by side: what they achieved, what they wasted, and what they cost."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...rollout.config.files import flatten
from ...rollout.storage.runs import read_manifest

UNKNOWN = "n/a"

MEASURES: dict[str, list[tuple[str, str, str]]] = {
    "Outcome": [
        ("Episodes", "episodes/total", ",d"),
        ("Ended in an error", "stop/error", ",d"),
        ("Success rate *", "success/rate_estimated", ".1%"),
        ("Reliability-adjusted accuracy *", "tax/adjusted_accuracy_estimated", ".1%"),
        ("Mean reward *", "reward/mean_estimated", ".3f"),
    ],
    "Execution tax": [
        ("Calls", "calls/total", ",d"),
        ("Calls per episode", "calls/per_episode", ".1f"),
        ("Malformed replies", "turns/malformed", ",d"),
        ("Cut-off replies", "turns/cut_off", ",d"),
        ("Tax", "tax/execution", ".1%"),
        ("Retry rate", "tax/retry_rate", ".1%"),
        ("Token tax", "tax/tokens", ",d"),
        ("Token tax, share", "tax/tokens_fraction", ".1%"),
        ("Latency tax, seconds", "tax/seconds", ",.1f"),
        ("Latency tax, share", "tax/seconds_fraction", ".1%"),
        ("Cascade tax *", "tax/cascade_estimated", "+.1%"),
        ("Refused actions, not taxed", "turns/rejected", ",d"),
    ],
    "Cost": [
        ("Median call, seconds", "calls/latency_p50_seconds", ",.2f"),
        ("Generated tokens per success", "cost/tokens_per_success", ",.0f"),
        ("Device seconds per success", "cost/gpu_seconds_per_success", ",.2f"),
        ("Money per success", "cost/money_per_success", ".3g"),
    ],
    "Aborts": [
        ("Aborted", "episodes/aborted", ",d"),
        ("Recall *", "recall/estimated", ".2f"),
        ("Tokens saved *", "saved/fraction_estimated", ".1%"),
    ],
}
"""By section: a label, its key in summary.json, and its format."""
FOOTNOTE = "* Estimated from audits in a run with aborts."

_ALWAYS_SHOWN = ("mode", "model.name", "env.type")


@dataclass(frozen=True)
class Scorecard:
    runs: list[str]
    sections: dict[str, list[tuple[str, list[str]]]]
    """Each row has a label, and a text for each run."""


def scorecard(folders: list[Path]) -> Scorecard:
    settings = [_settings(folder) for folder in folders]
    summaries = [_summary(folder) for folder in folders]
    keys = dict.fromkeys([*_ALWAYS_SHOWN, *(key for each in settings for key in each)])
    shown = ((key, [str(each.get(key, UNKNOWN)) for each in settings]) for key in keys)
    sections = {"Settings": [(key, row) for key, row in shown if key in _ALWAYS_SHOWN or len(set(row)) > 1]}
    for title, measures in MEASURES.items():
        sections[title] = [
            (label, [UNKNOWN if each.get(key) is None else format(each[key], form) for each in summaries])
            for label, key, form in measures
        ]
    names = [folder.resolve().name for folder in folders]
    return Scorecard(names if len(set(names)) == len(names) else list(map(str, folders)), sections)


def _settings(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    return {"mode": manifest.mode} | flatten(manifest.config | {"wandb": None})


def _summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    if not path.exists():
        raise ValueError(f"{folder} has no summary.json yet: its collection has not begun")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
