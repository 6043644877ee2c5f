import pytest

from doomcut.rollout.overrides import check_override


class Library:
    def step(self, batch, scale=1.0): ...

    async def run(self, task, *, on_trace=None): ...


def exact(self, batch, scale): ...
def first_ones(self, batch, *others, **options): ...
def too_few(self, batch): ...
def renamed(self, inputs, *others): ...
async def awaited(self, batch, scale): ...
async def by_keyword(*arguments, on_trace=None, **options): ...
async def by_another_keyword(*arguments, on_start=None, **options): ...


@pytest.mark.parametrize(
    ("name", "fitting", "unfitting"),
    [
        ("step", exact, too_few),
        ("step", first_ones, renamed),
        ("step", exact, awaited),
        ("run", by_keyword, by_another_keyword),
    ],
)
def test_an_override_must_match_the_parameters_that_it_names(name, fitting, unfitting):
    check_override(fitting, Library, name=name, tested="library 1.0")
    with pytest.raises(RuntimeError, match=rf"Library\.{name} has changed.*install library 1\.0"):
        check_override(unfitting, Library, name=name, tested="library 1.0")


def test_a_method_that_is_gone_is_named():
    with pytest.raises(RuntimeError, match=r"Library\.exact has changed"):
        check_override(exact, Library, tested="library 1.0")
