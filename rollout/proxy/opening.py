"""Opens the proxy's gate, and refuses one that a proxy cannot serve."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...probes.features import OWN_SIGNAL
from ..gating import Gate, files
from ..gating.background import refit_in_background
from ..gating.settings import Settings

_IGNORED_BY_A_CASCADE = (
    "guarantee",
    "window",
    "refit_every",
    "baseline",
    "stopping",
    "choose_tasks",
    "skip_below",
    "delta",
    "scorer",
    "cost",
)


def open_gate(saved: Path, source: Path | None, settings: dict[str, Any]) -> Gate:
    """Return the gate in `saved`, or else the one in `source`, or else a new one."""
    try:  # `Gate.load` compares settings, and those from a command line are still text
        settings = Settings.model_validate(settings).model_dump(include=set(settings))
    except ValidationError as error:
        problems = (f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
        raise ValueError(f"bad settings of the gate: {'; '.join(problems)}") from None

    given = Gate.load(source, spawn=refit_in_background, **settings) if source else None
    if (saved / files.STATE).exists():
        gate = Gate.load(saved, spawn=refit_in_background, **settings)
        if given and _digest(given) != _digest(gate):
            raise ValueError(f"{saved} holds another gate than {source}; choose another --out")
    elif given:
        gate = given
    else:
        # An unknown learner may save no time on turns whose advantage is 0.
        defaults: dict[str, Any] = {"skip_below": 0}
        gate = Gate(spawn=refit_in_background, **defaults | settings)

    ignored = [name for name in _IGNORED_BY_A_CASCADE if name in settings]
    if gate.cascade and ignored:
        raise ValueError(f"a calibrated cascade cannot take the setting {ignored[0]}")
    if _needs_more_than_messages(gate):
        raise ValueError(
            f"{source or saved} needs activations, log-probabilities or a judge, and a proxy has only "
            "messages. Make a cascade from transcripts, with `doomcut calibrate`"
        )
    return gate


def _digest(gate: Gate) -> str | None:
    return gate.cascade.digest if gate.cascade else None


def _needs_more_than_messages(gate: Gate) -> bool:
    policy = gate.policy()
    if policy is None:
        return False
    if policy.forecaster.layer is not None:
        return True
    return any(name.startswith(OWN_SIGNAL) or "logprob" in name for name in policy.forecaster.signals)
