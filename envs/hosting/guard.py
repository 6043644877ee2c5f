"""One environment, whose calls give an `Answer` or raise an `EnvError`, whatever its own code does."""

import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..contract import Answer, read_reset, read_step, storable
from ..masking import mask_secrets
from ..suite import Suite

MOST_ERROR_CHARACTERS = 4000
NEEDS_MAIN_THREAD = "only works in main thread"
"""Part of the error that the module `signal` raises on another thread."""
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
    """Return the error's type and message, without secrets, as a text that can be stored."""
    kind = type(error).__name__
    message = "(its message cannot be read)"
    with suppress(BaseException):
        # More is masked than is kept, since a key that the cut divides might not be recognised.
        masked = mask_secrets(str(error)[: 10 * MOST_ERROR_CHARACTERS])
        message = storable(masked[:MOST_ERROR_CHARACTERS])
    return message if isinstance(error, EnvError) else f"{kind}: {message}"


class GuardedEnv:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._env = None

    def call(self, method: str, *arguments: Any) -> Answer | None:
        try:
            answer = getattr(self, f"_{method}")(*arguments)
            if answer is None:
                return None
            # The rest of its info could be anything, and might not cross to another process.
            return replace(answer, info={key: answer.info[key] for key in self._suite.info_keys})
        except BaseException as error:
            message = describe(error)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if NEEDS_MAIN_THREAD in message:
                message += "; set env.isolation=process"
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
