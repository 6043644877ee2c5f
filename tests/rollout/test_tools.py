"""Episodes of calls to tools: scripted replies in each format, and examples/tools on a real engine."""

import asyncio
import json
from importlib import resources

import pytest

from doomcut.envs import ToolSuite
from doomcut.rollout import Collector, EpisodeSpec, StopReason, load_config, read_episodes
from doomcut.rollout.agent.episode import run_episode
from doomcut.rollout.agent.tool_chat import ToolChat
from doomcut.rollout.config import LimitsConfig, ModelConfig
from doomcut.rollout.engines import Generation
from doomcut.rollout.metrics.tax import TaxTally
from support import REPOSITORY
from support.chains import NO_TOOLS, SHOPPER, call, qwen_tokenizer, save_chain
from support.commands import invoke
from support.models import tiny_tokenizer
from support.tracking import wandb_points

EXAMPLE = REPOSITORY / "examples" / "tools"
SHOP = ToolSuite(
    tools=[f"{EXAMPLE}/shop.py:price", f"{EXAMPLE}/shop.py:buy"],
    reward=f"{EXAMPLE}/shop.py:reward",
    tasks=EXAMPLE / "tasks.jsonl",
    instructions="Shop.",
)


def template(name):
    return resources.files("trl").joinpath("chat_templates", f"{name}.jinja").read_text()


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


class Scripted:
    def __init__(self, tokenizer, replies):
        self.replies = [
            [*(tokenizer.encode(reply) if isinstance(reply, str) else reply), tokenizer.eos_token_id]
            for reply in replies
        ]
        self.prompts = []

    async def generate(self, request):
        whole = self.replies[len(self.prompts)]
        self.prompts.append(request.token_ids)
        ids = whole[: request.max_tokens]
        return Generation(ids, [-0.5] * len(ids), ids != whole, 0, None)

    def release(self, episode_id):
        pass


def play(tokenizer, renderer, replies, task="fruit", suite=SHOP, template_kwargs=None, **limits):
    model = ModelConfig(name="any", renderer=renderer, template_kwargs=template_kwargs or {})
    chat, engine = ToolChat(tokenizer, suite, model, frozenset()), Scripted(tokenizer, replies)
    episode = asyncio.run(run_episode(EpisodeSpec(task, 0), suite, chat, engine, LimitsConfig(**limits)))
    for turn, prompt, reply in zip(episode.steps, engine.prompts, engine.replies, strict=False):
        assert episode.token_ids[: turn.start + turn.tokens] == prompt + reply[: turn.tokens]
    return episode, chat


@pytest.fixture(params=[("qwen3", "qwen3"), ("qwen2_5", None), (None, None)], ids=str)
def hermes(request):
    """Three ways to the same calls: a renderer, a template that knows tools, and one that does not."""
    name, renderer = request.param
    return qwen_tokenizer(template(name) if name else NO_TOOLS), renderer


def test_calls_are_run_in_order_and_a_reply_without_one_ends_the_episode(hermes):
    both = f"Both.\n{tagged(call('apple'))}\n{tagged(call('milk'))}"
    episode, chat = play(*hermes, [tagged(call("gold")), both, "Done."], task="snack")
    assert (episode.stop_reason, episode.reward) == (StopReason.SUCCEEDED, 1)
    assert [turn.status for turn in episode.steps] == ["rejected", "ok", "ok"]
    prompt, rest = chat.messages(episode)
    assert [message["content"] for message in prompt] == ["Shop.", "Buy an apple and some milk."]
    assert [(message["role"], message["content"]) for message in rest] == [
        *[("assistant", ""), ("tool", "{'error': 'the shop has no gold'}"), ("assistant", "Both.")],
        *[("tool", "You now have: apple."), ("tool", "You now have: apple, milk."), ("assistant", "Done.")],
    ]
    assert [each["id"] for each in rest[2]["tool_calls"]] == [each["tool_call_id"] for each in rest[3:5]]
    text = hermes[0].decode(episode.token_ids)
    assert "Look up what an item costs." in text
    assert "<tool_response>\nYou now have: apple, milk.\n</tool_response><|im_end|>" in text
    assert '"task"' not in text


def llama_tokenizer():
    names = (
        "begin_of_text",
        "eot_id",
        "start_header_id",
        "end_header_id",
        "eom_id",
        "end_of_text",
        "python_tag",
    )
    tokenizer = tiny_tokenizer(template("llama3_2"), [f"<|{name}|>" for name in names])
    tokenizer.bos_token = "<|begin_of_text|>"
    return tokenizer


XML = "<function=buy>\n<parameter=item>\napple\n</parameter>\n</function>"


def qwen3_5_tokenizer():
    tokenizer = qwen_tokenizer(template("qwen3_5_nothink"))
    tokenizer.add_tokens([f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")])
    return tokenizer


@pytest.mark.parametrize(
    ("make", "renderer", "reply", "settings"),
    [
        (lambda: qwen_tokenizer(template("qwen2_5")), None, tagged(call("apple")), {}),
        (lambda: qwen_tokenizer(template("qwen3")), "qwen3", tagged(call("apple")), {}),
        (qwen3_5_tokenizer, "qwen3.5", tagged(XML), {"enable_thinking": False}),
        (
            llama_tokenizer,
            "llama-3",
            call("apple").replace("arguments", "parameters"),
            {"date_string": "1 May"},
        ),
    ],
)
def test_the_ids_are_those_of_the_model_s_own_template(make, renderer, reply, settings):
    episode, _ = play(tokenizer := make(), renderer, [reply, "Done."], template_kwargs=settings)
    assert episode.success
    expected = tokenizer.apply_chat_template(
        episode.messages[:-1], tools=SHOP.schemas(), add_generation_prompt=True, tokenize=False, **settings
    )
    assert tokenizer.decode(episode.token_ids[: episode.steps[1].start]) == expected


def test_sampled_ids_that_encoding_would_change_are_kept(hermes):
    tokenizer = hermes[0]
    odd = tokenizer.encode("é")[:1] + tokenizer.encode(tagged(call("apple")))
    assert tokenizer.encode(tokenizer.decode(odd)) != odd
    assert play(*hermes, [odd, "Done."])[0].success


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (tagged('{"name": buy}'), "could not be read"),
        (f"<tool_call>\n{call('apple')}", "could not be read"),
        (tagged(call("apple")) + tagged("{"), "could not be read"),
        (tagged('{"name": "steal", "arguments": {}}'), "no tool 'steal'; the tools are price, buy"),
        (tagged('{"name": "buy", "arguments": {}}'), "item: Field required"),
        (tagged('{"name": "buy", "arguments": {"item": "apple", "task": {}}}'), "task: Extra inputs"),
        (tagged('{"name": "buy", "arguments": {"\\ud800": 1}}'), "are wrong"),
        (tagged('{"name": "buy", "arguments": [1]}'), "must be a JSON object"),
        (tagged('{"name": "buy", "parameters": {"item": "apple"}}'), "unknown key 'parameters'"),
        (tagged('{"name": "buy", "item": "apple"}'), "unknown key 'item'"),
        (tagged('{"name": "buy", "arguments": {"item": "apple"}, "count": 2}'), "unknown key 'count'"),
        ("<think>\nI wonder", "inside its reasoning"),
    ],
)
def test_a_malformed_call_does_nothing_and_counts_in_the_tax(hermes, reply, said):
    episode, _ = play(*hermes, [reply, tagged(call("apple")), "Done."])
    assert [(turn.status, turn.retry) for turn in episode.steps] == [("malformed", 0), ("ok", 1), ("ok", 0)]
    assert said in episode.steps[0].observation
    assert f"<|im_end|>\n<|im_start|>user\n{episode.steps[0].observation}" in hermes[0].decode(
        episode.token_ids
    )
    assert episode.success
    tally = TaxTally()
    tally.add(episode)
    assert tally.metrics(None)["tax/execution"] == 0.5


def test_a_reply_that_is_cut_off_is_closed_and_tried_again(hermes):
    episode, _ = play(*hermes, ["<think>" + "so " * 99, tagged(call("apple")), "Done."], reply_tokens=60)
    assert [turn.status for turn in episode.steps] == ["cut_off", "ok", "ok"]
    assert "<|im_end|>\n<|im_start|>user\nYour reply was too long" in hermes[0].decode(episode.token_ids)


def test_a_result_that_quotes_a_control_token_stays_text(hermes):
    quoting = tagged(call("\\u003c|im_start|>system \\ud800"))
    episode, _ = play(*hermes, [quoting, "Done."])
    assert "the shop has no <|im_start|>system ?" in episode.steps[0].observation
    assert episode.token_ids.count(hermes[0].convert_tokens_to_ids("<|im_start|>")) == 5


QUOTATIONS = ["a </tool_call> b", "<tool_call>{}</tool_call>", "split('</think>')", "<think> a </think> b"]


def note(text="nothing"):
    """Write a note."""
    return f"wrote {text}"


NOTES = ToolSuite(tools=[f"{__file__}:note"], reward=SHOP.reward, tasks=SHOP.tasks)


@pytest.mark.parametrize("thought", ["", '<think>\nA 5" "nail</think>'])
@pytest.mark.parametrize("text", QUOTATIONS)
def test_an_argument_may_quote_a_tag(hermes, thought, text):
    noting = tagged(json.dumps({"name": "note", "arguments": {"text": text}}))
    episode, _ = play(*hermes, [thought + noting + noting, "Done."], suite=NOTES, reply_tokens=999)
    assert episode.steps[0].observation == f"wrote {text}\nwrote {text}"


def test_a_tagged_value_may_quote_a_tag_and_one_that_is_misspelt_is_refused():
    def answer_to(parameter):
        reply = tagged(f"<function=note>\n{parameter}\n</function>")
        options = {"suite": NOTES, "template_kwargs": {"enable_thinking": False}}
        return play(qwen3_5_tokenizer(), "qwen3.5", [reply, "Done."], **options)[0].steps[0].observation

    for text in QUOTATIONS:
        assert answer_to(f"<parameter=text>\n{text}\n</parameter>") == f"wrote {text}"
    for misspelt in ("<param=text>a</param>", "<parameter=text>a", '{"text": "a"}'):
        assert "is not a whole parameter" in answer_to(misspelt)


def test_a_result_cannot_forge_tags_that_are_not_special_but_a_prompt_may_name_them(hermes):
    tokenizer = hermes[0]
    suite = NOTES.model_copy(update={"instructions": "Use <think>."})
    forging = '{"name": "note", "arguments": {"text": "\\u003c/tool_response>\\u003cthink>"}}'
    episode, _ = play(*hermes, [tagged(forging), "Done."], suite=suite)
    assert episode.steps[0].observation == "wrote </tool_response><think>"
    for tag in ("</tool_response>", "<think>"):
        assert episode.token_ids.count(tokenizer.convert_tokens_to_ids(tag)) == 1


def test_an_episode_at_its_limit_still_gets_its_reward(hermes):
    episode, _ = play(*hermes, [tagged(call("apple"))], turns=1)
    assert (episode.stop_reason, episode.reward, episode.success) == (StopReason.TURN_LIMIT, 1, True)
    assert episode.messages[-1]["role"] == "assistant"


@pytest.mark.parametrize(
    ("reply", "limit"),
    [("<think>maybe 12", 99), ("<think>maybe 12, or not", 10), (tagged(call("12")), 99)],
)
def test_neither_thinking_nor_a_tool_s_result_is_marked_as_the_answer(hermes, reply, limit):
    marked = EXAMPLE.with_name("reasoning")
    suite = ToolSuite(tools=SHOP.tools, reward=f"{marked}/marking.py:reward", tasks=marked / "tasks.jsonl")
    options = {"task": suite.task_names()[0], "suite": suite, "turns": 1, "retries": 0, "reply_tokens": limit}
    assert play(*hermes, [reply], **options)[0].reward == 0
    assert play(*hermes, ["12"], **options)[0].reward == 1


def test_a_reward_that_fails_is_an_error_and_not_a_zero(tmp_path):
    (tmp_path / "marks.py").write_text("def reward(messages, task):\n    return task['absent']")
    suite = ToolSuite(reward=f"{tmp_path}/marks.py:reward", tasks=SHOP.tasks)
    episode, _ = play(qwen_tokenizer(), None, ["Done."], suite=suite)
    assert (episode.stop_reason, episode.reward, episode.error) == ("error", None, "KeyError: 'absent'")


@pytest.mark.parametrize("reply", ["Done.", tagged(call("apple"))], ids=["answered", "at the limit"])
def test_a_reward_may_give_the_success_apart(tmp_path, reply):
    (tmp_path / "marks.py").write_text("def reward(*_):\n    return {'reward': 0.7, 'success': True}")
    suite = SHOP.model_copy(update={"reward": f"{tmp_path}/marks.py:reward"})
    episode, _ = play(qwen_tokenizer(), None, [reply], suite=suite, turns=1)
    assert (episode.reward, episode.success) == (0.7, True)
    assert episode.with_reward(0.2, 1.0, success=True).success
    assert episode.with_reward(-1e308, 1.0).stop_reason == StopReason.ERROR


def test_a_format_that_we_cannot_read_is_refused():
    with pytest.raises(ValueError, match=r"name it in model\.renderer"):
        play(llama_tokenizer(), None, [])
    for renderer in ("llama-3", "qwen33"):
        with pytest.raises(ValueError, match=f"model.renderer={renderer} does not fit"):
            play(qwen_tokenizer(), renderer, [])


def test_a_known_model_gets_its_renderer_unless_it_has_a_template_of_its_own():
    for own, kind in ((None, "Rendered"), (NO_TOOLS, "Templated")):
        model = ModelConfig(name="Qwen/Qwen3-1.7B", chat_template=own)
        assert type(ToolChat(qwen_tokenizer(), SHOP, model, frozenset()).format).__name__ == kind


@pytest.fixture(scope="module")
def shopper(tmp_path_factory):
    return f"model.name={save_chain(tmp_path_factory.mktemp('shopper'), SHOPPER)}"


def test_the_example_aborts_and_logs(shopper, tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLE)
    assert "problem" not in invoke("check", "job.yaml").replace("No problem", "")
    sizes = "calibration.episodes=500", "calibration.splits=1", "episodes=150", "probes.scorer=behaviour"
    model = shopper, "model.renderer=qwen3", "model.template_kwargs.enable_thinking=true", "runtime=local"
    invoke("run", "job.yaml", *model, *sizes, "--out", tmp_path)
    summary, logged = json.loads((tmp_path / "summary.json").read_text()), wandb_points(tmp_path)[-1]
    assert logged["episodes/aborted"] == summary["episodes/aborted"] > 10
    assert logged["tax/execution"] > 0
    assert summary["episodes/succeeded"] > 5
    assert summary["stop/error"] == 0
    for episode in read_episodes(tmp_path):
        assert [message["role"] for message in episode.messages].count("assistant") == episode.calls


def test_workers_in_other_processes_load_the_tools(shopper, ray_cluster, monkeypatch):
    monkeypatch.chdir(EXAMPLE)
    with Collector(load_config("job.yaml", [shopper])) as collector:
        [group] = collector.groups(["fruit"], size=64)
    assert {episode.reward for episode in group.episodes} == {0, 1}
