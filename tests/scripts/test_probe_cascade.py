"""The whole pipeline, where only the activation reveals the outcome."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from doomcut.calibration import Cascade
from doomcut.probes.features import OWN_SIGNAL
from doomcut.rollout import Collector, StopReason, load_config, read_episodes
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.agent.trained_judge import TrainedJudge
from doomcut.rollout.gating.fitting import replay
from doomcut.rollout.gating.policy import Policy, scorer_of
from doomcut.rollout.storage.labelled import read_labelled, read_shadowed
from doomcut.rollout.storage.runs import read_manifest
from doomcut.scripts.commands import pipeline
from doomcut.scripts.commands.comparison import calibrate_source
from doomcut.scripts.commands.sources import read_run
from support.commands import invoke
from support.envs import gym_config
from support.tracking import wandb_points, wandb_records


@pytest.fixture(scope="module")
def config(tiny_model):
    source = gym_config(tiny_model, "Cue-v0", [f"task {number}" for number in range(1000)], episodes=400)
    return load_config(
        source,
        [
            "env.id=support.graded:Wordless",
            "calibration.episodes=1000",
            "workers.slots=48",
            "gate.timeout=60",
            "limits.turns=12",
            "calibration.splits=2",
        ],
    )


@pytest.fixture(scope="module")
def folder(config, tmp_path_factory):
    out = tmp_path_factory.mktemp("cue")
    pipeline.run(config, out)
    return out


@pytest.fixture(scope="module")
def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture(scope="module")
def collector(config, folder):
    with Collector(config, cascade=folder / "cascade.json") as collector:
        yield collector


def paired(collector, cascade, visits):
    """True recall and saving of live aborts, from playing the same episodes with and without them."""
    runs = []
    for mode in ("off", "abort"):
        collector.set_gate(cascade, mode)
        runs.append(list(collector.play(draw_episodes(collector.config, visits), in_order=True)))
    (whole_wins, whole_tokens), (wins, tokens) = (
        (sum(bool(episode.success) for episode in run), sum(episode.generated_tokens for episode in run))
        for run in runs
    )
    return wins / whole_wins, 1 - tokens / whole_tokens


def test_the_cascade_clearly_beats_the_turn_cap(collector, folder, summary):
    simple = max(
        summary[f"heldout/{name}/saved_fraction"] for name in ("turn_cap", "error_count", "behaviour")
    )
    assert summary["heldout/saved_fraction"] > simple + 0.25
    recall, saved = paired(collector, folder / "cascade.json", range(1000, 1400))
    assert recall > 0.85
    assert saved > summary["heldout/turn_cap/saved_fraction"] + 0.25
    # These are the episodes of the run's last collection, so its estimates can be held to the truth.
    assert summary["saved/fraction_estimated"] == pytest.approx(saved, abs=0.06)
    assert summary["recall/estimated_low"] <= recall <= summary["recall/estimated_high"]


def test_with_activations_shuffled_between_episodes_it_does_not(folder, summary):
    source = read_run(folder)
    rows = source.data.rows
    order = np.arange(len(rows))
    for turn in np.unique(rows.turn):
        order[rows.turn == turn] = np.random.default_rng(turn).permutation(order[rows.turn == turn])
    shuffled = {layer: states[order] for layer, states in rows.activations.items()}
    data = replace(source.data, rows=replace(rows, activations=shuffled))
    # Aborting at random saves about as large a share of the tokens as it loses of the successes.
    blind = calibrate_source(replace(source, data=data)).rows["combined"].heldout
    assert blind.saved_fraction < 1 - blind.recall_interval[0]
    assert blind.saved_fraction < summary["heldout/combined/saved_fraction"] / 3


def test_live_aborts_on_another_episode_s_activation_lose_the_successes(config, folder):
    cascade = Cascade.load(folder / "cascade.json").model_copy(update={"conditions": {}})
    with Collector(load_config(config, ["env.kwargs.shuffled=true"])) as collector:
        recall, _ = paired(collector, cascade, range(2000, 2200))
    assert recall < 0.6


def test_live_scores_and_flags_equal_the_offline_replay(collector, config, folder):
    cascade = Cascade.load(folder / "cascade.json")
    table, flags, _ = replay(read_labelled(folder).examples[:100], Policy.of(cascade))
    collector.set_gate(cascade, "shadow")
    agreed = 0
    for row, episode in enumerate(collector.play(draw_episodes(config, range(100)), in_order=True)):
        assert episode.stop_reason != StopReason.ABORTED
        same_scores = episode.scores == pytest.approx(
            table.scores[row, table.decisions[row]].tolist(), abs=1e-4
        )
        agreed += same_scores and episode.flag_round == (
            flags[row].argmax() + 1 if flags[row].any() else None
        )
    assert (
        agreed >= 97
    )  # rounding that depends on the batch can tip a sampled token, or a score on the threshold


def test_episodes_play_on_when_the_gate_dies(runtime, config, folder):
    with Collector(load_config(config, [f"runtime={runtime}"]), folder / "cascade.json") as collector:
        assert any(episode.flag_round for episode in collector.play(draw_episodes(config, range(20))))
        collector.pool.scorers[0].kill()
        collector.reset_metrics()
        episodes = list(collector.play(draw_episodes(config, range(100))))
        assert all(episode.success is not None for episode in episodes[-50:])
        assert collector.metrics()["gate/unanswered"] > 100


def test_the_folder_holds_the_last_collection_alone(config, folder, summary):
    gated, labelled = list(read_episodes(folder)), list(read_episodes(folder / "labelled"))
    assert sorted(episode.spec.visit for episode in labelled + gated) == list(range(1400))
    assert {episode.spec.phase for episode in gated} == {"gated"}
    assert load_config(read_manifest(folder).config) == config
    aborted = [episode for episode in gated if episode.stop_reason == StopReason.ABORTED]
    assert {(episode.reward, episode.success, episode.audit_probability) for episode in aborted} == {
        (None, None, 0.1)
    }
    assert summary["episodes/total"] == len(gated) == 400
    assert (
        summary["episodes/aborted"]
        == len(aborted)
        == sum(v for k, v in summary.items() if k.startswith("aborts/"))
    )
    assert summary["tokens/generated"] == sum(episode.generated_tokens for episode in gated)


def test_wandb_gets_what_the_jsonl_gets_and_the_cascade(folder, summary):
    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    records, points = list(wandb_records(path)), wandb_points(folder)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [{key: value for key, value in point.items() if key[0] != "_"} for point in points] == lines
    assert lines[-1] == summary
    assert "labelled/tokens/generated" in lines[0]
    artifacts = [record.artifact for record in records if record.HasField("artifact")]
    files = {artifact.type: [entry.path for entry in artifact.manifest.contents] for artifact in artifacts}
    assert files == {"cascade": ["cascade.json"], "report": ["report.html"]}
    assert len(list(path.parent.glob("files/media/images/**/*.png"))) == 2


def test_the_report_advises_aborts_and_shows_some(folder):
    page = (folder / "report.html").read_text()
    for words in ("Turn aborts on", "--cascade cascade.json", "Aborted episodes", "Retry rate"):
        assert words in page
    aucs = pd.read_csv(folder / "evaluation" / "auc.csv").set_index(["scorer", "round"]).pooled
    assert aucs["default"].max() > 0.9
    assert aucs[f"layer {scorer_of(Cascade.load(folder / 'cascade.json')).layer}"].max() > 0.9
    assert aucs["behaviour", 1] < 0.7


def test_a_judge_scores_live_as_it_did_offline_and_is_charged_for(collector, config, tiny_model, tmp_path):
    config = load_config(config, ["calibration.recall=0.7", "episodes=80", "wandb.mode=disabled"])
    pipeline.collect(config, tmp_path / "run")
    path = tmp_path / "cascade.json"
    shown = invoke("calibrate", tmp_path / "run", "--judge", tiny_model, "--out", path)
    # The judge is the policy's own model, and reads about as many tokens.
    assert 10 < float(re.search(r"judge itself adds an estimated ([\d.]+)%", shown)[1]) < 300
    cascade = Cascade.load(path)
    judge = TrainedJudge.load(scorer_of(cascade).judge)
    examples = []
    for episode in read_labelled(tmp_path / "run").episodes[:40]:
        example = episode.example()
        logits, _ = judge.read(judge.render(episode.gate_messages()), episode.calls)
        for checkpoint, logit in zip(example.checkpoints, logits, strict=True):
            checkpoint.signals[OWN_SIGNAL + "judge"] = logit
        examples.append(example)
    offline = replay(examples, Policy.of(cascade)).table

    collector.set_gate(cascade, "shadow")
    collector.reset_metrics()
    episodes = collector.play(draw_episodes(config, range(40)), in_order=True)
    agreed = [
        episode.scores == pytest.approx(offline.scores[row, offline.decisions[row]].tolist(), abs=0.03)
        for row, episode in enumerate(episodes)
    ]
    assert sum(agreed) >= 38
    metrics = collector.metrics()
    assert metrics["observer/tokens"] > metrics["tokens/generated"]
    assert metrics["observer/gpu_seconds"] > 0


def test_an_observer_aborts_as_the_tap_does_and_its_cost_is_taken_off(collector, config, folder):
    collector.set_gate(folder / "cascade.json", "abort")
    tapped = list(collector.play(draw_episodes(config, range(200)), in_order=True))
    with Collector(
        load_config(config, ["engine.activations=observer"]), folder / "cascade.json"
    ) as observing:
        observed = list(observing.play(draw_episodes(config, range(200)), in_order=True))
        metrics = observing.metrics()
        observing.update_weights(config.model.name)
        assert (metrics["gate/guarantee_expired"], observing.metrics()["gate/guarantee_expired"]) == (0, 1)
    assert sum(a.flag_round == b.flag_round for a, b in zip(tapped, observed, strict=True)) >= 195
    assert metrics["observer/tokens"] > metrics["tokens/generated"]
    spent, observer = metrics["time/gpu_seconds"], metrics["observer/gpu_seconds"]
    assert 0 < observer < spent
    gross = metrics["saved/gpu_seconds_estimated"] + observer
    assert gross > 0
    assert metrics["saved/net_fraction_estimated"] < metrics["saved/fraction_estimated"]
    assert 0 < metrics["gate/latency_p50_seconds"] <= metrics["gate/latency_p99_seconds"]


def test_its_cascade_can_be_certified_on_a_shadow_run(config, folder, tmp_path):
    cascade = Cascade.load(folder / "cascade.json")
    assert "probe" in scorer_of(cascade).combined.inputs
    tasks = f"env.tasks={[f'new {number}' for number in range(150)]}"
    shadow = load_config(config, [tasks, "seed=1", "gate.mode=shadow", "episodes=150", "wandb.mode=disabled"])
    pipeline.collect(shadow, tmp_path / "shadow", folder / "cascade.json")
    table = read_shadowed(tmp_path / "shadow", cascade)
    flagged = [episode for episode in read_episodes(tmp_path / "shadow") if episode.flag_round]
    assert cascade.replay(table).aborted == len(flagged)
    assert cascade.replay(table).saved_fraction > 0.4
    assert cascade.certify(table).lower_bound > 0.7


def test_paper_uses_the_published_stack_and_both_counts_are_shown(folder, tmp_path):
    invoke("calibrate", folder, "--method", "paper", "--out", tmp_path / "c.json")
    scorer = scorer_of(Cascade.load(tmp_path / "c.json"))
    assert (scorer.stack, scorer.features) == (
        True,
        ("logprob", "reply_tokens", "context_tokens", "errors"),
    )
    invoke("evaluate", folder, "--splits", 1, "--out", tmp_path / "out")
    assert "Ruan et al., as published" in (tmp_path / "out" / "report.html").read_text()
    row = (
        pd.read_csv(tmp_path / "out" / "results.csv")
        .set_index(["scorer", "rule", "target"])
        .loc["published", "paper", 0.9]
    )
    assert row.saved_as_published > row.saved > 0.3
    assert "Every success that was lost" in (tmp_path / "out" / "report.html").read_text()


def test_show_explains_a_live_abort_and_scores_a_labelled_episode(folder):
    aborted = next(each for each in read_episodes(folder) if each.stop_reason == StopReason.ABORTED)
    shown = invoke("show", folder, aborted.spec.visit)
    assert f"failure score {aborted.scores[-1]:.2f}" in shown
    assert f"The gate stopped it after turn {aborted.flag_round}" in shown
    assert "Turn 1, failure score" in invoke("show", folder / "labelled", "00000003-000")
