"""Passes once over a run's episodes, for where its tokens went and for those that its report shows."""

from collections import Counter, defaultdict
from pathlib import Path

from ...rollout import Episode, StopReason, read_episodes
from ...rollout.storage.runs import LABELLED
from .findings import Sheet
from .stories import SAMPLES, Stories, live_verdict, record_of, tell

_TERMS = {
    "Flag": (
        "The verdict that an episode looks doomed. A flagged episode is aborted, unless aborts are off or it "
        "is drawn at random to run on (an audit)."
    ),
    "Share": "The row's share of all generated tokens.",
    "After a flag": "The generated tokens that an abort at the flag would have saved.",
    "In wasted calls": "The generated tokens of replies that were malformed or cut off.",
    "Prompt tokens": "Tokens of prompts and of the environment's answers that the model had to compute.",
}


def read_spending(folder: Path) -> tuple[Sheet, Stories]:
    """The stories are of a few aborted episodes, and of all that were flagged, ran on and succeeded."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    stories = Stories(
        note="These are from the run itself. An aborted episode has no outcome, so the successes listed here "
        "are those that were flagged and ran on, which an abort would have lost."
    )
    for episode in read_episodes(folder):
        kind = _kind(episode)
        totals[kind].update(_tokens(episode))
        if episode.flag_round and episode.success:
            stories.lost.append(tell(record_of(episode), live_verdict(episode)))
        elif kind == "Aborted" and len(stories.stopped) < SAMPLES:
            stories.stopped.append(tell(record_of(episode), live_verdict(episode)))
    kinds = sorted(totals, key=lambda kind: -totals[kind]["generated"])
    totals["All"] = sum(totals.values(), Counter[str]())

    header = ["How it ended", "Episodes", "Generated tokens", "Share"]
    header += ["After a flag", "In wasted calls", "Prompt tokens"]
    rows = []
    for kind in [*kinds, "All"]:
        total = totals[kind]
        share = total["generated"] / max(1, totals["All"]["generated"])
        row = [kind, f"{total['episodes']:,}", f"{total['generated']:,}", f"{share:.1%}"]
        row += [f"{total['flagged']:,}", f"{total['wasted']:,}", f"{total['prefilled']:,}"]
        rows.append(row)
    note = "Each episode of the run is in one row."
    if (folder / LABELLED).is_dir():
        note += " Those that were collected beforehand to calibrate on are left out."
    return Sheet("Where the tokens went", header, rows, note, _TERMS), stories


def _tokens(episode: Episode) -> Counter[str]:
    counts = Counter(episodes=1)
    wasted = [range(reply.start, reply.start + reply.tokens) for reply in episode.replies if reply.wasted]
    for index, turn in enumerate(episode.steps):
        counts["generated"] += turn.tokens
        counts["prefilled"] += turn.prefilled_tokens
        if episode.flag_round is not None and index >= episode.flag_round:
            counts["flagged"] += turn.tokens
        if any(turn.start in reply for reply in wasted):
            counts["wasted"] += turn.tokens
    return counts


def _kind(episode: Episode) -> str:
    if episode.success is None:
        ends = {StopReason.ABORTED: "Aborted", StopReason.CANCELLED: "Cancelled"}
        return ends.get(episode.stop_reason, "Ended in an error")
    outcome = "succeeded" if episode.success else "failed"
    return outcome.capitalize() if episode.flag_round is None else f"Flagged, ran on, {outcome}"
