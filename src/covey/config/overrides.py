"""Read the command line's `key=value` arguments.

A value is a word, a quoted string, a `[list]` or a `{table}`, as in TOML or JSON. Quotes are
optional, because the shell eats them.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from covey.config.layer import Layer, merge
from covey.config.schema import Accepted, Key
from covey.config.words import interpret
from covey.errors import InputError

_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_FREE_TEXT = [("rollout", "stop")]
"""Lists in whose single item a comma is only a comma."""
_PROMPT_TEXT = [("data", "template"), ("data", "system")]
"""Settings in which a typed backslash and n are a line break."""
_LATEX_N_COMMANDS = (
    *(
        "nabla",
        "natural",
        "ne",
        "nearrow",
        "neg",
        "neq",
        "newcommand",
        "newline",
        "nexists",
        "ngeq",
    ),
    *("ngtr", "ni", "nleq", "nless", "nmid", "noindent", "nolimits", "nonumber", "norm", "not"),
    *("notin", "nparallel", "nrightarrow", "nsim", "nsubseteq", "nsupseteq", "nu", "nwarrow"),
)
_TYPED_BREAK = re.compile(rf"(?<!\\)\\(?!(?:{'|'.join(_LATEX_N_COMMANDS)})(?![A-Za-z]))n")


def read(overrides: Sequence[str]) -> Layer:
    """The last value given for a key counts."""
    values: dict[str, Any] = {}
    places: dict[Key, str] = {}
    for override in overrides:
        name, text = _split(override)
        key: Key = tuple(int(part) if part.isdecimal() else part for part in name.split("."))
        try:
            value = parse(text, Accepted.at(key), commas=key[-2:] not in _FREE_TEXT)
        except ValueError as error:
            raise InputError(
                f"{override}: {error}. A list looks like [a,b] and a table like {{a=1,b=2}}; "
                "quote the whole argument for the shell."
            ) from None
        if key[-2:] in _PROMPT_TEXT and value == text:  # In quotes, the quotes' rules apply.
            value = _TYPED_BREAK.sub("\n", value)
        values = laid_over(values, Layer(_entry(name, value), override).values)
        places.update(dict.fromkeys((key[:end] for end in range(1, len(key) + 1)), override))
    return Layer(values, "the command line", places)


def laid_over(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """`merge`, which also adjusts a source's arguments and `data.balance` key by key."""
    merged: dict[str, Any] = merge(earlier, later)
    before, after = earlier.get("data"), later.get("data")
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return merged
    for key in ("train", "eval"):
        source, arguments = before.get(key), after.get(key)
        if isinstance(source, str | dict) and isinstance(arguments, dict):
            table = source if isinstance(source, dict) else {"name": source}
            replaced = "name" in table and "name" in arguments
            merged["data"][key] = arguments if replaced else table | arguments
    if "balance" in after:
        merged["data"]["balance"] = _deeply(before.get("balance"), after["balance"])
    return merged


def _deeply(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {name: _deeply(earlier.get(name), value) for name, value in later.items()}


def _entry(name: str, value: Any) -> dict[str, Any]:
    """`data.balance.label.up=0.5` is one value's share, and `data.balance.a.b=equal` a column's."""
    column, _, last = name.rpartition(".")
    if column.startswith("data.balance.") and isinstance(value, int | float):
        return {column: {last: value}}
    return {name: value}


def _split(override: str) -> tuple[str, str]:
    name, equals, text = override.partition("=")
    if not (equals and name.strip()):
        raise InputError(f"{override}: expected key=value with no spaces, such as steps=10.")
    if not text:
        raise InputError(f"{override}: the value is missing. To unset a key, write {name}=null.")
    return re.sub(r"\[(\d+)\]", r".\1", name.strip()), text


def parse(text: str, accepted: Accepted, *, commas: bool = True) -> Any:
    """One value, or a ValueError. With `commas`, `a,b` is a list wherever one is accepted."""
    nests = accepted.sequence or accepted.fields or object in accepted or dict in accepted
    if re.fullmatch(_QUOTED, text):
        return _unquote(text)
    if (nests and text[0] in "[{") or (Any in accepted and text[0] + text[-1] in ("[]", "{}")):
        return _Brackets(text).read(accepted)
    listable = accepted.sequence or (Any in accepted and not os.path.lexists(text))
    if listable and "," in text and commas:
        return _Brackets(f"[{text}]").read(accepted)
    return interpret(text, accepted)


def _unquote(text: str) -> str:
    return text[1:-1] if text[0] == "'" else json.loads(text, strict=False)


class _Brackets:
    """A recursive-descent reader of lists and tables."""

    def __init__(self, text: str) -> None:
        self._rest = text

    def read(self, accepted: Accepted) -> Any:
        value = self._value(accepted)
        if self._rest.strip():
            raise ValueError(f"unexpected {self._rest.strip()!r} at the end")
        return value

    def _value(self, accepted: Accepted) -> Any:
        if self._take(r"\["):
            return [self._value(accepted.item) for _ in self._entries("]")]
        if self._take(r"\{"):
            table = accepted.item if accepted.sequence else accepted
            return dict(self._pair(table) for _ in self._entries("}"))
        if quoted := self._take(_QUOTED):
            return _unquote(quoted)
        if word := self._take(r"""[^\[\]{},"'\s][^\[\]{},]*"""):
            return interpret(word.strip(), accepted)
        raise ValueError("a value is missing, or a quote is not closed")

    def _pair(self, accepted: Accepted) -> tuple[str, Any]:
        name = self._take(rf"{_QUOTED}|[\w.-]+").strip("\"'")
        if not (name and self._take("[=:]")):
            raise ValueError("expected key=value inside the braces")
        return name, self._value(accepted.field(name))

    def _entries(self, closing: str) -> Iterator[None]:
        """Yields before each entry, and consumes the commas and the closing bracket."""
        while not self._take(re.escape(closing)):
            yield
            if not self._take(",") and not self._rest.lstrip().startswith(closing):
                raise ValueError(f"expected a comma or {closing}")

    def _take(self, pattern: str) -> str:
        """Consume and return what comes next, if it matches."""
        found = re.match(rf"\s*({pattern})", self._rest)
        if found is None:
            return ""
        self._rest = self._rest[found.end() :]
        return found[1]
