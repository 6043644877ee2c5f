"""Stored episodes under another `env.success_reward`. Their rewards say all that is needed."""

import logging
from collections.abc import Iterable

from ..gating.outcome import is_success
from ..types import TERMINATED, Episode

log = logging.getLogger(__name__)


def relabelled(episode: Episode, success_at: float) -> Episode:
    if episode.reward is None:
        return episode
    return episode.with_reward(episode.reward, success_at)


def check_relabelling(episodes: Iterable[Episode], collected_at: float, success_at: float) -> None:
    """Refuse episodes whose success did not follow from their reward.

    A job would go on taking such an environment's word, and its cascade would promise something else.
    """
    by_default = 0
    for episode in episodes:
        if not follows_reward(episode, collected_at):
            raise ValueError(
                f"these episodes cannot be relabelled, since info['success'] decides them: episode "
                f"{episode.spec.episode_id} is a {'success' if episode.success else 'failure'} with a reward "
                f"of {episode.reward:g}, where env.success_reward was {collected_at:g}"
            )
        if episode.reward is not None and episode.stop_reason not in TERMINATED:
            by_default += episode.reward <= 0 and is_success(episode.reward, success_at)
    if by_default:
        log.warning(
            "%d episodes that ran into a limit with no reward now count as successes. If they are not, have "
            "the environment say so in info['success'], and collect again.",
            by_default,
        )


def follows_reward(episode: Episode, success_at: float) -> bool:
    """Whether its success is what its reward says. The first release compared without any tolerance."""
    if episode.reward is None:
        return True
    return episode.success in (is_success(episode.reward, success_at), episode.reward >= success_at)
