"""`doomcut serve`. Imports are inside the command, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from .options import Recall

SWITCH_SECONDS = 0.0002
"""How long a request waits for a thread that is saving the gate, at each read and write."""


def serve(
    upstream: Annotated[str, typer.Option(help="The URL of an OpenAI-compatible endpoint.")],
    out: Annotated[Path, typer.Option(help="A folder for transcripts, metrics and the gate; reuse resumes.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8400,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(envvar="DOOMCUT_TOKEN", help="Clients must send it in the header X-Doomcut-Token."),
    ] = None,
    abort: Annotated[
        bool, typer.Option("--abort", help="Stop doomed episodes. Without it, the gate only watches.")
    ] = False,
    cascade: Annotated[
        Path | None, typer.Option(help="A calibrated cascade or a saved gate, in place of a new online one.")
    ] = None,
    recall: Recall = None,
    success_at: Annotated[float | None, typer.Option(help="The least reward that is a success.")] = None,
    guarantee: Annotated[str | None, typer.Option(help="`anytime`, or `expected` to abort sooner.")] = None,
    audit_probability: Annotated[
        float | None, typer.Option(help="The least chance that a flagged episode runs on.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Of the audits.")] = None,
    gate: Annotated[
        list[str] | None, typer.Option(help="Another setting of the gate, as key=value. May be repeated.")
    ] = None,
    lost_after: Annotated[
        float, typer.Option(min=0.01, help="Idle seconds after which an episode without a reward is lost.")
    ] = 1800,
    wandb: Annotated[bool, typer.Option(help="Log to W&B too: online with a login, else offline.")] = True,
) -> None:
    """Gate any agent's episodes, as a proxy in front of its model's endpoint."""
    from ...envs.extras import from_extra

    with from_extra("serve"):
        from ...rollout.proxy import running
    from ...rollout.config import WandbConfig
    from ...rollout.proxy.access import Access
    from ...rollout.proxy.upstream import Upstream

    settings: dict[str, Any] = {}
    for each in gate or ():
        name, equals, settings[name] = each.partition("=")
        if not equals:
            raise ValueError(f"--gate takes key=value, not {each!r}")
        if name in ("mode", "skip_tasks"):
            raise ValueError(f"--gate cannot set {name}: --abort sets the mode, and the proxy skips no task")
    named = {"recall": recall, "success_at": success_at, "guarantee": guarantee, "seed": seed}
    named |= {"audit_probability": audit_probability, "mode": "abort" if abort else "shadow"}
    settings |= {name: value for name, value in named.items() if value is not None}
    tracking = WandbConfig(mode="auto" if wandb else "disabled")
    options = running.Options(
        out=out, port=port, cascade=cascade, gate=settings, lost_after=lost_after, wandb=tracking
    )
    ends = Upstream(upstream), Access(host, token)
    del sys.argv[1:]  # W&B would store them, with the token and the upstream's credentials
    sys.setswitchinterval(SWITCH_SECONDS)
    running.serve(*ends, options)
