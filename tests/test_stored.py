"""What earlier releases stored opens whole. `stored/README.md` says what the files are."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from doomcut import Gate, read_transcripts
from doomcut.calibration import Cascade, read_scores
from doomcut.calibration.evaluation import Evaluation
from doomcut.rollout import load_config, read_episodes
from doomcut.rollout.gating.background import inline
from doomcut.rollout.trainers import TrainingCollector
from support import seeded, stored
from support.commands import invoke
from support.gates import run, transcript
from support.proxy import Model, in_thread, proxied, user

STORED = Path(__file__).with_name("stored")
RELEASE = STORED / "ac65938"


def read_json(path):
    return json.loads(Path(path).read_text())


EXPECTED = read_json(RELEASE / "expected.json")
RUNS = [name for name in EXPECTED if name.startswith("jobs/") and not name.endswith("evaluation")]
CASCADES = [name for name in EXPECTED if name.endswith(".json")]
GATES = [name for name in EXPECTED if name.startswith("gates/") or name == "proxy/gate"]
JUDGES = [name for name in EXPECTED if name.startswith("cascades/judge-")]


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


@pytest.fixture
def first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "v1", tmp_path / "v1"))


def assert_as_read(found, name):
    assert seeded.differences(seeded.rounded(found), EXPECTED[name]) == []


def by_visit(folder):
    return {episode.spec.visit: episode for episode in read_episodes(folder)}


def assert_same_episodes(found, expected):
    assert found.keys() == expected.keys()
    for visit, episode in expected.items():
        assert found[visit].token_ids == episode.token_ids
        assert found[visit].scores == pytest.approx(episode.scores, abs=0.01)
        assert found[visit].flag_round == episode.flag_round
        assert found[visit].stop_reason == episode.stop_reason


@pytest.mark.parametrize("folder", RUNS)
def test_a_run_s_episodes_read_as_they_did(release, folder):
    assert_as_read(stored.read_run(folder), folder)


@pytest.mark.parametrize("path", CASCADES)
def test_a_cascade_decides_as_it_did_and_survives_saving(release, path):
    assert_as_read(stored.read_cascade(path), path)
    cascade = Cascade.load(path)
    cascade.save(path)
    assert Cascade.load(path).digest == cascade.digest
    assert_as_read(stored.read_cascade(path), path)


@pytest.mark.parametrize("folder", GATES)
def test_a_gate_decides_as_it_did_and_survives_saving(release, folder):
    assert_as_read(stored.read_gate(folder), folder)
    Gate.load(folder).save(folder)
    assert_as_read(stored.read_gate(folder), folder)


@pytest.mark.parametrize("folder", [name for name in GATES if "frozen" not in name])
def test_an_online_gate_refits_on_its_stored_episodes_and_goes_on_aborting(release, folder, caplog):
    # A refit needs failures that ran to their end.
    gate = Gate.load(folder, audit_probability=0.4, spawn=inline)
    before = gate.metrics()
    seeded.run_groups(gate, stored.more_groups(folder, 60), seeded.Recording(), first_visit=1000)
    after = gate.metrics()
    assert after["episodes/total"] == before["episodes/total"] + 240
    assert after["gate/fits"] > before["gate/fits"]
    assert after["episodes/aborted"] > before["episodes/aborted"]
    assert after["gate/unanswered"] == before["gate/unanswered"]
    assert not caplog.text


@pytest.mark.parametrize("folder", JUDGES)
def test_a_trained_judge_answers_as_it_did(release, folder):
    # It computes in bfloat16 where the processor has that.
    assert stored.read_judge(folder) == pytest.approx(EXPECTED[folder]["logits"], abs=3e-3)


@pytest.mark.parametrize("folder", ["evaluation", "jobs/both/evaluation"])
def test_an_evaluation_reads_as_it_did(release, folder):
    rows = Evaluation.load(f"{folder}/evaluation.json").summary()
    assert_as_read({"rows": [len(rows)], "recall": [rows.recall.sum()], "saved": [rows.saved.sum()]}, folder)


def test_one_report_holds_the_stored_runs_and_evaluations(release):
    folders = [
        "evaluation",
        "jobs/both",
        "jobs/collect_combined",
        "jobs/collect_judge",
        "jobs/collect_auditor",
    ]
    invoke("report", *folders)
    page = Path("report.html").read_text()
    assert all(Path(folder).name in page for folder in folders)
    assert read_json("evaluation/episodes.json")["stopped"][0]["steps"][0]["reply"] in page


def test_a_run_can_be_evaluated_calibrated_and_shown(release):
    folder = "jobs/both"
    invoke("evaluate", folder, "--splits=1", "--out", "new")
    assert Evaluation.load("new/evaluation.json").episodes == 100
    invoke("calibrate", folder, "--out", "new.json")
    assert Gate.load("new.json").replay(read_episodes(f"{folder}/labelled")).saved_fraction > 0.3
    assert "task" in invoke("show", folder)


@pytest.mark.parametrize(("folder", "settings"), [("jobs/auto", []), ("jobs/both", ["probes.layers=[2]"])])
def test_a_run_resumes_under_its_stored_cascade(release, folder, settings):
    before = by_visit(folder)
    digest = Cascade.load(f"{folder}/cascade.json").digest
    invoke("run", "job.yaml", *settings, "episodes=20", "--out", folder, "--resume")
    after = by_visit(folder)
    assert len(after) == read_json(f"{folder}/summary.json")["episodes/total"] == 20
    assert_same_episodes({visit: after[visit] for visit in before}, before)
    assert Cascade.load(f"{folder}/cascade.json").digest == digest


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("combined", ["seed=1", "--cascade", "cascades/combined.json"]),
        ("judge", ["seed=1", "--cascade", "cascades/judge.json"]),
        ("paused", ["gate.every_tokens=3"]),
    ],
)
def test_a_collection_resumes_and_its_episodes_repeat(release, name, settings):
    folder = f"jobs/collect_{name}"
    before = by_visit(folder)
    invoke("collect", "job.yaml", *settings, "episodes=14", "--out", folder, "--resume")
    assert len(by_visit(folder)) == read_json(f"{folder}/summary.json")["episodes/total"] == 14
    invoke("collect", "job.yaml", *settings, f"episodes={len(before)}", "--out", "again")
    assert_same_episodes(by_visit("again"), before)


def test_a_cascade_with_an_untrained_judge_names_what_replaces_it(release):
    shown = invoke("collect", "job.yaml", "--cascade", "cascades/auditor.json", "--out", "new", fails=True)
    assert "--judge" in shown


@pytest.mark.parametrize("folder", ["gates/training", "gates/training_drop"])
def test_training_goes_on_from_a_checkpoint(release, folder):
    config = load_config("job.yaml", ["training.window=64", "training.guarantee=expected"])
    with TrainingCollector(config) as collector:
        collector.load(folder)
        groups = collector.collect([f"task {number}" for number in range(8)], 2)
        metrics = collector.metrics()
    assert groups[0].id == 40  # no visit is used twice
    assert metrics["total/episodes"] == 160 + 16
    assert metrics["total/aborted"] > EXPECTED[folder]["episodes/aborted"][0]


def test_a_proxy_knows_its_outcomes_and_goes_on(release):
    with in_thread(Model().listening()) as model, proxied(model.url, Path("proxy")) as client:
        found = {"advantages": [], "corrected_reward": []}
        for visit in range(7):
            names = [f"e{visit}-{sample}" for sample in range(4)]
            answer = client.post("/doomcut/advantages", json={"episodes": names}).json()
            found["advantages"].append(answer["advantages"])
            found["corrected_reward"].append([each["corrected_reward"] for each in answer["outcomes"]])
        assert_as_read(found, "proxy")
        assert client.reward("left open", 1).status_code == 410
        assert client.ask("new", user("go")).is_success
        assert client.reward("new", 1).json()["stored"]
    assert Gate.load("proxy/gate").metrics()["episodes/total"] == 268 + 1
    episodes = read_transcripts("proxy")
    assert len(episodes) == 29 + 1
    assert sum(episode.aborted for episode in episodes) == 3


# The first release, and the formats that came between the two.


def totals(folder):
    episodes = list(read_episodes(folder))
    turns = [turn for episode in episodes for turn in episode.steps]
    return [
        len(episodes),
        sum(episode.stop_reason == "aborted" for episode in episodes),
        sum(episode.reward or 0 for episode in episodes),
        sum(sum(episode.token_ids) + sum(episode.scores) + (episode.flag_round or 0) for episode in episodes),
        sum(float(np.abs(episode.activations).sum()) for episode in episodes if episode.layers),
        sum(sum(turn.logprobs) + turn.start + len(turn.observation + (turn.action or "")) for turn in turns),
    ]


def live_scores(cascade, episodes):
    gate = Gate.load(cascade, mode="shadow")
    scores = []
    for episode in episodes:
        script = stored.script_of(episode)
        session = gate.start(script.task)
        for turn, step in enumerate(episode.steps[:-1], 1):
            signals = script.signals[turn - 1]
            signals |= {"malformed": step.wasted, "context_tokens": step.start + step.tokens}
            scores.append(session.check(script.messages[: 2 * turn + 1], **signals).score)
    return scores


def test_the_first_release_s_files_read_as_they_did(first_release):
    labelled = sorted(read_episodes("run/labelled"), key=lambda episode: episode.spec.visit)
    table = read_scores("scores.csv")
    replays = {path.stem: Cascade.load(path).replay(table) for path in Path("cascades").iterdir()}
    replays["probe"] = Gate.load("run").replay(labelled)
    gate = Gate.load("gate", mode="shadow", stopping="one_coin")
    batch = gate.open_batch(16).metrics()
    found = {
        "gated": totals("run"),
        "labelled": totals("run/labelled"),
        "scores": live_scores("run/cascade.json", labelled)[:20],
        **{name: [replay.recall, replay.saved_fraction] for name, replay in replays.items()},
        "evaluation": Evaluation.load("run/evaluation/evaluation.json").summary().saved[:20].tolist(),
        "gate": [
            gate.metrics()["episodes/succeeded"],
            batch["gate/threshold"],
            batch["gate/aborts_allowed"],
            batch["gate/audit_probability"],
        ],
    }
    expected = read_json("expected.json")
    assert found == {name: pytest.approx(values, rel=1e-5, abs=1e-7) for name, values in expected.items()}
    assert "run: " in invoke("report", "run")  # the line that gives the recommendation


def test_the_first_release_s_cascade_keeps_the_digest_by_which_its_runs_name_it():
    assert Cascade.load(STORED / "v1" / "run" / "cascade.json").digest == "8c19f5f37877"


def test_the_first_release_s_run_resumes_under_its_stored_cascade(first_release, tiny_model):
    config = read_json("run/run.json")["config"]
    # These settings no longer exist.
    del config["probes"]["scorer"], config["probes"]["auditor"], config["training"]["estimator"]
    Path("job.yaml").write_text(yaml.safe_dump(config))
    digest = Cascade.load("run/cascade.json").digest
    # The policy was not stored, and the tiny model's random weights may differ between versions of torch.
    model = [f"model.name={tiny_model}", "gate.allow_changes=[model.name]"]
    invoke(
        "run",
        "job.yaml",
        *model,
        "gate.mode=abort",
        "runtime=local",
        "episodes=20",
        "--out",
        "run",
        "--resume",
    )
    episodes = list(read_episodes("run"))
    assert len(episodes) == 20
    assert all(episode.scores for episode in episodes)
    assert Cascade.load("run/cascade.json").digest == digest


def test_the_first_release_s_gate_refits_and_survives_saving(first_release, caplog):
    gate = Gate.load("gate", refit_every=16)
    fits = gate.metrics()["gate/fits"]
    scripts = [stored.script_of(episode) for episode in read_episodes("run/labelled")]
    seeded.run_alone(gate, scripts * 3, seeded.Recording())
    gate.save("gate")
    assert Gate.load("gate").metrics()["gate/fits"] > fits
    assert not caplog.text


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_gates_and_cascades_between_the_releases_read_as_they_did(version):
    logs = read_json(STORED / version / "logs.json")
    for name, figures in read_json(STORED / version / "expected.json").items():
        gate = Gate.load(STORED / version / name)
        result = gate.replay(logs)
        found = [result.recall, result.saved_fraction, gate.metrics()["episodes/total"]]
        assert [*found, len(gate.snapshot().window)] == pytest.approx(figures)


def test_an_online_gate_of_version_2_goes_on_and_learns_to_read_text(tmp_path):
    def texts(gate):
        return [[each.text for each in example.checkpoints] for example in gate.snapshot().window]

    gate = Gate.load(STORED / "v2" / "online", refit_every=64, mode="shadow")
    rng = np.random.default_rng(0)
    for count in (10, 400):  # first with a window that has episodes of both versions
        for number in range(count):
            run(gate, transcript(rng, f"task {number}"))
        gate.save(tmp_path)
        held = texts(gate)
        gate = Gate.load(tmp_path)
        assert texts(gate) == held
    assert gate.policy().forecaster.combined
