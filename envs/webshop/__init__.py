"""## WebShop

WebShop (Yao et al.) asks for a product that fits an instruction. doomcut's version has the pages, search
ranking and graded reward of AgentGym's, without Java or Flask. It needs the extra `webshop`, and a catalogue
from `doomcut prepare webshop`. Every node needs the same catalogue at the same path; its episodes share one
memory-mapped copy.

`prepare` reads `items_shuffle[_1000].json`, `items_ins_v2[_1000].json`, and for human goals
`items_human_ins.json`. It needs spaCy and `en_core_web_sm`, unless you supply `title_nouns.json`, which maps
each ASIN to the lower-case nouns of its title. Given no folder, it downloads 1,000 products from
`YWZBrandon/webshop-data`, a third party's copy on Hugging Face, at a pinned revision. That download and the
full 1.18M products are untested.

```python
import gymnasium

env = gymnasium.make("doomcut.envs:WebShop-v0", data_dir="catalogue")
observation, info = env.reset(options={"task": "webshop_0"})
observation, reward, terminated, truncated, info = env.step("search[steel kettle]")
print(info["actions"][0])
```

Actions are `search[...]` and `click[...]`; an invalid one changes nothing. `click[buy now]` ends the episode
with a reward from 0 to 1. The 1,000 products have 6,910 synthetic goals, numbered as in AgentGym. On 458 of
them even the perfect purchase scores under 1, as in the original.

One product has up to 558 goals, so splits keep a product's goals together. `calibration.promise=new_tasks`
draws products equally often, and `pool` draws goals equally often. Unlike the original, prices and price caps
are fixed by the ASIN, and the last page does not print the score.
"""

# The suite is part of every config, so it alone can be imported without the extra `webshop`.
from .suite import WebShopSuite

__all__ = ["WebShopSuite"]
