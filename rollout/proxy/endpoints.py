"""Answers the proxy's own routes, by which an agent posts rewards and asks for advantages."""

import json
import sys
from typing import Any

from ..gating import Outcome, advantages
from ..transcripts.fields import listed
from .episodes import Episodes
from .errors import RefusalError


async def reward(episodes: Episodes, body: bytes) -> dict[str, Any]:
    """End an episode. A repeat gets the same answer, and an aborted episode's reward is ignored."""
    fields = _read_object(body, example='{"episode": "NAME", "reward": 1.0}')
    name = _read_name(fields.get("episode"))
    value = fields.get("reward")
    # math.isfinite would overflow on a huge integer.
    if value is not None and not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
        raise _bad(f"`reward` must be a finite number, or null after an error, not {value!r:.60}.")
    if name in episodes.open:
        if "reward" not in fields:
            raise _bad("`reward` is missing. Give a number, or null if the episode ended in an error.")
        episodes.finish(episodes.open[name], None if value is None else float(value))
    outcome = _outcome(episodes, name)
    if not outcome.aborted and outcome.reward != fields.get("reward", outcome.reward):
        message = f"The episode {name!r:.80} already has the reward {json.dumps(outcome.reward)}."
        raise RefusalError(409, "doomcut_conflict", message)
    episodes.ended[name].collected = True
    return _describe(name, outcome) | {"stored": await episodes.stored(name)}


async def group_advantages(episodes: Episodes, body: bytes) -> dict[str, Any]:
    given = _read_object(body, example='{"episodes": ["NAME", ...]}').get("episodes")
    if not isinstance(given, list) or not given:
        raise _bad("`episodes` must list the names of one group's episodes.")
    names = [_read_name(each) for each in given]
    if len(set(names)) < len(names):
        raise _bad("`episodes` names an episode twice.")
    running = [repr(name) for name in names if name in episodes.open]
    if running:
        raise RefusalError(409, "doomcut_open", f"Post the reward of {listed(running)} first.")
    outcomes = [_outcome(episodes, name) for name in names]
    try:
        rows = advantages(outcomes)
    except ValueError as error:
        raise _bad(str(error)) from None
    return {"advantages": rows, "outcomes": list(map(_describe, names, outcomes))}


def _describe(name: str, outcome: Outcome) -> dict[str, Any]:
    correctable = outcome.audit_probability != 0
    return {
        "episode": name,
        **vars(outcome),
        "corrected_reward": outcome.corrected_reward if correctable else None,
        "turn_weights": outcome.turn_weights if correctable else None,
    }


def _outcome(episodes: Episodes, name: str) -> Outcome:
    if name not in episodes.ended:
        message = f"No recent request named the episode {name!r:.80} in the header X-Doomcut-Episode."
        raise RefusalError(404, "doomcut_unknown_episode", message)
    outcome = episodes.ended[name].outcome
    if outcome is None:
        cause = "it was idle for over --lost-after, or the proxy restarted"
        raise RefusalError(410, "doomcut_lost", f"The episode {name!r:.80} is lost: {cause}.")
    return outcome


def _read_object(body: bytes, *, example: str) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise _bad(f"The body is not JSON ({error}). Send {example}.") from None
    if not isinstance(fields, dict):
        raise _bad(f"The body must be an object, such as {example}.")
    return fields


def _read_name(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise _bad(
            f"An `episode` is named by the text in its header X-Doomcut-Episode, not by {value!r:.60}."
        )
    return str(value).strip()


def _bad(message: str) -> RefusalError:
    return RefusalError(400, "doomcut_bad_request", message)
