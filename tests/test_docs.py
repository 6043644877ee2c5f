"""The manual's examples run, its links lead somewhere, and its reference is that of today's source.

tests/manual follows the README and the tutorials.
"""

import json
import os
import pkgutil
import random
import re
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml

import doomcut
from benchmarks.invented_scores import as_frame, simulated_table
from docs_tools import REFERENCE
from docs_tools.regions import refreshed
from doomcut.envs.webshop.catalogue import prepare
from doomcut.rollout import Collector, load_config
from doomcut.scripts.commands import pipeline
from support import REPOSITORY
from support.commands import invoke
from support.gates import transcript
from support.manual import Reader, blocks, examples
from support.models import tiny_llama
from support.shop import write_shop

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        if not anchor:
            continue
        target = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert anchor in anchors + re.findall(r'<a id="(.*?)">', target)


@pytest.mark.parametrize("page", sorted(REFERENCE.glob("*.md")), ids=lambda page: page.name)
def test_the_reference_is_up_to_date(page):
    """If not, run `make reference`."""
    assert page.read_text() == refreshed(page.read_text())


def test_a_region_without_an_end_is_refused_before_it_swallows_prose():
    page = "<!-- generated: versions -->\nProse.\n<!-- generated: configs -->\n<!-- end generated -->\n"
    with pytest.raises(ValueError, match="has no <!-- end"):
        refreshed(page)


def test_every_public_name_is_in_the_reference():
    text = "".join(page.read_text() for page in PAGES if page.parent.name == "reference")
    assert [name for name in doomcut.__all__ if f"\n## `{name}`\n" not in text] == []


def test_every_import_path_in_the_manual_exists():
    text = "".join(page.read_text() for page in PAGES if page.stem != "CHANGELOG")
    paths = set(re.findall(r"(?<![\w.+/])doomcut(?:\.\w+)+", text))
    assert len(paths) > 40
    for path in paths:
        pkgutil.resolve_name(path)


def test_the_manual_is_short_outside_its_reference():
    written = [page.read_text() for page in PAGES if page.parent != REFERENCE and page.stem != "CHANGELOG"]
    assert sum(len(text.split()) for text in written) <= 15_000


def test_the_numbers_of_the_page_on_concepts():
    cells = re.findall(r"^\| [A-D] \| (.*) \|$", (REPOSITORY / "docs" / "concepts.md").read_text(), re.M)
    rows = [[float(cell) for cell in row.split("|")[:3] if cell.strip()] for row in cells]
    forecasts = rows[:4]
    advantages = rows[4:]

    def outcome(index, turns, reward, chance=1.0):
        flagged = chance < 1
        return doomcut.Outcome(
            task="task",
            turns=turns,
            reward=reward,
            success=None if reward is None else reward == 1,
            aborted=reward is None,
            flag_turn=1 if flagged else None,
            audit_probability=chance if flagged else None,
            predicted_reward=0.05 if flagged else None,
            forecasts=forecasts[index],
            variances=[0.25],
            chances=[1.0] + [chance] * (len(forecasts[index]) - 1),
        )

    group = [outcome(0, 3, 1.0), outcome(1, 3, 0.0), outcome(2, 1, None, 0.5), outcome(3, 10, 0.0, 0.5)]
    assert [row[:3] for row in doomcut.advantages(group)] == list(map(pytest.approx, advantages))
    assert doomcut.advantages([*group[:3], outcome(3, 10, 1.0, 0.5)])[3][0] == pytest.approx(1.45)


def test_a_new_environment_takes_under_30_lines_and_can_be_a_module(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    files = {block.title: block.text for block in blocks("docs/tutorials/cluster.md") if block.title}
    assert len(files["trail.py"].splitlines()) < 30
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    settings = "env.id=trail:Trail", f"model.name={tiny_model}", "episodes=4", "runtime=local"
    invoke("collect", "trail.yaml", *settings, "--out", "out")
    assert set(pd.read_parquet(tmp_path / "out" / "episodes").stop_reason) <= {"succeeded", "turn_limit"}
    (tmp_path / "trail.py").write_text(files["trail.py"].replace("False, {", "{"))
    assert "problem: step(" in invoke("check", "trail.yaml", fails=True)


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
    exec(examples("own-loop.md")[0], {})
    recall, saved = map(float, capsys.readouterr().out.split())
    assert recall > 0.8
    assert saved > 0.3
    assert (tmp_path / "gate" / "gate.json").exists()


def test_the_example_of_a_batch_across_processes(tmp_path):
    [script] = [block for block in blocks("docs/own-loop.md") if block.title == "batches.py"]
    reader = Reader(tmp_path, dict(os.environ))
    # Without a seed, the figures would depend on when each refit ends.
    assert script.text.count("doomcut.Gate(") == 1
    reader.follow(replace(script, text=script.text.replace("doomcut.Gate(", "doomcut.Gate(seed=0, ")))
    reader.run(sys.executable, script.title)
    saved, recall = map(float, reader.output.split())
    assert saved > 0.15
    assert recall > 0.85


def test_the_environment_examples(tmp_path, monkeypatch, capsys):
    [agentgym] = examples("reference/environments.md", "yaml")
    assert load_config(yaml.safe_load(agentgym) | {"model": {"name": "any"}}).env.type == "agentgym"
    exec(examples("reference/environments.md")[0], {})
    assert capsys.readouterr().out == "1.0\n"
    prepare(write_shop(tmp_path / "files"), tmp_path / "catalogue")
    monkeypatch.chdir(tmp_path)
    exec(examples("reference/environments.md")[1], {})
    assert capsys.readouterr().out == "click[back to search]\n"


def test_the_calibration_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["scores.csv", "other.csv"]):
        as_frame(simulated_table(np.random.default_rng(seed), 600)).to_csv(name, index=False)
    exec(examples("reference/calibration.md")[0], {})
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
    exec(examples("collector.md")[0], {})
    assert "glowstone 8 ['turn_limit'," in capsys.readouterr().out

    trained = []
    names = {"Collector": Collector, "load_config": load_config, "model": tiny_llama(seed=1)}
    for example in examples("reference/collector.md"):
        example = example.replace('"workers.devices=[0]", ', "")  # which needs a GPU
        exec(example, names | {"batches": [["torch"]] * 2, "train": lambda _, groups: trained.extend(groups)})
    assert capsys.readouterr().out == "1\n"
    assert [group.episodes[0].policy_version for group in trained] == [0, 1]

    steps = []
    names = {
        "model": tiny_llama(seed=1),
        "batches": [["torch"]] * 2,
        "train": lambda batch, advantages, divide_by: steps.append((batch, advantages / divide_by)),
    }
    exec(examples("trainers.md")[1], names)
    assert [set(batch.policy_versions) for batch, _ in steps] == [{0}, {1}]
    assert all(advantages.shape == batch.token_ids.shape for batch, advantages in steps)
    assert (tmp_path / "checkpoint" / "doomcut" / "gate.json").exists()
