"""WebShop's prompts."""

from typing import Literal

from ..prompt import FORMAT, Prompt

PromptName = Literal["react", "plain"]

_RULES = """\
You are shopping on a website for a customer. Each page repeats the customer's instruction, and [SEP] \
separates the things on it. Buy the product that fits the instruction best, with one of these actions each \
turn:

search[WORDS]
    Searches the shop. A few words that describe the product work best.
click[NAME]
    Clicks something on the page: a product's code, an option such as a size or a colour, or a button.

Click every option that the instruction asks for before you click[Buy Now]; the page does not change when \
you do. Buying ends the task, and you get nothing unless you buy."""

PROMPTS: dict[PromptName, Prompt] = {
    "react": Prompt(f"{_RULES}\n\n{FORMAT}", "react"),
    "plain": Prompt(f"Search, open a product, choose its options and buy it. {FORMAT}", "bare"),
}
