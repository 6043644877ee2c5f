"""Adds a gate to any of verl's trainers, synchronous or not.

Each set of prompts that goes out is one batch of the gate. The trainer hands it to a Ray actor that scores
the agent loops' episodes. Once verl has a step's rewards, the trainer replaces verl's advantages with ones
that correct for the aborts, and closes the batches that have ended. verl has no public hooks, so these are
all overrides.
"""

# pyright: reportMissingImports=false

import logging
import math
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.v1 import PPOTrainer
from verl.utils.config import omega_conf_to_dataclass

from ...gating import Gate
from ...gating.named_rewards import SuccessRule
from ...gating.outcome import Outcome
from ...gating.timing import Timing
from ...gating.types import Metrics
from ...overrides import check_override
from ..clipping import ClipWatch
from ..config_gate import without_gain
from ..gap import GapWatch
from ..pace import Pace
from ..reporting import Announcer, Stopwatch, keys_to_log
from . import tool_loop  # as a module, since importing it loads verl, which loads this one
from .advantages import AdvantageWriter, StepScales
from .bias import remove_bias
from .dispatch import Dispatch
from .env_rollouts import EnvRollouts
from .losses import EPISODE_TOKENS, WeightedPolicyLoss, WeightedValueLoss
from .records import ERROR, RECORD, Record
from .rows import Rows, uid_of
from .settings import GATE, NAME, choose_mode, gate_settings, has_own_reward, secrets_masked
from .success import succeeded

log = logging.getLogger(__name__)

_CLIP_GRAD = "actor_rollout_ref.actor.optim.clip_grad"


@cache
def with_gate(plain: type) -> type:
    """Return the gated form of one of verl's trainer classes."""
    return type(f"Gated{plain.__name__}", (GatedTrainer, plain), {})


class GatedTrainer(PPOTrainer):
    """It runs doomcut's environments if the job has `+doomcut`, and otherwise gates verl's own tool loop."""

    def __init__(self, config: DictConfig, *args: Any, **kwargs: Any) -> None:
        _check_overrides()
        if OmegaConf.select(config, "skip.rollout_tq.enable"):
            raise ValueError("skip.rollout_tq replays rollouts that this gate has not seen; turn it off")
        choose_mode(config)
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
        self._samples_dynamically = False
        if self.rollouts.replaces_advantages:
            self._samples_dynamically = remove_bias(config, chooses_tasks=self.gate.chooses_tasks)
        super().__init__(config, *args, **kwargs)

        self._dispatch = Dispatch(config, self.rollouts)
        self._advantages = AdvantageWriter(
            config, has_critic=self.use_critic, samples_dynamically=self._samples_dynamically
        )
        self._scales = StepScales()
        self._clipping = ClipWatch(_CLIP_GRAD, OmegaConf.select(config, _CLIP_GRAD))
        self._gaps = GapWatch()
        self._announcer = Announcer()
        self._stopwatch = Stopwatch()
        self._pace = Pace()
        self._episode_tokens = 1.0
        # These three are of the latest step.
        self._gate_metrics: Metrics = {}
        self._outcomes: dict[str, Outcome] = {}  # by verl's key
        self._longest_wait = 0.0  # of an episode for the gate

    @property
    def gate(self) -> Gate:
        return self.rollouts.gate

    def on_init_end(self) -> None:
        super().on_init_end()
        if not self.rollouts.replaces_advantages:
            return
        if not OmegaConf.select(self.config, "distillation.enabled"):  # which has a loss of its own
            actor = omega_conf_to_dataclass(self.config.actor_rollout_ref.actor)
            self.actor_rollout_wg.set_loss_fn(WeightedPolicyLoss(actor))
        if self.use_critic:
            critic = self.config.critic
            loss = WeightedValueLoss(
                cliprange_value=critic.cliprange_value,
                loss_agg_mode=critic.loss_agg_mode,
                loss_scale_factor=critic.get("loss_scale_factor"),
            )
            self.critic_wg.set_loss_fn(loss)

    def fit(self, agent_loop_manager: Any) -> Any:
        # verl sends its whole config to its loggers in here. The loops have their own copies by now.
        try:
            with secrets_masked(self.config):
                return super().fit(agent_loop_manager)
        finally:
            self._announcer.say()

    def on_step_begin(self) -> None:
        self._outcomes = {}
        self._longest_wait = 0.0
        super().on_step_begin()

    def _submit_batch_to_rollout(self, batch: Any) -> int:
        # Only training prompts come this way, so validation is never gated.
        with self._stopwatch.running():
            batch = self._dispatch.assign(batch, step=self.global_steps)
        return super()._submit_batch_to_rollout(batch)

    def _reissue_inflight_prompts(self, partition_id: str = "train") -> int:
        # After a resume, the prompts that were running name a scorer and a batch that are gone.
        self._dispatch.assign_again(step=self.global_steps)
        return super()._reissue_inflight_prompts(partition_id)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        # This is the first point at which verl has every reward. Its own method runs even if we replace the
        # advantages, since it also computes the weights of `rollout_correction`.
        batch = super()._compute_advantage(batch, metrics)
        with self._stopwatch.running():
            rows = Rows(batch)
            outcomes, turn_starts = self._read_episodes(rows)
            self._outcomes |= dict(zip(rows.keys, outcomes, strict=True))
            all_gated = all(RECORD in extra for extra in rows.extra_fields)
            earlier = self.gate.scale()  # before the gate counts these
            scale = self._scales.take(rows.keys, outcomes, of_gate=earlier, all_gated=all_gated)
            self._gate_metrics |= self._dispatch.close_ended(
                step=self.global_steps, seconds=self.timing_raw.get("gen", 0)
            )
            if not self.rollouts.replaces_advantages:
                return batch
            self._episode_tokens = scale.tokens
            return self._advantages.write(rows, outcomes, turn_starts, scale)

    def _read_episodes(self, rows: Rows) -> tuple[list[Outcome], list[list[int]]]:
        """Give the gated episodes to their batches. Return each row's outcome, and where its turns begin."""
        gated = []
        outcomes = []
        turn_starts = []
        columns = (rows.keys, rows.extra_fields, rows.rewards(), self._results(rows), rows.mask.sum(axis=1))
        for key, extra, reward, result, tokens in zip(*columns, strict=True):
            if RECORD in extra:
                record = Record.decode(extra[RECORD])
                episode = record.episode
                if record.awaits_reward:
                    success = succeeded(self._success, reward, result) if math.isfinite(reward) else None
                    episode = episode.with_reward(reward, self.gate.settings.success_at, success)
                gated.append((uid_of(key), episode))
                outcomes.append(episode.outcome)
                turn_starts.append(record.turn_starts)
                self._longest_wait = max(self._longest_wait, record.gate_seconds)
            else:  # a row of the user's own loop counts as one turn that was never flagged
                known = reward if math.isfinite(reward) else None
                outcomes.append(Outcome(task="", turns=1, reward=known, success=None, tokens=int(tokens)))
                turn_starts.append([0])
        self._dispatch.batches.receive(gated)
        return outcomes, turn_starts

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

    def _compute_metrics(
        self, batch: Any, metrics: dict[str, Any], timing_raw: dict[str, float], global_steps: int, epoch: int
    ) -> None:
        # The step has been timed by now. Keys that were set earlier would be summed over its updates.
        super()._compute_metrics(batch, metrics, timing_raw, global_steps, epoch)
        verdict = self.gate.record_step(self._timing(timing_raw))
        self._announcer.see(verdict)
        ours = self._gate_metrics | verdict.metrics()
        if not self.rollouts.replaces_advantages or self.config.algorithm.adv_estimator == "gae":
            ours = without_gain(ours)  # the gain holds only for a job that trains on the gate's baselines
        logged = keys_to_log(ours, log_all=self.gate.settings.log_all)
        metrics.update({key: value for key, value in logged.items() if value is not None})

    def _timing(self, timing_raw: dict[str, float]) -> Timing:
        seconds = timing_raw["step"] - timing_raw.get("save_checkpoint", 0)
        waited = timing_raw["gen"] + timing_raw.get("switch_wait", 0)
        token_seconds = None
        if self.trainer_mode == "colocate_async":  # generating and learning take turns
            token_seconds = waited
        elif self.trainer_mode == "separate_async":
            token_seconds = self._pace.token_seconds(seconds, waited=waited)
        scale = self.gate.scale()
        return Timing(
            seconds=seconds,
            gate_seconds=min(seconds, self._stopwatch.take() + self._longest_wait),
            devices=self._get_n_gpus_for_throughput(),
            token_seconds=token_seconds,
            plain_steps=scale.varied_share if scale and self._samples_dynamically else 1,
        )

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        # The actor's log-probabilities first exist here. A gap to the sampler's shows a lost weight update.
        batch = super()._compute_old_log_prob(batch, metrics)
        rollout = self.config.actor_rollout_ref.rollout
        copies_the_samplers = OmegaConf.select(self.config, "algorithm.rollout_correction.bypass_mode")
        if rollout.calculate_log_probs and not copies_the_samplers:
            rows = Rows(batch)
            self._gaps.add(rows.read("rollout_log_probs"), rows.read("old_log_probs"), rows.mask)
            samples_every_token = rollout.top_p >= 1 and rollout.top_k <= 0  # or else a gap is expected
            self._gate_metrics |= self._gaps.close(warns=samples_every_token)
        return batch

    def _update_critic(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch.extra_info[EPISODE_TOKENS] = self._episode_tokens
        return super()._update_critic(batch, metrics)

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch.extra_info[EPISODE_TOKENS] = self._episode_tokens
        batch = super()._update_actor(batch, metrics)
        # verl reports the gradient's norm here. A clip that acts on most steps undoes the audits' weights.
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
        GatedTrainer.on_init_end,
        GatedTrainer.fit,
        GatedTrainer.on_step_begin,
        GatedTrainer._submit_batch_to_rollout,
        GatedTrainer._reissue_inflight_prompts,
        GatedTrainer._compute_advantage,
        GatedTrainer._compute_metrics,
        GatedTrainer._compute_old_log_prob,
        GatedTrainer._update_critic,
        GatedTrainer._update_actor,
        GatedTrainer._dump_generations,
        GatedTrainer._save_checkpoint,
        GatedTrainer._load_checkpoint,
        GatedTrainer._init_dataloader,
        GatedTrainer._balance_batch,
        GatedTrainer._val_metrics_update,
    ):
        check_override(method, PPOTrainer, tested="verl 0.9.1")
