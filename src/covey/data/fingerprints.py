"""Compare examples: a digest that a resumed run checks, and the overlap of train and test data."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any

from covey.config.sections import MAIN_SET
from covey.config.settings import Settings
from covey.data.examples import has_fallback_response
from covey.errors import InputError
from covey.images import Image, images_in, text_of
from covey.seeds import derive
from covey.types import Example

_SCALARS = (str, int, float, type(None))
_logger = logging.getLogger("covey")


def fingerprint(examples: Sequence[Example]) -> str:
    """A digest of the examples in order. Their file's name, place and encoding play no part.

    An image counts by its content. Run folders store this digest, so it must never change for the
    same data.
    """
    digest = sha256()
    for example in examples:
        # Saved runs' digests have None for a fallback response, which `columns` covers anyway.
        derived = example.response is not None and has_fallback_response(example)
        response = None if derived else example.response
        content = [example.messages, example.answer, response, example.columns]
        digest.update(ascii(_canonical(content)).encode())
    return digest.hexdigest()[:16]


def overlap(train: Sequence[Example], held_out: Sequence[Example]) -> int:
    """Count the held-out prompts that are also trained on, as `question_key` compares them."""
    asked = [question_key(example) for example in held_out]
    shared = set(asked).intersection(map(question_key, train)) if asked else set()
    return sum(question in shared for question in asked)


def question_key(example: Example) -> str:
    """Identifies a question with its images, ignoring case, spacing and system messages."""
    turns = [message["content"] for message in example.messages if message["role"] != "system"]
    if turns and example.messages[-1]["role"] == "assistant":  # The start of the reply.
        turns.pop()
    if not turns:  # An environment writes the prompt, from the other columns.
        return ascii(_canonical(example.columns))
    text = " ".join(" ".join(map(text_of, turns)).casefold().split())
    return "\n".join([text, *(image.digest for image in images_in(example.messages))])


def _canonical(value: Any) -> Any:
    """Convert a value to a form whose `repr` is the same in every process."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, (list, tuple)):
        return [_canonical(item) for item in value]
    if isinstance(value, (dict, Mapping)):
        return {str(key): _canonical(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        return sorted(repr(_canonical(item)) for item in value)
    if isinstance(value, Image):
        return {"image sha256": value.digest}
    if hasattr(value, "tolist"):
        return _canonical(value.tolist())
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def split_off(
    examples: Sequence[Example], size: float, *, in_env: bool
) -> tuple[list[Example], list[Example]]:
    """Split examples into those to train on, and at least `size` (or that share) to hold out.

    The rows' own contents decide, so that runs with other seeds or templates hold out the same
    rows. Rows with the same question stay on one side.
    """
    key, wanted = _problem_key(in_env), max(1, round(size * len(examples))) if size < 1 else size
    problems = defaultdict(list)
    for example in sorted(examples, key=lambda each: derive(ascii(_canonical(each.columns)))):
        problems[key(example)].append(example)
    held_out: list[Example] = []
    for rows in problems.values():
        if len(held_out) < wanted:
            held_out += rows
    if len(held_out) == len(examples):
        raise InputError(
            f"data.holdout: {size:g} leaves nothing to train on, of {len(examples):,} rows with "
            f"{len(problems):,} different prompts. Lower it, or add rows."
        )
    taken = set(map(id, held_out))
    return [example for example in examples if id(example) not in taken], held_out


def without_trained(
    settings: Settings,
    trained: Sequence[Example],
    held_out: list[Example],
    name: str = MAIN_SET,
    *,
    quiet: bool = False,
) -> list[Example]:
    """Remove the examples of the held-out set `name` that are also in `trained`.

    If the set is the training data or a part of it, the user wants that score, and all stay.
    """
    key, setting = _problem_key(not settings.needs_prompt), settings.data.held_out_key(name)
    shared = set(map(key, held_out)).intersection(map(key, trained))
    kept = [example for example in held_out if key(example) not in shared]
    if len(kept) == len(held_out):
        return held_out
    # One name can give two splits, as a folder's does, so the rows must come from one place too.
    places = {example.source for example in held_out}.intersection(e.source for e in trained)
    if not kept or (places and _names_training_source(settings, name)):
        if not quiet:
            _logger.warning("%s is training data, so its reward is no held-out score.", setting)
        return held_out
    if not quiet:
        _logger.warning(
            "%d of the %d prompts in %s are in data.train too, and are left out of the evaluation.",
            len(held_out) - len(kept),
            len(held_out),
            setting,
        )
    return kept


def _problem_key(in_env: bool) -> Callable[[Example], str]:
    """What tells two problems apart. For an environment or an agent, more than the prompt."""
    return _whole_row if in_env else question_key


def _whole_row(example: Example) -> str:
    return fingerprint([example])


def _names_training_source(settings: Settings, name: str) -> bool:
    train, held_out = settings.data.train, settings.data.held_out.get(name)
    # `==` on a DataFrame gives no truth value.
    return train is held_out or (isinstance(train, str) and train == str(held_out))
