"""A plan for any TextCraft goal: the proof that it can be solved, and the source of demonstrations."""

import math
from collections import Counter
from dataclasses import replace

from .env import check_goal
from .recipes import recipe_book, spoken


def solve(task: str) -> list[str]:
    """Actions that craft the goal by its shallowest route, using only commands that the task lists."""
    check_goal(task)
    book = recipe_book()
    spare: Counter[str] = Counter()
    actions: list[str] = []

    def obtain(name: str, amount: int) -> str:
        """Plan for `amount` of an item or a generic name, set it aside, and say which item it is."""
        if not book.makers(name):
            actions.append(f"get {amount} {spoken(name)}")
            return name
        recipe = min(book.makers(name), key=lambda way: (book.recipe_depth(way), len(way.inputs), -way.count))
        batches = max(0, math.ceil((amount - spare[recipe.output]) / recipe.count))
        if batches:
            inputs = tuple((obtain(part, count * batches), count) for part, count in recipe.inputs)
            actions.extend([replace(recipe, inputs=inputs).command] * batches)
        spare[recipe.output] += batches * recipe.count - amount
        return recipe.output

    obtain(task.replace(" ", "_"), 1)
    return actions
