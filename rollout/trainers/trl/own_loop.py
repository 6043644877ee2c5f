"""The gate in TRL's own tool loop.

Rank 0 opens a batch and sends each rank a part of it, which decides there without any further traffic. Once
TRL has the rewards, rank 0 closes the batch with the episodes of all ranks. In shadow mode nothing here may
change TRL's settings, tensors or random numbers.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...gating import Gate
from ...gating.adapting import check_can_train
from ...gating.batches import GateBatch
from ...gating.examples import Example
from ...gating.session import Session
from ..config_gate import without_gain
from ..reporting import Stopwatch
from ..task_picker import Offer, TaskPicker
from .checkpoints import restore_if_alike
from .environments import BatchEnvironments
from .loop import Conversation, RolloutLoop, Rollouts, Row, Rows, Tensors
from .loss import can_skip_tokens
from .options import unbias
from .ranks import Ranks
from .rewards import finished_only, judge_successes, success_rule, total_rewards
from .tool_episodes import ToolEpisodes, column_names_tasks, name_task, rows_name_tasks

NO_TOOLS = (
    "This trainer has no tools, so each episode is one reply and the gate has no turn to decide on. "
    "It trains as plain TRL does. Pass tools= or environment_factory= for the gate to act."
)


class OwnLoop(RolloutLoop):
    needs_sampler_ratio = False
    stale = False
    devices = 0
    totals_prefix = ""  # all of a gate's own metrics are totals

    def __init__(self, gate: Gate, success: Any) -> None:
        check_can_train(gate)
        self._aborts = gate.settings.mode == "abort"
        self.gate = gate
        self._success_given = success
        self._picker = TaskPicker[Row]()
        self.stopwatch = Stopwatch()

        # The state of the training batch that TRL is generating, if any.
        self.episodes: ToolEpisodes | None = None
        self._rows: Rows = []
        self._groups: list[tuple[str, int]] = []  # the task and visit of each, if the rows say them
        self._batch: GateBatch | None = None  # on rank 0
        self._examples: list[Example] = []  # of all ranks
        self._rewards = np.empty(0)

    def attach(self, trainer: Any, ranks: Ranks) -> list[str]:
        self._trainer = trainer
        self._ranks = ranks
        self.environments = BatchEnvironments(trainer)
        self._success = success_rule(self._success_given, trainer, self.gate)
        self.samples_from_policy = not (
            trainer.top_p < 1
            or (trainer.top_k or 0) > 0
            or trainer.min_p
            or trainer.repetition_penalty != 1
            or trainer.args.vllm_structured_outputs_regex
        )
        if not trainer.tools:
            return [NO_TOOLS]
        if trainer.max_completion_length is None:
            raise ValueError("with tools, TRL needs max_completion_length: it limits the whole episode")
        self._by_column = column_names_tasks(trainer.train_dataset)
        self._rows_name_tasks = self._by_column or rows_name_tasks(
            trainer.train_dataset, has_environment=trainer.environment_factories is not None
        )
        return unbias(trainer.args, trainer) if self._aborts else []

    def run(self, rows: Rows, generate_and_score: Callable[[Rows], Tensors]) -> Rollouts:
        if not (self._trainer.model.training and self._trainer.tools):
            return Rollouts(generate_and_score(rows))
        with self.stopwatch.running():
            self.environments.replace_closed()
            self._rows = self._choose_rows(rows) if self._rows_name_tasks else rows
        try:
            tensors = generate_and_score(self._rows)  # calls `start_sessions`, and then `score`
            with self.stopwatch.running():
                rollouts = self._close_batch(tensors)
            return replace(rollouts, gate_seconds=self.stopwatch.take())
        finally:
            if self._batch is not None:  # an error came before the batch was closed
                self.gate.cancel_batch(self._batch)
            self._batch = None
            self.episodes = None

    def start_sessions(self, prompts: list[Conversation]) -> list[Session]:
        """Start a session for each of this rank's rows, given their prompts after `reset`."""
        size = self._trainer.num_generations
        if self._rows_name_tasks:
            episodes = [group for group in self._groups for _ in range(size)]
        else:
            own_tasks = [name_task(row, prompt) for row, prompt in zip(self._rows, prompts, strict=True)]
            tasks = self._ranks.gather(own_tasks)
            visits = self._ranks.on_main(lambda: self.gate.take_visits(len(tasks) // size))
            episodes = [(task, visits[row // size]) for row, task in enumerate(tasks)]
        parts = self._ranks.on_main(lambda: self._open_batch([task for task, _ in episodes]))

        part = parts[self._ranks.index]
        own = range(len(episodes))[self._ranks.own_rows(len(episodes))]
        return [part.start(*episodes[row], sample=row % size) for row in own]

    def token_limit(self, prompt_tokens: int) -> int:
        """Return the length of completion at which TRL ends an episode."""
        trainer = self._trainer
        if trainer.use_vllm and trainer.vllm_mode == "colocate":
            context = trainer.vllm_generation.llm.llm_engine.model_config.max_model_len
        else:
            context = trainer.model.config.get_text_config().max_position_embeddings
        return min(trainer.max_completion_length, context - prompt_tokens)

    def score(self, calculate: Callable[[], torch.Tensor], prompts: Any, completions: Any) -> torch.Tensor:
        if self.episodes is None:
            return calculate()
        own = [session.example() for session in self.episodes.sessions]
        self._examples = self._ranks.gather(own)

        # Users' functions were written for whole episodes, so they are not shown the aborted ones.
        finished = [not example.outcome.aborted for example in own]
        functions = self._trainer.reward_funcs
        self._trainer.reward_funcs = [
            finished_only(function, finished, name)
            for function, name in zip(functions, self._trainer.reward_func_names, strict=True)
        ]
        try:
            rewards = calculate()
        finally:
            self._trainer.reward_funcs = functions

        aborted = [example.outcome.aborted for example in self._examples]
        rewards[torch.tensor(aborted, device=rewards.device)] = torch.nan
        self._rewards = rewards.double().cpu().numpy()
        return rewards

    def save_gate(self, folder: Path) -> None:
        self.gate.save(folder, overwrite=True)  # as the trainer replaces the rest of an old checkpoint

    def restore_gate(self, folder: Path) -> None:
        restore_if_alike(self.gate, folder)

    def close(self) -> None:
        """Do nothing, since this loop starts no process."""

    def _choose_rows(self, rows: Rows) -> Rows:
        """Return this rank's rows, with another group in the place of each that the gate passes over."""
        size = self._trainer.num_generations
        # A group may lie across ranks. The rank that has its first row speaks for it.
        numbered = list(enumerate(rows, start=self._ranks.index * len(rows)))
        own_offers = [self._offer(row) for number, row in numbered if number % size == 0]
        offers = self._ranks.gather(own_offers)
        self._groups, replacements = self._ranks.on_main(lambda: self._pick(offers))
        return [
            deepcopy(replacements[number // size]) if number // size in replacements else row
            for number, row in numbered
        ]

    def _offer(self, row: Row) -> Offer[Row]:
        task = name_task(row, row.get("prompt", []), by_column=self._by_column)
        # TRL may change a row in place, and the picker may need it again in a later step.
        return Offer(task, deepcopy(row) if self.gate.chooses_tasks else {})

    def _pick(self, offers: list[Offer[Row]]) -> tuple[list[tuple[str, int]], dict[int, Row]]:
        """Return each group's task and visit, and the new rows by the number of their group."""
        picks = self._picker.fill(offers, self.gate, lambda: self.gate.take_visits(1)[0])
        groups = [(pick.offer.task, pick.visit) for pick in picks]
        replacements = {
            number: pick.offer.row for number, pick in enumerate(picks) if pick.offer is not offers[number]
        }
        return groups, replacements

    def _open_batch(self, tasks: list[str]) -> list[GateBatch]:
        """Return a part of the batch for each rank."""
        self._batch = self.gate.open_batch(len(tasks))
        return [self._batch.part(rank, self._ranks.count, tasks) for rank in range(self._ranks.count)]

    def _close_batch(self, tensors: Tensors) -> Rollouts:
        assert self.episodes is not None
        totals = total_rewards(self._rewards, self._trainer.reward_weights)
        successes = judge_successes(self._success, self._rewards, self._trainer)
        examples = [
            example.with_reward(total, self.gate.settings.success_at, success)
            for example, total, success in zip(self._examples, totals, successes, strict=True)
        ]
        if not can_skip_tokens(self._trainer):
            # Skipping small advantages adds noise, which pays only if the learner leaves those tokens out.
            examples = [replace(each, outcome=replace(each.outcome, skip_below=0.0)) for each in examples]

        scale = self._ranks.on_main(self.gate.scale)  # before the gate has counted this batch
        metrics = {}
        if self._batch is not None:
            self.gate.close_batch(self._batch, examples)
            self._batch = None
            metrics = self.gate.metrics()
        if not self._aborts:
            return Rollouts(tensors, metrics=without_gain(metrics))
        return Rollouts(
            tensors,
            metrics=metrics,
            outcomes=[example.outcome for example in examples],
            rewards=self._rewards,
            turn_starts=self.episodes.turn_starts,
            scale=scale,
        )
