"""The commands that work on what has been collected. On a table of scores, they import no torch or Ray."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..console import results
from .options import (
    FIELDS,
    Auditor,
    Cost,
    Delta,
    Group,
    Judge,
    JudgeLayers,
    JudgeTokens,
    Messages,
    Method,
    Options,
    PolicyBillions,
    Promise,
    Recall,
    Reward,
    Rewards,
    Scorer,
    Seed,
    Source,
    SuccessAt,
    Task,
    Unit,
)


def calibrate(
    source: Source,
    out: Annotated[Path, typer.Option(help="The cascade file to write.")],
    recall: Recall = None,
    method: Method = None,
    promise: Promise = None,
    scorer: Scorer = None,
    seed: Seed = None,
    delta: Delta = None,
    cost: Cost = None,
    auditor: Auditor = None,
    task: Task = None,
    reward: Reward = None,
    messages: Messages = None,
    unit: Unit = None,
    group: Group = None,
    rewards: Rewards = None,
    success_at: SuccessAt = None,
    judge: Judge = None,
    judge_layers: JudgeLayers = None,
    judge_tokens: JudgeTokens = None,
    policy_billions: PolicyBillions = None,
) -> None:
    """Make a cascade. Defaults are 0.9, `expected` and `new_tasks`, or a run's own settings."""
    options = Options(**locals())
    from ... import calibration

    if out.exists():
        try:
            calibration.Cascade.load(out)
        except (ValueError, OSError):
            raise ValueError(f"{out} exists and is not a cascade; choose another --out") from None
    if options.kind == "run":
        from .comparison import compare
        from .tables import print_comparison

        data, config = options.run()
        print_comparison(comparison := compare(data, config, options.judge(config, out.parent)))
        cascade = comparison.cascade
    elif options.kind == "logs":
        from .log_trials import calibrate_on
        from .logs import read_logs

        job, logs = options.job(), read_logs(source, **options.among(*FIELDS)).rewarded()
        cascade = calibrate_on(logs, job, options.judge(folder=out.parent))
        results.print(
            "Half of the episodes fit, and half calibrate. `doomcut evaluate` says what it will save."
        )
    else:
        given = options.among("recall", "method", "promise", "seed", "delta", "cost")
        table = calibration.read_scores(source)
        cascade = calibration.calibrate(table, **given)
        result = cascade.replay(table)
        saved = result.saved_total_fraction if cascade.cost == "total" else result.saved_fraction
        results.print(
            f"On the {result.episodes} episodes that it was made from ({result.successes} successes), "
            f"not held out: recall {result.recall:.3f}, {saved:.1%} of the {cascade.cost} tokens saved.",
            soft_wrap=True,
        )
    verb = "Replaced" if out.exists() else "Wrote"
    cascade.save(out)
    if judge and cascade.scorer:
        results.print(f"The cascade needs its judge: {cascade.scorer['auditor']}", soft_wrap=True)
    if cascade.note:
        results.print(cascade.note, style="yellow", soft_wrap=True)
    results.print(
        f"{verb} {out}: {cascade.method}, recall {cascade.recall:g}, {cascade.promise}.", soft_wrap=True
    )


def evaluate(
    source: Source,
    out: Annotated[Path, typer.Option(help="The folder for the results.")],
    splits: Annotated[int, typer.Option(min=1, help="How often to split, refit and calibrate.")] = 20,
    test_share: Annotated[float | None, typer.Option(help="The share held out in each split.")] = None,
    promise: Promise = None,
    scorer: Scorer = None,
    seed: Seed = None,
    delta: Delta = None,
    cost: Cost = None,
    auditor: Auditor = None,
    method: Method = None,
    task: Task = None,
    reward: Reward = None,
    messages: Messages = None,
    unit: Unit = None,
    group: Group = None,
    rewards: Rewards = None,
    success_at: SuccessAt = None,
    judge: Judge = None,
    judge_layers: JudgeLayers = None,
    judge_tokens: JudgeTokens = None,
    policy_billions: PolicyBillions = None,
) -> None:
    """Say what aborts would save, beside every baseline, by replays of held-out episodes."""
    options = Options(**locals())
    from ...calibration import read_scores, trials
    from ...calibration.types import check_settings
    from ..report import findings
    from ..report.page import read_subject, write_report
    from . import evaluating
    from .tables import print_advice, print_sheet

    evaluating.check_folder(out)
    if options.kind == "run":
        from ..report.stories import tell_episode
        from .verdicts import held_out_of_run, write_stories

        data, config = options.run()
        found = evaluating.evaluate_run(data, config, splits, options.judge(config))
        published = evaluating.as_published(source, data, splits, config.seed)
        evaluating.write_evaluation(found := found.model_copy(update={"published": published}), out)
        verdicts, recall = held_out_of_run(source, data, config), config.calibration.recall
        write_stories(
            verdicts, data.table.success, lambda row, its: tell_episode(data.episodes[row], its), recall, out
        )
    elif options.kind == "logs":
        from .log_trials import evaluate_logs, write_episodes
        from .logs import read_logs

        job, logs = options.job(), read_logs(source, **options.among(*FIELDS)).rewarded()
        found = evaluate_logs(logs, job, splits, judge=options.judge(), **options.among("test_share"))
        evaluating.write_evaluation(found, out)
        write_episodes(logs, job, out)
    else:
        check_settings(0.9, **(chosen := options.among("method")))
        given = options.among("test_share", "promise", "seed", "delta", "cost")
        found = trials.evaluate(read_scores(source), splits, track=evaluating.show_progress, **given)
        evaluating.write_evaluation(found := found.model_copy(update=chosen), out)
    subject = replace(read_subject(out), name=source.resolve().name)
    write_report(None, out / "report.html", [subject])
    results.print(findings.basis(found))
    print_sheet(
        findings.results_sheet(found, [found.default_scorer, "judge", ""], "Held out, and replayed exactly")
    )
    if found.published:
        print_sheet(findings.counts_sheet(found))
    print_sheet(
        findings.difficulty_sheet(found, [*dict.fromkeys([found.method, "paper", "token_cap", "turn_cap"])])
    )
    results.print(f"\nThe report, with the AUCs and the plots: {out / 'report.html'}", soft_wrap=True)
    print_advice(subject.advice)


def report(
    runs: Annotated[list[Path], typer.Argument(help="Folders written by `run`, `collect` or `evaluate`.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Say whether to turn aborts on, and set runs side by side: success, execution tax and cost."""
    from ..report.page import check_report, read_subject, write_report
    from ..report.scorecard import scorecard
    from .evaluating import FILE
    from .tables import print_scorecard

    check_report(out)
    collections = [folder for folder in runs if not (folder / FILE).exists()]
    card = scorecard(collections) if collections else None
    subjects = [read_subject(folder) for folder in runs]
    write_report(card, out, subjects)
    if card:
        print_scorecard(card)
    for subject in subjects:
        results.print(f"{subject.name}: {subject.advice.headline}", soft_wrap=True)
    results.print(f"Wrote {out}", soft_wrap=True)


def certify(
    cascade: Annotated[Path, typer.Argument(help="A cascade file.")],
    source: Annotated[Path, typer.Argument(help="A table of scores, or a run in shadow mode under it.")],
    delta: Annotated[float, typer.Option(help="The chance that a bound is wrong.")] = 0.05,
) -> None:
    """Bound a cascade's recall from independent episodes. Exits with 1 if they do not show its target."""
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
    if unscored := np.isnan(table.scores[table.decisions]).sum():
        results.print(f"Rounds without a score: {unscored:,}. The bound is for a scorer that fails as often.")
    results.print(f"It keeps {found.kept:,} of {found.successes:,} successes.")
    results.print(f"With probability {1 - delta:g}, its recall is at least {found.lower_bound:.4f}.")
    if found.sample_size > 1:
        results.print(
            f"Clopper-Pearson gives {found.clopper_pearson:.4f}, but only if a task's "
            f"{found.sample_size} episodes are independent."
        )
    shown = found.lower_bound >= frozen.recall
    results.print(f"The target of {frozen.recall:g} is {'' if shown else 'not '}certified.", style="bold")
    raise typer.Exit(int(not shown))


def plan(
    success_rate: Annotated[float, typer.Option(help="The share of episodes that succeed.")],
    recall: Annotated[float, typer.Option(help="The share of successes to keep.")] = 0.9,
    rollouts: Annotated[int, typer.Option(help="Episodes of each task; 1 for the promise `pool`.")] = 1,
    delta: Annotated[float, typer.Option(help="For `certified`: the chance of missing the target.")] = 0.05,
) -> None:
    """Say how many tasks a recall target needs."""
    from ...calibration import tasks_needed
    from ..report.findings import Sheet
    from .tables import print_sheet

    rows = []
    for method in ("expected", "certified"):
        need = tasks_needed(recall, success_rate, rollouts, method, delta)
        cells = (f"{tasks:,} ({tasks * rollouts:,} episodes)" for tasks in (need.to_abort, need.to_use_most))
        rows.append([method, *cells])
    note = (
        "The last column may lose three quarters of the successes that the target allows. These are for the "
        "calibration part alone, which is half of a table, and calibration.calibrate_share of a run."
    )
    header = ["Method", "To abort at all", "To save most of what it can"]
    print_sheet(Sheet(f"Tasks needed for a recall of {recall:g}", header, rows, note))
