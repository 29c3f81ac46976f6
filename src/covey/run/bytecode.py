"""What a compiled function reads, changes and imports. It needs no source file."""

import dis
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CodeType
from typing import Literal

_MUTATORS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate"),
    *("subtract", "move_to_end", "fill", "add_", "copy_", "mul_", "zero_", "__setitem__"),
}
_VARIABLES = ("GLOBAL", "NAME", "DEREF", "FAST")
_PADDING = ("NOP", "EXTENDED_ARG", "RESUME", "PUSH_NULL", "PRECALL")


@dataclass(frozen=True)
class Access:
    """One use of a variable, such as `config.limits["long"]` or `seen.append(x)`."""

    variable: str
    is_global: bool
    keys: tuple[str | int, ...] = ()
    """The attributes and constant subscripts that follow the variable."""
    action: Literal["read", "assign", "mutate", "call"] = "read"
    arguments: tuple["Access | None", ...] = ()
    """For a call, the variables among its arguments, by position."""
    method: str = ""
    """For a mutation by a method, such as `append`, that method's name."""


def is_mutator(name: object) -> bool:
    """Whether a method of this name changes a container in place."""
    return name in _MUTATORS


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def imports(code: CodeType) -> Iterator[str]:
    """The dotted names that a function's own `import` statements name."""
    module = ""
    for inner in nested(code):
        for instruction in dis.get_instructions(inner):
            if instruction.opname == "IMPORT_NAME":
                yield (module := instruction.argval)
            elif instruction.opname == "IMPORT_FROM":
                yield f"{module}.{instruction.argval}"


def listing(code: CodeType) -> str:
    """The instructions as text, without line numbers, file names or docstrings."""
    instructions = [i for i in dis.get_instructions(code) if i.opname not in _PADDING]
    lines = [repr((code.co_varnames, code.co_argcount, code.co_kwonlyargcount))]
    for instruction in instructions:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            value = sum(other.offset < value for other in instructions)
        elif instruction.opcode in dis.hasconst and instruction.arg is not None:
            value = code.co_consts[instruction.arg]
        if isinstance(value, CodeType):
            value = listing(value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        lines.append(f"{instruction.opname} {value!r}")
    return "\n".join(lines)


@lru_cache(maxsize=1024)
def accesses(code: CodeType) -> list[Access]:
    """Every use of a variable in a function. A local alias stands for what was assigned to it."""
    found = []
    for inner in nested(code):
        own = _accesses(inner)
        outer = {*inner.co_freevars} if inner is not code else None
        found += [each for each in own if outer is None or each.is_global or each.variable in outer]
    return found


def _accesses(code: CodeType) -> list[Access]:
    instructions = [i for i in dis.get_instructions(code) if i.opname not in _PADDING]
    # The instructions of `a.b[c].d(e)` that act on `a` all start where `a` does in the source.
    chains = defaultdict(list)
    for index, instruction in enumerate(instructions):
        chains[_span(instruction)[0]].append(index)
    found: dict[int, Access] = {}
    aliases: dict[str, Access] = {}
    through_aliases = []
    for index, instruction in enumerate(instructions):
        verb, _, kind = instruction.opname.partition("_")
        if verb not in ("LOAD", "STORE", "DELETE") or not kind.startswith(_VARIABLES):
            continue
        name = instruction.argval[-1] if type(instruction.argval) is tuple else instruction.argval
        access = Access(name, kind in ("GLOBAL", "NAME"))
        if verb != "LOAD":
            if kind in ("GLOBAL", "DEREF") and name not in code.co_cellvars:
                found[index] = replace(access, action="assign")
            continue
        chain = [later for later in chains[_span(instruction)[0]] if later > index]
        last = index
        if name == "type" and chain[:1] == [index + 2]:  # `type(self)` is `self.__class__`.
            access = Access(str(instructions[index + 1].argval), False, ("__class__",))
            last = chain.pop(0)
        found[index], last = _follow(access, instructions, chain, last)
        if name in aliases and found[index].action != "read":
            keys = aliases[name].keys + found[index].keys
            through_aliases.append(replace(aliases[name], keys=keys, action=found[index].action))
        after = instructions[last + 1 : last + 2]
        if after and after[0].opname == "STORE_FAST" and found[index].action == "read":
            aliases[after[0].argval] = found[index]
    for index, access in found.items():
        if access.action == "call":
            found[index] = replace(access, arguments=_arguments(instructions, index, found))
    return [*found.values(), *through_aliases]


def _follow(
    access: Access, instructions: list[dis.Instruction], chain: list[int], last: int
) -> tuple[Access, int]:
    """The whole access that begins with a variable, and the index of its last instruction."""
    keys = list(access.keys)
    is_exact = True  # False after a subscript that only a run would tell.
    action: Literal["read", "assign", "mutate", "call"] = "read"
    for index in chain:
        name, value = instructions[index].opname, instructions[index].argval
        is_subscript = name.endswith(("SUBSCR", "_SLICE")) or instructions[index].argrepr == "[]"
        if name.startswith("CALL"):
            action = "call" if is_exact else "read"
            break
        if not (is_subscript or name.endswith(("_ATTR", "_METHOD"))):
            continue
        if is_mutator(value) and name.startswith("LOAD"):
            return replace(access, keys=tuple(keys), action="mutate", method=value), last
        is_write = name.startswith(("STORE", "DELETE"))
        # In `a.b += 1` the load and the store name the same place.
        if not (is_write and _span(instructions[index]) == _span(instructions[last])):
            if is_subscript:
                value = _constant(instructions[last + 1 : index])
            elif value == "get" and instructions[index + 2].opname != "LOAD_ATTR":
                value = _constant(instructions[index + 1 : index + 2])
            is_exact = is_exact and value is not None
            if is_exact:
                keys.append(value)
        last = index
        if is_write:
            action = "assign" if is_exact else "mutate"
            break
    return replace(access, keys=tuple(keys), action=action), last


def _constant(instructions: list[dis.Instruction]) -> str | int | None:
    """The text or number that the instructions load, if that is all they do."""
    match [each for each in instructions if each.opname != "COPY"]:
        case [only] if only.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return only.argval if isinstance(only.argval, str | int) else None
    return None


def _arguments(
    instructions: list[dis.Instruction], callee: int, found: dict[int, Access]
) -> tuple[Access | None, ...]:
    start = _span(instructions[callee])[0]
    spans = {}
    for index in range(callee + 1, len(instructions)):
        if _span(instructions[index])[0] != start:
            spans[index] = _span(instructions[index])
        elif instructions[index].opname.startswith("CALL"):
            break
    arguments, end = [], start
    for first, last in sorted(spans.values(), key=lambda span: (span[0], -span[1][0], -span[1][1])):
        if first >= end:
            inside = (found.get(index) for index, span in spans.items() if span[0] == first)
            arguments.append(next(inside))
            end = last
    return tuple(each if each and each.action == "read" else None for each in arguments)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (each or 0 for each in instruction.positions or [0] * 4)
    return (line, column), (end_line, end_column)
