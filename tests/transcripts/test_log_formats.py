import json
import sys

import pytest

from doomcut.rollout.transcripts import read_transcripts
from support import outside_data


def say(role, content, **more):
    return {"role": role, "content": content, **more}


CALL = {"id": "c", "type": "function", "function": {"name": "ls", "arguments": '{"a": 1}'}}
ASK, DONE = say("user", "go"), say("assistant", "done")
CALLED, RESULT = say("assistant", None, tool_calls=[CALL]), say("tool", "x", tool_call_id="c")
USAGE = {"usage": {"completion_tokens": 9}}


def test_openai(read):
    parts = [
        {"type": "text", "text": "g"},
        {"type": "image_url", "image_url": {}},
        {"type": "text", "text": "o"},
    ]
    reply = CALLED | {
        "reasoning": "hm",
        "refusal": None,
        "usage": {"completion_tokens": 9, "total_tokens": 20},
    }
    [episode] = read({"messages": [say("developer", "be"), say("user", parts), reply, RESULT, DONE]})
    assert episode.messages == [
        say("system", "be"),
        ASK,
        CALLED | USAGE | {"reasoning_content": "hm"},
        RESULT,
        DONE,
    ]


def test_a_legacy_function_call(read):
    [episode] = read([ASK, say("assistant", None, function_call=CALL["function"]), say("function", {"n": 1})])
    [call] = episode.messages[1]["tool_calls"]
    assert call["function"] == CALL["function"]
    assert episode.messages[2] == say("tool", '{"n": 1}', tool_call_id=call["id"])


def test_lone_surrogates(read):
    call = {"id": "\ud83d", "function": {"name": "\ud83d", "arguments": {"a": "\ud83d"}}}
    reply = say("assistant", "a\ud83d 😀", tool_calls=[call], reasoning="\ud83d")
    [episode] = read({"task": "\ud83d", "messages": [reply]})
    json.dumps(vars(episode), ensure_ascii=False).encode()
    assert episode.messages[0]["content"] == "a? 😀"


def test_anthropic(read):
    use = {"type": "tool_use", "id": "c", "name": "ls", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "x"}]}
    reply = say("assistant", [{"type": "thinking", "thinking": "hm"}, use], usage={"output_tokens": 9})
    answer = say("user", [result | {"is_error": True}, {"type": "text", "text": "go"}])
    [episode] = read({"system": "be", "messages": [ASK, reply, answer]})
    called = CALLED | USAGE | {"reasoning_content": "hm"}
    assert episode.messages == [say("system", "be"), ASK, called, RESULT | {"is_error": True}, ASK]


def test_sharegpt(read):
    call = json.dumps({"id": "c", "name": "ls", "arguments": {"a": 1}})
    turns = [("human", "go"), ("gpt", "so"), ("function_call", call), ("observation", "x"), ("gpt", "done")]
    logs = read({"conversations": [{"from": who, "value": what} for who, what in turns]})
    assert logs[0].messages == [ASK, CALLED | {"content": "so"}, RESULT, DONE]
    assert "ShareGPT" in logs.notes[0]


def test_verifiers(read):
    completion = [CALLED | {"tool_calls": [json.dumps(CALL)]}, say("tool", "x", tool_calls=None)]
    row = {
        "task": "default",
        "prompt": [ASK, DONE, ASK],
        "completion": completion,
        "reward": 1,
        "error": None,
    }
    good, broken = read(
        row | {"example_id": 4}, row | {"example_id": 5, "completion": None, "error": "timeout"}
    )
    assert (good.task, good.reward, good.messages) == (
        "4",
        1,
        [ASK, say("user", "done"), ASK, CALLED, RESULT],
    )
    assert (broken.reward, len(broken.messages)) == (None, 3)
    assert read(row)[0].task.startswith("prompt-")


def test_tau_bench(read):
    row = {"task_id": 0, "trial": 1, "reward": 0.0, "info": {"task": {}}, "traj": [ASK, CALLED, RESULT]}
    good, broken = read(row, row | {"info": {"error": "rate limit"}, "traj": []})
    assert (good.task, good.reward, good.messages) == ("0", 0, [ASK, CALLED, RESULT])
    assert (broken.reward, broken.messages) == (None, [])


def test_agentgym(read):
    seen = say("user", "Got 1")
    logs = read({"session_id": 3, "item_id": "craft_1", "conversations": [ASK, DONE, seen, seen, DONE, seen]})
    assert (logs[0].task, logs[0].messages) == ("craft_1", [ASK, DONE, seen, DONE, seen])
    assert "twice" in logs.notes[1]


@pytest.mark.parametrize("result", [RESULT, say("user", "x")])
def test_parallel_calls_keep_their_equal_results(read, result):
    messages = [ASK, CALLED | {"tool_calls": [CALL, CALL]}, result, result]
    assert read({"conversations": messages})[0].messages == messages


def test_swe_agent(write):
    history = [DONE | {"is_demo": True}, ASK, DONE | {"action": "ls"}]
    path = write("org__repo-1.traj", {"trajectory": [{"action": "ls"}], "history": history, "info": {}})
    [episode] = read_transcripts(path)
    assert (episode.task, episode.reward) == ("org__repo-1", None)
    assert episode.messages == [say("user", "done"), ASK, DONE]


def test_mini_swe_agent(write):
    messages = [ASK, DONE | {"extra": {"response": USAGE}}, say("exit", "diff")]
    for name, content in (
        ("t.traj.json", messages),
        ("other.json", {"instance_id": "t", "messages": messages}),
    ):
        [episode] = read_transcripts(write(name, content))
        assert (episode.task, episode.messages) == ("t", [ASK, DONE | USAGE, say("user", "diff")])


def test_atif(read):
    step = {
        "source": "agent",
        "message": "so",
        "tool_calls": [{"tool_call_id": "c", "function_name": "ls", "arguments": {"a": 1}}],
        "observation": {"results": [{"source_call_id": "c", "content": "x"}]},
        "metrics": {"completion_tokens": 9},
    }
    [episode] = read({"schema_version": "ATIF-v1.5", "steps": [{"source": "user", "message": "go"}, step]})
    assert episode.messages == [ASK, CALLED | USAGE | {"content": "so"}, RESULT]


def test_verl(read):
    call = '<tool_call>\n{"name": "ls"}\n</tool_call>'
    row = {
        "input": "system\nbe\nuser\ngo\nassistant\ndone\nuser\ngo\nassistant\n",
        "output": f"{call}user\n<tool_response>\nx\n</tool_response>\nassistant\ndone",
        "score": 1.0,
    }
    first, again, plain = read(row, row | {"output": "no"}, {"input": "go", "output": "done", "score": 0})
    prompt = [say("system", "be"), ASK, say("user", "done"), ASK]
    assert first.messages == [*prompt, say("assistant", call), say("tool", "x"), DONE]
    assert first.task == again.task != plain.task
    assert (plain.messages, plain.reward) == ([ASK, DONE], 0)


def inspect_log(name):
    reply = say("assistant", [{"type": "reasoning", "reasoning": "hm"}], id="m", source="generate")
    messages = [
        DONE | {"source": "input"},
        reply | {"tool_calls": [{"id": "c", "function": "ls", "arguments": {"a": 1}}]},
        RESULT | {"content": "", "error": {"type": "timeout", "message": "x"}},
    ]
    event = {"event": "model", "output": {"choices": [{"message": reply}], "usage": {"output_tokens": 9}}}
    samples = [
        {
            "id": 1,
            "epoch": epoch,
            "messages": messages,
            "events": [event],
            "scores": {"match": {"value": grade}},
        }
        for epoch, grade in enumerate("CIPNC", 1)
    ]
    samples[-1]["error"] = {"message": "the sandbox died"}
    return {"eval": {"task": name}, "plan": {}, "samples": samples}


def test_inspect_s_json(write, tmp_path):
    logs = read_transcripts(write("a.json", inspect_log("maths")))
    assert [(each.task, each.reward) for each in logs] == [("1", value) for value in (1, 0, 0.5, 0, None)]
    called = CALLED | USAGE | {"content": "", "reasoning_content": "hm"}
    assert logs[0].messages == [say("user", "done"), called, RESULT | {"is_error": True}]
    assert read_transcripts(tmp_path, reward="scores.match.value")[0].reward == 1
    write("b.json", inspect_log("code"))
    assert {each.task for each in read_transcripts(tmp_path)} == {"maths/1", "code/1"}


def test_an_eval_log_names_its_extra(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "inspect_ai.log", None)
    with pytest.raises(ValueError, match=r"a\.eval: .*extra `inspect`"):
        read_transcripts(write("a.eval", "PK"))


@pytest.mark.parametrize(
    ("name", "episodes", "tasks", "successes", "turns"),
    [
        ("agentgym_conversations.jsonl.gz", 100, 100, 72, 1669),
        ("atif.json", 1, 1, 0, 2),
        ("inspect.eval", 1, 1, 1, 1),
        ("mini_swe_agent.traj.json", 1, 1, 0, 10),
        ("swe_agent.traj", 1, 1, 0, 12),
        ("tau_bench.json.gz", 200, 50, 84, 2454),
        ("verifiers_wiki_search.jsonl.gz", 600, 100, 487, 2917),
    ],
)
def test_real_logs(name, episodes, tasks, successes, turns):
    path = outside_data(f"logs/formats/{name}")
    if name.endswith(".eval"):
        pytest.importorskip("inspect_ai", reason="the extra `inspect` is not installed")
    logs = read_transcripts(path)
    assert (len(logs), len({each.task for each in logs})) == (episodes, tasks)
    assert sum(each.reward == 1 for each in logs) == successes
    assert sum(message["role"] == "assistant" for each in logs for message in each.messages) == turns
