"""An ordinary verl task: a tool, a reward function and a data set. Nothing here knows of doomcut.

The agent follows a trail of pages to a code. Run this file to write train.parquet and test.parquet.
"""

import re
import zlib

import pandas as pd
from verl.tools.function_tool import function_tool

TRAILS, LENGTH = 2200, 4


def page(trail: int, step: int) -> str:
    return f"{zlib.crc32(f'{trail}/{step}'.encode()):08x}"


PAGES = {page(trail, step): (trail, step) for trail in range(TRAILS) for step in range(LENGTH)}


@function_tool
def read_page(name: str) -> str:
    """Read a page.

    Args:
        name: The page's name.
    """
    if name not in PAGES:
        return "Error: no such page."
    trail, step = PAGES[name]
    return (
        f"Go to page {page(trail, step + 1)}." if step + 1 < LENGTH else f"The code is {page(trail, LENGTH)}."
    )


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict) -> float:
    return float(re.findall(r"Answer: (\w+)", solution_str)[-1:] == [ground_truth])


def row(trail: int) -> dict:
    question = f"Find the code, and end with 'Answer: CODE'. Go to page {page(trail, 0)}."
    return {
        "prompt": [{"role": "user", "content": question}],
        "data_source": "pages",
        "reward_model": {"style": "rule", "ground_truth": page(trail, LENGTH)},
        "extra_info": {"index": trail},
    }


if __name__ == "__main__":
    pd.DataFrame(map(row, range(2000))).to_parquet("train.parquet")
    pd.DataFrame(map(row, range(2000, TRAILS))).to_parquet("test.parquet")
