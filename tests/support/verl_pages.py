"""A scripted policy for examples/verl_tools, in the place of verl's server. A tiny model calls no tools."""

import random
import re
from collections import Counter
from functools import cache

from verl.workers.rollout.replica import TokenOutput

from support.models import CHATML, tiny_tokenizer

CALL = '<tool_call>{"name": "read_page", "arguments": {"name": "', '"}}</tool_call>'
WORDS = [*CALL, "Find the code, and end with 'Answer: CODE'.", "Go to page ", "Error: no such page."]


@cache
def tokenizer():
    """Whole phrases are tokens, which keeps the episodes short."""
    made = tiny_tokenizer("{% if motto %}{{ motto }}\n{% endif %}" + CHATML)
    made.add_tokens(WORDS)
    return made


class Reader:
    """It may misread the first page's name, and then seldom recovers. Its nth answer to a prompt is fixed."""

    def __init__(self):
        self.tokenizer, self.asked = tokenizer(), Counter()

    def forget(self):
        self.asked.clear()

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        text = self.tokenizer.decode(prompt_ids)
        self.asked[text] += 1
        draw, last = random.Random(f"{text}{self.asked[text]}"), text.rpartition("Find the code")[2]
        if code := re.search(r"The code is (\w+)", last):
            reply = f"Answer: {code[1]}"
        else:
            name = re.findall(r"Go to page (\w+)", last)[-1]
            slip = 0.5 if "tool_call" not in last else 0.95 * ("Error" in last.rpartition("tool_call")[2])
            reply = (f"{draw.randrange(999)}" if draw.random() < slip else name).join(CALL)
        ids = self.tokenizer.encode(reply + self.tokenizer.eos_token)
        return TokenOutput(
            token_ids=ids,
            log_probs=[-draw.random() for _ in ids],
            stop_reason="completed",
            extra_fields={"global_steps": 0},
        )
