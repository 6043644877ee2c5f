"""TextCraft (from ADaPT, by Prasad et al.): craft a Minecraft item from a list of crafting commands."""

from .env import TextCraftEnv
from .recipes import recipe_book
from .solver import solve
from .suite import TextCraftSuite

__all__ = ["TextCraftEnv", "TextCraftSuite", "recipe_book", "solve"]
