"""Logs from other tools, for the commands: what was understood, and whether it can support an answer."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...calibration.calibrate import MORE_DECISIONS
from ...rollout.gating.dataset import Dataset, Example, dataset_of
from ...rollout.gating.logs import check_logs, examples_of
from ...rollout.transcripts import LoggedEpisode, read_transcripts
from ..console import results
from ..report.stories import EXCERPT, Story, Verdicts, tell

MOST_CELLS = 3 * 10**7
"""Episodes times the turns of the longest, since tables are held padded, at about 200 bytes a cell."""
_COUNTED = {
    "usage": "Tokens are counted by each reply's usage.completion_tokens.",
    "characters": "Tokens are counted as characters, since not every episode has usage.completion_tokens.",
}


@dataclass(frozen=True, eq=False)
class Logs:
    episodes: list[LoggedEpisode]
    numbers: list[int]
    """The place of each among all that were read, from 1."""
    examples: list[Example]
    success_at: float
    notes: list[str]

    @cached_property
    def data(self) -> Dataset:
        return dataset_of(self.examples)

    def story(self, row: int, verdicts: Verdicts, most: int | None = EXCERPT) -> Story:
        episode = self.episodes[row]
        return tell(
            str(self.numbers[row]), episode.source, episode.messages, self.examples[row], verdicts, most=most
        )

    def rewarded(self) -> "Logs":
        """The episodes that have an outcome. Raises ValueError if these cannot support an answer."""
        if cut := [each for each in self.episodes if each.aborted]:
            raise ValueError(
                f"a gate cut {len(cut):,} of these episodes short (the first: {cut[0].source}), so the "
                "successes that it lost are hidden. Collect episodes with the gate off, or in shadow mode"
            )
        if not (rows := [row for row, each in enumerate(self.episodes) if each.reward is not None]):
            raise ValueError(
                "the logs hold no rewards. Name their field with --reward, or give a table of them with "
                "--rewards; or else collect episodes with each one's final reward"
            )
        episodes, examples = [self.episodes[row] for row in rows], [self.examples[row] for row in rows]
        logs = Logs(episodes, [self.numbers[row] for row in rows], examples, self.success_at, self.notes)
        longest = max(range(len(rows)), key=lambda row: examples[row].outcome.turns)
        if len(rows) * (turns := examples[longest].outcome.turns) > MOST_CELLS:
            raise ValueError(
                f"{episodes[longest].source}: an episode of {turns:,} turns among {len(rows):,} episodes is "
                f"too long; their product may be at most {MOST_CELLS:,}. Use a random part of the logs"
            )
        table = logs.data.table
        if not table.decisions.any():
            raise ValueError(
                "every episode of the logs ends after one reply, so a gate had no chance to act. If the task "
                "has more turns, collect episodes of several, with each reply as a message of its own. If "
                f"not, doomcut's own collector can help. {MORE_DECISIONS}"
            )
        check_logs(logs.data, self.success_at)
        if table.success.all():
            raise ValueError(
                f"every episode is a success, with a reward of at least {self.success_at:g}, so there is "
                "nothing to abort. If a success needs more, raise --success-at; or else collect failures too"
            )
        if len(set(table.unit)) == 1:
            kind = "task" if len(set(table.task)) == 1 else "unit"
            raise ValueError(
                f"all the episodes are of one {kind}, {table.unit[0]!r:.60}, so none can be held out. If "
                f"another field names the {kind}, give it with --{kind}; or else collect a hundred tasks or "
                "more"
            )
        return logs


def read_logs(path: Path, success_at: float = 1.0, characters: bool = False, **fields: Any) -> Logs:
    """Prints what it understood. `fields` are those of `read_transcripts`."""
    read = read_transcripts(path, **fields)
    numbers = [n for n, each in enumerate(read, 1) if any(m["role"] == "assistant" for m in each.messages)]
    if not numbers:
        raise ValueError(
            f"no episode in {path} has a message from the assistant. If the replies are in another field, "
            "name it with --messages"
        )
    episodes = [read[number - 1] for number in numbers]
    examples = examples_of(episodes, success_at, characters, need_rewards=False)
    notes = [*read.notes, *_describe(examples, success_at)]
    if silent := len(read) - len(episodes):
        notes.append(f"Left out: {silent:,} episodes without a reply.")
    for note in notes:
        results.print(note, soft_wrap=True)
    return Logs(episodes, numbers, examples, success_at, notes)


def _describe(examples: list[Example], success_at: float) -> list[str]:
    outcomes = [example.outcome for example in examples]
    tasks, units = len({each.task for each in outcomes}), len({each.unit for each in examples})
    ends, turns = Counter(each.success for each in outcomes), [each.turns for each in outcomes]
    size = f"{len(outcomes):,} episodes of {tasks:,} tasks" + (
        f", in {units:,} sets of related tasks" if units != tasks else ""
    )
    wins = "None has a reward."
    if rewarded := ends[True] + ends[False]:
        wins = (
            f"Success rate: {ends[True] / rewarded:.1%} ({ends[True]:,} rewards of at least {success_at:g})."
        )
    notes = [
        f"{size}. {wins}",
        f"Turns: {np.median(turns):g} at the median, {max(turns):,} at most, and {sum(turns):,} in all.",
        f"{_COUNTED[outcomes[0].counted]} That makes {sum(each.tokens for each in outcomes):,} generated.",
    ]
    if ends[None] and rewarded:
        notes.append(
            f"Left out of every figure: {ends[None]:,} episodes without a reward. If they were stopped for "
            "looking doomed, or for their length, the savings and the recall here are off."
        )
    return notes
