"""A newcomer's mistakes. What is printed names the cause, the remedy and the line at fault."""

import math
import traceback

import numpy as np
import pytest
import scipy.special

import neuralode as node

U0, TIMES, DATA = np.array([1.0, 2.0]), np.linspace(0, 1, 5), np.ones((5, 2))
NET, WIDE = node.MLP([2, 8, 2]), node.MLP([2, 8, 3])
WEIGHTS = NET.init()


def decay(u, p, t):
    return -p * u


def three_rates(u, p, t):
    return [u[0], u[1], u[0]]


def column(u, p, t):
    return u[:, None]


def no_return(u, p, t):
    u *= 2


def rotating(u, p, t):
    return 1j * u


def as_in_solve_ivp(t, y):
    return -y


def as_in_odeint(y, t, rate):
    return -rate * y


def as_in_julia(du, u, p, t):
    du[:] = -u


def spread_out(u, p, q, t):
    return -p * q * u


def bessel(u, p, t):
    return scipy.special.jv(p, u)


def is_low(u, p, t):
    return u[0] < 0.5


def squares(p):
    return p**2


def bowl(p):
    return np.sum(p**2)


def forgetful(p):
    np.sum(p**2)


def with_extras(p):
    return bowl(p), p


def on_batch(p, x, y):
    return np.sum((p * x - y) ** 2)


def show(p):
    print(p)


def problem(f=decay, u0=U0, p=1.0):
    return node.ODEProblem(f, u0, (0.0, 1.0), p)


def solved(f=decay, u0=U0, p=1.0, **options):
    return node.solve(problem(f, u0, p), compile=False, **options)


def train(loss, *args, **options):
    return node.sciml_train(loss, *args, compile=False, **options)


# The call, the cause, the remedy, and the line if it is not the call's own.
MISTAKES = {
    "f has the wrong length": (
        lambda: node.solve(problem(three_rates)),
        "shape, (2,), but returned shape (3,)",
        "one value for each component",
        "def three_rates(",
    ),
    "f returns a column": (lambda: solved(column), "(2, 1)", ".reshape(u.shape)", "def column("),
    "f returns nothing": (lambda: solved(no_return), "None", "Return the", "def no_return("),
    "f is complex": (lambda: solved(rotating), "complex values", "Make u0", "def rotating("),
    "time first": (
        lambda: problem(as_in_solve_ivp),
        "time first",
        "lambda u, p, t: as_in_solve_ivp(t, u)",
        "def as_in_solve_ivp(",
    ),
    "time second": (
        lambda: problem(as_in_odeint),
        "time second",
        "lambda u, p, t: as_in_odeint(u, t, p)",
        "def as_in_odeint(",
    ),
    "f works in place": (lambda: problem(as_in_julia), "fills du", "Return du", "def as_in_julia("),
    "an argument for each parameter": (
        lambda: problem(spread_out),
        "takes (u, p, q, t)",
        "all the parameters in one",
        "def spread_out(",
    ),
    "a network as f": (lambda: problem(NET), "takes (weights, x)", "lambda u, p, t: net(p, u)"),
    "p left out": (lambda: node.solve(problem(p=None)), "p is None", "tspan, p)", "-p * u"),
    "u0 and tspan swapped": (
        lambda: node.ODEProblem(decay, (0, 1), [1.0]),
        "has length 1",
        "ODEProblem(f, u0, tspan, p)",
    ),
    "times as tspan": (lambda: node.ODEProblem(decay, U0, TIMES), "a pair", "as saveat"),
    "text in the state": (lambda: solved(u0={"x": "1"}), "u0['x']", "must be a number"),
    "no problem": (lambda: node.solve(decay, (0, 1), U0), "got more", "solve(ODEProblem(f, u0"),
    "the solver first": (lambda: node.solve(node.Tsit5(), problem()), "first", "solve(ODEProblem"),
    "SciPy's solver": (lambda: node.solve(problem(), "Radau"), "not 'Radau'", "Rodas5P()"),
    "fixed steps without dt": (lambda: solved(solver=node.Euler()), "fixed steps", "needs dt"),
    "Julia's keyword": (lambda: solved(reltol=1e-3), "'reltol'", "Did you mean rtol?"),
    "rtol below the precision": (
        lambda: solved(u0=U0.astype(np.float32), rtol=1e-9),
        "below the precision of float32",
        "make u0 float64",
    ),
    "misspelt sensealg": (lambda: solved(sensealg="interp"), "'interp'", '"interpolating"'),
    "saveat outside the span": (lambda: solved(saveat=[0, 2]), "outside the span", "Widen tspan"),
    "SciPy's attribute": (lambda: solved(saveat=TIMES).y, "has no .y", "Use .u.T"),
    "a solution as an array": (lambda: DATA - solved(saveat=TIMES), "not an array", "Use sol.u"),
    "a condition that is boolean": (
        lambda: solved(events=node.Event(is_low)),
        "not a boolean",
        "a - b for a > b",
        "def is_low(",
    ),
    "doses without an argument": (
        lambda: node.TimedEvent([0.5], decay, [1.0]),
        "affect(u, p, t, value)",
        "fourth argument",
        "def decay(",
    ),
    "an event's keyword": (lambda: node.Event(decay, terminate=True), "terminate", "terminal?"),
    "members that differ in number": (
        lambda: node.solve(node.EnsembleProblem(problem(), u0=DATA, p=U0)),
        "u0 is (5, 2), p is (2,)",
        "Shared values go in the ODEProblem",
    ),
    "the gradient of an array": (lambda: node.grad(squares)(U0), "(2,)", "np.sum", "def squares("),
    "extras without has_aux": (
        lambda: node.grad(with_extras)(U0),
        "returned a tuple",
        "has_aux=True",
        "def with_extras(",
    ),
    "grad given the point": (lambda: node.grad(bowl, U0), "argnums holds", "grad(f)(x)"),
    "grad given the value": (lambda: node.grad(bowl(U0)), "needs a function", "grad(f)(x)"),
    "a derivative through SciPy": (
        lambda: node.grad(lambda p: solved(bessel, p=p).u_final[0])(math.e),
        "jv cannot be traced",
        "finite_diff",
        "scipy.special.jv(p, u)",
    ),
    "a loss that is no scalar": (lambda: train(squares, U0), "(2,)", "least_sq", "def squares("),
    "a loss without return": (lambda: train(forgetful, U0), "None", "return", "def forgetful("),
    "a loss without saveat": (
        lambda: node.sciml_train(lambda p: np.sum(node.solve(problem(), p=p).u), 1.0, compile=True),
        "in a compiled loss",
        "Pass saveat=times",
    ),
    "the optimiser second": (lambda: train(bowl, node.Adam(), U0), "before", "(loss, p0, opt)"),
    "an optimiser's class": (lambda: train(bowl, U0, node.Adam), "class", "its parentheses"),
    "maxiters by position": (lambda: train(bowl, U0, node.Adam(), 99), "is data", "maxiters=99"),
    "integers to fit": (lambda: train(bowl, [1, 2]), "nothing to fit", "1.0, not 1"),
    "a network to fit": (lambda: train(bowl, NET), "not MLP(", "net.init()"),
    "arrays as batches": (
        lambda: train(on_batch, U0, node.Adam(), (DATA, DATA)),
        "called as loss(p, batch[0])",
        "[(x, y)]",
        "def on_batch(",
    ),
    "a callback of p": (
        lambda: train(bowl, U0, callback=show),
        "called as callback(state, value)",
        "state.p",
        "def show(",
    ),
    "the wrong width": (lambda: NET(WEIGHTS, np.ones(3)), "length 2, but got shape (3,)", "size"),
    "features first": (lambda: NET(WEIGHTS, DATA.T), "(2, 5)", "np.moveaxis(x, 0, -1)"),
    "no weights": (lambda: NET(U0), "holds no weights", "net.init()"),
    "the weights last": (lambda: NET(U0, WEIGHTS), "come first", "net(weights, x)"),
    "an activation by name": (lambda: node.MLP([2, 2], "tanh"), "not 'tanh'", "np.tanh"),
    "a NeuralODE that widens": (
        lambda: node.NeuralODE(WIDE, (0, 1))(WIDE.init(), U0),
        "shape (2,) into (3,)",
        "last size equal to its first",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_message_gives_cause_remedy_and_line(name):
    call, cause, remedy, *line = MISTAKES[name]
    with pytest.raises((TypeError, ValueError, AttributeError)) as caught:
        call()
    message = "".join(traceback.format_exception_only(caught.value))
    assert cause in message
    assert remedy in message
    own = f'"{__file__}", line {call.__code__.co_firstlineno}'
    assert (line[0] if line else own) in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None or caught.value.__suppress_context__


def test_a_loss_that_ignores_its_parameters_warns():
    with pytest.warns(UserWarning, match=r"does not depend.*solve\(problem, p=p\)") as caught:
        train(lambda p: np.sum(solved().u_final), 1.0, maxiters=1)
    assert caught[0].filename == __file__


def test_a_solver_without_parentheses_is_understood():
    assert solved(solver=node.BS3).stats == solved(solver=node.BS3()).stats


@pytest.mark.gpu
@pytest.mark.parametrize("moved", ["u0", "p", "captured"])
def test_mixed_devices_are_no_mistake(moved):
    given = {"u0": U0, "p": np.full(2, 0.25), "captured": np.full(2, 4.0)}
    given[moved] = node.gpu(given[moved])
    u0, p, captured = given.values()
    final = node.solve(problem(lambda u, p, t: -p * captured * u, u0, p)).u_final
    assert final.get() == pytest.approx(U0 / math.e, rel=1e-5)
