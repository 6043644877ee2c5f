"""Stops, rewards, and what outlasts a failure or a restart."""

import errno
import json

import numpy as np
import openai
import pytest

from doomcut import Gate, Outcome, advantages, read_transcripts
from doomcut.rollout.gating import Session, files
from doomcut.rollout.metrics import journal
from doomcut.rollout.metrics.journal import Journal
from doomcut.rollout.proxy.dialects import dialect_of
from doomcut.rollout.proxy.episodes import Episodes, Names
from doomcut.rollout.proxy.folder import Folder
from doomcut.rollout.proxy.memory import Memory
from doomcut.rollout.proxy.recording import Recording
from support.commands import invoke
from support.gates import flags_from, run, settle, transcript
from support.proxy import assistant, proxied, until, user


def history(turns):
    return [user("go"), *(each for turn in range(turns) for each in (assistant("act"), user(str(turn))))]


def play(client, name, turns=4, repeats=1, **options):
    """The number of replies that it got."""
    for turn in range(turns):
        [code] = {client.ask(name, *history(turn), **options).status_code for _ in range(repeats)}
        if code == 400:
            return turn
    return turns


def test_a_stop_is_not_retried_and_reaches_no_model(model, out, aborting):
    with proxied(model.url, out, **aborting) as client:
        play(client, "a", 2)
        with (
            openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="key", max_retries=5) as agent,
            pytest.raises(openai.BadRequestError, match="Aborted: after turn 2") as stop,
        ):
            agent.chat.completions.create(
                model="m", messages=history(2), stream=True, extra_headers={"X-Doomcut-Episode": "a"}
            )
        assert (stop.value.code, client.metrics()["proxy/requests"]) == ("doomcut_aborted", 3)
        assert read_transcripts(out)[0].aborted  # though no reward has come
        assert [client.ask("a", *history(turns)).status_code for turns in (0, 2, 3)] == [400] * 3
        outcome = client.reward("a", 1).json()
        assert (outcome["reward"], outcome["aborted"], outcome["turns"]) == (None, True, 2)
        assert outcome["corrected_reward"] == pytest.approx(0.25)
        assert client.post("/doomcut/reward", json={"episode": "a"}).json() == outcome
    assert len(model.requests) == 2
    assert "a gate cut 1 of these episodes short" in invoke("evaluate", out, "--out", out / "e", fails=True)


def test_an_agent_asks_which_groups_to_run_and_their_advantages_are_weighted(model, out, tmp_path):
    settle(Gate(), ["task"]).save(tmp_path / "settled")
    with proxied(model.url, out, cascade=tmp_path / "settled", gate={"mode": "abort"}) as client:

        def wants(group, task="task"):
            return client.post("/doomcut/wants", json={"task": task, "group": group}).json()["wants"]

        wanted = [group for group in range(80) if wants(group)]
        assert 0 < len(wanted) < 20
        assert [group for group in range(80) if wants(str(group))] == wanted
        assert wants(0, task="new")
        for name, reward in (("a", 1), ("b", 0)):
            play(client, name, turns=1, headers={"X-Doomcut-Group": str(wanted[0])})
            client.reward(name, reward)
        answer = client.post("/doomcut/advantages", json={"episodes": ["a", "b"]}).json()
        assert answer["advantages"] == [[10], [-10]]
        assert client.metrics()["groups/passed_over"] == 80 - len(wanted)
        for refused in (client.post("/doomcut/wants", json={"task": "task"}), client.ask("c", *history(0))):
            assert (refused.status_code, "X-Doomcut-Group" in refused.text) == (400, True)
        assert client.metrics()["proxy/open_episodes"] == 0


def test_repeats_make_no_new_draw_and_the_answers_are_the_library_s(model, tmp_path, cascade):
    gate, names, results = {"mode": "abort", "audit_probability": 0.5}, list("abcdefghijkl"), []
    for repeats in (1, 3):
        with proxied(model.url, tmp_path / str(repeats), cascade=cascade, gate=gate) as client:
            for name in names:
                play(client, name, repeats=repeats, headers={"X-Doomcut-Group": "g"})
                client.reward(name, 1)
            results.append(client.post("/doomcut/advantages", json={"episodes": names}).json())
    assert results[0] == results[1]
    assert {(each["turns"], each["corrected_reward"]) for each in results[0]["outcomes"]} == {
        (2, 0.25),
        (4, 1.75),
    }
    direct = flags_from(2, audit_probability=0.5)
    outcomes = [run(direct, {"task": "task", "reward": 1, "messages": history(4)}, visit=0) for _ in names]
    assert results[0]["advantages"] == advantages(outcomes)
    assert {each.group for each in read_transcripts(tmp_path / "1")} == {"g"}


def test_a_group_s_name_that_comes_back_every_epoch_repeats_no_draw(out):
    tasks, draws = 5000, set()
    with Folder(out, aborts=True) as folder:
        episodes = Episodes(flags_from(2), folder, Memory())
        call = Recording(dialect_of("/chat/completions"))
        request = call.dialect.read_request({"messages": history(0)})
        for number in range(tasks + 10):
            names = Names(str(number), task := str(number % tasks), group=task)
            session = episodes.admit(names, request, call, retried=False).session
            draws.add((session.task, session.visit, session.sample))
    assert len(draws) == tasks + 10


def test_shadow_mode_is_the_default_even_after_aborts(model, out, aborting):
    with proxied(model.url, out, **aborting) as client:
        assert play(client, "a") == 2
    with proxied(model.url, out) as client:
        assert play(client, "b") == 4
        assert client.reward("b", 0).json()["flag_turn"] == 2
    assert [each.aborted for each in read_transcripts(out / "transcripts.jsonl")] == [False]
    assert len(read_transcripts(out)) == 2


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"episode": "a", ', 400, "not JSON"),
        (b"\xff", 400, "not JSON"),
        (b"[1]", 400, "must be an object"),
        (b'{"reward": 1}', 400, "X-Doomcut-Episode"),
        (b'{"episode": "a"}', 400, "`reward` is missing"),
        *(
            (b'{"episode": "a", "reward": %b}' % each, 400, "finite")
            for each in (b"NaN", b"1e999", b'"1"', b"[1]")
        ),
        *(
            (b'{"episode": "a", "reward": %b}' % each, 400, "is refused")
            for each in (b"-1e308", b"1e200", b"9" * 400)
        ),
        (b'{"episode": "a", "reward": 1, "success": "yes"}', 400, "true, false or null"),
        (b'{"episode": "a", "reward": 1, "success": 0.5}', 400, "true, false or null"),
        (b'{"episode": "b", "reward": 1}', 404, "No recent request"),
    ],
)
def test_a_bad_reward_is_explained_and_loses_nothing(client, body, status, words):
    play(client, "a", 1)
    response = client.post("/doomcut/reward", content=body)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert client.reward("a", 0.5).json()["corrected_reward"] == 0.5


def test_rewards_that_repeat_or_differ_and_names_that_are_used_again(client, out):
    play(client, "7", 2)
    early = client.post("/doomcut/advantages", json={"episodes": [7]})
    assert (early.status_code, early.json()["error"]["code"]) == (409, "doomcut_open")
    first = client.reward(7, True).json()
    assert (first["reward"], first["success"], first["stored"]) == (1, True, True)
    assert client.reward("7", 1).json() == first
    other = client.reward("7", 0)
    assert (other.status_code, other.headers["X-Should-Retry"]) == (409, "false")
    assert client.ask("7", *history(2)).is_success
    assert client.reward("7", 1).json() == first
    play(client, "7", 3)
    assert client.reward("7", None).json()["turns"] == 3
    assert [each.reward for each in read_transcripts(out)] == [1, None]
    for episodes in ([], "7", ["7", "7"], [None]):
        assert client.post("/doomcut/advantages", json={"episodes": episodes}).status_code == 400
    assert [client.get(f"/doomcut/{path}").status_code for path in ("reward", "other")] == [405, 404]


def test_success_may_be_given_apart_from_the_reward(client, out):
    for name, reward, success in [("a", 0.4, True), ("b", 1.2, False)]:
        play(client, name, 2)
        body = {"episode": name, "reward": reward, "success": success}
        outcome = client.post("/doomcut/reward", json=body).json()
        assert (outcome["reward"], outcome["success"]) == (reward, success)
        assert client.post("/doomcut/reward", json=body).json() == outcome
        assert client.post("/doomcut/reward", json=body | {"success": not success}).status_code == 409
    assert client.metrics()["episodes/succeeded"] == 1
    lines = (out / "transcripts.jsonl").read_text().splitlines()
    assert [json.loads(line)["success"] for line in lines] == [True, False]


def test_an_episode_without_a_reward_is_lost_and_let_go(model, out):
    with proxied(model.url, out, lost_after=0.01) as client:
        play(client, "a", 1)
        until(lambda: client.metrics()["episodes/lost"] == 1)
        assert client.metrics()["episodes/total"] == client.metrics()["proxy/open_episodes"] == 0
        assert client.reward("a", 0).status_code == 410
    assert [each.reward for each in read_transcripts(out)] == [None]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Gate, "admit"), (Gate, "decide"), (Gate, "observe"), (Session, "finish"), (Gate, "metrics")],
)
def test_a_gate_that_fails_stops_nothing(model, out, cascade, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    with proxied(model.url, out, cascade=cascade) as client:
        assert play(client, "a") == 4
        assert client.reward("a", 0.5).json()["corrected_reward"] == 0.5
        assert client.metrics()["proxy/gate_errors"] > 0
    assert [(each.reward, len(each.messages)) for each in read_transcripts(out)] == [(0.5, 8)]


def test_a_disk_that_fails_stops_nothing_and_is_caught_up_with(model, out):
    with proxied(model.url, out) as client:
        out.rename(away := out.with_name("away"))
        assert play(client, "a") == 4
        waiting = client.reward("a", 1)
        assert (waiting.status_code, waiting.json()["stored"], waiting.json()["turns"]) == (503, False, 4)
        assert "X-Should-Retry" not in waiting.headers
        assert client.metrics()["proxy/disk_errors"] > 0
        away.rename(out)
        assert client.reward("a", 1).json()["stored"]
    assert [each.reward for each in read_transcripts(out)] == [1]


@pytest.fixture
def full_disk(monkeypatch):
    """While the list that it returns is not empty, transcripts cannot be written. Smaller files can."""
    full = [True]
    write = Journal._write

    def fail(journal):
        if full and journal.path.name.startswith("transcripts"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(journal)

    monkeypatch.setattr(Journal, "_write", fail)
    return full


def test_transcripts_that_never_reach_the_disk_fail_the_proxy_and_are_not_vouched_for(model, out, full_disk):
    with (
        pytest.raises(OSError, match=r"No space left.* 2 of the episodes"),
        proxied(model.url, out) as client,
    ):
        play(client, "a")
        play(client, "open")
        assert client.reward("a", 1).status_code == 503
    full_disk.clear()
    with proxied(model.url, out) as client:
        assert client.reward("a", 1).status_code == 410


def test_a_transcript_that_was_dropped_is_not_stored_once_the_disk_recovers(
    model, out, full_disk, monkeypatch
):
    monkeypatch.setattr(journal, "BACKLOG_BYTES", 1)
    with pytest.raises(OSError, match="1 of the episodes"), proxied(model.url, out) as client:
        play(client, "a")
        assert client.reward("a", 1).status_code == 507
        full_disk.clear()
        play(client, "b")
        assert client.reward("b", 1).json()["stored"]
        assert client.reward("a", 1).json()["stored"] is False


def test_a_gate_that_cannot_be_saved_fails_the_proxy(model, out):
    with pytest.raises(OSError, match=r"the gate.*No transcript is lost"), proxied(model.url, out) as client:
        (out / "gate").write_text("in the way")
        play(client, "a")


def test_the_folder_is_made_private_even_if_it_was_not(model, out):
    with proxied(model.url, out) as client:
        play(client, "a")
    paths = [out, *(each for each in out.rglob("*") if each.name != ".lock")]
    for path in paths:
        path.chmod(0o755 if path.is_dir() else 0o644)
    with proxied(model.url, out):
        assert {path.stat().st_mode & 0o777 for path in paths} == {0o700, 0o600}


def test_a_line_that_does_not_fit_is_taken_back(tmp_path):
    resource = pytest.importorskip("resource")
    lines, limits = Journal(tmp_path / "a"), resource.getrlimit(resource.RLIMIT_FSIZE)
    lines.append(b"1\n")
    resource.setrlimit(resource.RLIMIT_FSIZE, (4, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            lines.append(b"23456\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (failure.value.errno, lines.path.read_bytes()) == (errno.EFBIG, b"1\n")
    lines.append(b"7\n")
    assert lines.path.read_bytes() == b"1\n23456\n7\n"


def test_a_restart_resumes_appends_and_knows_the_outcomes(model, out, aborting):
    with proxied(model.url, out, **aborting) as client:
        play(client, "aborted")
        play(client, "open", 1)
        play(client, "won", 2)
        won = client.reward("won", 1).json()
        with pytest.raises(ValueError, match="another proxy"), proxied(model.url, out):
            pass
    with (out / "transcripts-abort.jsonl").open("a") as file:
        file.write('{"episode": "killed in the mid')
    assert len(read_transcripts(out.parent / "out")) == 3
    with proxied(model.url, out, **aborting) as client:
        assert client.reward("won", 1).json() == won
        assert client.ask("aborted", *history(2)).status_code == 400
        assert client.ask("open", *history(3)).is_success
        assert client.reward("open", 1).status_code == 410
        play(client, "new")
        metrics = client.metrics()
    assert [metrics[f"episodes/{key}"] for key in ("total", "aborted", "lost")] == [3, 2, 1]
    assert len(read_transcripts(out)) == 4
    assert json.loads((out / "metrics.jsonl").read_text().splitlines()[-1]) == metrics


def test_a_last_line_is_left_out_only_if_it_is_a_proxy_s_and_unfinished(client, out, tmp_path):
    for name in "ab":
        play(client, name, 1)
        client.reward(name, 1)
    lines = (out / "transcripts.jsonl").read_text()
    line = lines.splitlines(keepends=True)[0]
    (out / "transcripts.jsonl").write_text(lines.strip())
    assert len(read_transcripts(out)) == 2
    assert Journal(out / "transcripts.jsonl").path.read_text() == lines
    (tmp_path / "transcripts.jsonl").write_text(line + line[:30])
    with pytest.raises(ValueError, match="line 2"):
        read_transcripts(tmp_path / "transcripts.jsonl")


def test_a_snapshot_is_what_save_writes_whatever_happens_next(tmp_path):
    gate, rng = Gate(guarantee="expected"), np.random.default_rng(0)
    for number in range(150):
        run(gate, transcript(rng, str(number % 20)))
    snapshot = gate.snapshot()
    gate.save(tmp_path / "then")
    assert all(isinstance(run(gate, transcript(rng, str(number))), Outcome) for number in range(50))
    files.save(snapshot, tmp_path / "later")
    for name in (files.STATE, files.WINDOW):
        assert (tmp_path / "later" / name).read_bytes() == (tmp_path / "then" / name).read_bytes()


def test_a_snapshot_leaves_the_open_episodes_their_aborts():
    stops = []
    for saves in (False, True):
        gate, rng = Gate(guarantee="expected"), np.random.default_rng(0)
        for number in range(200):
            run(gate, transcript(rng, str(number)))
        sessions = [gate.start(f"new {number}") for number in range(12)]
        if saves:
            assert gate.snapshot().accounts.lost == 12
        stops.append([each.check(transcript(rng)["messages"]).stop for each in sessions])
    assert stops[0] == stops[1]
    assert any(stops[0])
