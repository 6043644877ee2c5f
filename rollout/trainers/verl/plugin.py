"""The entry point that verl loads in each of its processes. It registers the loops and the trainer."""

import logging

try:
    from . import agent_loop, choice, tool_loop  # noqa: F401
except Exception:
    # verl would say so only at the debug level, and fail much later on an unknown name.
    logging.getLogger(__name__).exception("doomcut's plugin for verl did not load")
    raise
