"""How streams are put together, and which replies are turns."""

import asyncio
import json

import httpx
import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from doomcut import read_transcripts
from doomcut.rollout.proxy.bodies import parse_reply
from doomcut.rollout.proxy.replies import read_completion, read_response
from support.proxy import assistant, completion, events, user

GO = user("go")
NUT = '{"item": "nut"}'
BOLT = '{"item": "bolt"}'


def chunk(delta, finish=None, **fields):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **fields}


def part(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def calls_of(message):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]


def replies_in_log(client, out):
    turns = client.reward("a", 1).json()["turns"]
    [episode] = read_transcripts(out)
    replies = [each["content"] for each in episode.messages if each["role"] == "assistant"]
    assert turns == len(replies)
    return replies


TWO_CALLS = {
    "one index": [part(0, "a", "stock", NUT), part(0, "b", "price", BOLT)],
    "one index, in pieces": [
        part(0, "a", "stock", NUT[:4]),
        part(0, arguments=NUT[4:]),
        part(0, "b", "price"),
        part(0, arguments=BOLT),
    ],
    "one index, interleaved by id": [
        part(0, "a", "stock"),
        part(0, "b", "price"),
        part(0, "a", arguments=NUT),
        part(0, "b", arguments=BOLT),
    ],
    "one index and no id": [part(0, "", "stock", NUT), part(0, "", "price", BOLT)],
    "one index and one id": [part(0, "a", "stock", NUT), part(0, "a", "price", BOLT)],
    "one id": [part(0, "a", "stock"), part(1, "a", "price", BOLT), part(0, arguments=NUT)],
    "no index": [part(id="a", name="stock"), part(arguments=NUT), part(id="b", name="price", arguments=BOLT)],
    "neither": [part(name="stock", arguments=NUT), part(name="price"), part(arguments=BOLT)],
    "an index for each part": [part(1, "a", "stock"), part(2, arguments=NUT), part(3, "b", "price", BOLT)],
    "an id for each part": [part(0, "a", "stock"), part(0, "x", arguments=NUT), part(1, "b", "price", BOLT)],
    "the name in each part": [
        part(0, "a", "stock", NUT[:4]),
        part(0, "a", "stock", NUT[4:]),
        part(1, "b", "price", BOLT),
        part(1, name="price", arguments=""),
    ],
    "the name in pieces": [part(0, "a", "st"), part(0, None, "ock", NUT), part(1, "b", "price", BOLT)],
    "sent again whole": [
        part(0, "a", "stock", NUT[:4]),
        part(0, arguments=NUT[4:]),
        part(0, "a", "stock", NUT),
        part(1, "b", "price", BOLT),
    ],
    "a placeholder first": [part(0, "a", "stock", "{}"), part(0, arguments=NUT), part(1, "b", "price", BOLT)],
    "a placeholder last": [part(0, "a", "stock", NUT), part(0, arguments="{}"), part(1, "b", "price", BOLT)],
    "objects": [part(0, "a", "stock", json.loads(NUT)), part(0, "b", "price", json.loads(BOLT))],
    "an empty part": [part(0, "a", "stock", NUT), part(1, "b", "price", BOLT), part(2)],
}


@pytest.mark.parametrize("parts", TWO_CALLS.values(), ids=TWO_CALLS)
def test_parallel_calls_however_the_server_marks_them(parts):
    for stream in ([chunk({"tool_calls": [each]}) for each in parts], [chunk({"tool_calls": parts})]):
        [message] = read_completion(stream).choices
        assert calls_of(message) == [("stock", NUT), ("price", BOLT)]


def test_equal_calls_under_one_index_stay_two_in_the_log(model, client, out):
    parts = [part(0, "a", "stock", NUT), part(0, "b", "stock", NUT)]
    model.answers(events(*(chunk({"tool_calls": [each]}) for each in parts), chunk({}, "tool_calls")))
    client.ask("a", GO)
    client.reward("a", 1)
    assert calls_of(read_transcripts(out)[0].messages[1]) == [("stock", NUT)] * 2


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    text=st.lists(st.text("ab{} é\n", min_size=1), max_size=3),
    arguments=st.lists(st.sampled_from([1, "", '{"}', {}, {"a": {"b": {}}}, [{}, {}]]), max_size=3),
    size=st.integers(1, 9),
)
def test_a_well_formed_stream_gives_what_the_official_client_does(text, arguments, size):
    deltas = [{"role": "assistant"}, *({"content": each} for each in text)]
    for index, value in enumerate(arguments):
        whole = json.dumps({"value": value})
        deltas.append({"tool_calls": [part(index, f"c{index}", "look", "") | {"type": "function"}]})
        for start in range(0, len(whole), size):
            deltas.append({"tool_calls": [part(index, arguments=whole[start : start + size])]})
    fields = {"id": "r", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    stream = [*(chunk(each, **fields) for each in deltas), chunk({}, "stop", **fields)]
    official = ChatCompletionStreamState()
    for each in stream:
        official.handle_chunk(ChatCompletionChunk.model_validate(each))
    theirs = official.get_final_completion().choices[0].message.model_dump()

    [ours] = read_completion(stream).choices
    assert (ours["content"] or None) == theirs["content"]
    assert calls_of({"tool_calls": []} | ours) == calls_of({"tool_calls": theirs["tool_calls"] or []})


HELLO = [chunk({"content": "hel"}), chunk({"content": "lo"}, "stop", usage={"completion_tokens": 7})]
SEVEN = {"completion_tokens": 7}
STREAMS = {
    "CRLF": events(*HELLO).replace(b"\n", b"\r\n"),
    "CR": events(*HELLO).replace(b"\n", b"\r"),
    "a byte order mark": b"\xef\xbb\xbf" + events(*HELLO),
    "no empty lines": events(*HELLO).replace(b"\n\n", b"\n") + b"data: [DONE]\n",
    "no space": events(*HELLO).replace(b"data: ", b"data:"),
    "data on several lines": events(*HELLO).replace(b'"delta": ', b'\ndata: "delta": '),
    "noise": b": {ping}\n\ndata: {keep-alive\n\nevent: x\nid: 1\n" + events(*HELLO) + b'data: {"cho',
    "a filter's chunk first": events({"choices": [], "prompt_filter_results": []}, *HELLO),
    "a blank usage last": events(*HELLO, {"choices": [], "usage": {"completion_tokens": 0}}),
    "usage in the choice": events(
        {"choices": [chunk({"content": "hello"}, "stop")["choices"][0] | {"usage": SEVEN}]}
    ),
    "usage under x_groq": events(chunk({"content": "hello"}, "stop", x_groq={"usage": SEVEN})),
    "the whole message last": events(*HELLO, completion({"content": "hello"}, tokens=7)),
    "the message so far in each chunk": events(
        {"choices": [{"delta": {"content": "hel"}, "message": assistant("hel")}]},
        {"choices": [{"delta": {"content": "lo"}, "message": assistant("hello"), "finish_reason": "stop"}]},
        {"usage": SEVEN},
    ),
    "parts": events(chunk({"content": [{"type": "text", "text": "hel"}]}), HELLO[1]),
}


@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
def test_streams_as_servers_write_them(stream):
    reply = read_completion(parse_reply(stream, encoding=None))
    assert ([each["content"] for each in reply.choices], reply.tokens, reply.whole) == (["hello"], 7, True)


@pytest.mark.parametrize("ends", [False, True])
def test_a_stream_of_responses_whose_last_event_lacks_the_output(ends):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "ok"}]}
    call = {"type": "function_call", "call_id": "c", "name": "stock", "arguments": ""}
    stream = [
        {"type": "response.output_item.done", "output_index": 0, "item": said},
        {"type": "response.output_item.added", "output_index": 1, "item": call},
        {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": NUT},
    ]
    if ends:
        stream.append({"type": "response.completed", "response": {"output": []}})
    reply = read_response(stream)
    assert (reply.choices[0]["content"], calls_of(reply.choices[0]), reply.whole) == (
        "ok",
        [("stock", NUT)],
        ends,
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("completion_tokens", "total"), [(10, 419), (410, 419)], ids=["apart", "inside"])
def test_reasoning_tokens_count_once(model, client, stream, completion_tokens, total):
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": completion_tokens,
        "total_tokens": total,
        "completion_tokens_details": {"reasoning_tokens": 400},
    }
    plain = completion({"content": "hello"}) | {"usage": usage}
    model.answers(events(chunk({"content": "hello"}, "stop"), {"usage": usage}) if stream else plain)
    client.ask("a", GO)
    assert client.reward("a", 1).json()["tokens"] == 410


ROLE = chunk({"role": "assistant", "content": ""})
ERROR = {"error": {"message": "No capacity."}}
NOT_REPLIES = {
    "a role and an error": events(ROLE, ERROR),
    "some text and an error": events(ROLE, chunk({"content": "Fo"}), ERROR),
    "an error as the reason": events(chunk({"content": "Fo"}), chunk({}, "error")),
    "half a call and an error": events(chunk({"tool_calls": [part(0, "a", "stock", "{")]}), ERROR),
    "only a role": events(ROLE) + b"data: [DONE]\n\n",
    "no choices": {"choices": []},
    "nothing": b"",
    "a web page": b"<html>Bad gateway</html>",
}


@pytest.mark.parametrize("retried", [True, False], ids=["a changed retry", "the last call"])
@pytest.mark.parametrize("body", NOT_REPLIES.values(), ids=NOT_REPLIES)
def test_a_call_that_failed_midway_is_not_a_turn(model, client, out, body, retried):
    if not retried:
        client.ask("a", GO)
    model.answers(body)
    client.ask("a", GO, *([] if retried else [assistant("reply 1"), user("one")]))
    del model.respond
    if retried:
        client.ask("a", GO, user("Go on."))
    assert replies_in_log(client, out) == ["reply 2" if retried else "reply 1"]


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("cut_by", ["upstream", "agent", "error"])
def test_half_a_reply_is_a_turn_only_if_the_agent_keeps_it(model, client, out, cut_by, kept):
    async def respond(request, _):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(events(chunk({"content": "Four"})))
        if cut_by == "error":
            await response.write(events(ERROR))
            return response
        await asyncio.sleep(60 if cut_by == "agent" else 0.05)
        request.transport.close()
        return response

    model.respond = respond
    names = {"X-Doomcut-Episode": "a"}
    with client.stream("POST", "/v1/chat/completions", json={"messages": [GO]}, headers=names) as response:
        if cut_by == "agent":
            next(response.iter_raw())
        elif cut_by == "upstream":
            with pytest.raises(httpx.RemoteProtocolError):
                response.read()
        else:
            response.read()
    del model.respond
    client.ask("a", GO, *([assistant("Four")] if kept else []), user("Go on."))
    assert replies_in_log(client, out) == (["Four", "reply 2"] if kept else ["reply 2"])


def test_a_whole_reply_that_the_agent_throws_away_is_not_a_turn(client, out):
    history = [GO, assistant("reply 1"), user("one")]
    client.ask("a", GO)
    client.ask("a", *history)
    client.ask("a", *history, user("Use the format."))
    assert replies_in_log(client, out) == ["reply 1", "reply 3"]
    assert user("Use the format.") in read_transcripts(out)[0].messages


def test_an_agent_that_goes_back_has_each_reply_as_a_turn(client, out):
    first = [GO, assistant("reply 1"), user("one")]
    client.ask("a", GO)
    client.ask("a", *first)
    client.ask("a", *first, assistant("reply 2"), user("a dead end"))
    client.ask("a", *first)
    client.ask("a", *first, assistant("reply 4"), user("better"))
    assert replies_in_log(client, out) == [f"reply {number}" for number in range(1, 6)]


@pytest.mark.parametrize(
    ("path", "field", "answer"),
    [
        ("/v1/chat/completions", "messages", [{"role": "ipython", "content": "seen"}]),
        ("/v1/chat/completions", "messages", [{"role": "critic", "content": "seen"}]),
        ("/v1/responses", "input", [{"id": "msg_1"}, user("seen")]),
        ("/v1/responses", "input", [{"type": "item_reference", "id": "msg_1"}, user("seen")]),
        ("/v1/responses", "input", [{"type": "from_the_future"}, user("seen")]),
    ],
)
def test_unusual_roles_and_items_are_read(model, client, path, field, answer):
    if field == "input":
        model.answers({"status": "completed", "output": [assistant("act")], "usage": {"output_tokens": 5}})
    for turn in range(4):
        client.ask("a", path=path, **{field: [GO, *[assistant("act"), *answer] * turn]})
    outcome = client.reward("a", 1).json()
    assert (outcome["turns"], outcome["tokens"], client.metrics()["proxy/ungated"]) == (4, 20, 0)


@pytest.mark.parametrize("first", [False, True], ids=["midway", "at the start"])
def test_an_episode_with_a_turn_that_cannot_be_seen_is_lost(client, first):
    if not first:
        client.ask("a", path="/v1/completions", prompt="go")
    assert client.ask("a", path="/v1/completions", prompt=[1, 2]).is_success
    assert client.ask("a", path="/v1/completions", prompt="go on").is_success
    lost = client.reward("a", 1)
    assert lost.status_code == 410
    assert "token ids" in lost.json()["error"]["message"]
    client.ask("a", GO)
    assert client.reward("a", 1).json()["turns"] == 1


def test_an_unreadable_request_that_the_upstream_refuses_loses_nothing(model, client, out):
    client.ask("a", GO)
    model.answers(b"no", status=422)
    client.post("/v1/chat/completions", json={"messages": 3}, headers={"X-Doomcut-Episode": "a"})
    del model.respond
    client.ask("a", GO, assistant("reply 1"), user("one"))
    assert replies_in_log(client, out) == ["reply 1", "reply 3"]
