"""## Clipping

Trainers clip by default, and a clip is not linear in the advantage.

- **PPO's ratio clip adds almost no bias.** It acts only off-policy, and matters only where an abort could
  flip the sign of an advantage.
- **A clip on the gradient's norm can add bias.** An audit that succeeds has a large weight, so its step is
  the one that is clipped. If every step is clipped, such successes lose much of their credit, most of all in
  small batches.

Set the limit well above the usual norm, or raise `audit_probability` to 0.3. The TRL and verl trainers warn
once if the clip acts on most steps while the audit probability is lower than that.
"""

import logging
from collections import deque

from ..types import Metrics

log = logging.getLogger(__name__)

STEPS = 10
SAFE_CHANCE = 0.3


class ClipWatch:
    """Warns once, if the clip acts on most steps while audits have large weights."""

    def __init__(self, setting: str, limit: float | None) -> None:
        """`setting` is the trainer's name for its `limit` on the norm."""
        self._setting, self._limit = setting, limit
        self._clipped: deque[bool] = deque(maxlen=STEPS)

    def see(self, norm: float | None, metrics: Metrics) -> None:
        """After a step: its gradient's norm before the clip, and the gate's metrics."""
        chance = metrics.get("gate/audit_probability") or 1
        if not (self._limit and norm and metrics.get("episodes/aborted") and chance < SAFE_CHANCE):
            return
        self._clipped.append(norm > self._limit)
        if sum(self._clipped) > STEPS / 2:
            log.warning(
                "%s=%g clips most steps, while audits have weights of up to %.0f. That biases the gradient "
                "against flagged episodes that go on to succeed. Raise the limit well above the usual norm "
                "(now %.2g), or raise the gate's audit_probability to %g.",
                *(self._setting, self._limit, 1 / chance, norm, SAFE_CHANCE),
            )
            self._limit = None
