"""Text environments, with their tasks, prompts and action parsing."""

import gymnasium

from .gym_suite import GymSuite
from .prompt import Prompt, parse_action
from .suite import Suite
from .textcraft import TextCraftEnv, TextCraftSuite

gymnasium.register("TextCraft-v0", entry_point=f"{__name__}:TextCraftEnv")

__all__ = ["GymSuite", "Prompt", "Suite", "TextCraftEnv", "TextCraftSuite", "parse_action"]
