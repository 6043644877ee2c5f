"""Records of episodes built by hand, and a gate for the episode loop without Ray."""

from dataclasses import fields, replace

from doomcut import Outcome
from doomcut.rollout import Episode, StopReason
from doomcut.rollout.agent.episode import Gating
from doomcut.rollout.gating.session import Decider, Session
from doomcut.rollout.gating.types import Verdict

_OUTCOME_FIELDS = {field.name for field in fields(Outcome)}


def make_episode(spec, stop_reason, reward=None, success=None, steps=(), **others):
    """The other arguments are fields of `Episode` or of its `Outcome`."""
    episode = Episode.without_outcome(spec, stop_reason)
    return changed(episode, reward=reward, success=success, steps=list(steps), **others)


def changed(episode, **changes):
    """Replace fields of an episode or of its outcome, and keep the two in agreement."""
    of_outcome = {name: changes.pop(name) for name in _OUTCOME_FIELDS & changes.keys()}
    episode = replace(episode, **changes)
    outcome = replace(
        episode.outcome,
        task=episode.spec.task,
        turns=episode.calls,
        tokens=episode.generated_tokens,
        aborted=episode.stop_reason == StopReason.ABORTED,
        **of_outcome,
    )
    return replace(episode, outcome=outcome)


class RecordingScorer(Decider):
    """Asks a batch in this process, and keeps the `queries`."""

    def __init__(self, batch, answers):
        self.batch = batch
        self.answers = answers
        self.queries = []

    def start(self, setup, task, visit, sample):
        return Session(self, setup, task, visit, sample)

    def decide(self, queries):
        self.queries += queries
        if self.answers:
            return self.batch.decide(queries)
        return [Verdict(forecast=None, cause="the gate is not answering")] * len(queries)


def gating_by(frozen_gate, answers=True, **others):
    batch = frozen_gate.open_batch(0)
    return Gating(RecordingScorer(batch, answers), batch.setup("", 0), **others)
