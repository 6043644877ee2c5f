"""Brings the config and the conditions that an earlier release stored up to date."""

from typing import Any

_UNSET_IF_ABSENT = (
    "model.tokenizer",
    "model.chat_template",
    "model.renderer",
    "gate.every_tokens",
    "limits.generated_tokens",
)


def migrate_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `run.json`, without the settings that have been removed from its config.

    They chose only how a scorer was fitted and how a trainer ran, not how a collection's episodes ran.
    """
    config = dict(stored["config"])
    if "probes" in config:
        probes = dict(config["probes"])
        probes.pop("auditor", None)
        if probes.get("scorer") in ("probe", "both", "auditor"):
            probes["scorer"] = "auto"
        config["probes"] = probes
    if "training" in config:
        config["training"] = dict(config["training"])
        for name in ("estimator", "skip_tasks", "stop_successes"):
            config["training"].pop(name, None)
    return stored | {"config": config}


def migrate_conditions(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a run's or a cascade's conditions, with None for the settings that it was made without.

    Only the keys that are stored get compared, so setting one of these would otherwise go unnoticed.
    """
    if "model.name" not in stored:  # a cascade from logs or scores knows nothing of the model
        return stored
    return dict.fromkeys(_UNSET_IF_ABSENT) | stored
