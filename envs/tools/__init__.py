"""An environment that is made of Python functions as tools, a reward function and a file of tasks."""

from .suite import ToolSuite

__all__ = ["ToolSuite"]
