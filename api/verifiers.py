"""Serves verifiers' configs, as in `stops.doomcut.fn = "doomcut.verifiers:stop(recall=0.9)"`.

A stop's entry has no room for settings, so they are written into the name that verifiers looks up here.
"""

# The other folders become subpackages of this one only when they are installed.
# pyright: reportMissingImports=false

from importlib import import_module


def __getattr__(name: str) -> object:
    if name.partition("(")[0].strip() != "stop":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(".rollout.loops.verifiers.stop", __package__).stop_named(name)
