"""A gate decides, between the turns of an episode, whether the episode should go on. It needs only your
messages and rewards, and loads neither torch nor Ray. [Your own loop](../own-loop.md) shows it in use.

- A *turn* is one assistant message and the messages that answer it.
- A *success* is an episode whose reward is at least `success_at`.
- A *flag* is the gate's verdict that an episode looks doomed. A flagged episode is either *aborted* (stopped)
  or *audited* (chosen at random to run on, which shows what the aborts cost).
- *Recall* is the share of the would-be successes that are not aborted.
- The *scorer* is [the model that predicts failure](scorers.md). A *cascade* is a calibrated scorer and
  threshold, saved in a file.

## Online and frozen gates

`Gate()` is *online*: it learns from the episodes that it sees, and keeps its recall while the policy changes.
It aborts nothing until it has seen 20 successes and 20 failures of more than one turn.

`Gate.fit`, or `Gate.load` on a cascade, gives a *frozen* gate. It is calibrated once, and
[its promise](calibration.md#promises) holds while the policy stays the same. Unlike the collector, it cannot
check that your model and tasks are the ones it was calibrated for. It does count episodes of new tasks, in
the metric `episodes/unseen_tasks`.
"""

from .gate import Gate
from .outcome import Outcome, advantages
from .session import Decision, Session

__all__ = ["Decision", "Gate", "Outcome", "Session", "advantages"]
