"""## TextCraft

TextCraft (from ADaPT, by Prasad et al.) asks for a Minecraft item, given a list of crafting commands.
doomcut's version gives the same answers as the original, but its tasks do not depend on file order or the
hash seed.

```python
import gymnasium

env = gymnasium.make("doomcut.envs:TextCraft-v0")
observation, info = env.reset(seed=0, options={"task": "slime block"})
env.step("get 9 slime ball")
observation, reward, terminated, truncated, info = env.step("craft 1 slime block using 9 slime ball")
print(reward)
```

A task's name is its goal. There are 141, 279, 113 and 11 goals at recipe depths 1 to 4.
`doomcut.envs.textcraft.solve(task)` gives a plan for any of them; some take up to 48 actions, more than the
default `limits.turns`.
"""

from .env import TextCraftEnv
from .recipes import recipe_book
from .solver import solve
from .suite import TextCraftSuite

__all__ = ["TextCraftEnv", "TextCraftSuite", "recipe_book", "solve"]
