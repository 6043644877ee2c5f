"""Reads a policy's hidden states at each decision of episodes that have been collected."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from doomcut.probes.rows import Rows
from doomcut.rollout import Episode


class States(NamedTuple):
    """Both arrays are `[layers, rows, width]`, with a row for each decision."""

    after_reply: np.ndarray
    """The state from which the reply's last token was sampled, which is what the engines' tap reads."""
    after_observation: np.ndarray
    """The state from which the next reply's first token will be sampled."""


@torch.inference_mode()
def read_states(model: Any, episodes: Sequence[Episode], rows: Rows, layers: Sequence[int]) -> States:
    after_reply = []
    after_observation = []
    for index in np.unique(rows.episode):
        steps = episodes[index].steps
        turns = rows.turn[rows.episode == index]
        reply_ends = [steps[turn - 1].start + steps[turn - 1].tokens - 2 for turn in turns]
        observation_ends = [steps[turn].start - 1 for turn in turns]
        ids = torch.tensor([episodes[index].token_ids[: observation_ends[-1] + 1]], device=model.device)
        hidden = model.get_decoder()(ids, use_cache=False, output_hidden_states=True).hidden_states
        chosen = torch.cat([hidden[layer] for layer in layers]).float().cpu()
        after_reply.append(chosen[:, reply_ends].numpy())
        after_observation.append(chosen[:, observation_ends].numpy())
    return States(np.concatenate(after_reply, axis=1), np.concatenate(after_observation, axis=1))
