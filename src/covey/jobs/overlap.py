"""Keep prompts that a run trains on out of its held-out score."""

import logging
from collections.abc import Sequence

from covey.config.settings import Settings
from covey.data.identity import fingerprint, question_key
from covey.types import Example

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
