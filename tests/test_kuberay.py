"""The image for KubeRay, against what the installed Ray says that its Jobs API needs."""

import re
from importlib.metadata import requires

from packaging.requirements import Requirement

from support import REPOSITORY


def test_the_image_can_start_rays_dashboard():
    image = (REPOSITORY / "examples" / "kuberay.Dockerfile").read_text()
    [extra] = re.findall(r'^RUN pip install .*"ray\[(\w+)\]"', image, re.MULTILINE)
    needs = [Requirement(line) for line in requires("ray")]
    added = {each.name for each in needs if each.marker and each.marker.evaluate({"extra": extra})}
    assert {"aiohttp", "grpcio"} <= added
    assert "kuberay.Dockerfile" in (REPOSITORY / "docs" / "collector.md").read_text()
