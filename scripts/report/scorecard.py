"""Sets runs side by side: what they achieved, what they wasted, and what they cost."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...envs.masking import mask_settings

UNKNOWN = "n/a"

MEASURES: dict[str, list[tuple[str, str, str]]] = {
    "Outcome": [
        ("Episodes", "episodes/total", ",d"),
        ("Ended in an error", "stop/error", ",d"),
        ("Success rate *", "success/rate_estimated", ".1%"),
        ("Reliability-adjusted accuracy *", "tax/adjusted_accuracy_estimated", ".1%"),
        ("Mean reward *", "reward/mean_estimated", ".3f"),
    ],
    "Wasted model calls": [
        ("Model calls", "calls/total", ",d"),
        ("Model calls per episode", "calls/per_episode", ".1f"),
        ("Malformed replies", "turns/malformed", ",d"),
        ("Cut-off replies", "turns/cut_off", ",d"),
        ("Execution tax", "tax/execution", ".1%"),
        ("Retry rate", "tax/retry_rate", ".1%"),
        ("Tokens in wasted calls", "tax/tokens", ",d"),
        ("As a share of all tokens", "tax/tokens_fraction", ".1%"),
        ("Seconds in wasted calls", "tax/seconds", ",.1f"),
        ("As a share of all calls' time", "tax/seconds_fraction", ".1%"),
        ("Success gap *", "tax/cascade_estimated", "+.1%"),
        ("Refused actions (not wasted)", "turns/rejected", ",d"),
    ],
    "Cost": [
        ("Median model call, seconds", "calls/latency_p50_seconds", ",.2f"),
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
FOOTNOTE = (
    "* In a run with aborts, this is estimated from audits: episodes that looked doomed, and were drawn at "
    "random to run on. n/a: it was not measured, or there is nothing to estimate it from."
)
TERMS = {
    "Wasted call": (
        "A model call whose reply is malformed or cut off. Its tokens include its whole prompt. Calls "
        "overlap, so their seconds can exceed the run's."
    ),
    "Execution tax": "Wasted calls divided by the other calls.",
    "Retry rate": "Wasted calls divided by all calls.",
    "Reliability-adjusted accuracy": "The success rate times (1 - execution tax), and at least 0.",
    "Success gap": (
        "The success rate of episodes without a wasted call, less that of episodes with one. It is a "
        "correlation. Its key is tax/cascade_estimated."
    ),
    "Device seconds": "Time on the GPU, or on the CPU if the model ran there.",
    "Recall": "The share of would-be successes that were kept, that is, not aborted.",
}

_ALWAYS_SHOWN = {"mode": "Aborts", "model.name": "Model", "env.type": "Environment"}
_MODES = {"abort": "on", "shadow": "off (shadow mode)", "off": "off"}


@dataclass(frozen=True)
class Scorecard:
    runs: list[str]
    sections: dict[str, list[tuple[str, list[str]]]]
    """Each row has a label, and a text for each run."""


def scorecard(folders: list[Path]) -> Scorecard:
    settings = [_settings(folder) for folder in folders]
    summaries = [_summary(folder) for folder in folders]
    sections = {"Run": []}
    for key, label in _ALWAYS_SHOWN.items():
        sections["Run"].append((label, [_text(each, key) for each in settings]))
    for key in dict.fromkeys(key for each in settings for key in each if key not in _ALWAYS_SHOWN):
        row = [_text(each, key) for each in settings]
        if len(set(row)) > 1:
            sections.setdefault("Settings that differ", []).append((key, row))
    for title, measures in MEASURES.items():
        sections[title] = [
            (label, [UNKNOWN if each.get(key) is None else format(each[key], form) for each in summaries])
            for label, key, form in measures
        ]
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    return Scorecard(names, sections)


def _text(settings: dict[str, Any], key: str) -> str:
    value = settings.get(key, UNKNOWN)
    return "not set" if value is None else str(value)


def _settings(folder: Path) -> dict[str, Any]:
    # The light install lacks what reads a run, and its reports need this module's types.
    from ...rollout.config.files import flatten
    from ...rollout.storage.runs import read_manifest

    manifest = read_manifest(folder)
    return {"mode": _MODES[manifest.mode]} | flatten(mask_settings(manifest.config | {"wandb": None}))


def _summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    if not path.exists():
        raise ValueError(f"{folder} has no summary.json yet: its collection has not begun")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
