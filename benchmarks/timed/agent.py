"""A scripted agent and its environment, which act out the episodes of a simulated job under TRL.

The environment puts each episode's number into its prompt. From that number and the turn, the agent knows
how long a reply to write, and whether to call the tool again.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl.chat_template_utils import qwen2_5_chat_template

from ..pool_job import Episode, Group

MEAN_REPLY = 12
"""The logs' lengths are scaled to this many tokens a reply, so that two cores can keep up."""
LEAST_REPLY = 3
CALL = '\n<tool_call>\n{"name": "act", "arguments": {}}\n</tool_call>'
REPLY_START = "assistant\n"
PROMPT = "Begin "


@dataclass
class Job:
    episodes: list[Episode]
    chances: list[float]
    """For each episode, its task's true chance of success."""
    numbers: dict[str, list[int]]
    """Each task's episodes, in the order in which every arm gets them."""
    _started: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "Job":
        job = cls(episodes=[], chances=[], numbers=defaultdict(list))
        lengths = [tokens for group in groups for episode in group.episodes for tokens in episode.tokens]
        factor = MEAN_REPLY / np.mean(lengths)
        for group in groups:
            for episode in group.episodes:
                tokens = [max(LEAST_REPLY, round(factor * each)) for each in episode.tokens]
                job.numbers[group.task].append(len(job.episodes))
                job.episodes.append(episode._replace(tokens=tokens))
                job.chances.append(group.chance)
        return job

    def environment(self) -> "Environment":
        return Environment(self)

    def next_number(self, task: str) -> int:
        own = self.numbers[task]
        self._started[task] += 1
        return own[(self._started[task] - 1) % len(own)]


class Environment:
    def __init__(self, job: Job) -> None:
        self._job = job

    def reset(self, task: str, **_: object) -> str:
        number = self._job.next_number(task)
        self._episode = self._job.episodes[number]
        self._calls = 0
        return f"{number}."

    def act(self) -> str:
        """Take the next step."""
        self._calls += 1
        return "Error" if self._episode.errors[self._calls - 1] else "Done"

    def get_reward(self) -> float:
        """An episode that a cap has cut short earns nothing."""
        return float(self._episode.success and self._calls == len(self._episode.tokens) - 1)


def make_tokenizer() -> Any:
    """One token a byte, with Qwen2.5's template, whose long texts are one token each."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer: Any = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=qwen2_5_chat_template
    )
    prompt = [{"role": "user", "content": PROMPT}]
    text = tokenizer.apply_chat_template(prompt, tools=[Job([], [], {}).environment().act], tokenize=False)
    system = re.split(r"<\|im_\w+\|>", text)[1]
    answers = [f"user\n<tool_response>\n{answer}\n</tool_response>" for answer in ("Error", "Done")]
    tokenizer.add_tokens([system, f"user\n{PROMPT}", REPLY_START, CALL, *answers])
    return tokenizer


class Agent:
    def __init__(self, job: Job, tokenizer: Any) -> None:
        self.generated = 0
        self._job = job
        self._tokenizer = tokenizer
        self._filler, self._call, self._reply_start, self._prompt = tokenizer.convert_tokens_to_ids(
            ["x", CALL, REPLY_START, f"user\n{PROMPT}"]
        )

    def reply(self, prompt: list[int]) -> list[int]:
        lengths = self._job.episodes[self.number_in(prompt)].tokens
        turn = self.turn_at(prompt)
        ending = [self._call, self._tokenizer.eos_token_id]
        if turn == len(lengths):
            ending = [self._tokenizer.eos_token_id]
        self.generated += lengths[turn - 1]
        return [self._filler] * (lengths[turn - 1] - len(ending)) + ending

    def number_in(self, prompt: list[int]) -> int:
        start = prompt.index(self._prompt) + 1
        return int(self._tokenizer.decode(prompt[start : start + 8]).partition(".")[0])

    def turn_at(self, prompt: list[int]) -> int:
        """Return the number, from 1, of the reply that this prompt asks for."""
        return prompt.count(self._reply_start)
