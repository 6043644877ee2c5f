"""verl's `ToolAgentLoop` with the gate added, and what the trainer does for a job that runs it."""

# pyright: reportMissingImports=false

import logging
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, _agent_loop_registry, register
from verl.experimental.agent_loop.tool_agent_loop import AgentState, ToolAgentLoop
from verl.utils.import_utils import resolve_config_path
from verl.utils.tensordict_utils import assign_non_tensor_stack

from ...config import GateConfig
from ...gating.adapting import as_gate, check_can_train, task_name
from ...gating.batches import GateBatch
from ...gating.examples import Example
from ...gating.types import Message, Metrics, Signal
from ...overrides import check_override
from ..reporting import Stopwatch
from .records import ASSIGNMENT, RECORD, Assignment, Record, scorer_client
from .rows import column
from .settings import GATE, NAME

log = logging.getLogger(__name__)

TOOL_AGENT = "tool_agent"
GATED_TOOL_AGENT = f"{NAME}_{TOOL_AGENT}"


@register(GATED_TOOL_AGENT)
class GatedToolLoop(ToolAgentLoop):
    """It asks the gate wherever another reply would follow. verl builds a new loop for each episode."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        if not row.get(ASSIGNMENT):
            raise ValueError(
                f"name the loop {TOOL_AGENT}, not {GATED_TOOL_AGENT}, and add +{GATE}.recall=0.9"
            )
        assignment = Assignment.model_validate(row[ASSIGNMENT])
        scorer = scorer_client(assignment.scorer, assignment.timeout)
        self._session = scorer.start(assignment.setup, assignment.task, assignment.visit, row["session_id"])
        # The replies in a few-shot prompt would count as turns.
        self._messages = _without_replies(row["raw_prompt"])
        self._turn_starts: list[int] = []
        self._signals: dict[str, Signal] = {}
        self._stopwatch = Stopwatch()

        output = await super().run(sampling_params, **row)

        outcome = self._session.finish(None, self._messages, success=None, **self._signals)
        if outcome.aborted:  # with a score in place, verl does not call the reward function
            output.reward_score = outcome.estimated_reward
        record = Record(
            episode=self._session.example(),
            turn_starts=self._turn_starts,
            awaits_reward=not outcome.aborted,
            gate_seconds=self._stopwatch.take(),
        )
        output.extra_fields[RECORD] = record.encode()
        return output

    async def _handle_generating_state(
        self, agent_data: Any, sampling_params: dict[str, Any], ignore_termination: bool = False
    ) -> AgentState:
        # verl joins all the turns into one response, so only here can we see where a reply begins.
        start = len(agent_data.response_mask)
        known = len(agent_data.messages)
        state = await super()._handle_generating_state(agent_data, sampling_params, ignore_termination)
        self._turn_starts.append(start)
        # verl makes no message of a reply that reaches one of its limits.
        self._messages += agent_data.messages[known:] or [{"role": "assistant", "content": ""}]
        self._signals = {
            "tokens": len(agent_data.response_ids),
            "logprobs": agent_data.response_logprobs[start:] or None,
        }
        return state

    async def _handle_processing_tools_state(self, agent_data: Any) -> AgentState:
        # The tools have answered once this returns, and the state that it returns can end the episode.
        known = len(agent_data.messages)
        state = await super()._handle_processing_tools_state(agent_data)
        self._messages += _without_replies(agent_data.messages[known:])
        if state != AgentState.GENERATING:
            return state
        with self._stopwatch.running():
            decision = await self._session.acheck(self._messages, **self._signals)
        return AgentState.TERMINATED if decision.stop else state


def _without_replies(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message["role"] != "assistant"]


class ToolRollouts:
    """The trainer's side of `GatedToolLoop`. In shadow mode, it changes nothing that verl trains on."""

    # This loop has no hidden states, and no config that could limit the wait for an actor to start.
    layers = ()
    observer = None
    start_timeout = None

    def __init__(self, verl: DictConfig, settings: dict[str, Any]) -> None:
        for method in (GatedToolLoop._handle_generating_state, GatedToolLoop._handle_processing_tools_state):
            check_override(method, ToolAgentLoop, tested="verl 0.9.1")
        self._settings = dict(settings)
        timeout = self._settings.pop("timeout", GateConfig().timeout)
        self.timeout = GateConfig(timeout=timeout).timeout  # which checks it
        self.gate = as_gate(self._settings)
        check_can_train(self.gate)

        self.replaces_advantages = self.gate.settings.mode == "abort"
        if not self.replaces_advantages and OmegaConf.select(verl, "algorithm.filter_groups.enable"):
            log.warning(
                "The gate sees only the groups that filter_groups keeps, and counts the rest as lost."
            )

        agent = verl.actor_rollout_ref.rollout.agent
        self._default_loop = agent.default_agent_loop
        self._has_verls_loop = _tool_agent_is_verls(agent.agent_loop_config_path)
        self._ungated_loops: set[str] = set()

    def route(self, batch: Any) -> list[str | None]:
        """Send the rows of verl's tool loop to ours. Return each row's task, or None if it is not gated."""
        loops = column(batch, "agent_name", self._default_loop)
        extra_infos = column(batch, "extra_info", None)
        tasks: list[str | None] = []
        for row, prompt in enumerate(batch["raw_prompt"]):
            if loops[row] == TOOL_AGENT and self._has_verls_loop:
                loops[row] = GATED_TOOL_AGENT
                tasks.append(task_name([prompt, extra_infos[row]]))
            else:
                self._warn_of_ungated(str(loops[row]))
                tasks.append(None)
        assign_non_tensor_stack(batch, "agent_name", loops)
        return tasks

    def _warn_of_ungated(self, loop: str) -> None:
        if loop not in self._ungated_loops:
            self._ungated_loops.add(loop)
            log.warning("The rows of the agent loop %s are not gated: it is not verl's ToolAgentLoop.", loop)

    def close(self, batch: GateBatch, episodes: list[Example], *, lost: int, **_timings: float) -> Metrics:
        self.gate.close_batch(batch, episodes, lost=lost)
        return self.gate.metrics()

    def restore(self, folder: Path) -> None:
        # verl's options were set for this job's mode, so the saved gate may not bring another.
        own = self.gate.settings.model_dump(include={"mode", "log_all"})
        self.gate = as_gate(self._settings | own | {"path": folder})
        self.gate.restore(folder)  # the same job goes on, so its timings and any pause still hold


def _tool_agent_is_verls(loops_file: str | None) -> bool:
    """Return False if the job has its own loop under the name `tool_agent`, which we must not replace."""
    entry = _agent_loop_registry[TOOL_AGENT]
    if loops_file:
        listed: Any = OmegaConf.load(resolve_config_path(loops_file))
        entry = {loop.name: loop for loop in listed}.get(TOOL_AGENT, entry)
    return entry["_target_"] == f"{ToolAgentLoop.__module__}.{ToolAgentLoop.__name__}"
