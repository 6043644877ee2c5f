"""Stored episodes under another `env.success_reward`. Their rewards say all that is needed."""

import logging
from collections.abc import Iterable
from dataclasses import replace

from ..types import Episode, StopReason, reaches

log = logging.getLogger(__name__)

_ENDED = (StopReason.SUCCEEDED, StopReason.FAILED)


def relabelled(episode: Episode, success_at: float) -> Episode:
    if episode.reward is None:
        return episode
    success, reason = reaches(episode.reward, success_at), episode.stop_reason
    if reason in _ENDED:
        reason = StopReason.SUCCEEDED if success else StopReason.FAILED
    return replace(episode, success=success, stop_reason=reason)


def check_relabelling(episodes: Iterable[Episode], collected_at: float, success_at: float) -> None:
    """A job would go on taking such an environment's word, and its cascade would promise something else."""
    by_default = 0
    for episode in episodes:
        if not follows_reward(episode, collected_at):
            raise ValueError(
                f"these episodes cannot be relabelled, since info['success'] decides them: episode "
                f"{episode.spec.episode_id} is a {'success' if episode.success else 'failure'} with a reward "
                f"of {episode.reward:g}, where env.success_reward was {collected_at:g}"
            )
        if episode.reward is not None and episode.stop_reason not in _ENDED:
            by_default += episode.reward <= 0 and reaches(episode.reward, success_at)
    if by_default:
        log.warning(
            "%d episodes that ran into a limit with no reward now count as successes. If they are not, have "
            "the environment say so in info['success'], and collect again.",
            by_default,
        )


def follows_reward(episode: Episode, success_at: float) -> bool:
    """Earlier releases did not forgive rounding."""
    reward = episode.reward
    return reward is None or episode.success in (reaches(reward, success_at), reward >= success_at)
