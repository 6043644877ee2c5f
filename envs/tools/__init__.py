"""An environment made of Python functions, a reward function and a file of tasks."""

from .suite import ToolSuite

__all__ = ["ToolSuite"]
