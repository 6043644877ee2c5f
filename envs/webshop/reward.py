"""WebShop's graded reward for a purchase, oddities included."""

from collections.abc import Iterable

from ..extras import from_extra
from .goals import Goal, Option
from .products import Product

with from_extra("webshop"):
    from thefuzz.fuzz import token_set_ratio

_COLOUR_WORDS = (
    "alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown "
    "burgundy camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac "
    "copper coral cranberry cream crystal dark denim eggplant elephant espresso fuchsia gold granite "
    "grape graphite grass gray green grey heather indigo ivory ivy khaki lavender lemon leopard light "
    "lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom mustard natural navy "
    "nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire seashell "
    "silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut "
    "wheat white wine yellow "
)
_COLOURS = _COLOUR_WORDS.split()
_ALIKE = 85


def reward(goal: Goal, bought: Product, chosen: Iterable[str]) -> float:
    """Grade a purchase from 0 to 1. `chosen` are the values of the options that were clicked."""
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    hits = sum(
        _has_match(wanted, bought.attributes) or any(wanted in text for text in texts)
        for wanted in goal.attributes
    )
    values = list(map(_simplified, chosen))
    hits += sum(_has_match(_simplified(wanted), values) for wanted in goal.options)
    hits += bought.price <= goal.price_cap
    return _kind_factor(goal.product, bought) * (hits / (len(goal.attributes) + len(goal.options) + 1))


def attainable(goal: Goal) -> bool:
    """Whether the very product and options that it asks for score 1."""
    return reward(goal, goal.product, goal.values) == 1


def _has_match(wanted: str, offered: list[str]) -> bool:
    return any(token_set_ratio(text, wanted) > _ALIKE for text in offered)


def _simplified(option: Option) -> str:
    """Reduce an option to its first colour word. As in the original, a pair must equal the word."""
    return next((colour for colour in _COLOURS if colour in option), str(option))


def _kind_factor(wanted: Product, bought: Product) -> float:
    shared = len(set(wanted.nouns) & set(bought.nouns)) / len(wanted.nouns) if wanted.nouns else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    first, second = (
        {name.strip() for name in product.category.split("\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}")}
        for product in (wanted, bought)
    )
    return 1.0 if wanted.query == bought.query or len(first & second) >= 2 or shared > 0.2 else 0.5
