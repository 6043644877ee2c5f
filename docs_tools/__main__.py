"""The command `python -m docs_tools`, which rewrites the reference's generated regions in place."""

from . import REFERENCE
from .regions import refreshed

for page in sorted(REFERENCE.glob("*.md")):
    text = page.read_text(encoding="utf-8")
    page.write_text(refreshed(text), encoding="utf-8")
