"""`doomcut serve` puts [the gate](gate.md) in front of any OpenAI-compatible endpoint (the *upstream*), so it
works with any agent framework and with closed models. By default it runs in *shadow mode*, where it records
episodes and stops none; with `--abort`, it stops those that look doomed. It needs the extra `serve`, and
loads neither torch nor Ray. [Commands](commands.md) lists its options.

A gate from `--cascade` may not need activations, log-probabilities or a judge, since the proxy has only
messages. The proxy skips no tasks, and a new gate has `skip_below=0`.
"""

# `server` handles each request, and `upstream` passes it on. `dialects` reads the APIs, `conversation` finds
# the turns, `episodes` puts them to the gate, `endpoints` takes the rewards, and `folder` keeps all on disk.
