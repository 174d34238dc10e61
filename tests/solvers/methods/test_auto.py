"""Auto, and the naming of stiffness, on problems whose stiffness comes and goes."""

import numpy as np
import pytest

import neuralode as node
from support.marks import long

TIMES = np.array([1.0, 5.0, 9.0, 30.0])


def pulsed(u, p, t):
    """The first element is stiff around t = 5, and is sin(w t) whatever the `height`."""
    w, rate = p["w"], 1 + p["height"] * np.exp(-2 * (t - 5) ** 2)
    return [w * np.cos(w * t) - rate * (u[0] - np.sin(w * t)), u[0]]


def exact(w, t):
    return np.stack([np.sin(w * t), (1 - np.cos(w * t)) / w], axis=-1)


def problem_with(height, end=30.0):
    return node.ODEProblem(pulsed, [0.0, 0.0], (0, end), {"w": 1.0, "height": height})


@pytest.mark.parametrize("stiff", [node.Rodas5P(), *long(node.BDF())], ids=repr)
@pytest.mark.parametrize(
    "sensealg", ["discrete", *long(node.DiscreteAdjoint(4), "forward", "gauss")], ids=str
)
def test_each_member_changes_method_by_itself_under_a_gradient(stiff, sensealg, xp):
    def loss(w, heights):
        members = node.EnsembleProblem(problem_with(0.0), p={"height": heights})
        options = {"p": {"w": w, "height": 0.0}, "rtol": 1e-7, "sensealg": sensealg}
        solution = node.solve(members, node.Auto(stiff=stiff), saveat=TIMES, **options)
        return np.sum(solution.u), solution

    heights = xp.array([0, 1e2, 1e4, 1e6, 1e9])
    gradient, solution = node.cpu(node.jit(node.grad(loss, has_aux=True))(1.0, heights))
    np.testing.assert_allclose(solution.u, [exact(1.0, TIMES)] * 5, atol=1e-5)
    # A continuous adjoint on BDF's interpolant is off by 4e-4 at the greatest height.
    rel = 2e-4 if (sensealg, stiff) == ("gauss", node.BDF()) else 1e-5
    assert gradient == pytest.approx(5 * exact(1 + 1e-20j, TIMES).imag.sum() / 1e-20, rel=rel)
    assert solution.stats.naccept.max() < 1000


def test_it_is_the_explicit_method_while_nothing_is_stiff():
    auto, plain = (
        node.solve(problem_with(0.0, 20), solver, rtol=1e-6, compile=False)
        for solver in (node.Auto(nonstiff=node.DP5), node.DP5())
    )
    assert auto.stats == plain.stats and auto.stats.naccept > 60
    np.testing.assert_array_equal(auto.u, plain.u)


@pytest.mark.parametrize("stiff", [node.Rodas5P(), *long(node.BDF())], ids=repr)
def test_it_changes_both_ways_and_counts_what_it_did(stiff, monkeypatch):
    taken, evaluations = [], []

    def noted(kind, step):
        def noting(*args):
            found = step(*args)
            taken.append(kind)
            evaluations.append(kind.evaluations or int(found.evaluations))
            return found

        return noting

    for kind in (node.Tsit5, type(stiff)):
        monkeypatch.setattr(kind, "step", noted(kind, kind.step))
    solution = node.solve(problem_with(1e6, 22), node.Auto(stiff=stiff), rtol=1e-4, compile=False)
    changes = [kind for kind, last in zip(taken, [None, *taken]) if kind is not last]
    assert changes == [node.Tsit5, type(stiff), node.Tsit5]
    assert solution.stats.naccept + solution.stats.nreject == len(taken) < 400
    # Two to start, and one for each change; BDF starts again if its first step is rejected.
    assert solution.stats.nf - sum(evaluations) in ([4] if stiff.one_step else [4, 5, 6])
    np.testing.assert_allclose(solution(TIMES[:3]), exact(1.0, TIMES[:3]), atol=3e-3)


def test_stiffness_too_abrupt_for_any_explicit_step():
    problem = node.ODEProblem(lambda u, p, t: -1e18 * (u - t), 1.0, (1, 2))
    with pytest.raises(node.SolverError, match="looks stiff"):
        node.solve(problem, maxiters=100, compile=False)
    assert node.solve(problem, node.Auto(), compile=False).u_final == pytest.approx(2)


def test_a_mass_matrix_is_always_stiff():
    problem = node.ODEProblem(
        lambda u, p, t: [-u[1], u[1] - u[0]], [1.0, 1.0], (0, 1), mass_matrix=np.diag([1, 0])
    )
    found = node.solve(problem, node.Auto(), rtol=1e-4, compile=False).u_final
    np.testing.assert_allclose(found, np.exp(-1), rtol=1e-4)


@pytest.mark.parametrize(
    "methods",
    [{"nonstiff": x} for x in (node.RK4(), node.BDF(), "Tsit5")]
    + [{"stiff": x} for x in (node.Tsit5(), node.Auto(), None)],
    ids=str,
)
def test_unsuitable_methods_are_refused(methods):
    with pytest.raises(TypeError, match=f"^{next(iter(methods))} must be"):
        node.Auto(**methods)


@pytest.mark.long
def test_a_fit_goes_on_as_its_network_turns_stiff():
    """The data lag the forcing so little that the rate must grow from 1 to 1e7."""
    times, net = np.linspace(0.5, 5, 10), node.MLP([1, 4, 1])

    def rhs(u, p, t):
        return -np.exp(net(p, np.ones(1))[0]) * (u - np.sin(t))

    def loss(p):
        problem = node.ODEProblem(rhs, 0.0, (0, 5), p)
        options = {"rtol": 1e-9, "atol": 1e-11, "maxiters": 20_000}
        lag = node.solve(problem, node.Auto(), saveat=times, **options).u - np.sin(times)
        return (np.log(np.mean(lag**2)) - np.log(np.mean((1e-7 * np.cos(times)) ** 2))) ** 2

    fit = node.sciml_train(loss, net.init(0), node.Adam(0.1), maxiters=200)
    assert np.exp(net(fit.minimizer, np.ones(1))[0]) == pytest.approx(1e7, rel=0.1)


STALLS = {
    "decay": (True, lambda u, p, t: [-1e6 * (u[0] - u[1]), -u[1]]),
    "damped spring": (True, lambda u, p, t: [u[1] - 1, 1e8 * (np.cos(t) - u[0]) - 1e4 * u[1]]),
    "fast spring": (False, lambda u, p, t: [u[1], -1e6 * u[0]]),
    "fast forcing": (False, lambda u, p, t: [np.sin(1e4 * t) - u[0], -u[1]]),
    "blow-up": (False, lambda u, p, t: [u[0] ** 2, -u[1]]),
}


@pytest.mark.parametrize("name", STALLS)
def test_stiffness_is_named_only_where_it_is_the_cause(name):
    is_stiff, rhs = STALLS[name]
    with pytest.raises(node.SolverError) as caught:
        node.solve(node.ODEProblem(rhs, [1, 1], (0, 1e3)), rtol=1e-4, maxiters=70, compile=False)
    named = [word in str(caught.value) for word in ("stiff", "Auto()", "BDF()", "Rodas5P()")]
    assert named == [is_stiff] * 4
