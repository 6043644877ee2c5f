"""A Gymnasium environment that calls an AgentGym server over HTTP."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any, Literal

import gymnasium
import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from ..prompt import ANY_TEXT
from ..spaces import AnyText

Server = Literal["textcraft", "webshop", "alfworld", "sciworld"]

_TASK_KEYS = {"textcraft": "data_idx", "webshop": "session_id", "alfworld": "game", "sciworld": "data_idx"}
_REFUSALS = {
    "textcraft": ("Could not ", "Wrong item format"),
    "alfworld": ("Nothing happens",),
    "sciworld": ("No known action matches", "Unknown action"),
}
"""How each begins its answer to an action that it did not carry out. WebShop shows the same page again."""
_SHOP_ACTION = re.compile(r"(.+)\[(.+)\]")
_RETRY = Retry(
    total=4,
    read=False,  # the step may have been taken
    status_forcelist=(429, 503),
    allowed_methods=None,
    backoff_factor=0.1,
    raise_on_status=False,
    respect_retry_after_header=False,
)
_NO_ROUTE = object()

_idle: defaultdict[tuple[str, Server], list[dict[str, Any]]] = defaultdict(list)
"""This process's environments on servers that cannot close one. Later episodes take them over."""


class AgentGymError(RuntimeError):
    pass


class AgentGymEnv(gymnasium.Env[str, str]):
    """One environment on a server, taken at the first reset. A task is the server's number for it."""

    def __init__(self, url: str, server: Server = "textcraft", timeout: float = 300.0) -> None:
        self.observation_space = self.action_space = AnyText()
        self._url = url.rstrip("/")
        self._server = server
        self._timeout = timeout
        self._http = requests.Session()
        self._http.mount(self._url, HTTPAdapter(max_retries=_RETRY))
        # The servers drop a connection that has been idle for as long as a reply often takes.
        self._http.headers["Connection"] = "close"
        self._handle: dict[str, Any] = {}
        self._idle = _idle[self._url, server]
        self._reusable = True
        self._points = 0.0
        self._clickables = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        task = {_TASK_KEYS[self._server]: int((options or {}).get("task", 0))}
        world = {"world_type": "Text"} if self._server == "alfworld" else {}
        answer = self._reset(task | world)
        self._points = 0.0
        observation = self._field(answer, 0 if self._server == "webshop" else "observation")
        if self._server == "sciworld":
            observation = f"{self._field(answer, 'task_description')}\n{observation}"
        if self._server == "alfworld":  # AgentGym's own client lists them at the start, too
            observation += f"\nAVAILABLE ACTIONS: {','.join(self._field(answer, 'available_actions'))}"
        return observation, self._info(answer)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if not self._handle:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        answer = self._call("step", self._handle | {"action": action})
        observation = self._field(answer, "state" if self._server == "webshop" else "observation")
        reward = self._field(answer, "reward")
        done = self._field(answer, "done")
        if self._server == "sciworld":
            # Its rewards leave out the points that a task starts with, so they need not add up to its score.
            score = self._field(answer, "score")
            reward = score - self._points
            self._points = score
        info = {"rejected": self._rejected(action, observation)}
        return observation, reward, done, False, info if done else info | self._info(answer)

    def close(self) -> None:
        handle = self._handle
        self._handle = {}
        with self._http:
            if handle and self._call("close", handle) is _NO_ROUTE and self._reusable:
                self._idle.append(handle)

    def _reset(self, task: dict[str, Any]) -> Any:
        if self._handle:
            return self._call("reset", self._handle | task)
        with suppress(IndexError):
            self._handle = self._idle.pop()
        spare = self._handle
        if spare:
            with suppress(AgentGymError):  # the server may have been restarted
                return self._call("reset", spare | task)
            self._handle = {}
            if self._reusable:  # or the task may be at fault
                self._idle.append(spare)
        created = self._call("create", {})
        self._reusable = True
        webshop = self._server == "webshop"
        self._handle = {"env_idx": created} if webshop else {"id": self._field(created, "id")}
        answer = self._call("reset", self._handle | task)
        if spare:
            self._idle.clear()  # after a restart, the server gives their numbers to others
        return answer

    def _rejected(self, action: str, observation: object) -> bool:
        if self._server != "webshop":
            return str(observation).lstrip().startswith(_REFUSALS[self._server])
        match = _SHOP_ACTION.match(action)
        if not match:
            return True
        verb, argument = match.groups()
        return verb != "search" and not (verb == "click" and argument.lower() in self._clickables)

    def _info(self, answer: Any) -> dict[str, Any]:
        if self._server == "alfworld":
            return {"actions": answer.get("available_actions")}
        if self._server != "webshop":
            return {}
        page = self._call("available_actions", None)
        self._clickables = [name for name in self._field(page, "clickables") if name != "search"]
        if self._field(page, "has_search_bar"):
            return {"actions": [f"search[{ANY_TEXT}]"]}
        return {"actions": [f"click[{name}]" for name in self._clickables]}

    def _call(self, route: str, body: dict[str, Any] | None) -> Any:
        url = f"{self._url}/{route}"
        try:
            if body is None:
                response = self._http.get(url, params=self._handle, timeout=self._timeout)
            else:
                response = self._http.post(url, json=body, timeout=self._timeout)
            if route == "close" and response.status_code == 404:
                return _NO_ROUTE
            if not response.ok:
                raise AgentGymError(f"{url} answered {response.status_code}: {response.text[:200]}")
            answer = response.json()
        except requests.RequestException as error:
            self._reusable = False  # the server may still be at work on it, or be gone
            if isinstance(error, requests.ConnectionError):
                self._idle.clear()
            raise AgentGymError(f"no answer in JSON from {url}: {type(error).__name__}") from error
        if isinstance(answer, dict) and answer.get("error") is not None:
            raise AgentGymError(f"{url} reported an error: {answer['error']}")
        return answer

    def _field(self, answer: Any, key: str | int) -> Any:
        try:
            return answer[key]
        except (LookupError, TypeError):
            raise AgentGymError(
                f"{self._url} answered {str(answer)[:200]}; is env.server={self._server} right?"
            ) from None
