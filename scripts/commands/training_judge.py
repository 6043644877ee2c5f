"""Fine-tunes a judge on a split's fit part, and adds its readings to the data set as the signal `judge`."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...calibration.files import digest
from ...rollout.gating.dataset import Dataset
from .sources import Source

log = logging.getLogger(__name__)

CHARACTERS_PER_TOKEN = 4
POLICY_BILLIONS = 7
"""The size that is assumed of a policy that is known only by its logs."""


@dataclass(frozen=True)
class Recipe:
    model: str
    layers: int | None = None
    tokens: int = 2048
    policy_billions: float | None = None
    folder: Path | None = None
    """Where to keep the judge, in a subfolder of its own."""


@dataclass(frozen=True)
class Judged:
    data: Dataset
    cost: np.ndarray
    """`[episodes, turns]`: the readings' cost in the policy's tokens, estimated from the models' sizes."""


def with_judge(source: Source, fit: np.ndarray, recipe: Recipe) -> Judged:
    """Train a judge on the episodes in the mask `fit`, and have every episode read.

    A judge is too sure of the episodes that it was trained on, so a scorer that learnt from those readings
    would trust it too much. Each half of the fit part is therefore read by a judge trained on the other half.
    """
    from ...rollout.agent.trained_judge import TrainedJudge

    if source.scorers()[0] == "stack":
        raise ValueError("the scorer `stack` reads no judge; add --scorer combined")
    table = source.data.table
    seed = source.job.seed
    first_half = _first_half(source.samples, fit, seed)
    second_half = fit & ~first_half
    logits = np.zeros(table.tokens.shape)
    tokens = np.zeros(table.tokens.shape)
    logs = []
    started = time.perf_counter()
    log.info("Fine-tuning a judge on %d episodes, and two more on their halves", fit.sum())
    # The last judge is the one that is kept.
    for trained_on, reads in ((first_half, second_half), (second_half, first_half), (fit, ~fit)):
        judge = TrainedJudge(recipe.model, layers=recipe.layers, tokens=recipe.tokens)
        logs = logs or [
            judge.render(record.messages).first_turns(turns - 1)
            for record, turns in zip(source.records, table.rounds, strict=True)
        ]
        failed = ~table.success[trained_on]
        judge.train([logs[row] for row in trained_on.nonzero()[0]], failed.tolist(), seed=seed)
        for row in reads.nonzero()[0]:
            decisions = table.rounds[row] - 1
            logits[row, :decisions], tokens[row, :decisions] = judge.read(logs[row], decisions)
    log.info("That took %.0f s, which the savings leave out", time.perf_counter() - started)

    name = recipe.model
    if recipe.folder:
        # The folder is named by the weights, so that it never replaces the judge of another cascade.
        name = str(recipe.folder.resolve() / f"judge-{digest(judge.head.tolist())}")
        judge.save(name)
    price = judge.parameters / _policy_parameters(source, recipe)
    if source.data.characters:
        price *= CHARACTERS_PER_TOKEN
    data = source.data.with_signal("judge", logits[source.data.cells])
    return Judged(data=replace(data, judge=name), cost=tokens * price)


def _first_half(samples: np.ndarray, fit: np.ndarray, seed: int) -> np.ndarray:
    """Mark the episodes of a random half of the fit part's samples."""
    names = np.random.default_rng(seed).permutation(np.unique(samples[fit]))
    return fit & np.isin(samples, names[::2])


def _policy_parameters(source: Source, recipe: Recipe) -> float:
    """Count the parameters to which the cost of one of the policy's tokens is proportional."""
    import torch
    from transformers import AutoModelForCausalLM

    from ...rollout.config.policy import model_shape

    if recipe.policy_billions or not source.policy:
        return (recipe.policy_billions or POLICY_BILLIONS) * 1e9
    with torch.device("meta"):  # No weights are loaded.
        model: Any = AutoModelForCausalLM.from_config(model_shape(source.policy, "model.name"))
    return sum(parameter.numel() for parameter in model.get_decoder().layers.parameters())
