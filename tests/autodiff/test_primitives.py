"""Every first-order primitive: its value against NumPy, its derivatives against differences."""

from functools import partial
from itertools import permutations, product

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import neuralode as node
from neuralode.autodiff import rules
from neuralode.autodiff.activations import STANDS_FOR
from neuralode.solvers.switches.holding import IN_PLACE_OF_RULE
from neuralode.tracing.ir import Constant, Primitive, type_of
from neuralode.tracing.primitives.composites import Stencil, spectrum_shape
from neuralode.tracing.primitives.elementwise import PARTIALS
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import bind

rng = np.random.default_rng(0)
A, B = rng.uniform(0.1, 0.9, (2, 3)), rng.uniform(0.1, 0.9, 3)
ROWS = np.array([1, 0, 1])


def placed(mode):
    def reference(a, b):
        result = np.pad(a, ((0, 1), (0, 0)))
        result[1] = b[0] + (result[1] if mode == "add" else 0)
        return result

    params = {"shape": (3, 3), "windows": (((0, 1), (0, 1)), ((1, 1), (0, 1))), "mode": mode}
    return (A, B[None]), params, reference


def convolved(labels):
    """A stride of 2 over zeros on both sides, as a sum over a table of which terms meet."""
    stencil = Stencil((1, 4, 2), (3, 2, 1), (1, 3, 1), (2,), (1,))
    meets = np.fromfunction(lambda j, k, i: j == 2 * i + k - 1, (4, 3, 3))
    first, second, result = ({"x": "bjc", "w": "kcn", "y": "bin"}[k] for k in labels)
    operands = [rng.uniform(0.1, 0.9, getattr(stencil, k)) for k in labels[:2]]
    params = {"labels": labels, "guard": False, "stencil": stencil}
    return operands, params, partial(np.einsum, f"jki,{first},{second}->{result}", meets)


def transformed(lengths, inverse, real):
    def reference(x):
        x = x if real and not inverse else x[..., 0] + 1j * x[..., 1]
        function = getattr(np.fft, "i" * inverse + "r" * real + "fftn")
        y = function(x, lengths, range(len(lengths)), "forward" if inverse else "backward")
        return y if real and inverse else np.stack([y.real, y.imag], -1)

    shape = lengths if real and not inverse else spectrum_shape(lengths, real)
    params = {"lengths": lengths, "inverse": inverse, "real": real}
    return [rng.uniform(0.1, 0.9, shape)], params, reference


# For each primitive, a list of (operands, parameters, the same thing in NumPy).
CASES = {
    "arccosh": [((1 + A,), {}, np.arccosh)],
    "floor_divide": [((np.array([7, -7]), np.array([2, 2])), {}, np.floor_divide)],
    "logical_and": [((A > 0.5, B > 0.5), {}, np.logical_and)],
    "logical_or": [((A > 0.5, B > 0.5), {}, np.logical_or)],
    "logical_not": [((A > 0.5,), {}, np.logical_not)],
    "absolute": [((A - 0.5,), {}, np.abs)],
    "copysign": [((A - 0.5, B - 0.5), {}, np.copysign)],
    "erf": [((A,), {}, scipy.special.erf)],
    "erfc": [((A,), {}, scipy.special.erfc)],
    "lgamma": [((A - 1,), {}, scipy.special.gammaln)],
    "rough_divide": [((A, B), {}, np.divide)],
    "rough_exp": [((A,), {}, np.exp)],
    "rough_log": [((A,), {}, np.log)],
    "scale": [((A, B), {}, np.multiply)],
    "stop_gradient": [((A,), {}, lambda a: A)],
    "seam": [((A,), {}, np.copy)],
    "select": [((A > 0.5, A, B), {}, np.where)],
    "cast": [
        ((A,), {"dtype": np.dtype(float)}, np.copy),
        ((A,), {"dtype": np.dtype(bool)}, lambda a: a != 0),
    ],
    "checked": [((ROWS, ROWS >= 0), {}, lambda index, ok: index)],
    "constant": [((), {"data": Constant(A)}, lambda: A)],
    "broadcast": [((B,), {"shape": (2, 3)}, lambda b: np.array([b, b]))],
    "reshape": [((A,), {"shape": (3, 2)}, lambda a: a.reshape(3, 2))],
    "transpose": [((A[None],), {"axes": (2, 0, 1)}, lambda a: a.transpose(2, 0, 1))],
    "slice": [((A,), {"window": ((1, 1), (2, -2)), "shape": (1, 2)}, lambda a: a[1:, ::-2])],
    "place": [placed("add"), placed("set")],
    "gather": [((A, ROWS), {}, lambda a, rows: a[rows])],
    "scatter_add": [((B, ROWS), {"rows": 2}, lambda b, rows: np.bincount(rows, b))],
    "reduce": [
        ((A,), {"axes": (1,), "kind": kind}, lambda a, kind=kind: getattr(a, kind)(1))
        for kind in ("sum", "max", "min")
    ],
    "convolve": [convolved(labels) for labels in permutations("xwy")],
    "fft": [transformed(*case) for case in product([(3,), (2, 4)], [False, True], [False, True])],
    "contract": [
        ((A, B), {"labels": ("ij", "j", "i"), "guard": guard}, np.matmul) for guard in (False, True)
    ],
}
FIRST_ORDER = [
    p.name
    for p in Primitive.registry.values()
    if not (p.structural or p.multiple or p in STANDS_FOR)  # those: test_activations.py
    and p is not IN_PLACE_OF_RULE  # a mark, which is never applied
    and not p.name.startswith("threefry")  # random bits: see test_noise.py
]


def cases_of(name):
    if name in CASES:
        return CASES[name]
    if not isinstance(ufunc := getattr(np, name, None), np.ufunc):
        raise AssertionError(f"The primitive {name} has no case in CASES.")
    return [((A, B)[: ufunc.nin], {}, ufunc)]


def check_case(primitive, operands, params, reference):
    result = bind(primitive, *operands, **params)
    assert_allclose(result, reference(*operands), rtol=1e-14)
    assert type_of(result) == primitive.infer(*map(type_of, operands), **params)
    if result.dtype.kind != "f" or not operands:
        return
    floating = [k for k, x in enumerate(operands) if x.dtype.kind == "f"]
    start, unflatten = node.flatten([operands[k] for k in floating])
    weights = np.linspace(1, 2, result.size).reshape(result.shape)

    def scalar(function):
        def of_vector(vector):
            merged = dict(enumerate(operands)) | dict(zip(floating, unflatten(vector)))
            return np.sum(weights * np.sin(function(*merged.values())))

        return of_vector

    ours = scalar(lambda *xs: Tracer(bind(primitive, *[lift(x).value for x in xs], **params)))
    theirs, steps = scalar(reference), 1e-4 * np.eye(start.size)

    def slopes(f):
        return lambda x: np.array([f(x + h) - f(x - h) for h in steps]) / 2e-4

    for first in (node.grad(ours), node.jacobian(lambda x: ours(x) * np.ones(start.size))):
        assert_allclose(np.atleast_2d(first(start))[0], slopes(theirs)(start), 1e-4, 1e-7)
    second = slopes(slopes(theirs))(start)
    assert_allclose(node.hessian(ours)(start), second, 1e-3, 1e-5)
    assert_allclose(node.grad(lambda x: node.grad(ours)(x).sum())(start), second.sum(0), 1e-3, 1e-5)


def check_primitive(name):
    for case in cases_of(name):
        check_case(Primitive.registry[name], *case)


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_value_and_two_derivatives(name):
    check_primitive(name)


def test_a_new_primitive_needs_a_case():
    with pytest.raises(AssertionError, match="no case"):
        check_primitive("novel")


@pytest.mark.parametrize(
    ("table", "name", "wrong"),
    [
        (PARTIALS, "tanh", (lambda out, x: 1.001 - out * out,)),
        # The right first derivative, and no second.
        (PARTIALS, "exp", (lambda out, x: node.stop_gradient(out),)),
        (rules._TRANSPOSES, "gather", lambda step, _, ct: Tracer(ct)[1:].value),
    ],
)
def test_a_wrong_rule_is_caught(table, name, wrong, monkeypatch):
    monkeypatch.setitem(table, name, wrong)
    with pytest.raises(AssertionError, match="Not equal"):
        check_primitive(name)
