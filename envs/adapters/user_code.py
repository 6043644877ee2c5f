"""A user's class or function, named in a config as `package.module:name` or `path/file.py:name`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

_loading = threading.RLock()


def anchored(reference: str) -> str:
    """Make a file's path absolute, since workers have another working directory."""
    place, _, name = reference.rpartition(":")
    if reference.endswith(".py"):
        raise ValueError(f"{reference} names a file but nothing in it; write {reference}:NAME")
    return f"{Path(place).expanduser().resolve()}:{name}" if place.endswith(".py") else reference


def function_reference(reference: str) -> str:
    """Check the form of a setting that names a function, and return it `anchored`."""
    reference = anchored(reference)
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise ValueError(f"must be module:function or file.py:function, not {reference!r}")
    return reference


def identity(reference: str) -> str:
    """Return a text that stays the same when the file is moved, and changes with its contents."""
    place, _, name = reference.rpartition(":")
    return f"{name} in a file with digest {_digest(Path(place))}" if place.endswith(".py") else reference


def code_identity(reference: str) -> str:
    """Like `identity`, but ignoring comments and layout. Docstrings count, since one may be a prompt."""
    place, _, name = reference.rpartition(":")
    if not place.endswith(".py"):
        return reference
    try:
        code = ast.unparse(ast.parse(Path(place).read_bytes(), place))
    except SyntaxError as error:
        raise ValueError(f"cannot import {place}: SyntaxError: {error}") from None
    except RecursionError:  # an expression of some hundred terms
        return identity(reference)
    return f"{name} in code with digest {hashlib.sha256(code.encode()).hexdigest()[:12]}"


def load_module(reference: str) -> ModuleType:
    place = reference.rpartition(":")[0]
    try:
        return _load_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise ValueError(f"cannot import {place}: {type(error).__name__}: {error}") from error


def load(reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    module = load_module(reference)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ValueError(f"{place} has no {name}") from None


@cache
def load_function(reference: str) -> Callable[..., Any]:
    function = load(reference)
    if not callable(function):
        raise ValueError(f"{reference} is not a function")
    return function


def check_function(reference: str, parameters: tuple[str, ...]) -> None:
    """Raise `ValueError` unless the function loads, and can be called with these positional arguments."""
    try:
        inspect.signature(load_function(reference)).bind(*parameters)
    except TypeError as error:
        raise ValueError(f"{reference} must take ({', '.join(parameters)}): {error}") from None


def _digest(path: Path) -> str:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return hashlib.sha256(b"\n".join(path.read_bytes().splitlines())).hexdigest()[:12]


def _load_file(path: Path) -> ModuleType:
    name = f"doomcut_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    with _loading:
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            if str(path.parent) not in sys.path:
                sys.path.append(str(path.parent))  # so that it can import the files beside it
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
