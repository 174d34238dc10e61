"""Models that switch, with no tstops and no events, against closed forms and published values."""

import numpy as np
import pytest

import neuralode as node
from neuralode.compiler import modes

SENSEALGS = {name: name for name in node.DiscreteAdjoint.by_name}
SENSEALGS["checkpoints"] = node.DiscreteAdjoint(checkpoints=2)
STEP = node.Interpolated([0, 4, 4.01, 4.02, 10], [0, 0, 1, 1, 1])
SHARES = (1 - np.exp(-0.1)) * np.exp(-0.1 * np.arange(19, -1, -1))


def held_control(u, c, t):
    return -u + c[min(int(t / 0.1), 19)]


def spike(u, k, t):
    return np.interp(t, (0, 10, 10.05, 10.1, 24), (0, 0, 40, 0, 0)) - k * u


def controlled(u, k, t):
    return k * node.jvp(STEP, (t,), (1.0,))[1] if k > 0 else 0.0


def canonical(u, p, t):
    """The example of IFDIFF, from Heidelberg University."""
    x, y = u
    return [0.01 * t**2 + y**3, 5.0 if p <= x < p + 0.5 else 0.0]


def choice(u, p):
    return np.where(u < p, 1.0, 3.0)


ruled = node.custom_vjp(choice)
ruled.defvjp(lambda u, p: (choice(u, p), None), lambda _, cotangent: (None, None))


def looped(u, p, t):
    inner = node.ODEProblem(lambda v, q, s: choice(*q), 0.0, (0, 1), (u, p))
    return node.solve(inner, node.Euler(), dt=0.5, throw=False).u_final


def friction(u, mu, t):
    return [u[1], -9.81 * mu * np.sign(u[1])]


def tanks(h, k, t):
    return [1 - k[0] * np.sqrt(h[0]), k[0] * np.sqrt(h[0]) - k[1] * np.sqrt(h[1])]


# f, u0, the end, p, the component that is read, and its value and gradient
CASES = {
    "held control": (held_control, 0.0, 2, np.zeros(20), 0, 0.0, SHARES),
    "spike": (spike, 0.0, 24, 0.1, 0, 0.4956671054, -6.914535482),
    "slope of a table": (controlled, 0.0, 10, 1.0, 0, 1.0, 1.0),
    "pulse": (
        lambda u, p, t: np.where(t < p, 1, 0) - u,
        0.0,
        1,
        0.4,
        0,
        0.1809321949,
        0.5488116361,
    ),
    "pulse by a table": (
        lambda u, p, t: node.Interpolated([0, p], [1, 0], "constant")(t) - u,
        *(0.0, 1, 0.4, 0, 0.1809321949, 0.5488116361),
    ),
    "canonical x": (canonical, [1.0, 0.0], 20, 5.437, 0, 49.25506742, -5.2040907),
    "canonical y": (canonical, [1.0, 0.0], 20, 5.437, 1, 1.348824242, -0.06665833),
    "in a rule": (lambda u, p, t: ruled(u, p), 0.0, 1, 0.5, 0, 2.0, -2.0),
    "in a loop": (looped, 0.0, 1, 0.5, 0, 2.0, -2.0),
    "under jit": (lambda u, p, t: node.jit(choice)(u, p), 0.0, 1, 0.5, 0, 2.0, -2.0),
    "friction": (friction, [0.0, 2.0], 2, 0.3, 0, 0.6795786612, -2.265262204),
    "tanks": (tanks, [0.0, 0.0], 2, [0.5, 0.4], 1, 0.4560676889, [0.9282647125, -0.6298009523]),
}


def check(name, put=np.asarray, transform=lambda f: f, **options):
    f, u0, end, p, component, value, slope = CASES[name]

    def final(p):
        sol = node.solve(node.ODEProblem(f, u0, (0, end), p), rtol=1e-8, atol=1e-10, **options)
        return sol.u_final.ravel()[component]

    found = node.cpu(transform(node.value_and_grad(final))(put(p)))
    assert found[0] == pytest.approx(value, rel=1e-6)
    np.testing.assert_allclose(found[1], slope, rtol=3e-6)


@pytest.mark.parametrize("name", CASES)
def test_compiled(name, xp):
    check(name, xp.asarray, node.jit, compile=True)


@pytest.mark.parametrize("name", [name for name in CASES if name != "tanks"])
def test_eager(name):
    check(name, compile=False)


@pytest.mark.parametrize("sensealg", SENSEALGS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_under_every_sensealg(name, sensealg, monkeypatch):
    if name not in ("tanks", "held control"):  # for the others, compiling is the slower way
        monkeypatch.setattr(modes, "Backend", lambda strict: None)
    check(name, sensealg=SENSEALGS[sensealg])


@pytest.mark.parametrize("sensealg", ["discrete", "gauss", "forward"])
@pytest.mark.parametrize("name", ["pulse", "friction", "tanks"])
@pytest.mark.sampled
def test_with_a_stiff_method(name, sensealg):
    check(name, transform=node.jit, solver=node.Rodas5P(), sensealg=sensealg)


def test_a_switch_that_is_never_crossed_has_no_share():
    problem = node.ODEProblem(CASES["pulse"][0], 0.0, (0, 1))
    found = node.value_and_grad(lambda p: node.solve(problem, p=p).u_final)(3.0)
    assert found == pytest.approx((1 - np.exp(-1), 0))


def test_a_fit_goes_on_when_it_first_crosses_a_jump():
    problem = node.ODEProblem(lambda u, p, t: p * choice(u, 0.5), 0.0, (0, 1))
    fit = node.sciml_train(lambda p: (node.solve(problem, p=p).u_final - 2) ** 2, 0.1, node.BFGS())
    assert fit.minimizer == pytest.approx(1.0, abs=1e-5)


@pytest.mark.parametrize("solver", [node.Tsit5(), node.Rodas5P()])
def test_a_tank_that_runs_dry_forgets_how_fast_it_drained(solver):
    def draining(h, k, t):
        return np.array([-1, 1]) * k * np.sqrt(np.maximum(h[0], 0))

    def collected(k):
        return node.solve(node.ODEProblem(draining, [1.0, 0.0], (0, 5), k), solver, saveat=[2, 5]).u

    # h = (1 - k t / 2)² until t = 4
    slopes = node.jit(node.grad(lambda k: collected(k)[:, 1] @ np.array([1.0, 100.0])))(0.5)
    assert slopes == pytest.approx(1.0, abs=1e-3)


@pytest.mark.parametrize("sensealg", ["discrete", "forward"])
def test_a_tangent_that_rests_on_a_root_of_zero_raises(sensealg):
    problem = node.ODEProblem(lambda h, q, t: q - np.sqrt(h), 0.0, (0, 2))
    with pytest.raises(node.SolverError, match="NaN or infinite"):
        node.grad(lambda q: node.solve(problem, p=q, sensealg=sensealg).u_final)(0.0)


def test_an_empty_tank_does_not_spoil_the_time_of_another_pump():
    def two(h, on, t):
        return [float(t > on) - 1e-9 * np.sqrt(h[0]), -np.sqrt(h[1])]

    problem = node.ODEProblem(two, [0.0, 0.0], (0, 1))
    assert node.grad(lambda on: node.solve(problem, p=on).u_final.sum())(0.3) == pytest.approx(-1)
