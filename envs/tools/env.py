"""One episode of calls to tools, which a reply without a call ends."""

import asyncio
import copy
import inspect
from typing import TYPE_CHECKING, Any

import gymnasium

from .functions import load_function

if TYPE_CHECKING:
    from .suite import ToolSuite

Message = dict[str, Any]


class ToolEnv(gymnasium.Env[str, Any]):
    """An action is the messages that it has not seen yet, or the text of a final answer.

    If the last of them holds calls, they are run in order. If not, the episode ends and gets its reward.
    `info["messages"]` has each observation as messages.
    """

    def __init__(self, suite: "ToolSuite") -> None:
        self._suite = suite
        self._runner = asyncio.Runner()
        """One event loop for the episode, so that async tools can keep a connection."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict]:
        super().reset(seed=seed)
        name = (options or {})["task"]
        self._task, self._messages = (
            copy.deepcopy(self._suite.row(name)),
            copy.deepcopy(self._suite.opening(name)),
        )
        text = "\n".join(each["content"] for each in self._messages if each["role"] != "system")
        return text, {"messages": self._suite.opening(name)}

    def step(self, action: list[Message] | str) -> tuple[str, Any, bool, bool, dict]:
        added: list[Message] = (
            [{"role": "assistant", "content": action}] if isinstance(action, str) else action
        )
        self._messages += copy.deepcopy(added)
        if not (calls := added and added[-1].get("tool_calls")):
            while self._messages[-1]["role"] == "tool":  # at a limit: the model never saw these
                self._messages.pop()
            reward = self._awaited(load_function(self._suite.reward)(self._messages, self._task))
            return "", reward, True, False, {"messages": []}
        results, rejected = [], False
        for call in calls:
            name, arguments = call["function"]["name"], copy.deepcopy(call["function"]["arguments"])
            text, failed = self._suite.tool(name).run(arguments, self._task, self._awaited)
            results.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": text})
            rejected |= failed
        self._messages += copy.deepcopy(results)
        text = "\n".join(result["content"] for result in results)
        return text, 0.0, False, False, {"messages": results, "rejected": rejected}

    def close(self) -> None:
        self._runner.close()

    def _awaited(self, result: Any) -> Any:
        return self._runner.run(result) if inspect.iscoroutine(result) else result
