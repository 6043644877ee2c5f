"""Choosing WebShop goals. The sampling unit is the product, since many goals ask for the same one."""

import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from ..prompt import Prompt
from ..suite import Split, Suite, split_of
from .goals import GoalKind
from .prompts import PROMPTS, PromptName

if TYPE_CHECKING:
    from .catalogue import Catalogue
    from .env import WebShopEnv


class _Names(Sequence[str]):
    """The full catalogue has millions of goals, so their names are made when asked for."""

    def __init__(self, numbers: np.ndarray) -> None:
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._numbers[index]
        return _Names(chosen) if isinstance(index, slice) else f"webshop_{chosen}"


class WebShopSuite(Suite):
    type: Literal["webshop"] = Field(
        default="webshop", description="The built-in [WebShop](environments.md#webshop)."
    )
    data_dir: str | None = Field(
        default=None,
        description="A prepared catalogue, or the original files, which are then prepared into the cache on "
        "first use. By default, what `doomcut prepare webshop` put in the cache.",
    )
    goals: GoalKind = Field(
        default="synthetic", description="Which of WebShop's instructions to use: `synthetic` or `human`."
    )
    split: Split = Field(
        default="all",
        description="Which products' goals to run: `train`, `test` (about one in five) or `all`.",
    )
    tasks: tuple[str, ...] | None = Field(
        default=None, description="Goals by name, such as `webshop_6148`, in place of `env.split`."
    )
    attainable_only: bool = Field(
        default=False, description="Leave out the goals on which the perfect purchase scores under 1."
    )
    prompt: PromptName = Field(
        default="react",
        description="`react` asks for a thought and an action. `plain` asks for the bare action, for "
        "warm-started models.",
    )

    @field_validator("data_dir", mode="before")
    @classmethod
    def _absolute(cls, folder: object) -> object:
        return str(Path(folder).expanduser().resolve()) if isinstance(folder, str | Path) else folder

    @property
    def catalogue(self) -> "Catalogue":
        from .catalogue import open_catalogue

        return open_catalogue(self.data_dir)

    def make(self) -> "WebShopEnv":
        from .env import WebShopEnv

        return WebShopEnv(self.data_dir, self.goals)

    def task_names(self) -> Sequence[str]:
        return _Names(self._numbers())

    def task_units(self) -> np.ndarray:
        return self.catalogue.goal_rows(self.goals, self._numbers())

    def task_digest(self) -> str:
        return f"{zlib.crc32(np.sort(self._numbers()).tobytes()):08x}"

    def unit_of(self, task: str) -> str:
        number = np.array(self.catalogue.goal_number(self.goals, task))
        return bytes(self.catalogue.asins[self.catalogue.goal_rows(self.goals, number)]).decode()

    def build_prompt(self) -> Prompt:
        return PROMPTS[self.prompt].in_format(self.action_format)

    def rules(self) -> dict[str, Any]:
        settings = self.model_dump(include={"type", "goals", "success_reward"})
        return settings | {"data": self.catalogue.fingerprint}

    def kinds(self, tasks: Sequence[str]) -> dict[str, list[int]]:
        return {"attainable_only": [self.attainable_only]}

    def check_tasks(self, names: Sequence[str]) -> None:
        catalogue = self.catalogue
        for name in names:
            catalogue.goal_number(self.goals, name)

    def demonstrations(self, depths: Sequence[int]) -> Iterator[tuple[str, list[str]]]:
        """One goal of each train product that a search for its instruction shows on the first page."""
        from .env import PAGE_SIZE

        catalogue = self.catalogue
        numbers = _select(catalogue, self.goals, "train", None, False)
        rows, first = np.unique(catalogue.goal_rows(self.goals, numbers), return_index=True)
        for place in np.random.default_rng(0).permutation(len(rows)):
            number = int(numbers[first[place]])
            goal = catalogue.goal(self.goals, number)
            wish = goal.product.instruction if self.goals == "synthetic" else goal.wish
            query = str(wish).removeprefix("Find me ")
            if rows[place] in catalogue.search(query)[:PAGE_SIZE]:
                clicks = [goal.product.asin.lower(), *goal.values, "buy now"]
                yield f"webshop_{number}", [f"search[{query}]", *(f"click[{name}]" for name in clicks)]

    def _numbers(self) -> np.ndarray:
        return _select(self.catalogue, self.goals, self.split, self.tasks, self.attainable_only)


@lru_cache(maxsize=4)
def _select(
    catalogue: "Catalogue", kind: GoalKind, split: Split, tasks: tuple[str, ...] | None, attainable_only: bool
) -> np.ndarray:
    from .reward import attainable

    numbers = np.arange(catalogue.goal_count(kind))
    if tasks is not None:
        numbers = np.array([catalogue.goal_number(kind, task) for task in dict.fromkeys(tasks)], dtype=int)
    elif split != "all":
        inside = np.array([split_of(asin.decode()) == split for asin in catalogue.asins.tolist()])
        numbers = numbers[inside[catalogue.goal_rows(kind, numbers)]]
    if attainable_only:
        numbers = numbers[[attainable(catalogue.goal(kind, number)) for number in numbers.tolist()]]
    if not len(numbers):
        raise ValueError(f"these settings select none of the {kind} goals in {catalogue.folder}")
    return numbers
