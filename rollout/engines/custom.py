"""Loads a user's own engine. This module imports no torch, since the driver checks the factory too."""

from ...envs.adapters import user_code
from ..config import Config
from .base import Engine


def check_factory(config: Config) -> None:
    """Check the factory on the driver, unless it is a module that only a cluster's nodes may have."""
    reference = config.engine.factory
    if reference and (".py:" in reference or not config.ray.address):
        _check(reference)


def make_engine(config: Config, model_path: str) -> Engine:
    reference = config.engine.factory
    assert reference
    _check(reference)
    engine = user_code.load_function(reference)(config, model_path)
    for method in ("generate", "release"):
        if not hasattr(engine, method):
            raise ValueError(f"engine.factory returned a {type(engine).__name__}, which has no {method}")
    return engine


def _check(reference: str) -> None:
    try:
        user_code.check_function(reference, ("config", "model_path"))
    except ValueError as error:
        raise ValueError(f"engine.factory: {error}") from error
