"""Every turn counts once, however a loop trims its history, and whether it uses `check` or `add`."""

import copy
import random

import pytest

from doomcut import Gate
from doomcut.rollout.gating.transcript import Transcript
from support.gates import turn
from support.manual import blocks

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Book a room."}]
TURNS = 11


def flat(turns):
    return [message for each in turns for message in each]


def summarised(role, kept):
    """After every fourth turn, a summary takes the place of all but the last few."""

    def shown(turns):
        start = max(0, (len(turns) - 1) // 4 * 4 - kept)
        summary = [{"role": role, "content": f"Summary of {start} turns."}] if start else []
        return PROMPT + summary + flat(turns[start:])

    return shown


def edited(edit, window=TURNS):
    return lambda turns: PROMPT + flat(edit(*each) for each in turns[-window:-1]) + turns[-1]


def masked(reply, result, screenshot):
    return [reply, result | {"content": "[removed]"}]


def without_reasoning(reply, *answers):
    return [reply | {"content": reply["content"].partition("</think>")[2]}, *answers]


HISTORIES = {
    "whole": lambda turns: PROMPT + flat(turns),
    "window of 1": lambda turns: PROMPT + turns[-1],
    "window of 3": lambda turns: PROMPT + flat(turns[-3:]),
    "last 5 messages": lambda turns: (PROMPT + flat(turns))[-5:],
    "first and last turns": lambda turns: PROMPT + turns[0] + flat(turns[1:][-2:]),
    "no old screenshots": edited(lambda reply, result, screenshot: [reply, result]),
    "no old results": edited(masked),
    "no old results, in a window": edited(masked, window=3),
    "no old reasoning": edited(without_reasoning),
    "no old replies": edited(lambda reply, *answers: [reply | {"content": "..."}, *answers]),
    "a user's summary": summarised("user", kept=0),
    "a user's summary and 2 turns": summarised("user", kept=2),
    "an assistant's summary": summarised("assistant", kept=0),
    "an assistant's summary and 2 turns": summarised("assistant", kept=2),
}


def episode(seed, actions, answers):
    rng = random.Random(seed)
    return [
        [
            {"role": "assistant", "content": f"<think>Hm.</think>click {rng.randrange(actions)}"},
            {"role": "tool", "content": f"page {rng.randrange(answers)}"},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:AAAA"}}]},
        ]
        for _ in range(TURNS)
    ]


def features(transcript):
    checkpoints = [(each.signals, each.text.features, each.text.words) for each in transcript.checkpoints]
    return transcript.tokens, transcript.prefilled, checkpoints


def read_whole(turns):
    transcript = Transcript()
    transcript.read(PROMPT + flat(turns), {})
    return transcript


@pytest.mark.parametrize("name", HISTORIES)
@pytest.mark.parametrize("passed", [list, copy.deepcopy])
def test_a_rewritten_history_reads_as_the_whole_one(name, passed):
    for seed, actions in enumerate([1000, 2, 2, 1]):
        turns = episode(seed, actions, answers=10**6)
        transcript = Transcript()
        for number in range(1, TURNS + 1):
            for _ in range(2):  # the second is a retry
                assert transcript.read(passed(HISTORIES[name](turns[:number])), {}) == number
        assert transcript.read(passed(PROMPT + flat(turns)), {}, final=True) == TURNS
        if name != "last 5 messages":  # which never shows the whole prompt
            assert features(transcript) == features(read_whole(turns))


@pytest.mark.parametrize("name", [name for name in HISTORIES if name != "window of 1"])
def test_an_agent_that_repeats_itself_word_for_word_loses_no_turn(name):
    for seed, actions in enumerate([2, 2, 1]):
        turns = episode(seed, actions, answers=1)
        session = Gate().start("task")
        for number in range(1, TURNS):
            session.check(HISTORIES[name](turns[:number]))
            session.check(HISTORIES[name](turns[:number]))
        assert session.finish(0, HISTORIES[name](turns)).turns == TURNS


def test_an_agent_that_gets_stuck_in_a_window_of_copies():
    turns = [turn(f"try {min(number, 4)}") for number in range(TURNS)]
    transcript = Transcript()
    for number in range(1, TURNS + 1):
        assert transcript.read(copy.deepcopy(flat(turns[:number][-3:])), {}) == number


def test_an_agent_that_starts_over_in_the_same_way():
    transcript = Transcript()
    for _ in range(3):
        messages = list(PROMPT)
        for action in "abc":
            messages += turn(action)
            transcript.read(messages, {})
    assert len(transcript.tokens) == 9


@pytest.mark.parametrize("passed", [list, copy.deepcopy])
def test_a_loop_that_checks_every_other_turn_and_retries_late(passed):
    turns = episode(0, actions=1000, answers=1)
    transcript = Transcript()
    for number in (2, 4, 6, 8, 6, 10):
        assert transcript.read(passed(flat(turns[:number][-3:])), {}) == number
    assert len(transcript.tokens) == 10


def test_a_summary_hides_a_turn_only_if_it_comes_before_that_turn_s_check():
    transcript = Transcript()
    transcript.read(PROMPT + turn("a"), {"tokens": 5})
    summary = [{"role": "user", "content": "Two turns so far."}]
    assert transcript.read(summary, {"tokens": 7}) == transcript.read(summary, {"tokens": 7}) == 2
    transcript.read(summary + turn("c"), {"tokens": 9})
    transcript.read([{"role": "user", "content": "Three turns so far."}], {}, final=True)
    assert transcript.tokens == [5, 7, 9]


def test_a_reply_that_is_replaced_after_its_check_still_counts():
    session = Gate().start("task")
    messages = turn("a")
    session.check(messages)
    messages[0]["content"] = "b"
    session.check(messages)
    assert session.finish(1, turn("c")).turns == 3


def test_a_sub_agent_s_turns_count_in_the_same_session():
    transcript = Transcript()
    parent = PROMPT + turn("delegate")
    transcript.read(parent, {})
    transcript.add("search", ["found"], {})
    transcript.add("report", [], {})
    assert transcript.read(parent + turn("answer"), {}, final=True) == 4


def test_plain_text_in_a_window():
    lines = [f"Action: open door {number}\nIt leads to room {number}.\n" for number in range(TURNS)]
    transcript = Transcript()
    for number in range(1, TURNS + 1):
        transcript.read("".join(lines[:number][-3:]), {})
    assert transcript.tokens == list(map(len, lines))


@pytest.mark.parametrize("passed", [list, copy.deepcopy])
def test_add_and_check_may_be_mixed(passed):
    turns = episode(0, actions=2, answers=10**6)
    for seed in range(8):
        rng = random.Random(seed)
        transcript = Transcript()
        transcript.read(PROMPT, {})
        for number, (reply, *answers) in enumerate(turns, 1):
            if rng.random() < 0.5:
                assert transcript.add(reply, answers, {}) == number
            else:
                assert transcript.read(passed(PROMPT + flat(turns[:number][-3:])), {}) == number
        transcript.read(passed(PROMPT + flat(turns)), {}, final=True)
        assert features(transcript) == features(read_whole(turns))


def test_add_takes_bare_text_and_the_prompt_before_the_first_reply():
    transcript = Transcript()
    transcript.add([*PROMPT, "go"], ["ok"], {})
    transcript.add("go", ["ok"], {})
    assert features(transcript) == features(read_whole([turn(), turn()]))


def test_after_add_the_last_reply_may_repeat_the_one_before():
    transcript = Transcript()
    transcript.add("go", ["ok"], {})
    assert transcript.read(turn()[:1], {}, final=True) == 2


def test_after_add_the_end_brings_a_turn_only_with_signals():
    transcript = Transcript()
    transcript.add("go", [], {"tokens": 5})
    transcript.read_unseen_reply({})
    transcript.read_unseen_reply({"tokens": 7})
    assert transcript.tokens == [5, 7]


@pytest.mark.parametrize(
    ("reply", "signals", "problem"),
    [
        (PROMPT[1], {}, "the assistant's message"),
        (7, {}, "with a `role`"),
        ("go", {"tokens": -1}, "cannot be"),
    ],
)
def test_a_bad_turn_is_named_and_changes_nothing(reply, signals, problem):
    transcript = Transcript()
    with pytest.raises(ValueError, match=problem):
        transcript.add(reply, ["ok"], signals)
    assert transcript.read(turn(), {}) == 1


def test_the_manual_s_example_of_add(capsys):
    [script] = [block for block in blocks("docs/own-loop.md") if block.title == "turns.py"]
    exec(script.text, {})
    assert capsys.readouterr().out == "2 44\n"


@pytest.mark.parametrize("last", [turn("go"), turn("go")[0], "go"], ids=["turn", "message", "text"])
def test_after_add_the_last_reply_is_new_even_if_it_repeats(last):
    session = Gate().start("task")
    for _ in range(3):
        session.add(*turn("go"))
    assert session.finish(1, last).turns == 4


def test_a_window_may_slide_past_every_turn_that_was_checked():
    turns = [
        [{"role": "assistant", "content": f"go {number}"}, {"role": "tool", "content": f"room {number}"}]
        for number in range(8)
    ]
    transcript = Transcript()
    assert [transcript.read(PROMPT + flat(turns[end - 2 : end]), {}) for end in (2, 4, 6, 8)] == [2, 4, 6, 8]
