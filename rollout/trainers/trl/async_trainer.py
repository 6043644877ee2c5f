"""The asynchronous trainer. Its gate runs in TRL's rollout process, in async_loop.py."""

import inspect
import logging
import multiprocessing
import time
from collections.abc import Callable
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer as TRLTrainer
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from ...gating import Gate
from ...gating.adapting import GateSource, as_gate, check_can_train, split_success
from ...gating.timing import Timing
from ...gating.types import Metrics
from ...overrides import check_override
from ..clipping import ClipWatch
from ..pace import Pace
from ..reporting import Announcer, keys_to_log
from .async_loop import GatedLoop, LoopFactory
from .checkpoints import GateCheckpoints, restore_if_alike
from .own_loop import NO_TOOLS
from .ranks import Ranks
from .tool_episodes import column_names_tasks, rows_name_tasks

log = logging.getLogger(__name__)

_FILTER = (
    "TRL drops groups of equal rewards after it has paid for them. The gate takes over that job: it passes "
    "over most of them before they start, and corrects the advantages for it."
)
_OWN_ADVANTAGES = "The compute_advantages of your loop_cls is not used: the gate's correct for its aborts."


class AsyncGRPOTrainer(GateCheckpoints, TRLTrainer):
    """TRL's asynchronous trainer with a gate. It takes TRL's arguments, and `GRPOTrainer`'s `gate` and
    `success`. A subclass may set its own `loop_cls`, as in TRL.
    """

    args: Any

    def __init__(self, *args: Any, gate: GateSource = None, success: Any = None, **options: Any) -> None:
        _check_overrides()
        arguments = inspect.signature(TRLTrainer).bind(*args, **options).arguments
        gate, success = split_success(gate, success)
        self.gate: Gate = as_gate(gate)
        """The gate. It learns in the rollout process, and is brought up to date at each checkpoint and when
        training ends."""
        check_can_train(self.gate)
        has_environment = arguments.get("environment_factory") is not None
        self._is_gated = has_environment or bool(arguments.get("tools"))
        self._corrects = self._is_gated and self.gate.settings.mode == "abort"
        self._factory = LoopFactory(base=self.loop_cls, success=success)
        if self._is_gated:
            self.loop_cls = self._factory  # pyright: ignore[reportAttributeAccessIssue]
        super().__init__(*args, **options)

        self._factory.by_column = column_names_tasks(self.train_dataset)
        self._factory.rows_name_tasks = self._factory.by_column or rows_name_tasks(
            self.train_dataset, has_environment=has_environment
        )
        self._ranks = Ranks(self.accelerator)
        self._announcer = Announcer()
        self._clip_watch = ClipWatch("max_grad_norm", self.args.max_grad_norm)
        self._gate_metrics: Metrics = {}
        self._usual_tokens: torch.Tensor | None = None
        self._connection: Connection | None = None
        self._step_started = 0.0
        self._pace = Pace()
        if self._ranks.is_main:
            for notice in self._notices():
                log.warning("%s", notice)
            if self._is_gated:
                self.add_callback(_Events(self._begin, self._end_step, self._fetch_gate))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._factory.state = self.gate.snapshot()
        self._connection, self._factory.connection = multiprocessing.Pipe()
        try:
            return super().train(*args, **kwargs)
        finally:
            self._connection.close()
            self._factory.connection.close()
            self._announcer.say()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """TRL divides by the step's tokens, which depend on the aborts. Those of earlier steps do not."""
        batches, tokens = super().get_batch_samples(*args, **kwargs)
        if not self._corrects:
            return batches, tokens
        usual = tokens if self._usual_tokens is None else self._usual_tokens
        self._usual_tokens = usual + (tokens - usual) / 4
        return batches, usual

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        self._clip_watch.see(logs.get("grad_norm"), self._gate_metrics)
        logs.update(keys_to_log(self._gate_metrics, log_all=self.gate.settings.log_all))
        super().log(logs, start_time)

    def _notices(self) -> list[str]:
        if not self._is_gated:
            return [NO_TOOLS]
        notices = []
        if self.gate.chooses_tasks and self._factory.rows_name_tasks:
            notices.append(_FILTER)
        if (
            self._corrects
            and self._factory.base.compute_advantages is not AsyncRolloutLoop.compute_advantages
        ):
            notices.append(_OWN_ADVANTAGES)
        return notices

    def _begin(self) -> None:
        self._step_started = time.perf_counter()
        self._pace = Pace()

    def _end_step(self) -> None:
        now = time.perf_counter()
        seconds = now - self._step_started
        self._step_started = now
        waited = self._metrics["train"]["perf/rollout_wait_s"][-1]
        token_seconds = self._pace.token_seconds(seconds, waited=waited)
        timing = Timing(seconds, devices=self._devices, token_seconds=token_seconds)
        verdict, metrics = self._ask_loop(timing)
        self._announcer.see(verdict)
        self._gate_metrics = metrics | verdict.metrics()

    @cached_property
    def _devices(self) -> int:
        assert self.vllm_client is not None
        return self._ranks.count + self.vllm_client.get_world_size()

    def _fetch_gate(self) -> None:
        self.gate.restore(self._ask_loop(None))

    def _ask_loop(self, question: Timing | None) -> Any:
        assert self._connection is not None and self.rollout_worker is not None
        self._connection.send(question)
        while not self._connection.poll(1):
            self.rollout_worker.check_health(self.args.rollout_worker_timeout)
        answer = self._connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _save_gate(self, folder: Path) -> None:
        if self._is_gated:
            self._fetch_gate()
        self.gate.save(folder, overwrite=True)  # as the trainer replaces the rest of an old checkpoint

    def _restore_gate(self, folder: Path) -> None:
        restore_if_alike(self.gate, folder)
        self._factory.state = self.gate.snapshot()


class _Events(TrainerCallback):
    """It is added last, so TRL has started its rollout process, or timed its step, before each call."""

    def __init__(
        self, begin: Callable[[], None], end_step: Callable[[], None], end: Callable[[], None]
    ) -> None:
        self._begin = begin
        self._end_step = end_step
        self._end = end

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._begin()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._end_step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._end()


def _check_overrides() -> None:
    for method in (AsyncGRPOTrainer._save_checkpoint, AsyncGRPOTrainer._load_optimizer_and_scheduler):
        check_override(method, TRLTrainer, tested="trl==1.20.*")
    for method in (GatedLoop._execute_tool_calls, GatedLoop._calculate_rewards, GatedLoop._score_group):
        check_override(method, AsyncRolloutLoop, tested="trl==1.20.*")
