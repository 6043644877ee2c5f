"""Python's garbage collector, tuned for a process that holds thousands of episodes."""

import atexit
import gc

YOUNG_OBJECTS = 200_000


def collect_garbage_seldom() -> None:
    """Call before heavy imports and once all is loaded, and only in a process that is doomcut's own.

    By default every full pass walks all of torch and transformers, and the young passes walk each open
    episode's tokens again and again. Episodes make few cycles, so reference counts free nearly all of them.
    """
    gc.freeze()
    atexit.register(gc.unfreeze)  # or triton, if it is loaded, lists its frozen objects as leaks
    gc.set_threshold(YOUNG_OBJECTS)
