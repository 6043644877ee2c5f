"""Requests and replies that are too large or too deep."""

import gzip
import json
import socket
import tracemalloc

import brotli
import pytest

from doomcut import read_transcripts
from doomcut.rollout.proxy import episodes
from doomcut.rollout.proxy.bodies import decompressed
from doomcut.rollout.transcripts import limits
from support.proxy import assistant, completion, user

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
    too_deep = gzip.compress(b"[" * 201 + b"]" * 201)
    in_a_string = gzip.compress(b'"%b"' % (b"[]," * 3 * limits.MOST_REQUEST_VALUES), compresslevel=1)
    refusals = {
        too_large: "64 MiB",
        too_many: "1,000,000 values",
        too_deep: "200 levels",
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


def test_an_episode_that_outgrows_a_record_is_lost(client, monkeypatch):
    monkeypatch.setattr(episodes, "LARGEST_TRANSCRIPT", MIB)
    for letter in "abcd":
        assert client.ask("a", user(letter * (MIB // 2))).is_success
    assert "grew over the limit of 1 MiB" in client.reward("a", 1).text
