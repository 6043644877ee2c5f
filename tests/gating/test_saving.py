"""A save never destroys another gate."""

import pytest

from doomcut import Gate
from support.gates import flags_from, turn


def used_gate():
    gate = Gate()
    for number in range(5):
        gate.start(str(number)).finish(number % 2, turn())
    return gate


@pytest.mark.parametrize("other", [Gate, lambda: flags_from(1)], ids=["online", "frozen"])
def test_another_gates_folder_is_refused_unless_it_is_to_be_overwritten(other, tmp_path):
    used_gate().save(tmp_path)
    with pytest.raises(FileExistsError, match="holds another gate"):
        other().save(tmp_path)
    assert len(Gate.load(tmp_path).snapshot().window) == 5
    other().save(tmp_path, overwrite=True)
    assert Gate.load(tmp_path).metrics()["episodes/total"] == 0


def test_a_file_that_is_no_gates_is_left_alone(tmp_path):
    (tmp_path / "gate.json").write_text("my notes")
    with pytest.raises(FileExistsError):
        Gate().save(tmp_path)
    assert (tmp_path / "gate.json").read_text() == "my notes"


def test_a_gate_replaces_its_own_saves_and_those_that_it_came_from(tmp_path):
    gate = used_gate()
    gate.save(tmp_path)
    for total in (6, 7, 8):
        gate.start("task").finish(1, turn())
        gate.save(tmp_path)
        gate = Gate.load(tmp_path)
        assert gate.metrics()["episodes/total"] == total


def test_two_runs_from_one_checkpoint_do_not_replace_each_other(tmp_path):
    used_gate().save(tmp_path)
    one, other = Gate.load(tmp_path), Gate()
    other.restore(tmp_path)
    one.start("task").finish(1, turn())
    one.save(tmp_path)
    with pytest.raises(FileExistsError):
        other.save(tmp_path)


def test_a_program_that_makes_the_same_gate_again_may_save_it_again(tmp_path):
    flags_from(1).save(tmp_path)
    flags_from(1).save(tmp_path)
    with pytest.raises(FileExistsError):
        flags_from(2).save(tmp_path)
