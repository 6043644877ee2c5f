"""TRL's `GRPOTrainer`, collecting through doomcut. Rank 0 owns the one collector."""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...envs.extras import from_extra
from ..config import Config
from ..config.files import ConfigSource, load_config
from ..types import Episode
from .advantages import as_seen_by, grpo_advantages
from .batch import Batch, completion, make_batch, without_prompts
from .clipping import ClipWatch
from .collector import TrainingCollector
from .sampling import unreplayed
from .trl_options import adapt

with from_extra("trl"):
    from accelerate.utils import broadcast_object_list, gather_object
    from datasets import Dataset
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer as _Base

log = logging.getLogger(__name__)

FOLDER = "doomcut"
"""In each checkpoint, and the prefix of the metrics."""

_BY_TOKEN = (
    *("advantages", "completion_ids", "completion_mask", "tool_mask", "sampling_mask"),
    *("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
)

Rows = list[dict[str, Any]]


def environment(environment_reward: list[float | None], **_: Any) -> list[float | None]:
    """TRL's reward function for what the environment gave."""
    return environment_reward


class GRPOTrainer(_Base):
    """Takes TRL's arguments, and `doomcut`: a config, which needs no `model.name`.

    Each row of a data set names a task, in the column `task`. Without `train_dataset`, the tasks are the
    config's. Any `reward_funcs` are added to the environment's reward.
    """

    eos_token_ids: list[int]

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        *others: Any,
        doomcut: ConfigSource,
        **options: Any,
    ) -> None:
        for name in ("tools", "rollout_func", "environment_factory"):
            if options.get(name):
                raise ValueError(f"{name} cannot be used with doomcut, which plays the episodes itself")
        args = args or GRPOConfig()
        notices, config = adapt(args), _config(doomcut, model, args)
        self.collector = TrainingCollector(config)
        """It runs on rank 0 alone, during `train` or `evaluate`."""
        if train_dataset is None:
            train_dataset = Dataset.from_dict({"task": list(config.env.task_names())})
        if "task" not in next(iter(train_dataset)):
            raise ValueError("train_dataset needs a column `task`, with the names of the environment's tasks")
        if isinstance(train_dataset, Dataset):
            config.env.check_tasks(train_dataset.unique("task"))
        extras = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs] if reward_funcs else []
        if args.reward_weights is not None:
            args.reward_weights = [*args.reward_weights[: len(extras)], 1.0]
        args.remove_unused_columns = False
        super().__init__(model, [*extras, environment], args, train_dataset, *others, **options)
        self.rollout_func = self._rollout

        self._sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self._sharded and hasattr(self.model, "peft_config"):
            raise ValueError("LoRA works with one rank or with DDP, and not with FSDP or DeepSpeed")
        if torch.cuda.is_available() and not (config.workers.devices or config.ray.address):
            notices.append("Without workers.devices or ray.address, the workers may take the trainer's GPUs.")
        if self.accelerator.is_main_process:
            for notice in notices + unreplayed(config.sampling):
                log.warning("%s", notice)
        self._waiting: deque[Rows] = deque()
        self._synced_step: int | None = None
        self._entropy_bonus = bool(args.entropy_coef or args.use_adaptive_entropy)
        self._running, self._clipping = False, ClipWatch("max_grad_norm", args.max_grad_norm)
        self._extra_means = np.zeros(len(extras))
        """Of each of `reward_funcs` in the last batch: their part of the prediction at a flag."""

    def train(self, *arguments: Any, **options: Any) -> Any:
        with self._collecting():
            return super().train(*arguments, **options)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        with self._collecting():
            return super().evaluate(*arguments, **options)

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        nested, self._running = self._running, True
        try:
            yield
        finally:
            if not nested:
                self._running, self._synced_step = False, None
                self._waiting.clear()
                self.collector.close()

    def _generate_and_score_completions(self, inputs: Rows) -> dict[str, Any]:
        training, config = self._training, self.collector.config.training
        self._sync_weights()
        rows, episodes = self._on_rank_0(self._play, gather_object(inputs))
        batch = make_batch(episodes)
        first = self.accelerator.process_index * len(inputs)
        self._batch, self._own = batch, slice(first, first + len(inputs))
        output: dict[str, Any] = super()._generate_and_score_completions(
            [{"prompt": row["task"]} | row for row in rows[self._own]]
        )

        batch = as_seen_by(self._batch, config.estimator)
        weights, advantages = batch.token_weights, grpo_advantages(batch)

        def own(values: np.ndarray) -> torch.Tensor:
            mask = output["completion_mask"]
            width = max(mask.size(1), values.shape[1])
            return torch.tensor(without_prompts(batch, values, width)[self._own, : mask.size(1)]).to(
                mask.device
            )

        # TRL multiplies every term of its loss by this mask, so the KL term gets the audit weight too.
        output["tool_mask"] = own(weights)
        output["advantages"] = own(advantages / np.where(weights > 0, weights, 1))
        logged = self._logs["advantages"]
        for _ in range(min(len(batch), len(logged))):  # TRL's own
            logged.pop()
        logged.extend((advantages * ~batch.after_flag).sum(axis=1) / _before_flag(batch))
        if training and config.max_staleness:
            output["old_per_token_logps"] = output["sampling_per_token_logps"]
        if training and self.accelerator.is_main_process:
            self._record_metrics()
        return output

    @property
    def _training(self) -> bool:
        assert self.model is not None
        return self.model.training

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
            rows, groups = self._waiting.popleft(), collector.take()
        else:
            groups = collector.validate(_tasks(rows, size), size)
        return rows, [replace(episode, activations=None) for group in groups for episode in group.episodes]

    def _rollout(self, _prompts: list[Any], _trainer: Any) -> dict[str, Any]:
        rows, filler = range(len(self._batch))[self._own], self.eos_token_ids[0]
        columns = zip(*(completion(self._batch, row, filler) for row in rows), strict=True)
        names = "prompt_ids", "completion_ids", "env_mask", "logprobs"
        return dict(zip(names, map(list, columns), strict=True)) | {
            "environment_reward": self._batch.rewards[self._own].tolist(),
            "stop_reason": list(map(str, self._batch.stop_reasons[self._own])),
        }

    def _calculate_rewards(self, *arguments: Any, **options: Any) -> torch.Tensor:
        """The functions see true rewards, and each result is then corrected for aborts, once.

        What they make of an aborted episode is never read.
        """
        given, batch = super()._calculate_rewards(*arguments, **options), self._batch
        extras, means, weights = given[:, :-1].double().cpu().numpy(), self._extra_means, batch.audit_weights
        known = np.where(weights[:, None] > 0, np.nan_to_num(extras), 0)
        scale = self.reward_weights[:-1].double().numpy()
        self._batch = batch.with_bonus(known @ scale, float(means @ scale))
        if self._training and weights.any():
            self._extra_means = np.average(known, axis=0, weights=weights)
        corrected = np.where(batch.flagged[:, None], means + weights[:, None] * (known - means), extras)
        corrected[~batch.usable] = np.nan
        return given.new_tensor(np.column_stack([corrected, batch.estimated_rewards]))

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        """TRL trims a micro-batch's padding, but neither that of its advantages, nor the tokens with none."""
        width = inputs["completion_ids"].size(1)
        if not (self.beta or self._entropy_bonus or self.aux_loss_enabled):
            needed, multiple = inputs["advantages"].any(dim=0).nonzero(), int(self.pad_to_multiple_of or 1)
            width = min(width, (int(needed[-1]) // multiple + 1) * multiple if len(needed) else multiple)
        cut = {name: inputs[name][:, :width] for name in _BY_TOKEN if inputs.get(name) is not None}
        return super()._compute_loss(model, inputs | cut)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._clipping.see(logs.get("grad_norm"), self.collector.metrics())
        super().log(logs, start_time)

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

    def _on_rank_0(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Every rank gets the result. An error reaches every rank too, or the others would wait for ever."""
        message: list[Any] = [None, None]
        if self.accelerator.is_main_process:
            try:
                message[0] = function(*arguments)
            except Exception as error:
                broadcast_object_list([None, str(error)])
                raise
        result, problem = broadcast_object_list(message)
        if problem is not None:
            raise RuntimeError(f"doomcut failed on rank 0: {problem}")
        return result

    def _record_metrics(self) -> None:
        """TRL logs the mean of each list, in its own run and at its own step."""
        for key, value in self.collector.metrics().items():
            values = self._metrics["train"][f"{FOLDER}/{key}"]
            if key.startswith("total/"):
                values.clear()
            values.append(float("nan") if value is None else value)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.accelerator.is_main_process:
            self.collector.save(
                Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}", FOLDER)
            )
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self._on_rank_0(self._load_gate, Path(checkpoint, FOLDER))

    def _load_gate(self, folder: Path) -> None:
        if folder.is_dir():
            self.collector.load(folder)
        else:
            log.warning("%s was not saved with doomcut, so the gate starts afresh", folder.parent)


def _config(source: ConfigSource, model: Any, args: GRPOConfig) -> Config:
    """The model and the sampling are the trainer's."""
    name = model if isinstance(model, str) else model.config.name_or_path
    config = load_config(source, [f"model.name={json.dumps(name)}"] if name else [])
    if config.model.warm_start:
        raise ValueError("model.warm_start has no use in training: the trainer's model is the one that plays")
    theirs = {"temperature": args.temperature, "top_p": args.top_p, "top_k": args.top_k or None}
    for key, value in config.sampling.model_dump(exclude_defaults=True).items():
        if theirs.get(key, value) != value:
            raise ValueError(f"sampling.{key} is {value}, but GRPOConfig's is {theirs[key]}; set it there")
    return config.model_copy(update={"sampling": config.sampling.model_copy(update=theirs)})


def _tasks(rows: Iterable[dict[str, Any]], size: int) -> list[str]:
    """TRL has already repeated each row `size` times."""
    tasks = [row["task"] for row in rows]
    if tasks != [task for task in tasks[::size] for _ in range(size)]:
        raise ValueError(f"the batch's {len(tasks)} rows do not make whole groups of {size}")
    return tasks[::size]


def _before_flag(batch: Batch) -> np.ndarray:
    return np.maximum(1, (batch.loss_mask & ~batch.after_flag).sum(axis=1))
