"""Whatever a model writes, the parsers and the environments answer it, and do not take long."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from doomcut.envs.contract import MAX_OBSERVATION_LENGTH, read_step
from doomcut.envs.prompt import parse_action, write_reply
from doomcut.envs.textcraft import TextCraftEnv
from doomcut.envs.webshop.env import WebShopEnv
from support.shop import write_shop

FORMATS = ["react", "bare", "json"]
PIECES = [
    *("Action:", "Thought:", "<think>", "</think>", "```", "```json", '{"action":', '"', "\\", "\\ud800"),
    *("{", "}", "[", "]", ",", " ", "\n", "\0", "9", "0", "-1", "²", "٣", "İ", "{format}", "%s", "*", "("),
    *("get ", "get 1 ", "craft ", " using ", "1 stick", "inventory", "search[", "click[", "boots", "buy now"),
]
piece = st.sampled_from(PIECES) | st.text(max_size=6)
short = st.lists(piece, max_size=10).map("".join)
repeated = st.builds(
    lambda start, middle, times, end: start + middle * times + end,
    short,
    piece,
    st.sampled_from([100, 249, 1900, 100_000]),
    short,
)
text = short | repeated

# Not a speed target: a pattern that is quadratic in 100,000 repeats takes minutes, not milliseconds.
patient = settings(deadline=10_000, max_examples=200)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("shop"))


@patient
@given(text, st.sampled_from(FORMATS))
@example("[" * 100_000, "json")
@example('{"action": "\\ud800"}', "json")
@example("```" + " " * 100_000, "json")
@example("Action:" + "\n" * 100_000 + "Action:" * 100_000, "react")
def test_a_parser_gives_a_storable_action_or_none(reply, action_format):
    action = parse_action(reply, action_format)
    assert action is None or (action == action.strip() and action.encode())


@given(st.from_regex(r"[a-z][a-z0-9 ,\[\]\"\\é]*[a-z\]]", fullmatch=True), st.sampled_from(FORMATS))
def test_a_written_action_is_read_back(action, action_format):
    assert parse_action(write_reply(action, action_format), action_format) == action


@patient
@given(st.lists(text, max_size=6))
@example(["get " + "9" * 1900 + " oak logs", "get " + "9" * 5000 + " oak logs", "inventory"])
@example(["craft " + " using " * 280 + "\n"])
def test_textcraft_answers(actions):
    env = TextCraftEnv()
    env.reset(seed=0, options={"task": "lectern"})
    for action in actions:
        answer = read_step(env.step(action))
        assert 0 < len(answer.observation) < 20_000
        assert (answer.reward, answer.terminated) == (0, False)


@patient
@given(data=st.data())
def test_webshop_answers_on_any_page(shop, data):
    env = WebShopEnv(shop)
    page, info = env.reset(seed=0)
    for _ in range(8):
        offered = st.sampled_from([action.replace("<any text>", "mug boots") for action in info["actions"]])
        wrapped = st.builds("{}[{}]".format, st.sampled_from(["search", "click"]), text)
        result = env.step(data.draw(offered | wrapped | text))
        answer, info = read_step(result), result[-1]
        assert 0 <= answer.reward <= answer.terminated
        assert answer.observation == page or not answer.rejected
        if answer.terminated:
            break
        page = answer.observation


def test_an_oversized_observation_is_refused():
    assert read_step(("x" * MAX_OBSERVATION_LENGTH, 0, False, False, {})).observation
    with pytest.raises(ValueError, match="has 1,000,001 characters"):
        read_step(("x" * (MAX_OBSERVATION_LENGTH + 1), 0, False, False, {}))
