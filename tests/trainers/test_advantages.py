from dataclasses import replace

import numpy as np
import pytest
import torch

from doomcut import advantages
from doomcut.rollout import Episode, EpisodeSpec, StopReason
from doomcut.rollout.trainers import gae, grpo_advantages, make_batch
from doomcut.rollout.trainers.advantages import gae_of_outcomes
from support import toy
from support.episodes import changed


@pytest.fixture(scope="module")
def model():
    return toy.toy_model()


def critic(batch):
    """A wrong value for each state, which reads only the tokens before it."""
    return np.sin(np.cumsum(batch.token_ids, axis=1) - batch.token_ids)


def scored_zero(episode):
    """What a trainer that ignores the gate would make of it."""
    reason = StopReason.FAILED if episode.stop_reason == StopReason.ABORTED else episode.stop_reason
    unflagged = {"flag_turn": None, "audit_probability": None, "predicted_reward": None}
    return changed(episode, stop_reason=reason, reward=episode.reward or 0.0, success=False, **unflagged)


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_gradient_is_the_true_one_only_with_the_correction(model, algorithm, corrected):
    objective = 0
    for chance, episodes in toy.pairs(model):
        batch = make_batch(episodes if corrected else map(scored_zero, episodes))
        if algorithm == "grpo":
            advantages = grpo_advantages(batch)
        else:
            advantages, _ = gae(batch, critic(batch))
        objective += chance * (torch.tensor(advantages) * toy.logprobs(model, batch.token_ids)).sum() / 2
    error = toy.error(toy.gradient(model, objective), toy.true_gradient(model))
    assert error < 1e-4 if corrected else error > 0.1


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.9, 0.7), (0.8, 0)])
def test_gae_and_its_value_loss_are_on_average_what_they_are_without_aborts(model, gamma, lam):
    def expectation(aborts):
        totals = {}
        for chance, episode in toy.outcomes(model, aborts):
            batch = make_batch([episode])
            advantages, targets = gae(batch, critic(batch), gamma, lam)
            pull = batch.token_weights * (targets - critic(batch))
            for position in batch.loss_mask[0].nonzero()[0]:
                for name, array in (("policy", advantages), ("value", pull)):
                    key = name, *episode.token_ids[: position + 1]
                    totals[key] = totals.get(key, 0) + chance * array[0, position]
        return totals

    assert expectation(True) == pytest.approx(expectation(False), abs=1e-6)


def test_gae_without_a_flag_is_the_textbook_s(model):
    batch = make_batch([next(toy.outcomes(model))[1]])
    advantages, targets = gae(batch, np.array([[9, 9, 0.5, 9, 0.3]]), gamma=0.9, lam=0.8)
    last = 0.1 - 0.3
    first = 0.9 * 0.3 - 0.5 + 0.9 * 0.8 * last
    assert advantages[0].tolist() == pytest.approx([0, 0, first, 0, last])
    assert targets[0].tolist() == pytest.approx([0, 0, first + 0.5, 0, 0.1])
    with pytest.raises(ValueError, match="shape"):
        gae(batch, np.zeros((1, 4)))


def test_a_batch_s_fields(model):
    plain, _, audited, aborted, _ = (episode for _, episode in toy.outcomes(model))
    batch = make_batch([plain, audited, aborted], pad_token=99)
    assert batch.token_ids[2].tolist() == [5, 6, toy.B, 99, 99]
    assert batch.token_weights.tolist() == [[0, 0, 1, 0, 1], [0, 0, 1, 0, 4], [0, 0, 1, 0, 0]]
    assert np.argwhere(batch.after_flag).tolist() == [[1, 4]]
    assert (batch.flagged.tolist(), batch.audit_weights.tolist()) == ([False, True, True], [1, 4, 0])
    assert batch.logprobs[1, 4] == audited.steps[1].logprobs[0]
    assert batch.estimated_rewards.tolist() == pytest.approx([0.1, 0.2 + 4 * (0.3 - 0.2), 0.2])
    assert (batch.prompt_lengths.tolist(), batch.stop_reasons[2]) == ([2, 2, 2], StopReason.ABORTED)


def test_aborts_that_nothing_audits_are_refused(model):
    plain, _, _, aborted, _ = (episode for _, episode in toy.outcomes(model))
    batch = make_batch([plain, changed(aborted, audit_probability=0.0)])
    for biased in (grpo_advantages, lambda b: gae(b, critic(b)), lambda b: b.estimated_rewards):
        with pytest.raises(ValueError, match="audit_probability above 0"):
            biased(batch)


def test_a_batch_gets_the_advantages_that_its_outcomes_get(model):
    for _, episodes in toy.pairs(model):
        batch, terms = make_batch(episodes), advantages(episode.outcome for episode in episodes)
        assert grpo_advantages(batch)[batch.loss_mask].tolist() == pytest.approx([*terms[0], *terms[1]])


def test_errors_and_odd_groups(model):
    low, high, _, aborted, _ = (episode for _, episode in toy.outcomes(model))
    broken = changed(high, stop_reason=StopReason.ERROR, reward=None, success=None)
    never_began = Episode.without_outcome(low.spec, StopReason.ERROR)
    with_errors = grpo_advantages(make_batch([low, broken, high, never_began]))
    assert with_errors[[0, 2]] == pytest.approx(grpo_advantages(make_batch([low, high])))
    assert not with_errors[[1, 3]].any()

    assert not grpo_advantages(make_batch([aborted] * 3)).round(12).any()
    alone = replace(high, spec=EpisodeSpec("other", 1))
    assert grpo_advantages(make_batch([low, low, alone]))[:, 2].tolist() == pytest.approx([0, 0, 0.6])
    assert grpo_advantages(make_batch([])).shape == (0, 0)
    assert gae(make_batch([never_began]), np.zeros((1, 0)))[0].shape == (1, 0)


def test_a_trainer_may_replace_the_rewards(model):
    low, high, audited, aborted, _ = (episode for _, episode in toy.outcomes(model))
    batch = make_batch([low, high, audited, aborted])
    doubled = replace(batch, rewards=2 * batch.rewards)
    expected = make_batch([*(each.with_reward(2 * each.reward, 1) for each in (low, high, audited)), aborted])
    assert doubled.estimated_rewards.tolist() == pytest.approx([0.2, 1.2, 0.2 + 4 * (0.6 - 0.2), 0.2])
    assert grpo_advantages(doubled) == pytest.approx(grpo_advantages(expected))
    assert gae(doubled, critic(batch))[0] == pytest.approx(gae(expected, critic(batch))[0])


def test_gae_needs_no_batch_and_gives_an_error_zeros(model):
    low, _, audited, aborted, _ = (episode for _, episode in toy.outcomes(model))
    broken = changed(low, stop_reason=StopReason.ERROR, reward=None, success=None)
    batch = make_batch([audited, aborted, broken])
    mask = np.array([[1, 0, 1], [1, 0, 0], [1, 0, 1]])  # without the prompt, and with the error's tokens
    found = gae_of_outcomes(batch.outcomes, [[0, 2], [0], [0, 2]], mask, critic(batch)[:, 2:], lam=0.9)
    for ours, whole in zip(found, gae(batch, critic(batch), lam=0.9), strict=True):
        assert ours == pytest.approx(whole[:, 2:])
        assert not ours[2].any()
