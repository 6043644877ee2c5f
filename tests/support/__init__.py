"""Helpers for the tests. Ray workers import this package too."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def outside_data(name):
    """A reference file that is not part of the repository; the test is skipped without it."""
    import pytest  # not for each process that hosts an environment

    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the reference data {name} is not beside this checkout")
    return path
