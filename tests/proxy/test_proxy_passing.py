"""What goes in comes out."""

import asyncio
import gzip
import json
import random
import socket
import threading

import brotli
import httpx
import pytest
from aiohttp import web

from doomcut import read_transcripts
from doomcut.rollout.proxy.upstream import Upstream
from support.proxy import completion, events, proxied, user

NAMES = {"X-Doomcut-Episode": "a", "X-Doomcut-Task": "task"}
CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("upstream", "path", "target"),
    [
        *((base, "/v1/models", "/v1/models") for base in ("", "/", "/v1", "/v1/")),
        *((base, "/health", "/health") for base in ("", "/v1")),
        ("/v1", "/chat/completions", CHAT),
        ("/v1", "/v1/messages?beta=true", "/v1/messages?beta=true"),
        ("/anthropic", "/v1/messages", "/anthropic/v1/messages"),
        ("/api", CHAT, "/api" + CHAT),
        ("/v1beta/openai", CHAT, "/v1beta/openai/chat/completions"),
        ("/openai/deployments/m?version=2", "/chat/completions?a=1", None),
        ("/v1", "//elsewhere/a%2Fb/../c?q=%20+", "//elsewhere/a%2Fb/../c?q=%20+"),
    ],
)
def test_either_address_may_end_in_v1(upstream, path, target):
    url = Upstream(f"http://127.0.0.1:8000{upstream}").target(path)
    assert (url.host, url.port) == ("127.0.0.1", 8000)
    assert url.raw_path_qs == (target or "/openai/deployments/m/chat/completions?a=1&version=2")


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "HEAD"])
def test_any_method_path_header_and_status(model, client, method):
    headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Location", "/moved"), ("Content-Type", "a/b")]
    model.answers(b"\xff\x00 moved", status=307, reason="Go On", headers=headers)
    path, body = "/v1/files/a%2Fb?x=%20&x=+", b"\x00\xfe" * (method != "HEAD")
    sent = [("Authorization", "Bearer key"), ("X-Own", "1"), ("X-Own", "é".encode())]
    direct = client.request(method, model.url + path, content=body, headers=sent)
    client.cookies.clear()
    passed = client.request(method, path, content=body, headers=[*sent, *NAMES.items()])

    def seen(request, body):
        headers = [each for each in request.raw_headers if each[0] not in (b"Host", b"Connection")]
        return request.method, request.raw_path, headers, body

    def got(response):
        headers = [each for each in response.headers.raw if each[0] != b"Date"]
        return response.status_code, response.reason_phrase, headers, response.content

    first, second = model.requests
    assert seen(*first) == seen(*second)
    assert got(direct) == got(passed)


@pytest.mark.parametrize("names", [{}, NAMES])
def test_large_bodies(model, client, names):
    text = random.Random(0).randbytes(4 * 2**20).hex()
    body = b'{ "messages" :[{"role":"user","content":"%b"}] }' % text.encode()
    model.answers(reply := json.dumps(completion({"content": text})).encode())
    for content in (body, iter([body[:99], body[99:]])):
        assert client.post(CHAT, content=content, headers=names).content == reply
        assert model.requests[-1][1] == body


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("br", brotli.compress)])
def test_compression_is_kept_both_ways_and_still_read(model, client, out, encoding, compress):
    reply = compress(json.dumps(completion({"content": "hello"})).encode())
    model.answers(reply, headers={"Content-Encoding": encoding})
    body = gzip.compress(json.dumps({"messages": [user("hi")]}).encode())
    with client.stream("POST", CHAT, content=body, headers=NAMES | {"Content-Encoding": "gzip"}) as response:
        assert b"".join(response.iter_raw()) == reply
    assert model.requests[0][1] == body
    client.reward("a", 1)
    assert [each["content"] for each in read_transcripts(out)[0].messages] == ["hi", "hello"]


def test_a_client_that_waits_for_100_continue(model, client):
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20) as connection:
        connection.sendall(
            b"POST /a HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
        )
        assert connection.recv(999).startswith(b"HTTP/1.1 100")
        connection.sendall(b"hi")
        assert connection.recv(999).startswith(b"HTTP/1.1 200")
    assert model.requests[0][1] == b"hi"


def delta(text):
    return events({"choices": [{"index": 0, "delta": {"content": text}}]})


@pytest.mark.parametrize("names", [{}, NAMES])
def test_each_chunk_arrives_before_the_next_is_made_and_leaving_ends_the_call(model, client, out, names):
    received, closed = threading.Semaphore(0), threading.Event()

    async def respond(request, _):
        await (response := web.StreamResponse()).prepare(request)
        try:
            for word in "abc":
                await response.write(delta(word))
                await asyncio.to_thread(received.acquire, timeout=20)
            await asyncio.sleep(60)
        finally:
            closed.set()

    model.respond = respond
    with client.stream("POST", CHAT, json={"messages": [user("hi")]}, headers=names) as response:
        for word, chunk in zip("abc", response.iter_raw(), strict=False):
            assert chunk == delta(word)
            received.release()
    assert closed.wait(20)
    assert client.metrics()["proxy/upstream_errors"] == 0
    if names:  # an agent may cut a stream at a stop word of its own
        client.reward("a", 1)
        assert read_transcripts(out)[0].messages[1]["content"] == "abc"


def test_leaving_before_the_first_byte_ends_the_call(model, client):
    closed = threading.Event()

    async def respond(*_):
        try:
            await asyncio.sleep(60)
        finally:
            closed.set()

    model.respond = respond
    with pytest.raises(httpx.ReadTimeout):
        client.post(CHAT, json={"messages": [user("hi")]}, headers=NAMES, timeout=1)
    assert closed.wait(20)


def test_a_stream_that_breaks_looks_broken(model, client):
    async def respond(request, _):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(delta("a"))
        await asyncio.sleep(0.1)
        request.transport.close()
        return response

    model.respond = respond
    with pytest.raises(httpx.RemoteProtocolError):
        client.ask("a", user("hi"))
    assert client.metrics()["proxy/upstream_errors"] == 1


def test_an_upstream_that_is_down_is_a_502_that_clients_retry(out):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with proxied(f"http://127.0.0.1:{closed.getsockname()[1]}", out) as client:
            response = client.ask("a", user("hi"))
            assert client.reward("a", None).json()["turns"] == 0
    assert (response.status_code, response.json()["error"]["code"]) == (502, "doomcut_upstream")
    assert "X-Should-Retry" not in response.headers


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"messages": 3}', b'{"messages": [3]}'],
    ids=range(5),
)
def test_a_request_that_cannot_be_read_is_the_upstream_s_to_judge(model, client, body):
    model.answers(b"no", status=422)
    response = client.post(CHAT, content=body, headers=NAMES)
    assert (response.status_code, response.content, model.requests[0][1]) == (422, b"no", body)
    assert (client.metrics()["proxy/ungated"], client.metrics()["proxy/open_episodes"]) == (1, 0)
