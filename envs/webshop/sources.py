"""WebShop's original files: finding them, downloading them, and streaming their products."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from ..extras import from_extra
from .products import Product, read_product

with from_extra("webshop"):
    import ijson

DATA_SET = "YWZBrandon/webshop-data"
REVISION = "ce990fff5aee388db2706f07820c578ab68e0453"
HUMAN = "items_human_ins.json"
NOUNS = "title_nouns.json"
_LONGEST_ASIN = 10


def _names(full: bool) -> list[str]:
    suffix = "" if full else "_1000"
    return [f"items_shuffle{suffix}.json", f"items_ins_v2{suffix}.json"]


@dataclass(frozen=True)
class Sources:
    items: Path
    notes: Path
    human: Path | None
    nouns: Path | None

    @classmethod
    def find(cls, folder: Path, full: bool = False) -> Self:
        """Where the folder has both catalogues, the small one unless `full`."""
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder")
        names = _names(full or not (folder / _names(False)[0]).exists())
        missing = [name for name in names if not (folder / name).is_file()]
        if missing:
            raise ValueError(f"{folder} lacks WebShop's file {missing[0]}")
        human, nouns = (folder / name if (folder / name).is_file() else None for name in (HUMAN, NOUNS))
        return cls(folder / names[0], folder / names[1], human, nouns)

    @property
    def paths(self) -> list[Path]:
        return [path for path in vars(self).values() if path]

    def products(self) -> Iterator[Product]:
        """Yield the products in file order. What is looked up by ASIN is held as JSON, which is compact."""
        notes, human, nouns = (
            {asin: json.dumps(value) for asin, value in _stream(path, ijson.kvitems, "")} if path else {}
            for path in (self.notes, self.human, self.nouns)
        )
        seen = {"nan"}
        for number, item in enumerate(_stream(self.items, ijson.items, "item"), start=1):
            try:
                asin = item["asin"]
                if asin in seen or len(asin) > _LONGEST_ASIN:
                    continue
                seen.add(asin)
                yield read_product(
                    item,
                    json.loads(notes.get(asin, "{}")),
                    json.loads(human.get(asin, "[]")),
                    json.loads(nouns[asin]) if asin in nouns else title_nouns(item["name"]),
                )
            except (KeyError, TypeError, AttributeError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise ValueError(f"{self.items}: cannot read product {number}: {cause}") from None


def download(full: bool) -> Path:
    """The folder of the files in Hugging Face's cache."""
    from huggingface_hub import hf_hub_download

    try:
        paths = [
            hf_hub_download(DATA_SET, name, repo_type="dataset", revision=REVISION)
            for name in (*_names(full), HUMAN)
        ]
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot download {DATA_SET} ({cause}); pass a folder with its files") from None
    return Path(paths[0]).parent


def title_nouns(title: str) -> list[str]:
    return [token.text.lower() for token in _tagger()(title) if token.pos_ in ("NOUN", "PROPN")]


@cache
def _tagger() -> Any:
    try:
        import spacy  # pyright: ignore[reportMissingImports]

        return spacy.load("en_core_web_sm", exclude=["ner", "lemmatizer"])
    except (ImportError, OSError):
        raise ValueError(
            f"the reward needs the nouns of each title, and no {NOUNS} lists them all; to compute them, "
            "run `pip install spacy && python -m spacy download en_core_web_sm`"
        ) from None


def _stream(path: Path, reader: Callable[..., Iterator[Any]], prefix: str) -> Iterator[Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            blocks = ijson.from_iter(iter(lambda: file.read(2**16).encode(), b""))
            yield from reader(blocks, prefix, use_float=True)
    except (ijson.JSONError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is cut short, or is not JSON in UTF-8: {cause}") from None
