"""Whether two sets of examples are the same, or share prompts."""

import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from covey.data.examples import has_fallback_response
from covey.types import Example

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
