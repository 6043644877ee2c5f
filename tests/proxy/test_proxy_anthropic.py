"""Anthropic's Messages API, with the official client."""

import json
import re

import anthropic
import pytest

from doomcut import read_transcripts
from doomcut.rollout.proxy.bodies import parse_reply
from doomcut.rollout.proxy.replies import read_message
from support.proxy import anthropic_events, anthropic_message, proxied, user

NAMES = {"X-Doomcut-Episode": "a", "X-Doomcut-Task": "task"}
BLOCKS = [
    {"type": "thinking", "thinking": "Where is it?", "signature": "signed"},
    {"type": "text", "text": "I will look."},
    {"type": "tool_use", "id": "c1", "name": "look", "input": {"place": "étagère"}},
    {"type": "tool_use", "id": "c2", "name": "wait", "input": {}},
]
RESULTS = [
    {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "text", "text": "dark"}],
        "is_error": True,
    },
    {"type": "tool_result", "tool_use_id": "c2", "content": "done"},
]
SYSTEM = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]


def official(client):
    return anthropic.Anthropic(
        base_url=str(client.base_url), api_key="the-users-key", default_headers=NAMES, max_retries=5
    )


def ask(agent, messages, stream):
    fields = {"model": "m", "max_tokens": 99, "system": SYSTEM, "messages": messages}
    if not stream:
        return agent.messages.create(**fields)
    with agent.messages.stream(**fields) as events:
        return events.get_final_message()


def answer_with(model, stream, body):
    model.answers(body, content_type="text/event-stream" if stream else "application/json")


@pytest.mark.parametrize("stream", [False, True])
def test_an_episode_is_read_and_its_abort_is_raised_and_not_retried(model, out, aborting, stream):
    reply = anthropic_message(BLOCKS, tokens=31)
    answer_with(model, stream, anthropic_events(reply) if stream else reply)
    messages = [user("go")]
    with proxied(f"{model.url}/v1", out, **aborting) as client, official(client) as agent:
        for _ in range(2):
            got = ask(agent, messages, stream)
            messages += [{"role": "assistant", "content": got.content}, user(RESULTS)]
        with pytest.raises(anthropic.BadRequestError, match="Aborted: after turn 2 and 62 tokens") as stop:
            ask(agent, messages, stream)
        assert (stop.value.error_code, stop.value.type) == ("doomcut_aborted", "invalid_request_error")
        assert client.metrics()["proxy/requests"] == 3
        outcome = client.reward("a", None).json()
    assert (outcome["aborted"], outcome["turns"], outcome["tokens"]) == (True, 2, 62)
    assert [request.path for request, _ in model.requests] == ["/v1/messages"] * 2
    assert "the-users-key" in str(model.requests[0][0].headers)

    system, _, said, failed, done, *_ = read_transcripts(out)[0].messages
    assert system == {"role": "system", "content": "Be brief."}
    assert (said["reasoning_content"], said["content"]) == (got.content[0].thinking, got.content[1].text)
    calls = [(each["id"], json.loads(each["function"]["arguments"])) for each in said["tool_calls"]]
    assert calls == [(each.id, each.input) for each in got.content[2:]]
    assert failed == {"role": "tool", "tool_call_id": "c1", "content": "dark", "is_error": True}
    assert done == {"role": "tool", "tool_call_id": "c2", "content": "done"}


def test_a_stream_is_stored_as_the_plain_reply_is(model, client, out):
    reply = anthropic_message(BLOCKS)
    with official(client) as agent:
        for stream in (False, True):
            answer_with(model, stream, anthropic_events(reply) if stream else reply)
            ask(agent, [user("go")], stream)
            assert client.reward("a", 1).json()["stored"]
    plain, streamed = (out / "transcripts.jsonl").read_text().splitlines()
    assert json.loads(plain)["messages"] == json.loads(streamed)["messages"]


@pytest.mark.parametrize("index", [b'"index": 0, ', b'"index": 1, ', b""])
def test_blocks_that_share_an_index_stay_apart(index):
    reply = anthropic_message(BLOCKS)
    stream = re.sub(rb'"index": \d, ', index, anthropic_events(reply))
    assert read_message(parse_reply(stream, None)) == read_message([reply])


def test_an_overloaded_stream_and_a_count_of_tokens_are_not_turns(model, client):
    whole = anthropic_events(anthropic_message(BLOCKS))
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    cut = whole[: whole.index(b"event: content_block_stop")]
    with official(client) as agent:
        answer_with(model, True, cut + f"event: error\ndata: {json.dumps(error)}\n\n".encode())
        with pytest.raises(anthropic.APIStatusError, match="Overloaded"):
            ask(agent, [user("go")], stream=True)
        answer_with(model, False, {"input_tokens": 3})
        assert agent.messages.count_tokens(model="m", messages=[user("go on")]).input_tokens == 3
        answer_with(model, True, whole)
        ask(agent, [user("go"), user("Try again.")], stream=True)
    assert client.reward("a", 1).json()["turns"] == 1


def test_moving_cache_marks_and_a_paused_turn(model, client, out):
    def marked(text):
        return user([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}])

    searched = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "nuts"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "Found."},
    ]
    answer_with(model, False, anthropic_message(searched))
    said = {"role": "assistant", "content": searched}
    with official(client) as agent:
        ask(agent, [marked("go")], stream=False)
        ask(agent, [user("go"), said, marked("more")], stream=False)
        ask(agent, [user("go"), said, user("more"), said], stream=False)
    assert client.reward("a", 1).json()["turns"] == 3
    assert [each["content"] for each in read_transcripts(out)[0].messages if each["role"] == "user"] == [
        "go",
        "more",
    ]
