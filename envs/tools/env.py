"""One episode of calls to tools, which a reply without a call ends."""

import contextvars
import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import gymnasium

from .functions import Tool
from .tasks import Message, Row, prompt_of, with_instructions


class ToolEnv(gymnasium.Env[str, Any]):
    """An action is the list of messages that the environment has not seen yet, or a final answer as text.

    If the last message holds calls, they are run in order. If not, the episode ends and gets its reward.
    `info["messages"]` has each observation as messages. Users' functions get copies, which they may change.
    """

    def __init__(
        self,
        *,
        row_of: Callable[[str], Row],
        instructions: str,
        tools: Mapping[str, Tool],
        reward: Callable[[list[Message], Row], Any],
        run_async: Callable[[Awaitable[Any], contextvars.Context], Any],
    ) -> None:
        self._row_of = row_of
        self._instructions = instructions
        self._tools = tools
        self._reward = reward
        self._run_async = run_async
        self._context = contextvars.copy_context()  # what one async call sets in it, the next one sees

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict]:
        super().reset(seed=seed)
        row = self._row_of((options or {})["task"])
        opening = with_instructions(prompt_of(row), self._instructions)
        self._task = copy.deepcopy(row)
        self._messages = copy.deepcopy(opening)
        text = "\n".join(each["content"] for each in opening if each["role"] != "system")
        return text, {"messages": opening}

    def step(self, action: list[Message] | str) -> tuple[str, Any, bool, bool, dict]:
        if isinstance(action, str):
            action = [{"role": "assistant", "content": action}]
        self._messages += copy.deepcopy(action)
        if not action or not action[-1].get("tool_calls"):
            marks = self._final_reward()
            if not (isinstance(marks, Mapping) and "reward" in marks):
                marks = {"reward": marks}
            return "", marks["reward"], True, False, {"messages": [], "success": marks.get("success")}
        results = []
        rejected = False
        for call in action[-1]["tool_calls"]:
            name = call["function"]["name"]
            arguments = copy.deepcopy(call["function"]["arguments"])
            text, failed = self._tools[name].run(arguments, self._task, self._awaited)
            results.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": text})
            rejected |= failed
        self._messages += copy.deepcopy(results)
        text = "\n".join(result["content"] for result in results)
        return text, 0.0, False, False, {"messages": results, "rejected": rejected}

    def _final_reward(self) -> Any:
        # If a limit ended the episode, the model never saw the last results.
        while self._messages[-1]["role"] == "tool":
            self._messages.pop()
        return self._awaited(self._reward(self._messages, self._task))

    def _awaited(self, result: Any) -> Any:
        return self._run_async(result, self._context) if inspect.isawaitable(result) else result
