"""What a function does with its names, read from its bytecode."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_REFLECTIVE = {"eval", "exec", "globals"}
_WRITERS = {"at", "fill", "fill_diagonal", "copyto"}


@lru_cache(maxsize=4096)
class Usage(NamedTuple):
    """Facts about a function, with the functions defined inside it."""

    called: frozenset[str]
    passed_on: frozenset[str]  # used other than by calling them or reaching an attribute
    rebound: frozenset[str]  # variables of enclosing functions that it assigns
    writes_globals: bool
    writes_arrays: bool  # perhaps: it assigns items, has an in-place operator or passes `out=`
    needs_real_globals: bool  # it reaches them in ways that a copy's globals cannot intercept


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    where = instruction.positions
    return (where.lineno, where.col_offset) if where else (None, None)


def _writes_array(instruction: dis.Instruction) -> bool:
    name, argument = instruction.opname, instruction.argval
    return (
        name in ("STORE_SUBSCR", "STORE_SLICE")
        or (name == "BINARY_OP" and instruction.argrepr.endswith("="))
        or (name in _ATTRIBUTES and argument in _WRITERS)
    )


@lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    called: set[str] = set()
    passed_on: set[str] = set()
    everything: list[dis.Instruction] = []
    passes_out = False
    for part in _nested(code):
        steps = [i for i in dis.get_instructions(part) if i.opname not in ("EXTENDED_ARG", "COPY")]
        calls = {_start(i) for i in steps if i.opname.startswith("CALL")}
        for step, following in pairwise(steps):
            if step.opname.startswith(_LOADS) and following.opname not in _ATTRIBUTES:
                names = step.argval if isinstance(step.argval, tuple) else [step.argval]
                (called if _start(step) in calls else passed_on).update(names)
        passes_out |= any(type(c) is tuple and "out" in c for c in part.co_consts)
        everything += steps
    operations = {i.opname for i in everything}
    return Usage(
        frozenset(called),
        frozenset(passed_on),
        frozenset(i.argval for i in everything if i.opname in ("STORE_DEREF", "DELETE_DEREF")),
        "STORE_GLOBAL" in operations,
        passes_out or any(map(_writes_array, everything)),
        bool(operations & {"DELETE_GLOBAL", "LOAD_BUILD_CLASS"} or called & _REFLECTIVE),
    )
