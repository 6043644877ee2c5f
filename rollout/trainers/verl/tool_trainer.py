"""## In verl's own tool loop

A job that uses verl's `tool_agent` loop keeps its data, tools, rewards and chat template.
`examples/verl_tools/run.sh` is a whole job. [The gate's settings](gate.md#settings) go under
`+trainer.v1.doomcut.`, as in `+trainer.v1.doomcut.recall=0.95`.

- Set `success_at`, the least reward that counts as a success, if that is not 1.
- With `mode=shadow`, the gate only watches. verl's settings, rollouts, advantages and loss are then the same
  as without doomcut.
- `path` names a saved gate or a calibrated cascade to start from. A new gate aborts nothing until it has seen
  20 successes and 20 failures.
- `timeout` is how many seconds an episode waits for the gate before it runs on. The default is 5.
- `skip_tasks` and `skip_below` have no effect, and `every_tokens` is refused.

The gate is asked after the tools have answered, wherever another reply would follow. Validation is never
gated.

- `default_agent_loop` or an `agent_name` column may name the loop. Rows of other loops, your own subclasses
  included, run ungated with one notice, and get the same kind of advantage.
- Your reward function is not called for an aborted episode. A reward model that shares the GPUs does score
  it, and that score is not used.
- The gate keeps a history of each task. Rows are one task if their prompts and their `extra_info` are equal.
- verl drops an episode whose loop or reward function raises. It is counted in `doomcut/episodes/lost`.
"""

# pyright: reportMissingImports=false

import logging
import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf
from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.utils.import_utils import resolve_config_path
from verl.utils.tensordict_utils import assign_non_tensor_stack

from ...config import GateConfig
from ...gating import Gate
from ...gating.adapting import as_gate, task_name
from ...gating.dataset import Example
from ...gating.outcome import NO_AUDITS, Outcome
from ...gating.rule import Rule
from ...runtime.shared_gate import SharedGate
from ..advantages import gae
from ..online_gate import without_gain
from .base import GatedTrainer, Rows, prefixed
from .bias import unbias
from .hooks import check_overrides
from .options import NAME, gate_settings
from .tool_advantages import group_advantages, responses_as_batch
from .tool_loop import GATED, HOOKS, GatedToolLoop

log = logging.getLogger(__name__)

TOOL_AGENT = "tool_agent"


class ToolTrainer(GatedTrainer):
    """In the modes `shadow` and `off`, it changes nothing that verl trains on."""

    def __init__(self, config: DictConfig) -> None:
        check_overrides(GatedToolLoop, ToolAgentLoop, HOOKS)
        self._settings = gate_settings(config)
        self._timeout = GateConfig(timeout=self._settings.pop("timeout", GateConfig().timeout)).timeout
        self.gate: Gate = as_gate(self._settings)
        self._aborts = self.gate.settings.mode == "abort"
        if self._aborts and not self.gate.settings.audit_probability:
            raise ValueError(NO_AUDITS)
        notices = unbias(config) if self._aborts else []
        if OmegaConf.select(config, "algorithm.filter_groups.enable"):
            notices.append(
                "The gate sees only the groups that filter_groups keeps, and counts the rest as lost."
            )
        super().__init__(config, notices)
        self._gated = None if _redefined(config) else TOOL_AGENT
        self._ungated: set[str] = set()
        self._rule: Rule | None = None
        self._sent = 0
        """The episodes that have gone out under the rule."""

    def _submit_batch_to_rollout(self, batch: Any) -> int:
        rollout = self.config.actor_rollout_ref.rollout
        loops = _column(batch, "agent_name", rollout.agent.default_agent_loop)
        for name in sorted({*map(str, loops)} - {self._gated} - self._ungated):
            log.warning(
                "The rows of the agent loop %s are not gated: it is not verl's own ToolAgentLoop.", name
            )
            self._ungated.add(name)
        rows = zip(loops, batch["raw_prompt"], _column(batch, "extra_info", None), strict=True)
        tasks = [task_name(given) if loop == self._gated else None for loop, *given in rows]
        sizes = _column(batch, "__rollout_n__", rollout.n)
        episodes = sum(int(size) for size, task in zip(sizes, tasks, strict=True) if task)
        self._sent += episodes
        if (rule := self._rule) is None:  # a refill shares it, and is scored without its tasks' history
            rule = self._rule = self.gate.open_batch(max(1, episodes))
            share = rule.share(0, 1, filter(None, tasks))
            SharedGate(self._replica, self.gate.settings, self._timeout).attempt("follow", share, [])
        common = {"gate": self._replica.name, "timeout": self._timeout, "seed": self.gate.settings.seed}
        orders = [
            common | {"task": task, "visit": visit, "terms": vars(rule.terms_for(task, visit))}
            if task
            else {}
            for task, visit in zip(tasks, self.gate.take_visits(len(tasks)), strict=True)
        ]
        assign_non_tensor_stack(batch, NAME, orders)
        names = [GATED if task else loop for task, loop in zip(tasks, loops, strict=True)]
        assign_non_tensor_stack(batch, "agent_name", names)
        return super()._submit_batch_to_rollout(batch)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._compute_advantage(
            batch, metrics
        )  # also for its corrections of the rollout's precision
        rows = Rows(batch, "rm_scores", *["values"] * self.use_critic)
        examples, outcomes, starts = [], [], []
        for extra, reward in zip(rows.extras, rows.rewards(), strict=True):
            if NAME in extra:
                example, own = pickle.loads(bytes.fromhex(extra[NAME]))
                examples.append(example.rewarded(reward, self.gate.settings.success_at))
                outcomes.append(examples[-1].outcome)
            else:
                own = [0]
                outcomes.append(Outcome("", 1, reward if math.isfinite(reward) else None, None))
            starts.append(own)
        self._settle(examples)
        figures, by_critic = self.gate.metrics(), self.config.algorithm.adv_estimator == "gae"
        metrics.update(prefixed(figures if self._aborts and not by_critic else without_gain(figures)))
        if not self._aborts:
            return batch
        if all(each.reward is None and not each.aborted for each in outcomes):
            raise RuntimeError("no reward of the step is a finite number; check the reward function")
        whole, algorithm = responses_as_batch(outcomes, starts, rows["response_mask"]), self.config.algorithm
        if by_critic:
            advantages, _ = gae(whole, rows["values"], algorithm.gamma, algorithm.lam)
        else:
            advantages = whole.spread(group_advantages(rows.keys, outcomes))
        return rows.put(advantages, np.array([each.corrected_reward for each in outcomes], np.float64))

    def _settle(self, examples: list[Example]) -> None:
        assert self._rule
        # verl drops an episode whose loop or reward function raises.
        self.gate.controller.accounts.lost += self._sent - len(examples)
        self.gate.close_batch(self._rule, examples)
        self._rule, self._sent = None, 0

    def _load_gate(self, folder: Path) -> None:
        self.gate = as_gate(self._settings | {"path": folder, "mode": self.gate.settings.mode})


def _column(batch: Any, name: str, default: object) -> list[Any]:
    return list(batch[name]) if name in batch else [default] * len(batch)


def _redefined(config: DictConfig) -> bool:
    """Whether the job has put a loop of its own under the name `tool_agent`. Ours must not replace that."""
    entry = _agent_loop_registry[TOOL_AGENT]
    if path := config.actor_rollout_ref.rollout.agent.agent_loop_config_path:
        listed: Any = OmegaConf.load(resolve_config_path(path))
        entry = {each.name: each for each in listed}.get(TOOL_AGENT, entry)
    return entry["_target_"] != f"{ToolAgentLoop.__module__}.{ToolAgentLoop.__name__}"
