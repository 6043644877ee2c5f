import csv
import io
import json
import subprocess
import sys

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from doomcut.rollout.transcripts import is_score_table, read_transcripts

CHAT = [{"role": "user", "content": 'café,\u2028"one"\n'}, {"role": "assistant", "content": "two"}]
RECORDS = [{"task": "a", "reward": 1.0, "messages": CHAT}, {"task": "007", "reward": 0.5, "messages": CHAT}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def table(delimiter=",", dump=json.dumps, header=("task", "reward", "messages")):
    rows = [[each["task"], each["reward"], dump(each["messages"])] for each in RECORDS]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([header, *rows])
    return text.getvalue()


def as_records(logs):
    return [{"task": each.task, "reward": each.reward, "messages": each.messages} for each in logs]


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(LINES), "line 3"),
        ("a[1]*.NDJSON", "\n".join(LINES), "line 2"),
        ("a.json", "\n".join(LINES), "line 2"),
        ("a.json", json.dumps(RECORDS, indent=2), "record 2"),
        ("a.json", json.dumps({"seeds": [1], "results": RECORDS}), "record 2"),
        ("a.jsonl", "\n".join(json.dumps(each, indent=1) for each in RECORDS), "line 15"),
        ("a.csv", table(), "line 3"),
        ("a.csv", table(dump=repr, header=("Task", " Reward", "MESSAGES")), "line 3"),
        ("a.csv", "sep=;\n" + table(";").replace("0.5", "0,5"), "line 4"),
        ("a.tsv", table("\t"), "line 3"),
        ("a.csv", 'Rollouts, by task; the 7" model\n;;\n' + table(";"), "line 5"),
    ],
)
def test_shapes_of_file(write, name, content, place):
    logs = read_transcripts(path := write(name, content))
    assert as_records(logs) == RECORDS
    assert logs[1].source == f"{name}, {place}"
    assert not is_score_table(path)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "GZ"])
def test_compression(tmp_path, suffix):
    path = tmp_path / f"a.jsonl.{suffix}"
    with fsspec.open(path, "wb", compression="infer") as file:
        file.write("\n".join(LINES).encode())
    assert not path.read_bytes().startswith(b"{")
    assert as_records(read_transcripts(tmp_path)) == RECORDS
    for damaged in (path.read_bytes()[:-12], b"not compressed at all"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"a.jsonl.{suffix}: the file is damaged"):
            read_transcripts(path)


@pytest.mark.parametrize("dump", [list, json.dumps])
def test_parquet(tmp_path, dump):
    rows = [each | {"messages": dump(each["messages"])} for each in RECORDS]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "b.parquet")
    logs = read_transcripts(path)
    assert as_records(logs) == RECORDS
    assert logs[1].source == "b.parquet, row 2"
    assert not is_score_table(path)


def test_names_inside_a_cell_are_not_a_header(write):
    messages = json.dumps([{"role": "user", "content": "| task | score |"}]).replace('"', '""')
    assert len(read_transcripts(write("a.csv", f'name,dialogue\nx,"{messages}"'))) == 1


def test_a_cell_may_be_long(write):
    messages = json.dumps([{"role": "user", "content": "x" * 200_000}]).replace('"', '""')
    assert (
        len(read_transcripts(write("a.csv", f'messages\n"{messages}"'))[0].messages[0]["content"]) == 200_000
    )


def test_a_folder(write, tmp_path):
    write("b/z.jsonl", RECORDS[1:])
    write("a.json", RECORDS[0])
    write("b/metadata.json", {"input": "in.jsonl", "output": "out", "history": [0.5], "steps": 3})
    for name in (".hidden.json", ".git/a.json", "__MACOSX/a.json", "notes.txt"):
        write(name, "{")
    logs = read_transcripts(tmp_path)
    assert [each.source for each in logs] == ["a.json, line 1", "b/z.jsonl, line 1"]
    assert logs.notes[1:] == ["Skipped files that hold no episodes: b/metadata.json."]
    write("c.json", "{")
    with pytest.raises(ValueError, match=r"c\.json, line 1: .*not valid JSON"):
        read_transcripts(tmp_path)


def test_notes_stay_short(write, tmp_path):
    for number in range(50):
        write(f"{number}/log.json", RECORDS[number % 2])
        write(f"{number}/config.json", {"seed": number})
    assert sum(map(len, read_transcripts(tmp_path).notes)) < 300


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f"{LINES[0]}\n{LINES[0][:-2]}\n{LINES[1]}", "a.jsonl, line 2: .*not valid JSON"),
        ("a.jsonl", f"{LINES[0]}\n\n3", "a.jsonl, line 3: it holds no messages; it is 3"),
        ("a.jsonl", f'{{"task": 1}}\n{LINES[0]}', "a.jsonl, line 1: it holds no messages.*are 'task'"),
        ("a.jsonl", (LINES[0] + "\n").encode() * 500 + b'"\xe9"', "a.jsonl, line 501: it is not UTF-8"),
        ("a.json", [RECORDS[0], {"messages": "[{"}], "a.json, record 2: 'messages' must be a list"),
        ("a.json", {"messages": [CHAT[0], "hello"]}, "a.json, line 1: message 2 must be an object"),
        ("a.json", {"messages": [{"role": "critic"}]}, "message 1 has the role 'critic'"),
        ("a.json", "[" * 100_000, "a.json, line 1: .*limit of 200 levels"),
        ("a.json", "", "holds no episodes"),
        ("a.csv", table()[:-9], "a.csv, line 3: it is not valid CSV"),
        ("a.csv", "A title\n" + table(header="abc"), "line 2: .*must name the columns"),
        ("a.csv", "reward,reward,messages\n1,0,[]", "two columns are named 'reward'"),
        ("a.parquet", "not Parquet", "a.parquet: "),
    ],
    ids=lambda value: str(value)[:20],
)
def test_damage_is_named(write, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_transcripts(write(name, content))


def test_a_missing_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        read_transcripts(tmp_path / "absent")


def test_score_tables(write, tmp_path):
    assert is_score_table(write("a.csv", "task,episode,round,score,tokens,success\na,1,1,0.5,9,1"))
    for broken in ("task,round\n", "", "task,score".encode("utf-16")):
        assert is_score_table(write("b.CSV", broken))
    assert is_score_table(write("a.parquet", "not Parquet"))
    assert not is_score_table(write("c.csv", table(header=("task", "reward", "dialogue"))))
    assert not is_score_table(write("d.csv", 'task,messages\na,"[{'))
    assert not is_score_table(tmp_path)


def test_the_import_is_light():
    heavy = {"torch", "ray", "doomcut.envs", "pandas", "pyarrow"}
    code = f"import sys, doomcut.rollout.transcripts; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
