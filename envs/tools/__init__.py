"""## Tools

With `env.type=tools` and the extra `tools`, an environment is a list of Python functions, a reward function
and a file of tasks. The model calls tools until it replies without a call. That reply is its final answer,
and the episode is then rewarded.

- **A tool** is a plain or async function. The model sees its name, docstring and parameter types. A result
  that is not text is shown as JSON. An exception is shown as `Error: ...`, and the episode goes on. An
  optional parameter `task`, hidden from the model, gets the episode's own copy of the task's row, where tools
  can keep state. An episode's calls run in order.
- **The reward** is `reward(messages, task)`, which returns a number. `messages` is the conversation up to the
  last reply in OpenAI's format, but with each call's `arguments` as a dict and any thinking in
  `reasoning_content`. It is also called when an episode reaches a limit, but never after an abort. If it
  raises, the episode is an error.
- **The tasks** are UTF-8 JSONL or a `.parquet` file. Each row has a `prompt`, as text or a list of messages,
  and any columns of your own. Its name is the column `id`, else `task`, else a digest of the row. Rows that
  share a `unit` stay on the same side of every split.

A config in Python may hold the functions themselves, if they are defined at the top level of a file. Workers
import that file, so a script needs `if __name__ == "__main__"`.

A reply is malformed if it ends inside its reasoning, or if a call in it is unreadable, names no tool or has
wrong arguments. None of its calls is then made; the model is told why, and [retries](#retries).
"""

from .suite import ToolSuite

__all__ = ["ToolSuite"]
