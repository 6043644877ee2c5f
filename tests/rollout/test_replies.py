"""Which part of a reply is its action, and chat templates that differ from the usual."""

import asyncio
import re
from importlib import resources

import pytest

from doomcut.envs import GymSuite, TextCraftSuite
from doomcut.rollout import EpisodeSpec
from doomcut.rollout.agent.chat import Chat
from doomcut.rollout.agent.episode import run_episode
from doomcut.rollout.config import LimitsConfig
from doomcut.rollout.engines import Generation
from doomcut.rollout.trainers import make_batch
from support.episodes import gating_by
from support.gates import flags_from
from support.models import CHATML, tiny_tokenizer

PARSERS = """
import json, re

def first_call(reply):
    return (found := re.search("<call>(.*?)</call>", reply)) and found[1]

def after_a_thought(reply):
    return (found := re.match("<think>.+</think><call>(.*?)</call>", reply)) and found[1]

def from_json(reply):
    return json.loads(reply)
"""


class Writer:
    """Writes one text again and again, and stops where a real engine would."""

    def __init__(self, ids, logprob=-0.5):
        self.ids, self.logprob, self.start = ids, logprob, None

    async def generate(self, request):
        self.start = self.start or len(request.token_ids)
        rest = self.ids[len(request.token_ids) - self.start :][: request.max_tokens]
        end = next((place + 1 for place, token in enumerate(rest) if token in request.stop_tokens), None)
        if len(request.token_ids) + len(rest[:end]) - self.start == len(self.ids):
            self.start = None
        return Generation(rest[:end], [self.logprob] * len(rest[:end]), end is None, 0, None)

    def release(self, episode_id):
        pass


@pytest.fixture
def play(tmp_path):
    (tmp_path / "parsers.py").write_text(PARSERS)

    def played(
        text, tokenizer=None, parser=None, task="wins", turns=1, gating=None, logprob=-0.5, **settings
    ):
        tokenizer, parser = tokenizer or tiny_tokenizer(), parser and f"{tmp_path}/parsers.py:{parser}"
        suite = GymSuite(
            id="support.unruly:Named", kwargs={"folder": str(tmp_path)}, parser=parser, **settings
        )
        chat, limits = Chat(tokenizer, suite.build_prompt()), LimitsConfig(turns=turns, retries=0)
        engine = Writer([*tokenizer.encode(text), tokenizer.eos_token_id], logprob)
        episode = asyncio.run(run_episode(EpisodeSpec(task, 0), suite, chat, engine, limits, gating))
        assert episode.error is None
        return episode

    return played


@pytest.mark.parametrize(
    ("reply", "settings", "action"),
    [
        ("Thought: so.\nAction: SELECT a\nFROM t\n", {}, "SELECT a\nFROM t"),
        ("Action: SELECT a\nFROM t\nObservation: 3 rows", {}, "SELECT a\nFROM t"),
        ("Action:\n    a = 1\n    b = 2", {}, "a = 1\nb = 2"),
        ("Action: 50\nI hope so.", {"multiline_actions": False}, "50"),
        ("<think>Action: draft</think>Action: real", {}, "real"),
        ("<think><call>draft</call></think><call>real</call>", {"parser": "first_call"}, "real"),
        ("<think><call>draft</call></think><call>real</call>", {"parser": "after_a_thought"}, "real"),
        ("<think><call>draft</call>", {"parser": "first_call"}, None),
        ("<think>\ndraft\n</think>\n\nreal\nmore", {"action_format": "bare"}, "real"),
        ("<think>so</think>\nreal", {"action_format": "bare"}, "real"),
        ("<think>\n" + "draft\n" * 99, {"action_format": "bare"}, None),
        ("Action: reply.split('</think>')", {}, "reply.split('</think>')"),
        ('<think>I\'d cut at `</think>`.</think>Action: cut("</think>")', {}, 'cut("</think>")'),
        ('<think>Say "hi</think>Action: say "hi"', {}, 'say "hi"'),
        ('{"action": "echo </think>"}', {"action_format": "json"}, "echo </think>"),
        ('Action: print(1)\nprint("Action: 2")', {}, 'print(1)\nprint("Action: 2")'),
        ('"a \\ud83d"', {"parser": "from_json"}, "a ?"),
    ],
)
def test_the_environment_gets_the_whole_action_and_no_thinking(play, reply, settings, action):
    episode = play(reply, **settings)
    [whole] = episode.replies
    assert whole.action == action
    assert whole.tokens <= LimitsConfig().reply_tokens
    assert not action or episode.steps[-1].observation.endswith(action)


def test_a_built_in_environment_takes_one_line():
    suite = TextCraftSuite()
    assert suite.parse("Action: get 4 sand\nThen more.", suite.build_prompt()) == "get 4 sand"


def test_thinking_that_the_template_opened_is_not_parsed(play):
    tokenizer = tiny_tokenizer(CHATML.replace("a\n{% endif", "a\n<think>{% endif"))
    assert play("Action: draft", tokenizer).steps[0].action is None
    assert play("Action: draft</think>Action: real", tokenizer).steps[0].action == "real"
    chat = Chat(tokenizer, TextCraftSuite().build_prompt())
    assert chat.said(chat.write("Action: shown in a warm start"))


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHATML,
        CHATML.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_without_a_system_role_the_instructions_go_into_the_first_user_message(play, template):
    episode = play("Action: go", tokenizer := tiny_tokenizer(template), instructions="Win.")
    assert tokenizer.decode(episode.token_ids).startswith("<|start|>u\nWin.\n\nGo.<|end|>")


def test_where_reasoning_is_a_message_of_its_own_the_action_is_read_from_the_last(play):
    template = resources.files("trl").joinpath("chat_templates", "gptoss.jinja").read_text()
    tokenizer = tiny_tokenizer(
        template, [f"<|{n}|>" for n in ("start", "return", "end", "channel", "message")]
    )
    thought = "<|channel|>analysis<|message|>Action: draft\n<|end|><|start|>assistant"
    final = "<|channel|>final<|message|>"
    episode = play(f"{thought}{final}Action: real", tokenizer, task="tenths", turns=2)
    assert [turn.action for turn in episode.steps] == ["real"] * 2
    assert "Action: real<|return|><|start|>user<|message|>ok<|end|>" in tokenizer.decode(episode.token_ids)
    assert play(f"{thought}{final}real", tokenizer, action_format="bare").steps[0].action == "real"
    assert play(f"{final}Action: real", tokenizer).steps[0].action == "real"
    assert play(thought, tokenizer).steps[0].action is None


@pytest.mark.parametrize("eos", ["<|return|>", "<|end|>"])
@pytest.mark.parametrize("header", ["{% if m.role == 'assistant' %}<|channel|>final{% endif %}", ""])
def test_channels_are_read_where_the_template_renders_no_reasoning(play, header, eos):
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}" + header + "<|message|>{{ m.content }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    tokenizer = tiny_tokenizer(template, ["<|start|>", eos, "<|end|>", "<|channel|>", "<|message|>"])
    thought = "<|channel|>analysis<|message|>Action: draft"
    reply = f"{thought}<|end|><|start|>assistant<|channel|>final<|message|>Action: real"
    chat = Chat(tokenizer, TextCraftSuite().build_prompt())
    assert chat.said(tokenizer.encode(thought + eos)) is None
    assert chat.said(chat.write("Action: shown in a warm start")) == "Action: shown in a warm start"
    episode = play(reply, tokenizer, task="tenths", turns=2)
    assert [turn.action for turn in episode.replies] == ["real"] * 2
    assert f"Action: real{eos}<|start|>user<|message|>ok<|end|>" in tokenizer.decode(episode.token_ids)


@pytest.mark.parametrize(
    ("name", "eos", "thought", "answer"),
    [
        ("muse_glimmer", "<|eot|>", " to=self<|message|>{}", "<|eom|><|start|>assistant to=user<|message|>"),
        ("gemma4", "<turn|>", "<|channel>thought\n{}", "<channel|>"),
    ],
)
def test_reasoning_that_other_tokens_mark_is_not_parsed(play, name, eos, thought, answer):
    template = resources.files("trl").joinpath("chat_templates", f"{name}.jinja").read_text()
    tokenizer = tiny_tokenizer(
        template, ["<s>", eos, *sorted({*re.findall(r"<\|\w+\|?>|<\w+\|>", template)})]
    )
    tokenizer.bos_token = "<s>"
    draft = thought.format("Action: draft\n")
    assert play(draft, tokenizer).steps[0].action is None
    assert play(f"{draft}{answer}Action: real", tokenizer).steps[0].action == "real"
    assert play(f"{draft}{answer}real", tokenizer, action_format="bare").replies[0].action == "real"


def test_a_log_probability_that_is_not_a_number_is_warned_of_and_reaches_no_trainer(play, caplog):
    episode = play("Action: go", gating=gating_by(flags_from(9)), logprob=float("nan"))
    assert "Episode 00000000-000 has a log-probability or an activation that is not finite" in caplog.text
    assert episode.success
    assert not make_batch([episode]).logprobs.any()
