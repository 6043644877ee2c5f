"""The episode loop alone, with a scripted policy: no Ray and no model."""

import asyncio
import threading

import numpy as np
import pytest

from doomcut.envs import GymSuite, TextCraftEnv, TextCraftSuite, WebShopSuite
from doomcut.envs.grammar import reply_grammar
from doomcut.rollout import EpisodeSpec, StopReason, TurnStatus
from doomcut.rollout.agent.chat import Chat
from doomcut.rollout.agent.episode import run_episode
from doomcut.rollout.config import LimitsConfig
from doomcut.rollout.engines import Generation
from doomcut.rollout.gating.draws import audit_draw
from doomcut.rollout.gating.examples import examples_of
from support.episodes import gating_by
from support.gates import flags_from
from support.models import tiny_tokenizer
from support.shop import write_shop

TOKENIZER = tiny_tokenizer()
WINNING = ["inventory", "get 9 slime ball", "craft 1 slime block using 9 slime ball"]


class Scripted:
    def __init__(self, chat, replies):
        self.replies = [reply if isinstance(reply, list) else chat.write(reply) for reply in replies]
        self.requests, self.released = [], []

    async def generate(self, request):
        whole = self.replies[len(self.requests) % len(self.replies)]
        self.requests.append(request)
        ids = whole[: request.max_tokens]
        activations = np.full((len(request.layers), 2), len(self.requests), "f") if request.layers else None
        return Generation(ids, [-0.5] * len(ids), ids != whole, 3, activations)

    def release(self, episode_id):
        self.released.append(episode_id)


def gating(first_turn, audit_probability=1.0, **options):
    return gating_by(flags_from(first_turn, layer=2, audit_probability=audit_probability), **options)


def play(replies, gating=None, suite=None, spec=None, timeout=None, constrain="none", **limits):
    suite = suite or TextCraftSuite(prompt="plain")
    chat = Chat(TOKENIZER, suite.build_prompt())
    engine, spec = Scripted(chat, replies), spec or EpisodeSpec("slime block", 0)
    limits = LimitsConfig(**limits)
    episode = asyncio.run(
        run_episode(spec, suite, chat, engine, limits, gating, timeout=timeout, constrain=constrain)
    )
    assert engine.released == [spec.episode_id]
    return episode, engine


def faulty(tmp_path, task, **options):
    suite = GymSuite(
        id="support.envs:Faulty-v0", kwargs={"folder": tmp_path}, tasks=[task], action_format="bare"
    )
    episode, _ = play(["go"], suite=suite, spec=EpisodeSpec(task, 0), **options)
    return episode


def test_the_sampled_ids_are_the_ids_stored_and_prompted_with():
    not_utf8 = [*TOKENIZER.encode("é")[:1], TOKENIZER.eos_token_id]  # decoding and encoding would change it
    episode, engine = play([not_utf8, *WINNING])
    assert (episode.stop_reason, episode.reward, episode.success) == (StopReason.SUCCEEDED, 1, True)
    for turn, request, reply in zip(episode.steps, engine.requests, engine.replies, strict=True):
        assert episode.token_ids[: turn.start + turn.tokens] == request.token_ids + reply
    assert episode.token_ids[-1] == TOKENIZER.eos_token_id


def test_a_length_stop_is_not_a_parse_error_nor_a_rejection():
    episode, _ = play(["get 9 slime ball" + " " * 40, "???", "dance", "inventory"], turns=2, reply_tokens=20)
    assert [turn.status for turn in episode.steps] == ["cut_off", "malformed", "rejected", "ok"]
    assert "not carrying anything" in episode.steps[3].observation
    assert (episode.stop_reason, episode.reward, episode.success) == (StopReason.TURN_LIMIT, 0, False)


@pytest.mark.parametrize(
    ("retries", "calls", "success"), [(0, "..", False), (1, ".r.r", False), (3, ".rrr.", True)]
)
def test_a_reply_that_does_not_parse_is_retried_without_using_a_turn(retries, calls, success):
    gate = gating(99)
    episode, engine = play(["?", "?", "?", *WINNING[1:]], gate, turns=2, retries=retries)
    assert "".join("r" if turn.retry else "." for turn in episode.steps) == calls
    assert (episode.turns, episode.calls, episode.success) == (2, len(calls), success)
    assert "?<|end|>\n<|start|>u\nReply with one action on one line." in TOKENIZER.decode(
        engine.requests[1].token_ids
    )
    assert all(turn.seconds > 0 for turn in episode.steps)
    seen = [query.checkpoint.signals["retries"] for query in gate.scorer.queries]
    assert np.expm1(seen) == pytest.approx([1, 2, 3, 3][: len(calls) - 1])
    assert episode.example().completed_turns == {0: [1, 2], 1: [0, 1, 1, 2], 3: [0, 0, 0, 1, 2]}[retries]


def test_the_grammar_follows_what_the_environment_offers(tmp_path):
    shop = WebShopSuite(data_dir=write_shop(tmp_path), prompt="plain")
    replies, spec = ["search[kettle]", "", "click[b0kettle]"], EpisodeSpec("webshop_0", 0)
    episode, engine = play(replies, suite=shop, spec=spec, constrain="actions", turns=2)
    assert ["b0kettle" in request.grammar for request in engine.requests] == [False, True, True]
    assert engine.requests[0].stop_tokens == {TOKENIZER.eos_token_id}
    assert episode.unit == shop.unit_of("webshop_0") != "webshop_0"
    assert play(WINNING, constrain="format")[1].requests[0].grammar == reply_grammar("bare")
    assert "info['actions']" in faulty(tmp_path, "wins", constrain="actions").error


def test_environments_that_block_hold_up_no_other():
    barrier = threading.Barrier(100)  # more than any default pool of threads

    class Waits(TextCraftEnv):
        def step(self, action):
            barrier.wait(60)
            return super().step(action)

    class Slow(TextCraftSuite):
        instant = False

        def make(self):
            return Waits()

    suite = Slow(prompt="plain")
    chat = Chat(TOKENIZER, suite.build_prompt())

    async def crowd():
        specs = [EpisodeSpec("slime block", visit) for visit in range(barrier.parties)]
        return await asyncio.gather(
            *(run_episode(spec, suite, chat, Scripted(chat, WINNING), LimitsConfig()) for spec in specs)
        )

    assert all(episode.success for episode in asyncio.run(crowd()))


def test_each_limit_has_its_own_stop_reason():
    cut, _ = play(["x" * 50], reply_tokens=20, stop_on_cut_off=True)
    assert (cut.stop_reason, cut.steps[0].status) == (StopReason.REPLY_LIMIT, TurnStatus.CUT_OFF)
    full, engine = play(["inventory"], reply_tokens=20, context_tokens=500)
    assert full.stop_reason == StopReason.CONTEXT_LIMIT
    assert all(len(request.token_ids) + 20 <= 500 for request in engine.requests)
    capped, _ = play(["inventory"], generated_tokens=cut.generated_tokens)
    assert capped.stop_reason == StopReason.TOKEN_LIMIT
    assert capped.generated_tokens - capped.steps[-1].tokens < cut.generated_tokens <= capped.generated_tokens
    impossible, _ = play(["inventory"], reply_tokens=20, context_tokens=30)
    assert impossible.stop_reason == StopReason.ERROR
    assert "limits.context_tokens=30" in impossible.error


def test_an_abort_has_no_outcome():
    gate = gating(2, audit_probability=0)
    episode, _ = play(WINNING, gate)
    assert (episode.stop_reason, episode.reward, episode.success) == (StopReason.ABORTED, None, None)
    assert (episode.turns, episode.flag_round, episode.audit_probability, episode.predicted_reward) == (
        2,
        2,
        0,
        0.25,
    )
    assert [query.checkpoint.activations[2][0] for query in gate.scorer.queries] == [1, 2]


class Web(TextCraftEnv):
    """It reports a fault only in the text of its answer, as most tools do."""

    def step(self, action):
        return "Error: 404", 0.0, False, False, {}


class WebSuite(TextCraftSuite):
    def make(self):
        return Web()


@pytest.mark.parametrize("errors_by_status", [False, True])
def test_an_error_in_an_answer_s_text_counts_alike_live_stored_and_in_a_log(errors_by_status):
    gate = gating(99, errors_by_status=errors_by_status)
    episode, _ = play(["inventory", "?"], gate, suite=WebSuite(prompt="plain"), turns=3, retries=0)
    assert [turn.status for turn in episode.steps] == ["ok", "malformed", "ok"]
    live = [query.checkpoint.signals for query in gate.scorer.queries]
    stored = [each.signals for each in episode.example(errors_by_status=errors_by_status).checkpoints]
    assert stored[:2] == live
    assert [each["error"] for each in stored] == ([0, 1, 0] if errors_by_status else [1, 1, 1])
    [logged] = examples_of([{"task": "web", "reward": 0, "messages": episode.gate_messages()}], success_at=1)
    assert [each.signals["error"] for each in logged.checkpoints] == [1, 1, 1]


def test_the_outcome_counts_every_call_and_a_late_reward_changes_the_ending():
    episode, _ = play(WINNING, gating(1, audit_probability=0.999))
    outcome = episode.outcome
    assert (outcome.turns, outcome.tokens, outcome.reward) == (3, episode.generated_tokens, 1)
    assert outcome.audited and episode.audit_weight == pytest.approx(1 / 0.999)
    halved = episode.with_reward(0.5, success_at=1)
    assert (halved.stop_reason, halved.reward, halved.success) == (StopReason.FAILED, 0.5, False)
    broken = episode.with_reward(float("nan"), success_at=1)
    assert (broken.stop_reason, broken.reward, broken.audited) == (StopReason.ERROR, None, False)
    aborted, _ = play(WINNING, gating(1, audit_probability=0))
    assert aborted.with_reward(1, success_at=1).reward is None


def test_an_episode_that_has_just_ended_is_never_aborted():
    assert play(WINNING, gating(3, 0))[0].success
    capped, _ = play(["inventory"], gating(2, 0), turns=2)
    assert capped.stop_reason == StopReason.TURN_LIMIT


def test_shadow_mode_records_and_aborts_nothing():
    episode, _ = play(WINNING, gating(1))
    assert episode.success
    assert (episode.flag_round, episode.audit_probability, episode.scores) == (1, 1, [0.75, 0.75])


def test_one_draw_decides_an_audit_and_later_checks_pass():
    gate = gating(1, audit_probability=0.3)
    episodes = [play(WINNING, gate, spec=EpisodeSpec("slime block", visit))[0] for visit in range(200)]
    assert {(episode.turns, episode.audited) for episode in episodes} == {(1, False), (3, True)}
    assert [e.audited for e in episodes] == [
        audit_draw(0, "slime block", visit, 0) < 0.3 for visit in range(200)
    ]


def test_without_a_score_the_episode_runs_on():
    episode, _ = play(WINNING, gating(1, audit_probability=0, answers=False))
    assert episode.success
    assert episode.flag_round is None
    assert np.isnan(episode.scores).tolist() == [True, True]


def test_a_group_shares_its_prompt_and_not_its_sampling():
    runs = [
        play(["inventory"], spec=EpisodeSpec("torch", *key), turns=1)
        for key in ((0, 0), (0, 0), (0, 1), (1, 0))
    ]
    prompts = [episode.first_observation for episode, _ in runs]
    seeds = [engine.requests[0].seed for _, engine in runs]
    assert prompts[0] == prompts[1] == prompts[2] != prompts[3]
    assert seeds[0] == seeds[1]
    assert len(set(seeds)) == 3


@pytest.mark.parametrize(
    ("task", "reason", "reward"),
    [
        ("wins", "succeeded", 1),
        ("loses", "failed", 0),
        ("truncates", "truncated", 0),
        ("raises", "error", None),
    ],
)
def test_endings_are_told_apart_and_the_environment_is_closed(tmp_path, task, reason, reward):
    episode = faulty(tmp_path, task)
    assert (episode.stop_reason, episode.reward) == (reason, reward)
    assert len(list(tmp_path.glob("closed-*"))) == 1


def test_an_abort_closes_the_environment(tmp_path):
    assert faulty(tmp_path, "endless", gating=gating(1, 0)).stop_reason == StopReason.ABORTED
    assert len(list(tmp_path.glob("closed-*"))) == 1


def test_a_failing_close_is_counted_and_costs_nothing(tmp_path):
    episode = faulty(tmp_path, "cannot close")
    assert episode.success
    assert episode.close_failed


def test_an_episode_has_a_deadline(tmp_path):
    episode = faulty(tmp_path, "slow", timeout=0.1)
    assert (episode.stop_reason, episode.error) == (StopReason.ERROR, "not finished after 0.1 s")
