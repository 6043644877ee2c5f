"""BM25 with Lucene's arithmetic, over arrays that can be memory-mapped."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain

import numpy as np
from scipy.sparse import csr_array

from .terms import terms_of

K1 = 0.9
B = 0.4
HITS = 50
_CACHED_WORDS = 2**20
_EXACT_LENGTHS = 24
_BLOCK = 2**22


def _key(term: str) -> int:
    """Terms are stored as 64-bit hashes, which a binary search finds without loading a dictionary."""
    return int.from_bytes(hashlib.blake2b(term.encode(errors="replace"), digest_size=8).digest())


class IndexBuilder:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._terms = array("i")
        self._counts = array("H")
        self._ends = array("i", [0])
        self._lengths = array("i")

        @lru_cache(_CACHED_WORDS)
        def numbered(word: str) -> tuple[int, ...]:
            return tuple(self._numbers.setdefault(term, len(self._numbers)) for term in terms_of(word))

        self._numbered = numbered

    def add(self, text: str) -> None:
        counts = Counter(chain.from_iterable(map(self._numbered, text.lower().split(" "))))
        self._terms.extend(counts)
        self._counts.extend(counts.values())
        self._ends.append(len(self._terms))
        self._lengths.append(counts.total())

    def arrays(self) -> dict[str, np.ndarray]:
        """Return each term's documents, and its BM25 weight in each, before the term's rarity is applied."""
        lengths = np.asarray(self._lengths)
        parts = tuple(map(np.asarray, (self._counts, self._terms, self._ends)))
        postings = csr_array(parts, shape=(len(lengths), len(self._numbers))).tocsc()
        # Lucene keeps a document's length in one byte: four significant bits, above the exact lengths.
        excess = np.maximum(lengths - _EXACT_LENGTHS, 0)
        dropped = np.maximum(np.frexp(excess)[1] - 4, 0)
        rounded = lengths - excess + (excess >> dropped << dropped)
        damping = (K1 * (1 - B + B * rounded / max(lengths.mean(), 1e-9))).astype(np.float32)
        weights = postings.data.astype(np.float32)
        for start in range(0, len(weights), _BLOCK):
            block = slice(start, start + _BLOCK)
            weights[block] /= weights[block] + damping[postings.indices[block]]
        keys = np.fromiter(map(_key, self._numbers), np.uint64)
        order = np.argsort(keys)
        return {
            "term_keys": keys[order],
            "term_spans": np.column_stack([postings.indptr[:-1], postings.indptr[1:]])[order],
            "documents": postings.indices,
            "weights": weights,
        }


@lru_cache(2**14)
def _keys_of(word: str) -> tuple[int, ...]:
    return tuple(map(_key, terms_of(word)))


def search(index: Mapping[str, np.ndarray], names: np.ndarray, query: str) -> list[int]:
    """The best documents. Those with equal scores come in the order of their `names`."""
    repeats = Counter(chain.from_iterable(map(_keys_of, query.lower().split(" "))))
    keys = index["term_keys"]
    wanted = np.array(list(repeats), np.uint64)
    scores = np.zeros(len(names))
    for key, place in zip(repeats, keys.searchsorted(wanted).tolist(), strict=True):
        if place < len(keys) and int(keys[place]) == key:
            start, end = index["term_spans"][place].tolist()
            rarity = repeats[key] * np.log1p((len(names) - (end - start) + 0.5) / (end - start + 0.5))
            gains = np.multiply(index["weights"][start:end], rarity, dtype=np.float64)
            np.add.at(scores, index["documents"][start:end], gains)
    # The best of a sample bound the best of all from below, which spares sorting a million scores.
    sample = np.sort(scores[:: max(1, len(scores) // 2**14)])
    found = np.flatnonzero(scores >= max(sample[-min(HITS, len(sample))] * (1 - 1e-6), 1e-30))
    return found[np.lexsort((names[found], -scores[found].astype(np.float32)))[:HITS]].tolist()
