"""Turns each reply into an action for the environment, and each answer into the next prompt's tokens.

A malformed or cut-off reply never reaches the environment, and is answered with a reminder. Both stay in the
episode's tokens, because later replies are sampled after them.
"""

from typing import NamedTuple

from ...envs import Suite
from ...envs.contract import Answer, storable
from ...envs.prompt import CUT_OFF_NOTICE
from ..types import TurnStatus
from .async_env import AsyncEnv
from .chat import Chat, Message


class Handled(NamedTuple):
    """What came of a reply."""

    action: str | None
    status: TurnStatus
    answer: Answer


class Dialogue:
    """Passes one episode's replies to an environment whose actions and observations are text."""

    def __init__(self, suite: Suite, chat: Chat, env: AsyncEnv, constrained: bool = False) -> None:
        self.suite = suite
        self.chat = chat
        self.env = env
        self._constrained = constrained

    @property
    def messages(self) -> list[Message] | None:
        """The messages for the episode's record, or None if they can be read off its steps."""
        return None

    def begin(self, first: Answer) -> list[int]:
        return self.chat.begin(first.observation)

    async def handle(self, prompt: list[int], reply: list[int], cut_off: bool) -> Handled:
        if cut_off:
            return Handled(None, TurnStatus.CUT_OFF, Answer(CUT_OFF_NOTICE, None))
        text = self.chat.read(reply) if self._constrained else self.chat.said(reply)
        action = None if text is None else self.suite.parse(text, self.chat.prompt)
        if action is None:
            return Handled(None, TurnStatus.MALFORMED, Answer(self.chat.prompt.reminder, None))
        return await self.step(storable(action), action)

    def follow(self, prompt: list[int], reply: list[int], answer: Answer) -> list[int]:
        """The ids that close the reply, show its answer and open the next."""
        return self.chat.follow(reply, answer.observation)

    async def last_answer(self) -> Answer:
        """Return the reward and success that are still due, once a limit of ours has ended the episode."""
        return Answer("", None)

    async def step(self, action: str, given: object) -> Handled:
        """The environment is `given` the action in its own form."""
        answer = await self.env.step(given)
        return Handled(action, TurnStatus.REJECTED if answer.rejected else TurnStatus.OK, answer)
