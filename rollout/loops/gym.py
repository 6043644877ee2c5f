"""Puts the gate around a Gymnasium environment whose observations and actions are text."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from ..gating import Outcome
from ..gating.session import SessionSource
from ..gating.types import Signal
from .episode import GatedEpisode, check_gate

KEY = "doomcut"
"""The wrapper's own key, in `info` and in `options`."""


class GatedEnv(gymnasium.Wrapper[Any, str, Any, str]):
    """A Gymnasium wrapper that aborts doomed episodes, and pays out the corrected reward.

    Actions are strings, and observations are strings or OpenAI-format messages. Share one gate among all your
    environments. Across processes, pass a [`SharedGate`](gate.md#sharedgate), or make a gate inside each
    process, which then learns alone and keeps its own recall. `examples/gym_wrapper.py` is a whole loop.

    - An abort sets `truncated`. Its reward includes the forecast for the rest of the episode, so **a critic
      must not bootstrap from it**.
    - An episode's rewards add up to its corrected reward, wherever your loop cuts it. Each step's mean is its
      true reward, so discounted returns stay unbiased too. Rewards are unchanged until an episode is flagged
      as doomed, and always in shadow mode.
    - `info["doomcut"]` has the latest `decision`, the environment's own `reward`, and at the end the
      `outcome`, which you can pass to `doomcut.advantages`.
    - The last `info["success"]` or `info["is_success"]` says whether an episode succeeded. In an environment
      that has never given either, a success is an episode whose rewards add up to the gate's `success_at`.
    - If you reset in mid-episode, as at a limit of your own, the episode's reward is what it has earned so
      far. One whose step raised, or that is closed early, counts as an error, and teaches the gate nothing.
    - Validate on the environment without the wrapper.
    """

    def __init__(self, env: gymnasium.Env[Any, str], gate: SessionSource) -> None:
        super().__init__(env)
        check_gate(gate)
        self.gate = gate
        self._episode: GatedEpisode | None = None
        self._cut_short = False
        """Whether a reset now would cut an episode short: its last step went well, and was not the end."""
        self._gives_verdicts = False
        self._verdict: bool | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode. Its task is `options["task"]`, `info["task"]` or a hash of the first observation.

        `options["doomcut"]` may hold `task`, `visit` and `sample` for [`Gate.start`](gate.md#gatestart). The
        environment does not see it.
        """
        if self._cut_short:
            self.finish()
        self._abandon()
        own = {}
        if options and KEY in options:
            options = dict(options)
            own = options.pop(KEY)
            unknown = set(own) - {"task", "visit", "sample"}
            if unknown:
                raise ValueError(f"options[{KEY!r}] takes task, visit and sample, not {unknown.pop()!r}")
        observation, info = self.env.reset(seed=seed, options=options)
        # An environment may give its verdict only with a win, or only at an end that it reaches by itself.
        self._verdict = False if self._gives_verdicts else None
        self._read_verdict(info)
        task = (options or {}).get("task", info.get("task"))
        self._episode = GatedEpisode(self.gate, observation, **{"task": task, **own})
        return observation, info

    def step(
        self, action: str, reply: str | None = None, **signals: Signal
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the environment, and ask the gate whether the episode goes on.

        If the policy wrote more than the action, pass all of it as `reply`. The `signals`, such as
        `tokens=n`, go to [`Session.check`](gate.md#sessioncheck).
        """
        episode = self._episode
        if episode is None or episode.outcome:
            raise gymnasium.error.ResetNeeded("no episode is running; call reset() before step()")
        self._cut_short = False
        observation, earned, terminated, truncated, info = self.env.step(action)
        if "rejected" in info:
            signals.setdefault("error", bool(info["rejected"]))
        ended = terminated or truncated
        self._read_verdict(info)
        said = action if reply is None else reply
        reward, done = episode.step(said, observation, earned, ended, success=self._verdict, **signals)
        self._cut_short = not done
        own = {"decision": episode.decision, "outcome": episode.outcome, "reward": earned}
        if not ended:
            truncated = done
        return observation, reward, terminated, truncated, {**info, KEY: own}

    def finish(self) -> Outcome:
        """End an episode that a limit in your own loop has cut, as `reset` would, and return its outcome."""
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("no episode is running; call reset() before finish()")
        self._cut_short = False
        return self._episode.finish()

    def close(self) -> None:
        self._abandon()
        super().close()

    def _read_verdict(self, info: dict[str, Any]) -> None:
        verdict = info.get("success", info.get("is_success"))
        if np.isscalar(verdict) and verdict in (True, False):  # a share of progress is no verdict
            self._verdict = bool(verdict)
            self._gives_verdicts = True

    def _abandon(self) -> None:
        """End the running episode without a reward. It may have broken, and an error is never a 0."""
        if self._episode:
            self._episode.abandon()
        self._episode = None
        self._cut_short = False
