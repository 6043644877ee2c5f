"""Brings what earlier releases stored of a gate up to today's format."""

from typing import Any

import numpy as np

from ...calibration.files import digest
from ...probes.features import OWN_SIGNAL
from ...probes.history import Past
from .examples import Example
from .outcome import Outcome
from .transcript import Transcript

Stored = dict[str, Any]


def gate(state: Stored) -> Stored:
    """Migrate the content of a `gate.json`."""
    if state["format_version"] == 1:
        state = _gate_from_format_1(state)
    if state["format_version"] <= 3:
        state = _gate_from_format_3(state)
    return state


def scorer(stored: Stored) -> Stored:
    """Up to format 3, a judge's reading had a slot of its own, and its model was stored as a probe."""
    if not stored.get("auditor"):
        return stored
    return {"judge": stored["auditor"], "features": [OWN_SIGNAL + "judge"], "head": stored["probe"]}


def example(stored: Stored | list[Any]) -> Stored:
    """Formats 2 and 3 stored an example by position. Format 2 had only its first five entries."""
    if isinstance(stored, dict):
        return stored
    outcome, unit, tokens, prefilled, rows = stored[:5]
    texts, episode_words, group, past = stored[5:] or ([], [], None, None)
    checkpoint_fields = ("turn", "tokens", "characters", "plain", "signals", "activations")
    text_fields = ("features", "errors", "repeats", "words", "words_so_far")
    checkpoints = [dict(zip(checkpoint_fields, row, strict=True), text=None) for row in rows]
    for checkpoint, text in zip(checkpoints, texts, strict=False):
        checkpoint["text"] = dict(zip(text_fields, text, strict=True))
    return {
        "outcome": outcome,
        "unit": unit,
        "tokens": tokens,
        "prefilled": prefilled,
        "checkpoints": checkpoints,
        "episode_words": episode_words,
        "group": group,
        "past": Past(*past)._asdict() if past else None,
    }


def example_of_record(record: Stored) -> Example:
    """The window of format 1 held the collector's records of finished episodes."""
    steps = record["steps"]
    states = np.reshape(
        record["activations"] or [], (len(steps), len(record["layers"]), -1 if record["activations"] else 0)
    )
    transcript = Transcript()
    messages = [{"role": "user", "content": record["first_observation"]}]
    for step, step_states in zip(steps, states, strict=True):
        messages.append({"role": "assistant", "content": step["action"]})
        messages.append({"role": "user", "content": step["observation"]})
        signals = {
            "logprobs": step["logprobs"],
            "context_tokens": step["start"] + len(step["logprobs"]),
            "error": step["status"] != "ok",
            "malformed": step["status"] in ("malformed", "cut_off"),
            "activation": dict(zip(record["layers"], step_states, strict=True)) if states.size else None,
        }
        transcript.read(messages, signals)
    outcome = Outcome(
        task=record["task"],
        turns=len(steps),
        reward=record["reward"],
        success=record["success"],
        flag_turn=record["flag_round"],
        audit_probability=record["audit_probability"],
        predicted_reward=record["predicted_reward"],
        tokens=record["generated_tokens"],
    )
    return Example(
        outcome=outcome,
        unit=record["unit"] or record["task"],
        tokens=transcript.tokens,
        prefilled=[step["prefilled_tokens"] for step in steps],
        checkpoints=transcript.checkpoints,
        group=record["visit"],
    )


def _gate_from_format_1(state: Stored) -> Stored:
    """Format 1 had no settings, and kept some of its totals only in the budget."""
    budget = state.pop("controller")
    state["budget"] = budget
    state["settings"] = {name: budget[name] for name in ("recall", "delta", "audit_probability", "guarantee")}
    state["accounts"]["succeeded"] = budget["successes"]
    state["accounts"]["aborted"] = budget["aborted"]
    state["accounts"]["lost_successes"] = budget["lost_estimate"]
    return state


def _gate_from_format_3(state: Stored) -> Stored:
    """Format 2 lacks some of these fields, and is otherwise the same."""
    state["identity"] = digest(state)
    state["format_version"] = 4
    defaults = {"seed": 0, "success_at": 1}
    state["given"] = [name for name, value in defaults.items() if state["settings"].get(name, value) != value]
    _rename(
        state,
        predictor="forecaster",
        peaks="success_priorities",
        layer="kept_layer",
        next_fit="next_fit_at",
        next_survey="compare_layers_at",
        next_rule="next_batch",
        period="default_group",
        next_period="next_default_group_at",
    )
    for name in ("skip_tasks", "stop_successes"):  # `wants` has taken their place
        state["settings"].pop(name, None)
    _rename(state.get("budget", {}), lost_estimate="lost_expected")
    totals = state.get("payoff", {}).get("totals", {})
    if "ours" in totals:  # what skipped turns added was not kept apart, so it is charged to the aborts
        totals["variance_before_skips"] = totals["ours"]
    if "whole" in totals:  # no group was passed over
        totals["tokens_of_rloo"] = totals["whole"]
    if "unaborted" in totals:
        totals["variance_of_baseline"] = totals["unaborted"]
    _rename(
        totals,
        run="tokens",
        whole="tokens_without_aborts",
        learnt="learner_tokens",
        ours="variance",
        plain="variance_of_rloo",
        unaborted="variance_without_aborts",
    )
    if state["settings"].get("scorer") in ("probe", "both"):  # the fitted one serves until the next refit
        state["settings"]["scorer"] = "auto"
    forecaster = state.get("forecaster")
    if forecaster:
        _rename(forecaster, ramp="best_threshold")
        forecaster["failure_variance"], forecaster["success_variance"] = forecaster.get("spreads", (0, 0))
        forecaster["success_rate"], _ = forecaster.get("usual") or (None, 0)
    state["accounts"]["audits"] = _audit_sums(state["accounts"], state["settings"]["audit_probability"])
    return state


def _audit_sums(accounts: Stored, audit_probability: float) -> Stored:
    """Return sums that give the stored estimates of the tokens saved and the successes lost.

    The audits' weights were not stored. Each is taken to be the largest possible, which widens the intervals.
    The stored reward includes its estimate for the aborted episodes already.
    """
    aborted = accounts["aborted"]
    saved = accounts["saved"]
    if not (aborted and saved and audit_probability):
        return {}
    squared_weight = aborted * min(aborted, 1 / audit_probability - 1) or aborted
    variance = accounts["saved_variance"] / (squared_weight + aborted)
    return {
        "weight": aborted,
        "squared_weight": squared_weight,
        "successes": accounts["lost_successes"],
        "tokens": saved,
        "squared_tokens": aborted * variance + saved**2 / aborted,
    }


def _rename(stored: Stored, **new_names: str) -> None:
    for old, new in new_names.items():
        if old in stored:
            stored[new] = stored.pop(old)
