"""The trainer `doomcut`: verl's synchronous one, with an online gate and advantages corrected for aborts."""

# pyright: reportMissingImports=false

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transfer_queue
from omegaconf import DictConfig, OmegaConf, open_dict
from tensordict import TensorDict
from verl.trainer.ppo.v1 import PPOTrainerSync, register_trainer
from verl.utils.tensordict_utils import assign_non_tensor_stack

from ...config.policy import inspect_policy
from ...runtime.actors import RayActor
from ...runtime.shared_gate import GateActor
from ...storage.records import from_parquet
from ...types import Episode, StopReason
from ..advantages import gae, grpo_advantages
from ..batch import Batch, completion_places, make_batch, without_prompts
from ..clipping import ClipWatch
from ..online_gate import OnlineGate, Ticket
from .options import NAME, adapt, settings
from .server import Observer

log = logging.getLogger(__name__)

OBSERVER_TRIAL = 5000
"""Successes, by which the gate is past its warm-up, and an observer must have paid for itself."""


@register_trainer(NAME)
class Trainer(PPOTrainerSync):
    def __init__(self, config: DictConfig) -> None:
        self.settings = ours = settings(config)
        for notice in adapt(config, ours):
            log.warning("%s", notice)
        with open_dict(config):  # a worker on another node may lack the file
            config[NAME] = json.loads(ours.model_dump_json().replace("${", r"\\${"))  # text, to OmegaConf too
        super().__init__(config)
        observed = ours.engine.activations == "observer" and ours.probes.scorer != "behaviour"
        self.gate = OnlineGate(
            ours, inspect_policy(ours).layers if observed and ours.gate.mode != "off" else ()
        )
        self._replica, self._observer = RayActor.start(GateActor, {}, None), None
        if self.gate.layers:
            # Calls that wait for a slot must not hold up those that have one.
            options: dict[str, object] = {"num_gpus": ours.workers.gpus or 0, "max_concurrency": 2**20}
            self._observer = RayActor.start(Observer, options, ours, max(self.gate.layers))
        for actor in filter(None, (self._replica, self._observer)):
            actor.send("__ray_ready__").result(ours.workers.start_timeout)
        self._ticket: Ticket | None = None
        limit = "actor_rollout_ref.actor.optim.clip_grad"
        self._clipping = ClipWatch(limit, OmegaConf.select(config, limit))

    def _submit_batch_to_rollout(self, batch: Any) -> int:
        state, ours = self.gate.state, self.settings
        if "task" not in batch:
            raise ValueError("the data set needs a column `task`; `doomcut prepare tasks` writes one")
        ours.env.check_tasks(list(map(str, batch["task"])))
        if self._ticket is None:  # a refill shares its step's ticket
            self._ticket = self.gate.open(
                self.config.data.train_batch_size * self.config.actor_rollout_ref.rollout.n
            )
            # The tasks of a refill are scored without their history.
            self.gate.publish(self._ticket, [self._replica], tasks=map(str, batch["task"]))
        observer = self._observer and self._observer.name
        first, state.next_visit = state.next_visit, state.next_visit + len(batch)
        actors, terms = {"gate": self._replica.name, "observer": observer}, self._ticket.terms_for
        # verl's learner reads every token, so a skip would only add variance.
        orders = [
            actors | {"visit": visit, "terms": vars(terms(str(task), visit)) | {"skip_below": 0.0}}
            for visit, task in enumerate(batch["task"], first)
        ]
        assign_non_tensor_stack(batch, NAME, orders)
        return super()._submit_batch_to_rollout(batch)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._compute_advantage(batch, metrics)  # for its corrections of the rollout's precision
        fields = ["extra_fields", "response_mask", *["values"] * self.use_critic]
        data = transfer_queue.kv_batch_get(
            keys=batch.keys, partition_id=batch.partition_id, select_fields=fields
        )
        rows = [row for row, tag in enumerate(batch.tags) if not tag.get("is_padding")]
        records = list(data["extra_fields"])
        episodes = [next(from_parquet(records[row][NAME])) for row in rows]
        lengths = data["response_mask"].offsets().diff().tolist()
        values = data["values"].to_padded_tensor(0.0).float().numpy() if self.use_critic else None

        outputs = {
            name: np.zeros((len(lengths), max(lengths)), np.float32) for name in ("advantages", "returns")
        }
        outputs["advantages"][rows] = self._advantages(make_batch(episodes), max(lengths), values, rows)
        # verl's value loss takes no weights. With the audit weight in the target, its gradient is the same.
        outputs["returns"] = outputs["advantages"] + (0 if values is None else values)
        nested = {
            name: torch.nested.as_nested_tensor(
                [torch.tensor(row[:length]) for row, length in zip(array, lengths, strict=True)],
                layout=torch.jagged,
            )
            for name, array in outputs.items()
        }
        metrics.update(self._settle(episodes))
        return transfer_queue.kv_batch_put(
            keys=batch.keys,
            partition_id=batch.partition_id,
            fields=TensorDict(nested, batch_size=len(lengths)),
        )

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._update_actor(batch, metrics)
        self._clipping.see(metrics.get("actor/grad_norm"), self.gate.metrics())
        return batch

    def _advantages(self, batch: Batch, width: int, values: np.ndarray | None, rows: list[int]) -> np.ndarray:
        algorithm, estimator = self.config.algorithm, self.settings.training.estimator
        if algorithm.adv_estimator != "gae":
            return without_prompts(batch, grpo_advantages(batch, estimator), width)
        assert values is not None
        whole, (ours, theirs) = np.zeros(batch.token_ids.shape), completion_places(batch, width)
        whole[ours] = values[rows][theirs]
        return without_prompts(batch, gae(batch, whole, algorithm.gamma, algorithm.lam, estimator)[0], width)

    def _settle(self, episodes: list[Episode]) -> dict[str, float]:
        assert self._ticket
        ticket, self._ticket = self._ticket, None
        self.gate.close(ticket, episodes, self.timing_raw.get("gen", 0), self.settings.workers.count)
        if all(episode.stop_reason == StopReason.ERROR for episode in episodes):
            raise RuntimeError(f"every episode of the step failed; the last: {episodes[-1].error}")
        metrics = self.gate.metrics()
        tried = self.gate.state.budget.successes >= OBSERVER_TRIAL
        if self._observer and tried and (metrics["total/saved_gpu_seconds_estimated"] or 0) < 0:
            log.warning(
                "The observer has cost more than aborts have saved, so the gate now reads behaviour alone"
            )
            self.gate.forget_activations()
            self._observer.kill()
            self._observer = None
        return {f"{NAME}/{key}": value for key, value in metrics.items() if value is not None}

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
            self.gate.load(folder / NAME)
        elif self.global_steps:
            log.warning("%s was not saved with doomcut, so the gate starts afresh", folder)

    def _checkpoint(self) -> Path:
        return Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}")
