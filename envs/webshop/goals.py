"""What a shopper wants. A product's goals are numbered, and each is made when it is asked for."""

import math
import random
from dataclasses import dataclass
from typing import Literal

from .products import Product

GoalKind = Literal["synthetic", "human"]

_CAPS = [10.0 * tens for tens in range(1, 100)]
_NO_CAP = 1e6

Option = tuple[str, str] | str
"""(name, value) in a synthetic goal, and the value alone in a human one."""


@dataclass(frozen=True)
class Goal:
    product: Product
    wish: str
    """The instruction without its price clause."""
    attributes: list[str]
    options: list[Option]
    price_cap: float

    @property
    def instruction(self) -> str:
        clause = f", and price lower than {self.price_cap:.2f} dollars"
        return self.wish + (clause if self.price_cap != _NO_CAP else "")

    @property
    def values(self) -> list[str]:
        return [option if isinstance(option, str) else option[1] for option in self.options]


def goal_count(product: Product, kind: GoalKind) -> int:
    if kind == "human":
        return len(product.human)
    return 0 if product.instruction is None else math.prod(map(len, product.options.values()))


def make_goal(product: Product, kind: GoalKind, number: int) -> Goal:
    if kind == "human":
        entry = product.human[number]
        wish = entry["instruction"].strip(".")
        cap = _price_cap(product, f"human {number}")
        return Goal(product, wish, entry["instruction_attributes"], entry["instruction_options"], cap)
    options: list[tuple[str, str]] = []
    for name in sorted(product.options, reverse=True):  # the last name's value changes fastest
        number, choice = divmod(number, len(product.options[name]))
        options.insert(0, (name, product.options[name][choice]))
    listed = ", and ".join(f"{name}: {value}" for name, value in options)
    wish = f"{product.instruction} with {listed}" if listed else str(product.instruction)
    return Goal(product, wish, product.instruction_attributes, list(options), _price_cap(product, kind))


def _price_cap(product: Product, salt: str) -> float:
    price = product.price
    above = [cap for cap in _CAPS if cap > price][:4]
    return max(random.Random(f"{product.asin} {salt}").sample(above, 2)) if len(above) > 1 else _NO_CAP
