"""`evaluate` works out the job, answers for it, and gives lines that do what the answer says."""

import json
import re
import shlex
import tomllib
from dataclasses import replace
from html import unescape

import numpy as np
import pytest

from benchmarks.invented_scores import as_frame, simulated_table
from doomcut import Gate, read_transcripts
from doomcut.calibration import Cascade, calibrate
from doomcut.calibration.evaluation import Evaluation
from doomcut.calibration.replay import replay
from doomcut.calibration.training_forecast import RuleFigures, RunFigures, TrainingForecast
from doomcut.rollout.forecasting import forecast_training
from doomcut.rollout.gating.dataset import dataset_of
from doomcut.rollout.gating.examples import examples_of
from doomcut.rollout.loops.verifiers.options import read_options
from doomcut.rollout.transcripts import LoggedEpisode
from doomcut.scripts.commands.asking import Request, ask_table
from doomcut.scripts.commands.questions import promise_of, spread_of, steps_of
from doomcut.scripts.commands.sources import Job
from doomcut.scripts.report.answers import Question, answer
from doomcut.scripts.report.answers.answer import limit_lines
from doomcut.scripts.report.answers.question import Outlook
from doomcut.scripts.report.answers.success_rate import errors_at
from support.commands import invoke
from support.gates import transcript, turn, worded


def write(path, logs):
    path.write_text("".join(json.dumps(log) + "\n" for log in logs))
    return path


def pasted(out, language):
    page = (out / "report.html").read_text()
    return list(map(unescape, re.findall(f'<code class="language-{language}">(.*?)</code>', page, re.S)))


def ask(table, purpose=None, splits=5, **job):
    return ask_table(table, Job(**job), Request(kind="table", source="a.csv", purpose=purpose, splits=splits))


@pytest.fixture(scope="module")
def table():
    return simulated_table(np.random.default_rng(0), 600, 3)


@pytest.fixture(scope="module")
def findings(table):
    return ask(table)


# Working out the job.


@pytest.mark.parametrize(
    ("steps", "expected", "reason"),
    [
        ([10, 2, 2, 10], [10, 2, 2, 10], "2 training steps"),
        ([None] * 4, None, "no training step"),
        ([1, 2, None, 4], None, "only 3 of the 4"),
        ([7] * 4, None, "all of one step"),
        ([0, 1, 2, 3], None, "a count of turns"),
    ],
)
def test_which_steps_mean_training(steps, expected, reason):
    logs = [LoggedEpisode("a", "a", 1, turn() * turns, "", step=step) for turns, step in enumerate(steps, 1)]
    found = steps_of(logs, is_proxy=False)
    assert found.numbers == expected
    assert reason in found.reason


def test_a_proxy_s_groups_mean_training_and_keep_their_order():
    logs = [LoggedEpisode("a", "a", 1, turn(), "", group=f"g{number // 2}") for number in range(32)]
    assert steps_of(logs, is_proxy=True).numbers == [0] * 16 + [1] * 16
    assert steps_of(logs, is_proxy=False).numbers is None


@pytest.mark.parametrize(
    ("tasks", "groups", "promise"),
    [
        ("aabb", [0, 1, 2, 3], "pool"),
        ("aabb", [0, 0, 1, 1], "new_tasks"),
        ("aabcd", [0, 1, 2, 3, 4], "new_tasks"),
    ],
)
def test_a_pool_is_tasks_that_come_back_in_other_groups(tasks, groups, promise):
    assert promise_of(np.array(list(tasks)), np.array(groups))[0] == promise


# Collection.


def test_the_lines_for_collection_run_and_make_the_gate_that_was_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    logs = [worded(rng, str(number % 60), rng.random() < 0.4) for number in range(240)]
    rows = [{"q": log["task"], "it's $r": log["reward"] / 2, "messages": log["messages"]} for log in logs]
    write(tmp_path / "-my `logs`.jsonl", rows)
    source = ["./-my `logs`.jsonl", "--task", "q", "--reward", "it's $r", "--success-at", "0.5"]
    shown = invoke("evaluate", *source, "--splits", 4, "--out", "out")
    assert "on a pool of repeated tasks (a task comes up 4.0 times)" in shown

    [command] = pasted(tmp_path / "out", "sh")
    assert f"\n{command}\n" in shown
    assert "these same tasks only" in " ".join(shown.split())
    assert shlex.split(command)[:9] == ["doomcut", "calibrate", *source]
    invoke(*shlex.split(command)[1:])
    names = {}
    exec(pasted(tmp_path / "out", "python")[0], names)
    gate = names["gate"]
    assert gate.cascade.promise == "pool"
    assert gate.settings.audit_probability == 0
    assert f"recall target of {gate.cascade.recall:.2f}" in shown
    result = gate.replay([worded(rng, str(number % 60), rng.random() < 0.4) for number in range(1000)])
    promised = float(re.search(r"([\d.]+) times the successes", shown)[1])
    assert result.recall / (1 - result.saved_fraction) == pytest.approx(promised, rel=0.12)

    exec(pasted(tmp_path / "out", "python")[1], names)
    assert (names["gate"].settings.aim, names["gate"].settings.success_at) == ("collection", 0.5)

    # `calibrate` keeps its own default, and says so. `show` scores as the report does.
    assert "add --promise pool" in " ".join(invoke("calibrate", *source, "--out", "plain.json").split())
    assert Cascade.load("plain.json").promise == "new_tasks"
    assert invoke("show", *source, 1) == invoke("show", *source, 1, "--promise", "pool")


@pytest.mark.parametrize("rule", ["token_cap", "error_count", "repeated_action"])
def test_a_pasted_limit_stops_where_the_evaluation_does(findings, rule):
    rng = np.random.default_rng(0)
    logs = [transcript(rng) for _ in range(40)]
    counts = dataset_of(examples_of(logs, success_at=1)).counters()[rule]
    limit = {"token_cap": 50, "error_count": 2, "repeated_action": 1}[rule]
    names = {}
    exec(limit_lines(findings.evaluation.model_copy(update={"unit": "characters"}), rule, limit).text, names)
    stops = []
    for log, own in zip(logs, counts, strict=True):
        for index, end in enumerate(range(3, len(log["messages"]), 2)):
            stops.append(names["should_stop"](log["messages"][:end]))
            assert stops[-1] == (own[index] >= limit)
    assert any(stops) and not all(stops)


def test_the_best_recall_may_be_low_and_its_yield_holds_on_fresh_episodes(table, findings):
    yields = findings.question.yields
    assert yields.target < 0.9
    assert yields.gate.gain > yields.curve[0.9].gain
    fresh = calibrate(table, yields.target).replay(simulated_table(np.random.default_rng(1), 4000, 3))
    assert fresh.recall / (1 - fresh.saved_fraction) == pytest.approx(yields.gate.gain, rel=0.1)


def test_a_score_that_only_knows_the_task_gives_up_the_hard_tasks(table):
    rate = np.bincount(table.task, table.success)[table.task] / 3
    found = ask(replace(table, scores=np.broadcast_to(1 - rate[:, None], table.scores.shape)))
    told = re.search(
        r"(\d+)% of the successes, and (\d+)% of those on hard tasks", str(answer(*found).reasons)
    )
    assert int(told[2]) > 2 * int(told[1]) > 0


def test_a_limit_has_its_own_figures(table, findings):
    limit = findings.question.yields.limit
    counts = table.tokens.cumsum(axis=1) if limit.rule == "token_cap" else table.turn_numbers
    replayed = replay(np.broadcast_to(counts >= limit.count, table.tokens.shape), table)
    assert (limit.recall, limit.saved) == pytest.approx((replayed.recall, replayed.saved_fraction))


def test_the_best_of_many_noisy_points_is_not_taken_for_a_gain():
    chosen = []
    luckiest = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        table = simulated_table(rng, 300)
        blind = replace(table, success=rng.random(300) < 0.1, scores=rng.random(table.scores.shape))
        found = ask(blind, splits=4)
        assert not answer(*found).lines
        chosen.append(found.question.yields.gate.gain)
        luckiest.append(max(each.gain for each in found.question.yields.curve.values()))
    assert np.mean(chosen) < 1.02 < np.mean(luckiest)


def test_the_answer_is_for_the_job_s_method_and_audits_and_counts_the_calibration(table, findings):
    gate = findings.question.yields.gate
    repaid = len(table) / (gate.mean_recall + gate.mean_saved - 1)
    assert f"about {repaid:,.0f} episodes" in " ".join(answer(*findings).reasons)

    found = ask(table, splits=4, method="certified", audit_probability=0.3)
    told = answer(*found)
    assert "`certified`" in " ".join(told.reasons) and "30% of the flagged" in " ".join(told.reasons)
    assert told.sheet.rows[0][2] == f"{0.7 * found.question.yields.gate.mean_saved:.1%}"
    assert found.question.yields.curve[0.9].saved == found.evaluation.result("scores", "certified", 0.9).saved
    assert not answer(
        findings.evaluation.model_copy(update={"audit_probability": 1}), findings.question
    ).uses_gate


@pytest.mark.parametrize(("saved", "advised"), [([0.6], False), ([0.2, 0.9], False), ([0.5, 0.7] * 9, True)])
def test_nothing_is_advised_on_an_interval_that_allows_for_no_gain(findings, saved, advised):
    evaluation, question = findings
    idle = Outlook(recall=[1] * len(saved), saved=[0] * len(saved))
    figures = {"gate": Outlook(recall=[0.9] * len(saved), saved=saved), "simple": idle}
    question = question.model_copy(update={"yields": question.yields.model_copy(update=figures)})
    told = answer(evaluation.model_copy(update={"splits": len(saved)}), question)
    assert told.uses_gate == advised
    assert ("cannot say" in told.headline) != advised


def test_an_evaluation_without_a_question_is_answered_for_collection(findings):
    assert "Turn aborts on, at a recall target of 0.9" in answer(findings.evaluation, Question()).headline


# Evaluation.


@pytest.mark.parametrize("promise", ["new_tasks", "pool"])
def test_the_errors_of_the_success_rate_are_those_of_a_simulation(findings, promise):
    """The gate flags 20% of the successes and 80% of the failures, and spends half of the tokens."""
    rng = np.random.default_rng(0)
    tasks = 400
    rates = rng.beta(0.5, 0.5, (1 if promise == "pool" else 2000, tasks, 1))
    success = rng.random((2000, tasks, 4)) < rates
    flagged = rng.random(success.shape) < np.where(success, 0.2, 0.8)
    audited = flagged & (rng.random(success.shape) < 0.2)
    among_audits = (success & audited).sum(axis=(1, 2)) / audited.sum(axis=(1, 2))
    halves = rng.random((2000, tasks)).argsort(axis=1)[:, : tasks // 2]
    estimates = {
        "gate": (success & ~flagged).mean(axis=(1, 2)) + among_audits * flagged.mean(axis=(1, 2)),
        "fewer_tasks": np.take_along_axis(success.mean(axis=2), halves, axis=1).mean(axis=1),
        "fewer_rollouts": success[:, :, :2].mean(axis=(1, 2)),
    }
    logged = replace(simulated_table(rng, tasks, 4), success=success[0].ravel())
    job = {"promise": promise, "episodes": len(logged), "successes": int(success[0].sum())}
    outlook = Outlook(recall=[0.8], saved=[0.625], flagged=[flagged[0].mean()])
    errors = errors_at(
        findings.evaluation.model_copy(update=job), spread_of(logged), outlook, 0.8, audits=0.2
    )
    for name, estimate in estimates.items():
        assert getattr(errors, name) == pytest.approx(estimate.std(), rel=0.08)


@pytest.mark.parametrize(
    ("rollouts", "signal", "headline"),
    [(1, 0.2, "run fewer tasks"), (4, 0.2, "run fewer rollouts of each task"), (1, 5, "Turn aborts on")],
)
def test_a_success_rate_gets_the_gate_only_where_it_beats_running_less(rollouts, signal, headline):
    table = simulated_table(np.random.default_rng(0), 1200 // rollouts, rollouts, signal=signal)
    told = answer(*ask(table, "evaluation", splits=3))
    assert headline in told.headline
    assert bool(told.lines) == told.uses_gate


def test_the_lines_for_a_success_rate_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = simulated_table(np.random.default_rng(0), 1200, signal=5)
    as_frame(table).to_csv("a.csv", index=False)
    command, *program = answer(*ask(table, "evaluation", splits=3)).lines
    invoke(*shlex.split(command.text)[1:])
    exec("\n".join(lines.text for lines in program), {})
    assert "success/rate_estimated_high" in capsys.readouterr().out


# Training.


def test_a_dump_with_steps_is_replayed_in_their_order(tmp_path):
    rng = np.random.default_rng(0)
    for step in range(1, 13):  # By name, 10 comes before 2.
        write(
            tmp_path / f"step_{step}.jsonl", [transcript(rng, f"task {number % 8}") for number in range(32)]
        )
    shown = invoke("evaluate", tmp_path, "--episodes", 384, "--splits", 1, "--out", tmp_path / ".out")
    assert "The job: training (the logs name 12 training steps), on a pool" in shown
    assert "Nothing was simulated" in " ".join(shown.split())
    assert re.search(r"token cap \d+ .* yes", shown) and re.search(r"doomcut +0\.\d\d .* no", shown)

    logs = sorted(read_transcripts(tmp_path), key=lambda log: log.step)
    expected = forecast_training(
        examples_of(logs, 1), [log.step for log in logs], Gate().settings, 384, "pool"
    )
    assert Question.load(tmp_path / ".out" / "question.json").training == expected
    assert Evaluation.load(tmp_path / ".out" / "evaluation.json").promise == "pool"
    headline = next(line for line in shown.splitlines() if "cheaper" in line)
    assert headline in invoke("report", tmp_path / ".out", "--out", tmp_path / ".out" / "again.html")

    options = ["--for", "collection", "--promise", "new_tasks", "--splits", 1, "--out", tmp_path / ".out"]
    assert "collection (as --for says), on new tasks (as --promise says)" in invoke(
        "evaluate", tmp_path, *options
    )
    assert "Add --for training" in invoke("evaluate", tmp_path, *options, "--episodes", 9, fails=True)
    assert "collection or evaluation" in invoke("evaluate", tmp_path, *options, "--for", "fun", fails=True)


def forecast(baseline, aborts, margin=0.05):
    def row(rule, gain, tokens):
        return RuleFigures(
            rule=rule,
            biased=False,
            tokens=tokens,
            tokens_interval=(tokens, tokens),
            longest=1,
            learner_tokens=tokens,
            recall=0.9,
            variance=1 / gain / tokens,
            gain=gain,
            gain_interval=(gain - margin, gain + margin),
        )

    run = RunFigures(
        episodes=3000,
        simulated=2000,
        steps=50,
        success_rate=0.4,
        equal_groups=0.3,
        first_abort=100,
        rows=[row("gate", baseline * aborts, tokens=0.8), row("baseline_only", baseline, tokens=1)],
        baseline_gain=baseline,
        abort_gain=aborts,
        abort_gain_interval=(aborts - margin, aborts + margin),
    )
    logged = run.model_copy(update={"episodes": 1000, "simulated": 0})
    return TrainingForecast(recall=0.9, has_steps=True, logged=logged, longer=run, revisit_share=1)


@pytest.mark.parametrize(
    ("figures", "headline", "audits"),
    [
        ((1.2, 1.25), "1.50 times cheaper, in variance x tokens. Turn aborts on", 0.1),
        ((1.5, 1.1), "1.65 times cheaper, in variance x tokens, mostly by doomcut's baseline. Turn", 0.1),
        ((1.4, 0.9), "1.40 times cheaper, in variance x tokens. Use doomcut's baseline", 1),
        ((0.7, 1.2), "Training does not get cheaper. Leave aborts off", None),
        ((1.1, 1.1, 0.5), "cannot say", None),
    ],
)
def test_the_verdict_on_training_goes_by_the_intervals(findings, figures, headline, audits):
    told = answer(findings.evaluation, Question(purpose="training", training=forecast(*figures)))
    assert headline in told.headline
    assert "the last 2,000 are simulated" in told.reasons[-1]
    names = {}
    for lines in told.lines:
        exec(lines.text, names)
    assert (names["gate"].settings.audit_probability if names else None) == audits


def test_a_few_episodes_give_no_verdict(findings):
    run = forecast(1, 2)
    run = run.model_copy(update={"logged": run.logged.model_copy(update={"episodes": 40})})
    told = answer(findings.evaluation, Question(purpose="training", training=run))
    assert "cannot say" in told.headline and not told.lines
    two_tasks = findings.evaluation.model_copy(update={"units": 2})
    assert "more tasks" in answer(two_tasks, Question(purpose="training", training=forecast(1, 2))).headline
    three_successes = findings.evaluation.model_copy(update={"successes": 3})
    assert answer(findings.evaluation, findings.question).uses_gate
    assert "cannot say" in answer(three_successes, findings.question).headline

    rng = np.random.default_rng(0)
    rare = replace(simulated_table(rng, 400), success=np.arange(400) % 40 == 0)
    evaluation, question = ask(rare)
    told = answer(evaluation, question.model_copy(update={"kind": "logs"}))
    assert "cannot say" in told.headline
    assert "doomcut.Gate(aim='collection')" in told.lines[0].text


def test_each_trainer_gets_its_own_lines(findings):
    def lines(trainer):
        settings = {"success_at": 0.5}
        question = Question(purpose="training", training=forecast(1, 2), trainer=trainer, settings=settings)
        return answer(findings.evaluation, question).lines[0].text

    stop = tomllib.loads(lines("verifiers"))["task"]["stops"]["doomcut"]["fn"]
    assert read_options(stop.removeprefix("doomcut.verifiers:")).gate == {"recall": 0.9, "success_at": 0.5}
    assert lines("TRL").endswith("gate={'recall': 0.9, 'success_at': 0.5})")
    assert shlex.split(lines("verl")) == [
        "+trainer.v1.doomcut.recall=0.9",
        "+trainer.v1.doomcut.success_at=0.5",
    ]
    assert lines("proxy") == "--abort --gate recall=0.9 --gate success_at=0.5"
