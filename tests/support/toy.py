"""A problem small enough to enumerate: two rounds of one token each, graded rewards, and a poor gate."""

import itertools
import math
from dataclasses import replace

import torch

from doomcut.rollout import EpisodeSpec, StopReason, Turn, TurnStatus
from support.episodes import changed, make_episode
from support.models import tiny_llama

A, B = 10, 11
REWARDS = {(A, A): 0.1, (A, B): 0.6, (B, A): 0.3, (B, B): 1.0}
PREDICTED, AUDITS = 0.2, 0.25


def toy_model(seed=0):
    """It gives every token but two no chance at all."""
    model = tiny_llama(seed=seed)
    model.lm_head.bias = torch.nn.Parameter(torch.full([model.config.vocab_size], -1e4), requires_grad=False)
    model.lm_head.bias[[A, B]] = 0
    return model


def logprobs(model, ids):
    """`[rows, tokens]`, with each token's at its own position."""
    ids = torch.as_tensor(ids)
    shifted = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return torch.nn.functional.pad(shifted, (1, 0))


def gradient(model, value):
    parts = torch.autograd.grad(value, [weight for weight in model.parameters() if weight.requires_grad])
    return torch.cat([part.flatten() for part in parts])


def true_gradient(model, rewards=REWARDS):
    chances = logprobs(model, [[5, 6, a, 7, b] for a, b in REWARDS])[:, [2, 4]].sum(1).exp()
    return gradient(model, chances @ torch.tensor(list(rewards.values())))


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def outcomes(model, aborts=True):
    """Every episode with its probability. The gate flags those that begin with B."""
    for (a, b), reward in REWARDS.items():
        ids = [5, 6, a, 7, b]
        _, _, first, _, second = logprobs(model, [ids])[0].tolist()
        steps = [Turn(at, [value], 1, "go", "", TurnStatus.OK, 0) for at, value in ((2, first), (4, second))]
        whole = make_episode(EpisodeSpec("toy", 0), StopReason.FAILED, reward, False, steps, token_ids=ids)
        chance = math.exp(first + second)
        if a == A or not aborts:
            yield chance, whole
            continue
        audit = changed(whole, flag_turn=1, audit_probability=AUDITS, predicted_reward=PREDICTED)
        yield chance * AUDITS, audit
        if b == A:
            cut = {"token_ids": ids[:3], "steps": steps[:1], "reward": None, "success": None}
            yield math.exp(first) * (1 - AUDITS), changed(audit, stop_reason=StopReason.ABORTED, **cut)


def pairs(model, aborts=True):
    """Every group of two with its probability."""
    for visit, members in enumerate(itertools.product(list(outcomes(model, aborts)), repeat=2)):
        episodes = [replace(e, spec=EpisodeSpec("toy", visit, n)) for n, (_, e) in enumerate(members)]
        yield members[0][0] * members[1][0], episodes
