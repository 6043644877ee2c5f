"""A scripted WebShop shopper for the tiny policy to clone, and the way in which that policy reads a page."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Regex, normalizers

from doomcut.envs.webshop.reward import attainable
from doomcut.envs.webshop.suite import WebShopSuite

MOST_PRODUCTS_OPENED = 4

_REPEATED_INSTRUCTION = r"\AInstruction: \[SEP\] .*? \[SEP\] Back to Search"
_TITLE_AND_PRICE = r" \[SEP\] (?:(?!\[SEP\]).)+ \[SEP\] (?:Price: )?\$[\d.]+(?: to \$[\d.]+)?"
_PAGE_NUMBER = r" \[SEP\] Page \d+ \(Total results: \d+\)"
_DETAILS = r" \[SEP\] Rating: N\.A\. \[SEP\] Description \[SEP\] Features \[SEP\] Reviews"


class Shopper(WebShopSuite):
    """WebShop, with demonstrations in which the shopper opens the results in order until one is right."""

    def demonstrations(self, depths: Sequence[int] = ()) -> Iterator[tuple[str, list[str]]]:
        """The products take turns, each with a random one of its goals. This never ends."""
        rng = np.random.default_rng(0)
        tasks = self.task_names()
        products = self.task_units()
        solvable = []
        for product in rng.permutation(np.unique(products)):
            own_tasks = [tasks[place] for place in np.flatnonzero(products == product).tolist()]
            plans = [(task, self._plan(task)) for task in own_tasks]
            plans = [(task, actions) for task, actions in plans if actions]
            if plans:
                solvable.append(plans)
        for plans in itertools.cycle(solvable):
            yield plans[rng.integers(len(plans))]

    def _plan(self, task: str) -> list[str]:
        """Return the actions that earn a reward of 1, or none if the shopper would give up first."""
        catalogue = self.catalogue
        goal = catalogue.goal(self.goals, catalogue.goal_number(self.goals, task))
        if not attainable(goal):
            return []
        query = str(goal.product.instruction).removeprefix("Find me ")
        actions = [f"search[{query}]"]
        for row in catalogue.search(query)[:MOST_PRODUCTS_OPENED]:
            code = catalogue.product(row).asin
            actions.append(f"click[{code}]")
            if code == goal.product.asin:
                return [*actions, *(f"click[{value}]" for value in goal.values), "click[Buy Now]"]
            actions.append("click[< Prev]")
        return []


def skimming() -> normalizers.Normalizer:
    """Return a tokenizer's normaliser that drops titles, prices and what every page repeats.

    The tiny policy cannot understand a title, and knows a product by its code. Whole pages would make its
    episodes several times as slow. The environment and the gate still see them whole.
    """
    patterns = (_REPEATED_INSTRUCTION, _TITLE_AND_PRICE, _PAGE_NUMBER, _DETAILS)
    return normalizers.Sequence([normalizers.Replace(Regex(pattern), "") for pattern in patterns])
