"""The trainer mode `doomcut`: verl's synchronous trainer, with a gate.

Each step is one batch of the gate. The trainer opens it as the prompts go out, and hands it to a Ray actor
that scores the agent loops' episodes. Once verl has the rewards, the trainer closes it, and replaces verl's
advantages with ones that correct for the aborts. verl has no public hooks, so these are all overrides.
"""

# pyright: reportMissingImports=false

import logging
import math
import time
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.v1 import PPOTrainerSync, register_trainer
from verl.utils.tensordict_utils import assign_non_tensor_stack

from ...gating import Gate
from ...gating.batches import GateBatch
from ...gating.named_rewards import SuccessRule
from ...gating.outcome import Outcome
from ...gating.types import Metrics
from ...overrides import check_override
from ...runtime.actors import RayActor
from ...runtime.shared_gate import ScorerActor, ScorerClient
from ..clipping import ClipWatch
from ..config_gate import setup_for, without_gain
from ..gap import GapWatch
from ..task_picker import TaskPicker
from . import tool_loop  # as a module, since importing it loads verl, which loads this one
from .advantages import write_advantages
from .critic import WeightedValueLoss
from .env_rollouts import EnvRollouts
from .prompts import choose_prompts
from .records import ASSIGNMENT, ERROR, RECORD, Assignment, Record
from .rows import Rows, column
from .settings import GATE, NAME, gate_settings, has_own_reward, secrets_masked
from .success import succeeded

log = logging.getLogger(__name__)

_CLIP_GRAD = "actor_rollout_ref.actor.optim.clip_grad"


@register_trainer(NAME)
class Trainer(PPOTrainerSync):
    """It runs doomcut's environments if the job has `+doomcut`, and otherwise gates verl's own tool loop."""

    def __init__(self, config: DictConfig) -> None:
        _check_overrides()
        if OmegaConf.select(config, "skip.rollout_tq.enable"):
            raise ValueError("skip.rollout_tq replays rollouts that this gate has not seen; turn it off")
        kind = tool_loop.ToolRollouts if config.get(NAME) is None else EnvRollouts
        settings = gate_settings(config)
        success = settings.pop("success", None)
        self.rollouts = kind(config, settings)
        """All that depends on which agent loop runs. It has adapted verl's config to that loop."""
        threshold_given = None
        if isinstance(self.rollouts, EnvRollouts):
            if success and not has_own_reward(config):
                raise ValueError(f"{GATE}.success names a key of a reward function, but the job has none")
            threshold_given = "success_at" in settings or self.gate.settings.success_at != 1
        self._success = SuccessRule.of(
            success, self.gate, spelling=f"+{GATE}.{{}}", threshold_given=threshold_given
        )
        config.trainer.v1.trainer_mode = "sync"  # verl compares with this name in several places
        super().__init__(config)

        self._scorer = RayActor.start(ScorerActor, {})
        self._scorer.send("ready").result(self.rollouts.start_timeout)
        self._clipping = ClipWatch(_CLIP_GRAD, OmegaConf.select(config, _CLIP_GRAD))
        self._gaps = GapWatch()
        self._picker = TaskPicker[Any]()
        self._gate_batch: GateBatch | None = None
        self._episodes_started = 0
        self._opening_seconds = 0.0
        self._outcomes: dict[str, Outcome] = {}  # of the latest step, by verl's key

    @property
    def gate(self) -> Gate:
        return self.rollouts.gate

    def on_init_end(self) -> None:
        super().on_init_end()
        if self.use_critic and self.rollouts.replaces_advantages:
            critic = self.config.critic
            loss = WeightedValueLoss(
                cliprange_value=critic.cliprange_value,
                loss_agg_mode=critic.loss_agg_mode,
                loss_scale_factor=critic.get("loss_scale_factor"),
            )
            self.critic_wg.set_loss_fn(loss)

    def fit(self, agent_loop_manager: Any) -> Any:
        # verl sends its whole config to its loggers in here. The loops have their own copies by now.
        with secrets_masked(self.config):
            return super().fit(agent_loop_manager)

    def _submit_batch_to_rollout(self, batch: Any) -> int:
        # Only training prompts come this way, so validation is never gated.
        batch, tasks, visits = choose_prompts(batch, self.rollouts.route(batch), self.gate, self._picker)
        sizes = column(batch, "__rollout_n__", self.config.actor_rollout_ref.rollout.n)
        episodes = sum(int(size) for size, task in zip(sizes, tasks, strict=True) if task is not None)
        # verl calls this again to refill a step. Those rows join its batch, without their tasks' history.
        if self._gate_batch is None:
            self._gate_batch = self._open_gate_batch(episodes, [task for task in tasks if task is not None])
        self._episodes_started += episodes

        assignments = []
        for task, visit in zip(tasks, visits, strict=True):
            if task is None:
                assignments.append({})
                continue
            assignment = Assignment(
                task=task,
                visit=visit,
                setup=setup_for(self._gate_batch, task, visit, self.rollouts.layers),
                scorer=self._scorer.name,
                timeout=self.rollouts.timeout,
                observer=self.rollouts.observer.name if self.rollouts.observer else None,
            )
            assignments.append(assignment.model_dump())
        assign_non_tensor_stack(batch, ASSIGNMENT, assignments)
        return super()._submit_batch_to_rollout(batch)

    def _open_gate_batch(self, episodes: int, tasks: list[str]) -> GateBatch:
        started = time.perf_counter()
        gate_batch = self.gate.open_batch(max(1, episodes))
        self._opening_seconds = time.perf_counter() - started
        self._episodes_started = 0
        ScorerClient(self._scorer, self.rollouts.timeout).hold(gate_batch.part(0, 1, tasks))
        return gate_batch

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        # This is the first point at which verl has every reward. Its own method runs even if we replace the
        # advantages, since it also computes the weights of `rollout_correction`.
        batch = super()._compute_advantage(batch, metrics)
        rows = Rows(batch)
        gated = []
        outcomes = []
        turn_starts = []
        for extra, reward, result in zip(rows.extra_fields, rows.rewards(), self._results(rows), strict=True):
            if RECORD in extra:
                record = Record.decode(extra[RECORD])
                episode = record.episode
                if record.awaits_reward:
                    success = succeeded(self._success, reward, result) if math.isfinite(reward) else None
                    episode = episode.with_reward(reward, self.gate.settings.success_at, success)
                gated.append(episode)
                outcomes.append(episode.outcome)
                turn_starts.append(record.turn_starts)
            else:  # a row of the user's own loop counts as one turn that was never flagged
                known = reward if math.isfinite(reward) else None
                outcomes.append(Outcome(task="", turns=1, reward=known, success=None))
                turn_starts.append([0])

        self._outcomes = dict(zip(rows.keys, outcomes, strict=True))
        metrics.update(_prefixed(self._close_gate_batch(gated)))
        if not self.rollouts.replaces_advantages:
            return batch
        return write_advantages(rows, outcomes, turn_starts, self.config.algorithm, self.use_critic)

    def _results(self, rows: Rows) -> list[dict[str, Any]]:
        """Return what the reward function gave each row. Raise `ValueError` if `success` is in none."""
        reward_model = self.config.reward.reward_model
        if reward_model.enable and not reward_model.enable_resource_pool:
            # A reward model that shares the GPUs runs after the loops, and its keys become the rows' fields.
            results = rows.values_of([*self._success.names, "success", "acc"])
        else:
            results = [extra.get("reward_extra_info") or {} for extra in rows.extra_fields]
        keys = sorted({key for result in results for key in result} - {ERROR})
        if keys:
            self._success.check_names(keys)
        return results

    def _close_gate_batch(self, episodes: list[Any]) -> Metrics:
        assert self._gate_batch is not None
        metrics = self.rollouts.close(
            self._gate_batch,
            episodes,
            lost=self._episodes_started
            - len(episodes),  # verl drops one whose loop or reward function raises
            seconds=self.timing_raw.get("gen", 0),
            gate_seconds=self._opening_seconds,
        )
        self._gate_batch = None
        if self.rollouts.replaces_advantages and self.config.algorithm.adv_estimator != "gae":
            return metrics
        return without_gain(metrics)  # the gain holds only for a job that trains on the gate's baselines

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        # The actor's log-probabilities first exist here. A gap to the sampler's shows a lost weight update.
        batch = super()._compute_old_log_prob(batch, metrics)
        rollout = self.config.actor_rollout_ref.rollout
        copies_the_samplers = OmegaConf.select(self.config, "algorithm.rollout_correction.bypass_mode")
        if rollout.calculate_log_probs and not copies_the_samplers:
            rows = Rows(batch)
            self._gaps.add(rows.read("rollout_log_probs"), rows.read("old_log_probs"), rows.mask)
            samples_every_token = rollout.top_p >= 1 and rollout.top_k <= 0  # or else a gap is expected
            metrics.update(_prefixed(self._gaps.close(warns=samples_every_token)))
        return batch

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        # verl reports the gradient's norm here. A clip that acts on most steps undoes the audits' weights.
        batch = super()._update_actor(batch, metrics)
        self._clipping.see(metrics.get("actor/grad_norm"), self.gate.metrics())
        return batch

    def _dump_generations(
        self, inputs: Any, outputs: Any, gts: Any, scores: Any, reward_extra_infos_dict: Any, dump_path: Any
    ) -> None:
        # A training step's `score` is an estimate, so whoever reads the dump needs these columns.
        # verl's padding rows have no outcome, and nor has a validation.
        outcomes = [self._outcomes.get(key) for key in reward_extra_infos_dict.get("uid", [])]
        if any(outcomes):
            reward_extra_infos_dict = reward_extra_infos_dict | {
                "doomcut_aborted": [outcome is not None and outcome.aborted for outcome in outcomes],
                "doomcut_reward": [outcome.reward if outcome else None for outcome in outcomes],
            }
        super()._dump_generations(inputs, outputs, gts, scores, reward_extra_infos_dict, dump_path)

    def _save_checkpoint(self) -> None:
        # The gate is saved first, since verl ends by marking the checkpoint as the one to resume from.
        self.gate.save(self._step_folder() / NAME, overwrite=True)  # as verl does with an old checkpoint
        super()._save_checkpoint()

    def _load_checkpoint(self) -> None:
        # verl tells no one which folder it resumed from, so we work that out from the step that it read.
        super()._load_checkpoint()
        if not self.global_steps:
            return
        folder = self._step_folder()
        if self.config.trainer.resume_mode == "resume_path":
            folder = Path(self.config.trainer.resume_from_path)
        if (folder / NAME).is_dir():
            self.rollouts.restore(folder / NAME)
        else:
            log.warning("%s was not saved with doomcut, so the gate starts afresh", folder)

    def _step_folder(self) -> Path:
        return Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}")

    def _init_dataloader(self) -> None:
        # verl has now read the data set, and no model. This is the time to refuse tasks that cannot run.
        super()._init_dataloader()
        if isinstance(self.rollouts, EnvRollouts):
            self.rollouts.check_dataset(self.train_dataset)

    def _balance_batch(
        self,
        batch: Any,
        metrics: dict[str, Any],
        logging_prefix: str = "global_seqlen",
        keep_minibatch: bool = False,
    ) -> Any:
        # This comes before verl's first forward pass, which would trip over environments' empty rows.
        if isinstance(self.rollouts, EnvRollouts):
            rows = Rows(batch)
            errors = [extra[ERROR] for extra in rows.extra_fields if ERROR in extra]
            if errors and not rows.mask.any():
                raise RuntimeError(f"every episode of the step failed; the last: {errors[-1]}")
            if self.config.actor_rollout_ref.rollout.enable_rollout_routing_replay:
                rows.fill_routes()
        return super()._balance_batch(batch, metrics, logging_prefix, keep_minibatch)

    def _val_metrics_update(
        self,
        data_sources: list[str],
        sample_uids: list[str],
        reward_extra_infos_dict: dict[str, list[Any]],
        sample_turns: list[int],
        expected_acc_counts: dict[tuple[str, str], int] | None = None,
    ) -> dict[str, float]:
        # verl would count an environment's error as an accuracy of 0, so we leave those episodes out.
        errors = reward_extra_infos_dict.pop(ERROR, None) or [None] * len(sample_uids)
        failed = [row for row, error in enumerate(errors) if error]
        kept = [row for row, error in enumerate(errors) if not error]
        if failed:
            last = errors[failed[-1]]
            if not kept:
                raise RuntimeError(f"every validation episode failed; the last: {last}")
            log.warning("%d validation episodes failed, and are left out; the last: %s", len(failed), last)
            for row in failed:
                prompt = (str(data_sources[row]), str(sample_uids[row]))
                if expected_acc_counts and prompt in expected_acc_counts:
                    expected_acc_counts[prompt] -= 1
            data_sources = [data_sources[row] for row in kept]
            sample_uids = [sample_uids[row] for row in kept]
            sample_turns = [sample_turns[row] for row in kept]
            reward_extra_infos_dict = {
                name: [values[row] for row in kept] for name, values in reward_extra_infos_dict.items()
            }
        metrics = super()._val_metrics_update(
            data_sources, sample_uids, reward_extra_infos_dict, sample_turns, expected_acc_counts
        )
        if isinstance(self.rollouts, EnvRollouts):
            metrics[f"{NAME}/validation/errors"] = len(failed)
        return metrics


def _check_overrides() -> None:
    for method in (
        Trainer.on_init_end,
        Trainer.fit,
        Trainer._submit_batch_to_rollout,
        Trainer._compute_advantage,
        Trainer._compute_old_log_prob,
        Trainer._update_actor,
        Trainer._dump_generations,
        Trainer._save_checkpoint,
        Trainer._load_checkpoint,
        Trainer._init_dataloader,
        Trainer._balance_batch,
        Trainer._val_metrics_update,
    ):
        check_override(method, PPOTrainerSync, tested="verl 0.9.1")


def _prefixed(metrics: Metrics) -> dict[str, float]:
    return {f"{NAME}/{key}": value for key, value in metrics.items() if value is not None}
