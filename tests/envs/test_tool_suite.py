"""An environment of tools: its functions, and its file of tasks."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import pandas as pd
import pytest
from pydantic import Field

from doomcut.envs import ToolSuite, check_suite
from doomcut.envs.tools.functions import Tool
from doomcut.rollout import load_config

ROWS = [
    {
        "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?\u2028"}],
        "n": 1,
    },
    {"prompt": [{"role": "user", "content": "Two?", "name": "me"}], "n": 2, "unit": "sums"},
    {"prompt": [{"role": "user", "content": "Three?"}], "n": 3, "unit": "sums"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES)
CODE = """
import asyncio

async def note(text: str, task):
    assert task.setdefault("loop", asyncio.get_running_loop()) is asyncio.get_running_loop()
    task.setdefault("notes", []).append(text)
    return {"notes": task["notes"]}

async def reward(messages, task):
    return len(task.get("notes", []))

def one_argument(messages): ...

def nothing(messages, task): ...
"""


@pytest.fixture
def make(tmp_path):
    (tmp_path / "code.py").write_text(CODE)

    def suite(text=CLEAN, name="tasks.jsonl", reward="reward", **settings):
        if text is not None:
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        code = tmp_path / "code.py"
        return ToolSuite(tools=[f"{code}:note"], reward=f"{code}:{reward}", tasks=tmp_path / name, **settings)

    return suite


def openings(suite):
    with suite.make() as env:
        return [env.reset(options={"task": task}) for task in suite.task_names()]


def test_the_tasks_are_the_same_however_the_file_was_saved(make, tmp_path):
    clean = make()
    pd.DataFrame(ROWS).to_parquet(tmp_path / "tasks.parquet")
    untidy = make("\ufeff" + "\r\n\r\n".join([*LINES, LINES[0]]) + "\r\n", "untidy.jsonl")
    for other in (make(None, "tasks.parquet"), untidy):
        assert other.task_names() == clean.task_names()
        assert openings(other) == openings(clean)
        assert other.task_digest() == clean.task_digest()
    assert len(clean.task_names()) == 3
    assert len(set(clean.task_units())) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no file of tasks"),
        ("", "holds no tasks"),
        (LINES[0].encode("utf-16"), "not UTF-8"),
        (f"{LINES[0]}\n{{", "line 2: it is not one JSON object"),
        ("[]", "line 1: it is not a JSON object"),
        ('{"question": "Why?"}', "line 1: it needs a `prompt`"),
        ('{"prompt": [{"role": "user", "content": [1]}]}', "must be a text"),
        ('{"prompt": [{"role": "assistant", "content": "Hi"}]}', "must end with a message of the user's"),
        ('{"prompt": "\\ud800"}', "line 1: .* surrogates"),
        ('{"id": 1, "prompt": "a"}\n{"id": 1, "prompt": "b"}', "line 2: another task is already named '1'"),
    ],
)
def test_a_bad_file_is_refused_by_line(make, text, message):
    with pytest.raises(ValueError, match=message):
        make(text).check_available()


def test_each_episode_has_its_own_copy_of_the_task(make):
    suite = make(instructions="Take notes.")
    noting = {"tool_calls": [{"id": "1", "function": {"name": "note", "arguments": {"text": "é"}}}]}
    for _ in range(2):
        env = suite.make()
        _, info = env.reset(options={"task": suite.task_names()[0]})
        assert info["messages"][0] == {"role": "system", "content": "Be brief.\n\nTake notes."}
        assert env.step([noting])[0] == '{"notes": ["é"]}'
        assert env.step([noting])[0] == '{"notes": ["é", "é"]}'
        assert env.step("Done.")[1:3] == (2, True)
        env.close()


def test_the_checker_tries_the_reward(make):
    assert check_suite(make()) == []
    assert "must take (messages, task)" in check_suite(make(reward="one_argument"))[0].message
    assert "must be a finite number, not None" in check_suite(make(reward="nothing"))[0].message


def test_a_schema_follows_the_signature():
    def find(json: Annotated[int, Field(description="How many.")], _kind: Literal["a", "b"] = "a", copy=None):
        """Find things."""
        return [json, _kind, copy]

    tool = Tool(find, "find")
    about = tool.schema["function"]
    assert (about["description"], about["parameters"]["required"]) == ("Find things.", ["json"])
    assert about["parameters"]["properties"]["json"] == {"description": "How many.", "type": "integer"}
    assert tool.run({"json": "2", "copy": {}}, {}) == ('[2, "a", {}]', False)
    with pytest.raises(ValueError, match="_kind: Input should be 'a' or 'b'"):
        tool.check({"json": 1, "_kind": "c"})


def test_a_default_may_be_a_field():
    def find(words: str = Field(description="Which."), most: int = Field(5, gt=0)):
        return [words, most]

    tool = Tool(find, "find")
    assert tool.schema["function"]["parameters"]["required"] == ["words"]
    assert tool.run({"words": "a"}, {}) == ('["a", 5]', False)


def test_a_tool_that_needs_a_main_thread_is_not_the_model_s_mistake():
    tool = Tool(lambda: signal.signal(signal.SIGALRM, signal.SIG_DFL), "timer")
    with ThreadPoolExecutor(1) as thread, pytest.raises(ValueError, match="main thread"):
        thread.submit(tool.run, {}, {}).result()


def test_a_function_that_a_model_cannot_call_is_refused():
    def opaque(tool: Tool): ...

    def add_to_list(task: str): ...

    for function, message in (
        (opaque, "cannot be given as JSON"),
        (add_to_list, "gets the task's row"),
        (lambda *words: 0, "named arguments alone"),
    ):
        with pytest.raises(ValueError, match=message):
            Tool(function, "name")


def test_a_config_takes_the_functions_themselves(make):
    from textwrap import dedent, shorten

    def config(*overrides, **env):
        env = {"tools": [dedent], "reward": shorten, "tasks": make().tasks} | env
        return load_config({"model": {"name": "any"}, "env": env}, overrides)

    assert (config().env.type, config().env.tools) == ("tools", ["textwrap:dedent"])
    for arguments, env, message in [
        ([], {"reward": lambda messages, task: 0}, "at the top level of a file"),
        ([], {"tools": [dedent, "other:dedent"]}, "two tools are named dedent"),
        ([], {"tools": ["dedent"]}, "must be module:function"),
        ([], {"tasks": ["a"]}, "must be the path of a JSONL or Parquet file"),
        (["env.action_format=json"], {}, "the model's own format"),
        (["sampling.constrain=format"], {}, "cannot hold a reply"),
        (["model.renderer=qwen3", "model.chat_template=x"], {}, "set one of them"),
    ]:
        with pytest.raises(ValueError, match=message):
            config(*arguments, **env)
