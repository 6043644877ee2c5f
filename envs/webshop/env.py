"""The WebShop site as text. Its pages equal those of AgentGym's version to the letter."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import gymnasium

from ..prompt import ANY_TEXT
from ..spaces import AnyText
from .catalogue import Location, open_catalogue
from .goals import Goal, GoalKind
from .products import Product
from .reward import reward

MAX_ACTION_LENGTH = 2_000
"""Longer actions are not read."""
PAGE_SIZE = 10

_ACTION = re.compile(r"(search|click)\[(.+)\]")
_BACK = "Back to Search"
_PREVIOUS = "< Prev"
_NEXT = "Next >"
_BUY = "Buy Now"


class WebShopEnv(gymnasium.Env[str, str]):
    """`reset(options={"task": "webshop_6148"})` picks the goal; without it, the seed does.

    `data_dir` holds the original files or a prepared catalogue; by default, what `doomcut prepare` made.
    """

    def __init__(self, data_dir: Location = None, goals: GoalKind = "synthetic") -> None:
        if goals not in get_args(GoalKind):
            raise ValueError(f"goals must be synthetic or human, not {goals!r}")
        self.observation_space = self.action_space = AnyText()
        self._catalogue = open_catalogue(data_dir)
        self._kind: GoalKind = goals
        self._goal: Goal | None = None
        self._page = ""
        self._links: dict[str, Callable[[], float | None]] = {}
        """What each click on this page does. Only buying returns anything: the reward."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        task = (options or {}).get("task")
        if task is None:
            task = f"webshop_{self.np_random.integers(max(1, self._catalogue.goal_count(self._kind)))}"
        self._goal = self._catalogue.goal(self._kind, self._catalogue.goal_number(self._kind, str(task)))
        self._home()
        return self._page, {"task": task, "actions": self._actions()}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._goal is None:
            raise gymnasium.error.ResetNeeded("call reset() before step(), and again after a purchase")
        match = _ACTION.match(action) if len(action) <= MAX_ACTION_LENGTH else None
        if match and match[1] == "search":
            self._results(self._catalogue.search(match[2]), 1)
        elif not match or match[2].lower() not in self._links:
            return self._page, 0.0, False, False, {"rejected": True, "actions": self._actions()}
        else:
            earned = self._links[match[2].lower()]()
            if earned is not None:
                self._goal = None
                self._links = {}
                # The original's last page prints the score, which must reach neither the policy nor a probe.
                return "Thank you for shopping with us!", earned, True, False, {"rejected": False}
        return self._page, 0.0, False, False, {"rejected": False, "actions": self._actions()}

    def _actions(self) -> list[str]:
        """Search works everywhere, but only the first page shows the bar."""
        return [f"click[{name}]" for name in self._links if name] or [f"search[{ANY_TEXT}]"]

    def _home(self) -> None:
        assert self._goal is not None
        self._page = _joined("WebShop", "Instruction:", self._goal.instruction, "Search")
        self._links = {}

    def _show(self, texts: list[str], links: dict[str, Callable[[], float | None]]) -> None:
        assert self._goal is not None
        self._page = _joined("Instruction:", self._goal.instruction, _BACK, *texts)
        self._links = {name.lower(): follow for name, follow in ({_BACK: self._home} | links).items()}

    def _results(self, hits: list[int], page: int) -> None:
        links: dict[str, Any] = {_PREVIOUS: partial(self._results, hits, page - 1)} if page > 1 else {}
        links[_NEXT] = partial(self._results, hits, page + 1)
        texts = [f"Page {page} (Total results: {len(hits)})", *links]
        back = partial(self._results, hits, page)
        for row in hits[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]:
            product = self._catalogue.product(row)
            texts += [product.asin, product.title, product.price_tag]
            links[product.asin] = partial(self._open, row, back)
        self._show(texts, links)

    def _open(self, row: int, back: Callable[[], None]) -> None:
        self._item(self._catalogue.product(row), {}, back)

    def _item(self, product: Product, chosen: dict[str, str], back: Callable[[], None]) -> None:
        goal = self._goal
        again = partial(self._item, product, chosen, back)
        assert goal is not None
        details = {"Description": [product.description], "Features": product.bullets, "Reviews": []}
        texts = [_PREVIOUS]
        links = {}
        for name, values in product.options.items():
            texts += [name, *values]
            links |= {value: partial(chosen.__setitem__, name, value) for value in values}
        texts += [product.title, f"Price: {product.price_tag}", "Rating: N.A.", *details, _BUY]
        for name, lines in details.items():
            links[name] = partial(self._show, [_PREVIOUS, *lines], {_PREVIOUS: again})
        self._show(texts, links | {_PREVIOUS: back, _BUY: lambda: reward(goal, product, chosen.values())})


def _joined(*texts: str) -> str:
    return " [SEP] ".join(filter(None, map(str.strip, texts)))
