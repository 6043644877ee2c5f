"""`evaluate`, `calibrate`, `show` and the benchmark `logs` on other tools' logs."""

import gzip
import json
import os
import re

import numpy as np
import pandas as pd
import pytest

from benchmarks.invented_scores import as_frame, simulated_table
from doomcut import Gate, read_transcripts
from doomcut.calibration.evaluation import Evaluation
from support import outside_data
from support.commands import benchmark, doomcut, invoke
from support.gates import turn, worded

HOSTILE = "=1+1 <script>alert(1)</script> \x1b]0;title\x07 [bold]café"


def write(path, logs):
    path.write_text("".join(json.dumps(log) + "\n" for log in logs))
    return path


def flat(shown):
    return " ".join(shown.split())


def episodes(count=300):
    rng = np.random.default_rng(0)
    logs = [worded(rng, f"{HOSTILE} {number}", rng.random() < 0.5) for number in range(count)]
    for log in logs:
        log["messages"][-1]["content"] = log["messages"][-2]["content"] = HOSTILE
    for log in logs[::40]:  # so that a gate loses some successes
        log["reward"] = 1.0
    return logs


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("logs") / "week.jsonl", episodes())


@pytest.fixture(scope="module")
def evaluated(source):
    out = source.parent / "out"
    return out, invoke("evaluate", source, "--out", out, "--splits", 4)


def test_it_says_what_it_read_first_and_then_the_answer(evaluated):
    out, shown = evaluated
    wins = sum(log["reward"] for log in episodes())
    opening, _, answer = flat(shown).partition("The job: collection (the logs name no training step)")
    for words in (
        "300 episodes of 300 tasks",
        f"{wins / 300:.1%}",
        "6 at the median",
        "counted as characters",
    ):
        assert words in opening
    assert re.search(r"0\.\d\d\)? \d\.\d\d \d+\.\d% \d\.\d\d \(\d\.\d\d to \d\.\d\d\)", answer)
    assert answer.index("Turn aborts on") < answer.index("doomcut calibrate") < answer.index("--for training")
    assert "best simple rule" in answer and "Ruan" not in answer
    page = (out / "report.html").read_text()
    assert page.index("Turn aborts on") < page.index("doomcut calibrate") < page.index("<details>")
    assert page.index("<details>") < page.index("Ruan et al.")
    assert "Turn aborts on" in invoke("report", out, "--out", out / "again.html")
    assert "Every success that was lost" in (out / "again.html").read_text()


def test_the_report_links_every_lost_success_and_show_agrees(source, evaluated):
    table, page = pd.read_csv(evaluated[0] / "episodes.csv"), (evaluated[0] / "report.html").read_text()
    stopped = table.dropna(subset="stopped_after")
    lost, links = stopped[stopped.success], set(re.findall(r'href="#([^"]*)"', page))
    assert 0 < len(lost) < 0.2 * table.success.sum()
    assert (
        links == set(re.findall(r' id="([^"]*)"', page)) > {f"episode-1-{number}" for number in lost.episode}
    )

    number = stopped[~stopped.success & (stopped.stopped_after == 2)].episode.iloc[0]
    shown = invoke("show", source, number)
    assert len(re.findall(r"Turn \d, failure score", shown)) == 5
    assert re.search(r"Turn 2, failure score 0.\d\d, went wrong here, flagged here", shown)
    assert "would stop it after turn 2" in shown and "its wording" in shown
    assert f"{len(stopped)} of 300 episodes are flagged, of which {len(lost)} succeeded" in invoke(
        "show", source
    )
    assert "they go from 1 to 300" in invoke("show", source, 301, fails=True)


def test_text_from_logs_stays_text(source, evaluated):
    page, table = ((evaluated[0] / name).read_text() for name in ("report.html", "episodes.csv"))
    shown = invoke("show", source, 1) + invoke("show", source)
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert not re.search("[\x1b\x07]", page + table + shown)
    assert "\\x1b]0;title\\x07 [bold]café" in shown
    assert pd.read_csv(evaluated[0] / "episodes.csv").task.str.startswith("'=1+1").all()


def test_it_needs_no_utf8_terminal(source):
    assert "caf\\xe9" in doomcut("show", source, 1, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_calibrate_makes_the_gate_that_fit_makes_from_renamed_fields(tmp_path):
    logs = episodes()
    rows = [{"meta": {"q": log["task"], "r": log["reward"] / 2}, "chat": log["messages"]} for log in logs]
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "a.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    options = "--task", "meta.q", "--reward", "meta.r", "--messages", "chat"
    out = "--out", tmp_path / "cascade.json"
    assert "the highest reward is 0.5" in invoke("calibrate", tmp_path / "logs", *options, *out, fails=True)
    invoke("calibrate", tmp_path / "logs", *options, "--success-at", 0.5, *out)
    result = Gate.load(out[1]).replay(read_transcripts(tmp_path / "logs", task="meta.q", reward="meta.r"))
    assert result == Gate.fit(logs).replay(logs)
    assert result.saved_fraction > 0.1
    assert "failure score" in invoke("show", tmp_path / "logs", 2, *options, "--cascade", out[1])


def test_where_a_cap_does_as_well_it_says_to_set_one(tmp_path):
    rng = np.random.default_rng(0)
    logs = [worded(rng, str(n), n % 2, clue=False, turns=3 if n % 2 else 30) for n in range(200)]
    shown = invoke("evaluate", write(tmp_path / "a.jsonl", logs), "--out", tmp_path / "out", "--splits", 3)
    assert "Set a turn cap of 3: you do not need doomcut" in shown
    assert "which is not 3% more" in flat(shown)


def test_where_nothing_tells_failure_it_says_to_leave_aborts_off(tmp_path):
    rng = np.random.default_rng(0)
    logs = [worded(rng, str(n), n % 2, clue=False, turns=3) for n in range(200)]
    shown = invoke("evaluate", write(tmp_path / "a.jsonl", logs), "--out", tmp_path / "out", "--splits", 3)
    assert "Leave aborts off" in shown


@pytest.mark.parametrize(
    ("change", "problem", "remedy"),
    [
        (lambda log, _: log | {"reward": 0}, "no success", "collect until"),
        (lambda log, _: log | {"reward": 1}, "every episode is a success", "--success-at"),
        (lambda log, _: log | {"reward": None}, "no rewards", "--reward"),
        (lambda log, _: log | {"task": "only"}, "one task", "collect a hundred tasks"),
        (lambda log, _: log | {"messages": turn()}, "after one reply", "collect episodes of several"),
        (lambda log, _: log | {"messages": turn()}, "no chance to act", "with gate.every_tokens"),
        (lambda log, _: log | {"messages": turn()[1:]}, "message from the assistant", "--messages"),
        (lambda log, n: log | {"aborted": n == 4}, "a.jsonl, line 5", "shadow mode"),
        (lambda log, n: log | {"reward": "good"} if n == 6 else log, "a.jsonl, line 7", "finite number"),
    ],
)
@pytest.mark.parametrize("command", ["evaluate", "calibrate"])
def test_logs_that_cannot_support_an_answer(tmp_path, command, change, problem, remedy):
    source = write(tmp_path / "a.jsonl", [change(log, number) for number, log in enumerate(episodes(20))])
    shown = invoke(command, source, "--out", tmp_path / "out", fails=True)
    assert problem in shown and remedy in shown
    assert not (tmp_path / "out").exists()


def test_episodes_without_a_reward_are_counted_and_can_be_shown(tmp_path):
    logs = episodes(120)
    source = write(tmp_path / "a.jsonl", [logs[0] | {"reward": None}, *logs[1:]])
    assert "1 episodes without a reward" in flat(invoke("calibrate", source, "--out", tmp_path / "c.json"))
    alone = invoke("show", write(tmp_path / "b.jsonl", [logs[0] | {"reward": None}]))
    assert "No scores without --cascade" in alone and "Turn 6" in alone
    assert "failure score" in invoke("show", tmp_path / "b.jsonl", "--cascade", tmp_path / "c.json")


@pytest.mark.parametrize("name", ["scores.txt", "scores", "scores.csv"])
def test_a_table_of_scores_is_one_under_any_name_and_with_further_columns(tmp_path, name):
    frame = as_frame(simulated_table(np.random.default_rng(0), 200))
    frame.assign(prompt="Go.", response="Gone.", messages="[]").to_csv(tmp_path / name, index=False)
    assert "On the 200 episodes" in invoke("calibrate", tmp_path / name, "--out", tmp_path / "c.json")


def test_logs_are_logs_under_any_name_and_a_task_may_be_a_number(tmp_path):
    source = write(
        tmp_path / "run.log", [log | {"task": 3 - n, "step": 1} for n, log in enumerate(episodes(3))]
    )
    shown = invoke("show", source, "task=1")
    assert "Episode 3, task 1" in shown and "one group if they share 'step'" in shown


def test_options_that_do_not_apply_are_refused(source, tmp_path):
    for options, words in (
        (("--auditor", "x"), "was removed. Use --judge"),
        (("--scorer", "both"), "was removed. Use `combined`"),
        (("--scorer", "best"), "auto, combined, behaviour or stack"),
        (("--judge-layers", 2), "needs --judge"),
        (("--scorer", "stack"), "no activations"),
        (("--promise", "any"), "new_tasks or pool"),
    ):
        assert words in invoke("evaluate", source, "--out", tmp_path / "out", *options, fails=True)


def test_the_benchmark_has_every_rule_under_both_promises(source, tmp_path):
    benchmark(
        "logs",
        write(tmp_path / "first.jsonl", episodes(150)).parent,
        "--out",
        tmp_path / "out",
        "--splits",
        2,
    )
    rows = pd.read_csv(tmp_path / "out" / "results.csv").query("target == 0.9")
    saved = rows.set_index(["promise", "set", "rule"]).saved_at_target
    for promise in ("new_tasks", "pool"):
        own = saved[promise, "first"]
        assert own["oracle"] > own["expected"] > own[["token_cap", "turn_cap", "error_count"]].max()
    assert (tmp_path / "out" / "table.md").read_text().count("| the paper's rule, on the same scores |") == 4


def test_a_simple_rule_gets_credit_for_the_recall_that_its_whole_steps_leave_unused(tmp_path):
    invoke("evaluate", outside_data("logs/intercode_sql_react.jsonl.gz"), "--out", tmp_path, "--splits", 5)
    rows = Evaluation.load(tmp_path / "evaluation.json").summary().query("target == 0.9").set_index("rule")
    assert (
        rows.saved_at_target["expected"]
        > rows.saved_at_target["error_count"]
        > rows.saved["error_count"] + 0.02
    )


def test_what_people_share_holds_no_key(tmp_path):
    key = "sk-proj-" + "Zx9" * 200  # It is long enough for an excerpt to cut it in two.
    logs = episodes(120)
    for log in logs:
        log["task"] += f" https://host/?api_key={key}"
        log["messages"][0]["content"] = f"Use {key}"
        log["messages"][-1]["content"] = f'{{"password": "Zx9Zx9", "out": "{key}"}}'
        log["messages"][-2]["content"] = f"curl -H 'Authorization: Bearer {key}'"
    source = write(tmp_path / "a.jsonl", logs)
    out = tmp_path / "out"
    shown = invoke("evaluate", source, "--out", out, "--splits", 1)
    shown += invoke("show", source, 1, "--full") + invoke("show", source)
    assert "Zx9" not in shown and "<hidden>" in shown
    assert [path.name for path in out.iterdir() if b"Zx9Zx9" in path.read_bytes()] == []
    assert "Use &lt;hidden&gt;" in (out / "report.html").read_text()

    stories = out / "episodes.json"  # as an earlier release left it
    stories.write_text(stories.read_text().replace("<hidden>", key))
    invoke("report", out, "--out", out / "again.html")
    assert "Zx9Zx9" not in (out / "again.html").read_text()


def test_a_greeting_without_usage_leaves_the_count_in_tokens(tmp_path):
    logs = episodes(60)
    for log in logs:
        for message in log["messages"][1::2]:
            message["usage"] = {"completion_tokens": 50}
        log["messages"].insert(0, {"role": "assistant", "content": "How can I help?", "usage": None})
    shown = invoke("evaluate", write(tmp_path / "a.jsonl", logs), "--out", tmp_path / "out", "--splits", 1)
    assert "counted by each reply's usage" in shown and "Successes per token" in shown
