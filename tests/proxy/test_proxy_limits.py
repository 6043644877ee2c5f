"""Requests and replies that are too large or too deep."""

import gzip
import json
import select
import socket
import tracemalloc

import brotli
import pytest

from doomcut import read_transcripts
from doomcut.rollout.proxy import dialects, episodes
from doomcut.rollout.proxy.bodies import decompressed
from doomcut.rollout.transcripts import limits
from support.proxy import assistant, completion, proxied, user

try:
    from compression import zstd
except ImportError:
    from backports import zstd

CHAT = "/v1/chat/completions"
NAMES = {"X-Doomcut-Episode": "a"}
MIB = limits.MIB


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_REQUEST", MIB)


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("br", lambda data: brotli.compress(data, quality=1)),
        ("zstd", zstd.compress),
        ("gzip, gzip", lambda data: gzip.compress(gzip.compress(data))),
    ],
    ids=["gzip", "br", "zstd", "twice"],
)
def test_a_body_is_not_expanded_far_beyond_the_limit(small_limit, encoding, compress):
    assert decompressed(compress(b"ab" * 1000), encoding) == b"ab" * 1000
    body = compress(bytes(48 * MIB))
    tracemalloc.start()
    try:
        with pytest.raises(limits.LimitError, match="1 MiB"):
            decompressed(body, encoding)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 * MIB


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/doomcut/reward"])
def test_a_request_over_a_limit_is_refused_and_its_episode_goes_on(model, client, path):
    client.ask("a", user("go"))
    too_large = gzip.compress(bytes(MIB)) * 65
    too_many = gzip.compress(b"[%b]" % (b"[]," * limits.MOST_REQUEST_VALUES))
    too_deep = gzip.compress(b"[" * 201 + b"0" + b"]" * 201)
    in_a_string = gzip.compress(b'"%b"' % (b"[]," * 3 * limits.MOST_REQUEST_VALUES), compresslevel=1)
    refusals = {
        too_large: "64 MiB",
        too_many: "1,000,000 values",
        too_deep: "200 levels",
        gzip.compress('"😀'.encode() + b"a" * 17 * MIB, compresslevel=1): "16 MiB for malformed",
        in_a_string: "in its strings",
    }
    for body, words in refusals.items():
        response = client.post(path, content=body, headers=NAMES | {"Content-Encoding": "gzip"})
        assert (response.status_code, response.headers["X-Should-Retry"]) == (413, "false")
        assert words in response.json()["error"]["message"]
    assert len(model.requests) == client.reward("a", 1).json()["turns"] == 1


def test_a_large_request_is_refused_before_it_is_all_read(small_limit, client):
    head = b"POST /v1/responses HTTP/1.1\r\nHost: a\r\nX-Doomcut-Episode: a\r\n"
    declared = head + b"Content-Length: 9000000000\r\n\r\n"
    chunked = head + b"Transfer-Encoding: chunked\r\n\r\nfffffff\r\n" + bytes(MIB + 1)
    for sent in (declared, chunked):
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20) as connection:
            connection.sendall(sent)
            assert connection.recv(99).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("kind", ["large", "expands", "deep"])
def test_a_reply_over_a_limit_reaches_the_agent_and_its_copy_is_used(small_limit, model, client, out, kind):
    padding = "[" * 300 + "]" * 300 if kind == "deep" else json.dumps("x" * 2 * MIB)
    body = json.dumps(completion({"content": "hello"}) | {"padding": "?"}).replace('"?"', padding).encode()
    if kind == "expands":
        model.answers(gzip.compress(body), headers={"Content-Encoding": "gzip"})
    else:
        model.answers(body)
    assert client.ask("a", user("go")).content == body
    del model.respond
    client.ask("a", user("go"), assistant("my copy"), user("one"))
    client.reward("a", 1)
    assert [each["content"] for each in read_transcripts(out)[0].messages] == [
        "go",
        "my copy",
        "one",
        "reply 2",
    ]


def test_text_is_limited_apart_from_images(model, client, monkeypatch):
    monkeypatch.setattr(dialects, "LONGEST_REQUEST_TEXT", 1000)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 5000}}
    history = [user([{"type": "text", "text": "a" * 600}, image]), assistant("reply 1")]
    assert client.ask("a", history[0]).is_success
    refused = client.ask("a", *history, user("b" * 600))
    assert refused.status_code == 413
    assert "1,000 characters" in refused.text
    assert client.ask("a", *history, user("shorter")).is_success
    assert len(model.requests) == client.reward("a", 1).json()["turns"] == 2


def test_a_large_text_with_an_emoji_is_refused_before_it_is_copied(client, monkeypatch):
    monkeypatch.setattr(dialects, "LONGEST_REQUEST_TEXT", MIB)
    request = json.dumps({"messages": [user("😀" + "a " * 2 * MIB)]}, ensure_ascii=False).encode()
    body = gzip.compress(request)
    tracemalloc.start()
    try:
        response = client.post(CHAT, content=body, headers=NAMES | {"Content-Encoding": "gzip"})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status_code == 413
    assert peak < 8 * len(request)


def test_a_full_proxy_refuses_new_episodes_first_and_loses_nothing(model, out):
    prompt = user("a" * 100_000)
    history = [prompt, assistant("reply 1")]
    with proxied(model.url, out, memory=1 / 1024) as client:
        assert client.ask("a", prompt).is_success
        assert client.ask("b", prompt).is_success
        assert client.ask("a", *history, user("b" * 100_000)).is_success
        history += [user("b" * 100_000), assistant("reply 2")]
        too_long = [*history, user("c" * 120_000)]
        refusals = {
            "over half of --memory": client.ask("c", prompt),
            "over --memory": client.ask("a", *too_long),
        }
        for words, response in refusals.items():
            assert (response.status_code, response.json()["error"]["code"]) == (503, "doomcut_memory")
            assert words in response.text
        assert len(model.requests) == 3
        assert client.reward("b", 0).is_success
        assert client.ask("a", *too_long).is_success
        assert client.reward("a", 1).json()["turns"] == 3
        for name in "cdefghijkl":  # all of the memory has come back
            assert client.ask(name, prompt).is_success
            assert client.reward(name, 1).json()["turns"] == 1


def test_bodies_in_flight_share_the_memory_and_rewards_still_get_through(model, out):
    head = b"POST /v1/responses HTTP/1.1\r\nHost: a\r\nX-Doomcut-Episode: b\r\nContent-Length: %d\r\n\r\n"

    def status_of_large_request():
        """Its head is enough for a refusal, so it takes no room from the other."""
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20) as probe:
            probe.sendall(head % MIB)
            answered, _, _ = select.select([probe], [], [], 0.05)
            return probe.recv(12)[-3:] if answered else None

    with proxied(model.url, out, memory=2 / 1024) as client:
        client.ask("a", user("go"))
        client.ask("other", user("go"))
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20) as connection:
            size = 2 * MIB - MIB // 8
            connection.sendall(head % size + bytes(size - 1))
            assert any(status_of_large_request() == b"503" for _ in range(400))
            assert client.reward("other", 1).is_success
        padded = {"messages": [user("go")], "padding": "a" * MIB}
        assert any(client.post(CHAT, json=padded, headers=NAMES).is_success for _ in range(400))


def test_an_episode_that_outgrows_a_record_is_lost(client, monkeypatch):
    monkeypatch.setattr(episodes, "LARGEST_TRANSCRIPT", MIB)
    for letter in "abcd":
        assert client.ask("a", user(letter * (MIB // 2))).is_success
    assert "grew over the limit of 1 MiB" in client.reward("a", 1).text
