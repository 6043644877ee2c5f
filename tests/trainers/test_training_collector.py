"""The online gate in both runtimes, where only the activation reveals the outcome."""

import itertools
import re
import runpy
import time
from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import pytest
import torch

from doomcut.rollout import EpisodeSpec, StopReason, Turn, TurnStatus, load_config
from doomcut.rollout.gating import files
from doomcut.rollout.gating.background import refit_in_background
from doomcut.rollout.gating.dataset import decisions_of
from doomcut.rollout.gating.draws import audit_draw
from doomcut.rollout.runtime.recovery import Supervisor
from doomcut.rollout.storage.records import from_parquet, to_parquet
from doomcut.rollout.trainers import TrainingCollector, config_gate, make_batch
from doomcut.rollout.trainers.clipping import ClipWatch
from doomcut.rollout.trainers.config_gate import close_step, gate_from_config
from support import REPOSITORY
from support.envs import cue_config, cue_wins
from support.episodes import make_episode
from support.gates import settle

TASKS = [f"task {number}" for number in range(64)]


@pytest.fixture(scope="module", autouse=True)
def refits_end_before_the_next_batch():
    """On Ray they still run in a process of their own, but no figure depends on how long they take."""

    def refit_and_wait(*fit):
        running = refit_in_background(*fit)
        wait([running])
        return running

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config_gate, "refit_in_background", refit_and_wait)
        yield


@pytest.fixture(scope="module")
def config(tiny_model, runtime):
    return load_config(cue_config(tiny_model, runtime), ["training.max_staleness=1"])


@pytest.fixture(scope="module")
def collector(config):
    with TrainingCollector(config) as collector:
        yield collector


def episodes_of(groups):
    return [episode for group in groups for episode in group.episodes]


@pytest.fixture(scope="module")
def history(collector):
    batches, deadline = [], time.monotonic() + 300
    while collector.gate.accounts.aborted < 120 and time.monotonic() < deadline:
        batches.append((episodes_of(collector.collect(TASKS, size=2)), collector.metrics()))
    return batches


def test_it_starts_in_shadow_and_comes_to_abort_within_its_budget(history):
    assert {episode.spec.rule for episode in history[0][0]} == {None}
    kept = lost = 0
    for episodes, metrics in history:
        aborted = [episode for episode in episodes if episode.stop_reason == StopReason.ABORTED]
        kept += sum(bool(episode.success) for episode in episodes)
        lost += sum(cue_wins(episode) for episode in aborted)
        assert len(aborted) <= metrics["gate/aborts_allowed"]
        assert kept / (kept + lost) >= metrics["total/recall_bound"] >= 0.7
        assert metrics.keys() == history[0][1].keys()
    assert metrics["total/aborted"] >= 120
    assert lost < 0.3 * metrics["total/aborted"]
    assert metrics["total/saved_tokens_estimated_low"] > 0
    assert metrics["total/saved_gpu_seconds_estimated"] > 0


def test_audit_weights_recover_the_rewards_that_aborts_hid(history):
    episodes = [episode for batch, _ in history for episode in batch]
    batch = make_batch(episodes)
    truth = np.mean(list(map(cue_wins, episodes))) + 0.025
    assert batch.estimated_rewards.mean() == pytest.approx(truth, abs=0.05)
    assert batch.audit_weights[batch.flagged].mean() == pytest.approx(1, abs=0.35)


def test_a_batch_has_the_scale_of_the_batches_before_it(tiny_model):
    with TrainingCollector(cue_config(tiny_model)) as collector:
        first = make_batch(collector.collect(TASKS[:8], 4))
        second = make_batch(collector.collect(TASKS[:8], 4))
    assert first.scale.loss_tokens(32) == pytest.approx(first.loss_mask.sum(), rel=0.02)
    assert second.scale == pytest.approx(first.scale)
    assert second.scale != pytest.approx(collector.gate.scale())


def test_bare_episodes_with_aborts_have_no_scale(collector, history):
    groups = collector.collect(TASKS[:32], 2)
    assert make_batch(groups).scale.group_std > 0
    with pytest.raises(ValueError, match="Give make_batch the groups"):
        _ = make_batch(episodes_of(groups)).scale


def test_validation_is_never_gated_or_counted(collector, history):
    before = collector.gate.metrics()
    episodes = episodes_of(collector.validate(TASKS))
    assert all(episode.success == cue_wins(episode) and not episode.scores for episode in episodes)
    assert collector.gate.metrics() == before
    with pytest.raises(ValueError, match="validation"):
        close_step(collector.gate, None, episodes, collector.config)


def test_batches_run_ahead_within_the_staleness(collector, history, tiny_model):
    collector.submit(TASKS[:8], 2)
    collector.submit(TASKS[8:12], 2)
    with pytest.raises(RuntimeError, match="max_staleness is 1"):
        collector.submit(TASKS, 2)
    assert [group.task for group in collector.take()] == TASKS[:8]
    assert [group.task for group in collector.validate(TASKS[20:22])] == TASKS[20:22]
    collector.update_weights(tiny_model)
    assert [group.task for group in collector.take()] == TASKS[8:12]
    assert collector.metrics()["weights/staleness"] == 1
    with pytest.raises(RuntimeError, match="no batch has been submitted"):
        collector.take()


def test_a_restored_gate_aborts_from_its_first_batch(collector, config, history, tmp_path):
    collector.save(tmp_path)
    with TrainingCollector(load_config(config, ["training.max_staleness=0", "training.sleep=true"])) as other:
        other.load(tmp_path)
        assert other.gate.snapshot().budget.model_dump() == collector.gate.snapshot().budget.model_dump()
        for _ in range(2):
            episodes = episodes_of(other.collect(TASKS, size=1))
            assert other.asleep
            assert min(episode.spec.visit for episode in episodes) >= collector.next_visit
            assert any(episode.stop_reason == StopReason.ABORTED for episode in episodes)
    with pytest.raises(ValueError, match=r"the recall is 0\.95, but was 0\.7"):
        TrainingCollector(load_config(config, ["calibration.recall=0.95"])).load(tmp_path)


def test_a_trainer_s_own_rewards_decide_what_is_a_success(tiny_model):
    with TrainingCollector(cue_config(tiny_model)) as collector:
        with pytest.raises(RuntimeError, match="no batch waits"):
            collector.set_rewards([])
        collector.submit(TASKS[:2], 2)
        collector.take(rewards_follow=True)
        for wrong, message in (([1.0], "4 episodes, but got 1"), ([np.nan] * 4, "finite")):
            with pytest.raises(ValueError, match=message):
                collector.set_rewards(wrong)
        collector.submit(TASKS[:2], 2)
        with pytest.raises(RuntimeError, match="still waits"):
            collector.take()
        collector.set_rewards([5, 1, 2, -4])
        metrics = collector.metrics()
        assert (metrics["total/succeeded"], metrics["reward/mean_estimated"]) == (3, 1)


def test_the_adjusted_accuracy_follows_the_weighted_success_rate(history):
    for _, metrics in history:
        if metrics["episodes/aborted"] and metrics["tax/adjusted_accuracy_estimated"] is None:
            continue  # the batch has no audit
        kept = 1 - metrics["tax/execution"]
        assert metrics["tax/adjusted_accuracy_estimated"] == pytest.approx(
            metrics["success/rate_estimated"] * kept
        )


def test_groups_and_play_go_through_the_gate(collector, history):
    before = collector.metrics()["total/episodes"]
    groups = list(collector.groups(TASKS * 2, size=3))
    assert [(group.task, len({e.spec.rule for e in group.episodes})) for group in groups] == [
        (t, 1) for t in TASKS * 2
    ]
    specs = [EpisodeSpec(task, visit) for visit, task in enumerate(TASKS, collector.next_visit)]
    for episodes in (episodes_of(groups), list(collector.play(specs))):
        assert all(episode.scores for episode in episodes)
        assert StopReason.ABORTED in [episode.stop_reason for episode in episodes]
    assert collector.metrics()["total/episodes"] == before + 7 * len(TASKS)


def test_freed_slots_are_refilled_with_whole_groups(collector, history):
    before, spare = collector.metrics()["total/episodes"], [f"task {n}" for n in range(63, 31, -1)]
    wanted = collector.gate.metrics()["groups/wanted"]
    groups = collector.collect(TASKS[:32], 2, refill=spare)
    assert collector.gate.metrics()["groups/wanted"] == wanted + 32  # spares may never start
    aborts = sum(episode.stop_reason == StopReason.ABORTED for episode in episodes_of(groups[:32]))
    assert aborts >= 2
    assert [(group.task, len(group.episodes)) for group in groups] == [
        (t, 2) for t in TASKS[:32] + spare[: aborts // 2]
    ]
    assert len({group.id for group in groups}) == len(groups)
    assert collector.metrics()["total/episodes"] == before + 2 * len(groups)
    earlier = [EpisodeSpec(task, visit) for visit, task in enumerate(TASKS)]
    assert [episode.spec.visit for episode in collector.play(earlier)] == list(range(64))
    assert [group.task for group in collector.collect(TASKS[:32], 2)] == TASKS[:32]


def test_a_batch_with_aborts_and_no_audit_still_has_figures_to_print(tiny_model):
    flag = {"flag_turn": 1, "audit_probability": 0.1, "predicted_reward": 0.2}
    steps = [Turn(3, [-0.5], 3, "go", "", TurnStatus.OK, 0.0)]
    episodes = [
        make_episode(EpisodeSpec("a", 0, 0), StopReason.SUCCEEDED, 1.0, True, steps),
        make_episode(EpisodeSpec("a", 0, 1), StopReason.ABORTED, steps=steps, **flag),
    ]
    config = load_config(cue_config(tiny_model))
    gate = gate_from_config(config)
    metrics = close_step(gate, gate.open_batch(2), episodes, config)
    assert metrics["reward/mean_estimated"] == pytest.approx(0.6)
    assert metrics["success/rate_estimated"] == 0.5
    assert metrics["total/saved_fraction_estimated"] == metrics["total/saved_tokens_estimated"] == 0


def test_the_metrics_say_whether_it_pays(history):
    metrics = history[-1][1]
    assert 0 < metrics["payoff/token_ratio_estimated"] < 1
    assert (
        metrics["payoff/net_gain_estimated"] < 1
    )  # a group's rewards hardly differ, so audits add most noise
    assert metrics["payoff/gate_seconds"] > 0 < metrics["verdict/tokens_saved_estimated"]
    assert metrics["verdict/variance_added_estimated"] > 0
    saved = sum(each["payoff/tokens_saved_estimated"] for _, each in history)
    assert saved == pytest.approx(metrics["total/saved_tokens_estimated"])


def resume_with_a_large_budget(collector, state, folder):
    state.budget.successes += 10**5
    files.save(state, folder)
    collector.load(folder)


def test_audits_start_first_only_while_the_budget_cannot_run_out(collector, history, monkeypatch, tmp_path):
    monkeypatch.setattr(collector, "config", load_config(collector.config, ["training.max_staleness=0"]))
    started = []
    run = Supervisor.run

    def run_and_note(supervisor, link, spec):
        started.append(spec)
        return run(supervisor, link, spec)

    monkeypatch.setattr(Supervisor, "run", run_and_note)
    assert [episode.spec for episode in episodes_of(collector.collect(TASKS, 4))] == started

    started.clear()
    resume_with_a_large_budget(collector, collector.gate.snapshot(), tmp_path)
    specs = [episode.spec for episode in episodes_of(collector.collect(TASKS, 4))]
    assert started != specs == sorted(started, key=lambda spec: spec.episode_id)
    assert max(audit_draw(spec.seed, spec.task, spec.visit, spec.sample) for spec in started[:60]) < 0.4


def test_a_settled_task_gives_most_of_its_places_to_others(tiny_model):
    with TrainingCollector(cue_config(tiny_model)) as collector:
        collector.gate = settle(collector.gate, ["task 0"])
        groups = collector.collect(["task 0", "task 1"] * 40, 2)
        metrics = collector.metrics()
        validated = collector.validate(["task 0"] * 5)
    tasks = [group.task for group in groups]
    assert (len(groups), set(tasks[1::2])) == (80, {"task 1"})
    assert 0 < tasks.count("task 0") < 25
    assert metrics["total/groups_passed_over"] >= 40 - tasks.count("task 0")
    assert [(group.task, group.episodes[0].outcome.group_weight) for group in validated] == [
        ("task 0", 1)
    ] * 5

    batch = make_batch(groups)
    weights = np.where(np.repeat(tasks, 2) == "task 0", 1 / collector.config.gate.audit_probability, 1)
    assert batch.token_weights.max(axis=1) == pytest.approx(weights)
    assert metrics["reward/mean_estimated"] == pytest.approx(np.average(batch.rewards, weights=weights))
    stored = from_parquet(to_parquet(episodes_of(groups)))
    assert [episode.outcome.group_weight for episode in stored] == pytest.approx(weights)


def test_a_clip_that_acts_on_most_steps_is_warned_of_once(caplog):
    aborting = {"gate/audit_probability": 0.1, "episodes/aborted": 5}
    for norm, metrics, warnings in (
        (0.5, aborting, 0),
        (3, aborting | {"episodes/aborted": 0}, 0),
        (3, aborting, 1),
    ):
        watch = ClipWatch("max_grad_norm", 1.0)
        for _ in range(30):
            watch.see(norm, metrics)
        assert caplog.text.count("max_grad_norm=1 clips most steps") == warnings


def test_once_a_refit_has_chosen_a_layer_no_other_is_shipped(config):
    with TrainingCollector(
        load_config(config, ["training.window=64", "training.refit_every=64", "limits.reply_tokens=4"])
    ) as collector:
        layers = []
        while len(layers) < 40 and [key for key, _ in itertools.groupby(layers)] != [2, 1, 2]:
            layers += {len(episode.layers) for episode in episodes_of(collector.collect(TASKS, 1))}
    assert [key for key, _ in itertools.groupby(layers)] == [2, 1, 2]


def test_no_layer_is_recorded_while_hidden_states_tell_nothing(config):
    settings = ["training.window=64", "training.refit_every=64", "limits.reply_tokens=4", "gate.mode=shadow"]
    rng = np.random.default_rng(0)
    layers = []
    with TrainingCollector(load_config(config, settings)) as collector:
        for _ in range(8):
            collector.submit(TASKS, 1)
            episodes = episodes_of(collector.take(rewards_follow=True))
            collector.set_rewards(rng.integers(2, size=len(episodes)))
            layers += {len(episode.layers) for episode in episodes}
    assert [key for key, _ in itertools.groupby(layers)][:3] == [2, 0, 2]


def test_the_gate_learns_the_same_from_what_its_session_read_as_from_the_record(collector, history):
    finished = [each for each in episodes_of(collector.collect(TASKS, 1)) if each.reward is not None]
    assert finished and all(episode.checkpoints for episode in finished)
    for episode in finished:
        carried = episode.example().checkpoints
        read_again = decisions_of(replace(episode, checkpoints=None).example())
        for first, second in zip(carried, read_again, strict=True):
            assert (first.signals, first.text[:4]) == (second.signals, second.text[:4])
            np.testing.assert_equal(first.activations, second.activations)
            assert tuple(first.activations) == episode.layers


def test_without_its_scorer_a_batch_runs_on(collector, history):
    collector.pool.scorers[0].kill()
    assert all(episode.success is not None for episode in episodes_of(collector.collect(TASKS[:16], 1)))


def test_the_ppo_example(config, capsys):
    runpy.run_path(REPOSITORY / "examples" / "ppo.py")["train"](config, steps=2)
    assert re.search(r"step 2: reward 0\..*gap 0\.0000", capsys.readouterr().out)


def test_a_gap_to_the_trainer_is_logged_and_warned_of_as_it_doubles(collector, caplog):
    batch = make_batch(collector.collect(TASKS[:2], size=2))
    assert collector.metrics()["sampler/logprob_gap"] is None
    warnings = []
    for gap in (0.01, 0.1, 0.15, 0.3, np.nan, np.nan):
        trained = torch.tensor(np.where(batch.loss_mask, batch.logprobs - gap, 9), requires_grad=True)
        found = collector.compare_logprobs(batch, trained)
        assert collector.metrics()["sampler/logprob_gap"] == pytest.approx(gap, abs=1e-5, nan_ok=True)
        assert found["sampler/logprob_gap_max"] == pytest.approx(gap, abs=1e-5, nan_ok=True)
        warnings.append(caplog.text.count("differ from the trainer's"))
    assert warnings == [0, 1, 1, 2, 3, 3]
    with pytest.raises(ValueError, match="have the shape"):
        collector.compare_logprobs(batch, batch.logprobs[:, 1:])
