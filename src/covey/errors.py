"""The errors that covey reports as a message with no traceback, and helpers to word them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in settings, data or the user's code. The message gives the place and the fix."""


class BadImage(InputError):
    """An image is missing, damaged or too large. The caller adds where the image came from."""


class RunError(RuntimeError):
    """A run cannot go on, for a known reason that is not the user's input."""


class PeerError(RunError):
    """A rank stopped because another rank failed. That rank's own error is the one to report."""


class CollectiveError(RunError):
    """A call to NCCL or gloo failed, so this rank can no longer reach the others."""


class BrokenWeights(RunError):
    """The model's probabilities are not finite, so its weights must not be checkpointed."""


def missing_extra(needed_by: str, extra: str) -> InputError:
    """The error that tells the user to install one of covey's optional dependencies."""
    return InputError(
        f'{needed_by} needs the {extra} extra: run pip install ".[{extra}]" in covey\'s folder.'
    )


@contextmanager
def prefixed_errors(prefix: str) -> Iterator[None]:
    """Put `prefix`, unless it is empty, before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}" if prefix else str(error)) from None


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for a mistyped name: the nearest known name, or else all the known names."""
    choices = sorted(known)
    if nearest := get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
