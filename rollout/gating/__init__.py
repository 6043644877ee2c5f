"""The gate decides, between the turns of an episode, whether the episode goes on.

It needs only messages and rewards, and loads neither torch nor Ray. Read it in this order:

1. `types` holds the vocabulary.
2. How an episode is stopped: `transcript` turns its messages into a checkpoint after each turn, `policy`
   turns the checkpoint into a forecast and a chance of going on, and `session` stops the episode once that
   chance falls under the episode's one random draw.
3. Why the gradient is unbiased: `outcome` weights each turn that ran by 1 over its chance of running.
4. Why the recall holds: `budget` bounds the successes that an online gate's aborts have destroyed, and
   `batches` aborts no more than that bound allows. `fitting` calibrates a frozen gate's threshold instead.
5. `gate` is the public object that joins these, and `accounts` estimates what it saved and lost.
6. For trainers: `scale` keeps a loss's usual size, and `timing` and `verdict` say whether the gate pays.

The other files prepare episodes for fitting (`examples`, `dataset`, `refitting`, `background`), store a gate
(`state`, `files`, `migrations`), or set one up (`settings`, `adapting`).
"""

from .batches import GateBatch
from .gate import Gate
from .outcome import Outcome, advantages
from .session import Session
from .types import Decision

__all__ = ["Decision", "Gate", "GateBatch", "Outcome", "Session", "advantages"]
