"""The inline vector functions, against NumPy in higher precision, over their whole range."""

import numpy as np
import pytest

from neuralode.compiler.codegen import vector_maths
from neuralode.tracing.ir import type_of
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import stage_closed
from support.backends import BACKENDS, each_backend

ULPS = {"exp": 1.5, "expm1": 2, "tanh": 3.5, "log": 1, "log1p": 1.5, "sin": 2.5, "cos": 2.5}
EXPONENTS = [-7.9, -0.126, 0.0, 0.874, 3.0, 30.5]
FUNCTIONS = {name: getattr(np, name) for name in vector_maths.NAMES if name != "power"}
FUNCTIONS |= {n: lambda x, n=n: np.power(x, x.dtype.type(np.float32(n)) + 0 * x) for n in EXPONENTS}
ULPS |= dict.fromkeys(EXPONENTS, 3)


def arguments(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    smallest, largest = np.log2(limits.smallest_subnormal), np.log2(limits.max) - 0.001
    sizes = np.concatenate(
        [
            2 ** rng.uniform(smallest, largest, 30_000),
            rng.uniform(0, 1.1 * -np.log(limits.smallest_subnormal), 30_000),
            rng.uniform(0, 4, 30_000),
            1 + rng.normal(size=5000) * 1e-3,
            np.arange(1, 1000) * np.pi / 2,
            [0, 1, limits.tiny, limits.smallest_subnormal, limits.max, np.inf, np.nan],
        ]
    )
    return np.concatenate([sizes, -sizes]).astype(dtype)


@each_backend("native", "sse2", "clang")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_errors_in_ulps(backend, dtype):
    wide = np.float64 if dtype == np.float32 else np.longdouble
    if np.finfo(wide).eps >= np.finfo(dtype).eps:
        pytest.skip("needs a long double wider than a double")
    x = arguments(dtype)
    graph = stage_closed(lambda v: [f(Tracer(v)).value for f in FUNCTIONS.values()], [type_of(x)])
    for name, got in zip(FUNCTIONS, BACKENDS[backend](graph, [x])):
        with np.errstate(all="ignore"):
            exact = FUNCTIONS[name](x.astype(wide))
            rounded = exact.astype(dtype)
            finite = np.isfinite(rounded)
            error = np.abs(got - exact)[finite] / np.spacing(np.abs(rounded[finite]))
        np.testing.assert_array_equal(got[~finite], rounded[~finite], name)
        assert error.max() <= ULPS[name], (name, x[finite][error.argmax()], error.max())
