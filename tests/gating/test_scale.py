"""What a loss is divided by in place of a batch's own tokens and standard deviations."""

import numpy as np
import pytest

from doomcut import Gate, Outcome
from doomcut.rollout.gating.scale import step_scale
from support.gates import run, transcript, turn


def group(*rewards, **fields):
    return [Outcome("task", 2, reward, reward == 1, tokens=10, **fields) for reward in rewards]


def test_rloo_over_the_scale_moves_the_policy_as_far_as_grpo():
    rewards = np.random.default_rng(0).random((12, 8)) < np.linspace(0, 1, 12)[:, None]
    scale = step_scale(None, [group(*row) for row in rewards.astype(float)])
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    grpo = centred / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-12)
    rloo = centred * 8 / 7
    assert (rloo * rewards).sum() / scale.group_std == pytest.approx((grpo * rewards).sum(), rel=0.01)
    assert scale.batch_std == pytest.approx(rewards.std(), rel=0.01)
    assert scale.varied_share == pytest.approx(np.ptp(rewards * 1, axis=1).mean(), abs=0.02)
    assert scale.loss_tokens(64) == pytest.approx(640)


def test_a_step_stands_for_the_groups_that_were_passed_over():
    scale = step_scale(None, [group(0, 1), group(0, 0, group_weight=5)])
    assert (scale.episodes, scale.tokens, scale.varied_share) == pytest.approx((3, 10, 1 / 6), rel=0.01)


def test_it_is_the_same_with_and_without_aborts():
    rng = np.random.default_rng(0)
    logs = [transcript(rng, f"task {number // 8}") for number in range(1600)]
    gates = [Gate(mode=mode, guarantee="expected") for mode in ("off", "abort")]
    for gate in gates:
        for number, log in enumerate(logs):
            run(gate, log, visit=number // 8)
    plain, gated = (gate.scale() for gate in gates)
    assert gates[1].metrics()["saved/fraction_estimated"] > 0.25
    assert gated[:5] == pytest.approx(plain[:5], rel=0.1)
    assert gated.trained_share < 0.7 * plain.trained_share


@pytest.mark.parametrize(("successes", "is_varied"), [(7, False), (1, True)])
def test_an_aborted_episode_among_successes_is_taken_for_one_where_groups_seldom_vary(successes, is_varied):
    fields = {"flag_turn": 1, "audit_probability": 0.1, "predicted_reward": 0.05, "within_groups": 0.1}
    aborted = group(*[None] * (8 - successes), aborted=True, **fields)
    scale = step_scale(None, [group(*[1] * successes) + aborted, group(0, 1, 0, 1, 0, 1, 0, 1)])
    assert (scale.varied_share == 1) == is_varied


def test_there_is_none_until_rewards_have_differed_and_it_is_saved(tmp_path):
    gate = Gate()
    for visit, reward in enumerate([0.1, 0.1, 0.1, 1.0]):
        assert gate.scale() is None
        gate.start("task", visit // 2).finish(reward, turn(), tokens=7)
    gate.save(tmp_path)
    assert Gate.load(tmp_path).scale() == gate.scale()
    assert gate.scale().tokens == pytest.approx(7)
    assert step_scale(None, []) == step_scale(None, [group(None)]) == (1, 1, 1, 1, 1, 1)


def test_the_earlier_scale_stands_unless_the_rewards_jump_far_beyond_it():
    usual = step_scale(None, [group(0, 0, 0, 1)])
    assert step_scale(usual, [group(0, 3), group(0, 0)]) == step_scale(usual, [group(0, 0)]) == usual
    of_penalties = step_scale(None, [group(0, -0.001)])
    assert 1 / step_scale(of_penalties, [group(0, 1)]).group_std < 10


def test_where_few_groups_vary_the_two_shares_keep_their_ratio():
    scale = step_scale(None, [group(0, 1), *[group(0, 0)] * 49])
    assert (scale.varied_share, scale.trained_share) == pytest.approx((0.1, 0.1))
