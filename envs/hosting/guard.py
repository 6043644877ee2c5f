"""One environment, whose calls give an `Answer` or raise an `EnvError`, whatever its own code does."""

import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..contract import Answer, read_reset, read_step, storable
from ..masking import mask_observation, mask_secrets
from ..suite import Suite

MOST_ERROR_CHARACTERS = 4000
_ISOLATE = "set env.isolation=process"
_ONE_LOOP = (
    "make the object inside an async tool, and await it without `asyncio.run`. In a Gymnasium environment, "
    "give each instance its own"
)
_REMEDIES = {
    "only works in main thread": _ISOLATE,  # signal
    "can only be used in that same thread": _ISOLATE,  # sqlite3
    "cannot switch to a different thread": _ISOLATE,  # greenlet, as under Playwright
    "bound to a different event loop": _ONE_LOOP,
    "attached to a different loop": _ONE_LOOP,
    "event loop is closed": _ONE_LOOP,
}
"""Parts of the errors that come from where the user's code runs, and not from what the policy did."""
_OURS = str(Path(__file__).parent.parent)


class EnvError(RuntimeError):
    """Stands for what an environment raised: `SystemExit` or `StopIteration` would upset an event loop."""

    def __init__(self, message: str, place: str | None = None) -> None:
        super().__init__(message)
        self.place = place
        """The file and the line, if they are the user's."""


class Interrupted(BaseException):
    """Raised inside a call that has run out of time."""


def describe(error: BaseException) -> str:
    """Return the error's type and its message."""
    message = message_of(error)
    return message if isinstance(error, EnvError) else f"{type(error).__name__}: {message}"


def message_of(error: BaseException) -> str:
    """Return the error's message without secrets, as a text that can be stored."""
    with suppress(BaseException):
        # More is masked than is kept, since a key that the cut divides might not be recognised.
        masked = mask_secrets(str(error)[: 10 * MOST_ERROR_CHARACTERS])
        return storable(masked[:MOST_ERROR_CHARACTERS])
    return "(its message cannot be read)"


def remedy_for(error: BaseException) -> str | None:
    """Return what the user should do, if the error or its cause comes from a wrong thread or event loop."""
    causes = filter(None, (error, error.__cause__, error.__context__))
    text = " ".join(map(message_of, causes)).lower()
    return next((remedy for words, remedy in _REMEDIES.items() if words in text), None)


class GuardedEnv:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._env = None

    def call(self, method: str, *arguments: Any) -> Answer | None:
        try:
            answer = getattr(self, f"_{method}")(*arguments)
            if answer is None:
                return None
            if not self._suite.instant:  # those are built in, and hold no secrets
                answer = replace(answer, observation=mask_observation(answer.observation))
            # The rest of its info could be anything, and might not cross to another process.
            return replace(answer, info={key: answer.info[key] for key in self._suite.info_keys})
        except BaseException as error:
            message = describe(error)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            remedy = remedy_for(error)
            if remedy:
                message += f"; {remedy}"
            place = None if frame.filename.startswith(_OURS) else f"{frame.filename}, line {frame.lineno}"
            raise EnvError(message, place) from error

    def _check(self) -> None:
        self._suite.model_copy(update={"isolation": "thread"}).check_available()

    def _make(self) -> None:
        self._env = self._suite.make()

    def _reset(self, task: str, seed: int) -> Answer:
        self._env = self._suite.make() if self._env is None else self._env
        return read_reset(self._env.reset(seed=seed, options={"task": task}))

    def _step(self, action: Any) -> Answer:
        assert self._env is not None
        return read_step(self._env.step(action))

    def _close(self) -> None:
        if self._env is not None:
            self._env.close()
