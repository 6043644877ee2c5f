"""Fitting a cascade on logs of episodes that all ran to their end, and replaying a rule on them."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ...calibration import Cascade, Replay
from ...calibration.replay import replay
from ...calibration.splits import split_episodes
from ...calibration.types import Method, Promise, check_settings
from ..types import Episode
from .dataset import Example, dataset_of, decisions_of, example_of, table_of
from .fitting import fit_scoring
from .outcome import Outcome
from .predictor import Rule
from .settings import Settings
from .transcript import Message, Transcript, as_number

log = logging.getLogger(__name__)


class Logged(Protocol):
    """It may also have a `unit`. A dict with these keys serves too."""

    task: str
    reward: float
    messages: Sequence[Message]


Log = Logged | Mapping[str, object] | Episode


def fit_logs(logs: Sequence[Log], method: Method, promise: Promise, settings: Settings) -> Cascade:
    check_settings(settings.recall, method, promise=promise)
    data = dataset_of(_examples(logs, settings.success_at))
    if not data.table.success.any():
        highest = f"the highest reward is {data.rewards.max():g}, and success_at is {settings.success_at:g}"
        raise ValueError(f"the logs hold no success: {highest}")
    if not len(data.rounds.round):
        raise ValueError("every episode of the logs ends after one reply, so there is nothing to abort")
    split = split_episodes(data.table.unit, promise, 0.5, 0, settings.seed)
    scoring = fit_scoring(data, split.fit, settings.scorer, settings.seed)
    terms = settings.recall, method, promise, settings.delta, settings.cost
    if (cascade := scoring.cascade(scoring.chosen, split, *terms)).note:
        log.warning("%s", cascade.note)
    unit = {"tokens": "characters"} if data.characters else {}
    return cascade.model_copy(update={"conditions": {"env.success_reward": settings.success_at} | unit})


def replay_logs(logs: Sequence[Log], rule: Rule, success_at: float) -> Replay:
    predictor = rule.predictor
    examples = _examples(logs, success_at, bool(predictor and predictor.characters))
    table, checkpoints = table_of(examples), [checkpoint for _, checkpoint in decisions_of(examples)]
    values = table.scores
    if predictor and checkpoints:
        if lack := next(filter(None, map(predictor.lacks, checkpoints)), None):
            raise ValueError(f"the gate needs {lack}, which the logs lack")
        values[table.decisions] = predictor.scores(checkpoints)
        values = predictor.priority(values, table.tokens) if predictor.priority else values
    return replay(values > np.take(rule.thresholds, np.arange(values.shape[1]), mode="clip"), table)


def _examples(logs: Sequence[Log], success_at: float, characters: bool = False) -> list[Example]:
    """If any episode has no counts of tokens, all are counted in characters."""
    examples = []
    for number, each in enumerate(logs, 1):
        try:
            example = example_of(each) if isinstance(each, Episode) else _read(each, characters)
            if (reward := example.outcome.reward) is None or not math.isfinite(reward):
                raise ValueError("it has no reward; use logs that were made without aborts, less any errors")
        except ValueError as error:
            raise ValueError(f"episode {number} of the logs: {error}") from None
        examples.append(example._replace(outcome=replace(example.outcome, success=reward >= success_at)))
    if not examples:
        raise ValueError("the logs hold no episodes")
    mixed = len({example.outcome.counted == "characters" for example in examples}) > 1
    return _examples(logs, success_at, characters=True) if mixed and not characters else examples


def _read(logged: Logged | Mapping[str, object], characters: bool) -> Example:
    task, unit, given, messages = (
        logged.get(name) if isinstance(logged, Mapping) else getattr(logged, name, None)
        for name in ("task", "unit", "reward", "messages")
    )
    read = Transcript(characters)
    if (
        task is None
        or not isinstance(messages, list | tuple | np.ndarray)
        or not (turns := read.read([*messages], {}))
    ):
        raise ValueError("it needs a `task`, and a list of `messages` with at least one from the assistant")
    reward, tokens = math.nan if given is None else as_number("the reward", given), sum(read.tokens)
    outcome = Outcome(str(task), turns, reward, None, tokens=tokens, counted=read.counted)
    unit = task if unit is None else unit
    return Example(outcome, str(unit), read.tokens, read.prefilled, read.checkpoints, [])
