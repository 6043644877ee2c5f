"""## With doomcut's collector

Given `doomcut=CONFIG`, [a `TrainingCollector`](training.md) runs the episodes with its own engines.
`examples/trl_grpo.py` is a whole job.

- **Data.** Each row names one of the environment's tasks in the column `task`, and other data sets are
  refused. Without `train_dataset`, the tasks are the config's. The environment writes the prompt, and the
  config's `limits` end the episodes.
- **Reward.** It is the environment's, plus any `reward_funcs`. A success is a total of at least
  `env.success_reward`. One extra, last entry in `reward_weights` weights the environment's reward.
- **Reward functions** get `prompts` and `completions` as lists of messages, and `task`, `stop_reason` and
  `environment_reward`. The last is NaN after an abort or an error, and their result is then not used. A
  function that fails on messages is called again with the task's name and one flat text, with a warning.
  `len(completion)` counts messages, so use `completion_ids` for a length.
- **Ranks.** Rank 0 owns the collector, and sends it the weights before each batch. The other ranks' wait is
  not limited by `ddp_timeout`, so `workers.episode_timeout` decides when an environment has hung. LoRA works
  with one rank or DDP. FSDP and DeepSpeed need full weights, and are untested.
- **Staleness.** With `training.max_staleness`, each batch of rows is trained on that many steps late, with
  the ratio taken against the sampler's log-probabilities. The first batch is repeated to fill the gap.
"""

import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...agent.chat import Chat
from ...agent.loading import load_chat
from ...collector import release_gpu_cache
from ...config import Config
from ...config.files import ConfigSource
from ...gating import Gate
from ...types import Episode
from ..advantages import as_seen_by, grpo_advantages
from ..batch import Batch, completion, make_batch, without_prompts
from ..collector import TrainingCollector
from ..sampling import unreplayed
from ..trl_options import adapt, by_token
from .base import Corrected, GRPOConfig, Plain, Rows
from .collector_config import OWN_LOOP, check_tasks, trainers_config, with_lora_rank, with_tokenizer
from .rewards import finished_only, total_rewards
from .text_rewards import messages_or_text


def environment(environment_reward: list[float | None], **_: Any) -> list[float | None]:
    """TRL's reward function for what the environment gave."""
    return environment_reward


class Collecting(Corrected):
    collector: TrainingCollector
    """With `doomcut=`, the collector. It runs on rank 0 alone, during `train` or `evaluate`."""
    _collects = False

    def _init_collecting(
        self,
        source: ConfigSource,
        model: Any,
        reward_funcs: Any,
        args: GRPOConfig | None,
        train_dataset: Any,
        *others: Any,
        **options: Any,
    ) -> None:
        from datasets import Dataset

        given = inspect.signature(Plain.__init__).bind(self, model, None, None, None, *others, **options)
        for name in ("tools", "rollout_func", "environment_factory"):
            if given.arguments.get(name):
                raise ValueError(
                    f"{name} cannot be used with doomcut=, whose collector runs the episodes. {OWN_LOOP}"
                )
        args = args or GRPOConfig()
        config = trainers_config(source, model, args)
        notices = check_tasks(config, train_dataset, "train_dataset")
        notices += check_tasks(config, given.arguments.get("eval_dataset"), "eval_dataset")
        self._corrects_sampler, said = _sampler_correction(config, args)
        notices += said + adapt(args, config.limits.context_tokens) + unreplayed(config.sampling)
        if train_dataset is None:
            train_dataset = Dataset.from_dict({"task": list(config.env.task_names())})
        extras = _listed(reward_funcs) if reward_funcs else []
        if args.reward_weights is not None and len(args.reward_weights) == len(extras):
            args.reward_weights = [*args.reward_weights, 1.0]
        readers = given.arguments.get("reward_processing_classes")
        if readers is not None and len(readers := _listed(readers)) == len(extras):
            given.arguments["reward_processing_classes"] = [*readers, None]
        given.arguments.update(reward_funcs=[*extras, environment], args=args, train_dataset=train_dataset)
        super().__init__(*given.args[1:], **given.kwargs)
        self.rollout_func = self._rollout

        self._sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self._sharded and hasattr(self.model, "peft_config"):
            raise ValueError("LoRA works with one rank or with DDP, and not with FSDP or DeepSpeed")
        if given.arguments.get("processing_class") is not None:
            config = with_tokenizer(
                config, self._tokenizer, args.output_dir or ".", self.accelerator.is_main_process
            )
        self.collector, self._collects = TrainingCollector(with_lora_rank(config, self.model)), True
        self._stale = config.training.max_staleness > 0
        if torch.cuda.is_available() and not (config.workers.devices or config.ray.address):
            notices.append("Without workers.devices or ray.address, the workers may take the trainer's GPUs.")
        if extras and self.collector.mode != "off":
            notices.append(
                "For the gate, a success is an episode whose total reward, reward_funcs included, is at "
                f"least env.success_reward={config.env.success_reward:g}."
            )
        self._notify(notices)
        self._waiting: deque[Rows] = deque()
        self._synced_step: int | None = None
        self._running = False

    @property
    def gate(self) -> Gate:
        return self.collector.gate.core if self._collects else super().gate

    @property
    def _samples_freely(self) -> bool:
        return not unreplayed(self.collector.config.sampling) if self._collects else super()._samples_freely

    def train(self, *arguments: Any, **options: Any) -> Any:
        with self._collecting():
            return super().train(*arguments, **options)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        with self._collecting():
            return super().evaluate(*arguments, **options)

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        if not self._collects or self._running:
            yield
            return
        self._running = True
        try:
            yield
        finally:
            self._running, self._synced_step = False, None
            self._waiting.clear()
            self.collector.close()

    def _generate_and_score_completions(self, inputs: Rows) -> dict[str, Any]:
        if not self._collects:
            return super()._generate_and_score_completions(inputs)
        training, config = self._training, self.collector.config.training
        release_gpu_cache()  # the workers may be about to start or wake on any rank's GPU
        every_rank = self._gather(inputs)
        self._sync_weights()
        rows, episodes = self._on_rank_0(self._play, every_rank)
        self._batch, self._rows = make_batch(episodes), self._own(len(inputs))
        self._messages = self._on_rank_0(self._conversations, episodes)[self._rows]
        output: dict[str, Any] = super()._generate_and_score_completions(
            [row | {"prompt": row["task"]} for row in rows[self._rows]]
        )
        if training:
            self._on_rank_0(self._learn, self._batch.rewards.tolist())
            self._correct_log(self._batch)

        batch, mask = as_seen_by(self._batch, config.estimator), output["completion_mask"]
        advantages, width = grpo_advantages(batch), max(mask.size(1), batch.loss_mask.shape[1])
        by_token, weights = (
            without_prompts(batch, values, width)[self._rows, : mask.size(1)]
            for values in (advantages, batch.token_weights)
        )
        output["tool_mask"] = mask.new_tensor(weights > 0)
        unflagged = batch.loss_mask & ~batch.after_flag
        shown = (advantages * unflagged).sum(axis=1) / np.maximum(1, unflagged.sum(axis=1))
        self._set_advantages(output, by_token, weights, shown)
        if training and config.max_staleness:
            output["old_per_token_logps"] = output["sampling_per_token_logps"]
        return output

    def _play(self, rows: Rows) -> tuple[Rows, list[Episode]]:
        """With staleness, a step trains on the rows of an earlier one; the first rows fill the gap."""
        collector, size = (
            self.collector,
            self.num_generations if self._training else self.num_generations_eval,
        )
        assert size
        if self._training:
            while len(self._waiting) <= collector.config.training.max_staleness:
                collector.submit(_tasks(rows, size), size)
                self._waiting.append(rows)
            rows, groups = self._waiting.popleft(), collector.take(rewards_follow=True)
        else:
            groups = collector.validate(_tasks(rows, size), size)
        return rows, [replace(episode, activations=None) for group in groups for episode in group.episodes]

    def _conversations(self, episodes: list[Episode]) -> list[tuple[Rows, Rows]]:
        """An episode without a reply gets an empty one, so that `completion[0]` always works."""
        pairs = map(self._chat.messages, episodes)
        return [(prompt, rest or [{"role": "assistant", "content": ""}]) for prompt, rest in pairs]

    @cached_property
    def _chat(self) -> Chat:
        return load_chat(self.collector.config, self.collector.model_path)

    def _rollout(self, _prompts: list[Any], _trainer: Any) -> dict[str, Any]:
        rows, filler = range(len(self._batch))[self._rows], self.eos_token_ids[0]
        columns = zip(*(completion(self._batch, row, filler) for row in rows), strict=True)
        names = "prompt_ids", "completion_ids", "env_mask", "logprobs"
        return dict(zip(names, map(list, columns), strict=True)) | {
            "environment_reward": self._batch.rewards[self._rows].tolist(),
            "stop_reason": list(map(str, self._batch.stop_reasons[self._rows])),
        }

    def _calculate_rewards(
        self, inputs: Rows, prompts: list[Any], completions: list[Any], *others: Any, **options: Any
    ) -> torch.Tensor:
        """The functions see every episode. What they make of one that has no outcome is never read."""
        if not self._collects:
            return super()._calculate_rewards(inputs, prompts, completions, *others, **options)
        texts, functions = {"prompts": list(prompts), "completions": list(completions)}, self.reward_funcs
        prompts[:], completions[:] = zip(*self._messages, strict=True)  # in place, for TRL's table as well
        batch, known = self._batch, ~np.isnan(self._batch.rewards)
        extras = zip(functions[:-1], self.reward_func_names, strict=False)
        self.reward_funcs = [
            *(messages_or_text(function, name, texts) for function, name in extras),
            finished_only(environment, known[self._rows].tolist(), "environment"),
        ]
        try:
            rewards = super()._calculate_rewards(inputs, prompts, completions, *others, **options)
        finally:
            self.reward_funcs = functions
        rewards[torch.tensor(~known, device=rewards.device)] = torch.nan
        self._rewards = rewards.double().cpu().numpy()
        if self.reward_weights.tolist() != [1]:  # else the environment's own is more exact than TRL's copy
            self._batch = replace(batch, rewards=total_rewards(self._rewards, self.reward_weights))
        return rewards

    def _learn(self, rewards: list[float]) -> None:
        self.collector.set_rewards(rewards)
        self._record(self.collector.metrics(), totals="total/")

    def _correct_log(self, batch: Batch) -> None:
        assert self.num_generations
        figures = self._rewards, batch.rewards, batch.estimated_rewards, batch.audit_weights, batch.flagged
        self._reward_log.correct(self._metrics["train"], *figures, self.num_generations)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        if not self._collects:
            return super()._compute_loss(model, inputs)
        self.use_vllm = self._corrects_sampler  # in the loss, it only turns that correction on
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = False

    def _sync_weights(self) -> None:
        if self._synced_step == self.state.global_step:
            return
        weights: Any = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if self._sharded:
            weights = self.accelerator.get_state_dict(self.model_wrapped)  # every rank must take part

        def send() -> None:
            self.collector.start()
            self.collector.update_weights(weights)

        self._on_rank_0(send)
        self._synced_step = self.state.global_step

    def _save_gate(self, folder: Path) -> None:
        (self.collector.save if self._collects else super()._save_gate)(folder)

    def _load_gate(self, folder: Path) -> None:
        (self.collector.load if self._collects else super()._load_gate)(folder)


def _sampler_correction(config: Config, args: GRPOConfig) -> tuple[bool, list[str]]:
    """Whether TRL is to correct for a sampler whose numbers differ from the learner's, and any notices."""
    kind = config.engine.type
    on_gpus = torch.cuda.is_available() or config.ray.address
    differs = args.use_vllm or kind in ("vllm", "custom") or (kind == "auto" and on_gpus)
    if not (differs and args.vllm_importance_sampling_correction):
        return False, []
    if unreplayed(config.sampling):
        return False, [
            "vllm_importance_sampling_correction is turned off: the sampler leaves out tokens that the "
            "learner does not, so their ratio would be wrong."
        ]
    return True, by_token(args)


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _tasks(rows: Rows, size: int) -> list[str]:
    """TRL has already repeated each row `size` times."""
    if any("task" not in row for row in rows):  # a data set that was first given to `evaluate`
        raise ValueError(f"each row needs a column `task`, naming a task of the environment. {OWN_LOOP}")
    tasks = [row["task"] for row in rows]
    if tasks != [task for task in tasks[::size] for _ in range(size)]:
        raise ValueError(f"the batch's {len(tasks)} rows do not make whole groups of {size}")
    return tasks[::size]
