import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.invented_scores import as_frame, simulated_table
from doomcut.calibration import Cascade, calibrate, read_scores
from doomcut.rollout.transcripts import is_score_table

TABLE = simulated_table(np.random.default_rng(0), 150, rollouts=2)
FRAME = as_frame(TABLE)
HEADER = "task,episode,round,score,tokens,success\n"

SAVED = {
    "shuffled": lambda frame: frame.sample(frac=1, random_state=0).to_csv(index=False),
    "bom and crlf": lambda frame: "\ufeff" + frame.to_csv(index=False, lineterminator="\r\n"),
    "tabs": lambda frame: frame.to_csv(index=False, sep="\t"),
    "decimal commas": lambda frame: frame.to_csv(index=False, sep=";", decimal=","),
    "semicolons": lambda frame: frame.to_csv(index=False, sep=";"),
    "extra columns": lambda frame: frame.assign(note="a, b").iloc[:, ::-1].to_csv(),
    "capitals": lambda frame: frame.rename(columns=str.title).to_csv(index=False),
    "booleans": lambda frame: frame.assign(success=np.where(frame.success, "TRUE", "FALSE")).to_csv(
        index=False
    ),
    "floats": lambda frame: frame.astype(
        dict.fromkeys(["episode", "round", "tokens", "success"], float)
    ).to_csv(),
    "a sep line": lambda frame: "sep=;\r\n" + frame.to_csv(index=False, sep=";", decimal=","),
    "a title": lambda frame: 'Scores, by task; the 7" model\n"Draft\n,,,\n' + frame.to_csv(index=False),
    "a title and tabs": lambda frame: "# score\t\t\n\n" + frame.to_csv(index=False, sep="\t", quoting=1),
    "no last scores": lambda frame: without_last_scores(frame).to_csv(index=False),
    "NA for last scores": lambda frame: without_last_scores(frame).to_csv(index=False, na_rep="NA"),
    "blank lines": lambda frame: "\n" + frame.to_csv(index=False).replace("\n", "\n\n", 9) + ",,,,,\n",
}


def without_last_scores(frame):
    return frame.assign(score=frame.score.where(frame.duplicated(["task", "episode"], keep="last")))


def read(tmp_path, text):
    (tmp_path / "scores.csv").write_bytes(text.encode())
    return read_scores(tmp_path / "scores.csv")


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_cascade(tmp_path, form):
    clean = calibrate(read(tmp_path, FRAME.to_csv(index=False)))
    assert clean.rule is not None
    assert calibrate(read(tmp_path, SAVED[form](FRAME))) == clean
    assert is_score_table(tmp_path / "scores.csv")


@pytest.mark.parametrize(
    ("index", "drop"),
    [(["task", "episode"], True), (["task", "episode", "round"], True), ("task", True), ("task", False)],
)
def test_parquet_with_an_index_and_no_last_scores(tmp_path, index, drop):
    FRAME.sample(frac=1, random_state=0).to_parquet(tmp_path / "plain.parquet")
    without_last_scores(FRAME).set_index(index, drop=drop).to_parquet(path := tmp_path / "scores.parquet")
    assert is_score_table(path)
    assert calibrate(read_scores(path)) == calibrate(read_scores(tmp_path / "plain.parquet"))


def test_oversized_input_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2 * 10**9)
    for reader in (read_scores, Cascade.load):
        with pytest.raises(ValueError, match="has 2,000,000,000 bytes"):
            reader(tmp_path / "huge")
    rows = "".join(f"a,0,{number},.5,3,1\nb,{number},1,.5,3,1\n" for number in range(1, 10_002))
    with pytest.raises(ValueError, match="row 20002: an episode of 10,001 turns among 10,002"):
        read(tmp_path, HEADER + rows)


def test_parquet_and_units(tmp_path):
    FRAME.assign(unit=FRAME.task.str[-1], success=FRAME.success == 1).to_parquet(tmp_path / "scores.parquet")
    table = read_scores(tmp_path / "scores.parquet")
    assert (len(table), len(set(table.task)), len(set(table.unit))) == (300, 150, 10)
    assert (table.tokens.sum(), table.success.sum()) == (TABLE.tokens.sum(), TABLE.success.sum())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,1,1,.5,3,1\n\na,1,3,.5,3,1", "row 4: round '3' comes after a missing turn"),
        (HEADER + "a,1,1,.5,3,1\na,1,1,.5,3,1", "row 3: round '1' appears twice"),
        (HEADER + "a,1,1,.5,3,1\na,1,2,.5,3,0", "row 3: success '0' contradicts"),
        (HEADER + "a,1,1,NaN,3,1\na,1,2,.5,3,1", "row 2: score 'NaN' is not a finite number; only a last"),
        (HEADER + "a,1,1,high,3,1", "row 2: score 'high' is not a finite number"),
        (f"sep=,\nTitle\n\n{HEADER}a,1,0,.5,3,1", "row 5: round '0'"),
        (f"Title\n{HEADER}a,1,1,.5,3,1\na,1,2,0,5,3,1", "row 4: it has 7 cells, and the header 6"),
        (f'Title\n{HEADER}a,1,1,.5,3,1\n"a,1,2,.5,3,1', "row 4: a quotation mark is never closed"),
        (HEADER + "a,1,0,.5,3,1", "row 2: round '0' is not a whole number from 1"),
        (HEADER + "a,1,1,.5,-3,1", "row 2: tokens '-3'"),
        (HEADER + "a,1,1,.5,2.000,1", "row 2: tokens '2.000' is ambiguous"),
        (HEADER + "a,1,1,.5,3,0.5", "row 2: success '0.5'"),
        (HEADER + ",1,1,.5,3,1", "row 2: task '' is empty"),
        (HEADER + "a,1,1,.5", "row 2: tokens ''"),
        (HEADER, "no rows"),
        ("task,episode,round,score\na,1,1,.5", "no column named tokens, success"),
        ("", "the first row must name the columns"),
    ],
)
def test_a_wrong_table_is_refused_by_row(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("method", ["expected", "paper"])
def test_a_saved_cascade_is_the_same_cascade(tmp_path, method):
    cascade = calibrate(TABLE, 0.8, method)
    cascade.save(tmp_path / "new" / "cascade.json")
    assert Cascade.load(tmp_path / "new" / "cascade.json").replay(TABLE) == cascade.replay(TABLE)
    assert cascade.replay(TABLE).aborted > 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "is damaged"),
        (lambda text: "[]", "is not a cascade"),
        (lambda text: text.replace('"log_round",', ""), "weights do not match"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 99}), "format version 99"),
    ],
)
def test_a_damaged_or_newer_cascade_is_refused(tmp_path, damage, message):
    (tmp_path / "cascade.json").write_text(damage(calibrate(TABLE).model_dump_json()))
    with pytest.raises(ValueError, match=message):
        Cascade.load(tmp_path / "cascade.json")


@pytest.mark.parametrize(
    ("package", "banned"),
    [
        ("calibration", "torch ray doomcut.envs doomcut.probes doomcut.rollout"),
        ("envs", "torch ray doomcut.calibration doomcut.probes doomcut.rollout"),
        ("probes.fit_combined", "torch ray doomcut.calibration doomcut.envs doomcut.rollout"),
        ("rollout", "torch ray"),
    ],
)
def test_what_each_package_must_not_import(package, banned):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, doomcut.{package}; print(*sys.modules)"], text=True
    )
    assert not set(banned.split()) & set(loaded.split())
