"""doomcut without the libraries that only its collector needs: `pip install ./light`.

pip has no way to leave a dependency out, so this builds the same files under a shorter list. The name is the
same too, so that a later `pip install .` replaces it.
"""

import tomllib
from pathlib import Path

from setuptools import setup

LEFT_OUT = ("ray>", "torch>", "transformers>")

whole = tomllib.loads(Path("../pyproject.toml").read_text(encoding="utf-8"))
project, layout = whole["project"], whole["tool"]["setuptools"]
folders = {package: Path("..", folder) for package, folder in layout["package-dir"].items()}

setup(
    name=project["name"],
    version=project["version"] + "+light",
    description=project["description"],
    license_expression=project["license"],
    python_requires=project["requires-python"],
    install_requires=[each for each in project["dependencies"] if not each.startswith(LEFT_OUT)],
    extras_require={
        extra: project["optional-dependencies"][extra] for extra in ("inspect", "serve", "trl", "verifiers")
    },
    entry_points={"console_scripts": [f"{name} = {target}" for name, target in project["scripts"].items()]},
    packages=[
        ".".join([package, *marker.parent.relative_to(folder).parts])
        for package, folder in folders.items()
        for marker in folder.rglob("__init__.py")
    ],
    package_dir={package: folder.as_posix() for package, folder in folders.items()},
    package_data=layout["package-data"],
)
