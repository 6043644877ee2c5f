"""`doomcut serve`. Imports are inside the command, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from .options import Recall, SuccessAt

SWITCH_SECONDS = 0.0002
"""How long a request waits for a thread that is saving the gate, at each read and write."""


def serve(
    upstream: Annotated[
        str,
        typer.Option(
            help="The URL of your model's endpoint, which speaks OpenAI's or Anthropic's API, with or "
            "without `/v1`. Its query is added to each request, and a user and password in it replace the "
            "client's `Authorization`."
        ),
    ],
    out: Annotated[
        Path, typer.Option(help="A folder for transcripts, metrics and the gate. Give it again to resume.")
    ],
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")
    ] = 8400,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but a loopback address needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(
            envvar="DOOMCUT_TOKEN",
            help="A secret that clients must send in the header `X-Doomcut-Token`. It is not passed on. "
            "Prefer the variable `DOOMCUT_TOKEN`, which `ps` does not show.",
        ),
    ] = None,
    abort: Annotated[
        bool, typer.Option("--abort", help="Stop flagged episodes. Without it, the gate only watches.")
    ] = False,
    cascade: Annotated[
        Path | None,
        typer.Option(
            help="A file from `doomcut calibrate`, or a saved gate, which can abort at once. It must not "
            "need hidden states or log-probabilities."
        ),
    ] = None,
    recall: Recall = None,
    success_at: SuccessAt = None,
    guarantee: Annotated[
        str | None,
        typer.Option(
            help="`anytime` (the default) keeps the recall so far above its target with high probability. "
            "`expected` only steers towards the target, and aborts sooner."
        ),
    ] = None,
    audit_probability: Annotated[
        float | None,
        typer.Option(
            help="The least chance that a flagged episode is audited: it runs on, to measure what aborts "
            "cost. Default: 0.1."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="The seed of the random draws for audits. Default: 0.")
    ] = None,
    gate: Annotated[
        list[str] | None,
        typer.Option(
            help="Another setting of `doomcut.Gate`, as `key=value`. May be repeated. Here `skip_below` is "
            "0 by default."
        ),
    ] = None,
    lost_after: Annotated[
        float,
        typer.Option(min=0.01, help="Idle seconds after which an episode without a reward is given up."),
    ] = 1800,
    memory: Annotated[
        float,
        typer.Option(
            min=0.001,
            help="GiB that open episodes and requests in flight may take. New episodes are refused at half.",
        ),
    ] = 4,
    wandb: Annotated[
        bool,
        typer.Option(
            help="Log to W&B as well as `metrics.jsonl`: online with a login, else offline. `WANDB_PROJECT` "
            "and W&B's other variables apply."
        ),
    ] = True,
) -> None:
    """Run a proxy in front of your model's endpoint, to record any agent's episodes and abort doomed ones.

    Its gate checks each episode between turns, and flags those that look doomed. By default it only watches
    (shadow mode), and `doomcut evaluate` can read its folder meanwhile. With `--abort` and no `--cascade`,
    it learns from the traffic, and aborts nothing until it has seen enough successes for the recall target
    to leave room. For rejection sampling, add `--gate aim=collection`.

    It stores messages, in files that only you can read, but never a request's API key or query string. It
    speaks plain HTTP, so put TLS in front of it on a network that you do not trust. It needs the extra
    `serve`.
    """
    from ...envs.extras import from_extra

    with from_extra("serve"):
        from ...rollout.proxy import running
    from ...rollout.config import WandbConfig
    from ...rollout.proxy.access import Access
    from ...rollout.proxy.upstream import Upstream

    settings: dict[str, Any] = {}
    for each in gate or ():
        name, equals, value = each.partition("=")
        if not equals:
            raise ValueError(f"--gate takes key=value, not {each!r}")
        if name == "mode":
            raise ValueError("--gate cannot set mode: --abort sets the mode")
        settings[name] = value
    named = {"recall": recall, "success_at": success_at, "guarantee": guarantee, "seed": seed}
    named |= {"audit_probability": audit_probability, "mode": "abort" if abort else "shadow"}
    settings |= {name: value for name, value in named.items() if value is not None}
    tracking = WandbConfig(mode="auto" if wandb else "disabled")
    options = running.Options(
        out=out,
        port=port,
        cascade=cascade,
        gate=settings,
        lost_after=lost_after,
        memory=memory,
        wandb=tracking,
    )
    del sys.argv[1:]  # W&B would store them, with the token and the upstream's credentials
    sys.setswitchinterval(SWITCH_SECONDS)
    running.serve(Upstream(upstream), Access(host, token), options)
