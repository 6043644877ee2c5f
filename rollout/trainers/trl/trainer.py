"""The trainer. TRL has no public hooks for a gate, so it overrides private methods."""

import inspect
import logging
import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer as TRLTrainer

from ...config.files import ConfigSource
from ...gating import Gate
from ...gating.adapting import GateSource, as_gate, split_success
from ...gating.outcome import advantages
from ...gating.scale import step_scale
from ...gating.timing import Timing
from ...gating.types import Metrics
from ...overrides import check_override
from ..clipping import ClipWatch
from ..collector import TrainingCollector
from ..gap import GapWatch
from ..reporting import Announcer, keys_to_log
from .checkpoints import GateCheckpoints
from .collector_loop import CollectorLoop
from .lockstep import generate_nothing, needs_lockstep
from .loop import Conversation, RolloutLoop, Rows, Tensors
from .loss import (
    applied_entropy_coef,
    can_skip_tokens,
    group_size,
    regularisers_of_audits,
    reward_divisor,
    set_advantages,
)
from .own_loop import OwnLoop
from .ranks import Ranks
from .rewards import estimate_reward_figures
from .tool_episodes import ToolEpisodes, without_examples

log = logging.getLogger(__name__)


class GRPOTrainer(GateCheckpoints, TRLTrainer):
    """TRL's trainer with a gate. It takes TRL's arguments, and at most one of these two:

    - `gate` is a `doomcut.Gate`, a dict of [its settings](gate.md#settings), or the path of a saved gate. By
      default it is `Gate()`. TRL runs the episodes as usual, with no config file and no Ray. A saved gate
      keeps its `mode`, so after a shadow run pass `{"path": folder, "mode": "abort"}`.
    - `doomcut` is [a config](settings.md), which needs no `model.name`. doomcut's collector then runs the
      episodes, in the config's environment.

    `success` names the reward function that says whether an episode [succeeded](#success).
    """

    args: GRPOConfig  # pyright: ignore[reportIncompatibleVariableOverride]
    """TRL's settings, after the changes that doomcut makes to them."""
    model: Any

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        *others: Any,
        doomcut: ConfigSource | None = None,
        gate: GateSource = None,
        success: Any = None,
        **options: Any,
    ) -> None:
        _check_overrides()
        if doomcut is not None and gate is not None:
            raise ValueError("pass gate= or doomcut=, and not both: a config holds its own gate's settings")
        by_position = inspect.signature(TRLTrainer).bind(model, reward_funcs, args, train_dataset, *others)
        arguments = dict(**by_position.arguments, **options)

        gate, success = split_success(gate, success)

        self._rollout_loop: RolloutLoop
        if doomcut is None:
            self._rollout_loop = OwnLoop(as_gate(gate), success)
        else:
            self._rollout_loop = CollectorLoop(doomcut, arguments, success)  # which adds to the arguments
        super().__init__(**arguments)

        self._ranks = Ranks(self.accelerator)
        for notice in self._rollout_loop.attach(self, self._ranks):
            if self._ranks.is_main:
                log.warning("%s", notice)
        self._clip_watch = ClipWatch("max_grad_norm", self.args.max_grad_norm)
        self._gap_watch = GapWatch()
        self._gate_metrics: Metrics = {}
        self._announcer = Announcer()
        self._timing: Timing | None = None  # of the batch that is being trained on, if the gate saw it
        self._latest_pass: Any = None
        self._announces_turns = False

    @property
    def gate(self) -> Gate:
        """The gate. With several ranks, only that of rank 0 learns and counts."""
        return self._rollout_loop.gate

    @property
    def collector(self) -> TrainingCollector:
        """With `doomcut=`, the collector. It runs on rank 0 alone, during `train` or `evaluate`."""
        if not isinstance(self._rollout_loop, CollectorLoop):
            raise AttributeError("only a trainer that was given doomcut= has a collector")
        return self._rollout_loop.collector

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # The collector's workers must end after an error too, of which no callback is told.
        try:
            return super().train(*args, **kwargs)
        finally:
            self.is_in_train = False  # after an error, transformers leaves it set
            self._rollout_loop.close()
            self._announcer.say()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # Outside `train`, an evaluation starts workers of its own, which must end with it.
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            if not self.is_in_train:
                self._rollout_loop.close()

    def _generate_and_score_completions(self, inputs: Rows) -> Tensors:
        # TRL computes its advantages and its figures of the rewards in here, from finished episodes alone.
        # That is biased once some are aborted, so both are replaced.
        rollouts = self._rollout_loop.run(inputs, super()._generate_and_score_completions)
        if rollouts.metrics:
            self._gate_metrics = rollouts.metrics
            self._log_metrics(rollouts.metrics, totals=self._rollout_loop.totals_prefix)
            devices = self._ranks.count + self._rollout_loop.devices
            self._timing = Timing(seconds=0, gate_seconds=rollouts.gate_seconds, devices=devices)
        # Without this column in TRL's table of completions, a reader would take an abort for a failure.
        aborted = [outcome.aborted for outcome in rollouts.outcomes]
        self._logs["extra"]["doomcut_aborted"].extend(aborted or [False] * len(inputs) * self._ranks.count)
        if not rollouts.outcomes:
            return rollouts.tensors

        size = group_size(self)
        groups = [rollouts.outcomes[first : first + size] for first in range(0, len(rollouts.outcomes), size)]
        scale = step_scale(rollouts.scale, groups)
        divisor = reward_divisor(self, scale)
        by_turn = [[value / divisor for value in row] for group in groups for row in advantages(group)]
        set_advantages(self, rollouts, by_turn, scale=scale, own=self._ranks.own_rows(len(by_turn)))

        # TRL's table of completions has room for one advantage a row, so it gets the first turn's.
        table = self._logs["advantages"]
        for _ in range(min(len(by_turn), len(table))):
            table.pop()
        table.extend(row[0] if row else 0.0 for row in by_turn)
        if self.model.training:
            figures = estimate_reward_figures(
                rollouts.rewards, rollouts.outcomes, names=self.reward_func_names, group_size=size
            )
            for key, value in figures.items():
                self._metrics["train"][key][-1] = value
        return rollouts.tensors

    def _tool_call_loop(
        self,
        prompts: list[Conversation],
        prompt_ids: list[list[int]],
        completion_ids: list[list[int]],
        completions: list[Conversation],
        logprobs: list[list[float | None]] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Only here can the episodes be seen while they run: TRL's loop grows these lists in place.
        loop = self._rollout_loop
        assert isinstance(loop, OwnLoop)  # the collector refuses tools
        if self.model.training:
            with loop.stopwatch.running():
                sessions = loop.start_sessions(prompts)
            loop.episodes = ToolEpisodes(
                sessions=sessions,
                prompts=[without_examples(prompt) for prompt in prompts],
                completions=completions,
                completion_ids=completion_ids,
                logprobs=logprobs,
                token_limits=[loop.token_limit(len(ids)) for ids in prompt_ids],
            )
        in_lockstep = needs_lockstep(self)
        self._announces_turns = in_lockstep
        try:
            result = super()._tool_call_loop(
                prompts, prompt_ids, completion_ids, completions, logprobs, *args, **kwargs
            )
        finally:
            self._announces_turns = False
        while in_lockstep and self._ranks.any(False):
            generate_nothing(self)
        if loop.episodes:
            with loop.stopwatch.running():
                loop.episodes.finish(tool_mask=result[0])
        return result

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        # This tells the ranks that have left TRL's loop that another turn follows.
        if self._announces_turns:
            self._ranks.any(True)
        return super()._generate_single_turn(*args, **kwargs)

    def _get_tool_suffix_ids(self, tool_messages: Conversation) -> list[int]:
        # TRL calls this once a turn for each episode, between its tools and its next reply. To abort one, we
        # return a tool result that is too long. TRL then drops it and generates no more for the row, and its
        # own code keeps the images aligned and, under vLLM, the ranks in step.
        ids = super()._get_tool_suffix_ids(tool_messages)
        loop = self._rollout_loop
        assert isinstance(loop, OwnLoop)
        if not loop.episodes:
            return ids
        with loop.stopwatch.running():
            row = loop.episodes.find_row(tool_messages[-1])
            if not loop.episodes.check(row, result_tokens=len(ids)):
                return ids
            loop.environments.release(row)
        assert self.max_completion_length is not None
        return [ids[0]] * (self.max_completion_length + 1)

    def _calculate_rewards(
        self, inputs: Rows, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> torch.Tensor:
        # An aborted episode has no reward, but TRL would score it like any other.
        calculate = partial(super()._calculate_rewards, inputs, prompts, completions, completion_ids_list)
        return self._rollout_loop.score(calculate, prompts, completions)

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        # TRL's loss does not return its log-probabilities, and a second forward pass would be costly.
        self._latest_pass = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        return self._latest_pass

    def _compute_loss(self, model: Any, inputs: Tensors) -> torch.Tensor:
        # TRL's loss accepts an advantage for each token, but knows of no weights for its other terms.
        corrected = inputs["advantages"].dim() == 2
        if corrected:
            # TRL trims the padding of each micro-batch, but only from the tensors that it knows.
            width = inputs["completion_ids"].size(1)
            ours = {key: inputs[key][:, :width] for key in ("advantages", "token_weights")}
            inputs = inputs | ours

        # Within the loss, all that `use_vllm` does is to turn on the importance ratio for the sampler.
        use_vllm = self.use_vllm
        entropy_coef = applied_entropy_coef(self)
        self.use_vllm = use_vllm or self._rollout_loop.needs_sampler_ratio
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = use_vllm
        logprobs, entropies, _ = self._latest_pass
        self._latest_pass = None  # it holds on to the graph

        if corrected:
            loss = loss + regularisers_of_audits(
                self, inputs, logprobs=logprobs, entropies=entropies, entropy_coef=entropy_coef
            )
        if corrected and self.model.training and can_skip_tokens(self):
            # A micro-batch whose tokens were all skipped must not count in TRL's mean of the entropy.
            has_advantage = bool(inputs["advantages"].any())
            if not self._ranks.any(has_advantage):
                self._metrics["train"]["entropy"][-1] = math.nan
        if self.model.training and "sampling_per_token_logps" in inputs:
            # Where a batch serves several updates, TRL has kept the model's values from before the first.
            if not self._rollout_loop.stale:
                logprobs = inputs.get("old_per_token_logps", logprobs)
            mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
            self._gap_watch.add(inputs["sampling_per_token_logps"], logprobs, mask)
        return loss

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        loss = super().training_step(*args, **kwargs)  # which generates a batch, if one is due
        self._time_batch(time.perf_counter() - started)
        # The gap to the sampler is logged once for each optimizer step, over all micro-batches and ranks.
        if self.accelerator.sync_gradients and self._gap_watch.parts:
            self._gap_watch.parts = self._ranks.gather(self._gap_watch.parts)
            warns = self._ranks.is_main and self._rollout_loop.samples_from_policy
            self._log_metrics(self._gap_watch.close(warns=warns))
        return loss

    def _time_batch(self, seconds: float) -> None:
        """Add a micro-batch's time to that of its batch, and after the last one get the gate's verdict."""
        if self._timing is None:
            return
        self._timing = self._timing._replace(seconds=self._timing.seconds + seconds)
        assert self.args.steps_per_generation is not None  # TRL's config fills it in
        if self._step % (self.args.steps_per_generation * self.num_iterations) == 0:
            self._announcer.see(self.gate.record_step(self._timing))
            self._timing = None
        if self.accelerator.sync_gradients:
            self._log_metrics(self.gate.verdict().metrics(), totals="")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # The gradient's norm from before the clip is passed nowhere else.
        self._clip_watch.see(logs.get("grad_norm"), self._gate_metrics)
        super().log(logs, start_time)

    def _log_metrics(self, metrics: Metrics, totals: str | None = None) -> None:
        """TRL logs each key's mean since the last log. Keys that start with `totals` keep only the latest."""
        for key, value in keys_to_log(metrics, log_all=self.gate.settings.log_all).items():
            values = self._metrics["train"][key]
            if totals is not None and key.removeprefix("doomcut/").startswith(totals):
                values.clear()
            values.append(math.nan if value is None else value)

    def _save_gate(self, folder: Path) -> None:
        self._rollout_loop.save_gate(folder)

    def _restore_gate(self, folder: Path) -> None:
        self._rollout_loop.restore_gate(folder)


def _check_overrides() -> None:
    for method in (
        GRPOTrainer._generate_and_score_completions,
        GRPOTrainer._tool_call_loop,
        GRPOTrainer._generate_single_turn,
        GRPOTrainer._get_tool_suffix_ids,
        GRPOTrainer._calculate_rewards,
        GRPOTrainer._get_per_token_logps_and_entropies,
        GRPOTrainer._compute_loss,
        GRPOTrainer._save_checkpoint,
        GRPOTrainer._load_optimizer_and_scheduler,
    ):
        check_override(method, TRLTrainer, tested="trl==1.20.*")
