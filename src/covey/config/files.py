"""Read a TOML, YAML or JSON file of settings, and note the line of each key."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from covey.config.layer import Layer
from covey.config.schema import Accepted, Key, dotted
from covey.config.words import interpret
from covey.decoding import decode_text
from covey.errors import InputError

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


def read(path: Path, source: str) -> Layer:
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
