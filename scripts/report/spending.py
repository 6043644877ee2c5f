"""One pass over a run's episodes: where its tokens went, and the episodes that its report shows."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ...rollout import Episode, StopReason, read_episodes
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
        note = "An aborted episode has no outcome, so a lost success shows only where a flagged one ran on."
        return Stories(stopped=stopped, lost=lost, note=note)


def read_spending(folder: Path) -> Spending:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    aborted: list[Episode] = []
    misjudged: list[Episode] = []
    for episode in read_episodes(folder):
        kind = {True: "Successes", False: "Failures", None: "Errors"}[episode.success]
        if episode.stop_reason == StopReason.ABORTED:
            kind = "Aborted"
        if episode.flag_round and episode.success:
            misjudged.append(replace(episode, activations=None))
        elif kind == "Aborted" and len(aborted) < SAMPLES:
            aborted.append(episode)
        wasted = [range(each.start, each.start + each.tokens) for each in episode.replies if each.wasted]
        for index, turn in enumerate(episode.steps):
            flagged = episode.flag_round is not None and index >= episode.flag_round
            totals[f"{kind}, after a flag" if flagged else kind].update(
                episodes=int(index in (0, episode.flag_round)),
                generated=turn.tokens,
                prefilled=turn.prefilled_tokens,
                wasted=turn.tokens * any(turn.start in reply for reply in wasted),
            )
    whole = max(1, sum(total["generated"] for total in totals.values()))
    rows = [
        [kind, *(f"{total[key]:,}" for key in ("episodes", "generated")), f"{total['generated'] / whole:.1%}"]
        + [f"{total[key]:,}" for key in ("wasted", "prefilled")]
        for kind, total in sorted(totals.items(), key=lambda item: -item[1]["generated"])
    ]
    header = ["", "Episodes", "Generated", "Share", "Of them, in wasted calls", "Prefilled"]
    return Spending(Sheet("Where the tokens went", header, rows), aborted, misjudged)
