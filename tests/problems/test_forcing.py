"""`Interpolated` with traced data, and its derivative, against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.interpolate import CubicSpline, make_interp_spline

import neuralode as node
from neuralode.compiler.graph.passes import simplify
from neuralode.problems.functions.traced import FunctionSpec, trace
from neuralode.tracing.ir import FLOAT64, Type
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import stage

SPLINES = {
    "constant": lambda x, y: make_interp_spline(x, y, 0),
    "linear": lambda x, y: make_interp_spline(x, y, 1),
    "cubic": lambda x, y: CubicSpline(x, y, bc_type="natural"),
}


def knots(n, seed=0, *row):
    rng = np.random.default_rng(seed)
    return np.cumsum(rng.uniform(0.2, 1, n)), rng.normal(size=(n, *row))


def differences(f, x, h=1e-6):
    return np.array([(f(x + h * e) - f(x - h * e)) / (2 * h) for e in np.eye(len(x))])


def operations(graph):
    for op in graph.ops:
        yield op
        for inner in op.subgraphs():
            yield from operations(inner)


@pytest.mark.parametrize("kind", SPLINES)
@pytest.mark.parametrize("n", [2, 3, 4, 9])
def test_the_derivative_is_scipys_inside_and_zero_outside(kind, n):
    x, y = knots(n, 0, 2)
    t, curve = np.r_[x, np.linspace(x[0], x[-1], 20)], node.Interpolated(x, y, kind)
    assert_allclose(curve.derivative(t), SPLINES[kind](x, y)(t, 1), atol=1e-12)
    assert curve.derivative([x[0] - 1, x[-1] + 1]).tolist() == [[0, 0], [0, 0]]
    assert curve.derivative(x[0]).shape == (2,)


def test_a_long_spline_on_very_uneven_knots_is_exact():
    rng = np.random.default_rng(1)
    for widths in (10 ** rng.uniform(-4, 2, 500), np.ones(500), 1.05 ** np.arange(300)):
        x, y = np.cumsum(widths), rng.normal(size=len(widths))
        t = x[:-1] + 0.3 * np.diff(x)
        assert_allclose(node.Interpolated(x, y, "cubic")(t), SPLINES["cubic"](x, y)(t), rtol=1e-9)


@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_gradients_reach_the_times_and_the_values(kind):
    z, t = np.concatenate(knots(6)), np.linspace(0.9, 2.4, 7)

    def ours(z):
        curve = node.Interpolated(z[:6], z[6:], kind)
        return np.sum(curve(t) * curve.derivative(t))

    def scipys(z):
        spline = SPLINES[kind](z[:6], z[6:])
        return np.sum(spline(t) * spline(t, 1))

    assert_allclose(node.grad(ours)(z), differences(scipys, z), rtol=1e-6, atol=1e-6)
    assert_allclose(node.hessian(ours)(z), differences(node.grad(ours), z), rtol=1e-5, atol=1e-4)


def test_traced_data_keep_their_precision_and_unsorted_times_give_nan(xp):
    @node.jit
    def read(x, y):
        curves = [node.Interpolated(x, y, kind) for kind in SPLINES]
        return np.stack([f(1.5) for curve in curves for f in (curve, curve.derivative)])

    x, y = knots(5)
    found = read(xp.asarray(x), xp.asarray(y, np.float32))
    expected = [make(x, y)(1.5, order) for make in SPLINES.values() for order in (0, 1)]
    assert found.dtype == np.float32
    assert_allclose(node.cpu(found), expected, rtol=1e-5)
    unsorted = read(xp.asarray(x[[0, 1, 2, 4, 3]]), xp.asarray(y, np.float32))
    assert np.isnan(node.cpu(unsorted)[[0, 2, 3, 4, 5]]).all()


@pytest.mark.parametrize(("kind", "compile", "n"), [("linear", False, 3), ("cubic", True, 16)])
def test_each_member_is_controlled_by_its_own_spline(kind, compile, n, xp):
    """u' = X'(t) cos(t), on a span that is wider than the times."""
    data = np.stack([np.concatenate(knots(n, seed)) for seed in range(2)])

    def f(u, p, t):
        return node.Interpolated(p[:n], p[n:], kind).derivative(t) * np.cos(t)

    def total(data):
        members = node.EnsembleProblem(node.ODEProblem(f, xp.array(0.0), (0, n)), p=data)
        return np.sum(node.solve(members, compile=compile, rtol=1e-8, atol=1e-8).u_final)

    def exact(z):
        spline = SPLINES[kind](z[:n], z[n:])
        return quad(lambda t: spline(t, 1) * np.cos(t), z[0], z[n - 1], points=z[1 : n - 1])[0]

    value, gradient = node.cpu(node.value_and_grad(total)(xp.asarray(data)))
    assert value == pytest.approx(sum(map(exact, data)), abs=1e-6)
    assert_allclose(gradient, [differences(exact, z) for z in data], atol=1e-5)


def test_a_spline_made_inside_f_is_solved_for_once():
    def f(u, p, t):
        return node.Interpolated(p[0], p[1], "cubic").derivative(t)

    def largest_inside(x, y):
        spec = FunctionSpec("f", f, (Tracer(x), Tracer(y)), lift(0.0, weak=False))
        assert {op.outs[0].type.size for op in trace(spec).function.graph.ops} == {1}
        return []

    for hoist in (False, True):
        stage(largest_inside, [Type((100,), FLOAT64)] * 2, hoist)


def test_no_step_of_the_adjoint_touches_a_whole_table():
    times = np.arange(1000.0)

    def loss(values):
        inflow = node.Interpolated(times, values, "cubic")
        doses = node.TimedEvent(times + 0.5, lambda u, p, t, dose: u + dose, values=values)
        problem = node.ODEProblem(lambda u, p, t: inflow(t) - u, 0.0, (0, 1000))
        return node.solve(problem, events=[doses]).u_final

    graph, _ = stage(lambda x: [node.grad(loss)(Tracer(x)).value], [Type((1000,), FLOAT64)])
    loops = [op.params["body"] for op in simplify(graph).ops if op.primitive.name == "while"]
    sizes = [x.type.size for body in loops for op in operations(body) for x in op.outs]
    assert 1 < max(sizes) < 100
