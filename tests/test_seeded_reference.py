"""Seeded episodes get the recorded decisions, advantages and metrics. `support/seeded.py` records them."""

import math

import pytest

from support import seeded

# Fits end at slightly different points with other processors and versions of the numerical libraries.
TOLERANCE = 2e-3


def alike(found, recorded):
    if isinstance(found, list) and isinstance(recorded, list):
        return len(found) == len(recorded) and all(map(alike, found, recorded))
    if isinstance(found, int | float) and isinstance(recorded, float):
        return math.isclose(found, recorded, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return found == recorded


def differences(found, recorded):
    """Describes the first difference in each recorded field, earliest first. New fields may appear."""
    firsts = []
    for field, values in recorded.items():
        now = found.get(field, [])
        if len(now) != len(values):
            firsts.append((math.inf, f"{field} has {len(now)} values, but had {len(values)}"))
            continue
        wrong = [index for index, value in enumerate(values) if not alike(now[index], value)]
        if wrong:
            index = wrong[0]
            text = f"{field}[{index}] is {now[index]}, but was {values[index]}"
            firsts.append((index, f"{text} ({len(wrong)} of {len(values)} differ)"))
    firsts.sort(key=lambda first: first[0])
    return [text for _, text in firsts]


@pytest.mark.parametrize("part", seeded.PARTS)
@pytest.mark.parametrize("scenario", seeded.SCENARIOS)
def test_a_scenario_goes_as_recorded(scenario, part):
    found = differences(seeded.record(scenario)[part], seeded.read(part)[scenario])
    if found:
        pytest.fail("\n".join([f"The scenario `{scenario}` differs in its {part}:", *found]), pytrace=False)


@pytest.mark.parametrize("scenario", seeded.SCENARIOS)
def test_a_scenario_holds_flags_and_aborts_to_compare(scenario):
    recorded = seeded.read("behaviour")[scenario]
    flagged = [turn for turn in recorded["outcome.flag_turn"] if turn is not None]
    aborted = sum(recorded["outcome.aborted"])
    assert len(flagged) > aborted
    assert aborted == 0 if scenario == "shadow" else aborted >= 10
    assert (0 in flagged) == (scenario == "check_start")
