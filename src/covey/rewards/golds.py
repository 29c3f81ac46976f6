"""Read a row's gold answer for the built-in rewards."""

from functools import lru_cache

from covey.replies import split_reply
from covey.rewards.answers import Quantity, final_quantity


def gold_texts(answer: object) -> list[str]:
    """The gold answer, or each one in a list, that holds content or a tool call."""
    members = answer if isinstance(answer, list) else [answer]
    texts = (str(member) for member in members if member is not None)
    return [t for t in texts if (parts := split_reply(t)).content.strip() or parts.tool_calls]


def accepted(answer: object) -> list[str]:
    """The content of each gold answer that has any, without its reasoning and tool calls."""
    contents = (split_reply(text).content for text in gold_texts(answer))
    return [content for content in contents if content.strip()]


def gold_quantities(answer: object) -> list[Quantity]:
    """The accepted answers that are one number each."""
    return [quantity for quantity in map(_quantity, accepted(answer)) if quantity is not None]


@lru_cache(maxsize=256)  # A group's replies share one gold answer.
def _quantity(gold: str) -> Quantity | None:
    return final_quantity(gold, is_gold=True)
