"""Episodes whose outcome is known, as the arrays that probes and calibration take."""

from collections.abc import Sequence

import numpy as np

from ..calibration import ScoreTable
from ..probes import BEHAVIOUR_FEATURES, Behaviour, Rounds
from .agent.episode import observe
from .types import Episode


def tabulate(episodes: Sequence[Episode]) -> tuple[ScoreTable, Rounds]:
    """A table with no scores yet, and a row for each of its decisions, with the layers that all have."""
    lengths = np.array([episode.calls for episode in episodes])
    tokens, prefilled = np.zeros((2, len(episodes), lengths.max()), dtype=np.int64)
    features = []
    for row, episode in enumerate(episodes):
        tokens[row, : episode.calls] = [turn.tokens for turn in episode.steps]
        prefilled[row, : episode.calls] = [turn.prefilled_tokens for turn in episode.steps]
        behaviour = Behaviour()
        features += [observe(behaviour, turn) for turn in episode.steps[:-1]]
    tasks = np.array([episode.spec.task for episode in episodes], dtype=object)
    units = np.array([episode.unit for episode in episodes], dtype=object)
    success = np.array([episode.success for episode in episodes])
    table = ScoreTable(tasks, units, success, lengths, np.full(tokens.shape, np.nan), tokens, prefilled)
    activations = {
        layer: np.concatenate(
            [e.activations[:-1, e.layers.index(layer)] for e in episodes if e.activations is not None]
        )
        for layer in episodes[0].layers
        if all(layer in episode.layers for episode in episodes)
    }
    owner, column = table.decisions.nonzero()
    rows = np.reshape(features, (-1, len(BEHAVIOUR_FEATURES)))
    return table, Rounds(units[owner], column + 1, ~success[owner], rows, activations)
