"""Counter-based random numbers: each is a pure function of a key and a counter.

The generator is Threefry-2×32 with 20 rounds (Salmon et al., 2011). `prelude.h` has it in C.
"""

from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.ir import INT32, INT64, Concrete
from neuralode.tracing.primitives.elementwise import define
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.traces import bind

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def _word(which: int, xp: ModuleType, *args: Concrete) -> Concrete:
    first, second, x, y = (xp.asarray(word).astype(np.uint32) for word in args)
    keys = first, second, first ^ second ^ _PARITY
    with np.errstate(over="ignore"):
        x, y = x + first, y + second
        for k in range(1, 6):
            for bits in _ROTATIONS[1 - k % 2]:
                x = x + y
                y = (y << bits | y >> (32 - bits)) ^ x
            x, y = x + keys[k % 3], y + keys[(k + 1) % 3] + k
    return (x, y)[which].astype(INT32)


_WORDS = [
    define(f"threefry{k}", kinds="i", host=partial(_word, k, np), device=partial(_word, k))
    for k in (0, 1)
]


class Key(NamedTuple):
    """Two int32 words, which name one stream of numbers."""

    first: Tracer
    second: Tracer

    @staticmethod
    def of(seed: Tracer) -> "Key":
        wide = seed.astype(INT64)
        return Key(wide.astype(INT32), (wide // 2**32).astype(INT32))

    def at(self, major: Operand, minor: Operand) -> "Key":
        """The random bits for a counter of two words. They serve as a key in their turn."""
        args = [lift(x).astype(INT32).value for x in (*self, major, minor)]
        return Key(*[Tracer(bind(word, *args)) for word in _WORDS])

    def normal(self, number: Operand, size: int, dtype: np.dtype) -> Tracer:
        """The vector with this `number`, of standard normal draws by Box and Muller's transform.

        Both precisions use the same bits, and so agree to rounding.
        """
        bits = self.at(number, np.arange((size + 1) // 2, dtype=INT32))
        radius = tnp.sqrt(-2 * tnp.log(abs(bits.first.astype(dtype) + 0.5) * 2.0**-31))
        angle = bits.second.astype(dtype) * (np.pi * 2.0**-31)
        if size == 1:
            return radius * tnp.cos(angle)
        return tnp.concatenate([radius * tnp.cos(angle), radius * tnp.sin(angle)])[:size]
