"""`scan`, `while_loop` and `cond`, against Python's own loops and closed forms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import neuralode as node
from neuralode.compiler.graph.passes import prepare
from support import backends

XS = np.linspace(0.1, 1, 6)


def compiled(f):
    return node.jit(f, eager_fallback=False)


def python_scan(f, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for k in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[k] = f(carry, xs[k])
    return carry, np.stack(ys)


class Filter:
    """A bound method with a Python `if`, `math`, a new buffer and a kept one."""

    def __init__(self, gain):
        self.gain, self.scratch = gain, np.zeros(2)

    def step(self, carry, x):
        new = np.zeros(2)
        self.scratch[0], self.scratch[1] = math.sin(carry["h"][0]), x * self.gain
        new[:] = self.scratch + carry["h"][::-1]
        if new[0] > 1:
            new /= 3
        return {"h": new, "turns": carry["turns"] + 1}, new[0] * carry["turns"]


def filtered(v, scan=node.scan):
    last, ys = scan(Filter(v[0]).step, {"h": v[1:3], "turns": 0}, v[3] * XS, reverse=True)
    return np.sum(last["h"] ** 2) + ys @ XS


def test_scan_and_its_derivatives_are_those_of_a_python_loop(xp):
    def derivatives(f, v):
        def curvature(v):
            return node.grad(f)(v)[0] + node.jvp(f, (v,), (v * 0 + 1,))[1]

        return *node.value_and_grad(f)(v), node.hessian(f)(v), node.grad(curvature)(v)

    v = np.array([0.7, 0.2, 0.9, 1.3])
    expected = derivatives(lambda v: filtered(v, python_scan), v)
    assert expected[0] == pytest.approx(filtered(v, python_scan))
    found = compiled(lambda v: derivatives(filtered, v))(xp.asarray(v))
    found += node.value_and_grad(filtered)(xp.asarray(v))
    for ours, theirs in zip(found, expected + expected):
        assert_allclose(node.cpu(ours), theirs, rtol=1e-11)


def test_the_program_does_not_grow_with_the_count():
    def size(count):
        gradient = node.grad(lambda a, xs: node.scan(lambda c, x: (np.sin(a * c + x), c), a, xs)[0])
        graph = backends.traced(gradient, [0.5, np.arange(count) / count])[1]
        return str(prepare(graph).graph).count("\n")

    assert size(20) == size(2000)


def test_the_carry_takes_the_dtype_that_the_body_gives_it():
    def sums(xs):
        first = {"sum": 0, "turn": 1, "zeros": np.zeros(2), "seen": False, "name": "a"}

        def step(c, x):
            new = {"sum": c["sum"] + x, "turn": 1j * c["turn"], "zeros": c["zeros"] + x}
            return c | new | {"seen": True}, ~c["seen"]

        return node.scan(step, first, xs), node.scan(lambda c, x: (c, x), 1.0, xs[:0])

    (last, firsts), (same, none) = compiled(sums)(np.float32(XS))
    assert last["sum"].dtype == last["zeros"].dtype == none.dtype == np.float32
    assert last["sum"] == pytest.approx(XS.sum()) and last["turn"] == -1 and last["name"] == "a"
    assert firsts.tolist() == [True] + [False] * 5 and same == 1 and none.shape == (0,)


def heron(a):
    def is_far(state):
        return abs(state[0] ** 2 - a) > 1e-13 * a and state[1] < 100

    return node.while_loop(is_far, lambda s: ((s[0] + a / s[0]) / 2, s[1] + 1), (1, 0))[0]


def signed_root(a):
    return node.cond(a > 0, heron, lambda x: -np.sqrt(-x), a)


@backends.each_backend("native", "emulator", "gpu", "gpu-kernels")
def test_each_member_takes_its_own_branch_and_turns(backend):
    def derivatives(a):
        total = node.grad(lambda a: np.sum(node.vmap(signed_root)(a)))
        each = node.vmap(lambda a: (signed_root(a), node.hessian(signed_root)(a)))
        guarded = node.vmap(lambda a: doubled(a) if a > 0 else a)
        return *each(a), total(a), guarded(a)

    def doubled(a):  # which would never end for a negative number
        return node.while_loop(lambda x: x < 10, lambda x: 2 * x, a)

    a = np.array([2.0, -4.0, 0.25, 1e6, -0.5])
    roots, curvatures, slopes, guarded = backends.run(backend, derivatives, [a])
    assert_allclose(roots, np.sign(a) * abs(a) ** 0.5)
    assert_allclose(slopes, 0.5 * abs(a) ** -0.5)
    assert_allclose(curvatures, -0.25 * np.sign(a) * abs(a) ** -1.5)
    assert_allclose(guarded, [16, -4, 16, 1e6, -0.5])


def power(a, n):
    return node.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * a), (0, 1.0))[1]


def test_reverse_mode_has_room_for_any_number_of_turns(xp):
    for n in (0, 3, 50_000):
        slope = node.grad(power)(xp.asarray(1.0001), n)
        assert float(slope) == pytest.approx(n * 1.0001 ** (n - 1))


def test_a_loop_that_tests_a_gradient_ends_although_a_stack_is_too_short():
    def newton(a):
        value, slope = node.value_and_grad(power)(a, 2000)
        return a - (value - 2) / slope

    found = node.while_loop(lambda a: not abs(power(a, 2000) - 2) < 1e-9, newton, 1.0)
    assert found == pytest.approx(2 ** (1 / 2000), rel=1e-12)


def test_a_body_may_solve_and_its_first_failure_is_raised():
    def grown(rate, gap):
        def step(state, _):
            problem = node.ODEProblem(lambda u, p, t: p * u * u, state[0], state[1:], rate)
            u = node.solve(problem, node.BS3(), saveat=[], rtol=1e-8).u_final
            return (u, state[2], state[2] + gap), None

        return node.scan(step, (1.0, 0.0, 0.5), length=4)[0][0]

    both = compiled(node.value_and_grad(grown, (0, 1)))
    value, slopes = both(0.5, 0.2)  # 1 / (1 - rate * (0.5 + 3 * gap))
    assert_allclose([value, *slopes], np.array([0.45, 1.1, 1.5]) / 0.45**2, rtol=1e-5)
    with pytest.raises(node.SolverError, match=r"t = (0\.9999|1\.0000)"):
        both(1.0, 0.4)


def test_a_failure_counts_only_on_the_branch_that_is_taken():
    def shared(a):  # it raises unless both rows are equal
        return node.vmap(lambda x: x, out_axes=None)(np.stack([a, a * a]))

    def f(a):
        return node.cond(a < 2, shared, lambda a: shared(a) if a > 5 else -a, a)

    g = compiled(f)
    assert [g(1.0), g(3.0)] == [f(1.0), f(3.0)] == [1, -3]
    for a in (0.5, 6.0):
        with pytest.raises(ValueError, match="out_axes is None"):
            g(a)


def test_a_solve_holds_the_switches_in_branches_and_maps():
    def f(u, p, t):
        pulses = node.vmap(lambda at: np.where(abs(t - at) < 1e-3, p, 0))(np.array([1.0, 2.0]))
        return pulses.sum() + node.cond(p > 0, lambda: np.where(t < p, 1.0, 0), lambda: np.log(-p))

    def end(p):
        return node.solve(node.ODEProblem(f, 0.0, (0, 3), p), compile=False).u_final

    assert node.value_and_grad(end)(0.5) == pytest.approx((0.502, 1.004))


def test_a_jump_inside_a_scan_is_not_differentiated_silently():
    def f(u, p, t):
        return node.scan(lambda c, x: (c + np.where(u > 0.5, -p, -p / 4), None), 0, length=1)[0]

    def end(p):
        return node.solve(node.ODEProblem(f, 1.0, (0, 1), p), node.BS3(), saveat=[]).u_final

    with pytest.raises(ValueError, match="cannot be held"):
        node.grad(end)(1.0)


def stores(k):
    out = np.zeros(6)

    def step(i, x):
        out[i] = k * x
        return i + 1, None

    node.scan(step, 0, XS)
    return out.sum()


def counts(k):
    calls = 0

    def step(c, x):
        nonlocal calls
        calls += 1
        return c + k * calls, None

    return node.scan(step, 0, XS)[0]


def draws(k):
    rng = np.random.default_rng(0)
    return node.scan(lambda c, x: (c + k * rng.normal(), None), 0, XS)[0]


def calls_scipy(k):
    return k * np.sum(node.vmap(lambda x: brentq(lambda y: y * y - x, 0, 2))(XS))


def looks_up(k):
    return node.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, k * [3, 5][s[0]]), (0, 0))[1]


@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (stores, XS.sum()),
        (counts, 21),
        (draws, np.random.default_rng(0).normal(size=6).sum()),
        (calls_scipy, np.sqrt(XS).sum()),
        (looks_up, 5),
    ],
)
def test_a_body_that_cannot_be_compiled_runs_in_python(f, slope):
    with pytest.warns(node.EagerWarning):
        assert f(2.0) == pytest.approx(2 * slope)
        assert node.grad(f)(2.0) == pytest.approx(slope)
    with pytest.raises(node.TraceError):
        compiled(f)(2.0)


def test_find_nan_looks_inside_a_loop():
    found = node.find_nan(lambda a: node.scan(lambda c, x: (np.log(c), None), a, XS)[0], 2.0)
    assert "log(-0.366" in found


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: node.scan(lambda c, x: c, 0.0, XS), "must return a pair"),
        (lambda: node.scan(lambda c, x: ({"h": XS}, x), {"h": 0}, XS), r"\['h'\] has shape \(\)"),
        (lambda: node.scan(lambda c, x: (c[0], x), (0, 1), XS), r"is \(\*, \*\) and then \*"),
        (lambda: node.scan(lambda c, x: (None, x), 0.0, XS), "and then None"),
        (lambda: node.scan(lambda c, x: (c, x), 0.0, [1.0, 2.0]), "A list is a tree"),
        (lambda: node.scan(lambda c, x: (c, x), 0.0, (XS, XS[1:])), r"xs\[1\] has 5"),
        (lambda: node.scan(lambda c, x: (c, x), 0.0, XS, length=2), "xs has 6 rows"),
        (lambda: node.scan(lambda c, x: (c, x), 0.0, length=-1), "not negative"),
        (lambda: node.scan(lambda c, x: (c, x), 0.0), "or length="),
        (lambda: node.while_loop(lambda c: c < 1, np.exp, XS), "must be one boolean"),
        (lambda: node.while_loop(lambda c: c - 1, np.exp, 0.0), "must return a boolean"),
        (lambda: node.cond(True, 1.0, 2.0), "if_true must be a function"),
        (lambda: compiled(lambda x: node.cond(x > 0, lambda: XS, lambda: x))(1.0), "Both branches"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_range_gives_rows():
    assert node.scan(lambda c, x: (c + x[0] * x[1], None), 0.0, (range(6), XS))[0] == pytest.approx(
        XS @ np.arange(6)
    )
    assert node.vmap(lambda k: 2**k)(range(3)).tolist() == [1, 2, 4]


def test_a_negative_power_of_an_integer_raises_as_in_numpy():
    def series(base):
        return node.while_loop(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + base ** -c[0]), (0, 0.0)
        )[1]

    assert series(2.0) == 1.75
    with pytest.raises(ValueError, match="Make the base a float"):
        series(2)
