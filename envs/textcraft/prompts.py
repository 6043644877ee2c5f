"""TextCraft's prompts, from the longest to the shortest."""

from typing import Literal

from ..prompt import Prompt

PromptName = Literal["react", "examples", "plain"]

_REACT = """\
You are playing a crafting game. You are given a list of crafting commands and a goal item. Reach the goal \
in as few turns as you can, with one of these actions each turn:

get COUNT ITEM
    Fetches a raw material. Anything that has a recipe cannot be fetched and must be crafted.
craft COUNT ITEM using COUNT ITEM, COUNT ITEM
    Follows one listed command. You must hold the ingredients, and their counts must be exactly those \
listed. To make more, repeat the command.
inventory
    Lists what you hold.

Some ingredients are generic, such as "planks" or "wool". You cannot fetch or use a generic name: obtain \
one specific kind and name that. For "craft 4 stick using 2 planks", craft oak planks and then say \
"craft 4 stick using 2 oak planks". Some of the listed commands are not needed.

{format}"""

_PLAIN = "Get the ingredients, then craft the goal. {format}"

_EXAMPLES = (
    (
        "Crafting commands:\ncraft 1 glowstone using 4 glowstone dust\n\nGoal: craft glowstone.",
        "get 4 glowstone dust",
    ),
    ("Got 4 glowstone dust", "craft 1 glowstone using 4 glowstone dust"),
    (
        "Crafting commands:\ncraft 1 compass using 4 iron ingot, 1 redstone\n"
        "craft 1 flint and steel using 1 iron ingot, 1 flint\n\nGoal: craft flint and steel.",
        "get 1 iron ingot",
    ),
    ("Got 1 iron ingot", "get 1 flint"),
    ("Got 1 flint", "craft 1 flint and steel using 1 iron ingot, 1 flint"),
    (
        "Crafting commands:\ncraft 1 oak button using 1 oak planks\ncraft 4 oak planks using 1 oak logs\n\n"
        "Goal: craft oak button.",
        "get 1 oak logs",
    ),
    ("Got 1 oak logs", "craft 4 oak planks using 1 oak logs"),
    ("Crafted 4 minecraft:oak_planks", "craft 1 oak button using 1 oak planks"),
)

PROMPTS: dict[PromptName, Prompt] = {
    "react": Prompt(_REACT, "react"),
    "examples": Prompt(_PLAIN, "bare", _EXAMPLES),
    "plain": Prompt(_PLAIN, "bare"),
}
