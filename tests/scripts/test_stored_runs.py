"""What becomes of a stored run: more episodes, another mark for success, edited code, and bad numbers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from doomcut import Gate
from doomcut.calibration import Cascade
from doomcut.rollout import Collector, load_config, read_episodes
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.storage import runs
from doomcut.rollout.storage.labelled import read_labelled
from doomcut.scripts.commands import pipeline
from doomcut.scripts.report import plots
from support.commands import invoke
from support.graded import graded_config

OWN_ENV = "from support.graded import Graded\n\n\nclass Own(Graded):\n    hint = '# 1'\n"


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They would take most of the time."""
    monkeypatch.setattr(plots, "draw_plots", lambda _: {"saving": b"", "auc": b""})


@pytest.fixture
def job(tiny_model, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.dump(graded_config(tiny_model)))
    return tmp_path / "job.yaml"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def rows(folder):
    return pd.read_parquet(folder / "episodes").sort_values("visit", ignore_index=True)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_rewards_that_never_reach_the_mark_stop_a_run_and_are_relabelled(job, out, tmp_path, monkeypatch):
    partial = "env.kwargs={win: 0.7999999999999999, loss: 0.2}"
    shown = invoke("run", job, partial, "--out", out, fails=True)
    assert "None of the 150 episodes reached env.success_reward, which is 1. " in shown
    assert "rewards go from 0.2 to 0.8" in shown
    assert not list(read_episodes(out))
    before, path = rows(out / "labelled"), tmp_path / "cascade.json"
    assert "--success-at" in invoke("calibrate", out, "--out", path)
    assert "--success-at" in invoke("evaluate", out, "--out", tmp_path / "answer", fails=True)
    assert "All 150 episodes reached" in invoke("calibrate", out, "--success-at", 0.1, "--out", path)

    wins = (before.reward > 0.5).sum()
    invoke("evaluate", out, "--success-at", 0.8, "--splits", 1, "--out", tmp_path / "answer")
    assert f"({wins} successes)" in (tmp_path / "answer" / "report.html").read_text()
    won = before.episode_id[before.reward.idxmax()]
    assert "success, reward 0.8" in invoke("show", out / "labelled", won, "--success-at", 0.8)
    invoke("calibrate", out, "--success-at", 0.8, "--out", path)
    assert not rows(out / "labelled").success.any()
    with pytest.raises(ValueError, match=r"env\.success_reward is 1\.0, but was 0\.8"):
        Collector(load_config(job, [partial]), path)
    config = load_config(job, [partial, "env.success_reward=0.8"])
    assert pipeline.collect(config, tmp_path / "gated", path).summary["episodes/aborted"] > 5

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs, "write_atomically", interrupt)
        pipeline.run(config, out, resume=True)
    assert read_labelled(out).data.table.success.sum() == wins
    assert pipeline.run(config, out, resume=True).summary["episodes/aborted"] > 5
    after = rows(out / "labelled")
    assert after.seconds.equals(before.seconds)  # none was played again
    assert after.success.sum() == (after.stop_reason == "succeeded").sum() == wins
    assert summary(out / "labelled")["episodes/succeeded"] == wins
    assert Cascade.load(out / "cascade.json") == Cascade.load(path)


def interrupt(*_):
    raise KeyboardInterrupt


def test_an_environment_s_own_word_is_not_relabelled(job, out, tmp_path):
    told = job, "env.kwargs={win: 0.5, tells: true}", "--out", out
    invoke("collect", *told)
    for command in (
        ("calibrate", out, "--success-at", 0.2, "--out", tmp_path / "c.json"),
        ("collect", *told, "env.success_reward=0.2", "--resume"),
    ):
        assert "info['success'] decides them" in invoke(*command, fails=True)
    assert runs.read_manifest(out).success_at == 1


def test_a_mark_of_zero_warns_of_episodes_that_ran_out(job, out, caplog):
    invoke("collect", job, "env.kwargs={win: 0, loss: -1}", "limits.turns=4", "--out", out)
    read_labelled(out, 0)
    ran_out = (rows(out).stop_reason == "turn_limit").sum()
    assert f"{ran_out} episodes that ran into a limit with no reward now count as successes" in caplog.text


def test_a_finished_run_grows(job, out, monkeypatch):
    def resume(episodes, *more):
        return pipeline.run(load_config(job, [f"calibration.episodes={episodes}", *more]), out, resume=True)

    assert resume(8).comparison.cascade.successes_needed
    labelled, gated, first = rows(out / "labelled"), rows(out), summary(out)
    for arguments, message in (
        ((7,), "episodes is 7, but was 8"),
        ((150, "seed=1"), "seed is 1, but was 0. Undo the change, or start a new run with another --out$"),
    ):
        with pytest.raises(ValueError, match=message):
            resume(*arguments)
    assert not (out / "earlier").exists()

    rename = Path.rename
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", lambda old, new: rename(old, new).name == "episodes" and interrupt())
        resume(100)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "calibrate_source", interrupt)
        resume(100)
    assert resume(150).summary["episodes/aborted"] > 5
    resume(150, "episodes=40")
    outcome = resume(160)

    folders = out / "labelled", out / "earlier" / "1", out / "earlier" / "2", out
    stored = list(map(rows, folders))
    assert [len(each) for each in stored] == [160, 30, 40, 30]
    assert [summary(each)["episodes/total"] for each in folders] == [160, 30, 40, 30]
    assert pd.concat(stored).visit.is_unique
    assert stored[0].seconds[:8].equals(labelled.seconds) and stored[1].seconds.equals(gated.seconds)
    assert summary(folders[1]) == first and Cascade.load(folders[1] / "cascade.json").rule is None
    fresh = [spec.task for spec in draw_episodes(load_config(job), range(190))]
    assert [*stored[0].task, *stored[3].task] == fresh
    assert len(read_labelled(out).data.table) == outcome.comparison.cascade.source["visits"] + 152 == 160
    assert "160 episodes" in (out / "report.html").read_text()
    assert "Episodes" in invoke("report", *folders[1:], "--out", out / "all.html")


def test_a_resumed_run_keeps_its_stored_cascade(job, out):
    pipeline.run(load_config(job), out)
    heldout = summary(out)["heldout/saved_fraction"]
    Cascade.load(out / "cascade.json").model_copy(update={"rule": None}).save(out / "cascade.json")
    aborted = summary(out)["episodes/aborted"]
    outcome = pipeline.run(load_config(job, ["episodes=60"]), out, resume=True)
    assert Cascade.load(out / "cascade.json").rule is None
    assert (outcome.summary["episodes/total"], outcome.summary["episodes/aborted"]) == (60, aborted)
    assert outcome.summary["heldout/saved_fraction"] == heldout > 0


def test_the_simple_rules_count_a_run_as_they_count_its_logs(job, out, tmp_path):
    invoke("collect", job, "env.id=support.graded:Erring", "episodes=200", "--out", out)
    with (tmp_path / "logs.jsonl").open("w") as file:
        for episode in read_labelled(out).episodes:
            messages = episode.gate_messages()
            for reply, turn in zip(messages[1::2], episode.steps, strict=True):
                reply["usage"] = {"completion_tokens": turn.tokens}
            print(
                json.dumps({"task": episode.spec.task, "reward": episode.reward, "messages": messages}),
                file=file,
            )

    def simple_rules(source, *options):
        invoke("evaluate", source, *options, "--splits", 2, "--out", tmp_path / "answer")
        results = pd.read_csv(tmp_path / "answer" / "results.csv").query("scorer.isna()")
        return results.set_index(["rule", "target"])[["recall", "saved", "limit"]]

    of_run = simple_rules(out)
    test_share = load_config(job).calibration.test_share
    pd.testing.assert_frame_equal(of_run, simple_rules(tmp_path / "logs.jsonl", "--test-share", test_share))
    assert of_run.saved["error_count", 0.9] > 0.2


def test_a_single_turn_task_is_told_what_would_let_the_gate_act(job, out, tmp_path):
    shown = " ".join(invoke("run", job, "env.kwargs.turns=1", "--out", out).split())
    assert "Leave aborts off: the gate had no chance to act." in shown
    assert "gate.every_tokens" in shown and "may change it" not in shown
    assert "gate.every_tokens" in invoke("evaluate", out, "--splits", 1, "--out", tmp_path / "answer")
    assert "no chance to act" in invoke("calibrate", out, "--out", tmp_path / "c.json")

    retried = [(task, 0, 1, 0.5, 9, task % 2) for task in range(200)]
    retried += [(task, 0, 2, 0.5, 9, task % 2) for task in range(10)]
    table = pd.DataFrame(retried, columns=["task", "episode", "round", "score", "tokens", "success"])
    table.to_csv(tmp_path / "scores.csv")
    shown = invoke("evaluate", tmp_path / "scores.csv", "--splits", 1, "--out", tmp_path / "answer")
    assert "little chance to act.\n- Only 5.0% of the episodes go on" in shown


def test_a_turn_with_a_bad_number_goes_unscored(job, out, tmp_path, caplog):
    faults = {"00000003-000": "logprob", "00000040-000": "activation"}
    assert "Tokens saved" in invoke("run", job, f"engine.options={faults}", "--out", out)
    assert "not finite in episode 00000003-000, turn 1; episode 00000040-000, turn 1. 2 of " in caplog.text
    assert summary(out)["heldout/saved_fraction"] > 0.3
    assert np.argwhere(read_labelled(out).data.table.unscored).tolist() == [[3, 0], [40, 0]]
    for option in (("--method", "paper"), ("--method", "certified"), ("--scorer", "behaviour")):
        invoke("calibrate", out, *option, "--recall", 0.7, "--out", tmp_path / "c.json")
        assert Cascade.load(tmp_path / "c.json").rule is not None
    invoke("evaluate", out, "--splits", 1, "--out", tmp_path / "answer")
    results = pd.read_csv(tmp_path / "answer" / "results.csv")
    assert results[["recall", "saved"]].notna().all(axis=None)
    assert pd.read_csv(tmp_path / "answer" / "auc.csv").query("scorer == 'layer 1'").pooled[:2].min() > 0.9
    for visit in (3, 40):
        shown = invoke("show", out / "labelled", visit)
        assert "Turn 1\n" in shown and "Turn 2, failure score" in shown
    episodes = list(read_episodes(out / "labelled"))
    assert Gate.fit(episodes, recall=0.8).replay(episodes).saved_fraction > 0.3


def test_a_signal_that_is_often_bad_is_not_read(job, out, caplog):
    faults = {f"{visit:08d}-000": "activation" for visit in range(20)}
    invoke("collect", job, f"engine.options={faults}", "--out", out)
    assert not read_labelled(out).data.rows.activations
    assert "and 17 more. 0 of " in caplog.text and "no scorer reads layer 1, where" in caplog.text


def test_a_comment_changes_nothing_and_other_edits_can_be_allowed(job, out, tmp_path, caplog):
    (code := tmp_path / "own.py").write_text(OWN_ENV)
    own, path = f"env.id={code}:Own", tmp_path / "c.json"
    resume = "collect", job, own, "--out", out, "--resume"
    invoke(*resume)
    invoke("calibrate", out, "--out", path)
    cascade = Cascade.load(path)
    older = cascade.model_copy(
        update={"conditions": {key: value for key, value in cascade.conditions.items() if key != "code"}}
    )
    Collector(load_config(job, [own]), older)

    code.write_text(f"# Mine.\n\n{OWN_ENV.replace(' = ', '=')}  # too\n")
    moved = shutil.copy(code, tmp_path / "moved.py")
    Collector(load_config(job, [f"env.id={moved}:Own"]), cascade)
    invoke(*resume, "episodes=31")
    assert "allow_changes" not in caplog.text
    way_out = "If the change does not affect the episodes, set 'gate.allow_changes=[env.id]'"
    with pytest.raises(ValueError, match=r"env\.id is 'Own in a file") as refusal:
        Collector(load_config(job, [own]), older)
    assert way_out in str(refusal.value)

    code.write_text(OWN_ENV.replace("# 1", "# 2"))
    with pytest.raises(ValueError, match=r"env\.id is 'Own in a file"):
        Collector(load_config(job, [own]), cascade)
    assert way_out in invoke(*resume, fails=True)
    allowed = "gate.allow_changes=[env.id]"
    assert Collector(load_config(job, [own, allowed]), older).mode == "abort"
    assert "gate.allow_changes lets the cascade be used, though env.id is " in caplog.text
    invoke(*resume, allowed, "episodes=32")
    assert f"gate.allow_changes lets the episodes in {out} be used" in caplog.text
    assert len(rows(out)) == 32
    assert "[env.id,limits.turns]" in invoke(*resume, allowed, "limits.turns=9", fails=True)
    assert "allow_changes" not in invoke(*resume, "seed=1", fails=True)


@pytest.mark.parametrize("name", ["env.idd", "env", "seed", "gate.mode", "code"])
def test_only_a_condition_can_be_allowed_to_change(job, name):
    hint = r" \(did you mean env\.id\?\)" * (name == "env.idd")
    with pytest.raises(ValueError, match=f"{name} is not a condition that it can allow{hint}"):
        Collector(load_config(job, [f"gate.allow_changes=[env.kwargs.size,env.prompt,{name}]"]))
