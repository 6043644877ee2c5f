"""## With doomcut's environments

`+doomcut` is the name or path of [a config](settings.md), or a mapping of its settings. If it has an `env`,
doomcut's agent loop runs that environment on verl's server, and the gate's settings come from the config.
`examples/verl.sh` is a whole job.

```sh
doomcut prepare tasks textcraft-qwen2.5-7b env.split=train --out train.parquet
doomcut prepare tasks textcraft-qwen2.5-7b env.split=test --out test.parquet
```

Those commands write the tasks for `data.train_files` and `data.val_files`. Then add
`trainer.v1.trainer_mode=doomcut +doomcut=textcraft-qwen2.5-7b` to the job.

- **Model.** The model, its tokenizer, `custom_chat_template`, `apply_chat_template_kwargs` and the sampling
  are verl's. `routed_experts` is passed on.
- **Reward.** It is the environment's, unless the job has a reward function or model. That reward is then
  trained on, and a success is at least `env.success_reward` of it. A function finds `messages`,
  `environment_reward` and `stop_reason` in `extra_info`.
- **Slots.** At most `workers.slots` environments are open for each GPU, or in all with an observer (below).
  Each of verl's loop workers has at least one. Waiting for a slot is not timed.
- **Errors.** A failed episode is masked out. Validation leaves it out, and counts it in
  `doomcut/validation/errors`. If all fail, the job ends with the cause.
- **Warned of:** verl's tools, its limits on turns and tool responses, `ignore_eos`, `full_determinism`, and a
  `max_num_seqs` under the number of slots.
- **Refused:** training rows whose `agent_name` is another loop, `sampling.constrain`,
  `training.max_staleness`, `gate.every_tokens` and `model.revision`.
- **No `env` in the config.** A job with tools runs verl's own loop. Any other job gets a warning, and must
  have TextCraft tasks as its data.

By default the gate reads no hidden states: doomcut cannot get them from vLLM 0.24, which verl pins, and verl
uses vLLM's one worker extension itself. `engine.activations=observer` adds [an observer](engines.md), a
second copy of the model that computes them. It runs on the share `workers.gpus` of a GPU that verl leaves
free. If it has cost more than aborts have saved after 5,000 successes, the gate stops it and goes on without.
"""

# pyright: reportMissingImports=false

import json
import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transfer_queue
from omegaconf import DictConfig, open_dict
from tensordict import TensorDict
from verl.utils.tensordict_utils import assign_non_tensor_stack

from ...config.policy import inspect_policy
from ...runtime.actors import RayActor
from ...storage.records import from_parquet
from ...types import Episode, StopReason, reaches
from ..advantages import gae, grpo_advantages
from ..batch import Batch, completion_places, make_batch, without_prompts
from ..online_gate import OnlineGate, Ticket, without_gain
from .base import GatedTrainer, Rows, jagged, prefixed
from .options import ERROR, MANAGED, NAME, NO_TASKS, ROUTED, adapt, has_rewards, settings
from .server import Observer

log = logging.getLogger(__name__)

OBSERVER_TRIAL = 5000
"""Successes, by which the gate is past its warm-up, and an observer must have paid for itself."""


class Trainer(GatedTrainer):
    overrides = (*GatedTrainer.overrides, "_init_dataloader", "_balance_batch", "_val_metrics_update")

    def __init__(self, config: DictConfig) -> None:
        self.settings = ours = settings(config)
        notices = adapt(config, ours)
        with open_dict(config):  # a worker on another node may lack the file
            config[NAME] = json.loads(ours.model_dump_json().replace("${", r"\\${"))  # text, to OmegaConf too
            config[MANAGED] = True
        super().__init__(config, notices, ours.workers.start_timeout)
        observed = ours.engine.activations == "observer" and ours.probes.scorer != "behaviour"
        self.gate: OnlineGate = OnlineGate(
            ours, inspect_policy(ours).layers if observed and ours.gate.mode != "off" else ()
        )
        self._observer = None
        if self.gate.layers:
            # Calls that wait for a slot must not hold up those that have one.
            options: dict[str, object] = {"num_gpus": ours.workers.gpus or 0, "max_concurrency": 2**20}
            self._observer = RayActor.start(Observer, options, ours, max(self.gate.layers))
            self._observer.send("__ray_ready__").result(ours.workers.start_timeout)
        self._ticket: Ticket | None = None

    def _init_dataloader(self) -> None:
        super()._init_dataloader()
        # Other kinds of data set are checked batch by batch.
        table: Any = getattr(self.train_dataset, "dataframe", None)
        if columns := getattr(table, "column_names", None):
            self._check_rows({name: table[name] for name in ("task", "agent_name") if name in columns})

    def _check_rows(self, columns: dict[str, Iterable[object]]) -> None:
        if "task" not in columns:
            raise ValueError(NO_TASKS)
        if others := sorted({*map(str, columns.get("agent_name", ()))} - {NAME}):
            raise ValueError(
                f"the training data's column agent_name names the loop {others[0]}, but +{NAME} runs every "
                f"row in an environment of ours; drop the column, or remove +{NAME} to gate your own loop"
            )
        self.settings.env.check_tasks(list(map(str, columns["task"])))

    def _submit_batch_to_rollout(self, batch: Any) -> int:
        self._check_rows({name: batch[name] for name in ("task", "agent_name") if name in batch})
        if self._ticket is None:  # a refill shares its step's ticket
            self._ticket = self.gate.open(
                self.config.data.train_batch_size * self.config.actor_rollout_ref.rollout.n
            )
            # The tasks of a refill are scored without their history.
            self.gate.publish(self._ticket, [self._replica], tasks=map(str, batch["task"]))
        observer = self._observer and self._observer.name
        actors, terms = {"gate": self._replica.name, "observer": observer}, self._ticket.terms_for
        # verl's learner reads every token, so a skip would only add variance.
        orders = [
            actors | {"visit": visit, "terms": vars(terms(str(task), visit)) | {"skip_below": 0.0}}
            for visit, task in zip(self.gate.core.take_visits(len(batch)), batch["task"], strict=True)
        ]
        assign_non_tensor_stack(batch, NAME, orders)
        return super()._submit_batch_to_rollout(batch)

    def _balance_batch(
        self,
        batch: Any,
        metrics: dict[str, Any],
        logging_prefix: str = "global_seqlen",
        keep_minibatch: bool = False,
    ) -> Any:
        """The first that verl does with a step's rollouts, before it trips over rows without replies."""
        rows = Rows(batch)
        errors = [error for extra in rows.extras if (error := extra.get(ERROR))]
        if errors and not rows["response_mask"].any():
            raise RuntimeError(f"every episode of the step failed; the last: {errors[-1]}")
        if self.config.actor_rollout_ref.rollout.enable_rollout_routing_replay:
            _fill_routes(rows, batch.partition_id)
        return super()._balance_batch(batch, metrics, logging_prefix, keep_minibatch)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._compute_advantage(batch, metrics)  # for its corrections of the rollout's precision
        rows = Rows(batch, "rm_scores", *["values"] * self.use_critic)
        episodes = [next(from_parquet(extra[NAME])) for extra in rows.extras]
        if has_rewards(self.config):
            episodes = list(map(self._rewarded, episodes, rows.rewards()))
        metrics.update(self._settle(episodes))
        whole = make_batch(episodes)
        return rows.put(self._advantages(whole, rows), whole.estimated_rewards)

    def _rewarded(self, episode: Episode, reward: float) -> Episode:
        """With the job's own reward in place of the environment's, for the gate as for the advantages."""
        if episode.reward is None:
            return episode
        if not math.isfinite(reward):
            error = f"its reward is {reward}"
            return replace(episode, reward=None, success=None, stop_reason=StopReason.ERROR, error=error)
        success, reason = reaches(reward, self.settings.env.success_reward), episode.stop_reason
        if reason in (StopReason.SUCCEEDED, StopReason.FAILED):
            reason = StopReason.SUCCEEDED if success else StopReason.FAILED
        return replace(episode, reward=reward, success=success, stop_reason=reason)

    def _advantages(self, batch: Batch, rows: Rows) -> np.ndarray:
        algorithm, estimator, width = self.config.algorithm, self.settings.training.estimator, rows.width
        if algorithm.adv_estimator != "gae":
            return without_prompts(batch, grpo_advantages(batch, estimator), width)
        whole, (ours, theirs) = np.zeros(batch.token_ids.shape), completion_places(batch, width)
        whole[ours] = rows["values"][theirs]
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
                "The observer has cost more than aborts have saved, so the gate goes on without a probe"
            )
            self.gate.forget_activations()
            self._observer.kill()
            self._observer = None
        return prefixed(without_gain(metrics) if self.config.algorithm.adv_estimator == "gae" else metrics)

    def _val_metrics_update(
        self,
        data_sources: list[str],
        sample_uids: list[str],
        reward_extra_infos_dict: dict[str, list[Any]],
        sample_turns: list[int],
        expected_acc_counts: dict[tuple[str, str], int] | None = None,
    ) -> dict[str, float]:
        """Leave out the episodes that ended in an error, which verl would count as an accuracy of 0."""
        errors = reward_extra_infos_dict.pop(ERROR, None) or [None] * len(sample_uids)
        failed, expected = [error for error in errors if error], dict(expected_acc_counts or {})
        if len(failed) == len(errors) > 0:
            raise RuntimeError(f"every validation episode failed; the last: {failed[-1]}")
        if failed:
            log.warning(
                "%d validation episodes failed, and are left out; the last: %s", len(failed), failed[-1]
            )
        for source, uid, error in zip(data_sources, sample_uids, errors, strict=True):
            if error and (key := (str(source), str(uid))) in expected:
                expected[key] -= 1

        def kept(values: list[Any]) -> list[Any]:
            return [value for value, error in zip(values, errors, strict=True) if not error]

        infos = {name: kept(values) for name, values in reward_extra_infos_dict.items()}
        metrics = super()._val_metrics_update(
            kept(data_sources), kept(sample_uids), infos, kept(sample_turns), expected
        )
        return metrics | prefixed({"validation/errors": len(failed)})

    def _load_gate(self, folder: Path) -> None:
        self.gate.load(folder)


def _fill_routes(rows: Rows, partition: str) -> None:
    """Router replay wants `routed_experts` of every row, and one without replies cannot know the shape."""
    routed = [key for key, extra in zip(rows.keys, rows.extras, strict=True) if extra[ROUTED]]
    if routed and (lacking := sorted({*rows.keys} - {*routed})):
        model = transfer_queue.kv_batch_get(keys=routed[:1], partition_id=partition)["routed_experts"][0]
        ids = transfer_queue.kv_batch_get(keys=lacking, partition_id=partition, select_fields=["input_ids"])
        zeros = jagged([model.new_zeros(len(row), *model.shape[1:]) for row in ids["input_ids"].unbind()])
        fields = TensorDict({"routed_experts": zeros}, len(lacking))
        transfer_queue.kv_batch_put(keys=lacking, partition_id=partition, fields=fields)
