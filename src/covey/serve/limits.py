"""The limits on a request, and the HTTP errors with which the server refuses one.

`check_json` and `check_protobuf` are cheap checks that run before the parsers, whose cost a client
could inflate: pydantic builds an error for every wrong item of a list, and protobuf an object for
every two bytes of empty messages. Neither parser lets another request run meanwhile.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.errors import InputError

MAX_DATA = 65_536
"""The most data in one `forward_backward` request."""

_MAX_PROMPT_CHUNKS = 16_384
# These two apply to all of a JSON body but its prompt, and the second to each string in protobuf.
_MAX_VALUES = 4096
_MAX_CHARACTERS = 2**17
_MAX_FIELDS_IN_MESSAGE = MAX_DATA + 64
_MAX_FIELDS_IN_REQUEST = 32 * MAX_DATA
_MAX_ERROR_LENGTH = 1000
_VARINT, _LENGTH_DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}


class StatusError(InputError):
    """A refusal with an HTTP status. Any other `InputError` is a 400, which the SDK raises at once.

    After a 429 the SDK waits and sends the request again. After a 410 it asks for a sample anew,
    or stops a session's heartbeat.
    """

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def safe_message(message: str) -> str:
    """Shorten an error message that may quote the client, and make it valid Unicode."""
    if len(message) > _MAX_ERROR_LENGTH:
        half = _MAX_ERROR_LENGTH // 2
        message = f"{message[:half]}…{message[-half:]}"
    return message.encode(errors="replace").decode()


@dataclass(frozen=True)
class RequestLimits:
    """The limits that depend on the model and the settings. `where` names a field in errors."""

    vocab_size: int
    max_tokens: int
    """The longest sequence."""
    max_bytes: int
    """The largest request or reply."""

    @property
    def max_prompt_bytes(self) -> int:
        """A size that no valid JSON body, and no valid sequence in protobuf, exceeds."""
        return 2**20 + 12 * self.max_tokens

    def check_ids(self, lowest: int, highest: int, where: str) -> None:
        if lowest < 0 or highest >= self.vocab_size:
            raise InputError(
                f"{where}: the token id {lowest if lowest < 0 else highest} is out of range. This "
                f"model's run from 0 to {self.vocab_size - 1}."
            )

    def check_length(self, length: int, where: str) -> None:
        if not 0 < length <= self.max_tokens:
            raise InputError(f"{where} has {length} tokens, and must have 1 to {self.max_tokens}.")

    def check_sequence(self, tokens: Sequence[int], where: str) -> None:
        self.check_length(len(tokens), where)
        self.check_ids(min(tokens), max(tokens), where)


def check_json(body: bytes, limits: RequestLimits) -> None:
    """Require that a JSON body is small, apart from the token ids of one prompt."""
    if sum(map(body.count, b'"[{')) > 10 * _MAX_PROMPT_CHUNKS:
        raise InputError("The body has too many strings, lists or objects. Token ids are integers.")
    if body.count(b",") > limits.max_tokens + 4 * _MAX_PROMPT_CHUNKS:
        raise InputError(
            f"The body has too many values. A prompt may have {limits.max_tokens} tokens."
        )
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        raise InputError("The body is not valid JSON.") from None
    if isinstance(fields, dict) and isinstance(fields.get("prompt"), dict):
        _check_prompt_chunks(fields["prompt"].pop("chunks", []))
    values = characters = 0
    pending: list[tuple[str | None, Any]] = [(None, fields)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, list | dict):
            values += len(value)
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            raise InputError(
                f"{name or 'The body'} is too large. Besides its prompt, a request may have "
                f"{_MAX_VALUES} values and {_MAX_CHARACTERS} characters."
            )
        if isinstance(value, dict):
            characters += sum(map(len, value))
            pending += [(name or key, item) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(name, item) for item in value]


def _check_prompt_chunks(chunks: Any) -> None:
    if not isinstance(chunks, list) or len(chunks) > _MAX_PROMPT_CHUNKS:
        raise InputError(f"prompt.chunks must be a list of at most {_MAX_PROMPT_CHUNKS} chunks.")
    for chunk in chunks:
        if not (
            isinstance(chunk, dict)
            and chunk.keys() <= {"type", "tokens"}
            and chunk.get("type", "encoded_text") == "encoded_text"
            and isinstance(chunk.get("tokens"), list)
            and set(map(type, chunk["tokens"])) <= {int}
        ):
            raise InputError("prompt: this server takes only token ids, as integers.")


def check_protobuf(message: memoryview, descriptor: Any, limits: RequestLimits) -> int:
    """Count and limit the fields of a serialized message, nested ones too, without building it.

    A malformed message raises `IndexError` or `KeyError`.
    """
    at = direct = nested = 0
    known = descriptor.fields_by_number
    while at < len(message):
        tag, at = _read_varint(message, at)
        direct += 1
        if tag & 7 == _VARINT:
            _, at = _read_varint(message, at)
        elif tag & 7 != _LENGTH_DELIMITED:
            at += _FIXED_WIDTHS[tag & 7]
        else:
            length, start = _read_varint(message, at)
            at = start + length
            if (field := known.get(tag >> 3)) is None:
                pass
            elif field.message_type:
                nested += check_protobuf(message[start:at], field.message_type, limits)
            elif field.type == field.TYPE_STRING:
                if length > _MAX_CHARACTERS:
                    raise InputError(f"{field.name} has more than {_MAX_CHARACTERS} characters.")
            elif field.type != field.TYPE_BYTES:  # Packed numbers, of a byte or more each.
                direct += length
            elif field.name == "tokens" and length > limits.max_prompt_bytes:
                limits.check_length(length // 4, "model_input")
        if direct > _MAX_FIELDS_IN_MESSAGE or direct + nested > _MAX_FIELDS_IN_REQUEST:
            raise InputError(f"A {descriptor.name} has too many parts. Send less at a time.")
    return direct + nested


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """Return the variable-length integer that starts at `at`, and the position after it."""
    if (number := message[at]) < 0x80:
        return number, at + 1
    number &= 0x7F
    for index in range(1, 10):
        number |= (message[at + index] & 0x7F) << 7 * index
        if message[at + index] < 0x80:
            return number, at + index + 1
    raise IndexError
