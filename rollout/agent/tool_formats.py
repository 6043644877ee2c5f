"""Writes prompts and reads tool calls in a model's own format, through `renderers` or its chat template."""

import json
from typing import Any, NamedTuple, Protocol

from ...envs.extras import from_extra
from ...envs.prompt import after_thinking
from ...envs.tools.tasks import with_instructions
from .call_text import TaggedCall, argument_spans, tagged_calls, unread_part, without
from .chat import REPLY, Chat, Message

UNFINISHED_THOUGHT = "your reply ended inside its reasoning"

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

    def __init__(
        self, name: str, chat: Chat, tokenizer: Any, tools: list[Any], template_kwargs: dict[str, Any]
    ) -> None:
        with from_extra("tools"):
            from renderers import config_from_name, create_renderer
        try:
            # Ids only ever grow, so reasoning stays in the context where a template would drop it.
            kind: Any = type(config_from_name(name))
            config = kind(thinking_retention="all")
            self._renderer = create_renderer(tokenizer, config, chat_template_kwargs=template_kwargs)
        except (ValueError, AssertionError) as error:
            raise ValueError(f"model.renderer={name} does not fit this model: {error}") from None
        self._chat = chat
        self._tools = tools or None
        self.stop_tokens = frozenset(self._renderer.get_stop_token_ids())

    def begin(self, messages: list[Any]) -> list[int]:
        return self._renderer.render_ids(messages, tools=self._tools, add_generation_prompt=True)

    def parse(self, prompt: list[int], reply: list[int]) -> Parsed:
        read = self._renderer.parse_response(self._spelt_out(reply), tools=self._tools, prompt_ids=prompt)
        problem = next(filter(None, map(_problem_of, read.tool_calls)), None)
        calls: list[tuple[object, object]] = [(call.name, call.arguments) for call in read.tool_calls]
        problem = UNFINISHED_THOUGHT if read.reasoning_complete is False else problem
        return Parsed(read.content, read.reasoning_content, calls, problem)

    def _spelt_out(self, reply: list[int]) -> list[int]:
        """Return a copy for the parser, with each control token inside an argument as plain text.

        The renderer finds tags by their ids, and would end a call at one that an argument only quotes.
        """
        text = ""
        places = {}  # where each control token stands in the text, by its index in the reply
        decoded = 0
        for index, token in enumerate(reply):
            if token in self._chat.controls:
                text += self._chat.decode(reply[decoded:index])
                places[index] = len(text)
                decoded = index
        spans = argument_spans(text + self._chat.decode(reply[decoded:]))
        ids = []
        for index, token in enumerate(reply):
            if index in places and any(places[index] in span for span in spans):
                ids += self._chat.encode(self._chat.quoted(self._chat.controls[token]))
            else:
                ids.append(token)
        return ids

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
            if ("f", {"a": 1}) not in map(_name_and_arguments, tagged_calls(shown)):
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
        if said is None:
            return Parsed("", None, [], UNFINISHED_THOUGHT)
        found = tagged_calls(said) if self._tools else []
        # A tag that a call's argument quotes does not end the reasoning.
        answer = after_thinking(without(said, found, filler=" "))
        if answer is None:
            return Parsed("", None, [], UNFINISHED_THOUGHT)
        start = len(said) - len(answer)
        reasoning = said[:start].strip().removeprefix("<think>").removesuffix("</think>").strip() or None
        calls = [call for call in found if call.start >= start]
        content = without(said, calls)[start:]
        unread = (unread_part(call.fields, call.fields.get("arguments", {})) for call in calls)
        problem = next(filter(None, unread), None)
        if self._tools and "tool_call>" in content:
            problem = "a call could not be read (it must be one JSON object between its two tags)"
        return Parsed(content.strip(), reasoning, list(map(_name_and_arguments, calls)), problem)

    def follow(self, prompt: list[int], reply: list[int], messages: list[Message]) -> list[int]:
        if not self._native and messages[0]["role"] == "tool":
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in messages)
            messages = [{"role": "user", "content": "\n".join(results)}]
        earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY}]
        text = self._chat.render(earlier + messages).partition(REPLY)[2]
        return self._chat.closing(reply, self._chat.encode(text))


def _name_and_arguments(call: TaggedCall) -> tuple[object, object]:
    return call.fields.get("name"), call.fields.get("arguments", {})


def _problem_of(call: Any) -> str | None:
    """Return what is wrong with a call that a renderer has read, worded for the model."""
    # In formats that do not quote text, a renderer calls it invalid JSON unless the type is plainly `string`.
    has_bare_text = call.status == "invalid_json" and isinstance(call.arguments, dict) and call.arguments
    if call.status != "ok" and not has_bare_text:
        return f"a call could not be read ({call.status.replace('_', ' ')})"
    return unread_part(call.raw, call.arguments)
