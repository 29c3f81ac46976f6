"""Parse config files (TOML, YAML, JSON) and `key=value` overrides into layers of settings.

An override's value is a word, a quoted string, a `[list]` or a `{table}`. Quotes are optional,
because the shell removes them. An unquoted word, there and in YAML, takes the type of its setting.
So `007` is text for `out` and a number for `seed`, and `1e-5` is a number although YAML 1.1 says
otherwise.
"""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from covey.config.schema import Key, Layer, SettingType, dotted, merge_layers
from covey.errors import InputError
from covey.runtime.encodings import decode_text

_TOML_KEY = r"""[\w\-"'. \t]+"""
_TOML_TABLE = re.compile(rf"\s*(\[\[?)({_TOML_KEY})\]\]?\s*(#.*)?$")
_TOML_ENTRY = re.compile(rf"({_TOML_KEY})=")
# Text that is copied from a web page has no-break spaces, which no parser takes for space.
_AROUND_KEY = re.compile(r"""^[ \xa0-]*([\w."-]+[ \xa0]*[=:][ \xa0]*)?""", re.MULTILINE)
_YAML_MERGE = "tag:yaml.org,2002:merge"
# Patterns in a line with a syntax error, each with a fix that is clearer than the parser's message.
_USUAL_CAUSES = [
    (r"^\s*```", "Remove the Markdown fence"),
    (r"^\s*//", "Remove the // comment"),
]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_FREE_TEXT = [("rollout", "stop")]
"""List settings whose value is not split at commas."""
_PROMPT_TEXT = [("data", "template"), ("data", "system")]
"""Settings in which a typed backslash and n are a line break, except in a LaTeX command."""
_LATEX_N_COMMANDS = (
    "nabla|natural|ne|nearrow|neg|neq|newcommand|newline|nexists|ngeq|ngtr|ni|nleq|nless|nmid"
    "|noindent|nolimits|nonumber|norm|not|notin|nparallel|nrightarrow|nsim|nsubseteq|nsupseteq"
    "|nu|nwarrow"
)
_TYPED_BREAK = re.compile(rf"(?<!\\)\\(?!(?:{_LATEX_N_COMMANDS})(?![A-Za-z]))n")


def read_file(path: Path, source: str) -> Layer:
    """Read a config file, and note the line of each key. Messages call the file `source`."""
    parser = _PARSERS.get(path.suffix.lower())
    if parser is None:
        raise InputError(f"{source}: a config's name must end in .toml, .yaml, .yml or .json.")
    try:
        text = decode_text(path.read_bytes(), source)
    except OSError as error:
        raise InputError(f"{source}: cannot be read: {error.strerror}.") from None
    text = _AROUND_KEY.sub(lambda found: found[0].replace("\xa0", " "), text)
    if not text.strip():
        raise InputError(f"{source}: the file is empty.")
    values, lines = parser(text, source)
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
    """Yield each TOML key and its line number, which `tomllib` does not keep.

    A key inside an inline table gets that table's line.
    """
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
    """Convert a YAML node to a value of its setting's type, and record its keys in `lines`."""
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _typed_word(node.value, SettingType.at(key))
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
    """Parse JSON. `json` keeps no positions, so a bad setting is reported by file and key."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise InputError(f"{source}: {name} is set twice. Keep one.")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=table), {}
    except json.JSONDecodeError as error:
        before, after = text[: error.pos].rstrip(), text[error.pos :].lstrip(", \n")
        stray = after.startswith(("]", "}")) and (before.endswith(",") or text[error.pos] == ",")
        cause = "Remove the comma before the closing bracket" if stray else error.msg
        raise _syntax_error(text, source, error.lineno, "JSON", cause) from None


def _syntax_error(text: str, source: str, line: int, language: str, cause: str) -> InputError:
    """The error for a file that cannot be parsed, which quotes the faulty line."""
    written = "".join(text.split("\n")[line - 1 : line])
    cause = next((plain for sign, plain in _USUAL_CAUSES if re.search(sign, written)), cause)
    message = f"{source}, line {line}: not valid {language}. {cause}.\n  {written.strip()[:100]}"
    return InputError(message.rstrip())


_PARSERS = {".toml": _parse_toml, ".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json}
SUFFIXES = tuple(_PARSERS)


def read_overrides(overrides: Sequence[str]) -> Layer:
    """Parse the command line's `key=value` arguments. The last value for a key counts."""
    values: dict[str, Any] = {}
    places: dict[Key, str] = {}
    for override in overrides:
        name, text = _split_override(override)
        key: Key = tuple(int(part) if part.isdecimal() else part for part in name.split("."))
        try:
            value = parse_value(text, SettingType.at(key), commas=key[-2:] not in _FREE_TEXT)
        except ValueError as error:
            raise InputError(
                f"{override}: {error}. A list looks like [a,b] and a table like {{a=1,b=2}}; "
                "quote the whole argument for the shell."
            ) from None
        if key[-2:] in _PROMPT_TEXT and value == text:  # In quotes, the quotes' rules apply.
            value = _TYPED_BREAK.sub("\n", value)
        values = merge_layers(values, Layer(_entry(name, value), override).values)
        places.update(dict.fromkeys((key[:end] for end in range(1, len(key) + 1)), override))
    return Layer(values, "the command line", places)


def _entry(name: str, value: Any) -> dict[str, Any]:
    """One override as a table. A column in `data.balance` may have dots in its name.

    `data.balance.label.up=0.5` is one value's share, and `data.balance.a.b=equal` a column's.
    """
    column, _, last = name.rpartition(".")
    if column.startswith("data.balance.") and isinstance(value, int | float):
        return {column: {last: value}}
    return {name: value}


def _split_override(override: str) -> tuple[str, str]:
    """Split `key=value`, and respell `rewards[0].weight` as `rewards.0.weight`."""
    name, equals, text = override.partition("=")
    if not (equals and name.strip()):
        raise InputError(f"{override}: expected key=value with no spaces, such as steps=10.")
    if not text:
        raise InputError(f"{override}: the value is missing. To unset a key, write {name}=null.")
    return re.sub(r"\[(\d+)\]", r".\1", name.strip()), text


def parse_value(text: str, expected: SettingType, *, commas: bool = True) -> Any:
    """Parse one override's value. Raises `ValueError` for bad syntax.

    With `commas`, `a,b` is a list wherever the setting takes one.
    """
    nests = expected.sequence or expected.fields or object in expected or dict in expected
    if re.fullmatch(_QUOTED, text):
        return _unquote(text)
    if (nests and text[0] in "[{") or (Any in expected and text[0] + text[-1] in ("[]", "{}")):
        return _BracketParser(text).read(expected)
    listable = expected.sequence or (Any in expected and not os.path.lexists(text))
    if listable and "," in text and commas:
        return _BracketParser(f"[{text}]").read(expected)
    return _typed_word(text, expected)


def _typed_word(word: str, expected: SettingType) -> Any:
    """Convert an unquoted word to its setting's type. A word that does not fit stays text."""
    if word in expected.choices:
        return word
    if expected.sequence and not _is_null(word, expected):
        return _typed_word(word, expected.item)
    if _is_null(word, expected):
        return None
    text = str in expected or Any in expected or bool(expected.fields)
    if word.lower() in _BOOLEANS and (bool in expected or not text):
        # In a row of data, which has no declared types, "yes" and "007" are answers.
        untyped = object in expected and word not in ("true", "false")
        return word if untyped else _BOOLEANS[word.lower()]
    if int in expected or float in expected or (not text and _JSON_NUMBER.fullmatch(word)):
        for number in (int, float):
            with suppress(ValueError):
                return number(word)
    return word


def _is_null(word: str, expected: SettingType) -> bool:
    if word.lower() == "none":  # A setting that takes text may mean the word, as `weight` does.
        return expected.nullable and str not in expected
    return word.lower() in ("null", "~", "")


def _unquote(text: str) -> str:
    return text[1:-1] if text[0] == "'" else json.loads(text, strict=False)


class _BracketParser:
    """Parses an override's `[list]` or `{table}` by recursive descent.

    No library reads this syntax: TOML and JSON need the quotes, and YAML has no `{name=x}` and
    takes `*.jsonl` for an alias.
    """

    def __init__(self, text: str) -> None:
        self._rest = text

    def read(self, expected: SettingType) -> Any:
        value = self._value(expected)
        if self._rest.strip():
            raise ValueError(f"unexpected {self._rest.strip()!r} at the end")
        return value

    def _value(self, expected: SettingType) -> Any:
        if self._take(r"\["):
            return [self._value(expected.item) for _ in self._entries("]")]
        if self._take(r"\{"):
            table = expected.item if expected.sequence else expected
            return dict(self._pair(table) for _ in self._entries("}"))
        if quoted := self._take(_QUOTED):
            return _unquote(quoted)
        if word := self._take(r"""[^\[\]{},"'\s][^\[\]{},]*"""):
            return _typed_word(word.strip(), expected)
        raise ValueError("a value is missing, or a quote is not closed")

    def _pair(self, expected: SettingType) -> tuple[str, Any]:
        name = self._take(rf"{_QUOTED}|[\w.-]+").strip("\"'")
        if not (name and self._take("[=:]")):
            raise ValueError("expected key=value inside the braces")
        return name, self._value(expected.field(name))

    def _entries(self, closing: str) -> Iterator[None]:
        """Yield before each entry, and consume the commas and the closing bracket."""
        while not self._take(re.escape(closing)):
            yield
            if not self._take(",") and not self._rest.lstrip().startswith(closing):
                raise ValueError(f"expected a comma or {closing}")

    def _take(self, pattern: str) -> str:
        """Consume and return the next text if it matches the pattern, or else return ""."""
        found = re.match(rf"\s*({pattern})", self._rest)
        if found is None:
            return ""
        self._rest = self._rest[found.end() :]
        return found[1]
