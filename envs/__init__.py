"""An *environment* gives the policy a task as text, answers its actions and rewards it. A *turn* is one reply
and what answers it. The setting `env.type` chooses among your own Gymnasium class (`gym`), your Python
functions (`tools`), an AgentGym server (`agentgym`), and the built-in `textcraft` and `webshop`.
"""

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
