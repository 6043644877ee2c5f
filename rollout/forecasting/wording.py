"""Takes out of episodes the words by which a scorer could learn them by heart.

A simulation uses each logged episode many times. With all their words, a gate would know an episode's outcome
from having seen it before. With none, it would miss what the text really tells. So the words are kept that go
with success or with failure more clearly than chance would explain.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...probes.features import BUCKETS, Text
from ..gating.dataset import decisions_of
from ..gating.examples import Example

LEAST_EVIDENCE = 3.0
"""A word is kept if its link with the outcome is this many standard errors from none."""


def with_telling_words(examples: Sequence[Example]) -> list[Example]:
    kept = _telling_words(examples)
    return [_with_only(kept, example) for example in examples]


def _telling_words(examples: Sequence[Example]) -> np.ndarray:
    """Return a `[BUCKETS]` mask, from a test of each word in which a unit's episodes are one sample."""
    success_rate = np.mean([bool(example.outcome.success) for example in examples])
    by_unit: dict[str, list[Example]] = {}
    for example in examples:
        by_unit.setdefault(example.unit, []).append(example)
    totals = np.zeros(BUCKETS)
    squares = np.zeros(BUCKETS)
    for own in by_unit.values():
        words = []
        weights = []
        for example in own:
            used, shares = _uses(example)
            words.append(used)
            weights.append(shares * (bool(example.outcome.success) - success_rate))
        used, places = np.unique(np.concatenate(words), return_inverse=True)
        links = np.bincount(places, np.concatenate(weights))
        totals[used] += links
        squares[used] += links**2
    return totals**2 > LEAST_EVIDENCE**2 * squares


def _uses(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Return the episode's words, each with the share of its decisions at which that word counts.

    Shares keep a word from seeming to go with failure only because failures are long.
    """
    texts = [checkpoint.text for checkpoint in decisions_of(example) if checkpoint.text]
    if not texts:
        return np.zeros(0, np.uint16), np.zeros(0)
    of_turns = np.concatenate([_as_numbers(text.words) for text in texts])
    # The prompt's words belong to no turn, and count at every decision.
    first = texts[0]
    of_prompt = np.setdiff1d(_as_numbers(first.episode_words)[: first.words_so_far], of_turns)
    shares = np.concatenate([np.full(len(of_turns), 1 / len(texts)), np.ones(len(of_prompt))])
    return np.concatenate([of_turns, of_prompt]), shares


def _with_only(kept: np.ndarray, example: Example) -> Example:
    texts = [checkpoint.text for checkpoint in example.checkpoints if checkpoint.text]
    if not texts:
        return example
    # All the turns share one array of the episode's words, and each knows how far into it to read.
    episode_words = _among(kept, texts[-1].episode_words)
    kept_so_far = np.concatenate([[0], kept[_as_numbers(texts[-1].episode_words)].cumsum()])

    def reduced(text: Text) -> Text:
        return text._replace(
            words=_among(kept, text.words),
            episode_words=episode_words,
            words_so_far=int(kept_so_far[text.words_so_far]),
        )

    checkpoints = [
        each._replace(text=reduced(each.text)) if each.text else each for each in example.checkpoints
    ]
    return replace(example, checkpoints=checkpoints)


def _among(kept: np.ndarray, words: array) -> array:
    numbers = _as_numbers(words)
    return array("H", numbers[kept[numbers]].tobytes())


def _as_numbers(words: array) -> np.ndarray:
    return np.frombuffer(words, np.uint16)
