import re


def reward(messages: list[dict], task: dict) -> float:
    """1 if the last number of the answer is the right one. The reasoning is in `reasoning_content`."""
    return float(re.findall(r"\d+", messages[-1]["content"])[-1:] == [str(task["answer"])])
