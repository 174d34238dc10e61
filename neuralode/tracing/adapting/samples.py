"""Numbers for the variables of traces that are running, so that a graph can be tried out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import prod, sqrt
from typing import Any

import numpy as np

from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import Concrete, Op, Value, Var

MOST_WORK = 5_000_000  # elements computed for one sample

Change = Callable[[np.ndarray], np.ndarray]  # what stands in for an input of floats


def jitter(size: float) -> Change:
    """Relative noise, which is new at each use."""
    noise = partial(np.random.default_rng(0).uniform, -size, size)
    return lambda x: (x * (1 + noise(x.shape))).astype(x.dtype)


class Inconclusive(BaseException):
    """The comparison cannot be made. No `except Exception` of the user's stops this."""


def _is_opaque(op: Op) -> bool:
    """Whether it holds a loop or a solve, which would take long, or compiling, to run."""
    if op.primitive.name == "custom":
        return op.params["rule"].runner is not None or op.params["rule"].iterates
    if op.primitive.structural and op.primitive.name not in ("call", "cond"):
        return True
    return any(_is_opaque(inner) for graph in op.subgraphs() for inner in graph.ops)


def _work(op: Op) -> float:
    sizes = [prod(x.shape) for x in (*op.args, *op.outs)]
    inner = sum(_work(x) for graph in op.subgraphs() for x in graph.ops)
    # For a matrix product the root counts the multiplications, which are cheap.
    is_product = op.primitive.name in ("contract", "convolve")
    return inner + max(sizes, default=0) + is_product * sqrt(prod(sizes)) / 30


def _sources(var: Var) -> Sequence[Value]:
    if var.value is not None:
        return [var.value]
    if var.op is not None:
        return () if _is_opaque(var.op) else var.op.args
    origin = var.trace.origins.get(var)
    return () if origin is None else [origin]


def _is_input(var: Var) -> bool:
    return var in getattr(var.trace, "inputs", ())


def _rounds(op: Op) -> bool:
    """Noise in a comparison, or before a cut to an integer, would pass a jump off as rounding."""
    is_float = any(x.dtype.kind == "f" for x in op.outs)
    return is_float and op.primitive.name not in ("floor", "ceil", "trunc", "rint")


class Sample:
    """One set of inputs: the examples that the traces were given, moved by a relative `shift`.

    Inputs with no example, and the results of solves, are made up.
    """

    def __init__(self, shift: float) -> None:
        self._shift, self._work = shift, 0.0
        self._values: dict[Var, Concrete] = {}
        self._random, self.is_noisy = np.random.default_rng(0), False

    def altered(self, values: dict[Var, Concrete]) -> "Sample":
        """The same inputs, with these `values` in place of what they lead to."""
        other = Sample(self._shift)
        kept = {x: v for x, v in self._values.items() if _is_input(x) or not _sources(x)}
        other._random, other._values = self._random, kept | values
        return other

    def rounded_otherwise(self) -> "Sample":
        """The same inputs, where each operation errs in its operands' last bits."""
        other = self.altered({})
        other.is_noisy = True
        return other

    def noisy(self, x: Any) -> Concrete:
        if x.dtype.kind != "f":
            return x
        return (x * (1 + np.finfo(x.dtype).eps * self._random.normal(size=x.shape))).astype(x.dtype)

    def __iter__(self) -> Iterator[Var]:
        return iter(self._values)

    def __getitem__(self, value: Value) -> Concrete:
        return self._values[value] if type(value) is Var else to_host(value)

    def compute(self, values: Iterable[Value], makes_up: bool) -> None:
        """Find `values`. Unless it `makes_up` their results, no solve or loop may be needed."""
        order: dict[Var, None] = {}
        stack = [(x, False) for x in values if type(x) is Var]
        while stack:
            var, is_ready = stack.pop()
            if is_ready:
                order[var] = None
            elif var not in self._values and var not in order:
                stack += [(var, True), *[(x, False) for x in _sources(var) if type(x) is Var]]
        for var in order:
            is_made_up = var.op is not None and _is_opaque(var.op)
            self._work += var.type.size if is_made_up or var.op is None else _work(var.op)
            if self._work > MOST_WORK or (is_made_up and not makes_up):
                raise Inconclusive
        for var in order:
            if var not in self._values:
                self._evaluate(var)

    def _evaluate(self, var: Var) -> None:
        op, sources = var.op, [self[x] for x in _sources(var)]
        if op is not None and not _is_opaque(op):
            if self.is_noisy and _rounds(op):
                sources = list(map(self.noisy, sources))
            result = op.primitive.evaluate(*sources, **op.params)
            self._values.update(zip(op.outs, result if op.primitive.multiple else [result]))
            return
        is_float = var.dtype.kind == "f"
        if not sources:
            # One sample has integers other than zero, as a solve that failed does.
            numbers = self._random.uniform(0.5, 1.5, var.shape)
            value = numbers if is_float else np.full(var.shape, 2 * (self._shift < -1))
        elif is_float and self._shift and _is_input(var):
            value = np.asarray(sources[0])
            moves = self._shift * self._random.uniform(0.5, 1, var.shape)
            value = value + np.where(value == 0, abs(moves), value * moves)
        else:
            value = np.asarray(sources[0])
        self._values[var] = np.asarray(value, var.dtype)[()]
