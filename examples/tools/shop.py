"""Two tools and a reward. A parameter named `task` gets the episode's own copy of the task's row."""

PRICES = {"apple": 1, "bread": 3, "milk": 2}


def price(item: str) -> int:
    """Look up what an item costs."""
    return PRICES[item]


def buy(item: str, task: dict) -> str:
    """Buy one item. It cannot be given back."""
    if item not in PRICES:
        raise ValueError(f"the shop has no {item}")
    task.setdefault("bought", []).append(item)
    return f"You now have: {', '.join(task['bought'])}."


def reward(messages: list[dict], task: dict) -> float:
    return float(sorted(task.get("bought", [])) == sorted(task["wanted"]))
