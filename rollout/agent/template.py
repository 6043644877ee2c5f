"""A model's chat template, and what can be learnt of it by rendering placeholders."""

import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

_SYSTEM = "@@doomcut-system@@"
_THOUGHT = "@@doomcut-thought@@"
_REPLY = "@@doomcut-answer@@"
_ASKING = {"role": "user", "content": "?"}
_ANSWERING = {"role": "assistant", "content": _REPLY}

TAGS = re.compile(r"</?(?:think|tool_call|tool_response)>")
"""Control tokens that open no turn, and that a task's instructions may well name."""
_BRACKETED = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class Template:
    def __init__(self, tokenizer: Any, settings: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        try:  # some refuse a system message, and others drop it
            self._has_system = _SYSTEM in self._render([{"role": "system", "content": _SYSTEM}, _ASKING])
        except TemplateError:
            self._has_system = False
        self.controls = self._control_tokens()
        self.control = re.compile("|".join(map(re.escape, self.controls.values())) or "(?!)")
        """Matches the name of any control token."""

    def __call__(self, messages: list[dict[str, Any]], **options: Any) -> str:
        """Render up to the next reply. Without a system role, the first user message takes that text."""
        if messages[0]["role"] == "system" and not self._has_system:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        try:
            return self._render(messages, **options)
        except TemplateError as error:
            raise ValueError(f"the chat template of {self._tokenizer.name_or_path} failed: {error}") from None

    def _control_tokens(self) -> dict[int, str]:
        """Return the tokens that give a conversation its structure, whether or not they are flagged special.

        Other added tokens, such as runs of spaces or a field's terms, are ordinary text.
        """
        # A template may put a marker together from a role's name, so its source does not show them all.
        written = str(self._tokenizer.chat_template)
        for role in ("system", "user", "tool"):
            message = {"role": role, "content": "?"}
            conversation = [message, _ASKING] if role == "system" else [_ASKING, _ANSWERING, message]
            with suppress(Exception):  # templates refuse a role in many ways
                written += self._render(conversation)
        controls = {}
        for index, token in self._tokenizer.added_tokens_decoder.items():
            name = token.content
            is_marker = name in written and len(name.strip()) > 1 and not name.strip().isalnum()
            if token.special or is_marker or TAGS.fullmatch(name) or _BRACKETED.fullmatch(name):
                controls[index] = name
        return controls

    def answer_header(self) -> str:
        """Return what the template puts before an answer, and leaves to the model to write."""
        return self._after_prompt(self._render_reply(_ANSWERING).partition(_REPLY)[0])

    def around_thought(self) -> tuple[str, str]:
        """Return what a reply has before its reasoning, and between that and its answer, if any is shown."""
        whole = self._render_reply(_ANSWERING | {"thinking": _THOUGHT, "reasoning_content": _THOUGHT})
        before, found, after = whole.partition(_THOUGHT)
        if not found or _REPLY not in after:
            return "", ""
        return self._after_prompt(before), after.partition(_REPLY)[0]

    def _render_reply(self, reply: dict[str, Any]) -> str:
        return self._render([_ASKING, reply], add_generation_prompt=False)

    def _after_prompt(self, text: str) -> str:
        """Return the text from the first token at which it departs from the prompt for a first reply."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        prompt = self._tokenizer.encode(self._render([_ASKING]), add_special_tokens=False)
        shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(ids, prompt, strict=False)))
        return self._tokenizer.decode(ids[len(shared) :], clean_up_tokenization_spaces=False)

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        options = {"add_generation_prompt": True} | self._settings | options
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
