"""A random episode gets the same turns, tokens and scores in every shape, and by every way into the gate."""

import json
import random
from typing import Any, NamedTuple

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from doomcut import Gate, Session, read_transcripts
from doomcut.rollout.gating.examples import examples_of
from support.proxy import Model, anthropic_events, anthropic_message, events, in_thread, proxied

SEEDS = range(5)
WORDS = ["shelf", "nut", "bolt", "count", "left", "order", "blue", "seven"]


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict
    result: Any


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list[Call]
    remark: str
    """What the user says to a reply that calls no tool."""
    tokens: int
    reasoning_tokens: int


class Episode(NamedTuple):
    prompt: list[dict]
    turns: list[Turn]
    reward: float


def random_episode(seed):
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))

    def call(name):
        status = "Error: no such item" if rng.random() < (0.1 if able else 0.6) else sentence()
        result = rng.choice([status, {"status": status}, [{"type": "file", "text": status}, {"size": 2}]])
        return Call(id=name, name=rng.choice(WORDS), arguments={"item": sentence()}, result=result)

    able = rng.random() < 0.5
    turns = []
    for number in range(rng.randint(3, 5 if able else 7)):
        calls = [call(f"call_{number}_{index}") for index in range(rng.choice([0, 1, 1, 2]))]
        reasoning = rng.choice(["", sentence()])
        turn = Turn(
            reasoning=reasoning,
            text=rng.choice(["", sentence()]) if calls else sentence(),
            calls=calls,
            remark=sentence(),
            tokens=rng.randint(5, 90),
            reasoning_tokens=rng.randint(5, 90) if reasoning else 0,
        )
        turns.append(turn)
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": sentence()}]
    return Episode(prompt, turns, reward=float(able))


def as_text(result):
    return result if isinstance(result, str) else json.dumps(result)


def total(turn):
    return turn.tokens + turn.reasoning_tokens


class Chat:
    """Each shape writes a turn as a loop would keep it, and as its API's server would send it."""

    path = "/v1/chat/completions"
    client_type = ChatCompletion

    def reply(self, turn):
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in turn.calls
        ]
        message = {"role": "assistant", "content": turn.text or None, "tool_calls": calls or None}
        return [message | {"reasoning_content": turn.reasoning}]

    def results(self, calls):
        return [{"role": "tool", "tool_call_id": call.id, "content": as_text(call.result)} for call in calls]

    def answers(self, turn):
        return self.results(turn.calls) if turn.calls else [{"role": "user", "content": turn.remark}]

    def usage(self, turn):
        details = {"completion_tokens_details": {"reasoning_tokens": turn.reasoning_tokens}}
        return {
            "prompt_tokens": 9,
            "completion_tokens": total(turn),
            "total_tokens": 9 + total(turn),
            **details,
        }

    def response(self, turn):
        choice = {"index": 0, "message": self.reply(turn)[0], "finish_reason": "stop"}
        return {"object": "chat.completion", "choices": [choice], "usage": self.usage(turn)}

    def stream(self, turn):
        [message] = self.reply(turn)
        deltas = [{"role": "assistant"}]
        deltas += [{"reasoning_content": letter} for letter in turn.reasoning]
        deltas += [{"content": letter} for letter in turn.text]
        for index, call in enumerate(message["tool_calls"] or []):
            deltas.append({"tool_calls": [call | {"index": index}]})
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        end = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
        return events(*chunks, end, {"choices": [], "usage": self.usage(turn)}) + b"data: [DONE]\n\n"

    def request(self, messages):
        return {"messages": messages}


class LooseChat(Chat):
    """Results stay structured under Llama's role, and the server counts the reasoning apart."""

    def results(self, calls):
        return [{"role": "ipython", "content": call.result} for call in calls]

    def usage(self, turn):
        return super().usage(turn) | {"completion_tokens": turn.tokens}


class Responses(Chat):
    path = "/v1/responses"
    client_type = Response

    def reply(self, turn):
        items = []
        if turn.reasoning:
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": turn.reasoning}]})
        if turn.text:
            content = [{"type": "output_text", "text": turn.text, "annotations": []}]
            items.append({"type": "message", "role": "assistant", "content": content})
        for call in turn.calls:
            arguments = json.dumps(call.arguments)
            items.append(
                {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}
            )
        return items

    def results(self, calls):
        return [
            {"type": "function_call_output", "call_id": call.id, "output": as_text(call.result)}
            for call in calls
        ]

    def response(self, turn):
        details = {"output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens}}
        usage = {"input_tokens": 9, "output_tokens": total(turn), "total_tokens": 9 + total(turn), **details}
        return {"object": "response", "status": "completed", "output": self.reply(turn), "usage": usage}

    def stream(self, turn):
        opening = {"type": "response.created", "response": {"status": "in_progress", "output": []}}
        return events(opening, {"type": "response.completed", "response": self.response(turn)})

    def request(self, messages):
        return {"instructions": messages[0]["content"], "input": messages[1:]}


class Anthropic(Chat):
    path = "/v1/messages"
    client_type = Message

    def reply(self, turn):
        blocks = (
            [{"type": "thinking", "thinking": turn.reasoning, "signature": "x"}] if turn.reasoning else []
        )
        blocks += [{"type": "text", "text": turn.text}] if turn.text else []
        for call in turn.calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        return [{"role": "assistant", "content": blocks}]

    def results(self, calls):
        blocks = []
        for call in calls:
            content = [{"type": "text", "text": as_text(call.result)}]
            blocks.append({"type": "tool_result", "tool_use_id": call.id, "content": content})
        return [{"role": "user", "content": blocks}]

    def response(self, turn):
        return anthropic_message(self.reply(turn)[0]["content"], tokens=total(turn))

    def stream(self, turn):
        return anthropic_events(self.response(turn))

    def request(self, messages):
        return {"system": messages[0]["content"], "messages": messages[1:]}


class OpenTelemetry(Chat):
    """It is a form of logs, and no server or client has it."""

    path = None
    client_type = None

    def reply(self, turn):
        parts = [{"type": "reasoning", "content": turn.reasoning}, {"type": "text", "content": turn.text}]
        for call in turn.calls:
            parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments})
        return [{"role": "assistant", "parts": parts}]

    def results(self, calls):
        parts = [{"type": "tool_call_response", "id": call.id, "response": call.result} for call in calls]
        return [{"role": "tool", "parts": parts}]

    def response(self, turn):
        return self.reply(turn)[0] | {"usage": {"output_tokens": total(turn)}}


SHAPES = [Chat(), LooseChat(), Responses(), Anthropic(), OpenTelemetry()]


def shapes(kept=SHAPES):
    return pytest.mark.parametrize("shape", kept, ids=lambda shape: type(shape).__name__)


def log_of(episode, shape, task="task"):
    messages = list(episode.prompt)
    for turn in episode.turns[:-1]:
        messages += [shape.response(turn), *shape.answers(turn)]
    messages.append(shape.response(episode.turns[-1]))
    return {"task": task, "reward": episode.reward, "messages": messages}


def features_of(example, turns):
    checkpoints = [
        (each.signals, each.text.features, each.text.words) for each in example.checkpoints[:turns]
    ]
    return example.outcome.turns, list(example.tokens), list(example.prefilled), checkpoints


def seen_by(session):
    return features_of(session.example(), len(session.scores)), session.scores


def checked(gate, log):
    session = gate.start("task")
    messages = log["messages"]
    for end in [index for index, each in enumerate(messages) if each.get("usage")][1:]:
        session.check(messages[:end])
    session.finish(log["reward"], messages)
    return session


@pytest.fixture(scope="module")
def cascade(tmp_path_factory):
    logs = [log_of(random_episode(seed), Chat(), task=str(seed)) for seed in range(100, 250)]
    path = tmp_path_factory.mktemp("shapes") / "cascade.json"
    Gate.fit(logs, recall=0.8).cascade.save(path)
    return path


@pytest.fixture(scope="module")
def gate(cascade):
    return Gate.load(cascade, mode="shadow")


@pytest.fixture(scope="module")
def expected(gate):
    """What the gate sees of each episode in the plainest shape: messages with their own `usage`."""
    seen = {}
    for seed in SEEDS:
        episode = random_episode(seed)
        log = log_of(episode, Chat())
        for index, each in enumerate(log["messages"]):
            if "choices" in each:
                usage = {"completion_tokens": each["usage"]["completion_tokens"]}
                log["messages"][index] = each["choices"][0]["message"] | {"usage": usage}
        session = checked(gate, log)
        assert session.example().tokens == [total(turn) for turn in episode.turns]
        assert len(set(session.scores) - {None}) == len(episode.turns) - 1
        seen[seed] = seen_by(session)
    return seen


def replies_of(turn, shape, form):
    """Return a reply as a loop keeps it, with the signals that it then has to pass."""
    if form == "messages":
        return shape.reply(turn), {"tokens": total(turn)}
    if form == "objects" and shape.client_type:
        return [shape.client_type.construct(**shape.response(turn))], {}
    return [shape.response(turn)], {}


@shapes()
@pytest.mark.parametrize("form", ["messages", "responses", "objects"])
@pytest.mark.parametrize("call", ["check", "check a window", "add"])
def test_in_a_loop(gate, expected, shape, form, call):
    for seed in SEEDS:
        episode = random_episode(seed)
        session = gate.start("task")
        session.check(episode.prompt)
        history = []
        for turn in episode.turns[:-1]:
            reply, signals = replies_of(turn, shape, form)
            if call == "add":
                session.add(reply, *shape.answers(turn), **signals)
            else:
                history = history if call == "check" else history[-1:]
                history.append(reply + shape.answers(turn))
                session.check(episode.prompt + [each for part in history for each in part], **signals)
        reply, signals = replies_of(episode.turns[-1], shape, form)
        session.finish(episode.reward, [each for part in history for each in part] + reply, **signals)
        assert seen_by(session) == expected[seed]


@shapes()
def test_in_a_log(gate, expected, shape, tmp_path):
    logs = [log_of(random_episode(seed), shape, task=str(seed)) for seed in SEEDS]
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps(log) + "\n" for log in logs))
    episodes = read_transcripts(path)
    for seed, episode, example in zip(SEEDS, episodes, examples_of(episodes, success_at=1), strict=True):
        features, scores = expected[seed]
        assert features_of(example, len(scores)) == features
        assert seen_by(checked(gate, vars(episode))) == expected[seed]


@shapes([shape for shape in SHAPES if shape.path])
def test_through_the_proxy(cascade, expected, gate, shape, tmp_path, monkeypatch):
    finished = []
    finish = Session.finish

    def finish_and_keep(session, *arguments, **signals):
        finished.append(session)
        return finish(session, *arguments, **signals)

    monkeypatch.setattr(Session, "finish", finish_and_keep)
    with (
        in_thread(Model().listening()) as model,
        proxied(model.url, tmp_path / "out", cascade=cascade, gate={"mode": "shadow"}) as client,
    ):
        for seed in SEEDS:
            episode = random_episode(seed)
            messages = list(episode.prompt)
            for number, turn in enumerate(episode.turns):
                streamed = (seed + number) % 2 == 0
                if streamed:
                    model.answers(shape.stream(turn), content_type="text/event-stream")
                else:
                    model.answers(shape.response(turn), content_type="application/json")
                request = shape.request(messages) | {"stream": streamed}
                names = {"X-Doomcut-Episode": str(seed), "X-Doomcut-Task": "task"}
                assert client.post(shape.path, json=request, headers=names).is_success
                messages += shape.reply(turn) + shape.answers(turn)
            assert client.reward(str(seed), episode.reward).json()["tokens"] == sum(map(total, episode.turns))
            assert seen_by(finished[-1]) == expected[seed]
    for seed, stored in zip(SEEDS, read_transcripts(tmp_path / "out"), strict=True):
        assert seen_by(checked(gate, vars(stored))) == expected[seed]
