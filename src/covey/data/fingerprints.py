"""Keep prompts that a run trains on out of its held-out score."""

import logging
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from covey.config.settings import Settings
from covey.data.examples import has_fallback_response
from covey.types import Example

# Whether two sets of examples are the same, or share prompts.


_SCALARS = (str, int, float, type(None))


def fingerprint(examples: Sequence[Example]) -> str:
    """A digest of the examples in order. Their file's name, place and encoding play no part."""
    digest = sha256()
    for example in examples:
        # `columns` covers that response, and saved runs' digests have None in its place.
        derived = example.response is not None and has_fallback_response(example)
        response = None if derived else example.response
        content = [example.messages, example.answer, response, example.columns]
        digest.update(ascii(_canonical(content)).encode())
    return digest.hexdigest()[:16]


def overlap(train: Sequence[Example], held_out: Sequence[Example]) -> int:
    """How many held-out prompts are trained on too, but for case, spacing and system messages."""
    asked = [question_key(example) for example in held_out]
    shared = set(asked).intersection(map(question_key, train)) if asked else set()
    return sum(question in shared for question in asked)


def question_key(example: Example) -> str:
    """A text that is the same for two rows that ask the same question."""
    turns = [message["content"] for message in example.messages if message["role"] != "system"]
    if turns and example.messages[-1]["role"] == "assistant":  # The start of the reply.
        turns.pop()
    if not turns:  # An environment writes the prompt, from the other columns.
        return ascii(_canonical(example.columns))
    return " ".join(" ".join(turns).casefold().split())


def _canonical(value: Any) -> Any:
    """The value in a form whose `repr` is the same in every process."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, (list, tuple)):
        return [_canonical(item) for item in value]
    if isinstance(value, (dict, Mapping)):
        return {str(key): _canonical(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        return sorted(repr(_canonical(item)) for item in value)
    if hasattr(value, "tolist"):
        return _canonical(value.tolist())
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


# Keep prompts that a run trains on out of its held-out score.


_logger = logging.getLogger("covey")


def without_trained(
    settings: Settings, trained: Sequence[Example], held_out: list[Example], *, quiet: bool = False
) -> list[Example]:
    """The held-out examples, less those that are in `trained`.

    Whoever names the training data, or a part of it, as `data.eval` wants its score, and gets it.
    """
    # In an environment, rows with one prompt can be different problems.
    key = question_key if settings.env is None else _whole_row
    shared = set(map(key, held_out)).intersection(map(key, trained))
    kept = [example for example in held_out if key(example) not in shared]
    if len(kept) == len(held_out):
        return held_out
    if not kept or _evaluates_on_training_source(settings):
        if not quiet:
            _logger.warning("data.eval is training data, so its reward is no held-out score.")
        return held_out
    if not quiet:
        _logger.warning(
            "%d of the %d prompts in data.eval are in data.train too, and are left out of the "
            "evaluation.",
            *(len(held_out) - len(kept), len(held_out)),
        )
    return kept


def _whole_row(example: Example) -> str:
    return fingerprint([example])


def _evaluates_on_training_source(settings: Settings) -> bool:
    train, held_out = settings.data.train, settings.data.eval
    # `==` on a DataFrame gives no truth value.
    return train is held_out or (isinstance(train, str) and train == str(held_out))
