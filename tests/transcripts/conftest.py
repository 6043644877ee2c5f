import json

import pytest

from doomcut.rollout.transcripts import read_transcripts


@pytest.fixture
def write(tmp_path):
    """Write bytes or text as they are, a list as JSON lines to a .jsonl, and anything else as JSON."""

    def write(name, content):
        if not isinstance(content, str | bytes):
            content = "".join(
                json.dumps(each) + "\n" for each in (content if ".jsonl" in name else [content])
            )
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    return lambda *records, **options: read_transcripts(write("a.jsonl", records), **options)
