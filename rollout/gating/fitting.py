"""Fits a scorer on examples, calibrates a cascade for it, and replays a policy on examples.

A frozen gate's recall holds because no episode that sets the threshold is scored by a model that saw it. To
the scorer, those episodes are then as new as later ones will be. A success is lost exactly when its highest
priority exceeds the threshold, so `calibration` can choose the threshold from those scores alone.

The default method fits on all the episodes, and sets the threshold on their out-of-fold scores. `certified`
fits on half of them and calibrates on the other half, as its theorem requires.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import xlogy
from threadpoolctl import threadpool_limits

from ...calibration import Cascade, ScoreTable, calibrate
from ...calibration.splits import Split, split_samples
from ...calibration.types import Cost, Method, Promise, check_settings
from ...probes import Scorer, ScorerKind
from ...probes.history import History, Past, TypicalEpisode
from ...probes.rows import folds_of
from ...probes.scorer import TurnModels
from ..transcripts import LoggedEpisode
from ..transcripts.copies import Print, find_copies, labels_of
from ..transcripts.fields import digest
from .dataset import Dataset, dataset_of, decisions_of, table_of
from .examples import Example, Log, Recorded, examples_of
from .policy import Policy
from .settings import Settings
from .tuning import lead_in_errors, tune

log = logging.getLogger(__name__)

FEWEST_TASKS = 5
"""With fewer tasks than this, cross-validation keeps only episodes together, and not tasks."""
PROBE_MARGIN = 2.0
"""A probe must lower the loss by this many standard errors. Without a margin, noise keeps half of them."""


@dataclass(frozen=True, eq=False)
class FittedScorer:
    scorer: Scorer
    table: ScoreTable
    """The scores of all the episodes. Those of the episodes that it was fitted on are out of fold."""
    probe_tables: dict[int, ScoreTable] = field(default_factory=dict)
    """The scores of each layer's probe alone, which show what the hidden states know."""


def fit_on_logs(logs: Sequence[Log], settings: Settings, *, method: Method, promise: Promise) -> Cascade:
    """Fit a scorer on the logs, and calibrate it."""
    check_settings(settings.recall, method, promise=promise)
    relabel = "success_at" in settings.model_fields_set
    for each in logs:
        if isinstance(each, LoggedEpisode) and each.doubt and not relabel:
            raise ValueError(each.doubt)
    data = dataset_of(_without_copies(logs, examples_of(logs, settings.success_at, relabel=relabel)))
    check_logs(data, settings.success_at)
    split = split_samples(data.samples(promise), calibrate_share=0.5, test_share=0, seed=settings.seed)
    cascade, _ = fit_cascade(data, split, settings, method=method, promise=promise)
    if cascade.note:
        log.warning("%s", cascade.note)
    return cascade


def _without_copies(logs: Sequence[Log], examples: list[Example]) -> list[Example]:
    """A copy of an episode in another fold would make that episode look easier than new ones."""
    copies = find_copies([_print_of(each, example) for each, example in zip(logs, examples, strict=True)])
    if copies:
        log.warning(
            "%d of the %d episodes are copies of others, and count once. If they are rollouts of their own, "
            "give each an `episode_id`",
            len(copies),
            len(logs),
        )
    return [example for index, example in enumerate(examples) if index not in copies]


def _print_of(logged: Log, example: Example) -> Print:
    if isinstance(logged, LoggedEpisode):
        messages = logged.messages
        labels = logged.labels
    elif isinstance(logged, Recorded):  # The collector's episodes are named by their seed, visit and sample.
        messages = example.checkpoints[-1].signals if example.checkpoints else None
        labels = {"episode_id": repr(getattr(logged, "spec", id(logged)))}
    else:
        fields = logged if isinstance(logged, Mapping) else getattr(logged, "__dict__", {})
        messages = logged["messages"] if isinstance(logged, Mapping) else logged.messages
        labels = labels_of(fields)
    outcome = example.outcome
    content = digest([repr(messages), list(example.tokens), outcome.reward, example.group])
    return Print(task=outcome.task, content=content, labels=labels)


def check_logs(data: Dataset, success_at: float) -> None:
    if not data.table.success.any():
        raise ValueError(
            f"the logs hold no success: the highest reward is {data.rewards.max():g}, and success_at is "
            f"{success_at:g}. If a lower reward is a success, lower success_at. Otherwise collect until a "
            "hundred episodes succeed"
        )
    if not len(data.rows):
        raise ValueError(
            "every episode of the logs ends after one reply, so there is nothing to abort. A gate acts "
            "between turns: collect episodes of several, with each reply as a message of its own. For a "
            "task of one long reply, collect with doomcut and gate.every_tokens (docs/collector.md)"
        )


def fit_cascade(
    data: Dataset, split: Split, settings: Settings, *, method: Method, promise: Promise
) -> tuple[Cascade, FittedScorer]:
    """Fit a scorer and set its threshold, with no use of the split's test part."""
    fitted = fit_on_split(data, split, settings, method=method, promise=promise)
    cascade = calibrate(
        fitted.table, settings.recall, method, promise, delta=settings.delta, cost=settings.cost, split=split
    )
    conditions: dict[str, object] = {"env.success_reward": settings.success_at}
    if data.characters:
        conditions["tokens"] = "characters"
    failure_reward, _ = data.reward_moments(success=False)
    success_reward, _ = data.reward_moments(success=True)
    fields = {
        "scorer": fitted.scorer.model_dump(mode="json"),
        "rewards": (failure_reward, success_reward),
        "conditions": conditions,
    }
    return cascade.model_copy(update=fields), fitted


def fit_on_split(
    data: Dataset, split: Split, settings: Settings, *, method: Method, promise: Promise
) -> FittedScorer:
    """Fit the scorer that the settings and the method ask for."""
    kind = scorer_kind(data, settings.scorer, method)
    fit = split.fit if method == "certified" else ~split.test
    return fit_scorer(
        data, fit, kind=kind, same_tasks=promise == "pool", cost=settings.cost, seed=settings.seed
    )


def scorer_kind(data: Dataset, scorer: ScorerKind | Literal["auto"], method: Method) -> ScorerKind:
    """Resolve `auto` to the method's own scorer."""
    if scorer != "auto":
        return scorer
    return "stack" if method == "paper" and data.rows.activations else "combined"


def fit_scorer(
    data: Dataset,
    fit: np.ndarray,
    *,
    kind: ScorerKind = "combined",
    same_tasks: bool = False,
    cost: Cost = "generated",
    seed: int = 0,
    simple_rules: bool = True,
) -> FittedScorer:
    """Fit a scorer on the episodes in the mask `fit`, and score all the episodes.

    With `same_tasks`, later episodes come from these same tasks, so the scorer may learn each task's history.
    With `simple_rules`, its priority is tuned for a single threshold, and may become a cap or an error count.
    A probe needs hidden states in use, so it is kept only if it clearly lowers the loss.
    """
    if kind == "stack" and not data.rows.activations:
        raise ValueError("the scorer `stack` needs activations, and these episodes have none")
    fit_rows = fit[data.rows.episode]
    if not fit_rows.any():  # with nothing to learn from, every score is one half
        scorer = Scorer(head=TurnModels(weights=[[0.0]]))
        return FittedScorer(scorer, data.scored(np.full(len(data.rows), 0.5)))

    with threadpool_limits(1):  # on fits this small, one thread is faster, and repeats to the bit
        probes = fit_probes(data, fit_rows, seed) if data.rows.activations and kind != "behaviour" else []
        best_probe = min(probes, key=lambda probe: probe.loss, default=None)
        if kind == "stack" and best_probe:
            # The fitters' libraries are slow to load, and applying a gate does not need them.
            from ...probes.fit_stack import fit_stack

            failed = ~data.table.success[data.rows.episode]
            tasks = _fold_names(data.table.unit)[data.rows.episode]
            scorer, scores = fit_stack(
                data.rows, fit_rows, failed=failed, tasks=tasks, layer=best_probe.layer, seed=seed
            )
            fitted = FittedScorer(scorer, data.scored(scores))
        else:
            fitted = _fit_combined(data, fit, None, same_tasks=same_tasks, cost=cost, seed=seed)
            if best_probe:
                probed = _fit_combined(data, fit, best_probe, same_tasks=same_tasks, cost=cost, seed=seed)
                if _is_clearly_better(probed.table, than=fitted.table, data=data, fit_rows=fit_rows):
                    fitted = probed
            if simple_rules:
                assert fitted.scorer.combined
                combined, table = tune(fitted.scorer.combined, fitted.table, data=data, fit=fit, cost=cost)
                fitted = FittedScorer(fitted.scorer.model_copy(update={"combined": combined}), table)
    return replace(fitted, probe_tables={probe.layer: data.scored(probe.outputs) for probe in probes})


class _Probe(NamedTuple):
    layer: int
    models: TurnModels
    outputs: np.ndarray
    """The output for every row, out of fold for those that it was fitted on."""
    loss: float


def fit_probes(data: Dataset, fit_rows: np.ndarray, seed: int) -> list[_Probe]:
    from ...probes.fit_probe import fit_probe

    rows = data.rows
    episode = rows.episode[fit_rows]
    probes = []
    for layer, states in rows.activations.items():
        fitted = fit_probe(
            states[fit_rows],
            turn=rows.turn[fit_rows],
            failed=1 - data.credits[episode],
            weight=data.weights[episode],
            fold=folds_of(_fold_names(data.table.unit)[episode], seed),
        )
        outputs = fitted.models.outputs(rows.turn, states)
        outputs[fit_rows] = fitted.out_of_fold
        probes.append(_Probe(layer, fitted.models, outputs, fitted.loss))
    return probes


def _fit_combined(
    data: Dataset, fit: np.ndarray, probe: _Probe | None, *, same_tasks: bool, cost: Cost, seed: int
) -> FittedScorer:
    from ...probes.fit_combined import Targets, fit_combined

    table = data.table
    rows = data.rows
    if probe:
        rows = replace(rows, signals=rows.signals | {"probe": probe.outputs})
    history = None
    past = data.past
    if same_tasks and past is None:
        history, past = _history_of(data, fit)
    row_pasts = None if past is None else past[rows.episode]

    fold = np.zeros(len(table), int)
    fold[fit] = folds_of(_fold_names((data.groups if same_tasks else table.unit)[fit]), seed)
    fit_rows = fit[rows.episode]
    episode = rows.episode[fit_rows]
    targets = Targets(
        failed=1 - data.credits[episode],
        remaining=table.cost_after(cost)[data.cells][fit_rows],
        weight=data.weights[episode],
        fold=fold[episode],
    )
    weights = data.weights[fit]
    typical = TypicalEpisode(
        success=float(np.clip(np.average(data.credits[fit], weights=weights), 0.01, 0.99)),
        tokens=float(np.average(table.tokens[fit].sum(axis=1), weights=weights)),
        turns=float(np.average(table.rounds[fit], weights=weights)),
    )
    combined, out_of_fold = fit_combined(
        rows, fit_rows, targets, past=row_pasts, typical=typical, prior=data.prior
    )
    scores, priorities = combined.predict(
        combined.read_rows(rows, row_pasts), turn=rows.turn, tokens=rows.tokens
    )
    in_sample = data.scored(scores, priorities).priorities
    scores[fit_rows] = out_of_fold.failure
    priorities[fit_rows] = out_of_fold.priority
    scorer = Scorer(
        layer=probe.layer if probe else None,
        probe=probe.models if probe else None,
        features=tuple(data.rows.signals),
        judge=data.judge,
        combined=combined.model_copy(update={"history": history}),
    )
    return FittedScorer(scorer, replace(data.scored(scores, priorities), in_sample=in_sample))


def _fold_names(samples: np.ndarray) -> np.ndarray:
    """Return, for each episode, the name that cross-validation keeps together."""
    return samples if len(set(samples)) >= FEWEST_TASKS else np.arange(len(samples))


def _history_of(data: Dataset, fit: np.ndarray) -> tuple[History, np.ndarray]:
    """Return the history of the `fit` episodes, and each episode's `Past` in it, less its own group."""
    table = data.table
    ones = np.ones(len(table))
    totals = (
        np.column_stack([ones, table.success, ones, table.tokens.sum(axis=1), table.rounds]) * fit[:, None]
    )
    names, task = np.unique(table.task.astype(str), return_inverse=True)
    by_task = np.column_stack([np.bincount(task, column) for column in totals.T])
    by_group = np.column_stack([np.bincount(data.groups, column) for column in totals.T])
    history = History()
    for name, own_totals in zip(names.tolist(), by_task.tolist(), strict=True):
        past = Past(*own_totals)
        if past.episodes:
            history.add(name, group=0, past=past)
    return history, by_task[task] - by_group[data.groups]


def _is_clearly_better(scored: ScoreTable, *, than: ScoreTable, data: Dataset, fit_rows: np.ndarray) -> bool:
    """Compare two scorers' out-of-fold log losses. The rows of one episode count as one sample."""
    episode = data.rows.episode[fit_rows]
    credits = data.credits[episode]

    def loss_by_episode(table: ScoreTable) -> np.ndarray:
        failure = table.scores[data.cells][fit_rows]
        losses = -xlogy(credits, 1 - failure) - xlogy(1 - credits, failure)
        return np.bincount(episode, data.weights[episode] * losses)

    return lead_in_errors(loss_by_episode(than), over=loss_by_episode(scored)) > PROBE_MARGIN


class Replayed(NamedTuple):
    """What a policy makes of episodes that ran without it."""

    table: ScoreTable
    flags: np.ndarray
    """`[episodes, turns]`."""
    causes: dict[int, str]
    """The cause of each flagged episode's first flag, by the episode's index."""


def replay(examples: Sequence[Example], policy: Policy | None) -> Replayed:
    """Score and flag every decision of the examples, by the same calls as in a live episode."""
    table = table_of(examples)
    flags = np.zeros_like(table.decisions)
    if policy is None:
        return Replayed(table, flags, causes={})
    forecaster = policy.forecaster
    priorities = table.scores.copy()
    causes: dict[int, str] = {}
    lacks = []
    for index, example in enumerate(examples):
        past = policy.past(example.outcome.task)
        memory = 0.0
        for checkpoint in decisions_of(example):
            lack = forecaster.lacks(checkpoint)
            if lack:
                lacks.append(lack)
                continue
            cell = (index, checkpoint.turn - 1)
            forecast = forecaster.forecast(
                checkpoint, past, table.scores[index, : checkpoint.turn - 1].tolist(), memory
            )
            memory = forecast.memory
            table.scores[cell] = forecast.score
            priorities[cell] = forecast.priority
            flags[cell] = policy.flags(forecast, checkpoint.turn)
            if flags[cell] and index not in causes:
                causes[index] = forecaster.cause(checkpoint, past, memory)
    # As in a live episode, a turn that the gate cannot read goes unscored. But many such are a mistake.
    decisions = sum(len(decisions_of(example)) for example in examples)
    if lacks and (len(lacks) == decisions or len(lacks) > max(1, 0.05 * decisions)):
        raise ValueError(f"the gate needs {lacks[0]}, which the logs lack")
    return Replayed(replace(table, priorities=priorities), flags, causes)


def cause_of(example: Example, policy: Policy, *, turn: int) -> str:
    """Say why the policy flags an example after this turn."""
    forecaster = policy.forecaster
    memory = 0.0
    for checkpoint in example.checkpoints[:turn]:
        if forecaster.combined and checkpoint.text and not forecaster.lacks(checkpoint):
            memory = forecaster.combined.remember(checkpoint.text, memory)
    return forecaster.cause(example.checkpoints[turn - 1], policy.past(example.outcome.task), memory)
