"""Find which of a row's columns play which role."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from covey.data.rows import builtin

_SHORT_ANSWERS = ("final_answer", "answer", "gold", "ground_truth", "reward_model")
USUAL_NAMES = {
    "prompt": ("prompt", "messages", "question", "problem", "query", "instruction"),
    "answer": (*_SHORT_ANSWERS, "label", "solution", "target"),
    "response": ("response",),
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools",),
    "id": ("id",),
    "completion": ("completion",),
}
FALLBACK_NAMES = {"prompt": ("conversations", "conversation"), "response": ("completion", "output")}
"""The columns that play a role only in a row where none of the usual ones has a value."""
_WORKING = re.compile(r"[\s=]|\\boxed")
ABSENT: Any = object()

Chosen = Mapping[str, str]
"""The columns that `data.columns` names, by their key there: `answer`, or `context[0]`."""


def candidates(columns: Mapping[str, Any], role: str, chosen: Chosen) -> dict[str, Any]:
    """The values that could play this role, by column. A blank one is no candidate."""
    found: dict[str, Any] = {}
    present = names(columns, role, chosen)
    for name in present:
        if found and is_fallback(name, role):
            break
        value = columns[name] if name in columns else lookup(columns, name)
        if type(value) is not str:
            if plain(name) == "reward_model":  # verl keeps the gold answer one level down
                value = value.get("ground_truth") if isinstance(value, Mapping) else None
            if hasattr(value, "tolist"):
                value = builtin(value)
        if not is_blank(value):
            found[name] = value
    if role == "answer" and len(present) > 1:
        return {name: found[name] for name in found if not _is_worked(name, found, present)}
    return found


def names(columns: Mapping[str, Any], role: str, chosen: Chosen) -> list[str]:
    """The row's columns that are named for this role, with the fallback ones last."""
    if role in chosen:
        return [chosen[role]]
    usual = _usual(tuple(columns), role)
    if chosen:  # With prompt = "target", that column is not the gold answer as well.
        return [name for name in usual if plain(name) not in map(plain, chosen.values())]
    return usual


def listed(chosen: Chosen, role: str) -> list[str]:
    """The columns of a role that takes several: `context`, `choices` or `ignore`."""
    return [name for key, name in chosen.items() if key.startswith(f"{role}[")]


def is_fallback(name: str, role: str) -> bool:
    """Whether a column plays this role only in a row where no usual column does."""
    return plain(name) in FALLBACK_NAMES.get(role, ())


def _is_worked(name: str, found: Mapping[str, Any], present: list[str]) -> bool:
    """Whether a column holds the working, in a row that has another column for the result."""
    outranking = {"solution": _SHORT_ANSWERS, "answer": ("final_answer",)}.get(plain(name), ())
    results = [str(found.get(other, "")) for other in present if plain(other) in outranking]
    text = str(found[name]).strip()
    return any(len(text) > len(result) for result in results) and bool(_WORKING.search(text))


def lookup(columns: Any, name: str) -> Any:
    """A column by its name in any letter case, or by a dotted path. `ABSENT` if there is none."""
    if not hasattr(columns, "items"):
        return ABSENT
    if name in columns:
        return columns[name]
    for other, value in columns.items():
        if plain(str(other)) == plain(name):
            return value
    outer, dot, inner = name.partition(".")
    return lookup(lookup(columns, outer), inner) if dot else ABSENT


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """A column's name in lower case, with underscores for spaces and hyphens."""
    return "_".join(name.casefold().replace("-", " ").split())


def words(text: str) -> str:
    """A text's words in lower case, one space apart, for comparing texts loosely."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def is_blank(value: Any) -> bool:
    """Whether a cell is absent, null, NaN or only white space."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value is ABSENT or (isinstance(value, float) and value != value)


@lru_cache(maxsize=256)
def _usual(columns: tuple[str, ...], role: str) -> list[str]:
    usual = [name for name in columns if plain(name) in USUAL_NAMES[role]]
    return usual + [name for name in columns if is_fallback(name, role)]
