"""An invented catalogue of any size, in WebShop's input format.

Its texts have the mean lengths of the 1,000 real products: 18 words a title, 79 a description and 4.6 bullets
of 26. So do its options, and 42% of its products have goals. Words follow Zipf's law over a million of them.
"""

import itertools
import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

_COMMONEST = "and the for to with of a in is your you 1 or this 2 it on 3 size are can 5 4 high be color"
_FILES = "items_shuffle.json", "items_ins_v2.json", "title_nouns.json"


def write_shop(folder: Path, count: int) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    words = _words(rng)
    with ExitStack() as stack:
        items, notes, nouns = (stack.enter_context((folder / name).open("w")) for name in _FILES)
        for number in range(count):
            item, note = _product(f"B{number:09d}", rng, words)
            items.write(f"{',' if number else '['}{json.dumps(item)}")
            for file, value in ((notes, note), (nouns, item["name"].split()[::2])):
                file.write(f'{"," if number else "{"}"{item["asin"]}":{json.dumps(value)}')
        for file, end in zip((items, notes, nouns), "]}}", strict=True):
            file.write(end)


def _words(rng: np.random.Generator) -> Iterator[str]:
    syllables = [consonant + vowel for consonant in "bcdfghjklmnpqrstvwxz" for vowel in "aeiou"]
    made_up = rng.permutation(list(map("".join, itertools.product(syllables, repeat=3))))
    vocabulary = np.array([*_COMMONEST.split(), *made_up.tolist()], dtype=object)
    chances = 1 / (np.arange(len(vocabulary)) + 2.7)
    blocks = (rng.choice(vocabulary, 2**22, p=chances / chances.sum()).tolist() for _ in itertools.count())
    return itertools.chain.from_iterable(blocks)


def _product(asin: str, rng: np.random.Generator, words: Iterator[str]) -> tuple[Any, Any]:
    def text(mean: float) -> str:
        return " ".join(itertools.islice(words, rng.geometric(1 / mean)))

    names = ("color", "size", "style")[: rng.choice(4, p=[0.55, 0.2, 0.23, 0.02])]
    attributes = [text(2) for _ in range(3)]
    item = {
        "asin": asin,
        "name": f"{text(6)} {text(6)}, {text(6)}",
        "full_description": text(79),
        "small_description": [text(26) for _ in range(rng.poisson(4.6))],
        "pricing": f"${rng.uniform(5, 200):.2f}",
        "images": [f"images/{asin}-{picture:030d}.jpg" for picture in range(8)],
        "query": text(2),
        "product_category": text(8),
        "customization_options": {
            name: [{"value": text(1.5)} for _ in range(rng.geometric(1 / 4.8))] for name in names
        },
    }
    instruction = f"Find me {item['query']} with {', '.join(attributes)}"
    wish = {"instruction": instruction, "instruction_attributes": attributes} if rng.random() < 0.42 else {}
    return item, {"attributes": attributes} | wish
