import pytest

from doomcut.envs import TextCraftSuite, parse_action


@pytest.mark.parametrize(
    ("reply", "action_format", "action"),
    [
        ("Thought: I need sand.\nAction: get 4 sand\nThen more.", "react", "get 4 sand"),
        ("Thought:\nsand\n\nAction:\nget 4 sand", "react", "get 4 sand"),
        ("Action: get 4 sand\nAction: inventory", "react", None),
        ("get 4 sand", "react", None),
        ("Action:", "react", None),
        ("<think>Action: no</think>Action: inventory", "react", "inventory"),
        ("Action: no\n</think>\n\nAction: inventory", "react", "inventory"),
        ("<think>Action: still thinking", "react", None),
        (" get 4 sand \nGot 4 sand", "bare", "get 4 sand"),
        ("hm</think>\ninventory", "bare", "inventory"),
        ("\n", "bare", None),
        ('{"thought": "a", "action": " say \\"hi\\" "}', "json", 'say "hi"'),
        ('<think>{}</think>```json\n{"action": "inventory"}\n```', "json", "inventory"),
        ('{"action": "a"} {"action": "b"}', "json", None),
        ('{"action": ["a"]}', "json", None),
        ('{"action": "\\ud800"}', "json", None),
        ('{"thought": "a"}', "json", None),
        ("[" * 9999, "json", None),
    ],
)
def test_parse_action(reply, action_format, action):
    assert parse_action(reply, action_format) == action


@pytest.mark.parametrize("action_format", ["react", "bare", "json"])
def test_a_prompt_asks_for_its_format_and_shows_examples_in_it(action_format):
    prompt = TextCraftSuite(prompt="examples", action_format=action_format).build_prompt()
    system, _, reply = (message["content"] for message in prompt.messages()[:3])
    assert {"react": "Action:", "bare": "one action.", "json": '"action"'}[action_format] in system
    assert parse_action(reply, action_format) == "get 4 glowstone dust"


def test_textcraft_keeps_letters_digits_commas_and_spaces():
    suite = TextCraftSuite()
    assert (
        suite.parse("Action: **craft 1 a using 2 b,  1 c.**", suite.build_prompt())
        == "craft 1 a using 2 b, 1 c"
    )
    assert suite.parse("Action: ???", suite.build_prompt()) is None
