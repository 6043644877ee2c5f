"""A scripted policy for examples/verl_tools, in the place of verl's server. A tiny model calls no tools."""

import asyncio
import random
import re
from collections import Counter, defaultdict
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
        self.tokenizer = tokenizer()
        self.forget()

    def forget(self, holds=0):
        """After each update of the weights, so many second replies are held up until the next one."""
        self.asked = Counter()
        self.unfinished = defaultdict(list)
        self.holds = holds
        self.held = 0
        self.version = 0
        self.updated = asyncio.Event()

    async def update(self, version, holds=None):
        self.holds = self.holds if holds is None else holds
        self.held = 0
        self.version = version
        self.updated.set()
        self.updated = asyncio.Event()

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        if self.unfinished[tuple(prompt_ids)]:
            return self.output(self.unfinished[tuple(prompt_ids)].pop(), "completed", self.version)
        reply = self.reply(prompt_ids)
        version = self.version
        if self.held >= self.holds or self.tokenizer.decode(prompt_ids).count("<tool_call>{") != 1:
            return self.output(reply, "completed", version)
        # As vLLM does at an update, it returns what it has, and verl's client asks for the rest.
        self.held += 1
        await self.updated.wait()
        self.unfinished[(*prompt_ids, reply[0][0])].append(reply[1:])
        return self.output(reply[:1], "aborted", version)

    def output(self, reply, stop_reason, version):
        ids, logprobs = map(list, zip(*reply, strict=True))
        return TokenOutput(
            token_ids=ids, log_probs=logprobs, stop_reason=stop_reason, extra_fields={"global_steps": version}
        )

    def reply(self, prompt_ids):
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
        return [(token, -draw.random()) for token in ids]
