"""What the commands say before they do anything."""

import os

import pytest
import typer

from benchmarks.variance import read_settings
from doomcut import Gate
from doomcut.scripts.cli import HEAVY, app
from support.commands import benchmark, doomcut, invoke


def commands(command, words=()):
    yield words, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*words, word))


def test_every_command_and_option_has_a_short_help():
    for words, command in commands(typer.main.get_command(app)):
        assert 3 <= len(command.help.split()) <= 150, words
        assert "\n" not in command.help.replace("\n\n", ""), words
        assert [each.name for each in command.params if not each.help] == [], words
        assert command.help.split()[0] in invoke(*words, "--help")


@pytest.mark.parametrize("command", [("run", "--out", "out"), ("collect", "--out", "out"), ("check",)])
def test_a_command_that_needs_the_full_install_says_so(command, tmp_path):
    for name in HEAVY:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('absent', name='{name}')")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    shown = doomcut(*command, "quickstart", fails=True, env=env, cwd=tmp_path)
    assert "needs the full install: run `pip install .`" in shown
    assert not (tmp_path / "out").exists()


def test_the_variance_benchmark_types_each_setting_as_the_gate_does(tmp_path):
    settings = read_settings("mode=off recall=0.95 skip_tasks=false")
    assert settings == {"mode": "off", "recall": 0.95, "skip_tasks": False}
    assert Gate(**settings).settings.mode == "off"
    assert read_settings("one_number=false signals=logprobs") == {"one_number": False, "signals": "logprobs"}
    for mistake in ("mode", "mood=off", "recall=2", "signals=none"):
        assert mistake in benchmark("variance", "--gate", mistake, "--out", tmp_path, fails=True)
    assert not list(tmp_path.iterdir())
