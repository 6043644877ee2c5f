"""Writes prompts and reads tool calls in a model's own format, through `renderers` or its chat template."""

import json
import re
from typing import Any, NamedTuple, Protocol

from ...envs.extras import from_extra
from ...envs.prompt import after_thinking
from ...envs.tools.tasks import with_instructions
from .chat import REPLY, Chat, Message

UNFINISHED_THOUGHT = "your reply ended inside its reasoning"

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_HOW_TO_CALL = (
    "You have these tools:\n{tools}\n\nTo use one, write its name and arguments as JSON, like this:\n"
    '<tool_call>\n{{"name": "the_name", "arguments": {{"an_argument": "its value"}}}}\n</tool_call>\n'
    "A reply without a call is your final answer."
)


class Parsed(NamedTuple):
    content: str
    reasoning: str | None
    calls: list[tuple[object, object]]
    """Each name with its arguments, neither checked yet."""
    problem: str | None = None
    """What could not be read, worded for the model."""


class ToolFormat(Protocol):
    stop_tokens: frozenset[int]

    def begin(self, messages: list[Message]) -> list[int]: ...

    def parse(self, prompt: list[int], reply: list[int]) -> Parsed: ...

    def follow(self, prompt: list[int], reply: list[int], messages: list[Message]) -> list[int]:
        """The ids that come after the reply's own: they close it, show the messages and open the next."""
        ...


def renderer_for(model: str) -> str | None:
    with from_extra("tools"):
        from renderers.base import MODEL_RENDERER_MAP
    return MODEL_RENDERER_MAP.get(model)


class Rendered:
    """Uses the package `renderers`, which knows the format of each family of models."""

    def __init__(self, name: str, tokenizer: Any, tools: list[Any], template_kwargs: dict[str, Any]) -> None:
        with from_extra("tools"):
            from renderers import config_from_name, create_renderer
        try:
            # Ids only ever grow, so reasoning stays in the context where a template would drop it.
            kind: Any = type(config_from_name(name))
            config = kind(thinking_retention="all")
            self._renderer = create_renderer(tokenizer, config, chat_template_kwargs=template_kwargs)
        except (ValueError, AssertionError) as error:
            raise ValueError(f"model.renderer={name} does not fit this model: {error}") from None
        self._tools = tools or None
        self.stop_tokens = frozenset(self._renderer.get_stop_token_ids())

    def begin(self, messages: list[Any]) -> list[int]:
        return self._renderer.render_ids(messages, tools=self._tools, add_generation_prompt=True)

    def parse(self, prompt: list[int], reply: list[int]) -> Parsed:
        read = self._renderer.parse_response(reply, tools=self._tools, prompt_ids=prompt)
        faults = (call.status.replace("_", " ") for call in read.tool_calls if call.status != "ok")
        problem = next((f"a call could not be read ({fault})" for fault in faults), None)
        calls: list[tuple[object, object]] = [(call.name, call.arguments) for call in read.tool_calls]
        problem = UNFINISHED_THOUGHT if read.reasoning_complete is False else problem
        return Parsed(read.content, read.reasoning_content, calls, problem)

    def follow(self, prompt: list[int], reply: list[int], messages: list[Any]) -> list[int]:
        ids = self._bridge(prompt, reply, messages)
        if ids is not None:
            return ids
        # It will not go on from a reply that stops inside its reasoning, but will from one that was cut off.
        ids = self._bridge(prompt, reply[:-1], messages) if reply[-1] in self.stop_tokens else None
        if ids:
            return ids[ids.index(reply[-1]) + 1 :] if reply[-1] in ids else ids
        raise ValueError("the renderer cannot go on from this reply without changing its ids")

    def _bridge(self, prompt: list[int], reply: list[int], messages: list[Any]) -> list[int] | None:
        whole = self._renderer.bridge_to_next_turn(prompt, reply, messages, tools=self._tools)
        kept = prompt + reply
        return whole.token_ids[len(kept) :] if whole and whole.token_ids[: len(kept)] == kept else None


class Templated:
    """Uses the model's chat template, for calls as JSON between `<tool_call>` tags, as Qwen2.5 makes them.

    A template that knows no tools, such as SmolLM2's, gets them in its system message.
    """

    def __init__(self, chat: Chat, tools: list[Any]) -> None:
        self._chat = chat
        self._tools = tools
        self.stop_tokens = chat.enders
        asking = [{"role": "user", "content": "?"}]
        self._native = bool(tools) and chat.render(asking, tools=tools) != chat.render(asking)
        if self._native:
            call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
            answer = {"role": "tool", "tool_call_id": call["id"], "name": "f", "content": "!"}
            shown = chat.render([*asking, {"role": "assistant", "content": "", "tool_calls": [call]}, answer])
            if ("f", {"a": 1}) not in map(_read_call, _CALL.findall(shown)):
                raise ValueError(
                    "this model has a format of its own for calls to tools; name it in model.renderer"
                )

    def begin(self, messages: list[Message]) -> list[int]:
        if self._native:
            return self._chat.encode(self._chat.render(messages, tools=self._tools))
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self._tools)
        how = _HOW_TO_CALL.format(tools=listed) if listed else ""
        return self._chat.encode(self._chat.render(with_instructions(messages, how)))

    def parse(self, prompt: list[int], reply: list[int]) -> Parsed:
        said = self._chat.said(reply)
        if said is None or after_thinking(said) is None:
            return Parsed("", None, [], UNFINISHED_THOUGHT)
        thought, _, text = said.rpartition("</think>")
        reasoning = thought.strip().removeprefix("<think>").strip() or None
        if not self._tools:
            return Parsed(text.strip(), reasoning, [])
        calls = list(map(_read_call, _CALL.findall(text)))
        content = _CALL.sub("", text)
        problem = None
        if "tool_call>" in content or None in calls:
            problem = "a call could not be read (it must be one JSON object between its two tags)"
        return Parsed(content.strip(), reasoning, list(filter(None, calls)), problem)

    def follow(self, prompt: list[int], reply: list[int], messages: list[Message]) -> list[int]:
        if not self._native and messages[0]["role"] == "tool":
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in messages)
            messages = [{"role": "user", "content": "\n".join(results)}]
        earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY}]
        text = self._chat.render(earlier + messages).partition(REPLY)[2]
        return self._chat.closing(reply, self._chat.encode(text))


def _read_call(text: str) -> tuple[object, object] | None:
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return (call.get("name"), call.get("arguments", {})) if isinstance(call, dict) else None
