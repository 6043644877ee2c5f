from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from doomcut.probes import BEHAVIOUR_FEATURES, Behaviour, Rounds, Scorer
from doomcut.probes.fitting import fit_scorers


def rounds(seed, count=600, in_layer=0.0, in_behaviour=0.0):
    """Layer 2 may hold the outcome, in a direction that differs between rounds."""
    rng = np.random.default_rng(seed)
    failed, number = rng.random(count) < 0.6, rng.integers(1, 4, count)
    behaviour = rng.normal(size=(count, len(BEHAVIOUR_FEATURES)))
    activations = {layer: rng.normal(50, 10, (count, 20)) for layer in (1, 2, 3)}
    behaviour[:, 0] += in_behaviour * failed
    activations[2][np.arange(count), number] += 10 * in_layer * failed
    return Rounds(rng.integers(60, size=count), number, failed, behaviour, activations)


def auc(scorer, data):
    return roc_auc_score(
        data.failed, scorer.score(data.round, data.behaviour, data.activations.get(scorer.layer))
    )


def test_cross_validation_finds_the_layer_that_holds_the_outcome():
    fitted = fit_scorers(rounds(0, in_layer=2.5))
    stored = Scorer.model_validate_json(fitted["probe"].scorer.model_dump_json())
    assert (stored.layer, len(stored.probe.weights)) == (2, 3)
    assert auc(stored, rounds(1, in_layer=2.5)) > 0.9
    assert fitted["probe"].loss < fitted["behaviour"].loss / 2


def test_both_beats_either_when_each_holds_part_of_the_answer():
    fitted, fresh = fit_scorers(rounds(0, in_layer=1.5, in_behaviour=1.5)), rounds(1, 2000, 1.5, 1.5)
    assert min(fitted, key=lambda kind: fitted[kind].loss) == "both"
    assert auc(fitted["both"].scorer, fresh) > 0.03 + max(
        auc(fitted[kind].scorer, fresh) for kind in ("probe", "behaviour")
    )


def test_recognising_a_task_earns_nothing():
    data, rng = rounds(0), np.random.default_rng(2)
    data = replace(
        data, failed=(rng.random(60) < 0.5)[data.task], activations={1: rng.normal(size=(60, 80))[data.task]}
    )
    probe = fit_scorers(data)["probe"]
    assert roc_auc_score(data.failed, probe.out_of_fold) < 0.65
    assert probe.scorer.probe.regularisation < 0.1


@pytest.mark.parametrize("count", [0, 1, 5])
def test_next_to_no_data_still_gives_a_scorer(count):
    fresh = rounds(1, 10)
    for fit in fit_scorers(rounds(0, count)).values():
        assert np.isfinite(fit.scorer.score(fresh.round, fresh.behaviour, fresh.activations[1])).all()


def test_an_overflowed_activation_gives_no_score():
    data = rounds(0, 100, in_layer=2)
    activations = data.activations[2].copy()
    activations[0, 0] = np.inf
    scores = fit_scorers(data)["both"].scorer.score(data.round, data.behaviour, activations)
    assert np.isnan(scores).nonzero()[0].tolist() == [0]


def test_behaviour_features_by_hand():
    behaviour = Behaviour()
    behaviour.after([-1.0, -3.0], 50, "look", error=True, retry=True)
    features = dict(
        zip(BEHAVIOUR_FEATURES, behaviour.after([-0.5, -1.5, -1.0], 70, "look", False), strict=True)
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
