"""## Isolation

By default each episode's environment has its own thread and event loop, so a step that waits holds up no
other episode. Set `env.isolation=process` if it runs code that the policy writes, uses signals, seeds the
global `random`, computes for long in Python, or may crash. Each slot then has a process, which imports your
module once and is reused unless something went wrong. The parser still runs in the worker, which also imports
the module of any tools. This is not a security sandbox: the process has the worker's user, files and network.

When a step exceeds `workers.episode_timeout`, an exception is raised inside it.

- A thread gets the exception only when it next runs Python code, and `close` waits until then. If it keeps
  computing, its worker finishes its other episodes and is replaced; `runtime=local` can only warn. If it
  crashes, the worker dies, and all its episodes run again.
- A process that has not stopped within a second is killed with its children, without `close`. If it crashes,
  only that attempt is an error.
"""

from .host import Host
from .player import EnvError, describe

__all__ = ["EnvError", "Host", "describe"]
