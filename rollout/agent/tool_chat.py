"""An episode of calls to tools. Replies are parsed, and their ids are never rendered again."""

import json
from typing import Any

from ...envs.contract import Answer, storable
from ...envs.prompt import CUT_OFF_NOTICE
from ...envs.tools import ToolSuite
from ..config import ModelConfig
from ..types import Episode, TurnStatus
from .async_env import AsyncEnv
from .chat import Chat, Message
from .dialogue import Dialogue, Handled
from .tool_formats import UNFINISHED_THOUGHT, Parsed, Rendered, Templated, ToolFormat, renderer_for


class ToolChat(Chat):
    def __init__(
        self, tokenizer: Any, suite: ToolSuite, model: ModelConfig, eos_tokens: frozenset[int]
    ) -> None:
        super().__init__(tokenizer, suite.build_prompt(), model.template_kwargs, eos_tokens)
        tools = suite.schemas()
        name = model.renderer
        if name is None and tools and not model.chat_template:
            name = renderer_for(model.name)
        self.format: ToolFormat = (
            Rendered(name, self, tokenizer, tools, model.template_kwargs)
            if name not in (None, "template")
            else Templated(self, tools)
        )
        self.stop_tokens = self.enders = self.format.stop_tokens

    def messages(self, episode: Episode) -> tuple[list[Message], list[Message]]:
        whole = episode.messages or []
        replies = sum(not reply.paused for reply in episode.replies)
        starts = [index for index, message in enumerate(whole) if message["role"] == "assistant"]
        first = starts[-replies] if replies else len(whole)
        return whole[:first], whole[first:]

    def as_text(self, messages: list[Message], is_prompt: bool = False) -> list[Message]:
        """Keep the messages' text from turning into control tokens. A prompt may name tags like `<think>`."""
        protect = self.defused if isinstance(self.format, Rendered) else self.quoted
        return [
            each | {"content": protect(each["content"])}
            if self.has_control(each["content"], but_tags=is_prompt)
            else each
            for each in messages
        ]


class ToolDialogue(Dialogue):
    def __init__(self, suite: ToolSuite, chat: ToolChat, env: AsyncEnv) -> None:
        super().__init__(suite, chat, env)
        self._suite = suite
        self._chat = chat
        self._messages: list[Message] = []
        self._given = 0  # how many of the messages the environment has
        self._replied = 0  # how many there are up to the last reply
        self._calls = 0

    @property
    def messages(self) -> list[Message] | None:
        return self._messages[: self._replied] or None

    def begin(self, first: Answer) -> list[int]:
        self._messages = list(first.info["messages"])
        self._given = self._replied = len(self._messages)
        return self._chat.format.begin(self._chat.as_text(self._messages, is_prompt=True))

    async def handle(self, prompt: list[int], reply: list[int], cut_off: bool) -> Handled:
        parsed = self._chat.format.parse(prompt, reply)
        if cut_off:
            return self._refuse(reply, parsed, TurnStatus.CUT_OFF, CUT_OFF_NOTICE)
        try:
            message = self._message(parsed)
        except ValueError as problem:
            notice = storable(f"Error: {problem}. Nothing was done.")
            return self._refuse(reply, parsed, TurnStatus.MALFORMED, notice)
        self._add_reply(message)
        calls = [json.dumps(each["function"], ensure_ascii=False) for each in message.get("tool_calls", ())]
        action = storable("\n".join(calls) or message["content"])
        handled = await self.step(action, self._messages[self._given :])
        self._messages += handled.answer.info["messages"]
        self._given = len(self._messages)
        return handled

    def follow(self, prompt: list[int], reply: list[int], answer: Answer) -> list[int]:
        return self._chat.format.follow(prompt, reply, self._chat.as_text(self._messages[self._replied :]))

    async def last_answer(self) -> Answer:
        """The tools may have done the task, and a reward's scale need not put a failure at 0."""
        return await self.env.step(self._messages[self._given : self._replied])

    def _message(self, parsed: Parsed) -> Message:
        """Raises ValueError unless every call can be made: a reply is carried out whole, or not at all."""
        if parsed.problem:
            raise ValueError(parsed.problem)
        message = _without_calls(parsed)
        for name, arguments in parsed.calls:
            tool = self._suite.tool(str(name))
            if not isinstance(arguments, dict):
                raise ValueError(f"the arguments of {name} must be a JSON object")
            tool.check(arguments)
            self._calls += 1
            function = {"name": name, "arguments": arguments}
            call = {"id": f"call_{self._calls}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return message

    def _refuse(self, reply: list[int], parsed: Parsed, status: TurnStatus, notice: str) -> Handled:
        """A reward may yet read the reply, and must not take its thinking for an answer."""
        if parsed.problem == UNFINISHED_THOUGHT:
            parsed = parsed._replace(content="", reasoning=self._chat.read(reply))
        self._add_reply(_without_calls(parsed))
        self._messages.append({"role": "user", "content": notice})
        return Handled(None, status, Answer(notice, None))

    def _add_reply(self, message: Message) -> None:
        self._messages.append(message)
        self._replied = len(self._messages)


def _without_calls(parsed: Parsed) -> Message:
    reasoning = {"reasoning_content": parsed.reasoning} if parsed.reasoning else {}
    return {"role": "assistant", "content": parsed.content, **reasoning}
