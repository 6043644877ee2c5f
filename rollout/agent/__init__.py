"""One episode: its task, its conversation, its environment, and the loop that runs it."""
