"""Writing C: indented lines, scoped temporaries, and the spelling of scalar operations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np

from neuralode.tracing.ir import BOOL, FLOAT32, FLOAT64, INT32, INT64

C_TYPES = {BOOL: "u8", INT32: "i32", INT64: "i64", FLOAT32: "f32", FLOAT64: "f64"}
BLOCK_BARRIER = "block_barrier();"
OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
    "logical_and": "&",
    "logical_or": "|",
}
_TEMPLATES = {
    "negative": "-{0}",
    "logical_not": "!{0}",
    "select": "{0} ? {1} : {2}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
    "scale": "{0} == 0 ? 0 : {0} * {1}",
    "checked": "checked({0}, {1}, status)",
    "reserve": "reserve({0}, capacity, status)",
    "threefry0": "threefry0({0}, {1}, {2}, {3})",
    "threefry1": "threefry1({0}, {1}, {2}, {3})",
}
_INTEGER_TEMPLATES = {
    "absolute": "{0} < 0 ? -{0} : {0}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "fmod": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
    "floor_divide": "{1} == 0 ? 0 : {1} == -1 ? -{0} : "
    "{0} / {1} - ({0} % {1} != 0 && ({0} < 0) != ({1} < 0))",
}
_LIBRARY_NAMES = {"absolute": "fabs", "power": "pow"}


def literal(value: np.generic) -> str:
    """A number, exactly."""
    number: Any = value.item()
    if value.dtype.kind != "f":
        text = f"{number + 1}LL - 1" if number == -(2**63) else str(int(number))
        return f"({C_TYPES[value.dtype]})({text})" if value.dtype == INT64 or number < 0 else text
    if not np.isfinite(number):
        name = "NOT_A_NUMBER" if np.isnan(number) else "INFINITE" if number > 0 else "-INFINITE"
        return f"(({C_TYPES[value.dtype]}){name})"
    text = repr(number) + ("f" if value.dtype == FLOAT32 else "")
    return f"({text})" if text.startswith("-") else text


def truncation_guard(x: str, source: np.dtype, result: np.dtype) -> tuple[str, str]:
    """The test that the float `x` fits an integer, and the float to convert if it does not.

    Out of range, C leaves the result undefined. This is what NumPy gives on x86.
    """
    least = literal(source.type(np.iinfo(result).min))
    return f"({x} > {least}) & ({x} < -{least})", least


def scalar_operation(name: str, args: Sequence[str], source: np.dtype, result: np.dtype) -> str:
    """An elementwise primitive on scalars, whose last operand has the dtype `source`."""
    if name == "cast" and source.kind == "f" and result.kind == "i":
        fits, otherwise = truncation_guard(args[0], source, result)
        return f"({C_TYPES[result]})({fits} ? {args[0]} : {otherwise})"
    if name == "cast":
        return f"{args[0]} != 0" if result == BOOL else f"({C_TYPES[result]}){args[0]}"
    if name in OPERATORS:
        return f"{args[0]} {OPERATORS[name]} {args[1]}"
    if source.kind == "i" and name in _INTEGER_TEMPLATES:
        return _INTEGER_TEMPLATES[name].format(*args)
    if name in _TEMPLATES:
        return _TEMPLATES[name].format(*args)
    function = _LIBRARY_NAMES.get(name, name.replace("arc", "a")) + (
        "f" if source == FLOAT32 else ""
    )
    return f"MATH({function})({', '.join(args)})"


class Code:
    """The lines of one C function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._scopes: list[dict[str, tuple[str, object]]] = [{}]
        self._names = count()

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes) + text)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def recall(self, text: str) -> str | None:
        return next((scope[text][0] for scope in reversed(self._scopes) if text in scope), None)

    def note(self, text: str, name: str, source: object = None) -> None:
        """Record that `name` holds the value of `text`, until `source` changes."""
        self._scopes[-1][text] = name, source

    def temporary(self, type: str, text: str, source: object = None) -> str:
        """A constant that holds the value of `text`, written out once in each scope."""
        name = self.recall(text)
        if name is None:
            name = self.name("t")
            self.line(f"const {type} {name} = {text};")
            self.note(text, name, source)
        return name

    def variable(self, type: str, text: str | None = None) -> str:
        name = self.name("a")
        self.line(f"{type} {name};" if text is None else f"{type} {name} = {text};")
        return name

    def forget(self, source: object = None) -> None:
        """Forget the values read from `source`, or with none given, all values."""
        for scope in self._scopes:
            for text in [t for t, (_, origin) in scope.items() if source in (None, origin)]:
                del scope[text]
