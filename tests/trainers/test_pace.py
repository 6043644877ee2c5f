"""Saved tokens count as saved time only while an asynchronous trainer waits for its rollouts."""

from doomcut.rollout.trainers.pace import RECENT_STEPS, Pace


def token_seconds(waits):
    pace = Pace()
    return [pace.token_seconds(10, waited=waited) for waited in waits]


def test_the_wait_of_the_first_step_says_nothing_of_the_later_ones():
    assert token_seconds([9, 0, 0]) == [10, 0, 0]


def test_a_wait_now_and_then_means_that_generation_sets_the_pace():
    assert token_seconds([9, *[3, 0, 0, 0] * 8]) == [10] * 33


def test_the_learner_sets_the_pace_once_the_waits_have_stopped():
    found = token_seconds([9] * 5 + [0] * RECENT_STEPS)
    assert found[5] == 10
    assert found[-1] == 0
