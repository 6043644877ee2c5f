"""Every set of logs in a folder: the default beside each simple rule, the paper's rule and the oracle."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from doomcut.calibration.evaluation import LABELS, SIMPLE_STOPS, TARGETS, Evaluation
from doomcut.calibration.files import write_atomically
from doomcut.calibration.types import Promise
from doomcut.scripts.commands import options
from doomcut.scripts.commands.evaluating import evaluate_source
from doomcut.scripts.commands.sources import Job, Logs, source_of_logs
from doomcut.scripts.commands.training_judge import Recipe
from doomcut.scripts.console import results

from .prior import fits_without_a_prior, prior_of, read_sets

RECALL = TARGETS[0]
_SCOPES = {"new_tasks": "new tasks", "pool": "a job that repeats its tasks"}


def compare_sets(
    folder: Path, out: Path, *, splits: int, jobs: list[Job], judge: Recipe | None, episodes: int | None
) -> None:
    """Each file directly in the folder is a set, which is scored with a prior fitted on the other sets."""
    logs = read_sets(folder)
    out.mkdir(parents=True, exist_ok=True)
    fits = {name: fits_without_a_prior(source_of_logs(each, Job()).data) for name, each in logs.items()}
    found: dict[Promise, dict[str, Evaluation]] = {job.promise: {} for job in jobs}
    for name, whole in logs.items():
        prior = prior_of(fit for other, own in fits.items() if other != name for fit in own)
        for job in jobs:
            source = source_of_logs(cut(whole, episodes, job.seed) if episodes else whole, job)
            source = replace(source, data=replace(source.data, prior=prior))
            found[job.promise][name] = evaluate_source(source, splits, judge=judge)
    rows = pd.concat(
        each.summary().assign(promise=promise, set=name)
        for promise, sets in found.items()
        for name, each in sets.items()
    ).set_index(["promise", "set"])
    page = "\n".join(_section(promise, sets, splits) for promise, sets in found.items())
    write_atomically(out / "results.csv", rows.to_csv(float_format="%.4f").encode())
    write_atomically(out / "table.md", page.encode())
    results.print(f"\n{page}\nWrote {out / 'table.md'} and {out / 'results.csv'}", soft_wrap=True)


def cut(logs: Logs, episodes: int, seed: int) -> Logs:
    """Keep whole tasks in a random order, up to so many episodes, as a smaller job would have had."""
    units = sorted({record.example.unit for record in logs.records})
    place = dict(zip(units, np.random.default_rng(seed).permutation(len(units)).tolist(), strict=True))
    records = sorted(logs.records, key=lambda record: place[record.example.unit])
    return logs._replace(records=records[:episodes])


def _section(promise: Promise, sets: dict[str, Evaluation], splits: int) -> str:
    summaries = [
        each.summary().query(f"target == {RECALL}").set_index(["scorer", "rule"]) for each in sets.values()
    ]
    rules = {"doomcut": ("default", "expected"), "the paper's rule, on the same scores": ("default", "paper")}
    rules |= (
        {"trained judge, net of its cost": ("judge", "expected")} if "judge" in summaries[0].index else {}
    )
    rules |= {LABELS[rule]: ("", rule) for rule in (*SIMPLE_STOPS, "oracle")}

    def column(key: tuple[str, str], name: str) -> np.ndarray:
        return np.array([each.at[key, name] for each in summaries])

    def line(label: str, cells: list[str]) -> str:
        return f"| {' | '.join([label, *cells])} |"

    def with_mean(label: str, values: np.ndarray, form: str = ".1f") -> str:
        return line(label, [format(100 * value, form) for value in (*values, values.mean())])

    exact = {label: column(key, "saved_at_target") for label, key in rules.items()}
    best = np.max([exact[LABELS[rule]] for rule in SIMPLE_STOPS], axis=0)
    header = [line("Rule", [*sets, "Mean"]), "|---" + "|--:" * (len(sets) + 1) + "|"]
    lines = [
        f"## For {_SCOPES[promise]} (`--promise {promise}`), over {splits} splits\n",
        f"Percent saved at a recall of exactly {RECALL:.2f}:\n",
        *header,
    ]
    lines += [with_mean(label, values) for label, values in exact.items()]
    lines += [with_mean("doomcut's lead over the best simple rule", exact["doomcut"] - best, "+.1f")]
    lines += [
        f"\nCalibrated to a target of {RECALL:.2f}: our count / the published count (recall):\n",
        *header,
    ]
    for label, key in rules.items():
        figures = np.column_stack([column(key, name) for name in ("saved", "saved_as_published", "recall")])
        cells = [f"{100 * a:.1f} / {100 * b:.1f} ({c:.3f})" for a, b, c in (*figures, figures.mean(axis=0))]
        lines.append(line(label, cells))
    return "\n".join(lines) + "\n"


def main(
    source: Annotated[Path, typer.Argument(help="A folder in which each file is a set of logs.")],
    out: Annotated[Path, typer.Option(help="The folder for `table.md` and `results.csv`.")],
    splits: Annotated[
        int, typer.Option(min=1, help="Random splits to average over, for each set and promise.")
    ] = 20,
    promise: Annotated[
        str | None,
        typer.Option(
            help="Test on `new_tasks`, or on more episodes of the same `pool` of tasks. Default: both."
        ),
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, help="Cut each set to this many episodes, of random whole tasks.")
    ] = None,
    seed: options.Seed = None,
    judge: options.Judge = None,
    judge_layers: options.JudgeLayers = None,
    judge_tokens: options.JudgeTokens = None,
    policy_billions: options.PolicyBillions = None,
) -> None:
    """Compare what doomcut and its baselines save, on several sets of logs.

    The baselines are simple rules such as a turn cap, the method of Ruan et al., and an oracle that knows
    each outcome. All keep 90% of would-be successes. Each set is scored with a prior that was fitted on the
    folder's other sets, in place of the one that doomcut ships.
    """
    given = options.Options(
        source,
        promise=promise,
        seed=seed,
        judge=judge,
        judge_layers=judge_layers,
        judge_tokens=judge_tokens,
        policy_billions=policy_billions,
    )
    job = given.job()
    compare_sets(
        source,
        out=out,
        splits=splits,
        jobs=[job] if promise else [job, replace(job, promise="pool")],
        judge=given.judge(),
        episodes=episodes,
    )
