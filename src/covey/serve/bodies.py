"""Cheap checks of a request's body, made before the parsers whose cost a client could inflate.

pydantic builds an error for every wrong item of a list, and protobuf an object for every two bytes
of empty messages. Neither lets another request run meanwhile.
"""

import json
from typing import Any

from covey.errors import InputError

MOST_DATA = 65_536
"""In one `forward_backward` request."""

_MOST_CHUNKS = 16_384
# For all of a JSON body but its prompt, and for each text in protobuf.
_MOST_VALUES = 4096
_MOST_CHARACTERS = 2**17

_MOST_FIELDS_IN_MESSAGE = MOST_DATA + 64
_MOST_FIELDS_IN_REQUEST = 32 * MOST_DATA
_VARINT, _LENGTH_DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}


def most_prompt_bytes(tokens: int) -> int:
    """A size that no sound JSON body, and no sound sequence in protobuf, exceeds."""
    return 2**20 + 12 * tokens


def check_json(body: bytes, tokens: int) -> None:
    """Require a short object, with at most a prompt of about `tokens` ids as its long part."""
    if sum(map(body.count, b'"[{')) > 10 * _MOST_CHUNKS:
        raise InputError("The body has too many strings, lists or objects. Token ids are integers.")
    if body.count(b",") > tokens + 4 * _MOST_CHUNKS:
        raise InputError(f"The body has too many values. A prompt may have {tokens} tokens.")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        raise InputError("The body is not valid JSON.") from None
    if isinstance(fields, dict) and isinstance(fields.get("prompt"), dict):
        _check_chunks(fields["prompt"].pop("chunks", []))
    values = characters = 0
    pending: list[tuple[str | None, Any]] = [(None, fields)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, list | dict):
            values += len(value)
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise InputError(
                f"{name or 'The body'} is too large. Besides its prompt, a request may have "
                f"{_MOST_VALUES} values and {_MOST_CHARACTERS} characters."
            )
        if isinstance(value, dict):
            characters += sum(map(len, value))
            pending += [(name or key, item) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(name, item) for item in value]


def check_protobuf(body: bytes, descriptor: Any, tokens: int) -> None:
    """Require a bounded number of fields in a message of type `descriptor`, without building it."""
    try:
        _count_fields(memoryview(body), descriptor, tokens)
    except (IndexError, KeyError):
        raise InputError(f"The body is not a {descriptor.name} in protobuf.") from None


def _check_chunks(chunks: Any) -> None:
    if not isinstance(chunks, list) or len(chunks) > _MOST_CHUNKS:
        raise InputError(f"prompt.chunks must be a list of at most {_MOST_CHUNKS} chunks.")
    for chunk in chunks:
        if not (
            isinstance(chunk, dict)
            and chunk.keys() <= {"type", "tokens"}
            and chunk.get("type", "encoded_text") == "encoded_text"
            and isinstance(chunk.get("tokens"), list)
            and set(map(type, chunk["tokens"])) <= {int}
        ):
            raise InputError("prompt: this server takes only token ids, as integers.")


def _count_fields(message: memoryview, descriptor: Any, tokens: int) -> int:
    """The number of fields in a serialized message, those of nested messages included."""
    at = own = nested = 0
    known = descriptor.fields_by_number
    while at < len(message):
        tag, at = _varint(message, at)
        own += 1
        if tag & 7 == _VARINT:
            _, at = _varint(message, at)
        elif tag & 7 != _LENGTH_DELIMITED:
            at += _FIXED_WIDTHS[tag & 7]
        else:
            length, start = _varint(message, at)
            at = start + length
            if (field := known.get(tag >> 3)) is None:
                pass
            elif field.message_type:
                nested += _count_fields(message[start:at], field.message_type, tokens)
            elif field.type == field.TYPE_STRING:
                if length > _MOST_CHARACTERS:
                    raise InputError(f"{field.name} has more than {_MOST_CHARACTERS} characters.")
            elif field.type != field.TYPE_BYTES:  # Packed numbers, of a byte or more each.
                own += length
            elif field.name == "tokens" and length > most_prompt_bytes(tokens):
                raise InputError(f"model_input has {length // 4} tokens, and may have {tokens}.")
        if own > _MOST_FIELDS_IN_MESSAGE or own + nested > _MOST_FIELDS_IN_REQUEST:
            raise InputError(f"A {descriptor.name} has too many parts. Send less at a time.")
    return own + nested


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and the position after it."""
    if (number := message[at]) < 0x80:
        return number, at + 1
    number &= 0x7F
    for index in range(1, 10):
        number |= (message[at + index] & 0x7F) << 7 * index
        if message[at + index] < 0x80:
            return number, at + index + 1
    raise IndexError
