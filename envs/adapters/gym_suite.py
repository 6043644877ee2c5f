"""A suite over any Gymnasium environment whose observations and actions are text."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import gymnasium
from pydantic import AfterValidator, Field

from ..hosting import EnvError, Host
from . import user_code
from .user_suite import UserSuite


class GymSuite(UserSuite):
    type: Literal["gym"] = Field(
        default="gym", description="Your own [Gymnasium environment](environments.md#the-gymnasium-contract)."
    )
    id: Annotated[str, AfterValidator(user_code.anchored)] = Field(
        description="The environment: `package.module:Class`, `file.py:Class`, or a registered id such as "
        "`package:Maze-v0`.",
    )
    kwargs: dict[str, Any] = Field(default={}, description="Arguments for the environment's constructor.")
    multiline_actions: bool = Field(
        default=True, description="Whether an action in the format `react` may run over several lines."
    )

    def one_line(self) -> bool:
        return not self.multiline_actions

    def make(self) -> gymnasium.Env[str, str]:
        return self._maker()(**self.kwargs)

    def rules(self) -> dict[str, Any]:
        settings = self.model_dump(mode="json", include={"kwargs", "multiline_actions"})
        return super().rules() | settings | {"id": user_code.identity(self.id)}

    def check_available(self) -> None:
        super().check_available()
        if self.isolation == "thread":
            self._maker()
            return
        host = Host(self)  # its module may need a main thread, or be too large to load twice
        try:
            host.submit("check").result()
        except EnvError as error:
            raise ValueError(str(error).removeprefix("ValueError: ")) from None
        finally:
            host.submit("close")

    def _maker(self) -> Callable[..., Any]:
        place, _, name = self.id.rpartition(":")
        if place and hasattr(user_code.load_module(self.id), name.partition(".")[0]):
            return user_code.load(self.id)
        if not any(name in (spec.id, spec.name) for spec in list(gymnasium.registry.values())):
            cause = f"{place} neither defines nor registers" if place else "nothing has registered"
            raise ValueError(f"{cause} {name}; env.id is module:Class, file.py:Class or module:Name-v0")
        return partial(gymnasium.make, name, disable_env_checker=True)
