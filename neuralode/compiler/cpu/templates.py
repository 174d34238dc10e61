"""C that is written once for every vector type.

In a template `T` is the element, `V` its vector, `U` the same at any address and `LANES` their
length. Names that end in `_T` get the vector's name there.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import resources
from math import prod

import numpy as np

from neuralode.compiler.codegen.nests import Share
from neuralode.compiler.codegen.text import C_TYPES
from neuralode.compiler.codegen.vectors import Vectors
from neuralode.tracing.ir import INT32, INT64

_COMMON = """
#define EACH_LANE(l) _Pragma("GCC unroll 16") for (int l = 0; l < LANES; l++)
INLINE int adjacent_T(const i64 *at) {
  int all = 1;
  EACH_LANE(l) all &= at[l] == at[0] + l;
  return all;
}"""


@cache
def _header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


class Template:
    """Fills in templates for one dtype, whose vector must fit a register."""

    def __init__(self, vectors: Vectors, dtype: np.dtype) -> None:
        self.vectors, self.dtype, self.lanes = vectors, dtype, vectors.lanes
        self.vector = vectors.type(dtype)
        vectors.in_memory(dtype, "", self.lanes)
        self.define("common", f"{_COMMON}\n{self._transposition()}")

    @classmethod
    def widest(cls, own: Vectors, dtype: np.dtype) -> "Template":
        """For a whole register of `dtype`, whatever lanes the program's `own` vectors have."""
        lanes = own.register_bytes // dtype.itemsize
        return cls(Vectors(lanes, own.register_bytes, own.definitions), dtype)

    def __call__(self, text: str) -> str:
        words = {"T": C_TYPES[self.dtype], "V": self.vector, "U": f"unaligned_{self.vector}"}
        words |= {"LANES": str(self.lanes), "EACH_LANE": f"EACH_OF_{self.lanes}"}
        text = re.sub(r"_T\b", f"_{self.vector}", text)
        return re.sub(r"\b[A-Z_]+\b", lambda match: words.get(match[0], match[0]), text)

    def define(self, name: str, text: str) -> str:
        """Add a definition to the program, once; return `name`."""
        if (key := f"{name} {self.vector}") not in self.vectors.definitions:
            self.vectors.definitions[key] = self(text)
        return name

    def include(self, header: str) -> None:
        self.define(header, _header(header))

    def _transposition(self) -> str:
        """Zips within each 16 bytes, which every processor does fast, then swaps of blocks."""
        n, index = self.lanes, self.vectors.type(INT32 if self.dtype.itemsize == 4 else INT64)
        block, rounds = min(16 // self.dtype.itemsize, n), []
        half = block // 2
        for _ in range(block.bit_length() - 1):
            zips = [
                [k - k % block + side * half + k % block // 2 + k % 2 * n for k in range(n)]
                for side in (0, 1)
            ]
            firsts = [k - k % block + k % block // 2 for k in range(n)]
            rounds.append([(a, a + half, zips[k % 2]) for k, a in enumerate(firsts)])
        while block < n:
            low = [k - block + n if k & block else k for k in range(n)]
            high = [k + block for k in low]
            rounds.append([(k & ~block, k | block, high if k & block else low) for k in range(n)])
            block *= 2
        lines = ["INLINE void transpose_T(V *v) {", "  V w[LANES];"]
        for shuffles in rounds:
            for k, (a, b, picks) in enumerate(shuffles):
                listed = ", ".join(map(str, picks))
                lines.append(f"  w[{k}] = SHUFFLE({index}, v[{a}], v[{b}], {listed});")
            lines.append("  EACH_LANE(l) v[l] = w[l];")
        return "\n".join([*lines, "}"])


def digits(number: str, extents: Sequence[int]) -> list[str]:
    """C for the position along each axis of the point with that `number`, the last the fastest."""
    return [
        f"((unsigned)({number}) / {prod(extents[k + 1 :])}{f' % {n}' if k else ''})"
        for k, n in enumerate(extents)
    ]


def merged(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Extents and strides, with neighbouring axes joined where they act as one."""
    found: list[tuple[int, int]] = []
    for n, stride in axes:
        joins = found and found[-1][1] == n * stride
        found.append((n * found.pop()[0] if joins else n, stride))
    return found


def offset(number: str, extents: Sequence[int], strides: Sequence[int]) -> str:
    """C for where the point with that `number` lies in an array."""
    axes = merged(zip(extents, strides))
    places = digits(number, [n for n, _ in axes])
    return " + ".join(f"(i64){at} * {s}" for at, (_, s) in zip(places, axes) if s) or "0"


def shared_range(turns: int, share: Share | None) -> tuple[str, str]:
    """C for the first of a task's turns, and for the one after its last."""
    if share is None:
        return "0", str(turns)
    task, tasks = share
    return f"((i64){task} * {turns} / {tasks})", f"((i64)({task} + 1) * {turns} / {tasks})"
