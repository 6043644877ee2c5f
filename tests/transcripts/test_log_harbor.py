"""A trial of Harbor is one episode, with its task and its reward."""

import pytest

from doomcut.rollout.transcripts import read_transcripts


def acted(text, **more):
    return {"source": "agent", "message": text, "observation": {"results": [{"content": "ok"}]}, **more}


def trajectory(*steps, **more):
    return {"schema_version": "ATIF-v1.6", "steps": [{"source": "user", "message": "Go."}, *steps], **more}


def result(trial, rewards, **more):
    task = {"task_name": f"suite/{trial.partition('__')[0]}", "task_id": {"path": "x"}, "trial_name": trial}
    return task | {"verifier_result": rewards and {"rewards": rewards}} | more


def summary(logs):
    return [
        (each.task, each.reward, [m["content"] for m in each.messages if m["role"] == "assistant"])
        for each in logs
    ]


HANDOVER = {
    "source": "system",
    "message": "Shortened.",
    "observation": {"results": [{"subagent_trajectory_ref": [{"trajectory_path": "/logs/agent/side.json"}]}]},
}


def test_a_job(write, tmp_path):
    timeout = {"exception_info": {"exception_type": "AgentTimeoutError"}, "reward_valid": True}
    outage = {"exception_info": {"exception_type": "ApiError"}, "reward_valid": False}
    for trial, reward, more in (("a__1", 1, {}), ("a__2", 0, timeout), ("b__3", 0, outage)):
        write(f"{trial}/agent/trajectory.json", trajectory(acted(trial), HANDOVER))
        write(f"{trial}/result.json", result(trial, {"reward": reward, "style": 0.5}, **more))
        write(f"{trial}/agent/trajectory.summarization-1-summary.json", trajectory(acted("summary")))
        write(f"{trial}/user-agent/trajectory.json", trajectory(acted("simulated user")))
        write(f"{trial}/artifacts/broken.json", "{")
    write("b__4/result.json", result("b__4", None, **outage))
    write("b__4/agent/debug.json", "{")
    write("result.json", {"n_total_trials": 4})
    logs = read_transcripts(tmp_path)
    assert summary(logs) == [
        ("suite/a", 1, ["a__1"]),
        ("suite/a", 0, ["a__2"]),
        ("suite/b", None, ["b__3"]),
        ("suite/b", None, []),
    ]
    assert "error of the harness have no reward (2)" in logs.notes[-1]
    for part in ("a__1", "a__1/agent", "a__1/agent/trajectory.json"):
        assert summary(read_transcripts(tmp_path / part)) == summary(logs)[:1]
    assert read_transcripts(tmp_path, reward="verifier_result.rewards.style")[0].reward == 0.5


@pytest.mark.parametrize(("table", "rewards"), [({"a__1": 1, "a__2": 0}, [1, 0]), ({"a": 1}, [1, 1])])
def test_without_results_a_trial_is_named_for_its_task(write, tmp_path, table, rewards):
    for number in (1, 2):
        write(f"job/a__{number}/agent/trajectory.json", trajectory(acted(str(number))))
        write(f"job/a__{number}/verifier/reward.txt", "0.5\n")
    assert [(each.task, each.reward) for each in read_transcripts(tmp_path / "job")] == [("a", 0.5)] * 2
    logs = read_transcripts(tmp_path / "job", rewards=write("r.json", table))
    assert [(each.task, each.reward) for each in logs] == [("a", reward) for reward in rewards]


@pytest.mark.parametrize("folder", ["a__1/agent", "copied"])
def test_continuations_and_sub_agents_are_no_episodes(write, tmp_path, folder):
    write(f"{folder}/trajectory.json", trajectory(acted("1"), HANDOVER, continued_trajectory_ref="more.json"))
    later = trajectory(acted("1", is_copied_context=True), acted("2"))
    write(f"{folder}/more.json", later)
    write(f"{folder}/side.json", trajectory(acted("summary")))
    [(_, _, replies)] = summary(read_transcripts(tmp_path))
    assert replies == ["1", "2"]


def test_a_trial_of_several_steps(write, tmp_path):
    steps = [{"step_name": "plan"}, {"step_name": "build"}]
    for name in ("plan", "build"):
        write(f"a__1/steps/{name}/agent/trajectory.json", trajectory(acted(name)))
    write("a__1/result.json", result("a__1", {"accuracy": 1}, step_results=steps))
    assert summary(read_transcripts(tmp_path)) == [("suite/a", 1, ["plan", "build"])]
