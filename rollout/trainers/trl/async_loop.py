"""The gate in the rollout process of `AsyncGRPOTrainer`.

It uses TRL's public hooks to pass over prompts, to abort, and to keep a group from being dropped. Three
private methods give what those lack: a turn's tool results, each function's rewards, and an advantage for
each token. In shadow mode nothing here may change what TRL generates or trains on.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, RolloutGroup, RolloutSample, TurnRecord

from ...gating import Gate
from ...gating.outcome import Outcome, advantages
from ...gating.scale import Scale, step_scale
from ...gating.state import GateState
from ...gating.timing import Timing
from ...gating.types import Metrics
from ...gating.verdict import RunVerdict
from ..config_gate import without_gain
from .async_episode import AsyncEpisode, TokenAdvantages, cut_to_advantages
from .environments import ReturningPool, release_from_rollout
from .hold_ups import HoldUps
from .loop import Conversation, Row
from .rewards import judge_successes, success_rule, total_rewards
from .tool_episodes import name_task

_episode: ContextVar[AsyncEpisode | None] = ContextVar("episode", default=None)
"""TRL runs each rollout as a task of its own, and does not tell its hooks which one calls them."""


@dataclass
class LoopFactory:
    """Takes the place of a trainer's `loop_cls`, and carries the gate to the rollout process."""

    base: type[AsyncRolloutLoop]
    """TRL's loop, or the user's subclass of it."""
    success: Any
    rows_name_tasks: bool = True
    by_column: bool = False
    state: GateState | None = None
    connection: Connection | None = None

    @property
    def generate_one(self) -> Callable[..., Any]:
        """TRL looks at this to see whether the loop may give rewards of its own."""
        return self.base.generate_one

    def __call__(self, **arguments: Any) -> AsyncRolloutLoop:
        return type(self.base.__name__, (GatedLoop, self.base), {})(self, **arguments)


@dataclass
class _Group:
    row: Row
    task: str | None
    """Where the row does not tell it, it is named after the first rollout's prompt, as `reset` left that."""
    visit: int
    scale: Scale | None
    episodes: dict[int, AsyncEpisode] = field(default_factory=dict)
    """Those that have ended, by the `id` of their completion, since TRL puts them in an order of its own."""
    outcomes: list[Outcome] = field(default_factory=list)
    advantages: list[TokenAdvantages] = field(default_factory=list)
    """One for each row that the learner gets."""


class GatedLoop(AsyncRolloutLoop):
    def __init__(self, factory: LoopFactory, **arguments: Any) -> None:
        super().__init__(**arguments)
        assert factory.state is not None
        self.gate = Gate.load(factory.state)
        self.reward_weights = torch.ones(len(self.reward_func_names))
        self._factory = factory
        self._corrects = self.gate.settings.mode == "abort"
        self._groups: dict[int, _Group] = {}
        self._group_ids = itertools.count()
        self._epoch_with_a_group: int | None = None
        self._hold_ups = HoldUps()
        factories: Any = self.environment_factories or {}
        for name, factory_of_pool in factories.items():
            self._environment_pool[name] = ReturningPool(self._environment_pool[name], factory_of_pool)
        threading.Thread(target=self._answer_trainer, name="doomcut", daemon=True).start()

    async def setup(self) -> None:
        # The trainer shows an error that is raised here, and not one from `__init__`.
        if len(self.reward_func_names) == 1 and self._factory.generate_one is AsyncRolloutLoop.generate_one:
            raise ValueError("nothing gives a reward: pass reward_funcs, or an environment with get_reward")
        self._success = success_rule(self._factory.success, self, self.gate)
        await super().setup()

    def filter_prompt(self, row_index: int, row: Row, epoch: int) -> bool:
        group_id = next(self._group_ids)  # TRL numbers its groups alike
        if not super().filter_prompt(row_index, row, epoch):
            return False
        with self._hold_ups.running():
            task = None
            if self._factory.rows_name_tasks:
                task = name_task(row, row.get("prompt", []), by_column=self._factory.by_column)
            visit = self.gate.take_visits(1)[0]
            # TRL ends a run in which a whole epoch is passed over, so each one's first group is not asked.
            if task is not None and epoch == self._epoch_with_a_group and not self.gate.wants(task, visit):
                return False
            self._epoch_with_a_group = epoch
            self._groups[group_id] = _Group(row, task, visit, scale=self.gate.scale())
        return True

    async def generate_one(self, prompt: Conversation, tools: list[Any], group_id: int = 0) -> Rollout:
        group = self._groups[group_id]
        with self._hold_ups.running():
            group.task = group.task or name_task(group.row, prompt)
            session = self.gate.start(group.task, group.visit)
        episode = AsyncEpisode(session, prompt, self.tokenizer)
        _episode.set(episode)
        rollout = await super().generate_one(prompt, tools, group_id=group_id)
        episode.end(rollout)
        if episode.aborted:
            started = time.perf_counter()
            await release_from_rollout()
            self._hold_ups.add_own_wait(time.perf_counter() - started)
        group.episodes[id(episode.rollout.completion)] = episode
        return episode.rollout

    async def generate_one_turn(self, prompt_ids: list[int]) -> TurnRecord:
        episode = _episode.get()
        if episode is None:
            return await super().generate_one_turn(prompt_ids)
        with self._hold_ups.running():
            if episode.stops():
                return episode.empty_reply(prompt_ids, self.eos_token_ids[0])
        reply = await super().generate_one_turn(prompt_ids)
        episode.add_reply(reply)
        self._hold_ups.add_reply()
        return reply

    async def _execute_tool_calls(self, tool_calls: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        result = await super()._execute_tool_calls(tool_calls, *args, **kwargs)
        episode = _episode.get()
        if episode is not None:
            episode.add_results(tool_calls, results=result[0])
        return result

    async def _calculate_rewards(self, group: RolloutGroup) -> np.ndarray:
        """Return `[functions, rollouts]`, with NaN for the aborted ones, and finish the sessions."""
        own = self._groups[group.group_id]
        episodes = [own.episodes[id(completion)] for completion in group.completions]
        finished = [row for row, episode in enumerate(episodes) if not episode.aborted]
        rewards = np.full((len(self.reward_func_names), len(episodes)), math.nan)
        if finished:  # users' functions were written for whole episodes, so they are shown no others
            rewards[:, finished] = await super()._calculate_rewards(_only_rows(group, finished))

        with self._hold_ups.running():
            own.scale = own.scale or self.gate.scale()  # before the gate has counted this group
            totals = total_rewards(rewards.T, self.reward_weights)
            successes = judge_successes(self._success, rewards.T, self)
            for episode, total, success in zip(episodes, totals, successes, strict=True):
                own.outcomes.append(episode.finish(total if math.isfinite(total) else None, success))
            self.gate.close_groups()
        self._weigh_logged_rewards(rewards, own.outcomes)
        return rewards

    def compute_advantages(self, group: RolloutGroup) -> np.ndarray:
        if not self._corrects:
            return super().compute_advantages(group)
        own = self._groups[group.group_id]
        with self._hold_ups.running():
            scale = step_scale(own.scale, [own.outcomes])
            # TRL takes a mean over the tokens of the groups whose rewards differ, and we train on others.
            factor = scale.trained_share / scale.varied_share / scale.group_std
            rows = []
            for row, by_turn in enumerate(advantages(own.outcomes)):
                episode = own.episodes[id(group.completions[row])]
                by_token = factor * episode.token_advantages(by_turn)
                kept = cut_to_advantages(group.completions_sequences[row], by_token)
                rows.append([sequence for sequence, _ in kept])
                own.advantages += [values for _, values in kept]
        if own.advantages:  # or else TRL would take rollouts to have no length, and run groups one at a time
            group.completions_sequences = rows

        # TRL logs these rewards, and drops the group if they are equal. Equal rewards can still differ from
        # the gate's forecasts, and to drop them would be a bias, so one is then moved by the least amount.
        rewards = group.rewards
        assert rewards is not None
        rewards[:] = np.array([outcome.estimated_reward for outcome in own.outcomes], dtype=float)
        known = np.flatnonzero(~np.isnan(rewards))
        if own.advantages and np.ptp(rewards[known]) == 0:
            rewards[known[0]] = np.nextafter(rewards[known[0]], math.inf)
        return np.zeros(len(rewards))  # `_score_group` replaces these

    async def _score_group(self, group: RolloutGroup) -> list[RolloutSample]:
        samples: list[Any] = await super()._score_group(group)
        own = self._groups.pop(group.group_id)
        if not (self._corrects and samples):
            return samples
        if not own.advantages:
            return []
        for sample, values in zip(samples, own.advantages, strict=True):
            sample.advantage = values
        return samples

    def _weigh_logged_rewards(self, rewards: np.ndarray, outcomes: list[Outcome]) -> None:
        """TRL's means count each rollout once. Add what it stands for beyond that."""
        for outcome, column in zip(outcomes, rewards.T, strict=True):
            weighted = [("reward", outcome.estimated_reward, outcome.group_weight)]
            for name, reward in zip(self.reward_func_names, column.tolist(), strict=True):
                weighted.append((f"rewards/{name}/mean", reward, outcome.group_weight * outcome.weight))
            for key, reward, weight in weighted:
                if reward is not None and math.isfinite(reward) and weight != 1:
                    self._rates[key][0] += (weight - 1) * reward
                    self._rates[key][1] += weight - 1

    def _answer_trainer(self) -> None:
        """Answer a step's `Timing` with the verdict and the metrics, and None with the gate's state."""
        connection = self._factory.connection
        assert connection is not None
        while True:
            try:
                timing = connection.recv()
            except EOFError:
                return
            try:
                connection.send(self.gate.snapshot() if timing is None else self._record_step(timing))
            except Exception as error:
                connection.send(error)

    def _record_step(self, timing: Timing) -> tuple[RunVerdict, Metrics]:
        lost = self._hold_ups.take_lost(timing.seconds, rollouts=self._kv_cap)
        timing = timing._replace(gate_seconds=lost)
        scale = self.gate.scale()
        if scale and self._corrects:  # a step is a fixed number of trained tokens
            timing = timing._replace(plain_steps=scale.varied_share / scale.trained_share / scale.episodes)
        verdict = self.gate.record_step(timing)
        metrics = self.gate.metrics()
        return verdict, metrics if self._corrects else without_gain(metrics)


def _only_rows(group: RolloutGroup, rows: list[int]) -> RolloutGroup:
    """Return a group of these rollouts alone, with all that the reward functions are given."""

    def chosen(column: list[Any]) -> list[Any]:
        return [column[row] for row in rows]

    if len(rows) == len(group.completions):
        return group
    return replace(
        group,
        prompts=chosen(group.prompts),
        completions=chosen(group.completions),
        completions_ids=chosen(group.completions_ids),
        reward_kwargs={key: chosen(column) for key, column in group.reward_kwargs.items()},
        env_rewards=chosen(group.env_rewards) if group.env_rewards else [],
        rollout_rewards=chosen(group.rollout_rewards),
    )
