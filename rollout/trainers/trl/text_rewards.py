"""With our collector, reward functions get messages. Those that were written for flat text still get that."""

from typing import Any

import torch
from trl.trainer.utils import is_async_callable

from ...gating.session import warn_once

_AS_TEXT = (TypeError, AttributeError)
"""What code for a string raises for a list."""


class _Messages(list):
    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):  # a list would say no, and the reward would be silently wrong
            raise TypeError("it searches a list of messages for a string")
        return super().__contains__(item)


def messages_or_text(function: Any, name: str, texts: dict[str, list[Any]]) -> Any:
    """`texts` has the flat `prompts` and `completions`, for a second call if the first fails on messages."""
    if isinstance(function, torch.nn.Module):
        return function

    def guarded(given: dict[str, Any]) -> dict[str, Any]:
        return given | {key: list(map(_Messages, given[key])) for key in texts}

    def noted(rewards: Any) -> Any:
        warn_once("The reward function %s fails on lists of messages, so it gets flat text.", name)
        return rewards

    def call(**given: Any) -> Any:
        try:
            return function(**guarded(given))
        except _AS_TEXT:
            return noted(function(**given | texts))

    async def acall(**given: Any) -> Any:
        try:
            return await function(**guarded(given))
        except _AS_TEXT:
            return noted(await function(**given | texts))

    return acall if is_async_callable(function) else call
