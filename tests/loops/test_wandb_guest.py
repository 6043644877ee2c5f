"""Our W&B run beside one that the user's program starts later. W&B is real, and offline."""

import time

import pytest
import wandb

from doomcut.rollout.loops.verifiers.keeper import Keeper
from doomcut.rollout.loops.verifiers.options import Options, read_options
from doomcut.rollout.metrics.tracking import Tracker
from support.tracking import wandb_points, wandb_runs


@pytest.fixture(autouse=True)
def fresh_wandb():
    wandb.teardown()
    yield
    wandb.teardown()


def test_the_host_of_a_verifiers_gate_keeps_wandb_to_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "the-hosts")
    keeper = Keeper(read_options(f"stop(folder={str(tmp_path)!r}, wandb_interval=0.05)"))
    keeper.start("task").finish(1.0, [{"role": "assistant", "content": "Done."}])
    deadline = time.monotonic() + 120
    while not list(keeper.folder.glob("wandb/offline-run-*/*.wandb")) and time.monotonic() < deadline:
        time.sleep(0.05)

    monkeypatch.setenv("WANDB_PROJECT", "set-later")
    theirs = wandb.init(dir=tmp_path)
    assert (theirs.id, theirs.project) == ("the-hosts", "set-later")
    keeper.close()
    theirs.log({"loss": 1})
    theirs.finish()

    assert [point["loss"] for point in wandb_points(tmp_path)] == [1]
    assert [point["episodes/total"] for point in wandb_points(keeper.folder)] == [1]
    assert wandb_runs(keeper.folder)[0].run_id != "the-hosts"


def test_a_tool_that_calls_wandb_init_is_not_handed_a_commands_run(tmp_path):
    (tmp_path / "ours").mkdir()
    with Tracker(tmp_path / "ours", Options(gate={})) as tracker:
        theirs = wandb.init(dir=tmp_path)
        tracker.log({"episodes": 2})
    theirs.log({"loss": 1})
    theirs.finish()
    assert [point["loss"] for point in wandb_points(tmp_path)] == [1]
    assert [point["episodes"] for point in wandb_points(tmp_path / "ours")] == [2]


def test_wandb_is_shown_no_key_from_the_settings(tmp_path):
    key = "sk-" + "a1B2" * 8
    with Tracker(tmp_path, Options(gate={}, path=f"/mount?api_key={key}")):
        pass
    [run] = wandb_runs(tmp_path)
    assert "/mount" in str(run.config)
    assert key not in str(run.config)
