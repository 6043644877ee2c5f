"""Builds the grammar, in xgrammar's EBNF, that holds a reply to an action format and to valid actions."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from .prompt import ANY_TEXT, ActionFormat

Constraint = Literal["none", "format", "actions"]

_CONTROLS = r"\x00-\x1f"
_ESCAPE = r'"\\" ["\\/]'
_REPLIES: dict[ActionFormat, str] = {
    "bare": "action",
    # With no colon after an n, a thought cannot hold a second `Action:`.
    "react": rf'"Thought: " ([^n{_CONTROLS}] | "n"+ [^n:{_CONTROLS}])* "n"* "\nAction: " action',
    "json": rf'"{{\"thought\": \"" ([^"\\{_CONTROLS}] | {_ESCAPE})* "\", \"action\": \"" action "\"}}"',
}


def reply_grammar(action_format: ActionFormat, actions: Sequence[str] = (ANY_TEXT,)) -> str:
    """A reply in this format whose action is one of `actions`."""
    return _grammar(action_format, tuple(sorted(set(actions))))


@lru_cache(maxsize=1024)
def _grammar(action_format: ActionFormat, actions: tuple[str, ...]) -> str:
    choices = " | ".join(f"({_action(action, action_format == 'json')})" for action in actions)
    # SentencePiece vocabularies have most words only with a space in front.
    return f'root ::= " "? {_REPLIES[action_format]}\naction ::= {choices}'


def _action(action: str, in_json: bool) -> str:
    first, *others = action.split(ANY_TEXT)
    rule = _literal(first, in_json)
    for text in others:
        # Free text ends at the punctuation that follows it, or `search[...]` could run on past its bracket.
        closer = rf"\x{ord(text[0]):02x}" if text[:1] in tuple("])}>,\"'") else ""
        barred = _CONTROLS + closer + (r'"\\' if in_json else "")
        escape = f" | {_ESCAPE}" if in_json and not text.startswith('"') else ""
        rule += f" ([^ {barred}]{escape}) ([^{barred}]{escape})* {_literal(text, in_json)}"
    return rule


def _literal(text: str, in_json: bool) -> str:
    return json.dumps(json.dumps(text, ensure_ascii=False)[1:-1] if in_json else text, ensure_ascii=False)
