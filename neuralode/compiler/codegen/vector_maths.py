"""Branch-free exp, log, sin and their kin for SIMD vectors, as C function bodies over `a`, `b`.

The C library's versions take one number at a time, which costs a network most of its speed.
In a body, `T` is the vector type, `I` the integer vector of its size and `U` its unsigned twin.
`AT_MOST(limit, a)` and `AT_LEAST(limit, a)` let a NaN in `a` pass; `BITS` and `FLOATS` turn a `T`
into a `U` and back.
"""

import re
from collections.abc import Sequence
from math import factorial, log
from typing import NamedTuple

import numpy as np

from neuralode.compiler.codegen.text import literal
from neuralode.tracing.ir import FLOAT32, FLOAT64


class _Format(NamedTuple):
    mantissa: int
    bias: int
    ln2: tuple[float, float]  # the first part is short, so that its multiples are exact
    exp_terms: int
    log_terms: int
    exp_range: float  # beyond it, exp is 0 or infinite
    tanh_range: float  # beyond it, tanh is 1
    # tanh(r) / r is the ratio of two polynomials in r², which start with 1 and go on with these.
    tanh_terms: tuple[tuple[float, ...], tuple[float, ...]]
    half_pi: tuple[float, ...]
    sine_terms: int
    sine_range: float  # within it, the parts of half_pi reduce the angle accurately


_FORMATS = {
    FLOAT64: _Format(
        52, 1023, (0.6931471803691238, 1.9082149292705877e-10), 13, 10, 750.0, 20.0,
        ((0.11109932613727601, 0.0010574159617244966), (0.4444326594706035, 0.015868302453817516)),
        (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
        8, 1e5,
    ),
    FLOAT32: _Format(
        23, 127, (0.693359375, -2.1219444005469057e-4), 7, 4, 105.0, 10.0,
        ((), (0.33333250811988613, -0.02213367335766706)),
        (1.5703125, 4.837512969970703e-4, 7.549533620476723e-8, 2.5633440682570896e-12), 5, 2e3,
    ),
}  # fmt: skip
BRANCH_FREE = ("exp", "expm1", "tanh", "log", "log1p")
NAMES = (*BRANCH_FREE, "sin", "cos", "power")


class _Formulas:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.format = dtype, _FORMATS[dtype]
        # Adding this rounds to a whole number, and leaves that number in the low bits.
        self.rounder = self.number(1.5 * 2**self.format.mantissa)

    def number(self, x: float) -> str:
        return literal(self.dtype.type(x))

    def splat(self, x: float) -> str:
        return f"({self.number(x)} - (T){{0}})"

    def polynomial(self, x: str, coefficients: Sequence[float]) -> str:
        """Estrin's scheme, whose short chains of dependent operations suit a lone vector."""
        terms = [self.number(c) for c in coefficients]
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2])
            terms = [f"({a} + {b} * {x})" for a, b in pairs] + terms[len(terms) & ~1 :]
            x = f"({x} * {x})"
        return terms[0]

    def clamp(self, low: float, high: float) -> str:
        return f"a = AT_MOST({self.splat(high)}, AT_LEAST({self.splat(low)}, a)); "

    def split_exp(self) -> str:
        """Whole `k` and small `p` with exp(a) = 2^k (1 + p)."""
        high, low = map(self.number, self.format.ln2)
        series = [1 / factorial(n) for n in range(2, self.format.exp_terms + 1)]
        return (
            f"const T z = a * {self.number(1 / log(2))} + {self.rounder}, n = z - {self.rounder}; "
            f"const T r = (a - n * {high}) - n * {low}; "
            f"const T p = r + r * r * {self.polynomial('r', series)}; "
            f"const I k = (I)((U)z - (U)({self.rounder} - (T){{0}})); "
        )

    def two_to(self, k: str) -> str:
        return f"(T)(((U)({k}) + {self.format.bias}) << {self.format.mantissa})"

    def exp(self) -> str:
        # Two factors, since 2^k alone may overflow or be subnormal where the result is not.
        scaled = f"(1 + p) * {self.two_to('k >> 1')} * {self.two_to('k - (k >> 1)')}"
        limit = self.format.exp_range
        return f"{self.clamp(-limit, limit)}{self.split_exp()}return {scaled};"

    def expm1(self) -> str:
        return (
            f"{self.clamp(-2 * self.format.tanh_range, self.format.exp_range)}{self.split_exp()}"
            f"const T s = {self.two_to('k >> 1')}, q = {self.two_to('k - (k >> 1)')}; "
            f"return PICK(a > 40, (1 + p) * s * q, s * q * p + (s * q - 1));"
        )

    def tanh(self) -> str:
        """With |a| = r + k ln(2) / 2, the addition formula joins a fraction p / q for tanh(r) to
        tanh(k ln(2) / 2) = (2^k - 1) / (2^k + 1), so that one division serves both.

        The fraction is exact at Chebyshev points, and within 7e-18 or 3e-9 between them.
        """
        (above, below), bits = self.format.tanh_terms, self.format.mantissa
        p = f"r + r * w * {self.polynomial('w', above)}" if above else "r"
        rounder = self.number(1.5 * 2**bits + self.format.bias - 1)
        return (
            f"const U sign = BITS(a) & BITS({self.splat(-0.0)}); "
            f"a = AT_MOST({self.splat(self.format.tanh_range)}, FLOATS(BITS(a) ^ sign)); "
            f"const T z = a * {self.number(2 / log(2))} + {rounder}; "
            f"const T r = a - (z - {rounder}) * {self.number(log(2) / 2)}; const T w = r * r; "
            f"const T p = {p}; const T q = 1 + w * {self.polynomial('w', below)}; "
            f"const T e = FLOATS(BITS(z) << {bits}) - {self.number(0.5)}, s = q + p; "
            "return FLOATS(BITS((e * s + p) / (e * s + q)) | sign);"
        )

    def _split_log(self) -> str:
        """log(x) = n ln 2 + f - h + rest, as log(1 + f) = 2 atanh(s) with s = f / (2 + f)."""
        bits = self.format.mantissa
        series = [2 / (2 * n + 3) for n in range(self.format.log_terms)]
        tiny = self.number(float(np.finfo(self.dtype).tiny))
        return (
            f"const I small = x < {tiny}; "
            f"const T y = PICK(small, x * {self.number(2.0**bits)}, x); "
            f"const I k = (I)((U)y - (U){self.splat(0.5**0.5)}) >> {bits}; "
            f"const T f = (T)((U)y - ((U)k << {bits})) - 1, s = f / (2 + f), z = s * s; "
            f"const T n = (T)((U)(k - (small & {bits})) + (U)({self.rounder} - (T){{0}})) "
            f"- {self.rounder}; "
            f"const T h = f * f / 2, rest = s * (h + z * {self.polynomial('z', series)}); "
        )

    def _log(self, correction: str) -> str:
        (high, low), infinite = map(self.number, self.format.ln2), self.splat(np.inf)
        return self._split_log() + (
            f"const T usual = n * {high} + (f - (h - (rest + (n * {low}{correction})))); "
            f"const T edge = PICK(x == 0, -{infinite}, PICK(x < 0, {self.splat(np.nan)}, x)); "
            f"return PICK((x > 0) & (x < {infinite}), usual, edge);"
        )

    def log(self) -> str:
        return "const T x = a; " + self._log("")

    def log1p(self) -> str:
        return "const T x = 1 + a; " + self._log(" + (a - (x - 1)) / x")

    def power(self) -> str:
        """exp(b log a), with the logarithm in two parts whose first multiplies `b` exactly."""
        (high, low), half = map(self.number, self.format.ln2), self.format.mantissa // 2 + 2
        library = f"MATH(pow{'f' if self.dtype == FLOAT32 else ''})"
        return (
            f"const T x = a; {self._split_log()}const T big = n * {high}; "
            f"const T first = FLOATS(BITS(big + (f - h)) >> {half} << {half}); "
            f"const T second = (((big - first) + f) - h) + (rest + n * {low}); "
            f"const T b_first = FLOATS(BITS(b) >> {half} << {half}), exact = b_first * first; "
            "const T extra = (b - b_first) * first + b * second, sum = exact + extra; "
            f"T v; {{ T a = sum; {self.exp().replace('return', 'v =')} }} "
            "v += v * ((exact - sum) + extra); "
            "const I odd = ~((x > 0) & (b <= 8) & (b >= -8) & (sum < 80) & (sum > -80)) "
            f"| (x == {self.splat(np.inf)}); "
            "if (ANY(odd)) for (int l = 0; l < LANES; l++) "
            f"if (odd[l]) v[l] = {library}(x[l], b[l]); "
            "return v;"
        )

    def _sine(self, quarter_turns: int, name: str) -> str:
        terms, limit = range(1, self.format.sine_terms + 1), self.number(self.format.sine_range)
        odd = self.polynomial("w", [(-1) ** n / factorial(2 * n + 1) for n in terms])
        even = self.polynomial("w", [(-1) ** n / factorial(2 * n) for n in terms])
        steps = "".join(f"r -= n * {self.number(part)}; " for part in self.format.half_pi)
        library = f"MATH({name}{'f' if self.dtype == FLOAT32 else ''})"
        return (
            f"const T z = a * {self.number(2 / np.pi)} + {self.rounder}, n = z - {self.rounder}; "
            f"T r = a; {steps}const T w = r * r; const U k = (U)z + {quarter_turns}; "
            f"T v = PICK((k & 1) != 0, 1 + w * {even}, r + r * w * {odd}); "
            f"v = PICK((k & 2) != 0, -v, v); "
            f"if (ANY((a > {limit}) | (a < -{limit}))) for (int l = 0; l < LANES; l++) "
            f"if (a[l] > {limit} || a[l] < -{limit}) v[l] = {library}(a[l]); return v;"
        )

    def sin(self) -> str:
        return self._sine(0, "sin")

    def cos(self) -> str:
        return self._sine(1, "cos")


def body(name: str, dtype: np.dtype) -> str:
    """The statements of the function `name`, one of `NAMES`."""
    return str(getattr(_Formulas(dtype), name)())


def side_by_side(name: str, dtype: np.dtype, count: int) -> str:
    """The statements of a `BRANCH_FREE` function, in place on `count` vectors at the pointer `a`.

    Each statement is done for all of them before the next. A processor looks too short a way ahead
    to overlap these long chains by itself.
    """
    *statements, result = body(name, dtype).rstrip(";").split("; ")
    statements = ["T a = THOSE[]", *statements, result.replace("return", "THOSE[] =")]
    lines = [
        re.sub(r"\b(?!const\b)[a-z]+\b", rf"\g<0>{k}", line).replace("THOSE[]", f"a[{k}]")
        for line in statements
        for k in range(count)
    ]
    return "; ".join(lines) + ";"


def gpu_tanh() -> str:
    """The same tanh for one double. CUDA's has two branches, and a warp mostly runs both."""
    words = {
        "T": "f64",
        "U": "i64",
        "BITS": "__double_as_longlong",
        "FLOATS": "__longlong_as_double",
    }
    text = body("tanh", FLOAT64).replace(" - (T){0}", "")
    text = re.sub(r"\b[A-Z]+\b", lambda match: words.get(match[0], match[0]), text)
    return (
        "INLINE f64 AT_MOST(f64 limit, f64 a) { return limit < a ? limit : a; }\n"
        f"INLINE f64 tanh_f64(f64 a) {{ {text} }}"
    )
