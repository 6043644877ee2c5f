"""Reads how many tokens a reply generated from the `usage` of any API."""

import re
from typing import Any

from .fields import decoded, is_null
from .objects import Fields, fields_of

_GENERATED = ("completion_tokens", "output_tokens", "candidates_token_count", "candidatesTokenCount")
_PROMPT = ("prompt_tokens", "input_tokens", "prompt_token_count", "promptTokenCount")
_TOTAL = ("total_tokens", "total_token_count", "totalTokenCount")
_THOUGHTS = ("thoughts_token_count", "thoughtsTokenCount")
_DETAILS = ("completion_tokens_details", "output_tokens_details", "output_token_details")
_CACHED = (
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "input_tokens_cache_read",
    "input_tokens_cache_write",
)
"""These may be part of the total without being part of the prompt's count."""


def generated_tokens(usage: Any) -> int | None:
    """Return the tokens of a reply with those of its reasoning, or None if `usage` does not say."""
    fields = fields_of(decoded(usage))
    count = next((fields[key] for key in _GENERATED if not is_null(fields.get(key))), None)
    if count is None:
        return None
    generated = _whole_number(count)
    if generated is None:
        raise ValueError(f"has {count!r:.30} as its count of tokens")
    return generated + _reasoning_left_out(fields, generated)


def _reasoning_left_out(usage: Fields, generated: int) -> int:
    """Servers differ on whether the reply's count includes its reasoning, and only the total tells."""
    thoughts = _count(usage, _THOUGHTS)
    if thoughts:  # Gemini's own API always leaves them out
        return thoughts
    reasoning = _count(usage, ("reasoning_tokens",))
    for key in _DETAILS:
        if not reasoning and key in usage:
            reasoning = _count(fields_of(usage[key]), ("reasoning_tokens", "reasoning"))
    if reasoning > generated:
        return reasoning
    prompt = _count(usage, _PROMPT)
    unexplained = _count(usage, _TOTAL) - prompt - generated
    if not prompt or unexplained <= 0:
        return 0
    cached = sum(_count(usage, (key,)) for key in _CACHED)
    if reasoning:
        return reasoning if reasoning in (unexplained, unexplained - cached) else 0
    # Gemini's Chat Completions endpoint shows its reasoning nowhere but in the total.
    return unexplained if "completion_tokens" in usage and not cached else 0


def _count(fields: Fields, keys: tuple[str, ...]) -> int:
    for key in keys:
        if fields.get(key) is not None:
            return _whole_number(fields[key]) or 0
    return 0


def _whole_number(value: Any) -> int | None:
    """Tables turn counts into floats and into text."""
    match = re.fullmatch(r"(\d{1,18})(\.0)?", str(value))
    return int(match[1]) if match else None
