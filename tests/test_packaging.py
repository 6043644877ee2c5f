import shutil
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes

import pytest
from packaging.requirements import Requirement

from support import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
FOLDERS = list(PROJECT["tool"]["setuptools"]["package-dir"].values())


def test_a_trainer_s_libraries_have_no_upper_bound():
    requirements = [Requirement(line) for line in PROJECT["project"]["dependencies"]]
    bounded = {each.name for each in requirements if any(part.operator != ">=" for part in each.specifier)}
    assert bounded == {"textcraft"}


@pytest.mark.parametrize(("project", "left_out"), [(".", set()), ("light", {"ray", "torch", "transformers"})])
def test_each_wheel_holds_every_source_file(tmp_path, project, left_out):
    for folder in FOLDERS:
        shutil.copytree(REPOSITORY / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {f"doomcut/{path.relative_to(tmp_path)}" for path in tmp_path.rglob("*") if path.is_file()}
    wanted = {name.replace("doomcut/api/", "doomcut/") for name in wanted}
    assert "doomcut/py.typed" in wanted
    (tmp_path / "light").mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE", "light/pyproject.toml", "light/setup.py"):
        shutil.copy(REPOSITORY / name, tmp_path / name)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path / project, check=True, capture_output=True)
    [wheel] = map(zipfile.ZipFile, (tmp_path / project).glob("dist/*.whl"))
    assert {name for name in wheel.namelist() if name.startswith("doomcut/")} == wanted

    [description] = (wheel.read(name) for name in wheel.namelist() if name.endswith("/METADATA"))
    needed = [
        line for line in message_from_bytes(description).get_all("Requires-Dist") if "extra" not in line
    ]
    everything = set(map(Requirement, PROJECT["project"]["dependencies"]))
    assert {each.name for each in everything - set(map(Requirement, needed))} == left_out
