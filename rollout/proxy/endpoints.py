"""## Rewards and advantages

The proxy answers these routes itself. They also work under `/v1`.

- `POST /doomcut/reward` with `{"episode": "e7", "reward": 1}` ends an episode. It returns
  [the outcome](gate.md#outcome), with `corrected_reward`, `turn_weights`, and whether the transcript is
  `stored` yet.
- `POST /doomcut/advantages` with `{"episodes": ["e7", "e8"]}` takes one group that has ended. It returns
  `advantages`, with a number for each turn of each episode, and the `outcomes`.
- `GET /doomcut/metrics` returns [the metrics](metrics.md).

Train on `corrected_reward` or on the advantages, never on the surviving episodes alone. The gradient is then
unbiased, if your loss is
[summed over tokens and divided by a constant](advantages.md#keeping-the-gradient-unbiased).

- Post the reward `null` after an abort or an error. An aborted episode's reward is ignored, and an error is
  never a reward of 0.
- Posting the same reward again gets the same answer. A different reward gets 409, and an unknown episode gets
  404.
- An episode with no reward, and no request for `--lost-after` seconds, is *lost*. The gate learns nothing
  from it, and its reward gets 410.
- The outcomes of the latest 32,768 episodes are kept. Once its reward is posted, an episode's name is free,
  and a new first request begins another episode.
"""

import json
import sys
from typing import Any

from ..gating import Outcome, advantages
from ..transcripts.fields import listed
from .endings import Ending
from .episodes import Episodes
from .errors import RefusalError


async def reward(episodes: Episodes, body: bytes) -> dict[str, Any]:
    """Ends an episode. A repeat gets the same answer, and an aborted episode's reward is ignored."""
    fields = _object(body, '{"episode": "NAME", "reward": 1.0}')
    name, value = _name(fields.get("episode")), fields.get("reward")
    if value is not None and not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
        raise _bad(f"`reward` must be a finite number, or null after an error, not {value!r:.60}.")
    if episode := episodes.open.get(name):
        if "reward" not in fields:
            raise _bad("`reward` is missing. Give a number, or null if the episode ended in an error.")
        episodes.finish(episode, None if value is None else float(value))
    ending, outcome = _ended(episodes, name)
    if not outcome.aborted and outcome.reward != fields.get("reward", outcome.reward):
        earlier = f"The episode {name!r:.80} already has the reward {json.dumps(outcome.reward)}."
        raise RefusalError(409, "doomcut_conflict", earlier)
    ending.collected = True
    return _describe(name, outcome) | {"stored": await episodes.stored(name)}


async def group_advantages(episodes: Episodes, body: bytes) -> dict[str, Any]:
    given = _object(body, '{"episodes": ["NAME", ...]}').get("episodes")
    if not isinstance(given, list) or not given:
        raise _bad("`episodes` must list the names of one group's episodes.")
    if len(set(names := [_name(each) for each in given])) < len(names):
        raise _bad("`episodes` names an episode twice.")
    if running := [repr(name) for name in names if name in episodes.open]:
        raise RefusalError(409, "doomcut_open", f"Post the reward of {listed(running)} first.")
    outcomes = [_ended(episodes, name)[1] for name in names]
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


def _ended(episodes: Episodes, name: str) -> tuple[Ending, Outcome]:
    if not (ending := episodes.ended.get(name)):
        unknown = f"No recent request named the episode {name!r:.80} in the header X-Doomcut-Episode."
        raise RefusalError(404, "doomcut_unknown_episode", unknown)
    if not ending.outcome:
        lost = f"The episode {name!r:.80} is lost: it was idle for over --lost-after, or the proxy restarted."
        raise RefusalError(410, "doomcut_lost", lost)
    return ending, ending.outcome


def _object(body: bytes, example: str) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise _bad(f"The body is not JSON ({error}). Send {example}.") from None
    if not isinstance(fields, dict):
        raise _bad(f"The body must be an object, such as {example}.")
    return fields


def _name(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise _bad(
            f"An `episode` is named by the text in its header X-Doomcut-Episode, not by {value!r:.60}."
        )
    return str(value).strip()


def _bad(message: str) -> RefusalError:
    return RefusalError(400, "doomcut_bad_request", message)
