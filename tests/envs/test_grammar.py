"""What a grammar allows, as the real xgrammar reads it."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from doomcut.envs import ANY_TEXT, TextCraftEnv, parse_action
from doomcut.envs.grammar import reply_grammar
from doomcut.envs.prompt import write_reply
from doomcut.envs.textcraft import recipe_book, solve
from doomcut.rollout.engines.hf.constraints import Constraints, mask
from support.models import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
END, WIDTH = TOKENIZER.eos_token_id, len(TOKENIZER) + 6
CONSTRAINTS = Constraints(TOKENIZER, WIDTH)
FORMATS = pytest.mark.parametrize("action_format", ["bare", "react", "json"])


def allows(grammar, reply):
    matcher = CONSTRAINTS.matcher(grammar, frozenset({END}))
    return matcher.accept_string(reply) and matcher.accept_token(END)


@FORMATS
@settings(deadline=None, max_examples=40)
@given(
    st.text(st.sampled_from("ab \"\\|()[]^-#é😀'{}*"), min_size=1).filter(lambda text: text == text.strip())
)
def test_an_offered_action_stays_text(action_format, action):
    grammar = reply_grammar(action_format, [action, "other"])
    assert allows(grammar, write_reply(action, action_format))
    assert not allows(grammar, write_reply(action + "x", action_format))


@FORMATS
def test_free_text_is_not_empty_and_ends_at_its_bracket(action_format):
    grammar = reply_grammar(action_format, [f"search[{ANY_TEXT}]"])
    actions = ['search[28" café mug]', "search[]", "search[a] and [b]", "search[a\nb]", "click[a]"]
    assert [allows(grammar, write_reply(action, action_format)) for action in actions] == [True] + [False] * 4


@FORMATS
def test_whatever_a_format_s_grammar_allows_parses(action_format):
    rng, tempting = random.Random(0), TOKENIZER.encode('\n"\\: nAction{}') * 20
    for _ in range(30):
        matcher, reply = CONSTRAINTS.matcher(reply_grammar(action_format), frozenset({END})), []
        while END not in reply:
            allowed = set(mask(torch.zeros(1, WIDTH), [matcher])[0].isfinite().nonzero()[:, 0].tolist())
            assert not allowed & set(range(256, WIDTH)) - {END}  # no control token, and no padding
            reply.append(
                rng.choice([*sorted(allowed), *(t for t in [*tempting, *[END] * 30] if t in allowed)])
            )
            assert matcher.accept_token(reply[-1])
        assert parse_action(TOKENIZER.decode(reply[:-1]), action_format)


def test_a_thought_cannot_hold_a_second_action():
    assert allows(reply_grammar("react"), "Thought: steps: one, then on\nAction: go")
    assert not allows(reply_grammar("react"), "Thought: Action: stay\nAction: go")


def test_textcraft_offers_all_that_the_solver_needs():
    env = TextCraftEnv()
    for task in list(recipe_book().goals)[::4]:
        grammar = reply_grammar("bare", env.reset(seed=0, options={"task": task})[1]["actions"])
        assert all(allows(grammar, action) for action in solve(task)), task
        assert not allows(grammar, "craft 1 dragon using 1 egg")
