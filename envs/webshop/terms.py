"""Text to search terms, as Lucene's English analyser gives them."""

import re

from ..extras import from_extra

with from_extra("webshop"):
    import regex
    import Stemmer

_STOP_WORDS = (
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these "
    "they this to was will with"
)
_STOPS = frozenset(_STOP_WORDS.split())
_EMOJI = r"\p{Extended_Pictographic}\u2600-\u2605\u2607-\u2612\u2614-\u2685\u2690-\u2705\u2763-\u2767"
_BREAK = regex.compile(r"(?wV1)\b")
_WORDY = regex.compile(rf"[\p{{L}}\p{{Nd}}{_EMOJI}]")
_POSSESSIVE = re.compile("['\N{RIGHT SINGLE QUOTATION MARK}]s$")
_MEASURED = r"[aeiouy][^aeiou]"
"""Porter's condition for most rules: a vowel and then a consonant come before the suffix."""


def terms_of(word: str) -> list[str]:
    """The terms in lower-case text. No term spans a space, so a caller may split there first, and cache."""
    pieces = (_POSSESSIVE.sub("", piece) for piece in _BREAK.split(word) if _WORDY.search(piece))
    return [_stem(piece) for piece in pieces if piece not in _STOPS]


def _stem(word: str) -> str:
    if len(word) <= 2:
        return word
    stemmer = Stemmer.Stemmer("porter", 0)  # cheap to make, and one must not be shared between threads
    stem = stemmer.stemWord(word)
    # Lucene has two rules that the published algorithm lacks.
    if stem.endswith("logi") and re.search(_MEASURED, stem[:-4]):
        return stem[:-1]
    if stem.endswith("bli") and re.search(_MEASURED, stem[:-3]):
        return stemmer.stemWord(stem[:-1] + "e")
    return stem
