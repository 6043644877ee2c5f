"""One episode under a gate whose verdicts are known."""

import asyncio
import dataclasses
import json
import pickle
import subprocess
import sys
from collections import deque

import numpy as np
import pytest

from doomcut import Gate, Outcome
from doomcut.rollout.gating.adapting import task_name
from doomcut.rollout.gating.transcript import Transcript
from doomcut.rollout.transcripts.messages import convert
from support.gates import flags_from, turn


def test_the_gate_loads_neither_torch_nor_ray():
    program = (
        "import sys, doomcut; doomcut.Gate().start('a').finish(1); print(doomcut.__version__, *sys.modules)"
    )
    version, *loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert version[0].isdigit()
    assert not {"torch", "ray", "transformers", "sklearn", "pandas", "gymnasium"} & set(loaded)


def test_an_abort_has_no_reward_whatever_the_caller_passes():
    session = flags_from(2, audit_probability=1e-9).start("task")
    first, second = session.check(turn()), session.check(turn() * 2)
    assert (first.stop, first.flagged, second.stop, second.flagged) == (False, False, True, True)
    assert second.score == pytest.approx(0.75)
    assert second.reason == "Aborted: after turn 2 and 4 characters, its failure score is 0.75."
    assert session.check(turn() * 3).stop
    outcome = session.finish(0, turn() * 3)
    assert (outcome.reward, outcome.aborted, outcome.flag_turn) == (None, True, 2)
    assert outcome.corrected_reward == pytest.approx(0.25)


def test_asking_again_gives_the_same_answer_and_tosses_nothing():
    gate, stops = flags_from(1, audit_probability=0.5), 0
    for _ in range(200):
        session = gate.start("task")
        first = session.check(turn())
        assert session.check(turn()) == asyncio.run(session.acheck(turn())) == first
        assert session.check(turn() * 2).stop == first.stop
        assert session.check(turn()) == first
        assert session.finish(1) is session.finish(1)
        stops += first.stop
    assert 75 < stops < 125
    assert (gate.metrics()["episodes/total"], gate.metrics()["episodes/aborted"]) == (200, stops)


def test_paired_runs_toss_the_same_coins_in_any_order():
    def stops(order, seed=0):
        gate = flags_from(1, audit_probability=0.5, seed=seed)
        return {n: gate.start("task", visit=n // 4, sample=n % 4).check(turn()).stop for n in order}

    assert stops(range(40)) == stops(range(40)[::-1]) != stops(range(40), seed=1)


def test_an_outcome_survives_json_and_pickling():
    session = flags_from(1, audit_probability=0.999).start(np.int64(7), visit=np.int64(1))
    session.check(turn(), tokens=np.int64(3))
    outcome = session.finish(np.float32(2), turn() * 2)
    assert outcome.corrected_reward == pytest.approx(0.25 + 1.75 / 0.999)
    assert Outcome(**json.loads(json.dumps(dataclasses.asdict(outcome)))) == outcome
    assert pickle.loads(pickle.dumps(outcome)) == outcome


@pytest.mark.parametrize(
    ("fields", "signals", "counted", "tokens"),
    [
        ({}, {"tokens": 5}, "tokens", 5),
        ({}, {"logprobs": [-0.1] * 4}, "tokens", 4),
        ({"usage": {"completion_tokens": 7}}, {}, "usage", 7),
        ({"usage": None, "tool_calls": None, "reasoning_content": "hm"}, {}, "characters", 12),
        ({"content": [{"type": "text", "text": "abc"}, {"type": "image_url"}]}, {}, "characters", 3),
        (
            {"content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
            {},
            "characters",
            3,
        ),
    ],
)
def test_it_says_how_it_counted(fields, signals, counted, tokens):
    session, messages = Gate().start("task"), turn("ten chars!", **fields)
    assert session.check(messages, **signals).counted == counted
    outcome = session.finish(1, messages * 2)  # the last reply, without signals, at the rate of the first
    assert (outcome.counted, outcome.tokens, outcome.turns) == (counted, 2 * tokens, 2)


def test_plain_text():
    session = flags_from(3, audit_probability=1e-9).start("task")
    texts = ["one", "one two", "one two", "one", "one two three"]
    assert [session.check(text).stop for text in texts] == [False, False, False, False, True]
    assert session.finish(None).turns == 3


def test_plain_text_whose_end_is_rewritten():
    session, text = Gate().start("task"), ""
    for _ in range(3):
        text += "0123456789"
        session.check(text + "Next:")
    outcome = session.finish(1, text + "0123456789")
    assert (outcome.turns, outcome.tokens) == (4, 55)


def test_counts_that_begin_late_do_not_mix_with_characters():
    session = Gate().start("task")
    session.check(turn("x" * 400) * 3, tokens=100)
    assert session.finish(1, deque(turn("x" * 400) * 4)).tokens == 400


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        *(
            (text, True)
            for text in ("ValueError: no", '{"errors": ["bad"]}', "Could not find it", "2 failed")
        ),
        *(
            (text, False)
            for text in ('{"error": ""}', '{"error": null}', "12 passed, 0 failed", "Terror Street")
        ),
    ],
)
def test_which_answers_read_as_errors_even_if_they_come_after_the_check(answer, error):
    prompt, late, messages = Transcript(), Transcript(), turn(answer=answer)
    prompt.read(messages, {})
    late.read(messages[:1], {})
    late.read(messages + messages[:1], {})
    assert prompt.checkpoints[0].signals["error"] == late.checkpoints[1].signals["error"] == error


def test_a_visit_s_episodes_have_coins_of_their_own():
    gate = flags_from(1, audit_probability=0.5)
    stops = [gate.start("task", visit=7).check(turn()).stop for _ in range(20)]
    gate = flags_from(1, audit_probability=0.5)
    assert stops == [gate.start("task", visit=7, sample=n).check(turn()).stop for n in range(20)]
    assert set(stops) == {True, False}


@pytest.mark.parametrize("kept", [400, 20])
def test_each_message_is_read_once_even_in_a_window(kept):
    class Counting(dict):
        reads = 0

        def __getitem__(self, key):
            Counting.reads += key == "content"
            return super().__getitem__(key)

    session, messages = flags_from(999).start("task"), []
    for _ in range(200):
        messages += map(Counting, turn())
        session.check(messages[-kept:])
    assert Counting.reads <= (400 if kept == 400 else 800)  # a window's last known turn is read again
    assert session.finish(None).turns == 200


@pytest.mark.parametrize(
    ("signals", "problem"),
    [
        ({}, "activation= of width 2"),
        ({"activation": [1, 2, 3]}, "width 2"),
        ({"activation": [np.nan, 1]}, "finite activation"),
    ],
)
def test_without_its_signals_an_episode_runs_on_and_is_counted(signals, problem):
    gate = flags_from(1, layer=3, audit_probability=1e-9)
    session = gate.start("task")
    decision = session.check(turn(), **signals)
    assert (decision.stop, decision.score, problem in decision.reason) == (False, None, True)
    assert session.check(turn() * 2, activation={3: np.ones(2), 5: np.ones(9)}).stop
    session.finish(None)
    assert (gate.metrics()["gate/decisions"], gate.metrics()["gate/unanswered"]) == (2, 1)


@pytest.mark.parametrize("make", [Gate, lambda: flags_from(9)])
def test_a_session_that_is_never_finished_is_lost_and_no_reward(make):
    gate = make()
    gate.start("task").finish(1)
    for _ in range(50):
        gate.start("task").check(turn())
    gate.start("task").finish(None)
    metrics = gate.metrics()
    assert (metrics["episodes/lost"], metrics["stop/error"], metrics["reward/mean_estimated"]) == (50, 1, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.check([{"content": "hi"}]), "an object with a `role`"),
        (lambda s: s.check(turn()[0]), "list of dicts"),
        (lambda s: s.check(turn(), tokens=-1), "cannot be -1"),
        (lambda s: s.check(turn(), mine=[1, 2]), "mine must be one number"),
        (lambda s: s.check(turn(), logprobs=[{"logprob": -1}]), "logprobs must be a flat list"),
        (lambda s: s.check(turn(), activation=np.ones((2, 2))), "activation must be a flat list"),
        (lambda s: s.check(turn(), activation={"l12": [1]}), "layers' numbers"),
        (lambda s: s.finish(np.nan), "finite number"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(call, message):
    session = flags_from(1, audit_probability=1).start("task")
    with pytest.raises(ValueError, match=message):
        call(session)
    assert session.check(turn()).flagged
    assert session.finish(1, turn() * 2).turns == 2


def test_misuse_is_refused():
    session = Gate().start("task")
    session.check(turn("a"))
    session.finish(1)
    with pytest.raises(RuntimeError, match="finished"):
        session.check(turn() * 2)
    with pytest.raises(TypeError, match="SharedGate"):
        pickle.dumps(Gate())
    for settings in ({"recall": 90}, {"audit_probability": 0}, {"guarantee": "always"}, {"recal": 0.9}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            Gate(**settings)


def test_anthropic_s_messages_are_read_live_as_they_are_in_a_log():
    messages = [{"role": "user", "content": "Count the rows."}]
    for number, failed in enumerate([True, False]):
        call = {"type": "tool_use", "id": str(number), "name": "sql", "input": {"table": number}}
        result = {"type": "tool_result", "tool_use_id": str(number), "content": "No.", "is_error": failed}
        said = [{"type": "thinking", "thinking": "Hm."}, call]
        messages.append({"role": "assistant", "content": said, "usage": {"output_tokens": 7}})
        messages.append({"role": "user", "content": [result, result]})
    live, logged = Transcript(), Transcript()
    for end in (3, 3, 5, 5):
        live.read(messages[:end], {})
    logged.read(convert(messages), {})
    for ours, theirs in zip(live.checkpoints, logged.checkpoints, strict=True):
        assert (ours.signals, ours.text.features) == (theirs.signals, theirs.text.features)
    assert (live.tokens, live.checkpoints[-1].text.errors) == ([7, 7], 1)


def test_add_takes_one_turn_at_a_time_and_decides_as_check_does():
    session = flags_from(3, audit_probability=1e-9).start("task")
    assert not session.add("go", "ok", tokens=5).stop
    assert not asyncio.run(session.aadd("go", "ok", tokens=5)).stop
    assert session.add("go", "ok", tokens=5).stop
    outcome = session.finish(None)
    assert (outcome.turns, outcome.tokens, outcome.aborted) == (3, 15, True)
    with pytest.raises(RuntimeError, match="finished"):
        session.add("go")


def test_tasks_that_differ_only_in_an_array_or_in_bytes_get_names_of_their_own():
    prompts = [{"seen": each} for each in (np.zeros(3), np.ones(3), b"one", b"two", memoryview(b"three"))]
    assert len(set(map(task_name, prompts))) == len(prompts)
    assert task_name({"seen": np.zeros(3)}) == task_name(prompts[0])
