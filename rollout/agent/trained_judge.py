"""## The trained judge

A *judge* is a second language model that reads the episode. The trained judge, which follows AgentForesight,
is a small causal model that is fine-tuned on your episodes to predict failure from a prefix. It costs far
more to fit than `combined`, so see [the benchmarks](../benchmarks.md) first.

Pass `--judge MODEL` to `doomcut evaluate` or `doomcut calibrate`, with logs or a run. The judge is trained
again for each split, on a GPU if there is one, so ask for few `--splits` on a CPU.

- It reads the prompt, the end of each reply and the start of each answer, up to `--judge-tokens` in all.
  After that, its last score stands.
- Its cost is subtracted from the saving. That cost is an estimate: its tokens, times its parameters over the
  policy's, as a share of the policy's generated and prefilled tokens. For logs, give the policy's active
  parameters in `--policy-billions`. The training is timed but not subtracted.
- `calibrate` saves the judge in a folder beside the cascade, which names that folder by its full path.

The collector loads the judge by itself. In your own loop, pass its log-odds of failure to `check`:

```python
import doomcut
from doomcut.rollout.agent.trained_judge import TrainedJudge

gate, judge = doomcut.Gate.load("cascade.json"), TrainedJudge.load(folder)
session, read = gate.start(task), judge.follow()  # one of each for an episode
decision = session.check(messages, judge=read(messages))
```
"""

# The log is one sequence, with a question after each turn. A causal model thus answers for every prefix in
# one pass, in training, and reads each turn once, live.

import math
from collections.abc import Sequence
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel
from transformers import AutoModel, AutoTokenizer, DynamicCache

from ...calibration.files import read_versioned, write_json
from ..gating.transcript import Message, prompt_of, read_reply, text_of
from ..transcripts.messages import without_blocks

FILE = "judge.json"
BATCH, LEARNING_RATE, HEAD_RATE = 4, 2e-4, 1e-3
LEAST_STEPS, MOST_PASSES = 100, 3
"""A small log is passed over more than once."""

Rendered = tuple[list[int], list[int]]
"""The token ids, and for each turn that fits the length at which its question ends."""


class _Stored(BaseModel):
    format_version: int = 1
    tokens: int
    head: list[float]


class TrainedJudge:
    """A judge that is fine-tuned on an agent's logs."""

    def __init__(self, name: str, layers: int | None = None, tokens: int = 2048) -> None:
        """Make an untrained one from the first `layers` of the model `name`, to read at most `tokens`."""
        if tokens < 128:
            raise ValueError(f"a judge needs room for at least 128 tokens, not {tokens}")
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        self.model: Any = AutoModel.from_pretrained(name, dtype=torch.float32)
        if layers is not None:
            if not 0 < layers <= len(blocks := getattr(self.model, "layers", ())):
                raise ValueError(f"{name} cannot be cut to {layers} layers: it has {len(blocks)} in `layers`")
            config, self.model.layers = self.model.config, self.model.layers[:layers]
            config.num_hidden_layers = layers
            if getattr(config, "layer_types", None):
                config.layer_types = config.layer_types[:layers]
        self.tokens = min(tokens, getattr(self.model.config, "max_position_embeddings", tokens))
        self.head = torch.zeros(self.model.config.hidden_size + 1, device=self.device)
        self.model.to(self.device).eval()
        on_gpu = self.device.type == "cuda"
        self._half = (
            torch.cuda.is_bf16_supported() if on_gpu else torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """Open the folder that `doomcut calibrate --judge` saved."""
        stored = read_versioned(Path(folder, FILE), _Stored, "judge")
        judge = cls(str(folder), tokens=stored.tokens)
        judge.head = torch.tensor(stored.head, device=judge.device)
        return judge

    def save(self, folder: str | PathLike[str]) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        write_json(Path(folder, FILE), _Stored(tokens=self.tokens, head=self.head.tolist()).model_dump())

    @property
    def parameters(self) -> int:
        """The number of parameters without the embeddings, to which the cost of a token is proportional."""
        return self.model.num_parameters(exclude_embeddings=True)

    def render(self, messages: Sequence[Message]) -> Rendered:
        """A long reply keeps its end, where the action is, and a long answer its start."""
        most = self.tokens // 16

        def encode(text: str, end: bool = False, room: int = most) -> list[int]:
            text = (text[-8 * room :] if end else text[: 8 * room]).encode(errors="replace").decode()
            ids = self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=True, verbose=False
            )
            return ids[-room:] if end else ids[:room]

        messages = without_blocks(messages)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        ids, ends = encode(prompt_of(messages[: min(replies, default=0)]), True, 2 * most), []
        agent, result, question = map(encode, ("\nAgent:", "\nResult:", "\nFail?"))
        for start, end in pairwise([*replies, len(messages)]):
            answer = " ".join(text_of(each.get("content")) for each in messages[start + 1 : end])
            turn = (
                agent
                + encode(read_reply(messages[start])[1].reply, True)
                + result
                + encode(answer)
                + question
            )
            if len(ids) + len(turn) > self.tokens:
                break
            ids += turn
            ends.append(len(ids))
        return ids, ends

    def train(self, logs: Sequence[Rendered], failed: Sequence[bool], seed: int = 0) -> None:
        """The logs end at their last decision."""
        rows = [(each, float(label)) for each, label in zip(logs, failed, strict=True) if each[1]]
        steps = math.ceil(len(rows) / BATCH)
        passes, rng = min(MOST_PASSES, math.ceil(LEAST_STEPS / max(1, steps))), np.random.default_rng(seed)
        self.model.get_input_embeddings().requires_grad_(False)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        groups = [{"params": weights}, {"params": [self.head.requires_grad_()], "lr": HEAD_RATE}]
        optimizer, total = torch.optim.AdamW(groups, LEARNING_RATE, fused=True), max(1, steps * passes)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min((at + 1) / 10, 1 - at / total))
        for _ in range(passes):
            for batch in np.array_split(rng.permutation(len(rows)), steps) if rows else ():
                for (ids, ends), label in map(rows.__getitem__, batch):  # one at a time needs no padding
                    logits = self._logits(ids, ends)
                    torch.nn.functional.softplus((1 - 2 * label) * logits).mean().div(BATCH).backward()
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        self.head = self.head.detach()

    @torch.inference_mode()
    def read(self, rendered: Rendered, turns: int) -> tuple[np.ndarray, np.ndarray]:
        """`[turns]`: the log-odds of failure, and the tokens read. When full, its last answer stands."""
        ids, ends = rendered
        if not ends:
            return np.zeros(turns), np.zeros(turns)
        logits, missing = self._logits(ids, ends).cpu().numpy(), (0, turns - len(ends))
        return np.pad(logits, missing, "edge"), np.pad(np.diff([0, *ends]), missing)

    def follow(self) -> "Following":
        """Return a reader for one episode: from the messages so far, it gives the log-odds of failure."""
        return Following(self)

    def _logits(self, ids: list[int], ends: list[int]) -> torch.Tensor:
        return self.answer(self.run(ids, use_cache=False).last_hidden_state[0, [end - 1 for end in ends]])

    def run(self, ids: list[int], **options: object) -> Any:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._half):
            return self.model(torch.tensor([ids], device=self.device), **options)

    def answer(self, states: torch.Tensor) -> torch.Tensor:
        return (
            torch.nn.functional.layer_norm(states.float(), states.shape[-1:]) @ self.head[:-1] + self.head[-1]
        )


class Following:
    """Call it with the whole episode so far, for the log-odds of failure. It keeps a KV cache."""

    def __init__(self, judge: TrainedJudge) -> None:
        self.tokens = 0
        """Those read so far."""
        self._judge, self._ids, self._logit = judge, [], 0.0
        self._cache = DynamicCache(config=judge.model.config)

    @torch.inference_mode()
    def __call__(self, messages: Sequence[Message]) -> float:
        ids, ends = self._judge.render(messages)
        if ends and ids != self._ids:
            if ids[: len(self._ids)] != self._ids:
                self._ids, self._cache = [], DynamicCache(config=self._judge.model.config)
            output = self._judge.run(ids[len(self._ids) :], use_cache=True, past_key_values=self._cache)
            self.tokens += len(ids) - len(self._ids)
            self._ids = ids
            self._logit = float(self._judge.answer(output.last_hidden_state[0, -1]))
        return self._logit
