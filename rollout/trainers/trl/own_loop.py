"""## In TRL's own tool loop

Your data set, `tools` or `environment_factory`, reward functions and generation settings stay as they are.
With `gate={"mode": "shadow"}`, the gate only watches: the settings, rollouts, random numbers and loss are
exactly TRL's. The log then leaves out the gain and the variance under `payoff/`, which describe advantages
that the job does not use.

- **Success.** An episode succeeds if TRL's total weighted reward is at least `success_at`. Set that to suit
  your rewards. A new gate aborts nothing until it has seen 20 successes and 20 failures of more than one turn
  (one reply and its tool results).
- **Aborts.** The gate decides after each turn's tool calls, and an aborted episode ends on its last call.
  Without tools there is nothing to decide, and the trainer says so. `skip_tasks` has no effect.
- **Reward functions** and `get_reward` are called only on finished episodes. They must not rely on getting
  whole groups, or on being called on every rank. A reward model reads every row, and its score for an aborted
  one is dropped.
- **Tasks.** The gate keeps a history of each task, named by the column `task`. Without that column, rows are
  one task if their columns and their prompts after `reset` are equal. Images are not compared.
- **Ranks.** Rank 0 owns the gate, and divides each batch's allowed aborts among the ranks.
- **Time.** TRL generates each turn for the whole batch, and waits for the longest reply. Aborts make those
  batches smaller, but seldom remove one, so they may save more tokens than time.
"""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...gating import Gate
from ...gating.dataset import Example
from ...gating.outcome import Outcome, advantages
from ...gating.rule import Rule
from ...gating.session import Session
from ...gating.settings import Settings
from ..online_gate import without_gain
from ..trl_options import unbias
from .base import Corrected, Rows
from .episodes import Conversation, Episodes, name_task
from .rewards import finished_only, total_rewards

log = logging.getLogger(__name__)

NO_TURNS = (
    "This trainer has no tools, so each episode is one reply and the gate has no turn to decide on. "
    "It trains as plain TRL does. Pass tools= or environment_factory= for the gate to act."
)


@dataclass
class _Batch:
    """A batch for training, while it is generated and scored."""

    rows: Rows
    rule: Rule | None = None
    """On rank 0, until the gate has learnt from the batch."""
    episodes: Episodes | None = None
    examples: list[Example] = field(default_factory=list)
    """Of every rank, as are the `rewards`, `[episodes, functions]`."""
    rewards: np.ndarray = field(default_factory=lambda: np.empty(0))


class OwnLoop(Corrected):
    _gate: Gate | None = None
    _open: _Batch | None = None

    def _init_own_loop(self, gate: Gate, *arguments: Any, **options: Any) -> None:
        Gate(**gate.settings.model_dump())  # it refuses aborts without audits, which a frozen gate allows
        super().__init__(*arguments, **options)
        self._gate = gate
        if not self.tools:
            self._notify([NO_TURNS])
        elif self.max_completion_length is None:
            raise ValueError("with tools, TRL needs max_completion_length: it limits the whole episode")
        elif gate.settings.mode == "abort":
            self._notify(unbias(self.args, self))

    @property
    def gate(self) -> Gate:
        assert self._gate
        return self._gate

    def _generate_and_score_completions(self, inputs: Rows) -> dict[str, Any]:
        if not (self._gate and self.tools and self._training):
            return super()._generate_and_score_completions(inputs)
        self._open = batch = _Batch(inputs)
        try:
            output: dict[str, Any] = super()._generate_and_score_completions(inputs)
            outcomes = self._close(batch)
        finally:
            self._open = None
            if batch.rule:
                self._gate.cancel_batch(batch.rule)
        if self._gate.settings.mode == "abort":
            self._correct(output, batch, outcomes)
        return output

    def _tool_call_loop(
        self,
        prompts: list[Conversation],
        prompt_ids: list[list[int]],
        completion_ids: list[list[int]],
        completions: list[Conversation],
        logprobs: Any,
        *others: Any,
        **options: Any,
    ) -> Any:
        given = prompts, prompt_ids, completion_ids, completions, logprobs, *others
        if not (batch := self._open):
            return super()._tool_call_loop(*given, **options)
        sessions = self._start([name_task(*pair) for pair in zip(batch.rows, prompts, strict=True)])
        limits = [min(self.max_completion_length or 0, self._context - len(ids)) for ids in prompt_ids]
        batch.episodes = Episodes(sessions, prompts, completions, completion_ids, logprobs, limits)
        result = super()._tool_call_loop(*given, **options)
        batch.examples = self._gather(batch.episodes.finish(tool_mask=result[0]))
        return result

    def _get_tool_suffix_ids(self, tool_messages: Conversation) -> list[int]:
        """An aborted episode leaves by TRL's own exit for a tool result that is too long.

        TRL then drops that result and generates no more for the row. It also keeps images aligned, and keeps
        the ranks in step under vLLM, so we make no call to a generator ourselves.
        """
        ids, batch = super()._get_tool_suffix_ids(tool_messages), self._open
        if batch and batch.episodes and batch.episodes.stops(tool_messages, len(ids)):
            return ids[:1] * ((self.max_completion_length or 0) + 1)
        return ids

    def _calculate_rewards(self, inputs: Rows, *others: Any, **options: Any) -> torch.Tensor:
        if not (batch := self._open):
            return super()._calculate_rewards(inputs, *others, **options)
        finished, functions = (
            np.array([not each.outcome.aborted for each in batch.examples]),
            self.reward_funcs,
        )
        own, names = finished[self._own(len(inputs))].tolist(), self.reward_func_names
        self.reward_funcs = [
            finished_only(each, own, name) for each, name in zip(functions, names, strict=True)
        ]
        try:
            rewards = super()._calculate_rewards(inputs, *others, **options)
        finally:
            self.reward_funcs = functions
        rewards[torch.tensor(~finished, device=rewards.device)] = torch.nan
        batch.rewards = rewards.double().cpu().numpy()
        return rewards

    @property
    def _context(self) -> int:
        """The length at which TRL ends an episode, prompt included."""
        owner: Any = self
        if self.use_vllm and self.vllm_mode == "colocate":
            return owner.vllm_generation.llm.llm_engine.model_config.max_model_len
        return owner.model.config.get_text_config().max_position_embeddings

    def _start(self, own_tasks: list[str]) -> list[Session]:
        tasks, size, own = self._gather(own_tasks), self.num_generations, self._own(len(own_tasks))
        assert size
        settings, visits, rules = self._on_rank_0(self._issue, tasks, len(tasks) // size)
        rule, follower = rules[self.accelerator.process_index], Gate(**settings.model_dump())
        follower.follow(rule, [])
        sessions = []
        for row, task in enumerate(own_tasks, own.start):
            terms = rule.terms_for(task, visit := visits[row // size])
            # A skip adds noise, which pays only if the learner leaves those tokens out.
            terms = terms if self._cuts_tails else replace(terms, skip_below=0.0)
            sessions.append(follower.start(task, visit, row % size, terms=terms))
        return sessions

    def _issue(self, tasks: list[str], groups: int) -> tuple[Settings, range, list[Rule]]:
        assert self._open
        gate, ranks = self.gate, self.accelerator.num_processes
        rule = self._open.rule = gate.open_batch(len(tasks))
        return gate.settings, gate.take_visits(groups), [rule.share(n, ranks, tasks) for n in range(ranks)]

    def _close(self, batch: _Batch) -> list[Outcome]:
        totals, gate = total_rewards(batch.rewards, self.reward_weights).tolist(), self.gate
        pairs = zip(batch.examples, totals, strict=True)
        examples = [example.rewarded(total, gate.settings.success_at) for example, total in pairs]
        rule, batch.rule = batch.rule, None
        if rule:
            gate.close_batch(rule, examples)
            metrics = gate.metrics()
            self._record(metrics if gate.settings.mode == "abort" else without_gain(metrics), totals="")
        return [example.outcome for example in examples]

    def _correct(self, output: dict[str, Any], batch: _Batch, outcomes: list[Outcome]) -> None:
        size, own = self.num_generations, self._own(len(batch.rows))
        assert size and batch.episodes
        groups = (outcomes[first : first + size] for first in range(0, len(outcomes), size))
        credits = [row for group in groups for row in advantages(group)]
        mask = (output["completion_mask"] * output["tool_mask"]).cpu().numpy()
        by_turn = credits[own], [outcome.turn_weights for outcome in outcomes[own]]
        by_token, weights = (batch.episodes.spread(each, mask) for each in by_turn)
        self._set_advantages(output, by_token, weights, shown=(row[0] for row in credits))
        self._reward_log.correct(
            self._metrics["train"],
            batch.rewards,
            totals=np.array([outcome.reward for outcome in outcomes], np.float64),
            corrected=np.array([outcome.corrected_reward for outcome in outcomes], np.float64),
            weights=np.array([outcome.weight for outcome in outcomes]),
            flagged=np.array([outcome.flag_turn is not None for outcome in outcomes]),
            group_size=size,
        )

    def _save_gate(self, folder: Path) -> None:
        self.gate.save(folder)

    def _load_gate(self, folder: Path) -> None:
        """Into the gate that the script may hold. Its settings stay, so a shadow run may begin to abort."""
        gate = self.gate
        if type(Gate.load(folder).controller) is not type(gate.controller):
            log.warning("The gate in %s is ignored: of it and the given gate, only one is frozen", folder)
            return
        saved = Gate.load(folder, **gate.settings.model_dump())
        Gate.__init__(gate, spawn=gate.spawn, controller=saved.controller)
