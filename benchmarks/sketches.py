"""An ungated collection in groups, with a small random projection of each turn's gradient."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file, save

from doomcut.calibration.files import write_atomically
from doomcut.envs.cache import digest
from doomcut.rollout import Collector, Config, Episode
from doomcut.rollout.engines.hf.engine import load_model
from doomcut.rollout.storage.records import from_parquet, to_parquet

from .rl.job import GROUP, goals_of

WIDTH = 256


@dataclass(frozen=True, eq=False)
class Sketched:
    episodes: list[Episode]
    """In the order in which they were started, `GROUP` to a group."""
    sketches: list[np.ndarray]
    """For each episode, `[turns, WIDTH]`."""


def stored_collection(config: Config, goals: int, groups: int, folder: Path) -> Sketched:
    """It is collected now, unless the folder has one for this policy and these settings."""
    collector, tasks = Collector(config), random.Random(1).choices(goals_of(config, goals), k=groups)
    key = digest([json.dumps(collector.conditions), tasks, config.seed, collector.policy.layers])
    records, sketches = (folder / f"{key}.{kind}" for kind in ("parquet", "safetensors"))
    if not sketches.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with collector:
            episodes = [each for group in collector.groups(tasks, GROUP) for each in group.episodes]
        if broken := next((each for each in episodes if each.reward is None), None):
            raise RuntimeError(f"an episode of {broken.spec.task!r} failed: {broken.error}")
        write_atomically(records, to_parquet(episodes))
        model = load_model(collector.model_path, config.engine.device, "float32")
        write_atomically(sketches, save({"turns": sketch(model, episodes, config.sampling.temperature)}))
    episodes = list(from_parquet(records))
    bounds = np.cumsum([episode.calls for episode in episodes[:-1]])
    return Sketched(episodes, np.split(load_file(sketches)["turns"], bounds))


@torch.inference_mode()
def sketch(model: Any, episodes: list[Episode], temperature: float = 1.0) -> np.ndarray:
    """`[turns, WIDTH]`, of the gradient of each reply's log-probability in the output layer.

    A token's gradient is the outer product of its error and its hidden state. The product of a projection of
    each keeps inner products on average, and the outer product is never formed.
    """
    generator, rows = torch.Generator().manual_seed(0), []
    by_word, by_unit = (
        torch.randn(size, WIDTH, generator=generator).to(model.device) for size in model.lm_head.weight.shape
    )
    for episode in episodes:
        ids = torch.tensor(episode.token_ids, device=model.device)
        places = [place for turn in episode.steps for place in range(turn.start, turn.start + turn.tokens)]
        states = model.get_decoder()(ids[None, :-1], use_cache=False).last_hidden_state[0]
        states = states[[place - 1 for place in places]]
        errors = by_word[ids[places]] - (model.lm_head(states) / temperature).softmax(-1) @ by_word
        parts = (errors * (states @ by_unit)).split([turn.tokens for turn in episode.steps])
        rows += [part.sum(0) / WIDTH**0.5 for part in parts]
    return torch.stack(rows).cpu().numpy()
