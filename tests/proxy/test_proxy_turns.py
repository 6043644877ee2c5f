"""Which requests are turns, and what the transcripts hold."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from aiohttp import web

from doomcut import read_transcripts
from doomcut.rollout.proxy.errors import log, warn_once
from support.proxy import assistant, completion, events, proxied, user

GO, NAMES = user("go"), {"X-Doomcut-Episode": "a", "X-Doomcut-Task": "task"}


def logged(client, out):
    turns = client.reward("a", 1).json()["turns"]
    [episode] = read_transcripts(out)
    assert turns == sum(each["role"] == "assistant" for each in episode.messages)
    assert client.metrics()["proxy/gate_errors"] == client.metrics()["proxy/ungated"] == 0
    return episode.messages


def texts(client, out):
    return [each["content"] for each in logged(client, out)]


def official(client):
    return openai.OpenAI(base_url=str(client.base_url.join("/v1")), api_key="key", default_headers=NAMES)


R1, R2, O1, O2 = assistant("reply 1"), assistant("reply 2"), user("one"), user("two")
HISTORIES = {
    "whole": [[GO], [GO, R1, O1], [GO, R1, O1, R2, O2]],
    "trimmed": [[GO], [GO, R1, O1], [GO, R2, O2]],
    "rewritten": [[GO], [GO, assistant("r"), O1], [user("summary"), assistant("r"), O2]],
    "without replies": [[GO], [GO, O1], [GO, O1, O2]],
    "only the latest": [[GO], [O1], [O2]],
    "scratchpad": [[GO], [user("go\nreply 1\none")], [user("go\nreply 1\none\nreply 2\ntwo")]],
    "prefilled": [[GO], [GO, R1, O1, assistant("So")], [GO, R1, O1, R2, O2, assistant("So")]],
}


@pytest.mark.parametrize("history", HISTORIES)
def test_however_the_agent_keeps_its_history(client, out, history):
    for request in HISTORIES[history]:
        client.ask("a", *request)
    assert texts(client, out) == ["go", "reply 1", "one", "reply 2", "two", "reply 3"]


def test_few_shot_examples_are_not_turns(model, out, aborting):
    prompt = [user("q"), assistant("a"), user("q"), assistant("b"), GO]
    with proxied(model.url, out, **aborting) as client:
        codes = [client.ask("a", *prompt, *[R1, O1, R2, O2][:end]).status_code for end in (0, 2, 4)]
        assert codes == [200, 200, 400]
        assert len(logged(client, out)) == 9
        assert client.reward("a", None).json()["tokens"] == 10


def test_a_repeat_adds_no_turn_and_the_reply_that_was_kept_counts(client, out):
    client.ask("a", GO)
    client.ask("a", GO, temperature=0.5)
    client.ask("a", GO, R1, O1)
    client.ask("a", GO, R1, O1)
    client.ask("a", GO, R1, O1, assistant("reply 3"), O2)
    client.ask("a", GO, R1, O1)  # it was held up on its way
    assert client.metrics()["proxy/repeats"] == 3
    assert texts(client, out) == ["go", "reply 1", "one", "reply 3", "two", "reply 5"]
    assert client.metrics()["episodes/total"] == 1


def test_failed_calls_are_not_turns(model, client, out):
    client.ask("a", GO)
    model.answers({"error": "too long"}, status=400)
    client.ask("a", GO, R1, O1)
    client.ask("a", GO, R1, O1)
    del model.respond
    client.ask("a", R1, O1)
    assert texts(client, out) == ["go", "reply 1", "one", "reply 4"]


TOO_LONG = {"message": "too long", "code": "context_length_exceeded"}
STARTED = {"type": "response.created", "response": {"output": [], "error": None}}
FAILED = {"status": "failed", "output": [], "error": TOO_LONG}


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("messages", {"error": TOO_LONG}),
        ("messages", events({"error": TOO_LONG}) + b"data: [DONE]\n\n"),
        ("input", FAILED),
        ("input", events(STARTED, {"type": "error", **TOO_LONG})),
        ("input", events(STARTED, {"type": "response.failed", "response": FAILED})),
    ],
    ids=range(5),
)
def test_an_error_under_status_200_is_not_a_turn(model, client, out, field, body):
    client.ask("a", GO)
    model.answers(body)
    path = "/v1/responses" if field == "input" else "/v1/chat/completions"
    client.ask("a", path=path, **{field: [GO, R1, O1]})
    del model.respond
    client.ask("a", R1, O1)
    assert texts(client, out) == ["go", "reply 1", "one", "reply 3"]


def test_a_stream_that_the_agent_leaves_open_is_a_turn_once_it_goes_on(model, out, aborting):
    async def respond(request, _):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(events({"choices": [{"delta": {"content": f"reply {len(model.requests)}"}}]}))
        await asyncio.sleep(60)

    model.respond = respond
    with proxied(model.url, out, **aborting) as client, official(client) as agent:
        streams, messages = [], [GO]
        for answer in (O1, O2):
            streams.append(agent.chat.completions.create(model="m", messages=messages, stream=True))
            messages += [assistant(next(streams[-1]).choices[0].delta.content), answer]
        with pytest.raises(openai.BadRequestError, match="doomcut_aborted"):
            agent.chat.completions.create(model="m", messages=messages, stream=True)
        assert texts(client, out) == ["go", "reply 1", "one", "reply 2", "two"]


def test_a_stuck_agent_with_a_window_repeats_its_request_as_new_turns(model, client, out):
    model.answers(completion({"content": "reply 1"}))
    for request in ([GO], [GO, R1, O2], [GO, R1, O1], [GO, R1, O1]):
        client.ask("a", *request)
    client.ask("a", GO, R1, O1, headers={"X-Stainless-Retry-Count": "1"})
    assert texts(client, out) == ["go", "reply 1", "two", "reply 1", "one", "reply 1", "one", "reply 1"]


def test_of_several_choices_the_one_that_was_kept_is_the_turn(model, client, out):
    model.answers(completion({"content": "x"}, {"content": "y"}, tokens=12))
    client.ask("a", GO, n=2)
    client.ask("a", GO, assistant("y"), O1, n=2)
    messages = logged(client, out)
    assert [each["content"] for each in messages] == ["go", "y", "one", "x"]
    assert messages[1]["usage"] == {"completion_tokens": 12}


def test_concurrent_requests_of_one_episode_are_a_turn_each(model, client, out):
    client.ask("a", GO)
    together = threading.Barrier(3, timeout=20)

    async def respond(_, body):
        await asyncio.to_thread(together.wait)
        return web.json_response(completion({"content": json.loads(body)["messages"][-1]["content"].upper()}))

    model.respond = respond
    with ThreadPoolExecutor(3) as pool:
        assert {each.status_code for each in pool.map(lambda w: client.ask("a", user(w)), "xyz")} == {200}
    del model.respond
    client.ask("a", GO, R1, O1)
    replies = [each["content"] for each in logged(client, out) if each["role"] == "assistant"]
    assert sorted(replies) == ["X", "Y", "Z", "reply 1", "reply 5"]


def test_tool_calls_and_usage_streamed_in_pieces(model, client, out):
    def piece(index, **function):
        call = {"index": index, "function": function} | ({"id": f"c{index}"} if "name" in function else {})
        return {"tool_calls": [call]}

    deltas = [{"reasoning_content": "hm"}, {"reasoning_content": "m"}, {"content": "é"}, {"content": "h"}]
    deltas += [
        piece(0, name="f"),
        piece(1, name="g", arguments="{}"),
        *(piece(0, arguments=a) for a in "[1]"),
    ]
    stream = b": ping\r\n\r\n" + events(
        *({"choices": [{"index": 0, "delta": each}], "usage": None} for each in deltas),
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]},
        {"choices": [], "usage": {"completion_tokens": 17}},
    )

    async def respond(request, _):
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        for start in range(0, len(stream), 70):
            await response.write(stream[start : start + 70])
            await asyncio.sleep(0.001)
        await response.write(b"data: [DONE]\n\n")
        await asyncio.sleep(1)  # the client goes on before the stream is closed
        return response

    model.respond = respond
    with official(client) as agent:
        chunks = list(agent.chat.completions.create(model="m", messages=[GO], stream=True))
    assert chunks[-1].usage.completion_tokens == 17
    calls = [
        {"id": f"c{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate([("f", "[1]"), ("g", "{}")])
    ]
    more = {"tool_calls": calls, "reasoning_content": "hmm", "usage": {"completion_tokens": 17}}
    assert logged(client, out)[1] == assistant("éh") | more


def test_an_unreadable_reply_is_taken_from_the_agent(model, client, out):
    model.answers(b"\x00", headers={"Content-Encoding": "unheard-of"})
    client.ask("a", GO)
    client.ask("a", GO, R1, O1)
    assert texts(client, out) == ["go", "reply 1", "one", ""]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kept_upstream", [False, True])
def test_the_responses_api(model, out, aborting, stream, kept_upstream):
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "ok"}]}
    output = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}, said, call]
    reply = {"id": "r", "status": "completed", "output": output, "usage": {"output_tokens": 9}}
    streamed = events(
        {"type": "response.created", "response": {}}, {"type": "response.completed", "response": reply}
    )
    model.answers(streamed if stream else reply, content_type="application/json")
    result = {"type": "function_call_output", "call_id": "c", "output": "dark"}
    with proxied(model.url, out, **aborting) as client, official(client) as agent:

        def ask(turn):
            given = {"input": [GO, *[*output, result] * turn] if turn else "go"}
            if kept_upstream and turn:
                given = {"input": [result], "previous_response_id": f"r{turn}"}
            assert list(agent.responses.create(model="m", instructions="be", stream=stream, **given))

        ask(0)
        ask(1)
        with pytest.raises(openai.BadRequestError, match="doomcut_aborted"):
            ask(2)
        messages = logged(client, out)
    assert [each["content"] for each in messages] == ["be", "go", "ok", "dark", "ok", "dark"]
    assert (messages[2]["reasoning_content"], messages[2]["usage"]) == ("hm", {"completion_tokens": 9})
    assert messages[2]["tool_calls"][0]["function"] == {"name": "look", "arguments": "{}"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_plain_completions(model, client, out):
    model.answers({"choices": [{"text": " act", "finish_reason": "stop"}], "usage": {"completion_tokens": 1}})
    with official(client) as agent:
        for prompt in ("Q:", "Q: act\nseen\nQ:"):
            agent.completions.create(model="m", prompt=prompt)
    assert texts(client, out) == ["Q:", " act", "seen\nQ:", " act"]


def test_what_has_no_turns_is_passed_on_with_one_notice(client, caplog):
    warn_once.cache_clear()
    log.addHandler(caplog.handler)
    for _ in range(2):
        assert client.ask("a", path="/v1/completions", prompt=[1, 2]).is_success
        assert client.ask("a", path="/v1/responses", input="go", conversation="c").is_success
        assert client.ask("a", path="/v1/embeddings", input="go").is_success
        assert client.post("/v1/chat/completions", json={"messages": [GO]}).is_success
    log.removeHandler(caplog.handler)
    assert len(set(caplog.records)) == len(set(caplog.messages)) == 4
    assert (client.metrics()["proxy/ungated"], client.metrics()["proxy/open_episodes"]) == (8, 0)


def test_an_episode_without_a_task_is_named_by_its_prompt(client):
    for name, prompt in zip("abc", "xxy", strict=True):
        client.ask(name, user(prompt), headers={"X-Doomcut-Task": ""})
    a, b, c = (client.reward(name, 0).json()["task"] for name in "abc")
    assert a == b != c
