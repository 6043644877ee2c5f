"""Fitting a cascade on logs of episodes that all ran to their end, and replaying a rule on them."""

import logging
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from ...calibration import Cascade, Replay, ScoreTable
from ...calibration.replay import replay
from ...calibration.splits import Split, split_samples
from ...calibration.types import Method, Promise, check_settings
from ..types import Episode, reaches
from .dataset import Dataset, Example, dataset_of, decisions_of, example_of, table_of
from .fitting import Scoring, fit_scoring, scorer_for
from .outcome import Outcome
from .rule import Rule
from .settings import Settings
from .transcript import Message, Transcript, as_number

log = logging.getLogger(__name__)


class Logged(Protocol):
    """It may also have a `unit` and a `group`. A dict with these keys serves too."""

    @property
    def task(self) -> str: ...
    @property
    def reward(self) -> float | None: ...
    @property
    def messages(self) -> Sequence[Message]: ...


Log = Logged | Mapping[str, object] | Episode


def fit_logs(logs: Sequence[Log], method: Method, promise: Promise, settings: Settings) -> Cascade:
    check_settings(settings.recall, method, promise=promise)
    data = dataset_of(examples_of(logs, settings.success_at))
    check_logs(data, settings.success_at)
    split = split_samples(data.samples(promise), 0.5, 0, settings.seed)
    scoring = score_logs(data, split, method, promise, settings)
    if (cascade := calibrate_logs(scoring, split, method, promise, settings)).note:
        log.warning("%s", cascade.note)
    return cascade


def check_logs(data: Dataset, success_at: float) -> None:
    if not data.table.success.any():
        raise ValueError(
            f"the logs hold no success: the highest reward is {data.rewards.max():g}, and success_at is "
            f"{success_at:g}. If a lower reward is a success, lower success_at. Otherwise collect until a "
            "hundred episodes succeed"
        )
    if not len(data.rounds.round):
        raise ValueError(
            "every episode of the logs ends after one reply, so there is nothing to abort. A gate acts "
            "between turns: collect episodes of several, with each reply as a message of its own. For a "
            "task of one long reply, collect with doomcut and gate.every_tokens (docs/collector.md)"
        )


def score_logs(data: Dataset, split: Split, method: Method, promise: Promise, settings: Settings) -> Scoring:
    if method == "paper" and settings.scorer == "auto" and data.rounds.activations:
        return fit_scoring(data, ~split.test, "stack", settings.seed)
    return fit_scoring(data, split.fit, scorer_for(data, settings), settings.seed, promise, settings.cost)


def calibrate_logs(
    scoring: Scoring, split: Split, method: Method, promise: Promise, settings: Settings
) -> Cascade:
    terms = settings.recall, method, promise, settings.delta, settings.cost
    unit = {"tokens": "characters"} if scoring.data.characters else {}
    conditions = {"env.success_reward": settings.success_at} | unit
    return scoring.cascade(scoring.chosen, split, *terms).model_copy(update={"conditions": conditions})


class Followed(NamedTuple):
    """What a rule makes of episodes that ran without it."""

    table: ScoreTable
    flags: np.ndarray
    """`[episodes, rounds]`."""
    causes: dict[int, str]
    """By episode: that of its first flag."""


def follow(examples: Sequence[Example], rule: Rule) -> Followed:
    table, rows, predictor = table_of(examples), decisions_of(examples), rule.predictor
    if not predictor or not rows:
        return Followed(table, np.zeros_like(table.decisions), {})
    # As when it is live, a turn that the gate cannot read goes unscored. Many such are a mistake.
    lacks = [predictor.lacks(checkpoint) for _, checkpoint in rows]
    if all(lacks) or sum(map(bool, lacks)) > max(1, 0.05 * len(rows)):
        raise ValueError(f"the gate needs {next(filter(None, lacks))}, which the logs lack")
    rows = [row for row, lack in zip(rows, lacks, strict=True) if not lack]
    owners, checkpoints = np.array([owner for owner, _ in rows]), [checkpoint for _, checkpoint in rows]
    cells = owners, np.array([checkpoint.turn - 1 for checkpoint in checkpoints])
    pasts = [rule.past(example.outcome.task, None) for example in examples]
    read = predictor.read(checkpoints, owners, [pasts[owner] for owner in owners])
    own = table.scores.copy()
    table.scores[cells], own[cells] = read.scores, read.priorities
    values = predictor.priority(table.scores, table.tokens) if predictor.priority else own
    values = values + predictor.adjustment(table.scores)
    flags = values > np.take(rule.thresholds, np.arange(values.shape[1]), mode="clip")
    flagged = flags.any(axis=1).nonzero()[0]
    firsts = (hits := flags[cells].nonzero()[0])[np.searchsorted(owners[hits], flagged)]
    effects = [None] * len(firsts) if read.effects is None else read.effects[firsts]
    causes = dict(zip(flagged.tolist(), map(predictor.cause, effects), strict=True))
    return Followed(replace(table, priorities=own if predictor.combined else None), flags, causes)


def replay_logs(logs: Sequence[Log], rule: Rule, success_at: float) -> Replay:
    table, flags, _ = follow(
        examples_of(logs, success_at, bool(rule.predictor and rule.predictor.characters)), rule
    )
    return replay(flags, table)


def examples_of(
    logs: Sequence[Log], success_at: float, characters: bool = False, need_rewards: bool = True
) -> list[Example]:
    """If any episode has no counts of tokens, all are counted in characters."""
    examples = []
    for number, each in enumerate(logs, 1):
        try:
            example = example_of(each) if isinstance(each, Episode) else _read(each, characters)
            outcome = example.outcome
            if need_rewards and (
                outcome.aborted or outcome.reward is None or not math.isfinite(outcome.reward)
            ):
                problem = "a gate aborted it, so it has no reward" if outcome.aborted else "it has no reward"
                raise ValueError(f"{problem}; use logs that were made without aborts, and leave out errors")
        except ValueError as error:
            source = getattr(each, "source", None)
            raise ValueError(f"{source or f'episode {number} of the logs'}: {error}") from None
        success = None if outcome.reward is None else reaches(outcome.reward, success_at)
        examples.append(example._replace(outcome=replace(outcome, success=success)))
    if not examples:
        raise ValueError("the logs hold no episodes")
    mixed = len({example.outcome.counted == "characters" for example in examples}) > 1
    return examples_of(logs, success_at, True, need_rewards) if mixed and not characters else examples


def _read(logged: Logged | Mapping[str, object], characters: bool) -> Example:
    task, unit, group, given, aborted, messages = (
        logged.get(name) if isinstance(logged, Mapping) else getattr(logged, name, None)
        for name in ("task", "unit", "group", "reward", "aborted", "messages")
    )
    read = Transcript(characters)
    if (
        task is None
        or not isinstance(messages, list | tuple | np.ndarray)
        or not (turns := read.read([*messages], {}))
    ):
        raise ValueError("it needs a `task`, and a list of `messages` with at least one from the assistant")
    reward, tokens = None if given is None else as_number("the reward", given), sum(read.tokens)
    outcome = Outcome(str(task), turns, reward, None, aborted is True, tokens=tokens, counted=read.counted)
    number = None if group is None else zlib.crc32(str(group).encode(errors="replace"))
    unit = task if unit is None else unit
    return Example(outcome, str(unit), read.tokens, read.prefilled, read.checkpoints, [], group=number)
