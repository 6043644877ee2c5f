"""A judge's readings of a stored collection. They are slow to make, so they are cached."""

import asyncio
import logging
from dataclasses import replace

import numpy as np
from safetensors.numpy import load_file, save

from ...calibration.files import write_atomically
from ...envs.cache import cache_folder, digest
from ...rollout import Config, Episode
from ...rollout.agent.judge import OPENING, QUESTION, Judge, parameters
from ...rollout.config.policy import locate
from ...rollout.storage.labelled import Labelled

log = logging.getLogger(__name__)


def with_auditor(data: Labelled, name: str, config: Config) -> Labelled:
    """The collection, with the judge's logit at each decision and what that cost."""
    source, identity = locate(name, "probes.auditor")
    weight = parameters(source, "probes.auditor") / parameters(config.model.name, "model.name")
    logs = [
        (e.first_observation, [(turn.action, turn.observation) for turn in e.steps]) for e in data.episodes
    ]
    path = cache_folder() / f"auditor-{digest([identity, OPENING, QUESTION, logs])}.safetensors"
    if not path.exists():
        log.info("%s is reading %d turns, once, into %s", name, len(data.rounds.round), path)
        write_atomically(path, save({"readings": asyncio.run(_read(source, config, data.episodes))}))
    logits, tokens = np.zeros(data.table.tokens.shape), np.zeros(data.table.tokens.shape)
    logits[data.table.decisions], tokens[data.table.decisions] = load_file(path)["readings"].T
    rounds = replace(data.rounds, auditor=(source, logits[data.cells]))
    return replace(data, rounds=rounds, auditor_tokens=tokens * weight)


async def _read(source: str, config: Config, episodes: list[Episode]) -> np.ndarray:
    """`[decisions, 2]`: the logit, and the tokens computed for it."""
    judge, slots = Judge(source, config), asyncio.Semaphore(config.workers.slots)

    async def follow(episode: Episode) -> list[tuple[float, int]]:
        name, first = episode.spec.episode_id, episode.first_observation
        async with slots:
            readings = [await judge.read(name, first, episode.steps[:end]) for end in range(1, episode.calls)]
            judge.release(name)
        return [(reading.logit, reading.tokens) for reading in readings]

    try:
        followed = await asyncio.gather(*map(follow, episodes))
    finally:
        judge.engine.close()
    return np.array([row for rows in followed for row in rows], dtype=float).reshape(-1, 2)
