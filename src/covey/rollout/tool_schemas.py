"""Resolve `$ref` in tools' JSON schemas, so that a parser can see each parameter's types."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from covey.rollout.template import Schemas

_COMBINATORS = ("anyOf", "oneOf", "allOf")


def with_references_resolved(tools: Schemas) -> Schemas:
    """The tools as parsers need them: each parameter is an `anyOf` of schemas with no references.

    pydantic puts every enum and model under `$defs`. An agent's schemas may have any shape.
    """
    functions = (tool.get("function", tool) for tool in tools)
    return [
        {"type": "function", "function": each | {"parameters": _resolved(each.get("parameters"))}}
        for each in functions
    ]


def _resolved(parameters: Any) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for part in _parts(parameters, parameters):
        if isinstance(named := part.get("properties"), dict):
            for key, schema in named.items():
                properties.setdefault(key, {"anyOf": []})["anyOf"] += _parts(schema, parameters)
    return {"type": "object", "properties": properties}


def _parts(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """A schema and all that it refers to or combines, each once, since references may be cyclic."""
    waiting, seen = [schema], set()
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield {key: part[key] for key in part if key not in ("$ref", *_COMBINATORS)}
        waiting.append(_target(part.get("$ref"), root))
        for key in _COMBINATORS:
            if isinstance(part.get(key), list):
                waiting += reversed(part[key])


def _target(reference: Any, root: Any) -> Any:
    """What a reference such as `#/$defs/Year` points to. None if that is not in `root`."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for step in unquote(reference).split("/")[1:]:
        children = {str(n): each for n, each in enumerate(root)} if isinstance(root, list) else root
        key = step.replace("~1", "/").replace("~0", "~")
        root = children.get(key) if isinstance(children, dict) else None
    return root
