"""A product, and how WebShop's files describe one."""

import random
import re
from dataclasses import dataclass
from typing import Any

_AMOUNT = re.compile(r"\$\s*(\d[\d,]*(?:\.\d+)?)")
_DEFAULT_PRICE = 100.0


@dataclass(frozen=True)
class Product:
    asin: str
    title: str
    description: str
    bullets: list[str]
    prices: list[float]
    """One, or the two ends of a range."""
    options: dict[str, list[str]]
    query: str
    category: str
    attributes: list[str]
    nouns: list[str]
    """Those of the title, in lower case."""
    instruction: str | None
    """The start of its synthetic goals, if it has any."""
    instruction_attributes: list[str]
    human: list[dict[str, Any]]
    """The `instruction`, `instruction_attributes` and `instruction_options` of each of its human goals."""

    @property
    def price_tag(self) -> str:
        return " to ".join(f"${price}" for price in self.prices)

    @property
    def price(self) -> float:
        """The price is a uniform draw from the range, which the ASIN fixes."""
        return random.Random(self.asin).uniform(self.prices[0], self.prices[-1])

    @property
    def searchable(self) -> str:
        options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.title, self.description, *self.bullets[:1], options])


def read_product(item: dict[str, Any], notes: dict[str, Any], human: list[Any], nouns: list[str]) -> Product:
    """Make a product from its entries in items_shuffle, items_ins_v2 and items_human_ins."""
    bullets = item["small_description"] or []
    amounts = [float(amount.replace(",", "")) for amount in _AMOUNT.findall(item.get("pricing") or "")]
    return Product(
        asin=item["asin"],
        title=item["name"],
        description=item["full_description"] or "",
        bullets=[bullets] if isinstance(bullets, str) else bullets,
        prices=amounts[:2] or [_DEFAULT_PRICE],
        options={
            name.lower(): [choice["value"].strip().replace("/", " | ").lower() for choice in choices]
            for name, choices in (item["customization_options"] or {}).items()
            if choices is not None
        },
        query=item["query"].lower().strip(),
        category=item["product_category"],
        attributes=notes.get("attributes", ["DUMMY_ATTR"]),
        nouns=nouns,
        instruction=notes.get("instruction"),
        instruction_attributes=notes.get("instruction_attributes") or [],
        human=[
            {key: goal[key] for key in ("instruction", "instruction_attributes", "instruction_options")}
            for goal in human
            if goal["instruction_attributes"]
        ],
    )
