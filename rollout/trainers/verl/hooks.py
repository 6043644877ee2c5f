"""verl has no public hooks for what we need, so we check the private methods that we override."""

import inspect
from importlib.metadata import version


def check_overrides(ours: type, theirs: type, names: tuple[str, ...]) -> None:
    """Raise unless `theirs` still has each method, with the parameters that `ours` gives it."""
    for name in names:
        expected = list(inspect.signature(getattr(ours, name)).parameters)
        method = getattr(theirs, name, None)
        found = list(inspect.signature(method).parameters) if method else None
        if found != expected:
            change = "is gone" if found is None else f"now takes {found}, not {expected}"
            raise RuntimeError(
                f"doomcut overrides {theirs.__name__}.{name}, which in verl {version('verl')} {change}; "
                "install verl 0.9.1"
            )
