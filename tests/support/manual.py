"""Follows a page of the manual as a reader would: saves its files, runs its commands, checks the output."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support import REPOSITORY


@dataclass
class Block:
    language: str
    title: str
    text: str


def blocks(page):
    fence = r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```'
    return [Block(*found) for found in re.findall(fence, (REPOSITORY / page).read_text(), re.M | re.S)]


def examples(page, language="python"):
    return [block.text for block in blocks(f"docs/{page}") if block.language == language]


def patched(text, diff):
    """A line is added after the diff's line before it."""
    lines, place = text.splitlines(), 0
    for mark, line in ((each[0], each[1:]) for each in diff.splitlines()):
        place = place if mark == "+" else lines.index(line, place)
        lines[place : place + (mark != "+")] = [] if mark == "-" else [line]
        place += mark != "-"
    return "\n".join(lines) + "\n"


def without_figures(text):
    """Figures differ between machines, and with them the widths of tables and the breaks between lines."""
    return re.sub(r"\d+([.,]\d+)*(e-\d+)?", "#", " ".join(text.replace("─", " ").split()))


@dataclass
class Reader:
    folder: Path
    env: dict
    output: str = ""

    def run(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        result = subprocess.run(command, cwd=self.folder, env=self.env, timeout=1800, **pipes)
        print(
            f"$ {command[-1]}\n{result.stdout}"
        )  # `pytest -s` shows it, for a page whose output is outdated
        assert result.returncode == 0, result.stderr[-5000:]
        self.output = result.stdout

    def follow(self, block):
        file = self.folder / block.title
        if block.language == "diff":
            file.write_text(patched(file.read_text(), block.text))
        elif block.title:
            file.write_text(block.text)
        elif block.language == "text":
            for excerpt in block.text.split("...\n"):
                assert without_figures(excerpt) in without_figures(self.output)
        else:
            self.run(*{"sh": ["bash", "-ec"], "python": ["python", "-c"]}[block.language], block.text)
