"""verl's `ToolAgentLoop`, with a check by the gate wherever another reply would follow."""

# pyright: reportMissingImports=false

import pickle
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, register
from verl.experimental.agent_loop.tool_agent_loop import AgentState, ToolAgentLoop

from ...gating.transcript import Message, Signal
from .options import NAME
from .orders import gate_named, terms_of

GATED = f"{NAME}_tool_agent"
HOOKS = ("_handle_generating_state", "_handle_processing_tools_state")


@register(GATED)
class GatedToolLoop(ToolAgentLoop):
    """The trainer sends it the training rows of `tool_agent`. verl builds a new loop for each episode."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        if not (orders := row.get(NAME)):
            raise ValueError(f"name the loop tool_agent, not {GATED}, and set trainer.v1.trainer_mode={NAME}")
        gate, place = gate_named(orders["gate"], orders["timeout"]), (orders["visit"], row["session_id"])
        self._session = gate.start(orders["task"], *place, seed=orders["seed"], terms=terms_of(orders))
        # The replies in a few-shot prompt would count as turns.
        self._messages: list[Message] = [each for each in row["raw_prompt"] if each["role"] != "assistant"]
        self._starts: list[int] = []
        self._signals: dict[str, Signal] = {}
        output = await super().run(sampling_params, **row)
        outcome = self._session.finish(None, self._messages, **self._signals)
        if outcome.aborted:  # with a score in place, verl does not call the reward function
            output.reward_score = outcome.corrected_reward
        # Reward functions are handed these fields too, so the record is text, and survives their JSON.
        output.extra_fields[NAME] = pickle.dumps((self._session.example(), self._starts)).hex()
        return output

    async def _handle_generating_state(
        self, agent_data: Any, sampling_params: dict[str, Any], ignore_termination: bool = False
    ) -> AgentState:
        start, known = len(agent_data.response_mask), len(agent_data.messages)
        state = await super()._handle_generating_state(agent_data, sampling_params, ignore_termination)
        self._starts.append(start)
        # verl makes no message of a reply that reaches one of its limits.
        self._messages += agent_data.messages[known:] or [{"role": "assistant", "content": ""}]
        logprobs = agent_data.response_logprobs[start:] or None
        self._signals = {"tokens": len(agent_data.response_ids), "logprobs": logprobs}
        return state

    async def _handle_processing_tools_state(self, agent_data: Any) -> AgentState:
        known = len(agent_data.messages)
        state = await super()._handle_processing_tools_state(agent_data)
        self._messages += [each for each in agent_data.messages[known:] if each["role"] != "assistant"]
        if (
            state == AgentState.GENERATING
            and (await self._session.acheck(self._messages, **self._signals)).stop
        ):
            return AgentState.TERMINATED
        return state
