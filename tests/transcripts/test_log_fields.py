import json

import pandas as pd
import pytest

from doomcut.rollout.transcripts import is_score_table, read_transcripts


def record(prompt="go", **fields):
    return {
        "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": "ok"}]
    } | fields


def tasks(logs):
    return [each.task for each in logs]


def rewards(logs):
    return [each.reward for each in logs]


def test_spellings_of_a_task(read):
    logs = read(*(record(task_id=each) for each in (7, 7.0, "7", "7.0", " 7", "007", "1.10", 0)))
    assert tasks(logs) == ["7"] * 5 + ["007", "1.10", "0"]
    assert [each.unit for each in logs] == tasks(logs)


def test_a_task_comes_from_the_prompt_and_never_from_an_episode_s_id(read):
    logs = read(*(record(prompt, id=n, session_id=n, task="math") for n, prompt in enumerate("aba")))
    assert logs[0].task == logs[2].task != logs[1].task
    assert "digest of the prompt ('task' never changes)" in logs.notes[0]


def test_a_log_of_one_task_stays_one(read):
    assert tasks(read(record(task="t"), record(task="t"))) == ["t", "t"]
    assert tasks(read(record("a", task_id=3), record("b", task_id=3))) == ["3", "3"]
    assert tasks(read(record("a", task="t", unit="u"), record("b", task="t", unit="u"))) == ["t", "t"]
    assert tasks(read(record("a", task="t"), record("b", task="t"), task="task")) == ["t", "t"]


def test_a_record_that_lost_its_task(read):
    with pytest.raises(ValueError, match=r"line 2: it has no task.*'task'"):
        read(record(task="a"), record(task=None), record(task="b"))


def test_spellings_of_a_reward(read):
    given = [True, False, "1", "1.0", "True", " false", "0,25", -2, None, float("nan"), "", "n/a"]
    expected = [1, 0, 1, 1, 1, 0, 0.25, -2, None, None, None, None]
    assert rewards(read(*(record(reward=each, success=False) for each in given))) == expected
    assert rewards(read(record(success=True), record())) == [1, None]


@pytest.mark.parametrize("value", ["1,000", "good", "C", [0, 1], {"a": 1}, float("inf")])
def test_an_ambiguous_reward(read, value):
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: the reward in 'reward'"):
        read(record(reward=1), record(reward=value))


@pytest.mark.parametrize("dump", [dict, json.dumps])
def test_named_fields(read, dump):
    info = {"name": "t", "scene": 4, "marks": [0.5], "log": record()["messages"]}
    names = {"task": "info.name", "unit": "info.scene", "reward": "info.marks.0", "messages": "info.log"}
    [episode] = read({"reward": 1, "info": dump(info)}, **names)
    assert (episode.task, episode.unit, episode.reward, episode.messages) == ("t", "4", 0.5, info["log"])


@pytest.mark.parametrize("option", ["task", "reward", "messages", "unit"])
def test_a_missing_field_lists_the_others(read, option):
    with pytest.raises(ValueError, match=r"line 1: .*named 'x'; the fields are 'messages', 'info'"):
        read(record(info={"a": 1}), **{option: "x"})
    with pytest.raises(ValueError, match=r"the fields are 'info\.a'"):
        read(record(info={"a": 1}), **{option: "info.x"})


def test_messages_under_another_name(read):
    chat = record()["messages"]
    logs = read({"trajectory": chat, "reward": 1}, {"trajectory": [], "reward": 0})
    assert [each.messages for each in logs] == [chat, []]
    with pytest.raises(ValueError, match="'chosen' and 'rejected' both hold messages"):
        read({"chosen": chat, "rejected": chat})


def test_aborts_and_errors(read):
    marks = [{"aborted": True}, {"stop_reason": "aborted"}]
    logs = read(*(record(**mark) for mark in marks), *(record(outcome=mark) for mark in marks))
    assert all(each.aborted for each in logs)
    logs = read(record(aborted="False", reward=0), record(stop_reason="error", reward=0))
    assert [(each.aborted, each.reward) for each in logs] == [(False, 0), (False, None)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.csv", "instance_id,resolved\n7.0,True\nb,False\n"),
        ("r.jsonl", [{"task": 7, "reward": 1}, {"task": "b", "reward": 0}]),
        ("r.json", [{"id": 7, "score": 1}, {"id": "b", "score": 0}]),
        ("r.json", {"7": 1, "b": False}),
        ("r.json", {"7": {"resolved": True}, "b": {"resolved": False}}),
        (
            "r.json",
            {"total_instances": 3, "resolved_ids": ["7"], "unresolved_ids": ["b"], "error_ids": ["c"]},
        ),
    ],
)
def test_a_table_of_rewards(write, tmp_path, name, content):
    for task in "7bc":
        write(f"{task}.traj.json", record())
    logs = read_transcripts(tmp_path, rewards=write(name, content))
    assert (tasks(logs), rewards(logs)) == (["7", "b", "c"], [1, 0, None])
    assert logs.notes[1:] == [f"{name} has no reward for 'c'."]


def test_rewards_may_be_joined_by_episode(write):
    log = write("log.jsonl", "\n".join(json.dumps(record(meta={"run": n, "ticket": "T"})) for n in range(3)))
    table = write("r.csv", "ticket,run,grade\nT,1,0.25\nT,0,1")
    fields = {"task": "meta.ticket", "reward": "grade"}
    with pytest.raises(ValueError, match=r"task 'T' has two rewards.*--rewards-by"):
        read_transcripts(log, rewards=table, **fields)
    logs = read_transcripts(log, rewards=table, rewards_by="meta.run", **fields)
    assert (tasks(logs), rewards(logs)) == (["T"] * 3, [1, 0.25, None])
    assert logs.notes[1:] == ["r.csv has no reward for '2'."]
    with pytest.raises(ValueError, match=r"no field is named 'meta\.run'"):
        read_transcripts(log, rewards=write("t.csv", "task_id,grade\n0,1"), rewards_by="meta.run", **fields)
    with pytest.raises(ValueError, match="needs a file in --rewards"):
        read_transcripts(log, rewards_by="meta.run")


def test_messages_as_text_in_a_nested_column_are_not_a_table_of_scores(tmp_path):
    path = tmp_path / "log.parquet"
    pd.DataFrame([{"trace": {"chat": json.dumps(record()["messages"])}}]).to_parquet(path)
    assert not is_score_table(path)
    with pytest.raises(ValueError, match="Name their field with --messages"):
        read_transcripts(path)


def test_a_table_may_name_an_episode_s_folder(write, tmp_path):
    for task in "ab":
        write(f"{task}/agent/trajectory.json", record())
    assert rewards(read_transcripts(tmp_path, rewards=write("r.json", {"a": 0, "b": 1}))) == [0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("task,reward\na,1\na,0", r"r\.csv, line 3: task 'a' has two rewards"),
        ("task,reward\nz,1", "none of the log's tasks"),
        ("task,points\na,1", "no field is named 'reward'"),
    ],
)
def test_a_table_that_does_not_fit(read, write, content, message):
    with pytest.raises(ValueError, match=message):
        read(record(task="a"), rewards=write("r.csv", content))
