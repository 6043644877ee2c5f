import pytest

from benchmarks.audits import SCENARIOS, simulate
from doomcut.calibration.audits import AuditTally, Estimate


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_estimates_are_unbiased_and_intervals_cover_without_being_too_wide(scenario):
    for result in simulate(scenario, runs=1000).values():
        assert abs(result.bias) < 3 * result.standard_error
        assert result.coverage >= 0.92
        assert result.width < (1.25 if scenario.episodes >= 1000 else 1.6)


def tally(aborted, audited, plain_successes=50):
    result = AuditTally(aborted=aborted)
    for _ in range(plain_successes):
        result.add_finished(True, 1.0)
    for success, reward, tokens in audited:
        result.add_finished(success, reward, tokens)
    return result


def test_audits_stand_for_the_aborted():
    result = tally(18, [(True, 1.0, 10), (False, 0.5, 30)])
    assert result.tokens_saved().value == 18 * 20
    assert result.success_rate() == (50 + 10) / 70
    assert result.mean_reward() == (50 + 15) / 70


def test_no_audited_success_does_not_mean_certainty():
    recall = tally(90, [(False, 0.0, 100)] * 10).recall()
    assert recall.value == recall.high == 1
    assert recall.low < 0.8


def test_without_aborts_nothing_is_lost_and_without_audits_nothing_is_known():
    assert tally(0, []).recall() == Estimate(1, 1, 1)
    assert tally(0, []).tokens_saved() == Estimate(0, 0, 0)
    blind = tally(5, [])
    assert [blind.recall(), blind.tokens_saved(), blind.success_rate(), blind.mean_reward()] == [None] * 4
