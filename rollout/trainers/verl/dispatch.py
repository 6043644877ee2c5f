"""Opens a batch of the gate for the prompts that go out, and tells each row's agent loop how to reach it."""

# pyright: reportMissingImports=false

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import transfer_queue
from omegaconf import DictConfig, OmegaConf
from verl.utils.tensordict_utils import assign_non_tensor_stack

from ...gating.session import warn_once
from ...gating.types import Metrics
from ...runtime.actors import RayActor
from ...runtime.shared_gate import ScorerActor, ScorerClient
from ..config_gate import setup_for
from ..task_picker import TaskPicker
from .open_batches import OpenBatch, OpenBatches
from .prompts import choose_prompts
from .records import ASSIGNMENT, Assignment
from .rows import column, queued_prompts

if TYPE_CHECKING:
    from .env_rollouts import EnvRollouts
    from .tool_loop import ToolRollouts

_DROPPED = (
    "verl has dropped a whole group, because it was too stale or one of its episodes raised. That falls more "
    "often on groups with audits, which run longer, so it biases the gradient if it is common. With the "
    "gate's setting log_all, the metric episodes/lost counts those episodes"
)


class Dispatch:
    def __init__(self, verl: DictConfig, rollouts: "ToolRollouts | EnvRollouts") -> None:
        self.batches = OpenBatches()
        self._rollouts = rollouts
        self._group_size = verl.actor_rollout_ref.rollout.n
        mode = verl.trainer.v1.trainer_mode
        ahead = OmegaConf.select(verl, f"trainer.v1.{mode}.num_warmup_batches") or 0
        self._is_asynchronous = mode != "sync"
        self._concurrent = 1 + math.ceil(ahead)
        self._picker = TaskPicker[Any]()
        self._scorer = RayActor.start(ScorerActor, {})
        self._scorer.send("ready").result(rollouts.start_timeout)

    def assign(self, prompts: Any, *, step: int) -> Any:
        """Return as many prompts, with others in the place of those that the gate passes over."""
        rollouts = self._rollouts
        prompts, tasks, visits = choose_prompts(prompts, rollouts.route(prompts), rollouts.gate, self._picker)
        self._open_batch(prompts, tasks, visits, step=step, is_repeat=False)
        return prompts

    def assign_again(self, *, step: int) -> None:
        """Move the prompts that a checkpoint caught running into a new batch. They keep their weights."""
        uids = [uid for uid, status in queued_prompts().items() if status in ("pending", "running")]
        if not uids:
            return
        prompts = transfer_queue.kv_batch_get(keys=uids, partition_id="train")
        earlier = column(prompts, ASSIGNMENT, {})
        tasks = [each.get("task") for each in earlier]
        visits = [each.get("visit", 0) for each in earlier]
        self._open_batch(prompts, tasks, visits, step=step, is_repeat=True)
        transfer_queue.kv_batch_put(keys=uids, partition_id="train", fields=prompts.select(ASSIGNMENT))

    def close_ended(self, *, step: int, seconds: float) -> Metrics:
        """Let the gate learn from the batches that have ended, and return the metrics of the last."""
        metrics = {}
        for ended in self.batches.pop_ended(queued=queued_prompts(), step=step):
            if ended.lost and self._is_asynchronous and self._rollouts.replaces_advantages:
                warn_once(_DROPPED)
            metrics = self._rollouts.close(ended.batch, ended.episodes, lost=ended.lost, seconds=seconds)
        return metrics

    def _open_batch(
        self, prompts: Any, tasks: Sequence[str | None], visits: Sequence[int], *, step: int, is_repeat: bool
    ) -> None:
        """A row that is not gated has no task."""
        rollouts = self._rollouts
        gated = [row for row, task in enumerate(tasks) if task is not None]
        sizes = column(prompts, "__rollout_n__", self._group_size)
        uids = column(prompts, "uid", "")
        episodes = sum(int(sizes[row]) for row in gated)
        batch = rollouts.gate.open_batch(max(1, episodes), self._concurrent)
        part = batch.part(0, 1, [task for task in tasks if task is not None])
        ScorerClient(self._scorer, rollouts.timeout).hold(part, still_open=self.batches.numbers)
        self.batches.add(OpenBatch(batch, step=step, started=episodes, awaited={uids[row] for row in gated}))

        assignments = []
        for task, visit in zip(tasks, visits, strict=True):
            if task is None:
                assignments.append({})
                continue
            setup = setup_for(batch, task, visit, rollouts.layers)
            if is_repeat:  # an audit is likelier to have been caught running, so the draws must be fresh
                setup = replace(setup, repeat=(batch.serial,))
            assignment = Assignment(
                task=task,
                visit=visit,
                setup=setup,
                scorer=self._scorer.name,
                timeout=rollouts.timeout,
                observer=rollouts.observer.name if rollouts.observer else None,
            )
            assignments.append(assignment.model_dump())
        assign_non_tensor_stack(prompts, ASSIGNMENT, assignments)
