"""What `doomcut show` does. An episode that has no scores gets those of a gate that has not seen it."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...rollout import read_episodes
from ...rollout.gating import Gate
from ...rollout.gating.dataset import Example, example_of
from ...rollout.gating.rule import Rule
from ...rollout.storage.relabelling import check_relabelling, relabelled
from ...rollout.storage.runs import read_manifest
from ..console import results, say
from ..report.findings import Sheet
from ..report.stories import Story, Verdicts, ending, tell_episode
from .logs import read_logs
from .options import FIELDS, IF_LOGS, Options
from .tables import print_sheet
from .verdicts import held_out, held_out_of_run, verdicts_of

LISTED = 20
"""Episodes of each kind."""
EXCERPT = 1200
"""Characters of a message."""


@dataclass(frozen=True)
class _Episodes:
    names: list[str]
    examples: list[Example]
    verdicts: Callable[[list[int]], list[Verdicts]]
    """For these rows."""
    story: Callable[[int, Verdicts, int | None], Story]


def show_episodes(options: Options, wanted: str | None, cascade: Path | None, full: bool) -> None:
    if options.kind == "table":
        raise ValueError(f"{options.source} is a table of scores, which holds no transcripts{IF_LOGS}")
    gate = cascade and Gate.load(cascade)
    if gate and (fixed := options.among("recall", "method", "promise", "seed", "scorer", "cost", "delta")):
        raise ValueError(f"--{next(iter(fixed))} cannot change a --cascade")
    episodes = _of_run(options, gate) if options.kind == "run" else _of_logs(options, gate)
    rows = list(range(len(episodes.names))) if wanted is None else _find(episodes, wanted)
    verdicts = dict(zip(rows, episodes.verdicts(rows), strict=True))
    if wanted is None and len(rows) > 1:
        _print_list(episodes, verdicts, None if full else LISTED)
        return
    for row in rows:
        _print_story(episodes.story(row, verdicts[row], None if full else EXCERPT))


def _of_logs(options: Options, gate: Gate | None) -> _Episodes:
    job, rule = options.job(), gate and gate.controller.preview()
    fields = ({"success_at": gate.settings.success_at} if gate else {}) | options.among(*FIELDS)
    logs = read_logs(
        options.source, characters=bool(rule and rule.predictor and rule.predictor.characters), **fields
    )

    def verdicts(rows: list[int]) -> list[Verdicts]:
        if rule:
            return verdicts_of([logs.examples[row] for row in rows], rule)
        known = logs.rewarded()
        place = {number: row for row, number in enumerate(known.numbers)}
        wanted = [place.get(logs.numbers[row], -1) for row in rows]
        samples = known.data.samples(job.promise)
        found = held_out(known.data, known.examples, samples, job.cascade, job.settings.seed, set(wanted))
        return [found.get(row, Verdicts()) for row in wanted]

    return _Episodes(
        list(map(str, logs.numbers)), logs.examples, verdicts if rule else _or_none(verdicts), logs.story
    )


def _of_run(options: Options, gate: Gate | None) -> _Episodes:
    episodes = sorted((e for e in read_episodes(options.source) if e.steps), key=lambda e: e.spec.episode_id)
    if mark := options.among("success_at"):
        check_relabelling(episodes, read_manifest(options.source).success_at, **mark)
        episodes = [relabelled(each, **mark) for each in episodes]
    examples, names = list(map(example_of, episodes)), [each.spec.episode_id for each in episodes]
    rule: Rule | None = gate and gate.controller.preview()
    live = not rule and any(each.scores for each in episodes)

    def verdicts(rows: list[int]) -> list[Verdicts]:
        if rule:
            return verdicts_of([examples[row] for row in rows], rule)
        if live:
            return [Verdicts(episodes[row].scores, episodes[row].flag_round) for row in rows]
        data, config = options.run()
        place = {each.spec.episode_id: row for row, each in enumerate(data.episodes)}
        wanted = [place.get(names[row], -1) for row in rows]
        found = held_out_of_run(options.source, data, config, set(wanted))
        return [found.get(row, Verdicts()) for row in wanted]

    def story(row: int, found: Verdicts, most: int | None) -> Story:
        return tell_episode(episodes[row], None if live else found, most)

    return _Episodes(names, examples, verdicts if rule else _or_none(verdicts), story)


def _or_none(verdicts: Callable[[list[int]], list[Verdicts]]) -> Callable[[list[int]], list[Verdicts]]:
    """A transcript is worth reading even where no gate can be fitted."""

    def attempt(rows: list[int]) -> list[Verdicts]:
        try:
            return verdicts(rows)
        except ValueError as error:
            results.print(f"No scores without --cascade, since {error}.", style="yellow", soft_wrap=True)
            return [Verdicts()] * len(rows)

    return attempt


def _find(episodes: _Episodes, wanted: str) -> list[int]:
    """In a run, the number 12 finds the episodes 00000012-000 and so on."""
    names, tasks = episodes.names, [example.outcome.task for example in episodes.examples]
    numbers = [name.partition("-")[0].lstrip("0") for name in names]
    for column, value in (
        (names, wanted),
        (numbers, wanted.lstrip("0")),
        (tasks, wanted.removeprefix("task=")),
    ):
        if wanted and (rows := [row for row, each in enumerate(column) if each == value]):
            return rows
    known = f"they go from {names[0]} to {names[-1]}" if names else "there are none"
    raise ValueError(f"no episode with a reply has the number, id or task {wanted!r}; {known}")


def _print_list(episodes: _Episodes, verdicts: dict[int, Verdicts], most: int | None) -> None:
    flagged = [row for row, verdict in verdicts.items() if verdict.flag_turn]
    lost = [row for row in flagged if episodes.examples[row].outcome.success]
    others = [row for row in flagged if not episodes.examples[row].outcome.success]
    kinds = (
        {"Flagged successes": lost, "Other flagged episodes": others}
        if flagged
        else {"Episodes": [*verdicts]}
    )
    results.print(
        f"\n{len(flagged):,} of {len(verdicts):,} episodes are flagged, of which {len(lost):,} succeeded."
    )
    say("An episode is flagged when it looks doomed. With aborts on, it is stopped there.")
    for title, rows in kinds.items():
        cells = []
        for row in rows[:most]:
            example, flag = episodes.examples[row], verdicts[row].flag_turn
            cells.append(
                [
                    episodes.names[row],
                    example.outcome.task[:40],
                    ending(example),
                    str(example.outcome.turns),
                    str(flag or ""),
                ]
            )
        note = f"And {len(rows) - len(cells):,} more, which --full lists." if len(rows) > len(cells) else ""
        if cells:
            print_sheet(
                Sheet(title, ["Episode", "Task", "Outcome", "Turns", "Flagged after turn"], cells, note)
            )
    results.print("To read one, add its number or id to the command.")


def _print_story(story: Story) -> None:
    def passage(label: str, text: str) -> None:
        if text:  # indented, so that no line of a log can pass for one of ours
            results.print(
                f"  {label}:", textwrap.indent(text, "    ", lambda _: True), sep="\n", soft_wrap=True
            )

    results.print(f"\n{story.title}", style="bold", soft_wrap=True)
    if any(step.score is not None for step in story.steps):
        say(
            "The failure score is the predicted chance that the episode fails. The gate, which checks it "
            "after each turn, flags the episode when it looks doomed."
        )
    passage("Prompt", story.prompt)
    for turn, step in enumerate(story.steps, 1):
        marks = ["" if step.score is None else f"failure score {step.score:.2f}"]
        marks += ["went wrong here" * (turn == story.wrong_turn), "flagged here" * (turn == story.flag_turn)]
        style = (
            "bold red" if turn == story.flag_turn else "bold yellow" if turn == story.wrong_turn else "bold"
        )
        results.print(", ".join(filter(None, [f"\nTurn {turn}", *marks])), style=style, soft_wrap=True)
        passage("Reply", step.reply)
        passage("Answer", step.answer)
    results.print("", *story.explanation, sep="\n", soft_wrap=True)
