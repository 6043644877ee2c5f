"""What the commands say before they do anything."""

import typer

from doomcut.scripts.cli import app
from support.commands import doomcut, invoke


def commands(command, words=()):
    yield words, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*words, word))


def test_every_command_and_option_has_a_short_help():
    for words, command in commands(typer.main.get_command(app)):
        assert 3 <= len(command.help.split()) <= 150, words
        assert "\n" not in command.help.replace("\n\n", ""), words
        assert [each.name for each in command.params if not (each.help or each.hidden)] == [], words
        assert command.help.split()[0] in invoke(*words, "--help")


def test_bench_says_where_the_benchmarks_are():
    assert "python -m benchmarks" in doomcut("bench", "logs", fails=True)
