"""The one reading of messages, on each API's forms and on the official clients' objects."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from doomcut import Gate, read_transcripts
from doomcut.rollout.transcripts.messages import convert, read_turn

CALL = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"item": "nut"}'}}
REPLY = {"role": "assistant", "content": "Looking.", "tool_calls": [CALL], "reasoning_content": "Hm."}
COUNTED = REPLY | {"usage": {"completion_tokens": 7}}
RESULT = {"role": "tool", "content": "4", "tool_call_id": "c1"}
ITEMS = [
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
    {"type": "function_call", "id": "fc_1", "call_id": "c1", **CALL["function"]},
]
BLOCKS = [
    {"type": "thinking", "thinking": "Hm.", "signature": "abc"},
    {"type": "redacted_thinking", "data": "abc"},
    {"type": "text", "text": "Looking."},
    {"type": "tool_use", "id": "c1", "name": "stock", "input": {"item": "nut"}},
]
COMPLETION = ChatCompletion.construct(choices=[{"message": REPLY}], usage={"completion_tokens": 7})
RESPONSE = Response.construct(output=ITEMS, usage={"output_tokens": 7})
MESSAGE = Message.construct(type="message", role="assistant", content=BLOCKS, usage={"output_tokens": 7})


@dataclasses.dataclass(slots=True)
class Row:
    item: str
    count: int


def logged(tmp_path, messages):
    path = tmp_path / "log.jsonl"
    path.write_text(json.dumps({"task": "a", "reward": 1, "messages": messages}))
    return read_transcripts(path)[0].messages


@pytest.mark.parametrize("whole", [COMPLETION, RESPONSE, MESSAGE])
def test_a_whole_response_is_one_reply_with_its_usage(whole):
    assert convert([whole]) == convert([whole.model_dump()]) == [COUNTED]
    assert Gate().start("task").finish(1, [whole, RESULT, whole]).tokens == 14


@pytest.mark.parametrize(
    "raw",
    [
        [COMPLETION.choices[0].message],
        [COMPLETION.choices[0]],
        [REPLY | {"tool_calls": COMPLETION.choices[0].message.tool_calls}],
        [SimpleNamespace(**REPLY | {"tool_calls": (SimpleNamespace(**CALL),)})],
        [REPLY | {"tool_calls": np.array([CALL]), "usage": float("nan")}],
        [{"role": "assistant", "content": MESSAGE.content}],
        RESPONSE.output,
        [RESPONSE.output],
        [ITEMS[0], {"role": "assistant", "content": "Looking."}, {"type": "compaction"}, ITEMS[2]],
        [
            {
                "type": "ai",
                "content": BLOCKS[:3],
                "tool_calls": [{"id": "c1", "name": "stock", "args": {"item": "nut"}}],
            }
        ],
        [
            {
                "role": "model",
                "parts": [
                    {"text": "Hm.", "thought": True},
                    {"text": "Looking."},
                    {"functionCall": {"id": "c1", "name": "stock", "args": {"item": "nut"}}},
                ],
            }
        ],
    ],
)
def test_every_form_of_a_reply_reads_the_same(raw):
    assert convert(raw) == [REPLY]
    assert Gate().start("task").finish(1, [*raw, RESULT, *raw]).turns == 2


def test_a_log_of_responses_items(tmp_path):
    output = {
        "type": "function_call_output",
        "call_id": "c1",
        "output": [{"type": "input_text", "text": "4"}],
    }
    assert logged(tmp_path, [*ITEMS, output, *ITEMS]) == [REPLY, RESULT, REPLY]


def test_a_log_of_opentelemetry_parts(tmp_path):
    said = [
        {"type": "reasoning", "content": "Hm."},
        {"type": "text", "content": "Looking."},
        {"type": "blob", "modality": "image", "content": "AAAA"},
        {"type": "tool_call", "id": "c1", "name": "stock", "arguments": {"item": "nut"}},
    ]
    answer = [{"type": "tool_call_response", "id": "c1", "response": "4"}]
    messages = [{"role": "assistant", "parts": said}, {"role": "tool", "parts": answer}]
    assert logged(tmp_path, messages) == [REPLY, RESULT]


def test_neighbouring_whole_replies_stay_apart():
    assert len(convert([REPLY, REPLY, MESSAGE, MESSAGE, RESPONSE, RESPONSE])) == 6


def test_references_and_other_roles_lose_no_turn(tmp_path):
    answer = {"role": "ipython", "content": "4"}
    messages = [{"role": "developer", "content": "Count."}, {"id": "rs_1"}, {"id": "msg_1"}, answer]
    messages += [{"type": "item_reference", "id": "fc_2"}, {"id": "fco_2"}, REPLY]
    roles = [message["role"] for message in logged(tmp_path, messages)]
    assert roles == ["system", "assistant", "tool", "assistant", "tool", "assistant"]
    messages += [{"role": "critic", "content": "No."}, {"type": "something_new"}, REPLY]
    assert Gate().start("task").finish(1, messages).turns == 4


def test_the_results_of_a_server_s_tools_are_not_the_model_s_words():
    found = {"type": "web_search_tool_result", "tool_use_id": "c1", "content": [{"title": "Nuts"}]}
    reply, result = convert([{"role": "assistant", "content": [*BLOCKS, found]}])
    assert (reply, result) == (REPLY, RESULT | {"content": '[{"title": "Nuts"}]'})


@pytest.mark.parametrize(
    "result",
    [
        [{"status": "Error: no such item"}],
        {"rows": [1, 2], "more": None, "done": True},
        [],
        ["a", "b"],
        [[1, 2], [3, 4]],
        7,
        [{"text": "a passage"}],
        [{"type": "text", "text": "a passage", "score": 0.5}],
        [{"name": "id", "type": "text"}],
        [{"type": "file", "path": "a.txt"}],
        [{"type": "document", "source": "wiki", "text": "a passage"}],
        [{"type": "file"}, {"size": 2}],
        [{"type": "image", "url": "https://example.com/nut.png"}],
        [{"type": "profile", "data": "x"}],
        [{"type": "pull_request", "id": 7}],
        [{"type": "reasoning", "text": "a puzzle"}],
        {"role": "admin", "name": "Ann"},
        [{"from": "ann@example.com", "text": "Hello"}],
        {"id": "order-7"},
    ],
)
def test_a_structured_result_reads_as_its_json(result):
    forms = [
        {"role": "tool", "content": result},
        {"role": "user", "content": [{"type": "tool_result", "content": result}]},
        {"type": "function_call_output", "output": result},
    ]
    assert {message["content"] for message in convert(forms)} == {json.dumps(result)}
    assert read_turn("go", [result])[1:] == [{"role": "tool", "content": json.dumps(result)}]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ([Row("nut", np.int64(4))], '[{"item": "nut", "count": 4}]'),
        (np.array([1, 2]), "[1, 2]"),
        ({(0, 1): "wall"}, "{(0, 1): 'wall'}"),
        (KeyError("nut"), "'nut'"),
        (np.zeros((8, 8, 3), np.uint8), ""),
        ([{"type": "text", "text": "Seen."}, {"type": "image", "source": {"data": "AAAA"}}], "Seen."),
        ([{"type": "image"}, {"type": "text", "text": "Seen."}], "Seen."),
        ({"type": "computer_screenshot", "image_url": "data:AAAA"}, ""),
    ],
)
def test_results_that_are_not_json(result, text):
    assert convert([{"role": "tool", "content": result}])[0]["content"] == text


def chat_usage(completion, total, reasoning=None, **others):
    details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
    return {"prompt_tokens": 9, "completion_tokens": completion, "total_tokens": total, **details, **others}


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        (chat_usage(410, total=419, reasoning=400), 410),
        (chat_usage(10, total=419, reasoning=400), 410),
        (chat_usage(10, total=None, reasoning=400), 410),
        (chat_usage(400, total=419, reasoning=10), 410),
        (chat_usage(400, total=419, reasoning_tokens=10), 410),
        (chat_usage(10, total=419), 410),
        (chat_usage(410, total=919, cache_read_input_tokens=500), 410),
        (chat_usage(410, total=919, reasoning=100, cache_read_input_tokens=500), 410),
        ({"input_tokens": 9, "output_tokens": 410, "output_tokens_details": {"reasoning_tokens": 400}}, 410),
        ({"candidatesTokenCount": 10, "thoughtsTokenCount": 400}, 410),
        ({"completion_tokens": "410.0"}, 410),
    ],
)
def test_reasoning_tokens_count_once(usage, tokens):
    assert Gate().start("task").finish(1, [REPLY | {"usage": usage}]).tokens == tokens


def test_converting_twice_changes_nothing_and_leaves_the_input_alone():
    raw = [{"role": "assistant", "tool_calls": [{"name": "stock"}]}, {"role": "tool", "content": [1]}, *ITEMS]
    before = json.dumps(raw)
    assert convert(convert(raw)) == convert(raw)
    assert json.dumps(raw) == before
