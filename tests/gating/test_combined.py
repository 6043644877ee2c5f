"""The scorer `combined`: what it reads, what it must not read, and its simple candidates."""

import json
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from doomcut import Gate
from doomcut.calibration.splits import split_samples
from doomcut.calibration.trials import Scored, evaluate
from doomcut.probes.features import MOST_WORDS, TextReader
from doomcut.probes.history import History, Past
from doomcut.probes.prior import Prior
from doomcut.rollout.gating.dataset import dataset_of
from doomcut.rollout.gating.examples import examples_of
from doomcut.rollout.gating.fitting import fit_cascade, fit_scorer, replay
from doomcut.rollout.gating.settings import Settings
from examples.sample_logs import episode
from support.gates import run, transcript, turn, worded


def by_words(seed, count=400):
    rng = np.random.default_rng(seed)
    return [worded(rng, f"{seed} {number}", rng.random() < 0.5) for number in range(count)]


def by_task(seed, passes, tasks=40, **fields):
    """Only the task's name tells the outcome."""
    rng = np.random.default_rng(seed)
    return [
        worded(rng, f"task {n % tasks}", n % tasks % 2, clue=False) | fields for n in range(passes * tasks)
    ]


def test_it_reads_a_word_that_tells_the_outcome():
    rng = np.random.default_rng(0)
    no_clue = [worded(rng, str(number), rng.random() < 0.5, clue=False) for number in range(800)]
    ours = Gate.fit(by_words(0)).replay(by_words(1))
    blind = Gate.fit(no_clue[:400]).replay(no_clue[400:])
    assert ours.recall > 0.8
    assert ours.saved_fraction > 0.3 > 0.15 > blind.saved_fraction


def test_live_verdicts_equal_the_replay_after_a_save_and_name_their_cause(tmp_path):
    Gate.fit(by_words(0)).save(tmp_path)
    gate, logs = Gate.load(tmp_path, audit_probability=0), by_words(1, 60)
    table, flags, causes = replay(examples_of(logs, 1), gate.policy())
    assert 20 < len(causes) < 50
    for row, log in enumerate(logs):
        session = gate.start(log["task"])
        decisions = [session.check(log["messages"][:end]) for end in range(3, 13, 2)]
        assert [each.stop for each in decisions] == np.logical_or.accumulate(flags[row, :5]).tolist()
        assert decisions[0].score == pytest.approx(table.scores[row, 0])
        if not log["reward"] and flags[row].argmax() == 1:
            assert "its wording" in decisions[-1].reason


def test_a_score_reads_nothing_that_comes_later():
    rule, [log] = Gate.fit(by_words(0)).policy(), by_words(1, 1)
    other = log | {"messages": log["messages"][:7] + turn("murky murky", "Error") * 3}
    first, second = replay(examples_of([log, other], 1), rule).table.scores
    assert first[:3].tolist() == second[:3].tolist()
    assert first[3] != second[3]


def test_history_serves_a_pool_and_never_new_tasks():
    pool, new = (Gate.fit(by_task(0, 8), promise=promise) for promise in ("pool", "new_tasks"))
    assert pool.replay(by_task(1, 8)).saved_fraction > 0.38
    assert new.replay(by_task(1, 8)).saved_fraction < 0.2
    session = pool.start("a task that it never saw")
    assert 0.2 < session.check(turn("step 1234", "It is plain, 1234.")).score < 0.8


def test_history_holds_neither_an_episode_s_group_nor_the_other_parts():
    logs = [log | {"group": number // 80} for number, log in enumerate(by_task(0, 6))]
    fit = np.arange(240) < 160
    fitted = fit_scorer(dataset_of(examples_of(logs, 1)), fit, same_tasks=True)
    assert fitted.scorer.combined.history.of("task 0").episodes == 4
    # Each episode saw the other group's two: all successes or all failures, beside the typical episode.
    deviation = 1 / fitted.scorer.combined.scales[fitted.scorer.combined.inputs.index("task_success")]
    assert deviation == pytest.approx(np.log(2.5 / 0.5))
    flipped = logs[:160] + [log | {"reward": 1 - log["reward"]} for log in logs[160:]]
    refitted = fit_scorer(dataset_of(examples_of(flipped, 1)), fit, same_tasks=True)
    assert refitted.scorer.model_dump() == fitted.scorer.model_dump()


def test_one_group_a_task_gives_a_pool_nothing_to_learn():
    gate = Gate.fit(by_task(0, 4, tasks=200, group=7), promise="pool")
    assert gate.replay(by_task(1, 2, tasks=200)).saved_fraction < 0.2


def test_an_online_gate_learns_from_earlier_groups(tmp_path):
    gate = Gate(guarantee="expected", refit_every=160)
    for number, log in enumerate(by_task(0, 20)):
        run(gate, log, visit=number)
    gate.save(tmp_path)
    for each in (gate, Gate.load(tmp_path)):
        scores = [
            each.start(f"task {n}", 10**6).check(turn("step 1234", "It is plain.")).score for n in (0, 1)
        ]
        assert scores[0] > 0.8 > 0.2 > scores[1]
        assert list(each.snapshot().window)[-1].past.episodes > 2


@pytest.mark.parametrize("numbered", [True, False])
def test_an_online_gate_never_reads_the_episode_s_own_group(numbered):
    gate, rng = Gate(mode="shadow"), np.random.default_rng(0)
    for step in range(4):  # the 8 rollouts of a group start 64 episodes apart
        for number in range(512):
            log = worded(rng, f"task {number % 64}", 0, clue=False, turns=1)
            run(gate, log, **({"visit": step} if numbered else {}))
    seen = np.reshape([example.past.episodes for example in gate.snapshot().window], (4, 512))
    assert (seen.max(axis=1) <= [0, 8, 16, 24]).all()
    assert seen[3].min() >= (24 if numbered else 8)


def test_a_slow_group_is_not_shown_the_total_that_it_has_joined():
    history = History()
    for group in range(5):
        history.add("a", group, Past(1))
    assert [history.of("a", group).episodes for group in (0, 1, 2, 3)] == [0, 0, 1.7, 2.7]
    assert history.only(["a", "b"]) == history != history.only(["b"])


def test_old_groups_fade_and_the_number_of_tasks_is_bounded(monkeypatch):
    monkeypatch.setattr("doomcut.probes.history.MOST_TASKS", 2)
    history = History()
    for group in range(0, 500, 5):
        history.add("a", group, Past(1, group >= 400))
    assert history.of("a").successes / history.of("a").episodes > 0.99
    assert History.loads(history.dumps()) == history
    history.add("b", 0, Past(1))
    history.add("c", 0, Past(1))
    assert (history.of("a"), history.of("b")) == (Past(), Past(1))


@pytest.mark.parametrize(("handicap", "ranking"), [(False, "forecast"), (True, "turn_cap")])
def test_a_simple_rule_takes_over_where_it_clearly_leads(monkeypatch, handicap, ranking):
    if handicap:  # the forecast's priority is always highest at the first turn, where nothing is known
        monkeypatch.setattr("doomcut.probes.fit_combined.SPENT_EXPONENT", -100)
    rng = np.random.default_rng(0)
    logs = [worded(rng, str(n), n % 2, turns=4 if n % 2 else 12) for n in range(400)]
    gate = Gate.fit(logs[:200], audit_probability=0)
    chosen = gate.cascade.scorer["combined"]["ranking"]
    assert chosen.replace("token", "turn") == ranking
    assert run(gate, logs[200]).flag_turn == 4 if handicap else run(gate, logs[200]).flag_turn <= 2
    assert gate.replay(logs[200:]).recall > 0.8


def on_later_tasks(logs, tasks, trials):
    """The mean recall and saving of gates that are made from so many random tasks, on all the others."""
    data = dataset_of(examples_of(logs, 1))
    found = []
    for seed in range(trials):
        later = 1 - tasks / len(set(data.table.task))
        split = split_samples(data.table.task, calibrate_share=0, test_share=later, seed=seed)
        cascade, fitted = fit_cascade(data, split, Settings(), method="expected", promise="new_tasks")
        result = cascade.replay(fitted.table.take(split.test))
        found.append((result.recall, result.saved_fraction))
    return np.mean(found, axis=0)


@pytest.mark.parametrize(("episodes", "least_saved"), [(16, 0.2), (32, 0.35)])
def test_a_few_episodes_give_a_gate_that_saves_and_keeps_its_promise(episodes, least_saved):
    rng = np.random.default_rng(0)
    logs = [transcript(rng, str(number)) for number in range(300)]
    recall, saved = on_later_tasks(logs, tasks=episodes, trials=30)
    assert recall >= 0.9
    assert saved > least_saved


def held_out_auc(logs, fit, **changes):
    """How well the scores of all turns tell failures from successes."""
    data = replace(dataset_of(examples_of(logs, 1)), **changes)
    table = fit_scorer(data, fit).table
    episode, turn = (table.decisions & ~fit[:, None]).nonzero()
    return roc_auc_score(~table.success[episode], table.scores[episode, turn])


def test_the_prior_ranks_episodes_before_any_has_succeeded():
    rng = np.random.default_rng(0)
    logs = [transcript(rng, str(number)) for number in range(300)]
    first_failures = np.array([number < 40 and not log["reward"] for number, log in enumerate(logs)])
    assert held_out_auc(logs, first_failures) > 0.8
    assert held_out_auc(logs, first_failures, prior=Prior()) < 0.7


def test_a_job_s_own_episodes_overrule_the_prior():
    rng = np.random.default_rng(0)
    logs = [transcript(rng, str(number), rewards=(1, 0)) for number in range(400)]  # errors mean success
    assert held_out_auc(logs, np.arange(400) < 200) > 0.9


def test_out_of_fold_scores_do_not_run_against_rare_successes():
    """A fold that holds a success leaves fewer in the others, which must not be read as a sign of failure."""
    rng = np.random.default_rng(0)
    aucs = []
    for _ in range(20):
        data = dataset_of(examples_of([worded(rng, str(n), n < 4, clue=False) for n in range(100)], 1))
        scores = fit_scorer(data, np.ones(100, bool)).table.scores[:, 2]
        aucs.append(roc_auc_score(~data.table.success, scores))
    assert np.mean(aucs) > 0.35


def test_the_recall_holds_where_the_scorer_can_memorise_its_own_episodes():
    """A task's rollouts are copies of each other, with words that no other task has."""
    rng = np.random.default_rng(0)
    logs = []
    for task in range(300):
        logs += [worded(rng, str(task), rng.random() < 0.5, clue=rng.random() < 0.5)] * rng.integers(1, 6)
    recall, saved = on_later_tasks(logs, tasks=80, trials=25)
    assert recall >= 0.9
    assert saved > 0.15


def test_it_waits_for_evidence_and_saves_as_much_as_the_published_method():
    """In the first tutorial's logs, each turn's wording says a little more of the outcome."""
    rng = random.Random(0)
    logs = [episode(ticket, rng.random(), rng.randint(2, 8)) for ticket in range(600)]
    data = dataset_of(examples_of([log | {"task": log["task_id"]} for log in logs], 1))

    def score(split):
        return Scored({"default": fit_scorer(data, ~split.test).table})

    found = evaluate(data.table, splits=4, score=score)
    saved = found.saved_at("default", "expected", 0.9)
    assert saved > 0.3
    assert saved > found.saved_at("default", "paper", 0.9) - 0.02


def test_scores_alone_cannot_apply_it():
    cascade = Gate.fit(by_words(0, 200)).cascade
    with pytest.raises(ValueError, match=r"Gate\.load"):
        cascade.watch().should_abort(0.5, 10)


def test_damaged_weights_are_refused(tmp_path):
    content = Gate.fit(by_words(0, 200)).cascade.model_dump(mode="json")
    content["scorer"]["combined"]["all_words"]["rows"] = "not base 64"
    (tmp_path / "cascade.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="base64"):
        Gate.load(tmp_path / "cascade.json")


def test_what_is_kept_of_an_episode_s_words_is_bounded():
    reader, rng = TextReader("日本語 \ud83d"), np.random.default_rng(0)
    replies = (" ".join(map(str, rng.integers(10**6, size=999))) for _ in range(200))
    texts = [reader.read_turn(reply=each, action="", answer="", refused=False, tokens=9) for each in replies]
    assert (texts[0].words_so_far, texts[-1].words_so_far) == (len(texts[0].words) + 4, MOST_WORDS)
    assert len(pickle.dumps(texts)) < 200 * 600


def test_replays_cost_an_online_gate_nothing():
    gate, logs = Gate(), by_words(0, 100)
    for log in logs:
        run(gate, log)
    gate.replay(logs)
    before = gate.snapshot().model_dump()
    gate.replay(logs)
    assert gate.snapshot().model_dump() == before
