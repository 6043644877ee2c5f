"""Puts the gate in front of a model's endpoint, the *upstream*. This is `doomcut serve`.

`running` starts and ends the proxy. `server` handles each request, and `upstream` passes it on. `bodies`,
`dialects` and `replies` read what passes, `conversation` finds the turns, `episodes` puts them to the gate,
`endpoints` takes the rewards, and `folder` keeps everything on disk.
"""
