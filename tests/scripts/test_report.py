"""The report: its labels, its explanations, and tables that add up and fit."""

import re
from html import unescape
from typing import get_args

import numpy as np
import pytest

from benchmarks.invented_scores import simulated_table
from doomcut.calibration.evaluation import LABELS
from doomcut.calibration.replay import replay
from doomcut.calibration.splits import split_episodes
from doomcut.calibration.trials import Scored, evaluate
from doomcut.calibration.types import Method, Promise
from doomcut.rollout import EpisodeSpec, StopReason, Turn
from doomcut.rollout.gating.types import Mode
from doomcut.rollout.types import TurnStatus
from doomcut.scripts.report import plots, spending
from doomcut.scripts.report.answers import Answer, Question, answer
from doomcut.scripts.report.page import Subject, write_report
from doomcut.scripts.report.scorecard import Scorecard
from support.episodes import make_episode

SPEC, TURN = EpisodeSpec("task", 0), Turn(0, [-0.1] * 4, 5, "go", "Gone.", TurnStatus.OK, 0.0)
SCORERS = ("default", "probe", "behaviour", "both", "combined", "stack", "auditor", "judge")
VALUES = {*SCORERS, *get_args(Method), *get_args(Promise), *get_args(Mode), *LABELS} - {"oracle"}


@pytest.fixture(scope="module")
def evaluation():
    table = simulated_table(np.random.default_rng(0), 150, 3)
    scored = Scored(dict.fromkeys(SCORERS, table), {"layer 2": table})
    counters = dict.fromkeys(
        ("token_cap", "turn_cap", "repeated_action", "error_count"), table.tokens.cumsum(1)
    )
    return evaluate(table, 2, "pool", score=lambda _: scored, counters=counters)


def render(folder, *subjects, card=None):
    write_report(card, folder / "report.html", subjects)
    return re.sub(r"base64,[^\"]*", "", (folder / "report.html").read_text())


@pytest.fixture(scope="module")
def page(evaluation, tmp_path_factory):
    return render(
        tmp_path_factory.mktemp("report"), Subject("job", answer(evaluation, Question()), evaluation)
    )


def headers(page):
    return [
        re.findall(r"<th[^>]*>(.*?)</th>", row, re.S) for row in re.findall("<thead>.*?</thead>", page, re.S)
    ]


def panels(evaluation):
    return [*plots.saving_panels(evaluation), *plots.auc_panels(evaluation)]


def test_no_label_is_a_setting_s_value(page):
    labels = {part for label in re.findall(r"<th[^>]*>([^<]*)", page) for part in unescape(label).split(": ")}
    assert "doomcut, default" in labels and "probe and behaviour" in labels
    assert not labels & VALUES


def test_each_plot_explains_its_legend_and_fits_a_phone(evaluation):
    explained = "share still running"
    for panel in panels(evaluation):
        figure = plots.figure_of([panel])
        figure.draw_without_rendering()
        [axes] = figure.axes
        legend = [text.get_text() for text in axes.get_legend().get_texts()]
        explained += " ".join(panel.terms)
        assert not set(legend) & VALUES
        assert [label for label in legend if re.sub(r"\d+$", "N", label) not in explained] == []
        assert not re.search("held-out task|round|play", " ".join([axes.get_xlabel(), *legend]), re.I)
        for part in (axes.get_legend(), axes.title, axes.yaxis.label):
            assert all(figure.bbox.contains(*corner) for corner in part.get_window_extent().corners())
        pixels = 350 / figure.get_figwidth() * axes.get_legend().get_texts()[0].get_fontsize() / 72
        assert pixels > 10


def test_every_table_and_plot_has_its_explanation_beside_it(page):
    assert page.count("<img") == page.count("<figcaption><p>") == 4
    assert page.count("<table") == len(re.findall(r'</table></div>\s*<p class="note">\w', page)) > 5
    assert page.index("Recall is the share") < page.index("<img")
    assert not re.search(r"held-out tasks?|\brounds?\b|\bplay", page.partition("<body>")[2], re.I)


def test_characters_are_not_called_tokens(evaluation, tmp_path):
    counted = evaluation.model_copy(update={"unit": "characters"})
    page = render(tmp_path, Subject("job", answer(counted, Question()), counted))
    assert "generated characters" in page and not re.search(r"(generated|\d|of the) tokens", page)
    assert "characters" in plots.figure_of(panels(counted)[:1]).axes[0].get_ylabel()


def test_no_table_grows_wider_than_a_page_with_the_rules_or_the_runs(page, tmp_path):
    runs = [f"run {number}" for number in range(15)]
    card = Scorecard(runs, {"Outcome": [("Episodes", [f"{number} episodes" for number in range(15)])]})
    subjects = [Subject(run, Answer(f"Advice for {run}.", [])) for run in runs]
    many = render(tmp_path, *subjects, card=card)
    assert max(map(len, headers(page) + headers(many))) <= 8
    assert [run for header in headers(many) for run in header[1:]] == runs
    assert re.findall(r"<td>(\d+) episodes", many) == list(map(str, range(15)))
    assert many.index("Advice for run 14.") < many.index("<section")
    assert all(each.count("<table") == each.count('<div class="scroll"><table') for each in (page, many))


def test_options_in_prose_become_code_and_nothing_else_is_markup(tmp_path):
    page = render(tmp_path, Subject("job", Answer("No.", ["Try --promise pool, or `<b>`."])))
    assert 'Try <code class="option">--promise pool</code>, or <code>&lt;b&gt;</code>.' in page


def test_where_the_tokens_went_counts_each_episode_and_each_token_once(monkeypatch, tmp_path):
    turns = [TURN] * 3
    episodes = [
        make_episode(SPEC, StopReason.ABORTED, steps=turns[:1], flag_turn=1),
        make_episode(SPEC, StopReason.ABORTED, flag_turn=0),
        make_episode(SPEC, StopReason.ERROR),
    ]
    for flag in (None, 0, 1):
        episodes.append(make_episode(SPEC, StopReason.SUCCEEDED, 1.0, True, steps=turns, flag_turn=flag))
        episodes.append(make_episode(SPEC, StopReason.TURN_LIMIT, 0.0, False, steps=turns, flag_turn=flag))
    monkeypatch.setattr(spending, "read_episodes", lambda _: episodes)
    *rows, whole = spending.read_spending(tmp_path)[0].rows
    assert {row[0]: int(row[1]) for row in rows} == {
        "Succeeded": 1,
        "Failed": 1,
        "Flagged, ran on, succeeded": 2,
        "Flagged, ran on, failed": 2,
        "Aborted": 2,
        "Ended in an error": 1,
    }
    assert whole[:5] == ["All", "9", str(19 * TURN.tokens), "100.0%", str(10 * TURN.tokens)]
    assert sum(int(row[2]) for row in rows) == int(whole[2])


def test_a_limit_is_stored_beside_its_own_figures():
    table = simulated_table(np.random.default_rng(0), 150, 3)
    counts = np.broadcast_to(table.turn_numbers, table.tokens.shape) * 100 + table.tokens % 100
    found = evaluate(table, 4, counters={"error_count": counts})
    tests = [split_episodes(table.unit, "new_tasks", 0.375, 0.25, seed).test for seed in range(4)]
    result = found.of_limit(found.result("", "error_count", 0.9))
    replays = [replay(counts[test] >= result.limit, table.take(test)) for test in tests]
    assert result.saved == [each.saved_fraction for each in replays]
    assert result.recall == [each.recall for each in replays]


def test_under_pool_a_table_is_tested_on_the_tasks_that_were_fitted():
    table = simulated_table(np.random.default_rng(0), 20, 20)
    splits = []

    def score(split):
        splits.append(split)
        return Scored({"scores": table})

    evaluate(table, 1, "pool", score=score)
    assert set(table.task[splits[0].test]) <= set(table.task[splits[0].fit])
