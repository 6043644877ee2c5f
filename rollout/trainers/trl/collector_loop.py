"""doomcut's collector in place of TRL's generation.

Rank 0 runs the episodes of all ranks before TRL asks for any. TRL then gets them through its `rollout_func`,
pads them and calls the reward functions, and the gate learns from the total rewards.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from trl.trainer.grpo_config import GRPOConfig

from ...agent.chat import Chat
from ...agent.loading import load_chat
from ...collector import release_gpu_cache
from ...config.files import ConfigSource
from ...types import Episode
from ..batch import completion, make_batch
from ..collector import TrainingCollector
from ..sampling import unreplayed
from ..task_picker import Offer, TaskPicker
from .collector_config import USE_OWN_LOOP, check_tasks, config_from_args, config_from_trainer, group_tasks
from .lockstep import is_sharded, uses_dtensors
from .loop import Conversation, RolloutLoop, Rollouts, Rows, Tensors
from .loss import group_size
from .options import adapt_to_collector, sampler_ratio
from .ranks import Ranks
from .rewards import add_environment_reward, environment, judge_successes, success_rule, total_rewards


class CollectorLoop(RolloutLoop):
    totals_prefix = "total/"
    devices = 0

    def __init__(self, source: ConfigSource, arguments: dict[str, Any], success: Any) -> None:
        """Check the `arguments` of TRL's trainer, and change them in place to suit the collector."""
        for name in ("tools", "rollout_func", "environment_factory"):
            if arguments.get(name):
                raise ValueError(
                    f"{name} cannot be used with doomcut=, whose collector runs the episodes. {USE_OWN_LOOP}"
                )
        args = arguments["args"] or GRPOConfig()
        arguments["args"] = args
        config = config_from_args(source, arguments["model"], args)

        notices = check_tasks(config, arguments["train_dataset"], "train_dataset")
        notices += check_tasks(config, arguments.get("eval_dataset"), "eval_dataset")
        self.needs_sampler_ratio, ratio_notices = sampler_ratio(args, config)
        notices += ratio_notices
        notices += adapt_to_collector(args, config.limits.context_tokens)
        notices += unreplayed(config.sampling)
        if torch.cuda.is_available() and not (config.workers.devices or config.ray.address):
            notices.append("Without workers.devices or ray.address, the workers may take the trainer's GPUs.")
        # The environment knows whether its task was solved, unless the user has chosen another test.
        by_total = bool(arguments["reward_funcs"]) and config.env.success_reward != 1
        self._environment_judges = success == environment.__name__ or not (success or by_total)
        if arguments["reward_funcs"] and not success and config.gate.mode != "off":
            test = "the environment's own, whatever reward_funcs add"
            if by_total:
                test = f"a total reward of at least env.success_reward={config.env.success_reward:g}"
            notices.append(f"For the gate, a success is {test}. success= can name a reward function instead.")

        if arguments["train_dataset"] is None:
            arguments["train_dataset"] = Dataset.from_dict({"task": list(config.env.task_names())})
        add_environment_reward(arguments)

        self.samples_from_policy = not unreplayed(config.sampling)
        self.stale = config.training.max_staleness > 0
        self._config = config
        self._notices = notices
        self._success_given = success
        self._tokenizer_given = arguments.get("processing_class") is not None
        self._synced_step: int | None = None
        self._submitted: deque[Rows] = deque()  # the rows of the batches that run ahead, on rank 0
        self._picker = TaskPicker[Rows]()

        # The batch that TRL is padding and scoring.
        self._episodes: list[Episode] = []  # of all ranks
        self._messages: list[tuple[Conversation, Conversation]] = []  # this rank's prompts and completions
        self._rewards = np.empty(0)

    def attach(self, trainer: Any, ranks: Ranks) -> list[str]:
        self._trainer = trainer
        self._ranks = ranks
        if (is_sharded(trainer) or trainer.is_deepspeed_enabled) and hasattr(trainer.model, "peft_config"):
            raise ValueError("LoRA works with one rank or with DDP, and not with FSDP or DeepSpeed")
        self._config = config_from_trainer(self._config, trainer, tokenizer_given=self._tokenizer_given)
        self.collector = TrainingCollector(self._config)
        self.collector.times_steps = False  # the trainer does
        self.gate = self.collector.gate
        self._success = success_rule(self._success_given, trainer, self.gate, threshold_given=True)
        trainer.rollout_func = self._rollout_func  # as an argument, it would bring a warning from TRL
        return self._notices

    def run(self, rows: Rows, generate_and_score: Callable[[Rows], Tensors]) -> Rollouts:
        training = self._trainer.model.training
        release_gpu_cache()  # the workers may be about to start or wake on any rank's GPU
        requested = self._ranks.gather(rows)
        self._sync_weights()
        rows, self._episodes = self._ranks.on_main(lambda: self._collect(requested))
        own = self._ranks.own_rows(len(rows))
        self._messages = self._ranks.on_main(lambda: list(map(self._chat.messages, self._episodes)))[own]

        # TRL insists on a prompt. The real one is the environment's, which `score` puts in its place.
        tensors = generate_and_score([row | {"prompt": row["task"]} for row in rows[own]])
        if training and self.stale:
            tensors["old_per_token_logps"] = tensors["sampling_per_token_logps"]

        totals = self._total_rewards()
        if self._environment_judges:
            successes = list(map(self._environment_success, self._episodes))
        else:
            successes = judge_successes(self._success, self._rewards, self._trainer)
        scale = self._ranks.on_main(self.gate.scale)  # before the gate has counted this batch
        if training:
            self._ranks.on_main(lambda: self.collector.set_rewards(totals, successes))
        metrics = self.collector.metrics() if training and self._ranks.is_main else {}
        outcomes = [
            episode.with_reward(total, self._config.env.success_reward, success).outcome
            for episode, total, success in zip(self._episodes, totals, successes, strict=True)
        ]
        return Rollouts(
            tensors,
            metrics=metrics,
            outcomes=outcomes,
            rewards=self._rewards,
            turn_starts=[_turn_starts(episode) for episode in self._episodes[own]],
            scale=scale,
            gate_seconds=metrics.get("payoff/gate_seconds") or 0.0,
        )

    def score(self, calculate: Callable[[], torch.Tensor], prompts: Any, completions: Any) -> torch.Tensor:
        # These are changed in place, so that TRL's table of completions shows the messages too. An episode
        # without a reply gets an empty one, so that `completion[0]` always works.
        prompts[:] = [prompt for prompt, _ in self._messages]
        completions[:] = [rest or [{"role": "assistant", "content": ""}] for _, rest in self._messages]
        rewards = calculate()
        unknown = [episode.reward is None for episode in self._episodes]
        rewards[torch.tensor(unknown, device=rewards.device)] = torch.nan
        self._rewards = rewards.double().cpu().numpy()
        return rewards

    def save_gate(self, folder: Path) -> None:
        self.collector.save(folder, overwrite=True)  # as the trainer replaces the rest of an old checkpoint

    def restore_gate(self, folder: Path) -> None:
        self.collector.load(folder)

    def close(self) -> None:
        self._synced_step = None
        self._submitted.clear()
        self.collector.close()

    def _sync_weights(self) -> None:
        trainer = self._trainer
        if self._synced_step == trainer.state.global_step:
            return
        weights: Any
        # Every rank must take part in gathering the weights of a sharded model.
        if uses_dtensors(trainer.model):  # accelerate does not know if transformers sharded it on loading
            options = StateDictOptions(full_state_dict=True, cpu_offload=True)
            weights = get_model_state_dict(trainer.model, options=options)
        elif trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
        else:
            weights = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)

        def send() -> None:
            self.collector.start()
            self.collector.update_weights(weights)
            config = self._config
            shares_gpus = config.training.sleep or not (config.workers.devices or config.ray.address)
            self.devices = 0 if shares_gpus else self.collector.pool.devices

        self._ranks.on_main(send)
        self._synced_step = trainer.state.global_step

    def _collect(self, rows: Rows) -> tuple[Rows, list[Episode]]:
        """Return the rows to train on and their episodes.

        They differ from `rows` where the gate passed over a task. With staleness, they are an earlier step's.
        """
        size = group_size(self._trainer)
        tasks = group_tasks(rows, size)
        if self._trainer.model.training:
            offers = [
                Offer(task, rows[index * size : (index + 1) * size]) for index, task in enumerate(tasks)
            ]
            # At the first step this submits the same rows several times, to fill the queue.
            while len(self._submitted) <= self._config.training.max_staleness:
                chosen = self.collector.submit_offers(offers, size, self._picker)
                self._submitted.append([row for group in chosen for row in group])
            rows = self._submitted.popleft()
            groups = self.collector.take(rewards_follow=True)
        else:
            groups = self.collector.validate(tasks, size)
        # Activations are large, and only the gate reads them.
        episodes = [replace(episode, activations=None) for group in groups for episode in group.episodes]
        return rows, episodes

    @cached_property
    def _chat(self) -> Chat:
        return load_chat(self.collector.config, self.collector.model_path)

    def _rollout_func(self, _prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Return this rank's episodes. TRL passes the last two columns on to the reward functions."""
        episodes = self._episodes[self._ranks.own_rows(len(self._episodes))]
        batch = make_batch(episodes)
        rows = [completion(batch, row, filler=trainer.eos_token_ids[0]) for row in range(len(batch))]
        prompt_ids, completion_ids, masks, logprobs = zip(*rows, strict=True)
        return {
            "prompt_ids": list(prompt_ids),
            "completion_ids": list(completion_ids),
            "env_mask": list(masks),
            "logprobs": list(logprobs),
            "environment_reward": batch.rewards.tolist(),
            "stop_reason": [str(episode.stop_reason) for episode in episodes],
        }

    def _environment_success(self, episode: Episode) -> bool | None:
        """None leaves partial credit to the gate, which it can count if the reward is the environment's."""
        is_only_reward = self._trainer.reward_weights.tolist() == [1]
        return None if is_only_reward and episode.outcome.counts_partial_credit else episode.success

    def _total_rewards(self) -> list[float]:
        if self._trainer.reward_weights.tolist() == [1]:
            # The environment's reward is the only one, and TRL's copy of it has been rounded to float32.
            return [math.nan if episode.reward is None else episode.reward for episode in self._episodes]
        return total_rewards(self._rewards, self._trainer.reward_weights)


def _turn_starts(episode: Episode) -> list[int]:
    """Return where each reply begins in the completion, which starts with the first."""
    return [turn.start - episode.steps[0].start for turn in episode.steps]
