"""Puts the gate in front of an OpenAI-compatible endpoint, the *upstream*. This is `doomcut serve`.

`running` starts and ends the proxy. `server` handles each request, and `upstream` passes it on. `dialects`
reads the APIs, `conversation` finds the turns, `episodes` puts them to the gate, `endpoints` takes the
rewards, and `folder` keeps everything on disk.
"""
