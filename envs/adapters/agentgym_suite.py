"""The config's section for an AgentGym server."""

from collections.abc import Sequence
from typing import Any, Literal

import gymnasium
from pydantic import Field

from .user_suite import UserSuite


class AgentGymSuite(UserSuite):
    type: Literal["agentgym"] = Field(
        default="agentgym", description="An [AgentGym server](environments.md#agentgym)."
    )
    url: str = Field(
        pattern=r"^https?://", description="The server's address, such as `http://127.0.0.1:36001`."
    )
    server: Literal["textcraft", "webshop", "alfworld", "sciworld"] = Field(
        description="The kind of server: `textcraft`, `webshop`, `alfworld` or `sciworld`."
    )
    timeout: float = Field(
        default=300.0, gt=0, description="Seconds to wait for each answer from the server."
    )

    def model_post_init(self, _context: Any, /) -> None:
        if "tasks" not in self.model_fields_set:
            raise ValueError("tasks is required, since a server does not say how many it has")
        self.check_tasks([] if isinstance(self.tasks, int) else self.tasks)

    def make(self) -> gymnasium.Env[str, str]:
        from .agentgym import AgentGymEnv  # it needs `requests`, which the light install lacks

        return AgentGymEnv(self.url, self.server, self.timeout)

    def rules(self) -> dict[str, Any]:
        return super().rules() | {"server": self.server}

    def check_tasks(self, names: Sequence[str]) -> None:
        for name in names:
            if not name.isdecimal():
                raise ValueError(f"AgentGym's tasks are numbers from 0, not {name!r}")

    def check_available(self) -> None:
        super().check_available()
        with self.make() as env:
            env.reset(options={"task": self.task_names()[0]})
