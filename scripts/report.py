"""The report: one HTML file that needs nothing else."""

from importlib import resources
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ..calibration.files import write_atomically
from .scorecard import FOOTNOTE, Scorecard

_MARK = b'<meta name="generator" content="doomcut">'


def write_report(card: Scorecard, out: Path) -> None:
    if out.exists() and not (out.is_file() and _MARK in out.read_bytes()):
        raise ValueError(f"{out} exists and is not a doomcut report; choose another --out")
    source = resources.files("doomcut.scripts").joinpath("report.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, template.render(card=card, footnote=FOOTNOTE).encode(errors="replace"))
