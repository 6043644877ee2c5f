"""Copies of a record count once, and rollouts that happen to be the same all count."""

import gzip
import json
import random

import numpy as np
import pandas as pd
import pytest

from doomcut import Gate, read_transcripts
from support import outside_data
from support.commands import invoke
from support.gates import turn, worded


def rollouts(tasks=30, each=4, spread=1000, seed=0):
    """With a small `spread`, a task's rollouts often come out the same."""
    rng = random.Random(seed)
    return [
        {"task": f"t{task}", "reward": 1.0, "messages": turn(f"go {int(spread * rng.random() ** 2)}")}
        for task in range(tasks)
        for _ in range(each)
    ]


def shuffled(records):
    return random.Random(0).sample(records, len(records))


def contents(logs):
    return sorted((each.task, each.messages[0]["content"]) for each in logs)


@pytest.mark.parametrize("log", [rollouts(), rollouts(spread=6), rollouts(tasks=120, each=1)])
@pytest.mark.parametrize(
    "files",
    [
        pytest.param(lambda log: [log, log], id="two files"),
        pytest.param(lambda log: [log * 3], id="appended"),
        pytest.param(lambda log: [[each for each in log for _ in "ab"]], id="each line twice"),
        pytest.param(lambda log: [shuffled(log * 2)], id="shuffled"),
        pytest.param(lambda log: [log[:50], log[50:], log], id="shards and their merger"),
        pytest.param(lambda log: [shuffled(log)[:30], log], id="a sample"),
        pytest.param(lambda log: [log[:90] + log[30:]], id="resumed from a checkpoint"),
    ],
)
def test_copies_count_once(write, tmp_path, log, files):
    original = read_transcripts(write("original/a.jsonl", log))
    assert len(original) == len(log) and len(original.notes) == 1
    for number, records in enumerate(files(log)):
        write(f"copied/{number}.jsonl", records)
    logs = read_transcripts(tmp_path / "copied")
    assert contents(logs) == contents(original)
    assert "Copies of other records are read once" in logs.notes[-1]


def test_a_copy_may_be_in_another_format(write, tmp_path):
    log = [each | {"meta": {"model": "m"}, "note": None} for each in rollouts()]
    write("a.jsonl.gz", gzip.compress(write("a.jsonl", log).read_bytes()))
    frame = pd.DataFrame(log)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.assign(messages=frame.messages.map(json.dumps)).to_csv(tmp_path / "a.csv")
    assert len(read_transcripts(tmp_path)) == len(log)


def test_a_copy_may_have_rounded_numbers(write, tmp_path):
    log = [each | {"reward": number / 7} for number, each in enumerate(rollouts())]
    write("a.jsonl", log)
    pd.DataFrame(log).to_json(tmp_path / "b.jsonl", orient="records", lines=True)
    assert len(read_transcripts(tmp_path)) == len(log)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_numbers_of_a_table_s_rows_tell_no_copies_apart(tmp_path, suffix):
    frame = pd.DataFrame(rollouts() * 2).sample(frac=1, random_state=0)
    save = getattr(frame.assign(messages=frame.messages.map(json.dumps)), f"to_{suffix}")
    save(tmp_path / f"a.{suffix}")
    assert len(read_transcripts(tmp_path)) == len(rollouts())


def test_an_id_shows_a_single_copy(read):
    log = [each | {"episode_id": number} for number, each in enumerate(rollouts())]
    assert len(read(*log, log[7])) == len(log)
    call = {"id": "call_7fQ2mZx81LpR4tVb", "function": {"name": "ls", "arguments": "{}"}}
    called = {"task": "t0", "messages": turn(tool_calls=[call])}
    assert len(read(called, *rollouts(), called)) == len(log) + 1


@pytest.mark.parametrize("field", ["trial", "step", "attempt"])
def test_a_deterministic_policy_s_rollouts_all_count_if_any_field_tells_them_apart(read, field):
    log = [each | {field: number} for number in range(4) for each in rollouts(each=1)]
    assert len(read(*log)) == len(log)


def test_an_id_of_the_task_shows_no_copy(read):
    log = [each | {"id": each["task"]} for each in rollouts(spread=6)]
    assert len(read(*log)) == len(log)


@pytest.mark.parametrize("seed", range(5))
def test_a_confident_policy_s_epochs_all_count(write, tmp_path, seed):
    for epoch in range(20):
        write(f"{epoch}.jsonl", rollouts(tasks=40, each=1, spread=2, seed=20 * seed + epoch))
    assert len(read_transcripts(tmp_path)) == 800


@pytest.mark.parametrize(("name", "episodes"), [("babyai_rl_n4", 384), ("textcraft_qwen3_1.7b", 666)])
def test_real_repeats_all_count(write, name, episodes):
    path = outside_data(f"logs/{name}.jsonl.gz")
    assert len(read_transcripts(path)) == episodes
    assert len(read_transcripts(write("twice.jsonl.gz", path.read_bytes() * 2))) == episodes


def test_fit_and_calibrate_make_the_same_gate_from_a_log_that_is_there_twice(write, tmp_path, caplog):
    rng = np.random.default_rng(0)
    logs = [worded(rng, str(number), number % 2, turns=3) for number in range(80)]
    cascade = Gate.fit(logs, promise="pool").cascade
    assert Gate.fit(logs * 2, promise="pool").cascade == cascade
    assert "80 of the 160 episodes are copies" in caplog.text
    read = read_transcripts(write("logs/a.jsonl", logs))
    assert Gate.fit(read + read, promise="pool").cascade == cascade
    write("logs/b.jsonl", logs)
    shown = invoke("calibrate", tmp_path / "logs", "--promise", "pool", "--out", tmp_path / "c.json")
    assert "80 episodes of 80 tasks" in shown
    assert Gate.load(tmp_path / "c.json").cascade.rule == cascade.rule
