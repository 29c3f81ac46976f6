"""Read a row's gold answer for the built-in rewards."""

from functools import lru_cache

from covey.replies import split_reply
from covey.rewards.answers import Quantity, final_quantity


def accepted(answer: object) -> list[str]:
    """The gold answer, or each one in a list, without any reasoning. Blank ones are left out."""
    members = answer if isinstance(answer, list) else [answer]
    contents = (split_reply(str(member)).content for member in members if member is not None)
    return [content for content in contents if content.strip()]


def gold_quantities(answer: object) -> list[Quantity]:
    """The accepted answers that are one number each."""
    return [quantity for quantity in map(_quantity, accepted(answer)) if quantity is not None]


@lru_cache(maxsize=256)  # A group's replies share one gold answer.
def _quantity(gold: str) -> Quantity | None:
    return final_quantity(gold, is_gold=True)
