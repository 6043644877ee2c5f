"""TextCraft (Prasad et al., ADaPT): craft a Minecraft item by text commands."""

from .env import TextCraftEnv
from .recipes import recipe_book
from .solver import solve
from .suite import TextCraftSuite

__all__ = ["TextCraftEnv", "TextCraftSuite", "recipe_book", "solve"]
