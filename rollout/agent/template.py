"""A model's chat template, and what can be learnt of it by rendering placeholders."""

from typing import Any

from jinja2 import TemplateError

_SYSTEM = "@@doomcut-system@@"
_THOUGHT = "@@doomcut-thought@@"
_REPLY = "@@doomcut-answer@@"
_ASKING = {"role": "user", "content": "?"}


class Template:
    def __init__(self, tokenizer: Any, settings: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        try:  # some refuse a system message, and others drop it
            self._has_system = _SYSTEM in self._render([{"role": "system", "content": _SYSTEM}, _ASKING])
        except TemplateError:
            self._has_system = False

    def __call__(self, messages: list[dict[str, Any]], **options: Any) -> str:
        """Render up to the next reply. Without a system role, the first user message takes that text."""
        if messages[0]["role"] == "system" and not self._has_system:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        try:
            return self._render(messages, **options)
        except TemplateError as error:
            raise ValueError(f"the chat template of {self._tokenizer.name_or_path} failed: {error}") from None

    def final_marker(self, end_of_message: str | None) -> str | None:
        """If reasoning is a message of its own, as for gpt-oss: the text that opens the answer."""
        thinking = {
            "role": "assistant",
            "content": _REPLY,
            "thinking": _THOUGHT,
            "reasoning_content": _THOUGHT,
        }
        whole = self._render([_ASKING, thinking], add_generation_prompt=False)
        between = whole.partition(_THOUGHT)[2].partition(_REPLY)[0]
        if not end_of_message or end_of_message not in between:
            return None
        # A reply that does not reason opens with the last part of it alone.
        direct = self._render(
            [_ASKING, {"role": "assistant", "content": _REPLY}], add_generation_prompt=False
        )
        opening = direct.partition(_REPLY)[0].removeprefix(self._render([_ASKING]))
        return opening if opening and between.endswith(opening) else between

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        options = {"add_generation_prompt": True} | self._settings | options
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
