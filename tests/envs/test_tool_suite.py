"""An environment of tools: its functions, and its file of tasks."""

import enum
import json
import signal
import sqlite3
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal, TypedDict

import pandas as pd
import pytest
from pydantic import BaseModel, Field
from transformers.utils import get_json_schema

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
        pytest.param("[" * 10**5, "line 1: it is nested too deeply", id="too deep to parse"),
        pytest.param(f'{{"prompt": "a", "b": {"[" * 600}{"]" * 600}}}', "too deeply", id="too deep to copy"),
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
        assert env.step([noting])[0] == "{'notes': ['é']}"
        assert env.step([noting])[0] == "{'notes': ['é', 'é']}"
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
    assert tool.run({"json": "2", "copy": {}}, {}) == ("[2, 'a', {}]", False)
    with pytest.raises(ValueError, match="_kind: Input should be 'a' or 'b'"):
        tool.check({"json": 1, "_kind": "c"})


def test_a_default_may_be_a_field():
    def find(words: str = Field(description="Which."), most: int = Field(5, gt=0)):
        return [words, most]

    tool = Tool(find, "find")
    assert tool.schema["function"]["parameters"]["required"] == ["words"]
    assert tool.run({"words": "a"}, {}) == ("['a', 5]", False)


class Colour(enum.Enum):
    RED = "red"


def test_a_documented_tool_has_the_schema_that_transformers_gives_it():
    def paint(
        walls: list[int], colour: Colour, finish: str = "matt", coats: int | None = None, tip: str | float = 0
    ) -> dict[str, int]:
        """Paint some walls.

        It takes a day to dry.

        Args:
            walls: Their numbers, counted
                from the door.
            colour (Colour): Which paint.
            finish: The look (choices: ["matt", "gloss"])
            coats: How many.
            tip: For the painter.

        Returns:
            The litres used.

        Raises:
            ValueError: For a wet wall.
        """

    def rest():
        """Do nothing."""

    for function in (paint, rest):
        assert json.dumps(Tool(function, function.__name__).schema) == json.dumps(get_json_schema(function))


def test_a_tool_that_transformers_refuses_is_described_in_the_same_form():
    class Room(BaseModel):
        floor: int

    def paint(room: Room, task: dict, coats: int | None = None, note=""):
        """Paint a room.

        Args:
            room: Where.
            task: The row.
        """

    about = Tool(paint, "paint").schema["function"]
    assert about["description"] == "Paint a room."
    assert about["parameters"]["properties"] == {
        "room": {"$ref": "#/$defs/Room", "description": "Where."},
        "coats": {"type": "integer", "nullable": True},
        "note": {},
    }
    assert about["parameters"]["required"] == ["room"]
    assert about["parameters"]["$defs"]["Room"]["required"] == ["floor"]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, "None"),
        ({"ok": True}, "{'ok': True}"),
        ([], "[]"),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "ab"),
        ([{"type": "text", "text": "a", "row": 1}], "[{'type': 'text', 'text': 'a', 'row': 1}]"),
    ],
)
def test_a_result_is_written_as_in_trl(result, text):
    assert Tool(lambda: result, "tool").run({}, {}) == (text, False)


def echo_of(hint, default=None):
    def echo(task=default):
        return task

    if hint:
        echo.__annotations__ = {"task": hint}
    return Tool(echo, "echo")


@pytest.mark.parametrize("hint", [str, str | None, list[str], Literal["a"], Annotated[int, Field()], Colour])
def test_a_task_of_another_type_than_dict_is_the_model_s_argument(hint):
    tool = echo_of(hint)
    assert "task" in tool.schema["function"]["parameters"]["properties"]
    assert tool.run({}, {"answer": 42}) == ("None", False)


def test_only_a_task_that_is_plainly_the_row_gets_it():
    class Chore(TypedDict):
        title: str

    assert echo_of(str | None).run({"task": "sweep"}, {"answer": 42}) == ("sweep", False)
    assert echo_of(None, default="sweep").run({}, {"answer": 42}) == ("sweep", False)
    for hint in (dict, dict[str, Any] | None, Mapping[str, int]):
        assert echo_of(hint).run({}, {"answer": 42}) == ("{'answer': 42}", False)
    for hint in (None, Any, str | dict, Chore):
        with pytest.raises(ValueError, match="`task` of the tool echo is ambiguous"):
            echo_of(hint)


def test_a_key_in_a_tool_s_failure_is_hidden_whether_raised_or_returned():
    def raising():
        raise OSError("429 for url: http://127.0.0.1/?api_key=abc123&q=a")

    def returning():
        return "Search failed: http://127.0.0.1/?api_key=abc123&q=a"

    for function in (raising, returning):
        assert "/?api_key=<hidden>&q=a" in Tool(function, "search").run({}, {})[0]


def test_a_tool_on_the_wrong_thread_is_not_the_model_s_mistake():
    database = sqlite3.connect(":memory:")
    for function in (lambda: signal.signal(signal.SIGALRM, signal.SIG_DFL), lambda: database.cursor()):
        with ThreadPoolExecutor(1) as thread, pytest.raises(Exception, match="thread"):
            thread.submit(Tool(function, "tool").run, {}, {}).result()
    database.close()


def test_a_function_that_a_model_cannot_call_is_refused():
    def opaque(tool: Tool): ...

    for function, message in (
        (opaque, "cannot be given as JSON"),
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
