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
    lines = text.splitlines()
    place = 0
    for change in diff.splitlines():
        mark = change[0]
        line = change[1:]
        if mark == "+":
            lines.insert(place, line)
            place += 1
        elif mark == "-":
            place = lines.index(line, place)
            del lines[place]
        else:
            place = lines.index(line, place) + 1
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
        result = subprocess.run(command, cwd=self.folder, env=self.env, timeout=3000, **pipes)
        # `pytest -s` shows this, for a page whose output is outdated.
        print(f"$ {command[-1]}\n{result.stdout}")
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
        elif block.language == "sh":
            self.run("bash", "-ec", block.text)
        else:
            assert block.language == "python"
            self.run("python", "-c", block.text)
