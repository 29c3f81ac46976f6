"""Read the value of a tool call's argument, which templates write as JSON, Python or bare text."""

import json
import re
from functools import cache
from typing import Any

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(rf"\\(x{_HEX}{{2}}|(?:u|U000{_HEX}|U0010){_HEX}{{4}}|[bfnrt\\/'\"])")
_CONTROL_CHARACTERS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_SCHEMA_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def read_literal(text: str, position: int = 0, quote: str = "") -> tuple[Any, int]:
    """The JSON or Python literal at `position`, and where it ends. Raises `ValueError` if none.

    Keys need no quotes. `quote` is a marker that may also enclose a string, which has no escapes.
    """
    as_json, depth = [], 0
    while token := _token_pattern(quote).match(text, position):
        position, kind = token.end(), token.lastgroup or ""
        written = token[kind]
        if kind == "quoted":
            as_json.append(json.dumps(_unescaped(written[1:-1])))
        elif kind in ("marked", "key"):
            as_json.append(json.dumps(written))
        else:
            as_json.append(_CONSTANTS.get(written, written))
            depth += (written in ("[", "{")) - (written in ("]", "}"))
        if depth <= 0:
            break
    try:
        return json.loads(" ".join(as_json)), position
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None


def typed_value(text: str, schema: Any) -> Any:
    """The value of an argument that is written without quotes, going by its JSON schema.

    Nothing else tells the number 3 from the string "3". Text that is no literal stays text.
    """
    try:
        value, end = read_literal(text)
    except ValueError:
        return text
    if isinstance(value, str) or text[end:].strip():
        return text
    allowed = _allowed_types(schema)
    return value if "string" not in allowed or allowed & _SCHEMA_TYPES[type(value)] else text


def _allowed_types(schema: Any) -> set[str]:
    """The names of the types that a JSON schema allows. Empty if it names none."""
    if not isinstance(schema, dict):
        return set()

    def listed(key: str) -> list[Any]:
        value = schema.get(key, [])
        return value if isinstance(value, list) else [value]

    types = {name for name in listed("type") if isinstance(name, str)}
    for choice in listed("enum") + listed("const"):
        types |= _SCHEMA_TYPES.get(type(choice), {"string"})
    return types.union(*map(_allowed_types, listed("anyOf") + listed("oneOf")))


@cache
def _token_pattern(quote: str) -> re.Pattern[str]:
    marker = re.escape(quote) or "(?!)"
    return re.compile(
        rf"""\s*+(?:
            {marker}(?P<marked>.*?){marker}
          | (?P<quoted>"(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+')
          | (?P<punctuation>[\[\]{{}},:])
          | (?P<key>[^\[\]{{}}(),:"'<\n]++)(?=:)
          | (?P<scalar>-?\d[\d.eE+-]*|[Tt]rue|[Ff]alse|null|None)
        )""",
        re.VERBOSE | re.DOTALL,
    )


def _unescaped(text: str) -> str:
    """Undo the escapes of a JSON or Python string."""

    def character(found: re.Match[str]) -> str:
        escape = found[1]
        return chr(int(escape[1:], 16)) if escape[1:] else _CONTROL_CHARACTERS.get(escape, escape)

    # JSON escapes a character beyond 16 bits as two surrogates.
    halves = _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass")
    return halves.decode("utf-16", "surrogatepass")
