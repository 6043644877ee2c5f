"""`read_transcripts` on the traces.jsonl that verifiers' own writer makes."""

import pytest

pytestmark = pytest.mark.verifiers
pytest.importorskip("verifiers.v1")

from verifiers.v1.episode import WireEpisode  # noqa: E402
from verifiers.v1.utils.trace_store import write_episode  # noqa: E402

from doomcut import read_transcripts  # noqa: E402

TASK = {"type": "Task", "data": {"idx": 3, "prompt": "go"}, "key": "k"}
CALL = {"id": "c", "name": "ls", "arguments": "{}"}


def node(parent, role, content, sampled=False, **more):
    return {"parent": parent, "sampled": sampled, "message": {"role": role, "content": content, **more}}


NODES = [
    node(None, "assistant", "an example"),
    node(0, "user", "go"),
    node(1, "assistant", "first", sampled=True, tool_calls=[CALL], reasoning_content="hm"),
    node(1, "assistant", "first", tool_calls=[CALL]),  # The harness sent it back without its reasoning.
    node(3, "tool", "x", tool_call_id="c"),
    node(4, "assistant", "second", sampled=True),
    node(5, "user", "thanks"),
]


def trace(**more):
    calls = [{"node": index, "usage": {"prompt_tokens": 1, "completion_tokens": index}} for index in (2, 5)]
    rewards = {"correct": {"score": 1}, "format": {"score": 1, "weight": 0.25}}
    fields = {"task": TASK, "agent": {"config": {}}, "nodes": NODES, "calls": calls, "rewards": rewards}
    return fields | {"ok": True} | more


def write(folder, *traces, **more):
    write_episode(folder, WireEpisode.model_validate({"task": TASK, "ok": True, "traces": traces} | more))


def test_each_sampled_message_is_a_turn(tmp_path):
    write(tmp_path, trace(), trace(agent={"config": {}, "trainable": False}), group={"id": "g"})
    [episode] = read_transcripts(tmp_path)
    assert (episode.task, episode.reward, episode.group) == ("k", 1.25, "g")
    assert [(each["role"], each["content"]) for each in episode.messages] == [
        ("user", "an example"),
        ("user", "go"),
        ("assistant", "first"),
        ("tool", "x"),
        ("assistant", "second"),
        ("user", "thanks"),
    ]
    assert [each["usage"]["completion_tokens"] for each in episode.messages if "usage" in each] == [2, 5]
    assert read_transcripts(tmp_path, reward="correct + 2*format")[0].reward == 3


def test_errors_aborts_and_corrections(tmp_path):
    write(tmp_path, ok=False)
    write(tmp_path, trace(rewards={"correct": None}))
    write(tmp_path, trace(metrics={"doomcut/aborted": 1}))
    write(tmp_path, trace(rewards={"correct": {"score": 1}, "doomcut": {"score": 7}}))
    read = [(each.reward, each.aborted) for each in read_transcripts(tmp_path)]
    assert read == [(None, False), (None, False), (None, True), (1, False)]


def test_a_training_run_s_steps_and_validation(tmp_path):
    for kind, step in (("train", 0), ("eval", 1), ("train", 2)):
        write(tmp_path, trace(), run={"type": "train", "id": "r", "work": {"type": kind, "step": step}})
    assert [each.group for each in read_transcripts(tmp_path)] == ["0", "2"]
