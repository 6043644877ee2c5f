"""One pass over a run's episodes: where its tokens went, and the episodes that its report shows."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ...rollout import Episode, StopReason, read_episodes
from ...rollout.storage.runs import LABELLED
from .findings import Sheet
from .stories import SAMPLES, Stories, tell_episode


@dataclass(frozen=True)
class Spending:
    sheet: Sheet
    aborted: list[Episode]
    """A few of them."""
    misjudged: list[Episode]
    """All that were flagged, ran on, and succeeded."""

    def stories(self) -> Stories:
        stopped, lost = (list(map(tell_episode, each)) for each in (self.aborted, self.misjudged))
        note = (
            "These are from the run itself. An aborted episode has no outcome, so the successes listed here "
            "are those that were flagged and ran on, which an abort would have lost."
        )
        return Stories(stopped=stopped, lost=lost, note=note)


def read_spending(folder: Path) -> Spending:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    aborted: list[Episode] = []
    misjudged: list[Episode] = []
    for episode in read_episodes(folder):
        kind = _kind(episode)
        if episode.flag_round and episode.success:
            misjudged.append(replace(episode, activations=None))
        elif kind == "Aborted" and len(aborted) < SAMPLES:
            aborted.append(episode)
        wasted = [range(each.start, each.start + each.tokens) for each in episode.replies if each.wasted]
        totals[kind].update(episodes=1)
        for index, turn in enumerate(episode.steps):
            totals[kind].update(
                generated=turn.tokens,
                flagged=turn.tokens * (episode.flag_round is not None and index >= episode.flag_round),
                wasted=turn.tokens * any(turn.start in reply for reply in wasted),
                prefilled=turn.prefilled_tokens,
            )
    whole = sum(totals.values(), Counter[str]())
    rows = [
        [kind, *(f"{total[key]:,}" for key in ("episodes", "generated"))]
        + [f"{total['generated'] / max(1, whole['generated']):.1%}"]
        + [f"{total[key]:,}" for key in ("flagged", "wasted", "prefilled")]
        for kind, total in [*sorted(totals.items(), key=lambda item: -item[1]["generated"]), ("All", whole)]
    ]
    header = [
        "How it ended",
        "Episodes",
        "Generated tokens",
        "Share",
        "After a flag",
        "In wasted calls",
        "Prompt tokens",
    ]
    note = "Each episode of the run is in one row."
    if (folder / LABELLED).is_dir():
        note += " Those that were collected beforehand to calibrate on are left out."
    terms = {
        "Flag": (
            "The verdict that an episode looks doomed. A flagged episode is aborted, unless aborts are off "
            "or it is drawn at random to run on (an audit)."
        ),
        "Share": "The row's share of all generated tokens.",
        "After a flag": "The generated tokens that an abort at the flag would have saved.",
        "In wasted calls": "The generated tokens of replies that were malformed or cut off.",
        "Prompt tokens": "Tokens of prompts and of the environment's answers that the model had to compute.",
    }
    return Spending(Sheet("Where the tokens went", header, rows, note, terms), aborted, misjudged)


def _kind(episode: Episode) -> str:
    if episode.success is None:
        ends = {StopReason.ABORTED: "Aborted", StopReason.CANCELLED: "Cancelled"}
        return ends.get(episode.stop_reason, "Ended in an error")
    outcome = "succeeded" if episode.success else "failed"
    return outcome.capitalize() if episode.flag_round is None else f"Flagged, ran on, {outcome}"
