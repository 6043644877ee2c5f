"""Files that earlier versions wrote open whole. `expected.json` has what was read from them at the time."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from doomcut import Gate
from doomcut.calibration import Cascade, read_scores
from doomcut.calibration.evaluation import Evaluation
from doomcut.envs.cache import digest
from doomcut.rollout import Collector, load_config, read_episodes
from doomcut.rollout.config.policy import check_conditions
from doomcut.rollout.gating.predictor import scorer_of
from doomcut.rollout.storage.labelled import read_labelled
from doomcut.rollout.storage.runs import RunStore, read_manifest
from doomcut.rollout.trainers import OnlineGate
from doomcut.scripts.commands.evaluating import read_subject
from support.gates import run, transcript

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def stored():
    return STORED / "v1"


def totals(folder):
    episodes = list(read_episodes(folder))
    turns = [turn for episode in episodes for turn in episode.steps]
    return [
        len(episodes),
        sum(episode.stop_reason == "aborted" for episode in episodes),
        sum(episode.reward or 0 for episode in episodes),
        sum(sum(episode.token_ids) + sum(episode.scores) + (episode.flag_round or 0) for episode in episodes),
        sum(float(np.abs(episode.activations).sum()) for episode in episodes if episode.layers),
        sum(sum(turn.logprobs) + turn.start + len(turn.observation + (turn.action or "")) for turn in turns),
    ]


def readings(stored):
    run, table = stored / "run", read_scores(stored / "scores.csv")
    data, cascade = read_labelled(run).data, Cascade.load(run / "cascade.json")
    scorer, rounds = scorer_of(cascade), data.rounds
    scores = scorer.score(rounds.round, rounds.behaviour, rounds.activations[scorer.layer])
    replays = {path.stem: Cascade.load(path).replay(table) for path in stored.glob("cascades/*.json")}
    replays["probe"] = cascade.replay(data.scored(scores))
    gate = OnlineGate(load_config(read_manifest(run).config), layers=(2,))
    gate.load(stored / "gate")
    rule = gate.open(16).rule
    return {
        "gated": totals(run),
        "labelled": totals(run / "labelled"),
        "scores": scores[:20].tolist(),
        **{name: [replay.recall, replay.saved_fraction] for name, replay in replays.items()},
        "evaluation": Evaluation.load(run / "evaluation" / "evaluation.json").summary().saved[:20].tolist(),
        "gate": [gate.state.budget.successes, rule.threshold, rule.aborts, rule.audit_probability],
    }


def test_they_read_as_they_did(stored):
    expected, found = json.loads((stored / "expected.json").read_text()), readings(stored)
    assert found == {name: pytest.approx(values, rel=1e-5, abs=1e-7) for name, values in expected.items()}
    assert read_subject(stored / "run").advice


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_gates_and_cascades_read_as_they_did(version):
    logs, expected = (
        json.loads((STORED / version / name).read_text()) for name in ("logs.json", "expected.json")
    )
    for name, figures in expected.items():
        result = (gate := Gate.load(STORED / version / name)).replay(logs)
        held = gate.metrics()["episodes/total"], len(getattr(gate.controller, "window", ()))
        assert [result.recall, result.saved_fraction, *held] == pytest.approx(figures)


def test_an_online_gate_of_version_2_goes_on_and_learns_to_read_text(tmp_path):
    gate, rng = Gate.load(STORED / "v2" / "online", refit_every=64, mode="shadow"), np.random.default_rng(0)
    for count in (10, 400):  # first with a window that has episodes of both versions
        for number in range(count):
            run(gate, transcript(rng, f"task {number}"))
        gate.save(tmp_path)
        held = [[each.text for each in example.checkpoints] for example in gate.controller.window]
        gate = Gate.load(tmp_path)
        assert [[each.text for each in example.checkpoints] for example in gate.controller.window] == held
    assert gate.controller.predictor.scorer.kind == "combined"


def test_a_cascade_keeps_the_digest_by_which_runs_name_it(stored):
    path = stored / "run" / "cascade.json"
    assert Cascade.load(path).digest == digest(json.loads(path.read_text()))


def test_the_run_can_be_resumed_and_its_cascade_still_applies(stored, tiny_model, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    manifest = read_manifest(run)
    # The tiny model's random weights may differ between versions of torch.
    conditions = Collector(load_config(manifest.config, [f"model.name={tiny_model}"])).conditions
    conditions["model.name"] = manifest.conditions["model.name"]
    check_conditions(Cascade.load(run / "cascade.json"), conditions, allowed=[])
    now = {"conditions": conditions, "config": load_config(manifest.config).model_dump(mode="json")}
    with RunStore(run, manifest.model_copy(update=now), resume=True):
        assert totals(run) == totals(stored / "run")
