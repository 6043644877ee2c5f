"""The commands that work on what has been collected. On a table of scores, they import no torch or Ray."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..console import results

if TYPE_CHECKING:
    from ...rollout import Config
    from ...rollout.storage.labelled import Labelled

Source = Annotated[Path, typer.Argument(help="A run collected without aborts, or a table of scores.")]
Method = Annotated[str | None, typer.Option(help="`expected`, `certified` or `paper`.")]
Promise = Annotated[str | None, typer.Option(help="`new_tasks` or `pool`.")]
Scorer = Annotated[
    str | None, typer.Option(help="For a run: `probe`, `behaviour`, `both`, `auditor` or `auto`.")
]
Auditor = Annotated[str | None, typer.Option(help="For a run: a judge, a model that reads the episodes.")]
Cost = Annotated[str | None, typer.Option(help="Save `generated` tokens, or `total`: prefill too.")]
Delta = Annotated[float | None, typer.Option(help="For `certified`: the chance of missing the target.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Of the split.")]

_RUN_ONLY = ("scorer", "auditor")


def calibrate(
    source: Source,
    out: Annotated[Path, typer.Option(help="The cascade file to write.")],
    recall: Annotated[float | None, typer.Option(help="The share of successes to keep.")] = None,
    method: Method = None,
    promise: Promise = None,
    scorer: Scorer = None,
    seed: Seed = None,
    delta: Delta = None,
    cost: Cost = None,
    auditor: Auditor = None,
) -> None:
    """Make a cascade. Defaults are the run's own settings; for a table, 0.9, `expected` and `new_tasks`."""
    from ... import calibration

    if out.exists():
        try:
            calibration.Cascade.load(out)
        except (ValueError, OSError):
            raise ValueError(f"{out} exists and is not a cascade; choose another --out") from None
    given = _given(source, recall=recall, method=method, promise=promise, seed=seed, delta=delta, cost=cost)
    given |= _given(source, scorer=scorer, auditor=auditor)
    if source.is_dir():
        from .comparison import compare
        from .tables import print_comparison

        comparison = compare(*_read_run(source, given))
        print_comparison(comparison)
        cascade = comparison.cascade
    else:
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
) -> None:
    """Replay every method and baseline on held-out tasks, over repeated splits."""
    from ...calibration import read_scores, trials
    from ...calibration.types import check_settings
    from ..report import findings
    from ..report.advice import advise
    from ..report.page import Subject, write_report
    from . import evaluating
    from .tables import print_advice, print_sheet

    evaluating.check_folder(out)
    given = _given(source, test_share=test_share, promise=promise, seed=seed, delta=delta, cost=cost)
    given |= _given(source, scorer=scorer, auditor=auditor)
    if source.is_dir():
        found = evaluating.evaluate_run(*_read_run(source, given | _given(source, method=method)), splits)
    else:
        check_settings(0.9, **(chosen := _given(source, method=method)))
        found = trials.evaluate(read_scores(source), splits, track=evaluating.show_progress, **given)
        found = found.model_copy(update=chosen)
    evaluating.write_evaluation(found, out)
    advice = advise(found)
    write_report(None, out / "report.html", [Subject(source.resolve().name, advice, found)])
    results.print(findings.basis(found))
    print_sheet(findings.results_sheet(found, [found.default_scorer, ""], "Held-out tasks, replayed exactly"))
    print_sheet(findings.difficulty_sheet(found, [*dict.fromkeys([found.method, "paper", "turn_cap"])]))
    print_advice(advice)
    results.print(f"\nEvery scorer, the AUCs and the plots: {out / 'report.html'}", soft_wrap=True)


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


def _given(source: Path, **options: Any) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    for name in _RUN_ONLY:
        if name in given and not source.is_dir():
            raise ValueError(f"--{name} applies to a run; a table brings its own scores")
    return given


def _read_run(folder: Path, given: dict[str, Any]) -> tuple["Labelled", "Config"]:
    from ...rollout import load_config
    from ...rollout.storage.labelled import read_labelled

    data = read_labelled(folder)
    settings = {
        key: dict(value) if isinstance(value, dict) else value for key, value in data.manifest.config.items()
    }
    for name, value in given.items():
        section = settings if name == "seed" else settings["probes" if name in _RUN_ONLY else "calibration"]
        section[name] = value
    return data, load_config(settings)
