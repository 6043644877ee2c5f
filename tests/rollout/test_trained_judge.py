"""A judge that is fine-tuned on logs: it learns, its cost counts, and it reads the same everywhere."""

import asyncio
import json

import numpy as np
import pandas as pd
import pytest

from doomcut import Gate
from doomcut.probes.features import OWN_SIGNAL
from doomcut.rollout import load_config
from doomcut.rollout.agent import trained_judge
from doomcut.rollout.agent.judge import Judge, check_trained
from doomcut.rollout.agent.trained_judge import TrainedJudge
from doomcut.scripts.commands.sources import Job, read_logs, source_of_logs
from doomcut.scripts.commands.training_judge import Recipe, with_judge
from support.commands import invoke
from support.gates import turn
from support.manual import examples


def log(number, turns=3):
    answer = "aaaaaa" if number % 2 else "zzzzzz"
    return {"task": number, "reward": number % 2, "messages": turn("go", answer) * turns}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("judged") / "logs.jsonl"
    path.write_text("".join(json.dumps(log(number)) + "\n" for number in range(120)))
    return path


@pytest.fixture(scope="module")
def cascade(source, tiny_model):
    invoke(
        "calibrate",
        source,
        "--judge",
        tiny_model,
        "--judge-layers",
        2,
        "--out",
        source.with_name("cascade.json"),
    )
    return source.with_name("cascade.json")


@pytest.fixture(scope="module")
def folder(cascade):
    return json.loads(cascade.read_text())["scorer"]["judge"]


def test_it_learns_and_gates_a_loop(cascade, folder):
    gate, judge = Gate.load(cascade, audit_probability=0), TrainedJudge.load(folder)
    assert len(judge.model.layers) == 2
    for number in (1000, 1001):
        messages = log(number, 1)["messages"]
        assert gate.start(number).check(messages, judge=judge.follow()(messages)).stop == (number == 1000)
    assert "needs a finite judge=" in gate.start(0).check(messages).reason


def test_one_pass_a_kv_cache_and_the_collector_s_engine_agree(folder, tiny_model):
    messages = [{"role": "user", "content": "Start."}]
    prefixes = []
    for answer in ("aaaaaa", "zzzzzz", "azaz"):
        messages = messages + turn("go", answer)
        prefixes.append(messages)
    judge = TrainedJudge.load(folder)
    whole, tokens = judge.read(judge.render(messages), 3)
    following = judge.follow()
    assert [following(each) for each in prefixes] == pytest.approx(whole, abs=0.05)
    assert following.tokens == tokens.sum()

    async def served():
        live = Judge(folder, load_config({"model": {"name": tiny_model}}))
        readings = [(await live.read("episode", each)).logit for each in prefixes]
        live.engine.close()
        return readings

    assert np.ptp(whole) > 0.2
    assert asyncio.run(served()) == pytest.approx(whole, abs=0.05)


def test_once_it_is_full_its_last_answer_stands_and_costs_nothing(folder):
    judge = TrainedJudge.load(folder)
    judge.tokens = 128
    logits, tokens = judge.read(judge.render(log(0, 40)["messages"]), 40)
    assert 64 < tokens.sum() <= 128
    assert set(logits[tokens == 0]) == {logits[tokens > 0][-1]}


def test_a_model_that_was_not_fine_tuned_is_refused(folder, tiny_model):
    check_trained(folder)
    with pytest.raises(ValueError, match="doomcut calibrate RUN --judge MODEL"):
        check_trained(tiny_model)


def test_no_judge_reads_an_episode_that_it_was_trained_on(source, tiny_model, monkeypatch):
    def train(judge, logs, failed, seed):
        judge.trained_on = {id(each) for each in logs}
        sizes.append(len(logs))

    def read(judge, rendered, turns):
        return np.full(turns, 1 if id(rendered) not in judge.trained_on else -1), np.ones(turns)

    sizes = []
    monkeypatch.setattr(TrainedJudge, "train", train)
    monkeypatch.setattr(TrainedJudge, "read", read)
    judged = with_judge(source_of_logs(read_logs(source), Job()), np.arange(120) < 50, Recipe(tiny_model))
    assert sizes == [25, 25, 50]
    assert set(judged.data.rows.signals[OWN_SIGNAL + "judge"]) == {1}


def test_its_cost_is_taken_off(source, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(trained_judge, "MOST_PASSES", 1)
    judge = "--judge", tiny_model, "--policy-billions", 0.01
    assert "fine-tuned judge" in invoke("evaluate", source, *judge, "--splits", 1, "--out", tmp_path)
    rows = (
        pd.read_csv(tmp_path / "results.csv")
        .query("target == 0.9 and rule == 'expected'")
        .set_index("scorer")
    )
    assert rows.overhead["judge"] > 0 == rows.overhead["default"]
    assert rows.saved["judge"] == pytest.approx(rows.saved["default"] - rows.overhead["judge"], abs=1e-3)


def test_the_manual_s_example(cascade, folder, monkeypatch):
    monkeypatch.chdir(cascade.parent)
    [code] = examples("reference/scorers.md")
    exec(code, names := {"folder": folder, "task": "new", "messages": log(0, 1)["messages"]})
    assert names["decision"].flagged
