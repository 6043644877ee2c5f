"""The gate around a Gymnasium environment whose observations and actions are text."""

from typing import Any, SupportsFloat

import gymnasium

from ..gating import Outcome
from ..gating.session import SessionSource, warn_once
from ..gating.transcript import Signal
from .episode import GatedEpisode, checked

KEY = "doomcut"
"""In `info` and in `options`."""


class GatedEnv(gymnasium.Wrapper[Any, str, Any, str]):
    """An abort comes as `truncated`, and an episode's rewards add up to its corrected reward.

    An abort's reward includes the gate's forecast of the rest, so a critic must not bootstrap from it.
    `info["doomcut"]` has the latest `decision`, the environment's own `reward`, and at the end the `outcome`.
    """

    def __init__(self, env: gymnasium.Env[Any, str], gate: SessionSource) -> None:
        super().__init__(env)
        self.gate = checked(gate)
        self._episode: GatedEpisode | None = None
        self._cut_short = False
        """Whether its last step went well, and was not the end."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The task is `options["task"]`, else `info["task"]`, else a digest of the first observation.

        `options["doomcut"]` is kept from the environment, and may hold `task`, `visit` and `sample`.
        """
        self._abandon()
        own = {}
        if options and KEY in options:
            options = dict(options)
            if unknown := set(own := options.pop(KEY)) - {"task", "visit", "sample"}:
                raise ValueError(f"options[{KEY!r}] takes task, visit and sample, not {unknown.pop()!r}")
        observation, info = self.env.reset(seed=seed, options=options)
        task = (options or {}).get("task", info.get("task"))
        self._episode = GatedEpisode(self.gate, observation, **{"task": task, **own})
        return observation, info

    def step(
        self, action: str, reply: str | None = None, **signals: Signal
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """`reply` is all that the policy wrote, if that is more than the action. `signals` go to the gate."""
        episode = self._episode
        if episode is None or episode.outcome:
            raise gymnasium.error.ResetNeeded("no episode is running; call reset() before step()")
        self._cut_short = False
        observation, earned, terminated, truncated, info = self.env.step(action)
        if "rejected" in info:
            signals.setdefault("error", bool(info["rejected"]))
        ended = terminated or truncated
        reward, done = episode.step(action if reply is None else reply, observation, earned, ended, **signals)
        self._cut_short = not done
        own = {"decision": episode.decision, "outcome": episode.outcome, "reward": earned}
        return observation, reward, terminated, truncated if ended else done, {**info, KEY: own}

    def finish(self) -> Outcome:
        """End the episode at a limit of your loop's own. Its reward is what it has earned so far."""
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("no episode is running; call reset() before finish()")
        self._cut_short = False
        return self._episode.finish()

    def close(self) -> None:
        self._abandon()
        super().close()

    def _abandon(self) -> None:
        """It may have broken, and an error is never a reward of 0."""
        if self._cut_short:
            warn_once(
                "An episode was reset or closed before its end, so the gate learns nothing from it. If a "
                "limit ended it, put TimeLimit inside GatedEnv, or call finish() first"
            )
        if self._episode:
            self._episode.abandon()
        self._episode, self._cut_short = None, False
