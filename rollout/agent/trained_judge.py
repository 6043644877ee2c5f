"""A small causal model, fine-tuned on an agent's episodes to predict failure, as in AgentForesight.

An episode is one sequence, with a question after each turn. The model thus answers for every prefix in one
pass when it is trained, and reads each turn only once when it is live.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm
from transformers import AutoModel, AutoTokenizer, DynamicCache

from ...calibration.files import read_versioned, write_json
from ..gating.types import Message
from ..transcripts.messages import convert, prompt_of, read_reply, text_of

FILE = "judge.json"
BATCH = 4
LEARNING_RATE = 2e-4
HEAD_RATE = 1e-3
LEAST_STEPS = 100
"""Few episodes are passed over more than once to reach this many steps, but at most `MOST_PASSES` times."""
MOST_PASSES = 3


class Rendered(NamedTuple):
    """An episode as the judge reads it."""

    ids: list[int]
    ends: list[int]
    """For each turn that fits, this is the length at which its question ends."""

    def first_turns(self, turns: int) -> "Rendered":
        ends = self.ends[:turns]
        return Rendered(ids=self.ids[: max(ends, default=0)], ends=ends)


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
            blocks = getattr(self.model, "layers", ())
            if not 0 < layers <= len(blocks):
                raise ValueError(f"{name} cannot be cut to {layers} layers: it has {len(blocks)} in `layers`")
            self.model.layers = self.model.layers[:layers]
            config = self.model.config
            config.num_hidden_layers = layers
            if getattr(config, "layer_types", None):
                config.layer_types = config.layer_types[:layers]
        self.tokens = min(tokens, getattr(self.model.config, "max_position_embeddings", tokens))
        self.head = torch.zeros(self.model.config.hidden_size + 1, device=self.device)
        self.model.to(self.device).eval()
        if self.device.type == "cuda":
            self._bfloat16 = torch.cuda.is_bf16_supported()
        else:
            self._bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()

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
        """Tokenise the turns that fit. A long reply keeps its end, with the action; an answer, its start."""
        room = self.tokens // 16
        messages = convert(messages, any_role=True)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        ids = self._encode(prompt_of(messages[: min(replies, default=0)]), 2 * room, keep_end=True)
        agent, result, question = (
            self._encode(label, room) for label in ("\nAgent:", "\nResult:", "\nFail?")
        )
        ends = []
        for start, end in pairwise([*replies, len(messages)]):
            reply = read_reply(messages[start]).text
            answer = " ".join(text_of(each.get("content")) for each in messages[start + 1 : end])
            turn = agent + self._encode(reply, room, keep_end=True)
            turn += result + self._encode(answer, room) + question
            if len(ids) + len(turn) > self.tokens:
                break
            ids += turn
            ends.append(len(ids))
        return Rendered(ids=ids, ends=ends)

    def _encode(self, text: str, room: int, keep_end: bool = False) -> list[int]:
        # The text is cut first, so that a huge message is not tokenised whole.
        text = text[-8 * room :] if keep_end else text[: 8 * room]
        text = text.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.
        ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return ids[-room:] if keep_end else ids[:room]

    def train(self, logs: Sequence[Rendered], failed: Sequence[bool], seed: int = 0) -> None:
        """Fine-tune on episodes that are cut after their last decision."""
        rows = [(log, float(label)) for log, label in zip(logs, failed, strict=True) if log.ends]
        if not rows:
            return
        steps = math.ceil(len(rows) / BATCH)
        passes = min(MOST_PASSES, math.ceil(LEAST_STEPS / steps))
        self.model.get_input_embeddings().requires_grad_(False)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        groups = [{"params": weights}, {"params": [self.head.requires_grad_()], "lr": HEAD_RATE}]
        optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE, fused=True)
        # The rate warms up over ten steps, and falls linearly to zero.
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 10, 1 - step / (steps * passes))
        )
        rng = np.random.default_rng(seed)
        for _ in range(passes):
            for batch in np.array_split(rng.permutation(len(rows)), steps):
                for row in batch:  # One episode at a time needs no padding.
                    log, label = rows[row]
                    logits = self._logits(log)
                    loss = binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))
                    (loss / BATCH).backward()
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        self.head = self.head.detach()

    @torch.inference_mode()
    def read(self, rendered: Rendered, turns: int) -> tuple[np.ndarray, np.ndarray]:
        """Give each turn's log-odds of failure, and its tokens read. Once full, its last answer stands."""
        if not rendered.ends:
            return np.zeros(turns), np.zeros(turns)
        unread = turns - len(rendered.ends)
        logits = np.pad(self._logits(rendered).cpu().numpy(), (0, unread), mode="edge")
        tokens = np.pad(np.diff(rendered.ends, prepend=0), (0, unread))
        return logits, tokens

    def follow(self) -> "Following":
        """Return a reader for one episode: from the messages so far, it gives the log-odds of failure."""
        return Following(self)

    def _logits(self, rendered: Rendered) -> torch.Tensor:
        states = self.run(rendered.ids, use_cache=False).last_hidden_state[0]
        return self.answer(states[[end - 1 for end in rendered.ends]])

    def run(self, ids: list[int], **options: object) -> Any:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bfloat16):
            return self.model(torch.tensor([ids], device=self.device), **options)

    def answer(self, states: torch.Tensor) -> torch.Tensor:
        """Turn last hidden states into the log-odds of failure."""
        return layer_norm(states.float(), states.shape[-1:]) @ self.head[:-1] + self.head[-1]


class Following:
    """Call it with the whole episode so far, for the log-odds of failure. It keeps a KV cache."""

    def __init__(self, judge: TrainedJudge) -> None:
        self.tokens = 0
        """The tokens that it has read so far."""
        self._judge = judge
        self._ids: list[int] = []
        self._logit = 0.0
        self._cache = DynamicCache(config=judge.model.config)

    @torch.inference_mode()
    def __call__(self, messages: Sequence[Message]) -> float:
        ids, ends = self._judge.render(messages)
        if ends and ids != self._ids:
            if ids[: len(self._ids)] != self._ids:
                # The history was rewritten, so the cache is of no use.
                self._ids = []
                self._cache = DynamicCache(config=self._judge.model.config)
            output = self._judge.run(ids[len(self._ids) :], use_cache=True, past_key_values=self._cache)
            self.tokens += len(ids) - len(self._ids)
            self._ids = ids
            self._logit = float(self._judge.answer(output.last_hidden_state[0, -1]))
        return self._logit
