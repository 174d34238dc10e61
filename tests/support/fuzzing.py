"""A differential fuzzer: random NumPy programs, run by NumPy, eagerly and compiled.

PYTHONPATH=.:tests python -m support.fuzzing BACKEND FIRST_SEED COUNT
"""

import os
import random
import subprocess
import sys

import numpy as np
import scipy.special

import neuralode as node
from neuralode.compiler.graph.passes import simplify
from neuralode.tracing import trees
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import GROWING, check, type_of
from neuralode.tracing.packing import export, pack, unpack
from neuralode.tracing.primitives import control
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import stage_closed
from support.backends import BACKENDS

EXTENTS = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 26, 33]
PADDINGS = ["same", "valid", "periodic"]
SMOOTH = [np.tanh, np.sin, np.cos, np.arctan, np.negative, np.arcsinh, scipy.special.erf]
UNARY = [
    *SMOOTH,
    *(
        lambda x, f=f: f(np.tanh(x))
        for f in (np.exp, np.expm1, np.sinh, np.cosh, np.tan, np.square)
    ),
    *(lambda x, f=f: f(0.9 * np.tanh(x)) for f in (np.arcsin, np.arccos, np.arctanh, np.log1p)),
    *(lambda x, f=f: f(1.5 + x * x) for f in (np.log, np.sqrt, np.cbrt, np.arccosh, np.reciprocal)),
    *(lambda x, f=f: f(x + 0.123) for f in (np.abs, np.sign, np.floor, np.ceil, np.rint, np.trunc)),
    lambda x: scipy.special.gammaln(2 + scipy.special.erfc(x)),
    lambda x: np.where(x > 0.0123, np.sqrt(x), x),
    lambda x: np.where((x < -0.21) | ~(x <= 0.41), 1.5, np.log(x + 0.3)),
    lambda x: (x * 3 + 0.123).astype(np.int64) // 2 % 3 * x.dtype.type(0.5) * x,
    lambda x: x.astype(np.float32 if x.dtype == np.float64 else np.float64).astype(x.dtype),
]
BINARY = [
    *[np.add, np.subtract, np.multiply] * 3,
    lambda x, y: x / (1 + y * y),
    lambda x, y: np.maximum(x, y + 0.123),
    lambda x, y: np.minimum(x, y + 0.123),
    lambda x, y: np.hypot(x, y + 0.123),
    lambda x, y: np.arctan2(x, 1 + y * y),
    lambda x, y: (1.1 + np.sin(x)) ** np.cos(y),
    lambda x, y: np.copysign(x + 0.123, y + 0.123),
    lambda x, y: np.fmod(x + 0.123, 1.1 + y * y),
    lambda x, y: np.where(x < y + 0.123, x, 2 * y),
    lambda x, y: np.nextafter(x + 0.123, y),
    lambda x, y: x * y.astype(np.float32) + (x > 0.0123) * np.arange(1, 2, dtype=np.int32)[0],
]


def random_slice(rng, n):
    if n == 0 or rng.random() < 0.3:
        return slice(None)
    a, b = sorted((rng.randrange(n), rng.randrange(n)))
    return rng.choice([slice(a, b + 1), slice(a, None), slice(a, b + 1, 2), slice(b, None, -1), a])


def fitted(rng, y, shape):
    """An array made from `y` that broadcasts to `shape`."""
    if y.ndim <= len(shape) and all(a in (1, b) for a, b in zip(y.shape[::-1], shape[::-1])):
        return y
    if not y.size or rng.random() < 0.2:
        return np.sum(y) / (y.size or 1)
    target = tuple(n if rng.random() < 0.7 else 1 for n in shape)
    return np.ravel(y)[np.arange(int(np.prod(target))) % y.size].reshape(target)


def assigned(rng, x, y):
    x = x * 1
    for _ in range(rng.randint(1, 3) if x.ndim else 0):
        view = x.T if rng.random() < 0.3 else x
        index = tuple(random_slice(rng, n) for n in view.shape)
        piece = fitted(rng, y, np.shape(view[index]))
        view[index] = view[index] + piece if rng.random() < 0.5 else piece
    return x


def multiplied(rng, x, y):
    if not x.ndim or not y.size:
        return x
    columns = rng.choice(EXTENTS)
    matrix = np.broadcast_to(fitted(rng, y, (x.shape[-1], columns)), (x.shape[-1], columns))
    return x @ (matrix[:, 0] if rng.random() < 0.2 else matrix) / (1 + x.shape[-1]) ** 0.5


def reduced(rng, x, _):
    axes = tuple(k for k in range(x.ndim) if rng.random() < 0.5)
    function = rng.choice([np.sum, np.mean, np.max, np.min] if x.size else [np.sum])
    if function in (np.max, np.min):  # ties would make the gradient depend on rounding
        x = x + np.linspace(0, 0.0123, x.size, dtype=x.dtype).reshape(x.shape)
    result = function(x, axis=axes, keepdims=rng.random() < 0.3)
    return result / (1 + x.size // max(result.size, 1)) ** 0.5


def gathered(rng, x, y):
    if not x.ndim or not len(x):
        return x
    if rng.random() < 0.5:
        return x[np.array([rng.randrange(len(x)) for _ in range(rng.choice(EXTENTS))])]
    picker = np.ravel(y)[:5] if rng.random() < 0.5 else np.sum(np.ravel(y)[:1])
    return x[np.clip((np.abs(np.nan_to_num(picker)) * 2.123).astype(np.int64), 0, len(x) - 1)]


def layered(rng, x, y):
    for _ in range(rng.randint(2, 3)):
        x = multiplied(rng, x, y)
        x = np.tanh(x + fitted(rng, y, x.shape[-1:]))
    return x


def scattered(rng, x, _):
    if not x.ndim:
        return x
    total = np.zeros_like(x, shape=(rng.choice(EXTENTS), *x.shape[1:]))
    np.add.at(total, np.array([rng.randrange(len(total)) for _ in x], int), x)
    return total / (1 + len(x) / len(total)) ** 0.5


def paired(rng, x, y):
    a, b = np.ravel(x)[:90], np.ravel(y)[:150]
    apart = a[:, None] - b
    force = apart * (1 + apart * apart) ** rng.choice([-0.5, -1.5, -1.2])
    return force.sum(rng.randrange(2)) / (1 + max(force.shape)) ** 0.5


def transformed(rng, x, y):
    if not x.ndim or not x.size:
        return x
    axes = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
    lengths = [rng.choice([x.shape[k], x.shape[k], 6]) for k in axes]
    forward, back = rng.choice([(np.fft.rfftn, np.fft.irfftn), (np.fft.fftn, np.fft.ifftn)])
    spectrum = forward(x, lengths, axes)
    return back(spectrum * (1 + 1j * np.tanh(fitted(rng, y, spectrum.shape))), lengths, axes).real


def convolved(rng, x, y):
    if x.ndim < 2 or not x.size or not y.size:
        return x
    kind = node.Conv2d if x.ndim > 2 and rng.random() < 0.7 else node.Conv1d
    kernel = [rng.randint(1, min(n, 4)) for n in x.shape[-1 - kind.dimensions : -1]]
    options = {"stride": rng.choice([1, 1, 2, 3]), "padding": rng.choice(PADDINGS)}
    layer = kind(x.shape[-1], rng.choice([1, 3, 8, 17]), kernel, **options)
    w = np.ravel(y)[np.arange(np.prod(layer.shape)) % y.size].reshape(layer.shape).astype(x.dtype)
    return layer({"w": w, "b": 0}, x) / np.prod(layer.shape[:-1]).item() ** 0.5


def rearranged(rng, x, y):
    if not x.ndim:
        return np.stack([x, np.sum(y) / (y.size or 1), x * x])
    axis, other = rng.randrange(x.ndim), np.broadcast_to(fitted(rng, y, x.shape), x.shape)
    order = rng.sample(range(x.ndim), x.ndim)
    return rng.choice(
        [
            lambda: np.transpose(x, order),
            lambda: x.reshape([x.shape[k] for k in order]),
            lambda: x.ravel(),
            lambda: np.roll(x, rng.randint(-3, 3), axis),
            lambda: np.concatenate([x, other], axis),
            lambda: np.stack([x, other], axis) if x.ndim < 3 else x,
            lambda: np.pad(x, 1),
            lambda: np.cumsum(x, axis) / (1 + x.shape[axis]),
            lambda: np.diff(x, axis=axis),
            lambda: x[tuple(random_slice(rng, n) for n in x.shape)],
        ]
    )()


def combined(rng, x, y):
    return rng.choice(BINARY)(x, fitted(rng, y, x.shape))


STEPS = [
    assigned,
    multiplied,
    multiplied,
    reduced,
    gathered,
    rearranged,
    rearranged,
    combined,
    combined,
]
STEPS += [layered, scattered, paired, transformed, convolved]
STEPS += [lambda rng, x, _: rng.choice(UNARY)(x)] * 2


def straight_line(seed, inputs, length):
    """The last two values of a random program."""
    rng, values = random.Random(seed), list(inputs)
    for _ in range(length):
        x, y = rng.choice(values[-3:]), rng.choice(values)
        new = rng.choice(STEPS)(rng, x, y).astype(x.dtype)
        values.append(new if new.size <= 6000 else x)
    return values[-2:]


def like(seed, state, other):
    """A random function of both, shaped like `state`."""
    result = straight_line(seed, [other, state], 3)[-1]
    return np.tanh(state * 0.5 + fitted(random.Random(seed), result, state.shape))


class Looping(Rule):
    """A loop of a length that depends on the data, with a branch, a call, a stack and a sum."""

    def __init__(self, seed):
        self.key = seed

    def primal(self, x, y):
        stack, total = Ref.new((GROWING, *x.shape), x.dtype), Ref.new(x.shape, x.dtype)
        graph = stage_closed(
            lambda a, b: [like(self.key, Tracer(a), Tracer(b)).value],
            [type_of(x.value), type_of(y.value)],
        )
        first = np.nan_to_num(np.sum(np.ravel(x)[:1]))
        turns = (np.abs(np.tanh(first)) * 4.123).astype(np.int32) + 1

        def turn(i, state):
            a, b = state
            stack.write(a, i)
            new = control.cond(
                i % 2 == (first > 0.0123),
                lambda: Tracer(control.call(graph, a.value, y.value)[0]),
                lambda: (total.add(b), like(self.key + 1, b, a))[1],
            )
            return new, a

        a, b = control.for_loop(0, turns, turn, (x, -x))
        return [a + b * stack.read(turns // 2) + total.read()]


def mapped(seed, x, y):
    members = random.Random(seed).choice([1, 3, 9, 37])
    rows = np.multiply.outer(np.linspace(-1, 1.1, members, dtype=x.dtype), x)

    def member(row):
        result = Looping(seed)(row, y)[0] if seed % 2 else like(seed, row, y)
        return result, np.sum(result * row) * y

    return control.map_rows(member, rows)


def make_case(seed):
    """A function of two arrays, its arguments, and whether it is plain NumPy."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    dtype, kind = rng.choice([np.float32, np.float64]), rng.random()
    extents = EXTENTS[:9] if kind > 0.7 else [0, *EXTENTS, 130, 1100]
    shapes = [tuple(rng.choice(extents) for _ in range(rng.randint(0, 3))) for _ in "xy"]
    shapes = [shape if np.prod(shape) <= 6000 else shape[:1] for shape in shapes]
    args = [np.array(numbers.normal(size=shape), dtype) for shape in shapes]
    if kind < 0.1 and args[0].size:
        args[0].flat[rng.randrange(args[0].size)] = rng.choice([np.nan, np.inf, -np.inf])
    if kind <= 0.7:
        return (lambda x, y: straight_line(seed, [x, y], 3 + seed % 7)), args, True
    if kind <= 0.85:
        return (lambda x, y: Looping(seed)(x, y)), args, False
    return (lambda x, y: mapped(seed, x, y)), args, False


def with_derivatives(function, plain):
    """Values and tangents; and cotangents, where no loop would make them cost a tangent each."""

    def everything(x, y):
        values, tangents = node.jvp(function, (x, y), (np.cos(x), np.ones_like(y)))
        if not plain:
            return values, tangents
        _, pullback = node.vjp(function, x, y)
        return values, tangents, pullback([np.cos(v) for v in values])

    return everything


def mismatch(got, expected, nearby, dtype):
    """Whether results differ by more than `nearby`, from inputs changed in their last bits, do."""
    for a, b, c in zip(*map(trees.leaves, (got, expected, nearby)), strict=True):
        a, b, c = np.asarray(a), np.asarray(b), np.asarray(c)
        if a.shape != b.shape or a.dtype != b.dtype:
            return f"{a.dtype}{a.shape} for {b.dtype}{b.shape}"
        finite = np.isfinite(b) & np.isfinite(c)
        scale = np.abs(b[finite]).max(initial=1) * (2e-4 if dtype == np.float32 else 1e-10)
        allowed = scale + 4 * np.abs(b - c)[finite].max(initial=0)
        wrong = np.where(
            finite, ~(np.abs(a - b) <= allowed), np.isfinite(a) & ~np.isfinite(c) & ~np.isfinite(b)
        )
        if wrong.any():
            return f"{a[wrong][:3]} for {b[wrong][:3]}"
    return None


def fuzz(backend, seeds):
    """The mismatches among these programs, which are compiled as one."""
    cases = [make_case(seed) for seed in seeds]
    functions = [with_derivatives(function, plain) for function, _, plain in cases]
    values, layout = pack(tuple(args for _, args, _ in cases))
    graph, captured, result = trace_function(
        lambda *all_args: [f(*args) for f, args in zip(functions, all_args)],
        layout,
        list(map(type_of, values)),
    )
    check(graph)
    compiled = export(unpack(result, BACKENDS[backend](graph, [*captured, *values])))
    problems = []
    for seed, (function, args, plain), everything, got in zip(seeds, cases, functions, compiled):
        dtype = args[0].dtype
        # A cast to float32 inside a program limits the accuracy of a float64 one.
        single = dtype == np.float32 or ":f32" in str(simplified(function, args))
        accuracy = np.float32 if single else dtype
        nudge = dtype.type(1 + 4 * np.finfo(dtype).eps)
        eager, nearby = (export(everything(*a)) for a in (args, [x * nudge for x in args]))
        if dtype == np.float32 and mismatch(got, eager, nearby, accuracy):
            # A nudge can leave the eager run's own rounding as it was. Double precision shows it.
            nearby = export(everything(*[x.astype(np.float64) for x in args]))
        if problem := mismatch(got, eager, nearby, accuracy):
            problems.append(f"seed {seed}: {backend} gives {problem}")
        if plain and (problem := mismatch(eager[0], function(*args), nearby[0], accuracy)):
            problems.append(f"seed {seed}: eager gives {problem} from NumPy")
    return problems


def simplified(function, args):
    values, layout = pack(tuple(args))
    return simplify(trace_function(function, layout, list(map(type_of, values))).graph)


def sanitizer_environment():
    """The address sanitizer has to be loaded before Python is."""
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    return os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}


def main(backend, first, count, batch=10):
    if backend.startswith("sanitized") and "libasan" not in os.environ.get("LD_PRELOAD", ""):
        os.execve(sys.executable, sys.orig_argv, sanitizer_environment())
    failures = 0
    for start in range(int(first), int(first) + int(count), int(batch)):
        try:
            with np.errstate(all="ignore"):
                problems = fuzz(backend, range(start, start + int(batch)))
        except Exception as error:
            if int(batch) == 1:
                raise
            problems = [f"seeds from {start}: {error!r:.300}"]
        failures += len(problems)
        print(*problems, sep="\n", end="\n" * bool(problems), flush=True)
    print(f"{count} programs on {backend}: {failures} mismatches")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
