"""Reads the traces that verifiers 0.4 and prime-rl save, in which the messages form a graph."""

from typing import Any

from .fields import Record, as_list, as_reward

CORRECTION = "doomcut"
"""The reward by which a gate takes a trace's total to its corrected reward."""


def is_episode(value: dict[str, Any]) -> bool:
    return isinstance(value.get("traces"), list) and isinstance(value.get("task"), dict)


def is_trace(record: Record) -> bool:
    return isinstance(record.get("nodes"), list) and isinstance(record.get("task"), dict)


def traces_of(episode: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a record for each trace of the policy. Those of judges and simulated users are left out."""
    if not all(isinstance(trace, dict) for trace in episode["traces"]):
        raise ValueError("each of the 'traces' must be an object")
    trained = [trace for trace in episode["traces"] if Record(trace).get("agent.trainable") is not False]
    shared = {name: value for name, value in episode.items() if name != "traces"}
    # An episode that failed before its first trace still counts as an error.
    traces = trained or episode["traces"] or [{"nodes": []}]
    return [
        shared | trace | {"ok": episode.get("ok") is not False and trace.get("ok") is not False}
        for trace in traces
    ]


def messages_of(trace: Record) -> tuple[list[Any], int]:
    """Return the messages, and how many of them are the prompt.

    As for the live gate, every sampled message is a turn, on whichever branch it lies. Before it comes what
    its request held after the last reply, so a history that was sent again in another form counts once.
    """
    nodes = [Record(node if isinstance(node, dict) else {}) for node in trace.get("nodes")]
    calls = [Record(call) for call in as_list(trace.get("calls") or [], "calls") if isinstance(call, dict)]
    tokens = {str(call.get("node")): call.get("usage.completion_tokens") for call in calls}
    messages = []
    prompt = None
    taken: set[int] = set()
    for index, node in enumerate(nodes):
        is_last = index == len(nodes) - 1
        if not (node.get("sampled") or is_last):
            continue
        before = []
        place = _parent(nodes, index) if node.get("sampled") else index
        while place is not None and place not in taken:
            if prompt is not None and nodes[place].get("message.role") == "assistant":
                break
            taken.add(place)
            before.append(nodes[place].get("message"))
            place = _parent(nodes, place)
        messages += reversed(before)
        prompt = len(messages) if prompt is None else prompt
        if node.get("sampled"):
            taken.add(index)
            messages.append(_reply(node, tokens.get(str(index))))
    return messages, prompt or 0


def _parent(nodes: list[Record], index: int) -> int | None:
    parent = nodes[index].get("parent")
    if parent is not None and not (isinstance(parent, int) and 0 <= parent < index):
        raise ValueError(f"node {index} has the parent {parent!r:.30}, which is no earlier node")
    return parent


def _reply(node: Record, tokens: Any) -> Any:
    message = node.get("message")
    if tokens is None:
        tokens = as_list(node.get("mask") or [], "mask").count(True) or None
    if tokens is None or not isinstance(message, dict):
        return message
    return message | {"usage": {"completion_tokens": tokens}}


def rewards_of(trace: Record) -> dict[str, float | None]:
    """Return each reward times its weight, without the gate's correction. One that never ran is None."""
    rewards = trace.get("rewards")
    terms = {}
    for name, reward in rewards.items() if isinstance(rewards, dict) else ():
        fields = reward if isinstance(reward, dict) else {"score": reward}
        score = as_reward(fields.get("score"), f"rewards.{name}.score")
        weight = as_reward(fields.get("weight", 1), f"rewards.{name}.weight")
        if name != CORRECTION:
            terms[name] = None if score is None or weight is None else score * weight
    return terms
