"""## Metrics and checkpoints

[The gate's metrics](metrics.md) go to verl's loggers under `doomcut/`. `sampler/logprob_gap` is missing in
verl's `bypass_mode`, and without `calculate_log_probs`. The gain and the variance under `payoff/` describe
[the gate's own advantages](advantages.md), so they are missing under `gae`, and in shadow mode in verl's own
loop. Each checkpoint holds the gate in `doomcut/`, and a resume restores it.

verl's `critic/score/*` and its rollout dumps show *corrected* rewards. Their mean estimates the mean reward
without aborts, and a single one may lie outside your range. An episode that ended in an error counts as the
mean of the others.
"""

# pyright: reportMissingImports=false

import logging
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transfer_queue
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from verl.trainer.ppo.v1 import PPOTrainerSync

from ...runtime.actors import RayActor
from ...runtime.shared_gate import GateActor
from ...types import Metrics
from ..clipping import ClipWatch
from ..gap import GapWatch
from .hooks import check_overrides
from .options import NAME

log = logging.getLogger(__name__)


class GatedTrainer(PPOTrainerSync):
    """verl's synchronous trainer. Its agent loops ask a replica, which follows each step's rule."""

    gate: Any
    overrides: tuple[str, ...] = (
        *("_submit_batch_to_rollout", "_compute_advantage", "_update_actor"),
        *("_compute_old_log_prob", "_save_checkpoint", "_load_checkpoint"),
    )

    def __init__(self, config: DictConfig, notices: list[str], start_timeout: float | None = None) -> None:
        check_overrides(type(self), PPOTrainerSync, self.overrides)
        if OmegaConf.select(config, "skip.rollout_tq.enable"):
            raise ValueError("skip.rollout_tq replays rollouts that this gate has not seen; turn it off")
        for notice in notices:
            log.warning("%s", notice)
        config.trainer.v1.trainer_mode = "sync"  # verl compares with this name in several places
        super().__init__(config)
        self._replica = RayActor.start(GateActor, {}, None)
        self._replica.send("__ray_ready__").result(start_timeout)
        limit = "actor_rollout_ref.actor.optim.clip_grad"
        self._clipping = ClipWatch(limit, OmegaConf.select(config, limit))
        self._gaps = GapWatch()

    @abstractmethod
    def _load_gate(self, folder: Path) -> None: ...

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        """In bypass mode, verl's actor computes none before its update, so there is nothing to compare."""
        batch, rollout = super()._compute_old_log_prob(batch, metrics), self.config.actor_rollout_ref.rollout
        bypassed = OmegaConf.select(self.config, "algorithm.rollout_correction.bypass_mode")
        if rollout.calculate_log_probs and not bypassed:
            rows = Rows(batch, "rollout_log_probs", "old_log_probs")
            self._gaps.add(rows["rollout_log_probs"], rows["old_log_probs"], rows["response_mask"])
            metrics.update(prefixed(self._gaps.close(warns=rollout.top_p >= 1 and rollout.top_k <= 0)))
        return batch

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._update_actor(batch, metrics)
        self._clipping.see(metrics.get("actor/grad_norm"), self.gate.metrics())
        return batch

    def _save_checkpoint(self) -> None:
        self.gate.save(self._checkpoint() / NAME)
        super()._save_checkpoint()

    def _load_checkpoint(self) -> None:
        super()._load_checkpoint()
        trainer = self.config.trainer
        folder = (
            Path(trainer.resume_from_path) if trainer.resume_mode == "resume_path" else self._checkpoint()
        )
        if self.global_steps and (folder / NAME).is_dir():
            self._load_gate(folder / NAME)
        elif self.global_steps:
            log.warning("%s was not saved with doomcut, so the gate starts afresh", folder)

    def _checkpoint(self) -> Path:
        return Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}")


class Rows:
    """A step's episodes in verl's queue, less its padding. Arrays are `[episodes, response tokens]`."""

    def __init__(self, batch: Any, *fields: str) -> None:
        self._place = {"keys": batch.keys, "partition_id": batch.partition_id}
        self._data = transfer_queue.kv_batch_get(
            **self._place, select_fields=["extra_fields", "response_mask", *fields]
        )
        self._real = [row for row, tag in enumerate(batch.tags) if not tag.get("is_padding")]
        self._lengths = self._data["response_mask"].offsets().diff().tolist()
        self.keys: list[str] = [batch.keys[row] for row in self._real]
        extras = list(self._data["extra_fields"])
        self.extras: list[dict[str, Any]] = [extras[row] for row in self._real]
        self.width = max(self._lengths)

    def __getitem__(self, field: str) -> np.ndarray:
        return self._data[field].to_padded_tensor(0).float().numpy()[self._real]

    def rewards(self) -> list[float]:
        """verl keeps them as float32, in which 0.7 is under a `success_at` of 0.7. Its digits undo that."""
        return [float(str(reward)) for reward in self["rm_scores"].sum(axis=1)]

    def put(self, advantages: np.ndarray, rewards: Sequence[float] | np.ndarray) -> Any:
        """verl logs the mean of `rm_scores`, so they become the corrected `rewards`, NaN for an error."""
        arrays = np.zeros((3, len(self._lengths), self.width), np.float32)
        arrays[:2, self._real] = advantages
        # verl's value loss takes no weights. With the audit weight in the target, its gradient is the same.
        arrays[1, self._real] += self["values"] if "values" in self._data else 0
        rewards = np.asarray(rewards, np.float64)
        ends, known = np.take(self._lengths, self._real) - 1, np.isfinite(rewards)
        arrays[2, self._real, ends] = np.where(known, rewards, rewards[known].mean())
        fields = {
            name: jagged(
                [torch.tensor(row[:length]) for row, length in zip(array, self._lengths, strict=True)]
            )
            for name, array in zip(("advantages", "returns", "rm_scores"), arrays, strict=True)
        }
        return transfer_queue.kv_batch_put(**self._place, fields=TensorDict(fields, len(self._lengths)))


def jagged(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def prefixed(metrics: Metrics) -> dict[str, float]:
    return {f"{NAME}/{key}": value for key, value in metrics.items() if value is not None}
