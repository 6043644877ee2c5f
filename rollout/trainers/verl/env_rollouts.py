"""What the trainer does for a job that runs one of doomcut's environments."""

import logging
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, open_dict

from ...config import Config
from ...config.policy import inspect_policy
from ...gating.batches import GateBatch
from ...gating.types import Metrics
from ...runtime.actors import RayActor
from ...types import Episode
from ..config_gate import close_step, gate_from_config, restore_gate
from .bias import Warnings, set_option, warn_of_options
from .rows import column
from .server import Observer
from .settings import NAME, NO_TASKS, RESOLVED, as_literal, environment_config, has_own_reward

log = logging.getLogger(__name__)

OBSERVER_TRIAL = 5000
"""After this many successes the gate is past its warm-up, and an observer must have paid for itself."""

_ROLLOUT = "actor_rollout_ref.rollout"
_UNUSED: Warnings = {
    f"{_ROLLOUT}.multi_turn.tool_config_path": ([None], "the environment answers the replies"),
    f"{_ROLLOUT}.multi_turn.function_tool_path": ([None], "the environment answers the replies"),
    f"{_ROLLOUT}.multi_turn.max_assistant_turns": ([None], "set doomcut's limits.turns"),
    f"{_ROLLOUT}.multi_turn.max_user_turns": ([None], "set doomcut's limits.turns"),
    f"{_ROLLOUT}.multi_turn.max_tool_response_length": ([256], "observations are not cut"),
    f"{_ROLLOUT}.ignore_eos": ([False], "a reply ends at its first stop token"),
    f"{_ROLLOUT}.full_determinism": ([False], "our requests have random names"),
    "data.mm_processor_kwargs": ([{}], "our environments are text alone"),
}
_UNUSED_REWARDS: Warnings = {
    "reward.reward_manager.name": (["naive"], "without a reward function, the reward is the environment's"),
    "custom_reward_function.path": ([None], "verl reads reward.custom_reward_function"),
    "reward_model.enable": ([None, False], "verl reads reward.reward_model"),
}


class EnvRollouts:
    """The trainer's side of `EnvLoop`."""

    replaces_advantages = True
    """It does so in every mode, since verl's own advantages would take an error for a reward of 0."""

    def __init__(self, verl: DictConfig, settings: dict[str, Any]) -> None:
        saved_gate = settings.pop("path", None)
        config = environment_config(verl, settings)
        _adapt(verl, config)
        self.config = config
        self.timeout = config.gate.timeout
        self.start_timeout = config.workers.start_timeout

        self.layers: tuple[int, ...] = ()
        """The layers whose hidden states the observer computes. verl's server gives none."""
        reads_hidden_states = config.probes.scorer != "behaviour" and config.gate.mode != "off"
        if config.engine.activations == "observer" and reads_hidden_states:
            self.layers = inspect_policy(config).layers
        self.gate = gate_from_config(config)
        if saved_gate:
            restore_gate(self.gate, saved_gate, self.layers, is_new_job=True)

        self.observer: RayActor | None = None
        if self.layers:
            # Calls that wait for a slot must not hold up those that have one.
            options: dict[str, object] = {"num_gpus": config.workers.gpus or 0, "max_concurrency": 2**20}
            self.observer = RayActor.start(Observer, options, config, max(self.layers))
            self.observer.send("__ray_ready__").result(self.start_timeout)

    def check_dataset(self, dataset: Any) -> None:
        """Check verl's usual data set as a whole. `route` checks any other kind, a batch at a time."""
        table = getattr(dataset, "dataframe", None)
        names = getattr(table, "column_names", None)
        if table is not None and names:
            self.route({name: table[name] for name in ("task", "agent_name") if name in names})

    def route(self, batch: Any) -> list[str]:
        """Check that the rows go to our loop, which is verl's default, and return each one's task."""
        if "task" not in batch:
            raise ValueError(NO_TASKS)
        for loop in column(batch, "agent_name", NAME):
            if loop != NAME:
                raise ValueError(
                    f"the training data's column agent_name names the loop {loop}, but +{NAME} runs every "
                    f"row in an environment of ours; drop the column, or remove +{NAME} to gate your own loop"
                )
        tasks = [str(task) for task in batch["task"]]
        self.config.env.check_tasks(tasks)
        return tasks

    def close(self, batch: GateBatch, episodes: list[Episode], *, lost: int, seconds: float) -> Metrics:
        metrics = close_step(
            self.gate,
            batch,
            episodes,
            self.config,
            lost=lost,
            seconds=seconds,
            devices=self.config.workers.count,
        )
        trial_is_over = (metrics["total/succeeded"] or 0) >= OBSERVER_TRIAL
        if self.observer and trial_is_over and (metrics["total/saved_gpu_seconds_estimated"] or 0) < 0:
            log.warning(
                "The observer has cost more than aborts have saved, so the gate goes on without a probe"
            )
            self.gate.drop_activations()
            self.observer.kill()
            self.observer = None
            self.layers = ()
        return metrics

    def restore(self, folder: Path) -> None:
        restore_gate(self.gate, folder, self.layers)


def _adapt(verl: DictConfig, config: Config) -> None:
    """Make verl run our loop with this config, and warn of the options that will not do what they say."""
    set_option(verl, f"{_ROLLOUT}.calculate_log_probs", True, "the scorer reads them")
    set_option(verl, f"{_ROLLOUT}.agent.default_agent_loop", NAME, "doomcut's loop runs the episodes")
    # A loop on another node may lack the config's file.
    with open_dict(verl):
        verl[RESOLVED] = as_literal(config.model_dump_json())

    unused = _UNUSED if has_own_reward(verl) else _UNUSED | _UNUSED_REWARDS
    warn_of_options(verl, unused, effect="has no effect on our environments")
    rollout = verl.actor_rollout_ref.rollout
    server_gpus = (
        rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
    )
    if config.workers.slots * server_gpus > rollout.max_num_seqs:
        log.warning(
            "workers.slots=%d on each of a server's %d GPUs is over its max_num_seqs=%d. Replies will queue, "
            "within workers.episode_timeout.",
            config.workers.slots,
            server_gpus,
            rollout.max_num_seqs,
        )
