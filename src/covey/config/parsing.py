"""Read the command line's `key=value` arguments.

A value is a word, a quoted string, a `[list]` or a `{table}`, as in TOML or JSON. Quotes are
optional, because the shell eats them.
"""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from covey.config.schema import Accepted, Key, Layer, dotted, interpret, merge
from covey.errors import InputError
from covey.runtime.files import decode_text

# Read a TOML, YAML or JSON file of settings, and note the line of each key.


_TOML_KEY = r"""[\w\-"'. \t]+"""
_TOML_TABLE = re.compile(rf"\s*(\[\[?)({_TOML_KEY})\]\]?\s*(#.*)?$")
_TOML_ENTRY = re.compile(rf"({_TOML_KEY})=")
# Text that is copied from a web page has no-break spaces, which no parser takes for space.
_AROUND_KEY = re.compile(r"""^[ \xa0-]*([\w."-]+[ \xa0]*[=:][ \xa0]*)?""", re.MULTILINE)
_YAML_MERGE = "tag:yaml.org,2002:merge"
# What a line that a parser stumbles on may show, where the parser's own words would not help.
_USUAL_CAUSES = [
    (r"^\s*```", "Remove the Markdown fence"),
    (r"^\s*//", "Remove the // comment"),
]


def read_file(path: Path, source: str) -> Layer:
    """`source` is what messages call the file."""
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise InputError(f"{source}: a config's name must end in .toml, .yaml, .yml or .json.")
    try:
        text = decode_text(path.read_bytes(), source)
    except OSError as error:
        raise InputError(f"{source}: cannot be read: {error.strerror}.") from None
    text = _AROUND_KEY.sub(lambda found: found[0].replace("\xa0", " "), text)
    if not text.strip():
        raise InputError(f"{source}: the file is empty.")
    values, lines = parse(text, source)
    if not isinstance(values, dict):
        raise InputError(f"{source}: must hold keys and their values, such as model and steps.")
    return Layer(values, source, {key: f"{source}, line {line}" for key, line in lines.items()})


def _parse_toml(text: str, source: str) -> tuple[Any, dict[Key, int]]:
    try:
        return tomllib.loads(text), dict(_toml_lines(text))
    except tomllib.TOMLDecodeError as error:
        cause, _, where = str(error).rpartition(" (at ")
        found = re.search(r"line (\d+)", where)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        if cause.startswith("Cannot overwrite"):
            cause = "This key is set twice. Keep one"
        elif cause == "Invalid value":
            cause += '. Text needs straight quotes, as in model = "owner/name"'
        elif cause.startswith(("Unescaped", "Invalid hex")):
            cause += ". Put text that holds a backslash in 'single quotes'"
        raise _syntax_error(text, source, line, "TOML", cause) from None


def _toml_lines(text: str) -> Iterator[tuple[Key, int]]:
    """`tomllib` keeps no positions. A key inside an inline table gets that table's line."""
    table: Key = ()
    seen: Counter[Key] = Counter()
    for number, line in enumerate(text.split("\n"), 1):
        if header := _TOML_TABLE.match(line):
            table = _toml_key(header[2])
            if header[1] == "[[":
                seen[table] += 1
                table = (*table, seen[table] - 1)
            yield table, number
        elif entry := _TOML_ENTRY.match(line):
            yield (*table, *_toml_key(entry[1])), number


def _toml_key(text: str) -> Key:
    return tuple(part.strip(" \t\"'") for part in text.split("."))


def _parse_yaml(text: str, source: str) -> tuple[Any, dict[Key, int]]:
    lines: dict[Key, int] = {}
    try:
        node = yaml.compose(text, yaml.SafeLoader)
        return ({} if node is None else _yaml_value(node, (), source, lines)), lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem])).capitalize()
        if r"'\t'" in cause:
            cause = "Indent with spaces, not tabs"
        raise _syntax_error(text, source, line, "YAML", cause) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _syntax_error(text, source, line, "YAML", "It holds a control character") from None


def _yaml_value(node: yaml.Node, key: Key, source: str, lines: dict[Key, int]) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else interpret(node.value, Accepted.at(key))
    if isinstance(node, yaml.SequenceNode):
        lines.update({(*key, i): item.start_mark.line + 1 for i, item in enumerate(node.value)})
        return [_yaml_value(item, (*key, i), source, lines) for i, item in enumerate(node.value)]
    inherited: dict[str, Any] = {}
    table: dict[str, Any] = {}
    for name, value in node.value:
        if name.tag == _YAML_MERGE:
            for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                inherited = _yaml_value(parent, key, source, lines) | inherited
            continue
        inner = (*key, *str(name.value).split("."))
        lines[inner] = line = name.start_mark.line + 1
        if str(name.value) in table:
            raise InputError(f"{source}, line {line}: {dotted(inner)} is set twice. Keep one.")
        table[str(name.value)] = _yaml_value(value, inner, source, lines)
    return inherited | table


def _parse_json(text: str, source: str) -> tuple[Any, dict[Key, int]]:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        before, after = text[: error.pos].rstrip(), text[error.pos :].lstrip(", \n")
        stray = after.startswith(("]", "}")) and (before.endswith(",") or text[error.pos] == ",")
        cause = "Remove the comma before the closing bracket" if stray else error.msg
        raise _syntax_error(text, source, error.lineno, "JSON", cause) from None
    # `json` keeps no positions, and lets a repeated key win. But JSON is very nearly YAML.
    lines: dict[Key, int] = {}
    try:
        if node := yaml.compose(text.replace("\t", " "), yaml.SafeLoader):
            _yaml_value(node, (), source, lines)
    except yaml.YAMLError:
        lines.clear()
    return values, lines


def _syntax_error(text: str, source: str, line: int, language: str, cause: str) -> InputError:
    written = "".join(text.split("\n")[line - 1 : line])
    cause = next((plain for sign, plain in _USUAL_CAUSES if re.search(sign, written)), cause)
    message = f"{source}, line {line}: not valid {language}. {cause}.\n  {written.strip()[:100]}"
    return InputError(message.rstrip())


_PARSERS = {".toml": _parse_toml, ".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json}
SUFFIXES = tuple(_PARSERS)


# Read the command line's `key=value` arguments.
#
# A value is a word, a quoted string, a `[list]` or a `{table}`, as in TOML or JSON. Quotes are
# optional, because the shell eats them.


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


def read_overrides(overrides: Sequence[str]) -> Layer:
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
