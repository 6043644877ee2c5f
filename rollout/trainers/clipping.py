"""Warns when a trainer's clip on the gradient's norm is likely to bias the gradient.

An audit that succeeds has a large weight, so its step is the one that is clipped, and it loses its credit.
"""

import logging
from collections import deque

from ..gating.types import Metrics

log = logging.getLogger(__name__)

WINDOW_STEPS = 10
SAFE_AUDIT_PROBABILITY = 0.3
"""From here on, an audit's weight is too small for the clip to matter."""


class ClipWatch:
    """Warns once, if the clip acts on most steps while audits have large weights."""

    def __init__(self, setting: str, limit: float | None) -> None:
        """`setting` is the trainer's name for its `limit` on the norm."""
        self._setting = setting
        self._limit = limit
        self._clipped: deque[bool] = deque(maxlen=WINDOW_STEPS)
        self._warned = False

    def see(self, norm: float | None, metrics: Metrics) -> None:
        """Take in a step's gradient norm before the clip, and the gate's metrics for that step."""
        if self._warned or not self._limit or not norm:
            return
        audit_probability = metrics.get("gate/audit_probability") or 1
        if audit_probability >= SAFE_AUDIT_PROBABILITY or not metrics.get("episodes/aborted"):
            return
        self._clipped.append(norm > self._limit)
        if sum(self._clipped) > WINDOW_STEPS / 2:
            self._warned = True
            log.warning(
                "%s=%g clips most steps, while audits have weights of up to %.0f. That biases the gradient "
                "against flagged episodes that go on to succeed. Raise the limit well above the usual norm "
                "(now %.2g), or raise the gate's audit_probability to %g.",
                self._setting,
                self._limit,
                1 / audit_probability,
                norm,
                SAFE_AUDIT_PROBABILITY,
            )
