"""The guessing task: find a secret number among 5 to 7 consecutive numbers, over several turns."""

from collections.abc import Iterator
from typing import Any

from covey.rewards.answers import Quantity, final_number
from covey.rewards.builtin import gold_quantities
from covey.seeds import derive
from covey.types import Example, Message, Step

_RANGES = [(low, low + size - 1) for size in (5, 6, 7) for low in range(1, 22 - size)]
_HELD_OUT = 12


class GuessingEnv:
    """An environment whose secret is the row's `answer`. A wrong guess is told Higher or Lower."""

    def reset(self, example: Example) -> list[Message]:
        self._secret = gold_number(example).value
        return example.messages

    def step(self, completion_content: str) -> Step:
        guess = final_number(completion_content)
        if guess == self._secret:
            return Step(reward=1.0, done=True)
        hint = "Give a number" if guess is None else "Higher" if guess < self._secret else "Lower"
        return Step([{"role": "user", "content": hint}])


def gold_number(example: Example) -> Quantity:
    """The example's gold answer as a number. Raises `ValueError` if the answer is no number."""
    if not (golds := gold_quantities(example.answer)):
        raise ValueError(f"the row's answer, {example.answer!r}, is not a number")
    return golds[0]


def rows(split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the columns of each row of one split.

    Whole ranges are held out, with each of their secrets, so no held-out prompt is trained on.
    """
    ranges = sorted(_RANGES, key=lambda pair: derive("guessing", *pair))
    for low, high in ranges[:_HELD_OUT] if split == "test" else ranges[_HELD_OUT:]:
        for secret in range(low, high + 1):
            row = {
                "id": f"{low}-{high}:{secret}",
                "prompt": f"Guess my number from {low} to {high}",
                "answer": str(secret),
                "response": _binary_search(low, high, secret),
            }
            yield f"guessing:{split}, {secret} from {low} to {high}", row


def _binary_search(low: int, high: int, secret: int) -> list[str]:
    """The guesses of a binary search for the secret, which are never more than three."""
    guess = (low + high) // 2
    if guess == secret:
        return [str(guess)]
    rest = (guess + 1, high) if guess < secret else (low, guess - 1)
    return [str(guess), *_binary_search(*rest, secret)]
