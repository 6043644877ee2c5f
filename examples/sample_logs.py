"""Prints an invented training dump of a support agent that calls tools, to try `doomcut evaluate` on.

It has 25 steps, each with 4 rollouts of 12 tasks. No model wrote them.
An agent that opens the wrong customer's account seldom notices, and goes on searching.
"""

import json
import random

rng = random.Random(0)


def exchange(tool: str, argument: str, answer: str) -> list[dict[str, object]]:
    call = {"id": "call", "type": "function", "function": {"name": tool, "arguments": argument}}
    usage = {"completion_tokens": rng.randint(40, 120)}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call], "usage": usage},
        {"role": "tool", "tool_call_id": "call", "content": answer},
    ]


def episode(ticket: int, skill: float, searches: int) -> dict[str, object]:
    messages: list[dict[str, object]] = [{"role": "user", "content": f"Refund the order in ticket {ticket}."}]
    messages += exchange("open_account", f'{{"ticket": {ticket}}}', "The account is open.")
    on_track = rng.random() < skill
    for page in range(searches if on_track else searches + rng.randint(1, 5)):
        found = rng.random() < (0.8 if on_track else 0.15)
        answer = "One order matches the ticket." if found else "These orders are from other shops."
        if rng.random() < 0.1:
            answer = "Error: the search timed out."
        messages += exchange("search_orders", f'{{"page": {page + 1}}}', answer)
    solved = rng.random() < (0.9 if on_track else 0.02)
    messages.append(
        {"role": "assistant", "content": "I have refunded it.", "usage": {"completion_tokens": 30}}
    )
    return {"task_id": f"ticket-{ticket}", "reward": float(solved), "messages": messages}


if __name__ == "__main__":
    for ticket in range(300):
        skill = rng.betavariate(1, 1)
        searches = rng.randint(2, 8)
        for _ in range(4):
            print(json.dumps({"step": 1 + ticket // 12} | episode(ticket, skill, searches)))
