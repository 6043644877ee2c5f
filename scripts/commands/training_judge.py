"""Fine-tunes a judge on a split's fit part, and adds its readings, and what they cost, to the data set."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from ...calibration.files import digest
from ...rollout.gating.dataset import Dataset
from ...rollout.gating.transcript import Message

if TYPE_CHECKING:
    from ...rollout.agent.trained_judge import TrainedJudge

log = logging.getLogger(__name__)

CHARACTERS_PER_TOKEN = 4
Data = TypeVar("Data", bound=Dataset)


@dataclass(frozen=True)
class Recipe:
    model: str
    layers: int | None
    tokens: int
    policy_parameters: float
    folder: Path | None = None
    """Where to keep the judge, in a subfolder of its own."""


@dataclass(frozen=True)
class Judged(Generic[Data]):
    data: Data
    cost: np.ndarray
    """`[episodes, rounds]`, in the policy's tokens. It is an estimate, from the two models' sizes."""


def with_judge(
    data: Data, episodes: Sequence[Sequence[Message]], fit: np.ndarray, recipe: Recipe, seed: int
) -> Judged[Data]:
    """`episodes` are the messages of each, and `fit` is a mask over them."""
    from ...rollout.agent.trained_judge import TrainedJudge

    judge, started = TrainedJudge(recipe.model, recipe.layers, recipe.tokens), time.perf_counter()
    logs = [
        judge.render(messages).first_turns(turns - 1)
        for messages, turns in zip(episodes, data.table.rounds, strict=True)
    ]
    log.info("Fine-tuning a judge of %.0fM parameters on %d episodes", judge.parameters / 1e6, fit.sum())
    judge.train([logs[row] for row in fit.nonzero()[0]], (~data.table.success[fit]).tolist(), seed)
    log.info("That took %.0f s, which the savings leave out", time.perf_counter() - started)

    logits, tokens = np.zeros(data.table.tokens.shape), np.zeros(data.table.tokens.shape)
    for row, (each, turns) in enumerate(zip(logs, data.table.rounds - 1, strict=True)):
        logits[row, :turns], tokens[row, :turns] = judge.read(each, turns)
    name = str(_keep(judge, recipe.folder)) if recipe.folder else recipe.model
    price = judge.parameters / recipe.policy_parameters * (CHARACTERS_PER_TOKEN if data.characters else 1)
    return Judged(
        replace(data, rounds=replace(data.rounds, auditor=(name, logits[data.cells]))), tokens * price
    )


def _keep(judge: "TrainedJudge", parent: Path) -> Path:
    """Named by its weights, so that it never replaces the judge of another cascade."""
    judge.save(folder := parent.resolve() / f"judge-{digest(judge.head.tolist())}")
    return folder


def parameters(name: str, key: str) -> int:
    """Count the parameters of a model's blocks, to which the cost of a token is proportional."""
    import torch
    from transformers import AutoModelForCausalLM

    from ...rollout.config.policy import model_shape

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_shape(name, key))
    return sum(parameter.numel() for parameter in model.get_decoder().layers.parameters())
