"""Where a logged episode's training step is found."""

import pytest

from doomcut.rollout.transcripts import read_transcripts
from support.gates import turn

CHAT = {"task": "a", "reward": 1, "messages": turn()}
VERL = {"input": "user\nGo.\nassistant\n", "output": "Gone.", "score": 1}


@pytest.mark.parametrize(
    ("name", "record", "step"),
    [
        ("a.jsonl", CHAT | {"step": 12}, 12),
        ("a.jsonl", CHAT | {"Training Step": "12.0"}, 12),
        ("a.jsonl", CHAT | {"step": "step_12", "group": "g"}, 12),
        ("a.jsonl", CHAT | {"step": 3, "global_step": 12}, 12),
        ("a.jsonl", CHAT | {"step": "1,200"}, 1200),
        ("a.jsonl", CHAT | {"step": "1.2E+03"}, 1200),
        ("global_step_12/a.jsonl", CHAT, 12),
        ("rollouts_step012.jsonl", CHAT, 12),
        ("12.jsonl", VERL, 12),
        ("12.jsonl", CHAT, None),
        ("timestep_12.jsonl", CHAT, None),
        ("a.jsonl", CHAT | {"step": "warm-up"}, None),
        ("a.jsonl", CHAT | {"step": "9" * 5000}, None),
        ("a.jsonl", CHAT | {"group": 12}, None),
    ],
)
def test_a_step_comes_from_a_field_or_else_from_a_name(write, name, record, step):
    [episode] = read_transcripts(write(name, [record]))
    assert episode.step == step
    assert episode.group or step is None


def test_the_field_of_groups_that_the_user_names_may_hold_the_step(read):
    [episode] = read(CHAT | {"meta": {"update": 7}}, group="meta.update")
    assert episode.step == 7


@pytest.mark.parametrize(
    ("name", "record", "writer"),
    [
        ("1.jsonl", VERL, "verl"),
        ("a.jsonl", {"step": 1, "prompt": "Go.", "completion": "Gone.", "won": 1, "advantage": 0}, "TRL"),
        ("a.jsonl", {"example_id": 1, "prompt": "Go.", "completion": turn(), "reward": 1}, "verifiers"),
        ("transcripts.jsonl", CHAT, "proxy"),
        ("a.jsonl", CHAT, ""),
    ],
)
def test_the_format_tells_what_wrote_the_logs(write, name, record, writer):
    assert read_transcripts(write(name, [record])).writer == writer
