"""The TextCraft game. Its replies equal the original's to the letter, oddities included."""

import difflib
import re
from collections import Counter
from functools import cache
from typing import Any

import gymnasium

from ..prompt import ANY_TEXT
from ..spaces import AnyText
from .recipes import Recipe, recipe_book, spoken

MAX_ACTION_LENGTH = 2_000
"""Longer actions are not read. The longest real command has about 130 characters."""

_CRAFT = re.compile(r"craft (.*) using (.*)")
_GET = re.compile(r"get ([0-9]+) (.*)")
_COUNTED = re.compile(r"([0-9]+) (.*)")


class _RejectedError(Exception):
    """Carries the reply to an action that changed nothing."""


def check_goal(task: str) -> None:
    goals = recipe_book().goals
    if task not in goals:
        nearest = difflib.get_close_matches(task, goals, n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"TextCraft has no task {task!r}{hint}")


class TextCraftEnv(gymnasium.Env[str, str]):
    """`reset(options={"task": "slime block"})` picks the goal; without it, the seed does."""

    def __init__(self, distractors: int = 10) -> None:
        self.observation_space = self.action_space = AnyText()
        self._book = recipe_book()
        self._distractors = distractors
        self._goal: str | None = None
        self._inventory: Counter[str] = Counter()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        task = (options or {}).get("task")
        if task is None:
            task = str(self.np_random.choice(list(self._book.goals)))
        check_goal(task)
        self._goal = _name(task)
        self._inventory.clear()
        commands = self._commands(self._goal)
        actions = ["inventory", f"get {ANY_TEXT}", *map(_with_generics_open, commands)]
        info = {"task": task, "depth": self._book.goals[task], "actions": actions}
        return "\n".join(["Crafting commands:", *commands, "", f"Goal: craft {task}."]), info

    def _commands(self, goal: str) -> list[str]:
        needed, others = map(list, _commands_around(goal))
        self.np_random.shuffle(others)
        commands = needed + others[: self._distractors]
        self.np_random.shuffle(commands)
        return commands

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._goal is None:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        try:
            observation, crafted = self._act(action)
        except _RejectedError as rejection:
            return str(rejection), 0.0, False, False, {"rejected": True}
        done = crafted == self._goal
        return observation, float(done), done, False, {"rejected": False}

    def _act(self, action: str) -> tuple[str, str | None]:
        """The reply, and the item crafted if there is one."""
        if len(action) <= MAX_ACTION_LENGTH:
            match = _CRAFT.match(action)
            if match:
                recipe = self._craft(match[1], match[2])
                return f"Crafted {recipe.count} minecraft:{recipe.output}", recipe.output
            match = _GET.match(action)
            if match:
                return self._get(int(match[1]), match[2]), None
            if action.startswith("inventory"):
                held = "".join(f"[{spoken(item)}] ({count}) " for item, count in self._inventory.items())
                return f"Inventory: {held or 'You are not carrying anything.'}", None
        raise _RejectedError(f"Could not execute {action[:MAX_ACTION_LENGTH]}")

    def _get(self, count: int, text: str) -> str:
        if not self._book.fetchable(_name(text)):
            raise _RejectedError(f"Could not find {text}")
        self._inventory[_name(text)] += count
        return f"Got {count} {text}"

    def _craft(self, output_text: str, inputs_text: str) -> Recipe:
        counted = _COUNTED.match(output_text)
        count = int(counted[1]) if counted else 1
        output = _name(counted[2] if counted else output_text)
        offered: list[tuple[str, int]] = []
        for part in map(str.strip, inputs_text.split(",")):
            counted = _COUNTED.match(part)
            if not counted:
                raise _RejectedError(f"Wrong item format: {part}")
            offered.append((_name(counted[2]), int(counted[1])))

        generic = output in self._book.generic
        tag = f"minecraft:{output}" if generic else None
        item = None if generic else f"minecraft:{output}"
        if any(
            name in self._book.generic or name not in self._inventory or self._inventory[name] < amount
            for name, amount in offered
        ):
            raise _RejectedError(f"Could not find enough items to craft {item}")
        candidates = [] if generic else self._book.by_output.get(output, [])
        recipe = next((recipe for recipe in candidates if self._fits(recipe, offered)), None)
        if recipe is None:
            raise _RejectedError(
                "Could not find a valid recipe for "
                f"ItemTagWithCount(item_tag=ItemTag(tag={tag!r}, item_id={item!r}), count={count})"
            )
        for name, amount in offered:
            self._inventory[name] -= amount
            if not self._inventory[name]:
                del self._inventory[name]
        self._inventory[output] += recipe.count
        return recipe

    def _fits(self, recipe: Recipe, offered: list[tuple[str, int]]) -> bool:
        """Each ingredient takes the first offered item that suits it, whose count must be exact."""
        left = list(offered)
        for ingredient, count in recipe.inputs:
            taken = next((pair for pair in left if self._book.satisfies(pair[0], ingredient)), None)
            if taken is None or taken[1] != count:
                return False
            left.remove(taken)
        return not left


@cache
def _commands_around(goal: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the commands that lead to the goal, and the others that use the same ingredients."""
    book = recipe_book()
    tree = list(book.tree(goal))
    needed = {recipe.command for recipe in tree}
    ingredients = {name for recipe in tree for name, _ in recipe.inputs}
    others = {recipe.command for name in ingredients for recipe in book.uses[name]} - needed
    return tuple(sorted(needed)), tuple(sorted(others))


@cache
def _with_generics_open(command: str) -> str:
    """The policy has to name a specific item in place of a generic one."""
    output, _, inputs = command.partition(" using ")
    parts = (part.split(" ", 1) for part in inputs.split(", "))
    opened = (
        f"{count} {ANY_TEXT if _name(name) in recipe_book().generic else name}" for count, name in parts
    )
    return f"{output} using {', '.join(opened)}"


def _name(text: str) -> str:
    return text.replace(" ", "_")
