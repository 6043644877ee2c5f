"""Checks that the methods which a plugin overrides in another library are still as it expects.

TRL, verl and verifiers have no public hooks for what the gate needs. If one of them renamed a method, our
override would never be called, and a run would train on uncorrected advantages without any error.
"""

import inspect
from collections.abc import Callable
from typing import Any


def check_override(ours: Callable[..., Any], owner: type, *, tested: str, name: str | None = None) -> None:
    """Raise `RuntimeError` unless `ours` can stand in for the method of the same name in the class `owner`.

    `tested` names a version of the library that works, such as "trl 1.20". `name` is the method's name, if
    it is not that of `ours`.
    """
    name = name or ours.__name__
    theirs = getattr(owner, name, None)
    if theirs is None or not _stands_in_for(ours, theirs):
        raise RuntimeError(f"{owner.__name__}.{name} has changed, and doomcut overrides it; install {tested}")


def _stands_in_for(ours: Callable[..., Any], theirs: Callable[..., Any]) -> bool:
    if inspect.iscoroutinefunction(ours) and not inspect.iscoroutinefunction(theirs):
        return False
    our_parameters = inspect.signature(ours).parameters.values()
    their_names = list(inspect.signature(theirs).parameters)
    if not any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in our_parameters):
        return their_names == [each.name for each in our_parameters]
    # An override that passes on `*args` or `**kwargs` depends only on the parameters that it names.
    positional = [each.name for each in our_parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    keywords = {each.name for each in our_parameters if each.kind is each.KEYWORD_ONLY}
    return their_names[: len(positional)] == positional and keywords.issubset(their_names)
