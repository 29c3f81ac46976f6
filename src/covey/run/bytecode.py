"""What a compiled function reads and imports. It needs no source file."""

import dis
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

_VARIABLES = ("GLOBAL", "NAME", "DEREF")
_PADDING = ("NOP", "EXTENDED_ARG", "RESUME", "PUSH_NULL", "PRECALL")


@dataclass(frozen=True)
class Access:
    """One use of a variable, such as `config.limits["long"]`."""

    variable: str
    is_global: bool
    keys: tuple[str | int, ...] = ()
    """The attributes and constant subscripts that follow the variable."""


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
    """Every use of a variable in a function."""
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
    found = []
    for index, instruction in enumerate(instructions):
        verb, _, kind = instruction.opname.partition("_")
        if verb == "LOAD" and kind.startswith(_VARIABLES):
            chain = [later for later in chains[_span(instruction)[0]] if later > index]
            keys = tuple(_keys(instructions, chain, index))
            found.append(Access(instruction.argval, kind in ("GLOBAL", "NAME"), keys))
    return found


def _keys(instructions: list[dis.Instruction], chain: list[int], last: int) -> Iterator[str | int]:
    """The attributes and constant subscripts that follow the variable loaded at `last`."""
    for index in chain:
        name, key = instructions[index].opname, instructions[index].argval
        if name.startswith(("CALL", "STORE", "DELETE")):
            return
        if name.endswith(("SUBSCR", "_SLICE")) or instructions[index].argrepr == "[]":
            key = _constant(instructions[last + 1 : index])
        elif not name.endswith(("_ATTR", "_METHOD")):
            continue
        elif key == "get" and instructions[index + 2].opname != "LOAD_ATTR":
            key = _constant(instructions[index + 1 : index + 2])
        if key is None:
            return
        yield key
        last = index


def _constant(instructions: list[dis.Instruction]) -> str | int | None:
    """The text or number that the instructions load, if that is all they do."""
    match [each for each in instructions if each.opname != "COPY"]:
        case [only] if only.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return only.argval if isinstance(only.argval, str | int) else None
    return None


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (each or 0 for each in instruction.positions or [0] * 4)
    return (line, column), (end_line, end_column)
