"""What the commands say before they do anything."""


import typer

from benchmarks.variance import read_settings
from doomcut import Gate
from doomcut.scripts.cli import app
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


def test_bench_says_where_the_benchmarks_are():
    assert "python -m benchmarks" in doomcut("bench", "logs", fails=True)


def test_the_variance_benchmark_types_each_setting_as_the_gate_does(tmp_path):
    settings = read_settings("mode=off recall=0.95 skip_tasks=false")
    assert settings == {"mode": "off", "recall": 0.95, "skip_tasks": False}
    assert Gate(**settings).settings.mode == "off"
    assert read_settings("one_number=false signals=logprobs") == {"one_number": False, "signals": "logprobs"}
    for mistake in ("mode", "mood=off", "recall=2", "signals=none"):
        assert mistake in benchmark("variance", "--gate", mistake, "--out", tmp_path, fails=True)
    assert not list(tmp_path.iterdir())
