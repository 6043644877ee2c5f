"""Writes the JSON file for a bug report, with secrets and the user's own data left out."""

import math
import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...calibration.files import write_json
from ...envs.masking import HIDDEN, is_secret_name, mask_secrets, mask_settings
from ...rollout import Config
from .lines import Result

FORMAT_VERSION = 1

_VARIABLES = re.compile(
    r"(CUDA|NVIDIA|NCCL|VLLM|TORCH\w*|PYTORCH|TRITON|OMP)_\w+|TMPDIR|CC|CXX|HF_HUB_OFFLINE"
)
"""Those that the file gives. All the others stay out."""
_QUERY = re.compile(r"(://[^\s?]{1,2000}\?)[^\s'\"]+")
"""A URL's query is the user's own data, even where it holds no secret."""


class Scrubber:
    """Hides the values of secret settings and variables wherever they turn up, and what looks like a key."""

    def __init__(self, config: Config) -> None:
        self._values = list(_secrets(config.model_dump(mode="json")))

    def text(self, text: str) -> str:
        return _QUERY.sub(rf"\1{HIDDEN}", mask_secrets(text, also=self._values))

    def tree(self, value: Any) -> Any:
        """Scrub nested values, and write infinities as text, since JSON has none."""
        if isinstance(value, Mapping):
            return {key: self.tree(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.tree, value))
        if isinstance(value, str):
            return re.sub(rf"{re.escape(str(Path.home()))}(?=/)", "~", self.text(value))
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_report(path: Path, config: Config, results: list[Result], finished: bool) -> None:
    settings = config.model_dump(mode="json", exclude={"wandb": True, "model": {"chat_template"}})
    settings["env"] = {"type": config.env.type}  # the rest is the user's tasks, prompts and servers
    content = {
        "format_version": FORMAT_VERSION,
        "finished": finished,
        "failed": [result.check for result in results if result.failed],
        "python": platform.python_version(),
        "platform": platform.platform(),
        "variables": {
            name: value for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)
        },
        "config": settings,
        "checks": [{**vars(result), "lines": [vars(line) for line in result.lines]} for result in results],
    }
    write_json(path, Scrubber(config).tree(mask_settings(content)))


def _secrets(value: Any, secret: bool = False) -> Iterator[str]:
    """Every string at or under a key with a secret's name."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _secrets(each, secret or is_secret_name(str(key)))
    elif isinstance(value, list):
        for each in value:
            yield from _secrets(each, secret)
    elif secret and isinstance(value, str):
        yield value
