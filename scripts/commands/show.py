"""What `doomcut show` does. An episode that has no scores gets those of a gate that has not seen it."""

import textwrap
from pathlib import Path

from ...envs.masking import mask_secrets
from ...rollout.gating import Gate
from ..console import results, say
from ..report.findings import Sheet
from ..report.stories import Record, Story, Verdict, ending, live_verdict, record_of, tell
from .evaluating import held_out_verdicts, verdicts_under
from .options import FIELDS, IF_LOGS, Options
from .sources import Logs, read_logs
from .tables import print_sheet

LISTED = 20
"""A list shows this many episodes of each kind."""
EXCERPT = 1200
"""An episode shows this many characters of each message."""


def show_episodes(options: Options, wanted: str | None, cascade: Path | None, full: bool) -> None:
    if options.kind == "table":
        raise ValueError(f"{options.path} is a table of scores, which holds no transcripts{IF_LOGS}")
    gate = Gate.load(cascade) if cascade else None
    fixed = options.among(("recall", "method", "promise", "seed", "scorer", "cost", "delta"))
    if gate and fixed:
        raise ValueError(f"--{next(iter(fixed))} cannot change a --cascade")

    logs = None
    live = {}
    if options.kind == "run":
        records, live = _read_run(options, gate)
    else:
        logs = _read_logs(options, gate)
        records = logs.records
    if wanted is not None:
        records = _find(records, wanted)

    if gate:
        verdicts = verdicts_under(gate.policy(), records)
    elif live:
        verdicts = [live[record.name] for record in records]
    else:
        try:
            source = options.read(infer_promise=True, logs=logs)
            verdicts = held_out_verdicts(source, [record.name for record in records])
        except ValueError as error:  # A transcript is worth reading even where no gate can be fitted.
            reason = mask_secrets(str(error))
            results.print(f"No scores without --cascade, since {reason}.", style="yellow", soft_wrap=True)
            verdicts = [Verdict()] * len(records)

    judged = list(zip(records, verdicts, strict=True))
    if wanted is None and len(records) > 1:
        _print_list(judged, most=None if full else LISTED)
        return
    for record, verdict in judged:
        _print_story(tell(record, verdict, most=None if full else EXCERPT))


def _read_logs(options: Options, gate: Gate | None) -> Logs:
    """Under a gate, the logs are counted and labelled as the gate's own episodes were."""
    success_at = options.success_at()
    if gate and success_at is None and gate.settings.success_at != 1:
        success_at = gate.settings.success_at
    policy = gate.policy() if gate else None
    characters = policy is not None and policy.forecaster.characters
    return read_logs(options.path, success_at, characters=characters, **options.among(FIELDS))


def _read_run(options: Options, gate: Gate | None) -> tuple[list[Record], dict[str, Verdict]]:
    """Give every episode that has a turn, and if the run was scored live, their verdicts by name."""
    # The light install lacks what reads a run.
    from ...rollout.storage.relabelling import check_relabelling, relabelled
    from ...rollout.storage.runs import read_episodes, read_manifest

    episodes = [episode for episode in read_episodes(options.path) if episode.steps]
    episodes.sort(key=lambda episode: episode.spec.episode_id)
    given = options.among(("success_at",))
    if given:
        check_relabelling(episodes, read_manifest(options.path).success_at, given["success_at"])
        episodes = [relabelled(episode, given["success_at"]) for episode in episodes]
    by_status = bool(gate and gate.cascade and gate.cascade.errors_by_status)
    records = [record_of(episode, episode.example(errors_by_status=by_status)) for episode in episodes]
    if not any(episode.scores for episode in episodes):
        return records, {}
    return records, {episode.spec.episode_id: live_verdict(episode) for episode in episodes}


def _find(records: list[Record], wanted: str) -> list[Record]:
    """Match a name, a number or a task, in that order. In a run, 12 finds 00000012-000 and so on."""
    by_name = [each for each in records if each.name == wanted]
    by_number = [each for each in records if each.name.partition("-")[0].lstrip("0") == wanted.lstrip("0")]
    by_task = [each for each in records if each.example.outcome.task == wanted.removeprefix("task=")]
    found = by_name or by_number or by_task
    if wanted and found:
        return found
    known = f"they go from {records[0].name} to {records[-1].name}" if records else "there are none"
    raise ValueError(f"no episode with a reply has the number, id or task {wanted!r}; {known}")


def _print_list(judged: list[tuple[Record, Verdict]], most: int | None) -> None:
    lost = []
    stopped = []
    unflagged = []
    for record, verdict in judged:
        outcome = record.example.outcome
        flag = str(verdict.flag_turn or "")
        row = [record.name, mask_secrets(outcome.task)[:40], ending(record.example), str(outcome.turns), flag]
        if not verdict.flag_turn:
            unflagged.append(row)
        elif outcome.success:
            lost.append(row)
        else:
            stopped.append(row)
    flagged = len(lost) + len(stopped)
    results.print(f"\n{flagged:,} of {len(judged):,} episodes are flagged, of which {len(lost):,} succeeded.")
    say("An episode is flagged when it looks doomed. With aborts on, it is stopped there.")
    lists = (
        {"Flagged successes": lost, "Other flagged episodes": stopped} if flagged else {"Episodes": unflagged}
    )
    for title, rows in lists.items():
        shown = rows[:most]
        note = f"And {len(rows) - len(shown):,} more, which --full lists." if len(rows) > len(shown) else ""
        if shown:
            print_sheet(
                Sheet(title, ["Episode", "Task", "Outcome", "Turns", "Flagged after turn"], shown, note)
            )
    results.print("To read one, add its number or id to the command.")


def _print_story(story: Story) -> None:
    def passage(label: str, text: str) -> None:
        if text:  # It is indented, so that no line of a log can pass for one of ours.
            indented = textwrap.indent(text, "    ", predicate=lambda _: True)
            results.print(f"  {label}:\n{indented}", soft_wrap=True)

    results.print(f"\n{story.title}", style="bold", soft_wrap=True)
    if any(step.score is not None for step in story.steps):
        say(
            "The failure score is the predicted chance that the episode fails. The gate, which checks it "
            "after each turn, flags the episode when it looks doomed."
        )
    passage("Prompt", story.prompt)
    for turn, step in enumerate(story.steps, 1):
        heading = f"\nTurn {turn}"
        style = "bold"
        if step.score is not None:
            heading += f", failure score {step.score:.2f}"
        if turn == story.wrong_turn:
            heading += ", went wrong here"
            style = "bold yellow"
        if turn == story.flag_turn:
            heading += ", flagged here"
            style = "bold red"
        results.print(heading, style=style, soft_wrap=True)
        passage("Reply", step.reply)
        passage("Answer", step.answer)
    results.print("\n" + "\n".join(story.explanation), soft_wrap=True)
