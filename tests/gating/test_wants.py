"""`Gate.wants` passes over the groups of tasks that teach little, and weights those that do run."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import doomcut
from doomcut import Gate
from doomcut.rollout.gating import answers
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.outcome import pool_rewards
from doomcut.rollout.gating.session import warn_once
from doomcut.rollout.trainers.task_picker import Offer, TaskPicker
from support.gates import flags_from, turn

POOL = {f"{kind} {number}": chance for kind, chance in [("lost", 0), ("open", 0.5)] for number in range(6)}
POOL |= {"won 0": 1, "won 1": 1}
LATER = 10**6


def run_episode(session, reward, wins):
    """A failure is longer than a success, and errs from its second turn on."""
    messages = turn()
    for _ in range(1 if wins else 4):
        if session.check(messages).stop:
            return session.finish(None)
        messages += turn(answer="ok" if wins else "Error")
    return session.finish(reward, messages)


def run_pass(gate, rng, pool=POOL, reward_of=lambda task, wins: float(wins)):
    """Offer each task once. Return the outcomes of each group that ran, with its would-be successes."""
    groups = []
    for task, chance in pool.items():
        [visit] = gate.take_visits(1)
        if gate.wants(task, visit):
            wins = rng.random(8) < chance
            outcomes = [run_episode(gate.start(task, visit), reward_of(task, won), won) for won in wins]
            groups.append((outcomes, wins.sum()))
    return groups


@cache
def taught_state():
    gate = Gate(seed=0, spawn=inline)
    rng = np.random.default_rng(0)
    for _ in range(12):
        run_pass(gate, rng)
    return gate.snapshot()


def taught(**settings):
    return Gate.load(taught_state(), spawn=inline, **settings)


def wanted_visits(gate, task, visits=400):
    return [visit for visit in range(LATER, LATER + visits) if gate.wants(task, visit)]


def weight_of(gate, task, visit):
    return gate.start(task, visit).finish(None).group_weight


@pytest.mark.parametrize("task", ["lost 0", "won 0"])
def test_a_settled_task_runs_seldom_and_its_weight_is_one_over_how_often(task):
    gate = taught()
    wanted = wanted_visits(gate, task, visits=4000)
    [weight] = {weight_of(gate, task, visit) for visit in wanted[:20]}
    assert 2 < weight <= 10
    assert weight * len(wanted) / 4000 == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("task", ["open 0", "never seen"])
def test_a_task_that_teaches_or_is_new_always_runs(task):
    gate = taught()
    assert len(wanted_visits(gate, task)) == 400
    assert weight_of(gate, task, LATER) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: taught(mode="shadow"),
        lambda: taught(mode="off"),
        lambda: taught(choose_tasks=False),
        lambda: Gate(audit_probability=1),
        lambda: flags_from(2),
        lambda: Gate(aim="collection"),
    ],
)
def test_some_gates_want_everything(make):
    gate = make()
    assert len(wanted_visits(gate, "lost 0")) == 400
    assert all(gate.wants("lost 0", visit) for visit in range(taught_state().next_visit))


@pytest.mark.parametrize("reward", [0.0, 0.1, 1.0, 1e20])
def test_where_all_rewards_are_equal_no_task_is_better_than_another(reward):
    gate = Gate(spawn=inline)
    rng = np.random.default_rng(0)
    for _ in range(3):
        assert len(run_pass(gate, rng, reward_of=lambda *_: reward)) == len(POOL)


def test_rewards_that_never_reach_success_are_chosen_by_their_spread():
    gate = Gate(seed=0, spawn=inline)
    rng = np.random.default_rng(0)

    def rubric(task, _wins):
        return rng.uniform(0.1, 0.7) if task.startswith("open") else 0.4

    for _ in range(6):
        run_pass(gate, rng, reward_of=rubric)
    assert len(wanted_visits(gate, "open 0")) > 350
    assert len(wanted_visits(gate, "lost 0")) < 200


def test_rewards_alone_are_enough_to_choose_by():
    gate = Gate(seed=0, spawn=inline)
    for visit, task in enumerate(["lost", "open"] * 10):
        for sample in range(8):
            gate.start(task, visit).finish(float(task == "open" and sample % 2))
    assert len(wanted_visits(gate, "open")) == 400
    assert len(wanted_visits(gate, "lost")) < 200


def test_one_huge_penalty_does_not_stop_the_other_tasks_from_running():
    gate = taught()
    rng = np.random.default_rng(0)
    gate.start("open 0", gate.next_visit).finish(-1000, turn())
    for _ in range(6):
        run_pass(gate, rng)
    assert len(wanted_visits(gate, "open 1")) > 300


def test_visits_that_start_again_are_named_and_the_old_history_still_fades(caplog):
    gate = taught()
    warn_once.cache_clear()
    for visit in range(LATER, LATER + 3):
        for _ in range(8):
            gate.start("late", visit).finish(0, turn())
    assert gate.take_visits(1)[0] > LATER + 2
    assert gate.wants("open 0", 2 * LATER)
    assert "is used again" not in caplog.text
    gate.wants("late", 0)
    assert "is used again" in caplog.text
    for visit in range(20):
        for _ in range(8):
            gate.start("late", visit).finish(1, turn())
    past = gate.snapshot().history.of("late")
    assert past.reward / past.rewarded > 0.95


def test_a_loop_that_never_asks_has_no_weights():
    gate = taught()
    assert {weight_of(gate, "lost 0", visit) for visit in range(LATER, LATER + 20)} == {1}


def test_an_answer_and_its_weight_outlast_new_history_and_a_save(tmp_path):
    gate = taught()
    wanted = wanted_visits(gate, "lost 0", visits=40)
    weight = weight_of(gate, "lost 0", wanted[0])
    for _ in range(3):
        run_pass(gate, np.random.default_rng(0), {"lost 0": 0.5} | {"open 0": 0.5})
        for number in range(8):
            run_episode(gate.start("lost 0", gate.next_visit), float(number % 2), number % 2)
    assert all(gate.wants("lost 0", visit) for visit in range(2 * LATER, 2 * LATER + 5))
    passed_over = gate.metrics()["groups/passed_over"]
    gate.save(tmp_path)
    for each in (gate, Gate.load(tmp_path)):
        assert wanted_visits(each, "lost 0", visits=40) == wanted
        assert weight_of(each, "lost 0", wanted[-1]) == weight
        assert each.metrics()["groups/passed_over"] == passed_over


def test_only_the_latest_answers_are_kept(monkeypatch):
    monkeypatch.setattr(answers, "MOST_ANSWERS", 2)
    kept = answers.Answers()
    for task, visit in [("a", 0), ("b", 1), ("b", 2), ("c", 3)]:
        kept.add(task, visit, weight=2.0 + visit)
    assert [kept.of("a", 0), kept.of("b", 1), kept.of("b", 2), kept.of("c", 3)] == [None, None, 4, 5]


def test_a_group_that_runs_after_a_no_adds_nothing_to_the_gradient(caplog):
    gate = taught()
    warn_once.cache_clear()
    visit = next(visit for visit in range(LATER, 2 * LATER) if not gate.wants("won 0", visit))
    outcomes = [run_episode(gate.start("won 0", visit), reward, wins=True) for reward in (1, 0)]
    assert doomcut.advantages(outcomes) == [[0, 0], [0, 0]]
    assert [outcome.reward for outcome in outcomes] == [1, 0]
    assert "after `wants` had said no" in caplog.text


def test_start_needs_the_visit_that_was_asked_about():
    gate = Gate()
    assert gate.wants("task", 3)
    assert gate.wants("another", 4)
    with pytest.raises(ValueError, match="the visit that you gave to `wants`"):
        gate.start("task")


def test_the_parts_of_a_batch_carry_the_weights_of_earlier_answers_and_refuse_later_ones():
    gate = taught()
    early = wanted_visits(gate, "won 0", visits=40)[0]
    batch = gate.open_batch(2)
    part = pickle.loads(pickle.dumps(batch.part(0, 1, tasks=["won 0"])))
    late = next(visit for visit in range(2 * LATER, 3 * LATER) if gate.wants("won 0", visit))
    sessions = [part.start("won 0", visit, 0) for visit in (early, late)]
    outcomes = [run_episode(session, 1, wins=True) for session in sessions]
    assert outcomes[0].group_weight == weight_of(gate, "won 0", early) > 1
    with pytest.raises(ValueError, match="Ask `wants` about every group before"):
        gate.close_batch(batch, [session.example() for session in sessions])
    gate.close_batch(batch, [sessions[0].example()])


def test_a_task_that_becomes_solvable_is_found_again_and_the_recall_holds():
    gate = taught()
    rng = np.random.default_rng(1)
    kept = gate.metrics()["episodes/succeeded"]
    would_be = kept
    changed = POOL | {task: 0.5 for task in POOL if task.startswith("lost")}
    for _ in range(25):
        for outcomes, wins in run_pass(gate, rng, changed):
            kept += sum(bool(outcome.success) for outcome in outcomes)
            would_be += wins
            assert kept >= 0.9 * would_be
            assert all(max(outcome.turn_weights) <= 10 + 1e-9 for outcome in outcomes)
    assert all(len(wanted_visits(gate, task)) > 300 for task in POOL if task.startswith("lost"))
    assert len(wanted_visits(gate, "won 0")) < 150


def test_the_metrics_are_for_all_the_tasks_that_were_offered():
    gate = Gate(seed=0, spawn=inline)
    rng = np.random.default_rng(0)
    pool = {f"won {number}": 1 for number in range(9)} | {f"open {number}": 0.3 for number in range(3)}
    groups = [outcomes for _ in range(60) for outcomes, _ in run_pass(gate, rng, pool)]
    outcomes = [outcome for group in groups for outcome in group]
    truth = np.mean(list(pool.values()))
    metrics = gate.metrics()
    assert np.mean([outcome.estimated_reward for outcome in outcomes]) < truth - 0.2
    assert np.mean(pool_rewards(outcomes)) == pytest.approx(truth, abs=0.05)
    assert metrics["reward/mean_estimated"] == pytest.approx(truth, abs=0.05)
    assert metrics["success/rate_estimated_low"] < truth < metrics["success/rate_estimated_high"]
    assert (metrics["groups/wanted"], metrics["groups/passed_over"]) == (len(groups), 720 - len(groups))
    won_tokens = 8 * next(outcome.tokens for outcome in outcomes if outcome.success)
    saved = won_tokens * metrics["groups/passed_over"]
    assert metrics["groups/passed_over_tokens_estimated"] == pytest.approx(saved, rel=0.3)
    assert metrics["payoff/choice_gain_estimated"] > 1.3
    parts = [metrics[f"payoff/{part}_gain_estimated"] for part in ("choice", "abort", "baseline")]
    assert np.prod(parts) == pytest.approx(metrics["payoff/net_gain_estimated"])


def test_pool_rewards_leave_errors_out_and_equal_weights_alone():
    won = doomcut.Outcome(task="", turns=1, reward=1.0, success=True)
    lost = replace(won, reward=0.0, success=False)
    broken = replace(won, reward=None, success=None)
    assert pool_rewards([won, lost]) == [1, 0]
    assert np.nanmean(pool_rewards([replace(won, group_weight=3), lost, broken])) == pytest.approx(0.75)


def test_the_picker_keeps_steps_full_and_every_task_s_weight_in_proportion():
    gate = taught()
    visits = iter(range(LATER, 2 * LATER))
    picker = TaskPicker()
    offers = [Offer(task, row=task) for task in ("lost 0", "open 0", "open 0", "won 0")]
    offers.append(Offer("lost 0", row="ungated", is_gated=False))
    weights = dict.fromkeys((offer.row for offer in offers), 0.0)
    batch = gate.open_batch(1)
    for _ in range(3000):
        picks = picker.fill(offers, gate, lambda: next(visits))
        assert [picks[index].offer for index in (1, 2, 4)] == [offers[index] for index in (1, 2, 4)]
        assert len({pick.visit for pick in picks}) == 5
        for offer, visit in picks:
            weights[offer.row] += batch.setup(offer.task, visit).group_weight
    shares = np.array(list(weights.values())) / sum(weights.values())
    assert shares == pytest.approx([0.2, 0.4, 0.2, 0.2], abs=0.02)
