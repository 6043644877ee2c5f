"""`doomcut serve`: the gate in front of an OpenAI-compatible endpoint. No torch, no Ray.

`server` handles each request, and `upstream` passes it on. `dialects` reads the APIs, `conversation` finds
the turns, `episodes` puts them to the gate, `endpoints` takes the rewards, and `folder` keeps all on disk.
"""
