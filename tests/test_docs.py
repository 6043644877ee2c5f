"""The manual's examples run, and its links lead somewhere."""

import json
import random
import re

import numpy as np
import pandas as pd
import pytest
import yaml

from doomcut.envs.webshop.catalogue import prepare
from doomcut.rollout import Collector, load_config
from doomcut.scripts.benchmarks.invented_scores import as_frame, simulated_table
from doomcut.scripts.commands import pipeline
from support import REPOSITORY
from support.commands import doomcut
from support.gates import transcript
from support.models import tiny_llama
from support.shop import write_shop

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        if not anchor:
            continue
        headings = re.findall(r"^#+ (.*)", (page.parent / path if path else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_known_trap_has_its_tests():
    named = set(re.findall(r"`(test_\w+)`", (REPOSITORY / "docs" / "contributing.md").read_text()))
    source = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    assert len(named) > 16
    assert named - set(re.findall(r"def (test_\w+)", source)) == set()


def test_the_readme_s_loop(capsys):
    [code] = examples("../README.md")
    assert len(code.splitlines()) <= 15
    random.seed(0)
    exec(code, {})
    saved, recall = map(float, capsys.readouterr().out.split())
    assert saved > 0.3
    assert recall > 0.85


def test_the_frozen_gate_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for day in ("monday", "tuesday"):
        lines = (json.dumps(transcript(rng, f"{day} {number}")) + "\n" for number in range(400))
        (tmp_path / f"{day}.jsonl").write_text("".join(lines))
    exec(examples("gate.md")[0], {})
    recall, saved = map(float, capsys.readouterr().out.split())
    assert recall > 0.8
    assert saved > 0.3
    assert (tmp_path / "gate" / "gate.json").exists()


def test_the_environment_examples(tmp_path, monkeypatch, capsys):
    exec(examples("environments.md")[0], {})
    assert capsys.readouterr().out == "1.0\n"
    prepare(write_shop(tmp_path / "files"), tmp_path / "catalogue")
    monkeypatch.chdir(tmp_path)
    exec(examples("environments.md")[1], {})
    assert capsys.readouterr().out == "click[back to search]\n"


@pytest.mark.slow
def test_a_new_environment_takes_under_30_lines(tiny_model, tmp_path):
    page = "own-environments.md"
    [code], (config, agentgym) = examples(page), examples(page, "yaml")
    assert len((code + config).splitlines()) < 30
    assert load_config(yaml.safe_load(agentgym) | {"model": {"name": "any"}}).env.type == "agentgym"
    (tmp_path / "guess.py").write_text(code)
    (tmp_path / "guess.yaml").write_text(config)
    for command in examples(page, "sh")[0].splitlines():
        shown = doomcut(
            *command.split()[1:], f"model.name={tiny_model}", "episodes=40", "runtime=local", cwd=tmp_path
        )
        assert "advice" not in shown
    episodes = pd.read_parquet(tmp_path / "runs" / "guess" / "episodes")
    assert set(episodes.stop_reason) == {"succeeded", "turn_limit"}

    by_module = "collect", "guess.yaml", "env.id=guess:Guess", f"model.name={tiny_model}", "episodes=2"
    by_module += ("runtime=local",)
    doomcut(*by_module, "--out", "again", cwd=tmp_path)
    (tmp_path / "guess.py").write_text(code.replace("False, {", "{"))
    assert "problem: step(" in doomcut("check", "guess.yaml", cwd=tmp_path, fails=True)


def test_the_calibration_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["scores.csv", "other.csv"]):
        as_frame(simulated_table(np.random.default_rng(seed), 600)).to_csv(name, index=False)
    exec(examples("calibration.md")[0], {})
    recall, saved = map(float, capsys.readouterr().out.split())
    assert recall > 0.8
    assert saved > 0.1


def test_the_collector_examples(ray_cluster, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = {
        "model": {"name": tiny_model},
        "env": {"prompt": "plain", "distractors": 0},
        "limits": {"turns": 2, "retries": 0},
        "episodes": 1,
    }
    pipeline.run(load_config(config, ["calibration.episodes=4", "wandb.mode=disabled"]), tmp_path)
    (tmp_path / "job.yaml").write_text(yaml.dump(config))
    exec(examples("how-it-works.md")[0], {})
    assert "glowstone 8 ['turn_limit'," in capsys.readouterr().out

    trained = []
    names = {"Collector": Collector, "load_config": load_config, "model": tiny_llama(seed=1)}
    for example in examples("engines.md"):
        example = example.replace('"workers.devices=[0]", ', "")  # which needs a GPU
        exec(example, names | {"batches": [["torch"]] * 2, "train": lambda _, groups: trained.extend(groups)})
    assert capsys.readouterr().out == "1\n"
    assert [group.episodes[0].policy_version for group in trained] == [0, 1]

    steps = []
    names = {
        "model": tiny_llama(seed=1),
        "batches": [["torch"]] * 2,
        "train": lambda *step: steps.append(step),
    }
    exec(examples("trainers.md")[0], names)
    assert [set(batch.policy_versions) for batch, _ in steps] == [{0}, {1}]
    assert all(advantages.shape == batch.token_ids.shape for batch, advantages in steps)
    assert (tmp_path / "checkpoint" / "doomcut" / "gate.json").exists()
