"""What both ways into TRL share: a loss on advantages for each token, the log, the ranks and checkpoints."""

import inspect
import logging
import math
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....envs.extras import from_extra
from ...gating import Gate
from ...types import Metrics
from ..clipping import ClipWatch
from ..gap import GapWatch

with from_extra("trl"):
    import trl
    from accelerate.utils import gather_object
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer as Plain

    from .rewards import RewardLog

__all__ = ["FOLDER", "Corrected", "GRPOConfig", "Plain", "Rows", "check_hooks"]

log = logging.getLogger(__name__)

FOLDER = "doomcut"
"""In each checkpoint, and the prefix of the metrics."""
WAIT = timedelta(days=30)
"""For rank 0. Its work has time limits of its own, and if it dies, the connection closes at once."""

Rows = list[dict[str, Any]]

_HOOKS = {
    "_generate_and_score_completions": "inputs",
    "_tool_call_loop": "prompts prompt_ids completion_ids completions logprobs",
    "_get_tool_suffix_ids": "tool_messages",
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
    "_get_per_token_logps_and_entropies": "model input_ids",
    "_compute_loss": "model inputs",
    "_save_checkpoint": "model trial",
    "_load_optimizer_and_scheduler": "checkpoint",
}
"""The private methods that we override, with their first parameters."""


def check_hooks() -> None:
    for name, parameters in _HOOKS.items():
        expected, method = ["self", *parameters.split()], getattr(Plain, name, None)
        if method is None or list(inspect.signature(method).parameters)[: len(expected)] != expected:
            raise RuntimeError(
                f"TRL {trl.__version__} has changed GRPOTrainer.{name}, which doomcut overrides; "
                "install trl==1.20.*"
            )


class Corrected(Plain):
    """It is TRL's trainer until `_set_advantages` puts ours into a batch."""

    args: GRPOConfig  # pyright: ignore[reportIncompatibleVariableOverride]
    """TRL's settings, after the changes that doomcut makes to them."""
    eos_token_ids: list[int]
    """The tokens that end a reply, as in TRL."""
    _stale = False
    """Whether a batch's `old_per_token_logps` are the sampler's, and not the model's."""
    _logprobs: torch.Tensor | None = None
    """From the latest pass of the model."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._clipping = ClipWatch("max_grad_norm", self.args.max_grad_norm)
        self._gaps = GapWatch()
        self._reward_log, self._gate_metrics = RewardLog(self.reward_func_names), {}

    @property
    def _training(self) -> bool:
        assert self.model is not None
        return self.model.training

    @property
    def _cuts_tails(self) -> bool:
        """Whether the loss stays the same without the tokens that follow an episode's last advantage."""
        plain = self.loss_type == "dr_grpo" and self.importance_sampling_level == "token"
        filters = self.top_entropy_quantile < 1 or self.off_policy_mask_threshold is not None
        terms = self.beta or self.entropy_coef or self.use_adaptive_entropy or self.aux_loss_enabled
        return plain and not (filters or terms or self._is_vlm)

    @property
    def _samples_freely(self) -> bool:
        """Whether the sampler draws from the distribution whose log-probabilities the trainer computes."""
        masked = self.top_p < 1 or (self.top_k or 0) > 0 or self.min_p
        return not (masked or self.repetition_penalty != 1 or self.args.vllm_structured_outputs_regex)

    def _own(self, rows: int) -> slice:
        """This rank's rows among those of all."""
        return slice(self.accelerator.process_index * rows, (self.accelerator.process_index + 1) * rows)

    def _gather(self, own: list[Any]) -> list[Any]:
        """The rows of every rank, in order."""
        return gather_object(own)

    def _notify(self, notices: Iterable[str]) -> None:
        for notice in notices if self.accelerator.is_main_process else ():
            log.warning("%s", notice)

    def _set_advantages(
        self, output: dict[str, Any], advantages: np.ndarray, weights: np.ndarray, shown: Iterable[float]
    ) -> None:
        """The arrays are this rank's `[episodes, tokens]`. `shown` has a number for every rank's episodes."""
        mask = output["completion_mask"]
        output["advantages"] = torch.tensor(advantages, dtype=torch.float32, device=mask.device)
        if self.beta:
            output["kl_weights"] = torch.tensor(weights, dtype=torch.float32, device=mask.device).clamp(min=1)
        if self._training and self._cuts_tails:  # TRL sorts the rows by this mask, and trims what it hides
            needed = (output["advantages"] != 0).flip(1).cumsum(1).flip(1) > 0
            needed[:, 0] = True  # for a rank without a token, TRL logs the sampler's ratio as 0
            output["completion_mask"] = mask * needed
        logged, shown = self._logs["advantages"], list(shown)
        for _ in range(min(len(shown), len(logged))):  # TRL's own
            logged.pop()
        logged.extend(shown)

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **options: Any) -> Any:
        found = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self._logprobs = found[0]
        return found

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        loss = self._corrected_loss(model, inputs)
        latest, self._logprobs = self._logprobs, None
        if self._training and "sampling_per_token_logps" in inputs:
            # Where a batch serves several updates, TRL keeps the model's values from before the first.
            trained = latest if self._stale else inputs.get("old_per_token_logps", latest)
            mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
            self._gaps.add(inputs["sampling_per_token_logps"], trained, mask)
        return loss

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        loss = super().training_step(*arguments, **options)
        if self.accelerator.sync_gradients and self._gaps.parts:
            self._gaps.parts = self._gather(self._gaps.parts)
            self._log(self._gaps.close(warns=self._samples_freely and self.accelerator.is_main_process))
        return loss

    def _corrected_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        if inputs["advantages"].dim() == 1:
            return super()._compute_loss(model, inputs)
        width = inputs["completion_ids"].size(1)  # TRL has trimmed the padding of all but our tensors
        inputs = inputs | {
            key: inputs[key][:, :width] for key in ("advantages", "kl_weights") if key in inputs
        }
        loss = super()._compute_loss(model, inputs)
        if self._training and self._cuts_tails and not any(self._gather([bool(inputs["advantages"].any())])):
            self._metrics["train"]["entropy"][-1] = math.nan  # or it would weigh as much as a whole batch's
        return loss + self._hidden_kl(inputs) if self.beta and self.loss_type == "dr_grpo" else loss

    def _hidden_kl(self, inputs: dict[str, Any]) -> torch.Tensor:
        """The KL term of the tokens that aborts have spared, as those of the audits estimate it.

        The weights cannot go into TRL's mask, which also multiplies the sampler's log-ratio.
        """
        logprobs = self._logprobs
        assert logprobs is not None and self.max_completion_length
        gap = inputs["ref_per_token_logps"] - logprobs
        kl = gap.exp() - gap - 1
        if self.args.use_bias_correction_kl:
            kl = kl * (logprobs - inputs.get("old_per_token_logps", logprobs.detach())).exp()
        more = (inputs["kl_weights"] - 1) * inputs["completion_mask"] * inputs["tool_mask"]
        steps = self.current_gradient_accumulation_steps if self._training else 1
        return self.beta * (kl * more).sum() / (len(kl) * self.max_completion_length * steps)

    def _record(self, metrics: Metrics, totals: str) -> None:
        """TRL logs the mean of each list. Keys that start with `totals` keep only their latest value."""
        self._gate_metrics = metrics
        self._log(metrics, totals)

    def _log(self, metrics: Metrics, totals: str | None = None) -> None:
        for key, value in metrics.items():
            values = self._metrics["train"][f"{FOLDER}/{key}"]
            if totals is not None and key.startswith(totals):
                values.clear()
            values.append(math.nan if value is None else value)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._clipping.see(logs.get("grad_norm"), self._gate_metrics)
        super().log(logs, start_time)

    def _on_rank_0(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Every rank gets the result. An error reaches every rank too, or the others would wait for ever."""
        if self.accelerator.num_processes == 1:
            return function(*arguments)
        message: list[Any] = [None, None]
        group = self._waiting_room
        if self.accelerator.is_main_process:
            try:
                message[0] = function(*arguments)
            except Exception as error:
                torch.distributed.broadcast_object_list([None, str(error)], 0, group)
                raise
        torch.distributed.broadcast_object_list(message, 0, group)
        if message[1] is not None:
            raise RuntimeError(f"doomcut failed on rank 0: {message[1]}")
        return message[0]

    @cached_property
    def _waiting_room(self) -> Any:
        """In the trainer's own group, a wait of over `ddp_timeout` for one slow episode would end the job."""
        return torch.distributed.new_group(backend="gloo", timeout=WAIT)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.accelerator.is_main_process:
            self._save_gate(Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}", FOLDER))
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self._on_rank_0(self._resume_gate, Path(checkpoint, FOLDER))

    def _resume_gate(self, folder: Path) -> None:
        if folder.is_dir():
            self._load_gate(folder)
        else:
            log.warning("%s was not saved with doomcut, so the gate starts afresh", folder.parent)

    @property
    def gate(self) -> Gate:
        """With several ranks, only that of rank 0 learns and counts."""
        raise NotImplementedError

    def _save_gate(self, folder: Path) -> None:
        raise NotImplementedError

    def _load_gate(self, folder: Path) -> None:
        raise NotImplementedError
