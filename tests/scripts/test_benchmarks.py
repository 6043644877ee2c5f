"""The benchmarks run, at a toy size. Their figures are not asserted here."""

import re

from doomcut.rollout import load_config
from doomcut.scripts import pipeline
from doomcut.scripts.benchmarks import scale, throughput, webshop
from support.envs import gym_config
from support.shop import write_shop


def test_throughput(ray_cluster, tiny_model, tmp_path, capsys):
    config = gym_config(tiny_model, "Cue-v0", list("abc"), episodes=1, wandb={"mode": "disabled"})
    pipeline.run(load_config(config, ["calibration.episodes=8"]), tmp_path)
    throughput.main(tmp_path, episodes=6, repeats=1, lockstep=4)
    shown = capsys.readouterr().out
    rows = dict(re.findall(r"^ +(off|shadow|abort|lockstep) +(\d+ +\d+ +\d+)", shown, re.MULTILINE))
    assert rows["off"] == rows["shadow"] == rows["abort"]  # the same episodes, and too few to calibrate on
    assert rows["lockstep"].startswith("4")
    assert "Generated tokens saved: 0.0%" in shown


def test_webshop(tmp_path, capsys):
    webshop.steps(write_shop(tmp_path), episodes=20)
    webshop.full(products=200, searches=5)
    assert re.search(
        r"Mean step: .*200 of them.*INVENTED.*Search: median", capsys.readouterr().out, re.DOTALL
    )


def test_scale(ray_cluster, tiny_model, capsys):
    scale.main([f"model.name={tiny_model}", "workers.count=1", "workers.slots=16"], seconds=[0.01])
    assert re.search(r"SIMULATED.*0\.01 s +1\d +[\d,]+( +\d+ ms){3} +0", capsys.readouterr().out, re.DOTALL)
