"""The environments: users' Gymnasium classes, tools and AgentGym servers, and TextCraft and WebShop."""

import gymnasium

from .adapters.agentgym_suite import AgentGymSuite
from .adapters.gym_suite import GymSuite
from .checker import Finding, check_suite
from .prompt import ANY_TEXT, Prompt, parse_action
from .spaces import AnyText
from .suite import Suite
from .textcraft import TextCraftEnv, TextCraftSuite
from .tools import ToolSuite
from .webshop import WebShopSuite

gymnasium.register("TextCraft-v0", entry_point=f"{__name__}:TextCraftEnv")
gymnasium.register("WebShop-v0", entry_point=f"{__name__}.webshop.env:WebShopEnv")

__all__ = [
    "ANY_TEXT",
    "AgentGymSuite",
    "AnyText",
    "Finding",
    "GymSuite",
    "Prompt",
    "Suite",
    "TextCraftEnv",
    "TextCraftSuite",
    "ToolSuite",
    "WebShopSuite",
    "check_suite",
    "parse_action",
]
