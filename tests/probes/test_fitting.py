"""Probes of hidden states, alone and as an input of `combined`."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from doomcut import Gate
from doomcut.probes.features import BehaviourReader
from doomcut.rollout.gating.dataset import dataset_of
from doomcut.rollout.gating.fitting import fit_scorer, replay
from doomcut.rollout.gating.policy import Forecaster, Policy
from support.gates import turn


def examples(count=600, in_layer=0.0, in_signal=0.0, by_task=False):
    """Layer 2 may hold the outcome, in one direction at the first turn and in another after it."""
    rng = np.random.default_rng(0)
    gate = Gate(mode="shadow").open_batch(count)
    task_fails, task_states = rng.random(60) < 0.5, rng.normal(size=(60, 80))
    found = []
    for number in range(count):
        task = number % 60
        failed = task_fails[task] if by_task else rng.random() < 0.6
        session = gate.start(str(task), number, 0)
        for turns in (1, 2):
            states = {layer: rng.normal(50, 10, 20) for layer in (1, 2, 3)}
            states[2][turns] += 10 * in_layer * failed
            activation = {1: task_states[task]} if by_task else states
            session.check(turn() * turns, activation=activation, hint=rng.normal() + in_signal * failed)
        session.finish(float(not failed), turn() * 3)
        found.append(session.example())
    return found


def first_half(data):
    return np.arange(len(data.table)) < len(data.table) / 2


def held_out_auc(data, table):
    later = ~first_half(data)
    return roc_auc_score(~data.table.success[later], table.scores[later, 1])


@pytest.mark.parametrize("kind", ["combined", "stack"])
def test_cross_validation_finds_the_layer_and_the_stored_scorer_repeats_the_fit_s_scores(kind):
    episodes = examples(in_layer=2.5)
    data = dataset_of(episodes)
    fitted = fit_scorer(data, first_half(data), kind=kind)
    assert fitted.scorer.layer == 2
    assert held_out_auc(data, fitted.table) > 0.9
    stored = Forecaster.model_validate_json(
        Forecaster(scorer=fitted.scorer, characters=True).model_dump_json()
    )
    live = replay(episodes[300:], Policy(stored)).table
    assert live.scores[:, :2] == pytest.approx(fitted.table.scores[300:, :2])


def test_combined_beats_either_input_when_each_holds_part_of_the_answer():
    data = dataset_of(examples(1200, in_layer=1.5, in_signal=1.5))
    both = fit_scorer(data, first_half(data))
    signal_alone = fit_scorer(data, first_half(data), kind="behaviour")
    assert signal_alone.scorer.layer is None
    alone = held_out_auc(data, signal_alone.table), held_out_auc(data, both.probe_tables[2])
    assert held_out_auc(data, both.table) > 0.03 + max(alone)


def test_a_probe_that_adds_nothing_is_left_out():
    data = dataset_of([each.with_layers([1]) for each in examples(in_signal=1.5)])
    assert fit_scorer(data, first_half(data)).scorer.layer is None


def test_recognising_a_task_earns_nothing():
    data = dataset_of(examples(by_task=True))
    out_of_fold = fit_scorer(data, np.ones(600, bool)).probe_tables[1].scores[:, 0]
    assert roc_auc_score(~data.table.success, out_of_fold) < 0.65


@pytest.mark.parametrize("kind", ["combined", "stack"])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_next_to_no_data_still_gives_a_scorer(count, kind):
    data = dataset_of(examples(10))
    fitted = fit_scorer(data, np.arange(10) < count, kind=kind)
    assert np.isfinite(fitted.table.scores[data.cells]).all()


def test_behaviour_features_by_hand():
    reader = BehaviourReader()
    reader.read_turn(
        action="look", tokens=2, context_tokens=50, logprobs=[-1, -3], error=True, malformed=True
    )
    features = reader.read_turn(
        action="look", tokens=3, context_tokens=70, logprobs=[-0.5, -1.5, -1], error=False, malformed=False
    )
    plain = {"logprob": -1, "earlier_logprob": -2, "least_logprob": -1.5, "error": 0, "error_share": 0.5}
    plain["retry"] = 0
    logged = {
        "reply_tokens": 3,
        "generated_tokens": 5,
        "context_tokens": 70,
        "round": 2,
        "errors": 2,
        "repeats": 2,
        "retries": 2,
    }
    assert features == pytest.approx(plain | {name: np.log(value) for name, value in logged.items()})
