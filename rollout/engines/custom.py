"""A user's own engine. This imports no torch, since the driver checks the factory too."""

import inspect
from collections.abc import Callable

from ...envs.adapters import user_code
from ..config import Config
from .base import Engine


def check_factory(config: Config) -> None:
    """On the driver. The nodes of a cluster that it joins may have packages that it lacks."""
    if (reference := config.engine.factory) and (".py:" in reference or not config.ray.address):
        _load(reference)


def make_engine(config: Config, model_path: str) -> Engine:
    assert config.engine.factory
    engine = _load(config.engine.factory)(config, model_path)
    if lacking := [name for name in ("generate", "release") if not hasattr(engine, name)]:
        raise ValueError(f"engine.factory returned a {type(engine).__name__}, which has no {lacking[0]}")
    return engine


def _load(reference: str) -> Callable[[Config, str], Engine]:
    try:
        factory = user_code.load(reference)
        inspect.signature(factory).bind(None, None)
    except ValueError as error:
        raise ValueError(f"engine.factory: {error}") from error
    except TypeError as error:
        raise ValueError(f"engine.factory: {reference} must take (config, model_path): {error}") from None
    return factory
