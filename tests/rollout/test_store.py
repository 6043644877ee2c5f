from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from doomcut.rollout import (
    EpisodeSpec,
    StopReason,
    Turn,
    TurnStatus,
    load_config,
    read_episodes,
)
from doomcut.rollout.metrics.meter import Meter
from doomcut.rollout.metrics.tracking import Tracker
from doomcut.rollout.storage import runs as store
from doomcut.rollout.storage.runs import Manifest, RunStore
from support.episodes import make_episode

TURN = Turn(5, [-0.5, -0.25], 4, None, "<b>é</b>", TurnStatus.MALFORMED, 0.0)


def manifest(*overrides):
    config = load_config("quickstart", overrides).model_dump(mode="json")
    return Manifest(phase="collect", mode="shadow", conditions={}, config=config)


def episode(visit, reason=StopReason.SUCCEEDED, turns=2, **fields):
    outcome = (
        {}
        if reason in ("aborted", "error")
        else {"reward": float(reason == "succeeded"), "success": reason == "succeeded"}
    )
    return make_episode(
        EpisodeSpec("torch", visit), reason, token_ids=[1, 2], steps=[TURN] * turns, **outcome | fields
    )


def test_episodes_come_back_whole(tmp_path):
    written = [
        episode(0, layers=(1, 3), activations=np.arange(20, dtype="f").reshape(2, 2, 5)),
        episode(
            1,
            StopReason.ABORTED,
            scores=[np.nan, 0.9],
            peak=1.5,
            forecasts=[0.5, 0.3, 0.1],
            variances=[0.2, 0.2, 0.1],
            chances=[1, 1, 0.1],
            skip_below=0.2,
            skip_draw=0.7,
            within_groups=0.5,
            flag_turn=2,
            audit_probability=0.1,
            predicted_reward=0.1,
        ),
        episode(2, StopReason.ERROR, turns=0, error="gone", attempts=3),
    ]
    with RunStore(tmp_path, manifest()) as run:
        for one in written:
            run.append(one)
    np.testing.assert_equal([vars(one) for one in read_episodes(tmp_path)], [vars(one) for one in written])
    frame = pd.read_parquet(tmp_path / "episodes")
    assert (frame.flag_round[1], frame.peak[1], frame.chances[1].tolist()) == (2, 1.5, [1, 1, 0.1])
    assert frame.generated_tokens.tolist() == [4, 4, 0]
    assert frame.reward.isna().tolist() == frame.success.isna().tolist() == [False, True, True]


def test_records_stream_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 1000)
    with RunStore(tmp_path, manifest()) as run:
        for visit in range(100):
            run.append(episode(visit))
        assert len(list(read_episodes(tmp_path))) > 90


def test_a_folder_is_never_overwritten_or_shared(tmp_path):
    with RunStore(tmp_path / "run", manifest()) as run:
        run.append(episode(0))
        with pytest.raises(ValueError, match="another run is writing"):
            RunStore(tmp_path / "run", manifest(), resume=True).__enter__()
    for arguments, message in [
        ((tmp_path, manifest()), "is not empty"),
        ((tmp_path / "run", manifest()), "already holds a run"),
        ((tmp_path / "run", manifest("limits.turns=3"), True), "limits.turns is 3, but was 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            RunStore(*arguments).__enter__()
    with RunStore(tmp_path / "run", manifest("workers.count=5", "episodes=999"), resume=True) as run:
        run.append(episode(1))
    assert [one.spec.visit for one in read_episodes(tmp_path / "run")] == [0, 1]


def test_a_resume_keeps_the_mode_in_force_however_the_config_spells_it(tmp_path):
    with RunStore(tmp_path, manifest("gate.mode=shadow")) as run:
        run.append(episode(0))
    with RunStore(tmp_path, manifest(), resume=True) as run:
        run.append(episode(1))
    with pytest.raises(ValueError, match=r"gate\.mode is 'abort', but was 'shadow'"):
        RunStore(tmp_path, manifest().model_copy(update={"mode": "abort"}), resume=True).__enter__()


def test_what_a_killed_run_leaves_is_cleared_away(tmp_path):
    with RunStore(tmp_path, manifest()) as run:
        run.append(episode(0))
    (tmp_path / "episodes" / ".part-000001.parquet.7.tmp").write_text("PAR1")
    (tmp_path / "metrics.jsonl").write_text('{"a": 1}\n{"a"')
    config = load_config("quickstart", ["wandb.mode=disabled"])
    with RunStore(tmp_path, manifest(), resume=True), Tracker(tmp_path, config) as tracker:
        tracker.log({"a": 2})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"a": 1}\n{"a": 2}\n'
    assert [path.name for path in (tmp_path / "episodes").iterdir()] == ["part-000000.parquet"]


def test_a_damaged_part_is_named(tmp_path):
    with RunStore(tmp_path, manifest()) as run:
        run.append(episode(0))
    part = tmp_path / "episodes" / "part-000000.parquet"
    part.write_bytes(part.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"part-000000\.parquet is damaged"):
        list(read_episodes(tmp_path))


def test_metrics_by_hand():
    meter = Meter(load_config("quickstart", ["price.gpu_hour=36"]), devices=2)
    empty = meter.snapshot()
    meter.seconds = 10
    for one in [
        episode(0),
        episode(
            1, StopReason.TURN_LIMIT, turns=6, flag_turn=1, audit_probability=1 / 3, predicted_reward=0.0
        ),
        episode(2, StopReason.ABORTED, turns=1, flag_turn=1, audit_probability=1 / 3, predicted_reward=0.0),
        episode(3, StopReason.ABORTED, turns=1, flag_turn=1, audit_probability=1 / 3, predicted_reward=0.0),
        episode(4, StopReason.ERROR, turns=0),
    ]:
        meter.add(replace(one, token_seconds=[0.5, 0.1]))
    metrics = meter.snapshot()
    assert metrics.keys() == empty.keys()
    expected = {
        "episodes/total": 5,
        "aborts/round_1": 2,
        "stop/error": 1,
        "tokens/generated": 20,
        "tokens/prefilled": 40,
        "saved/tokens_estimated": 20,
        "saved/fraction_estimated": 0.5,
        "saved/gpu_seconds_estimated": 20 * 0.5 + 40 * 0.1,
        "saved/money_estimated": 0.14,
        "success/rate_estimated": 0.25,  # an error is not a failure
        "throughput/tokens_per_second": 2,
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
