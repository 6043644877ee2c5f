"""Naming an environment and a parser in a config, and the checker."""

import pytest

from doomcut.envs import GymSuite, TextCraftSuite, check_suite
from doomcut.rollout import load_config

SOURCE = """
import random
import gymnasium

class Good(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(99)

    def __init__(self, greeting="hello"):
        self.greeting = greeting

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return f"{self.greeting} {options['task']} {self.np_random.integers(99)}", {"actions": ["up"]}

    def step(self, action):
        self.count += 1
        return str(self.count), 0, False, False, {"rejected": action != "up"}

def parse(reply):
    return reply.partition("DO ")[2]

def fragile(reply):
    return reply.split("DO ")[1]
"""


def suite(tmp_path, body="pass", **settings):
    path = tmp_path / "my env.py"
    path.write_text(
        f"{SOURCE}\nclass Mine(Good):\n    {body}\n\ngymnasium.register('{tmp_path.name}-v0', Mine)"
    )
    return GymSuite(
        **{"id": f"{path}:Mine"}
        | {k: v.replace("FILE", str(path)) if isinstance(v, str) else v for k, v in settings.items()}
    )


def test_every_way_to_name_an_environment(tmp_path, monkeypatch):
    suite(tmp_path)
    (tmp_path / "my_maze.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("my env.py:Mine", f"my env.py:{tmp_path.name}-v0", f"{tmp_path.name}-v0", "my_maze:Good"):
        env = GymSuite(id=name, kwargs={"greeting": "hi"}).make()
        assert env.reset(options={"task": "a"})[0].startswith("hi a ")


def test_a_file_is_known_by_its_text_and_not_its_place(tmp_path):
    def rules(name, text, newline="\n"):
        (tmp_path / name).write_text(text, newline=newline)
        return GymSuite(id=f"{tmp_path / name}:Good").rules()

    assert (
        rules("a.py", SOURCE) == rules("b.py", SOURCE, "\r\n") != rules("c.py", SOURCE.replace("up", "down"))
    )


def test_a_parser_of_one_s_own_is_not_contradicted_by_the_built_in_texts(tmp_path):
    mine = suite(tmp_path, parser="FILE:parse", examples=[("hello", "I will DO up")])
    prompt = mine.build_prompt()
    assert [mine.parse(reply, prompt) for reply in ("so, DO up", "Action: up")] == ["up", None]
    assert [message["content"] for message in prompt.messages()] == ["hello", "I will DO up"]
    assert "Action" not in prompt.reminder
    assert check_suite(mine, needs_actions=True) == []


def test_sound_environments_pass(tmp_path):
    assert check_suite(suite(tmp_path)) == check_suite(TextCraftSuite(action_format="json")) == []


RESET, STEP = "def reset(self, *, seed=None, options=None):", "def step(self, action):"


@pytest.mark.parametrize(
    ("body", "settings", "fatal", "message"),
    [
        ("pass", {"id": "no_such_module:Env"}, True, "cannot import no_such_module"),
        ("pass", {"id": "FILE:Mien"}, True, "neither defines nor registers Mien"),
        ("pass", {"id": "Mine-v9"}, True, "nothing has registered Mine-v9"),
        ("def (", {}, True, "SyntaxError"),
        ("pass", {"kwargs": {"size": 3}}, True, "unexpected keyword argument 'size'"),
        ("def reset(self): pass", {}, True, "unexpected keyword argument 'seed'"),
        (f"{RESET} return 'hi'", {}, True, "reset must return (observation, info), not str"),
        (f"{RESET} return [1], {{}}", {}, True, "an observation must be text, not list"),
        (f"{STEP} return 'a', 0, False, {{}}", {}, True, "truncated, info), not 4 values"),
        (f"{STEP} return 'a', None, False, False, {{}}", {}, True, "finite number, not None"),
        (f"{STEP} return 'a', 0, 'no', False, {{}}", {}, True, "terminated must be True or False"),
        (f"{STEP} return super().step(int(action))", {}, True, "my env.py, line 27)"),
        ("def close(self): raise OSError('gone')", {}, True, "close() failed: OSError: gone"),
        (f"{STEP} return str(random.random()), 0, False, False, {{}}", {}, True, "self.np_random"),
        ("count = property(lambda _: Good.n, lambda _, n: setattr(Good, 'n', n))", {}, True, "beside others"),
        ("pass", {"parser": "FILE:fragile"}, True, "IndexError"),
        ("pass", {"parser": "builtins:list"}, True, "must return text or None, not list"),
        ("pass", {"examples": [("a", "up")]}, True, "the example reply 'up' does not parse"),
        ("pass", {"instructions": "Climb."}, False, "never asks for the react format"),
        (f"{STEP} return 'a', 0, False, False, {{}}", {}, False, "info['rejected']"),
        (f"{RESET} self.count = 0; return 'a', {{}}", {}, False, "info['actions']"),
    ],
)
def test_the_checker_explains(tmp_path, body, settings, fatal, message):
    findings = check_suite(suite(tmp_path, body, **settings))
    assert findings[0].fatal == fatal
    assert message in findings[0].message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.id=maze.py"], "write maze.py:NAME"),
        (["env.tasks=[]"], "env.tasks: must be a list of names or a number"),
        (["env.parser=parse"], "env.parser: must be module:function"),
        (["env.parser=a:b", "sampling.constrain=format"], "needs env.action_format"),
        (["model.warm_start={}"], "needs TextCraft or WebShop"),
    ],
)
def test_a_bad_config_names_its_key(overrides, message):
    with pytest.raises(ValueError, match=message):
        load_config({"model": {"name": "m"}, "env": {"type": "gym", "id": "a:B"}}, overrides)
