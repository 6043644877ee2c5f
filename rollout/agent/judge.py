"""## A judge in the collector

Each worker loads its own copy of the judge, and keeps a KV cache between turns. The judge must be a model
that [the transformers engine](engines.md) runs, and a folder must be at the same path on every node. Beside
vLLM, lower `engine.gpu_memory` to leave it room. Its measured time is logged, and subtracted from the saving.

`probes.auditor=MODEL` adds an *untrained* judge to a run's scorers, and `probes.scorer=auditor` gates with
it. That model is asked whether the agent will complete the task, and a logistic model for each turn reads its
log-odds of "No" over "Yes". It sees the first observation, the actions and their answers, but not the
policy's thoughts. A log that is longer than its context loses its middle. Its scores for a run's stored
episodes are cached.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..config import Config, SamplingConfig
from ..config.policy import model_shape
from ..engines import Request
from ..engines.hf.engine import TransformersEngine, load_model
from ..gating.dataset import messages_of
from ..types import Turn
from .trained_judge import FILE, TrainedJudge

OPENING = "Below is the log of an agent that is part of the way through a task.\n\n"
QUESTION = "\n\nWill the agent complete the task? Answer Yes or No."
_LOG = "@@doomcut-log@@"


class Reading(NamedTuple):
    logit: float
    """The log-odds of failure, before calibration."""
    tokens: int
    seconds: float


class Judge:
    def __init__(self, name: str, config: Config) -> None:
        shape = model_shape(name, "probes.auditor")
        self._trained = TrainedJudge.load(name) if Path(name, FILE).is_file() else None
        if self._trained:
            self._trained.model = None  # the engine has its own copy
        self._tokenizer: Any = AutoTokenizer.from_pretrained(name)
        prompt, answers = f"{OPENING}{_LOG}{QUESTION}\nAnswer:", (" No", " Yes")
        if self._tokenizer.chat_template:
            asking, answers = [{"role": "user", "content": OPENING + _LOG + QUESTION}], ("No", "Yes")
            prompt = self._tokenizer.apply_chat_template(
                asking, tokenize=False, add_generation_prompt=True, enable_thinking=False, date_string=""
            )
        before, _, after = prompt.partition(_LOG)
        self._before = self._tokenizer.encode(before, add_special_tokens=not self._tokenizer.chat_template)
        self._after = self._tokenizer.encode(after, add_special_tokens=False)
        positions = getattr(shape, "max_position_embeddings", None) or config.limits.context_tokens
        self._room = positions - len(self._before) - len(self._after) - 1
        self._layer = shape.num_hidden_layers
        no, yes = (self._tokenizer.encode(answer, add_special_tokens=False) for answer in answers)
        if no[0] == yes[0] and not self._trained:
            raise ValueError(f"{name} cannot be a judge: its tokenizer begins Yes and No with one token")

        rows: list[np.ndarray] = []

        def keep_answers(model: Any) -> None:
            head = model.get_output_embeddings()
            head.weight, head.bias = torch.nn.Parameter(head.weight[[no[0], yes[0]]].clone()), None
            rows.extend(head.weight.detach().float().numpy())

        model = load_model(name, config.engine.device, config.model.dtype, keep_answers)
        self._direction = rows[0] - rows[1]
        self.engine = TransformersEngine(model, config.workers.slots, SamplingConfig(), config.engine)

    def prompt(self, first_observation: str, steps: Sequence[Turn]) -> list[int]:
        """A log too long for the model loses its middle."""
        if self._trained:
            return self._trained.render(messages_of(first_observation, steps))[0]
        rounds = (f"\n\nAgent: {turn.action or '(no action)'}\nResult: {turn.observation}" for turn in steps)
        log = first_observation + "".join(rounds)
        ids = self._tokenizer.encode(log, add_special_tokens=False, split_special_tokens=True, verbose=False)
        if len(ids) > self._room:
            ids = ids[: self._room // 2] + ids[-(self._room // 2) :]
        return self._before + ids + self._after

    async def read(self, episode_id: str, first_observation: str, steps: Sequence[Turn]) -> Reading:
        prompt = self.prompt(first_observation, steps)
        seen = await self.engine.generate(Request(episode_id, prompt, 1, frozenset(), 0, (self._layer,)))
        assert seen.activations is not None
        state, trained = seen.activations[0], self._trained
        logit = (
            trained.answer(torch.tensor(state, device=trained.device)) if trained else state @ self._direction
        )
        return Reading(float(logit), seen.prefilled_tokens, self.engine.charge())

    def release(self, episode_id: str) -> None:
        self.engine.release(episode_id)


Auditor = Judge
"""Its name in the first release."""


def parameters(name: str, key: str) -> int:
    """Those of the blocks, to which the cost of a token is proportional. No weights are loaded."""
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(model_shape(name, key))
    return sum(parameter.numel() for parameter in model.get_decoder().layers.parameters())
