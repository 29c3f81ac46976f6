"""The rows of the guessing game: a secret among 5 to 7 numbers in a row, from 1 to 20."""

from collections.abc import Iterator

from covey.data.rows import Row
from covey.seeds import derive

_RANGES = [(low, low + size - 1) for size in (5, 6, 7) for low in range(1, 22 - size)]
_HELD_OUT = 12


def rows(split: str) -> Iterator[Row]:
    """Whole ranges are held out, with each of their secrets, so no held-out prompt is trained."""
    ranges = sorted(_RANGES, key=lambda pair: derive("guessing", *pair))
    for low, high in ranges[:_HELD_OUT] if split == "test" else ranges[_HELD_OUT:]:
        for secret in range(low, high + 1):
            yield Row(
                f"guessing:{split}, {secret} from {low} to {high}",
                {
                    "id": f"{low}-{high}:{secret}",
                    "prompt": f"Guess my number from {low} to {high}",
                    "answer": str(secret),
                    "response": _halving(low, high, secret),
                },
            )


def _halving(low: int, high: int, secret: int) -> list[str]:
    """The best guesses, which are never more than three."""
    guess = (low + high) // 2
    if guess == secret:
        return [str(guess)]
    rest = (guess + 1, high) if guess < secret else (low, guess - 1)
    return [str(guess), *_halving(*rest, secret)]
