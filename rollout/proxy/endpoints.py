"""Answers the proxy's own routes, by which an agent asks what to run, posts rewards and gets advantages."""

import json
from typing import Any

from ..gating import Outcome, advantages
from ..gating.outcome import checked_reward, checked_success
from ..transcripts.fields import listed
from .dialects import GATED
from .episodes import Episodes
from .errors import RefusalError


async def wants(episodes: Episodes, body: Any) -> dict[str, Any]:
    """Say whether a group is worth running. A repeat gets the same answer."""
    fields = _read_object(body, example='{"task": "NAME", "group": "NAME"}')
    task = _read_name(fields.get("task"), kind="task")
    group = _read_name(fields.get("group"), kind="group")
    return {"task": task, "group": group, "wants": episodes.wants(task, group)}


async def reward(episodes: Episodes, body: Any) -> dict[str, Any]:
    """End an episode. A repeat gets the same answer, and an aborted episode's reward is ignored."""
    fields = _read_object(body, example='{"episode": "NAME", "reward": 1.0}')
    name = _read_name(fields.get("episode"))
    value = _read_reward(fields.get("reward"))
    success = _read_success(fields.get("success"))
    if name in episodes.open:
        if "reward" not in fields:
            raise _bad("`reward` is missing. Give a number, or null if the episode ended in an error.")
        episodes.finish(episodes.open[name], value, success=success)
    if name in episodes.ended:
        episodes.ended[name].free_name()
    outcome = _outcome(episodes, name)
    other_reward = "reward" in fields and value != outcome.reward
    other_success = success is not None and outcome.success is not None and success != outcome.success
    if not outcome.aborted and (other_reward or other_success):
        known = f"the reward {json.dumps(outcome.reward)}, with `success` {json.dumps(outcome.success)}"
        raise RefusalError(409, "doomcut_conflict", f"The episode {name!r:.80} already has {known}.")

    ending = episodes.ended[name]
    await episodes.wait_for_disk(name)
    answer = _describe(name, outcome) | {"stored": ending.stored}
    if ending.dropped:
        message = "The disk has failed for so long that this episode's transcript is lost."
        raise RefusalError(507, "doomcut_not_stored", message, fields=answer)
    if not answer["stored"]:
        message = "The transcript is not on disk yet. It waits in memory, so post the same reward again."
        raise RefusalError(503, "doomcut_not_stored", message, fields=answer)
    return answer


async def group_advantages(episodes: Episodes, body: Any) -> dict[str, Any]:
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
        message = (
            f"No recent request that the proxy gates named the episode {name!r:.80} in the header "
            f"X-Doomcut-Episode. It gates {GATED}."
        )
        raise RefusalError(404, "doomcut_unknown_episode", message)
    ending = episodes.ended[name]
    if ending.outcome is None:
        raise RefusalError(410, "doomcut_lost", f"The episode {name!r:.80} is lost: {ending.loss}.")
    return ending.outcome


def _read_object(body: Any, *, example: str) -> dict[str, Any]:
    if not isinstance(body, dict):
        raise _bad(f"The body must be an object, such as {example}.")
    return body


def _read_reward(value: object) -> float | None:
    if value is None:
        return None
    if not isinstance(value, int | float):
        raise _bad(f"`reward` must be a finite number, or null after an error, not {value!r:.60}.")
    try:
        return checked_reward(value)
    except ValueError as error:
        raise _bad(f"`reward` is refused, and the episode is as it was: {error}.") from None


def _read_success(value: object) -> bool | None:
    try:
        return checked_success(value)
    except ValueError:
        raise _bad(f"`success` must be true, false or null, not {value!r:.60}.") from None


def _read_name(value: object, kind: str = "episode") -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        header = f"X-Doomcut-{kind.title()}"
        raise _bad(f"The `{kind}` is named by the text in its header {header}, not by {value!r:.60}.")
    return str(value).strip()


def _bad(message: str) -> RefusalError:
    return RefusalError(400, "doomcut_bad_request", message)
