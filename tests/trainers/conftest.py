import pytest

from doomcut.rollout.gating.timing import StepLog


@pytest.fixture(scope="module", autouse=True)
def aborts_are_never_paused():
    """A pause rests on the clock, and these jobs' tokens take no time. test_verdict.py tests it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepLog, "aborts_clearly_lose", lambda _: False)
        yield
