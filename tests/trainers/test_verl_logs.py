"""`read_transcripts` on dumps that verl's own writer makes."""

import uuid

import pytest

pytestmark = pytest.mark.verl
pytest.importorskip("verl", reason="run by `make test-verl`")

from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from doomcut import read_transcripts

PROMPT = "user\ngo\nassistant\n"


def dump(folder, rows, **extra):
    keys, inputs, outputs, scores = zip(*rows, strict=True)
    PPOTrainer._write_generations(
        inputs, outputs, [None] * len(rows), scores, {"uid": keys} | extra, folder, 1
    )


def test_padding_and_validation_are_left_out_and_a_rollout_s_outputs_are_one_episode(tmp_path):
    rows = [
        ("u_0_0", PROMPT, "one", 0.0),
        ("u_0_1", f"{PROMPT}one\nuser\nagain\nassistant\n", "two", 1.0),
        ("u_1_0", PROMPT, "no", 0.0),
        (f"pad{uuid.uuid4().hex}_0_0", "", "", 0.0),
    ]
    dump(tmp_path / "rollout_data", rows)
    dump(tmp_path / "validation_data", [("v_0_0", PROMPT, "greedy", 1.0)])
    logs = read_transcripts(tmp_path)
    assert [([each["content"] for each in log.messages], log.reward) for log in logs] == [
        (["go", "one", "again", "two"], 1),
        (["go", "no"], 0),
    ]
    assert logs[0].task == logs[1].task
    assert len(read_transcripts(tmp_path / "validation_data")) == 1


def test_a_gated_run_has_its_true_rewards(tmp_path):
    rows = [("u_0_0", PROMPT, "audited", 8.2), ("u_1_0", PROMPT, "aborted", 0.2)]
    dump(tmp_path, rows, doomcut_aborted=[False, True], doomcut_reward=[1.0, None])
    assert [(each.aborted, each.reward) for each in read_transcripts(tmp_path)] == [(False, 1), (True, None)]
