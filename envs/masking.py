"""Hides keys and passwords in text that goes to a model, into a record or into a file that people share.

No pattern here scans the same stretch of text twice, so the time is linear in the length of the text.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

HIDDEN = "<hidden>"

_SHORTEST_KNOWN_VALUE = 6
"""A shorter value, such as the `EMPTY` that local servers get for a key, would also match ordinary words."""
_SHORTEST_KEY = 16
"""A shorter value without a digit, such as the password `postgres`, may be a word that a task needs."""
_LEAST_PIN = 1000
"""Under a name such as `password_attempts`, a smaller number is a count."""

_FAILURE = re.compile(
    r"error|exception|fail|traceback|unauthori[sz]ed|forbidden|\b[45]\d\d\b"
    r"|could(?: not|n't)|unable to|timed? ?out|retries|refused|denied",
    re.IGNORECASE,
)
_FAILURE_WITHIN = 200
_URL_OR_BEARER = re.compile(r"""(?:://|\?(?=[\w-]{1,100}+=)|\bBearer )[^\s"']*+""")

# These three read a name in snake case.
_SECRET_NAME = re.compile(
    r"secret(?!ar)|passw|passphrase|credential|cookie|authorization"
    r"|(?:api|access|account|app|private|subscription)_?key|(?:api|access|auth)token"
    r"|_(?:token|auth|pass|pwd|pat)(?:_|$)"
)
_DOUBTFUL_NAME = re.compile(r"(?:^|_)(?:keys?|token|auth|pwd|pass)(?:_|$)")
"""Such names often hold no secret, as in `key=len` or `Unexpected token: }`, so the value decides."""
_ABOUT_A_SECRET = re.compile(
    r"_(?:count|dir|error|exception|file|ids?|len|length|limit|mode|name|path|sock|rate|type|url|usage)$"
    r"|(?:^|_)(?:bos|eos|pad|unk|max|per)_token"
)

_NAME = re.compile(r"[\w-]{1,100}")
_FIELD = re.compile(r"[a-z]{1,15}+(?:[_./][a-z]{1,15}+)*+")
_SPECIAL_TOKEN = re.compile(r"<[/|]?[A-Za-z_]+\|?>|\[[A-Z_]+\]")

_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-.]")
_SECRET_PARAMETERS = {"appid", "auth", "key", "pass", "pwd", "sig", "signature", "token", "x_amz_signature"}
"""In a URL's query, these hold a secret whatever the value looks like."""

# A name and what parts it from a value: `a=`, `"a": `, the pair `('a', ` or the option `--a `.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{1,100}+)
    (?: (?:\\{0,3}["'])? \]? [ ]{0,20}+ (?P<sign>=>|:=|=(?!=)|:(?!:)) | (?P<pair>["'],) | (?=[ ]) )
    [ \t]{0,20}+ (?:b(?=["']))? (?P<quote>\\{0,3}["'])?""",
    re.VERBOSE,
)
_SCHEME = re.compile(r"(?:bearer|basic|token|bot|api-?key|key) ", re.IGNORECASE)
_BARE_VALUE = re.compile(r"""[^\s"'\\]*+""")
_QUERY_VALUE = re.compile(r"""[^\s"'\\&#)]*+""")
_REST_OF_LINE = re.compile(r"""[^\r\n"'\\]*+""")
_QUOTED_VALUE = {
    "'": re.compile(r"(?:[^'\\\n]|\\.)*+"),
    '"': re.compile(r'(?:[^"\\\n]|\\.)*+'),
}
_NO_VALUE = re.compile(
    rf"|{HIDDEN}|none|null|true|false|str|\*+|\.\.\.|[\[{{]|\$\{{?[A-Z_]+\}}?", re.IGNORECASE
)

_KEY_SHAPES = (
    r"sk-[\w-]{16,}",  # OpenAI, Anthropic and their imitators
    r"(?:hf|gsk|r8|npm|gh[oprsu]|[rs]k_live|[rs]k_test)_[A-Za-z0-9]{16,}",
    r"(?:github_pat_|wandb_v1_|glpat-|xox[abeprs]-|xai-|tvly-|pplx-|nvapi-|pypi-|ya29\.)[\w-]{16,}",
    r"(?:csk-|pcsk_|whsec_|dop_v1_|lsv2_[a-z]{2}_|e2b_|shpat_|tgp_v1_|jina_|GOCSPX-)[\w-]{28,}",
    r"A[KS]IA[A-Z0-9]{16,}",  # AWS
    r"AIza[\w-]{30,}",  # Google
    r"eyJ[\w-]{12,}+(?:\.[\w-]++){0,2}",  # a JSON web token
)
# A key may follow the letter or digit that ends an escape: JSON's `\n`, a terminal's colour or a URL's `%20`.
_KEY_START = r"(?<![A-Za-z0-9])|(?<=\\[nrt]|\dm|\[[mK])|(?<=%20)"
_KEY = re.compile(rf"(?:{_KEY_START})(?:{'|'.join(_KEY_SHAPES)})")

# Prose, tables, markup and code have too many ways to give a value, so here its look decides.
_RANDOM_AFTER_NAME = re.compile(
    r"""( (?:keys?|token|secret|password|passwd|auth|jwt|login)
      (?: (?:\x1b|\\u001b)\[[\d;]{0,20}[mK] | \\[nt] | &quot; | %(?:20|3D)
        | (?:is|provided|value|str|string|secretstr)\b | [frb](?=["']) | [\s"'`*|:=?,>(\[\\] ){1,40}+ )
    (?=[\w+/-]{0,60}\d[a-z]) [a-z\d][\w+/=-]{19,}+ (?:\.[\w+/=-]++)*+""",
    re.VERBOSE | re.IGNORECASE,
)

# Each keeps its first group, and hides the rest.
_SECRET_PLACES = [
    re.compile(pattern)
    for pattern in (
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----)(?:[^-]|-(?!----))*+",
        r"""(://)[^/\s"]+(?=@)""",  # a URL's user and password
        r"""((?:[ '"]-u|--user)(?: |=|['"], )['"]?[\w.@-]{1,100}+:)[^\s'"]++""",  # curl's
        r"\b((?i:bearer|basic) )(?![A-Za-z][a-z-]*+(?![\w~+/=]|\.\w))[\w.~+/=-]{8,}+",
        r"(\bmachine \S{1,100}+\s++login \S{1,100}+\s++password )\S++",  # .netrc
        r"(<(?i:password|secret)>)[^<\s]++(?=</)",
        r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)[\w/-]++",
        r"(/bot)\d{6,12}:[\w-]{30,}+",  # Telegram
    )
]


def mask_secrets(text: str, also: Iterable[str] = ()) -> str:
    """Return the text with each secret replaced by `<hidden>`.

    That covers keys and passwords in URLs, headers, assignments and command lines, keys of well-known shapes,
    the values of this process's secret environment variables, and the values in `also`. Mask a text before
    shortening it, since half a key may not be recognised.
    """
    for value in _spellings([*also, *_secret_variables()]):
        text = text.replace(value, HIDDEN)
    return _mask_by_form(text)


def mask_observation(text: str) -> str:
    """Hide only what cannot be part of a task, since an agent may have to read a password or use a token.

    That is the keys in this process's environment variables, and a failure's URL keys and bearer tokens.
    """
    text = _mask_variables(text)
    if _FAILURE.search(text[:_FAILURE_WITHIN]):
        return _URL_OR_BEARER.sub(lambda found: _mask_by_form(found[0]), text)
    return text


def mask_settings(value: Any, name: str = "") -> Any:
    """Return nested settings with each text masked, or hidden whole if it is at or under a secret's name.

    A name may be dotted. A change to what is hidden goes unnoticed, so what is plainly no secret is kept.
    """
    if isinstance(value, Mapping):
        return {key: mask_settings(each, f"{name}.{key}") for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [mask_settings(each, _name_in_list(value, index, name)) for index, each in enumerate(value)]
    if isinstance(value, str):
        return HIDDEN if _holds_secret(name, value) else _mask_by_form(_mask_variables(value))
    is_password = type(value) is int and "passw" in name.lower() and value >= _LEAST_PIN
    return HIDDEN if is_password else value


def _name_in_list(values: Sequence[Any], index: int, name: str) -> str:
    """A value may follow its own name, as in a header's pair or after `--api-key`."""
    before = values[index - 1] if index else None
    if isinstance(before, str) and _NAME.fullmatch(before) and (len(values) == 2 or before.startswith("--")):
        return f"{name}.{before}" if is_secret_name(before) else name
    return name


def _holds_secret(name: str, value: str) -> bool:
    steps = name.split(".")
    if not value or _SPECIAL_TOKEN.fullmatch(value) or _ABOUT_A_SECRET.search(f"_{_snake_case(steps[-1])}"):
        return False
    names_a_field = _FIELD.fullmatch(value) and not is_secret_name(value)
    for step in filter(is_secret_name, steps):
        is_lookup = _snake_case(step).endswith(("_key", "_keys")) and not _names(step, _SECRET_NAME)
        if not (is_lookup and names_a_field):  # as in `reward_key: score`
            return True
    return False


def is_secret_name(name: str) -> bool:
    """Return whether a setting or an environment variable of this name is likely to hold a secret."""
    return _names(name, _SECRET_NAME) or _names(name, _DOUBTFUL_NAME)


@lru_cache(maxsize=4096)
def _names(name: str, pattern: re.Pattern[str]) -> bool:
    if name == "PWD":  # the shell's working directory
        return False
    words = _snake_case(name)
    return bool(pattern.search(words)) and not _ABOUT_A_SECRET.search(words)


def _snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower().strip("_")


def _secret_variables() -> Iterator[str]:
    for name in list(os.environ):
        if is_secret_name(name):
            value = os.environ.get(name, "").strip()
            # Such a variable may hold a limit, or the path of the file with the secret.
            if not (value.isdigit() or os.path.exists(value)):
                yield value


def _mask_variables(text: str) -> str:
    """Hide the values of secret environment variables, except those that may be ordinary words."""
    keys = [value for value in _secret_variables() if len(value) >= _SHORTEST_KEY or _looks_random(value)]
    for value in _spellings(keys):
        text = text.replace(value, HIDDEN)
    return text


def _spellings(values: list[str]) -> list[str]:
    """Return the values as they are and as in a URL. One may contain another, so long ones lead."""
    spellings = set()
    for value in values:
        if len(value) >= _SHORTEST_KNOWN_VALUE:
            raw = value.encode(errors="replace")
            spellings |= {value, quote(raw), quote_plus(raw)}
    return sorted(spellings, key=len, reverse=True)


def _mask_by_form(text: str) -> str:
    for pattern in _SECRET_PLACES:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    text = _KEY.sub(_mask_key, text)
    text = _RANDOM_AFTER_NAME.sub(rf"\1{HIDDEN}", text)
    return _mask_assignments(text)


def _mask_key(match: re.Match[str]) -> str:
    # A name such as `sk-learn-compatible-model` has no capital and no digit.
    return HIDDEN if re.search(r"[A-Z0-9]", match[0][3:]) else match[0]


def _mask_assignments(text: str) -> str:
    pieces = []
    copied = 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() < copied:
            continue
        span = _secret_span(text, assignment)
        if span:
            pieces += [text[copied : span[0]], HIDDEN]
            copied = span[1]
    return "".join([*pieces, text[copied:]])


def _secret_span(text: str, assignment: re.Match[str]) -> tuple[int, int] | None:
    """Return where the value that follows a name starts and ends, if it is a secret."""
    name = assignment["name"]
    before = text[max(assignment.start() - 5, 0) : assignment.start()]
    in_query = assignment["sign"] == "=" and before.endswith(("?", "&", "&amp;"))
    if not (is_secret_name(name) or (in_query and _snake_case(name) in _SECRET_PARAMETERS)):
        return None
    is_pair = assignment["pair"] and assignment["quote"] and before.endswith(("('", '("', "(b'"))
    if not (assignment["sign"] or is_pair or name.startswith("--")):
        return None

    scheme = _SCHEME.match(text, assignment.end())
    start = scheme.end() if scheme else assignment.end()
    quote_mark = assignment["quote"]
    if quote_mark:
        # An escaped quote opens a value inside JSON text, which ends at the next backslash.
        pattern = _QUOTED_VALUE.get(quote_mark, _REST_OF_LINE)
    elif in_query:
        pattern = _QUERY_VALUE
    elif name.lower().endswith("cookie"):
        pattern = _REST_OF_LINE
    else:
        pattern = _BARE_VALUE
    found = pattern.match(text, start)
    assert found, "each pattern matches an empty value too"
    value = found[0] if quote_mark else found[0].rstrip(",;:)}")
    end = start + len(value)

    if _NO_VALUE.fullmatch(value):
        return None
    if len(value) >= 20:  # accepted unread, which keeps the time linear
        return start, end
    is_prose = assignment["sign"] == ":" and not quote_mark and value.isalpha() and text[end : end + 1] == " "
    if is_prose and not scheme:  # as in "Wrong password: try again"
        return None
    is_variable = name[1:].isupper()  # the first letter may be that of `\n`
    certain = in_query or scheme or is_variable or name.startswith("--") or _names(name, _SECRET_NAME)
    return (start, end) if certain or _looks_random(value) else None


def _looks_random(value: str) -> bool:
    return len(value) >= 8 and any(map(str.isdigit, value)) and any(map(str.isalpha, value))
