"""Seeded episodes get the recorded decisions, advantages and metrics. `support/seeded.py` records them."""

import pytest

from support import seeded


@pytest.mark.parametrize("part", seeded.PARTS)
@pytest.mark.parametrize("scenario", seeded.SCENARIOS)
def test_a_scenario_goes_as_recorded(scenario, part):
    found = seeded.differences(seeded.record(scenario)[part], seeded.read(part)[scenario])
    if found:
        pytest.fail("\n".join([f"The scenario `{scenario}` differs in its {part}:", *found]), pytrace=False)


@pytest.mark.parametrize("scenario", seeded.SCENARIOS)
def test_a_scenario_holds_flags_and_aborts_to_compare(scenario):
    recorded = seeded.read("behaviour")[scenario]
    flagged = [turn for turn in recorded["outcome.flag_turn"] if turn is not None]
    aborted = sum(recorded["outcome.aborted"])
    assert len(flagged) > aborted
    assert aborted == 0 if scenario == "shadow" else aborted >= 10
    assert (max(recorded["outcome.group_weight"]) > 1) == (scenario == "wants")
