"""The commands that work on what has been collected. On a table of scores, they import no torch or Ray."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..console import results, say
from . import options as flags
from .options import JOB, Options

if TYPE_CHECKING:
    from ...calibration import Cascade
    from .sources import Source


def calibrate(
    source: flags.SourcePath,
    out: Annotated[Path, typer.Option(help="The cascade file to write, such as `cascade.json`.")],
    recall: flags.Recall = None,
    method: flags.Method = None,
    promise: flags.Promise = None,
    scorer: flags.Scorer = None,
    seed: flags.Seed = None,
    delta: flags.Delta = None,
    cost: flags.Cost = None,
    auditor: flags.Auditor = None,
    task: flags.Task = None,
    reward: flags.Reward = None,
    messages: flags.Messages = None,
    unit: flags.Unit = None,
    group: flags.Group = None,
    rewards: flags.Rewards = None,
    success_at: flags.SuccessAt = None,
    judge: flags.Judge = None,
    judge_layers: flags.JudgeLayers = None,
    judge_tokens: flags.JudgeTokens = None,
    policy_billions: flags.PolicyBillions = None,
    rewards_by: flags.RewardsBy = None,
) -> None:
    """Learn when to abort an episode, and save that as a cascade file.

    A cascade is a scorer, which predicts failure after each turn, with a threshold that is calibrated to a
    recall target. Recall is the share of would-be successes that are kept. Use the file with
    `doomcut.Gate.load`, `doomcut collect --cascade` or `doomcut serve --cascade`.

    Every episode must have run to its end. With the default method, each one both fits the scorer and sets
    the threshold. With too few successes, it says how many more are needed. A run's own settings replace the
    defaults below.
    """
    options = Options(**locals())
    from ...calibration import Cascade
    from .comparison import calibrate_source
    from .tables import print_cascade, print_comparison

    if out.exists():
        try:
            Cascade.load(out)
        except (ValueError, OSError):
            raise ValueError(f"{out} exists and is not a cascade; choose another --out") from None
    if options.kind == "table":
        cascade = _calibrate_table(options)
    else:
        episodes = options.read(infer_promise=False)
        comparison = calibrate_source(episodes, options.judge(folder=out.parent))
        print_comparison(comparison)
        if options.kind == "logs" and not options.has_promise:
            _say_if_tasks_repeat(episodes)
        cascade = comparison.cascade
    verb = "Replaced" if out.exists() else "Wrote"
    cascade.save(out)
    if cascade.scorer and cascade.scorer.get("judge"):
        results.print(f"The cascade needs its judge: {cascade.scorer['judge']}", soft_wrap=True)
    if cascade.note:
        results.print(cascade.note, style="yellow", soft_wrap=True)
    print_cascade(cascade, out, verb)


def _say_if_tasks_repeat(source: "Source") -> None:
    """`evaluate` would have answered for a pool, so its figures are not those of this cascade."""
    suited = source.job.for_tasks(source.data.table.task, source.data.groups)
    if suited.promise == "pool":
        say(
            f"This cascade is for new tasks, but in these logs {suited.promise_reason}. If your job repeats "
            "them too, as `doomcut evaluate` assumes, add --promise pool, which usually saves more."
        )


def _calibrate_table(options: Options) -> "Cascade":
    from ... import calibration

    table = calibration.read_scores(options.path)
    cascade = calibration.calibrate(table, **options.among(JOB))
    result = cascade.replay(table)
    saved = f"{result.saved_fraction:.1%} of the generated tokens"
    if cascade.cost == "total":
        saved = f"{result.saved_total_fraction:.1%} of the tokens, prompts included,"
    say(
        f"On the {result.episodes} episodes that it was made from ({result.successes} successes), it keeps "
        f"{result.recall:.1%} of the successes, and {saved} are saved. None was held out, so use "
        "`doomcut evaluate` for a fair figure."
    )
    return cascade


def evaluate(
    source: flags.SourcePath,
    out: Annotated[Path, typer.Option(help="The folder for `report.html`, the plots and the CSV files.")],
    purpose: Annotated[
        str | None,
        typer.Option(
            "--for",
            help="The job to answer for: `training`, `collection` or `evaluation`. Default: `training` if "
            "the logs have steps, or else `collection`.",
        ),
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="For training: the episodes of the whole run. Shorter logs are extended by simulation. "
            "Default: about 3,000.",
        ),
    ] = None,
    splits: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many random splits of the episodes to average over. Default: 20, falling to 5 for "
            "large logs and for training.",
        ),
    ] = None,
    test_share: Annotated[
        float | None, typer.Option(help="The share of the episodes held out in each split. Default: 0.25.")
    ] = None,
    promise: flags.Promise = None,
    scorer: flags.Scorer = None,
    seed: flags.Seed = None,
    delta: flags.Delta = None,
    cost: flags.Cost = None,
    auditor: flags.Auditor = None,
    method: flags.Method = None,
    task: flags.Task = None,
    reward: flags.Reward = None,
    messages: flags.Messages = None,
    unit: flags.Unit = None,
    group: flags.Group = None,
    rewards: flags.Rewards = None,
    success_at: flags.SuccessAt = None,
    judge: flags.Judge = None,
    judge_layers: flags.JudgeLayers = None,
    judge_tokens: flags.JudgeTokens = None,
    policy_billions: flags.PolicyBillions = None,
    rewards_by: flags.RewardsBy = None,
) -> None:
    """Say whether aborting doomed episodes would help your job, and print the lines to paste.

    For training, it replays the online gate in step order, and says whether training gets cheaper. For
    collection, such as rejection sampling, it finds the rule with the most successes per token. For
    evaluation, it compares the error of the success rate with that of running fewer tasks. A run's own
    settings replace the defaults below.

    Logs need no model or GPU. Check the format and fields that it prints first. If any episode lacks
    `usage.completion_tokens`, characters are counted. Episodes without a reward or a reply are left out. It
    refuses logs with aborted episodes, one task, only single turns, no success or no failure. Some hundreds
    of episodes, with a hundred successes, give a useful answer. Episodes times the turns of the longest may
    be at most 30 million.
    """
    options = Options(**locals())
    from ..report import files, findings
    from ..report.page import write_report
    from ..report.words import other_questions
    from .subjects import read_subject
    from .tables import print_answer, print_sheet

    files.check_folder(out)
    _evaluate_into(out, options)
    subject = replace(read_subject(out), name=source.resolve().name)
    write_report(None, out / "report.html", [subject])
    results.print(f"\n{subject.question.conclusion}", soft_wrap=True)
    print_answer(subject.answer)
    if judge and subject.evaluation:
        title = "What the judge would add, at a recall target of 0.90"
        print_sheet(findings.results_sheet(subject.evaluation, ["default", "judge"], title))
    results.print()
    say(other_questions(subject.question.purpose))
    results.print(
        f"The report compares every rule, and has sample episodes: {out / 'report.html'}", soft_wrap=True
    )


def _evaluate_into(out: Path, options: Options) -> None:
    import numpy as np

    from ...calibration import read_scores
    from ..report import files
    from . import asking, evaluating

    request = options.request()
    if options.kind == "table":
        job = options.job()
        table = read_scores(options.path)
        if not options.has_promise:
            job = job.for_tasks(table.task, groups=np.arange(len(table)))
        files.write_evaluation(*asking.ask_table(table, job, request), out)
        return
    source = options.read(infer_promise=True)
    evaluation, question = asking.ask_source(source, request, judge=options.judge())
    published = evaluating.as_published(source, evaluation.splits)
    files.write_evaluation(evaluation.model_copy(update={"published": published}), question, out)
    verdicts = evaluating.held_out_verdicts(source, [record.name for record in source.records])
    files.write_episodes(source.records, verdicts, source.job.recall, out)


def show(
    source: Annotated[Path, typer.Argument(help="Logs (a file or a folder), or the folder of a run.")],
    episode: Annotated[
        str | None,
        typer.Argument(help="Its number in the logs (from 1), its id in a run, or `task=NAME`."),
    ] = None,
    cascade: Annotated[
        Path | None,
        typer.Option(
            help="Score with this file from `doomcut calibrate`, or a saved gate. It needs no rewards."
        ),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Print messages and lists in full.")] = False,
    recall: flags.Recall = None,
    method: flags.Method = None,
    promise: flags.Promise = None,
    seed: flags.Seed = None,
    scorer: flags.Scorer = None,
    cost: flags.Cost = None,
    delta: flags.Delta = None,
    task: flags.Task = None,
    reward: flags.Reward = None,
    messages: flags.Messages = None,
    unit: flags.Unit = None,
    group: flags.Group = None,
    rewards: flags.Rewards = None,
    success_at: flags.SuccessAt = None,
    rewards_by: flags.RewardsBy = None,
) -> None:
    """Print an episode turn by turn, and why it would be aborted.

    Without EPISODE, it lists the episodes that are flagged (judged to look doomed), successes first.

    The failure score is the predicted chance of failure after each turn but the last. "Went wrong here"
    marks its largest rise, which may come later than the mistake. The reason names what raised it most:
    errors, repetition, length, wording or the task's history. An episode with far to go is flagged at a
    lower score than one that is nearly over.

    A run that was scored live shows those scores. Otherwise the episodes are dealt into four parts, and each
    part is scored by a model made from the other three, as in the report of `evaluate`. Control characters
    in a log are spelled out.
    """
    options = Options(**locals())
    from .show import show_episodes

    show_episodes(options, episode, cascade, full)


def report(
    runs: Annotated[list[Path], typer.Argument(help="Folders written by `run`, `collect` or `evaluate`.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Write an HTML report that recommends whether to turn aborts on, for one folder or several.

    It also sets runs side by side: the settings in which they differ, their success rate, their wasted model
    calls and their cost. A run without aborts that has no evaluation yet is evaluated first. The report is
    one file with no scripts. It quotes your episodes, with their keys and passwords hidden.
    """
    from ..report.files import EVALUATION
    from ..report.page import check_report, write_report
    from ..report.scorecard import scorecard
    from .subjects import read_subject
    from .tables import print_scorecard

    check_report(out)
    collections = [folder for folder in runs if not (folder / EVALUATION).exists()]
    card = scorecard(collections) if collections else None
    subjects = [read_subject(folder) for folder in runs]
    write_report(card, out, subjects)
    if card:
        print_scorecard(card)
    for subject in subjects:
        results.print(f"{subject.name}: {subject.answer.headline}", soft_wrap=True)
    results.print(f"Wrote {out}", soft_wrap=True)


def certify(
    cascade: Annotated[Path, typer.Argument(help="A cascade: the file that `calibrate` or `run` wrote.")],
    source: Annotated[
        Path, typer.Argument(help="A table of failure scores, or a run collected as described above.")
    ],
    delta: Annotated[float, typer.Option(help="The accepted chance that the bound is wrong.")] = 0.05,
) -> None:
    """Check on fresh episodes that a cascade meets its recall target. Exits with 1 if that is not shown.

    It prints a lower bound on the recall, the share of would-be successes that are kept. The episodes must
    have had no part in making the cascade. Collect them with
    `doomcut collect CONFIG seed=1 gate.mode=shadow --cascade CASCADE --out SOURCE`, which scores them and
    aborts none.

    With independent episodes the bound is Clopper-Pearson's, which needs at least 29 successes to show 0.90,
    and 299 to show 0.99. With several episodes of a task, it allows for their correlation. For a cascade
    made for new tasks, episodes of the tasks that it was made from are left out. A turn without a score lets
    its episode run on, as it does live.
    """
    import numpy as np

    from ...calibration import Cascade, read_scores

    frozen = Cascade.load(cascade)
    if source.is_dir():
        from ...rollout.storage.labelled import read_shadowed

        table = read_shadowed(source, frozen)
    else:
        table = read_scores(source, missing_scores=True)
    found = frozen.certify(table, delta)
    if found.left_out:
        results.print(f"Left out: {found.left_out:,} episodes of tasks that it was fitted or calibrated on.")
    unscored = np.isnan(table.scores[table.decisions]).sum()
    if unscored:
        results.print(f"Turns without a score: {unscored:,}. The bound is for a scorer that fails as often.")
    say(f"The cascade keeps {found.kept:,} of {found.successes:,} successes, and would abort the rest.")
    say(
        f"With probability {1 - delta:g}, its recall (the share of would-be successes that it keeps) is at "
        f"least {found.lower_bound:.4f}."
    )
    if found.sample_size > 1:
        say(
            f"The usual Clopper-Pearson bound is {found.clopper_pearson:.4f}, but it holds only if a task's "
            f"{found.sample_size} episodes are independent."
        )
    if found.lower_bound < frozen.recall:
        results.print(f"The recall target of {frozen.recall:g} is not certified.", style="bold")
        raise typer.Exit(1)
    results.print(f"The recall target of {frozen.recall:g} is certified.", style="bold")


def plan(
    success_rate: Annotated[float, typer.Option(help="The share of episodes that succeed, such as 0.3.")],
    recall: Annotated[
        float, typer.Option(help="The recall target: the share of would-be successes to keep.")
    ] = 0.9,
    rollouts: Annotated[
        int,
        typer.Option(
            help="Episodes of each task. If your job repeats the same tasks (`--promise pool`), leave it at "
            "1 and read tasks as episodes."
        ),
    ] = 1,
    delta: Annotated[
        float, typer.Option(help="For the method `certified`: the accepted chance of missing the target.")
    ] = 0.05,
) -> None:
    """Say how many tasks you must collect to calibrate to a recall target.

    It gives two sizes: the least that can show the recall, and the size at which most of the possible
    saving is reached. It assumes the worst case, in which a task's rollouts all succeed or all fail.
    `doomcut.calibration.tasks_needed` gives the same from Python.
    """
    from ...calibration import tasks_needed, types
    from ..report.findings import Sheet
    from ..report.words import RECALL
    from .tables import print_sheet

    methods: dict[types.Method, str] = {
        "expected": "on average",
        "certified": f"with probability {1 - delta:g}",
    }
    rows = []
    for method, label in methods.items():
        need = tasks_needed(recall, success_rate, rollouts=rollouts, method=method, delta=delta)
        cells = (f"{tasks:,} ({tasks * rollouts:,} episodes)" for tasks in (need.to_abort, need.to_use_most))
        rows.append([label, *cells])
    note = (
        f"{RECALL}. The first row is for --method expected, and the second for --method certified. With the "
        "tasks of the last column, aborts may use three quarters of the losses that the target allows. Under "
        "`certified` these tasks only set the threshold, so collect twice as many as logs or a table, or "
        "divide by calibration.calibrate_share for a run."
    )
    header = ["Target is met", "To show the recall", "To save most of what it can"]
    print_sheet(Sheet(f"Tasks needed for a recall of {recall:g}", header, rows, note))
