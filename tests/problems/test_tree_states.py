"""A tree as the state, against closed forms."""

import pickle
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import neuralode as node

START = {"x": np.array([[1.0, 2.0], [3.0, 4.0]]), "more": {"z": 1j, "clock": 0}, "v": [1.0, -1.0]}


def f(u, k, t):
    return {"x": -k * u["x"], "more": {"z": 1j * u["more"]["z"], "clock": 1}, "v": [k, u["v"][0]]}


def exact(t, k=0.5):
    t = np.asarray(t, float)
    return {
        "x": np.exp(-k * t)[..., None, None] * START["x"],
        "more": {"z": 1j * np.exp(1j * t), "clock": t},
        "v": np.stack([1 + k * t, -1 + t + k * t * t / 2], axis=-1),
    }


def agree(found, expected):
    assert list(found) == list(expected)
    for key, leaf in expected.items():
        if isinstance(leaf, dict):
            agree(found[key], leaf)
        else:
            assert np.shape(found[key]) == np.shape(leaf)
            np.testing.assert_allclose(node.cpu(found[key]), leaf, rtol=1e-5, atol=1e-6)


PROBLEM = node.ODEProblem(f, START, (0.0, 1.0), 0.5)


@pytest.mark.parametrize("compile", [True, False])
def test_a_dense_solution_with_events(compile, xp):
    halved = node.Event(lambda u, p, t: u["more"]["clock"] - 0.5, lambda u, p, t: u)
    sol = node.solve(PROBLEM, p=xp.asarray(0.5), events=halved, compile=compile)
    agree(sol.u, exact(node.cpu(sol.t)))
    agree(sol.u_final, exact(1))
    agree(sol(0.3), exact(0.3))
    agree(pickle.loads(pickle.dumps(sol))([[0.1, 0.7]]), exact([[0.1, 0.7]]))
    agree(sol.event_states[0], exact([0.5]))


@pytest.mark.parametrize(
    "sensealg", ["discrete", "forward", "gauss", "interpolating", "quadrature", "backsolve"]
)
def test_gradients_through_a_dose(sensealg):
    def decay(u, k, t):
        return -k * u[0], np.sum(u[0])

    def exposure(u0, k):
        dose = node.TimedEvent([1.0], lambda u, p, t, x: (u[0] + x, u[1]), values=[3.0])
        problem = node.ODEProblem(decay, u0, (0, 1), k)
        steps = {"adaptive": False, "dt": 0.5, "compile": False}
        sol = node.solve(problem, saveat=[1.0], events=dose, sensealg=sensealg, **steps)
        return sol.u[1][0] + sol.u[0][0, 0]

    (by_x, by_area), by_k = node.grad(exposure, (0, 1))((np.array([1.0, 2.0]), 0.0), 1.0)
    e = np.exp(-1)
    assert [*by_x, by_area, by_k] == pytest.approx([1, 1 - e, 1, 3 * (2 * e - 1) - e], rel=1e-3)


def test_the_steps_of_a_dense_solution_have_derivatives():
    def ends(k):
        sol = node.solve(PROBLEM, p=k, compile=False)
        return sol.u["v"][-1, 0] + sol.u["v"][0, 0] + sol(0.5)["v"][0]

    assert node.grad(ends)(0.5) == pytest.approx(1.5)


def test_an_ensemble_under_jit_shares_the_leaves_that_it_lacks(xp):
    def run(x):
        return node.solve(node.EnsembleProblem(PROBLEM, u0={"x": x}), saveat=[0.5, 1.0])

    sol = node.jit(run, eager_fallback=False)(xp.asarray([START["x"], 2 * START["x"]]))
    agree(node.cpu({"x": sol.u["x"][1] / 2, "v": sol.u["v"][1]}), {
        key: exact([0.5, 1.0])[key] for key in ("x", "v")
    })  # fmt: skip
    with pytest.raises(ValueError, match="members' u0 has 'y'"):
        node.solve(node.EnsembleProblem(PROBLEM, u0={"y": np.ones(2)}))


class Pair(NamedTuple):
    q: float
    v: float


@dataclass
class Body:
    q: float
    v: float


@pytest.mark.parametrize("kind", [Pair, Body])
def test_named_fields_with_a_stiff_method_and_a_tree_of_tolerances(kind):
    problem = node.ODEProblem(lambda u, p, t: kind(u.v, -u.q), kind(np.float32(1), 0), (0, 1))
    final = node.solve(problem, node.Rodas5P(), atol=kind(1e-5, 1e-6), compile=False).u_final
    assert type(final) is kind and final.v.dtype == np.float32
    assert (final.q, final.v) == pytest.approx((np.cos(1), -np.sin(1)), rel=1e-4)


@pytest.mark.parametrize("members", [None, [Pair(1.0, 0.0)] * 2, np.array([[1.0, 0.0]] * 2)])
def test_a_named_tuple_is_an_array_to_an_f_that_uses_no_names(members):
    problem = node.ODEProblem(lambda u, p, t: Pair(p * u[1], -u[0]), Pair(1.0, 0.0), (0, 1), 1.0)
    if members is not None:
        problem = node.EnsembleProblem(problem, u0=members, p=np.ones(2))
    final = node.solve(problem, saveat=[1.0], compile=False).u_final
    assert type(final) is np.ndarray
    np.testing.assert_allclose(final - [np.cos(1), -np.sin(1)], 0, atol=1e-5)


@pytest.mark.parametrize(
    "event",
    [
        node.Event(lambda u, p, t: u.q - 0.5, lambda u, p, t: Pair(u[0], 2.0)),
        node.Event(lambda u, p, t: u[0] - 0.5, lambda u, p, t: u._replace(v=2.0)),
        node.TimedEvent([0.5], lambda u, p, t, x: Pair(u[0], x[1] + u.v), values=[[0, 1]]),
    ],
)
def test_fields_that_only_an_event_reads(event):
    problem = node.ODEProblem(lambda u, p, t: Pair(u[1], 0.0), Pair(0.0, 1.0), (0, 1))
    assert node.solve(problem, events=[event], compile=False).u_final.q == pytest.approx(1.5)


def test_members_with_named_fields():
    problem = node.ODEProblem(lambda u, p, t: Pair(p * u.v, -u.q), Pair(1.0, 0.0), (0, 1))
    members = node.EnsembleProblem(problem, u0=Pair(np.array([1.0, 2]), np.zeros(2)), p=np.ones(2))
    final = node.solve(members, saveat=[1.0], compile=False).u_final
    np.testing.assert_allclose(final.q, np.cos(1) * np.array([1, 2]), rtol=1e-5)


@pytest.mark.parametrize("u0", [(1.0, 2), [[1.0], [2.0]], (np.ones(2), np.ones(2)), [range(2)]])
def test_what_stacks_is_one_array(u0):
    sol = node.solve(node.ODEProblem(lambda u, p, t: -u, u0, (0, 0)), compile=False)
    np.testing.assert_array_equal(sol.u_final, np.array(u0, float), strict=True)


@pytest.mark.parametrize(
    ("returned", "text"),
    [
        ({"a": 0.0}, r"is \{'a': \*\}, where the state is \{'a': \*, 'b': \*\}"),
        (np.zeros(3), "where the state is"),
        ({"a": 0.0, "b": np.zeros(3)}, r"shape \(3,\) for \['b'\], where the state has \(2,\)"),
        ({"a": None, "b": np.zeros(2)}, r"None for \['a'\]"),
        ({"a": 1j, "b": np.zeros(2)}, r"complex at \['a'\]"),
    ],
)
def test_a_result_unlike_the_state_is_refused(returned, text):
    with pytest.raises(ValueError, match=f"What f returns .*{text}"):
        node.solve(node.ODEProblem(lambda u, p, t: returned, {"a": 1.0, "b": np.ones(2)}, (0, 1)))


def test_plots_name_the_leaves():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    problem = node.ODEProblem(lambda u, p, t: u, {"a": 1.0, "c": np.array([2.0, 3])}, (0, 1))
    sol, axes = node.solve(problem, compile=False), figure.subplots(3)
    lines = sol.plot(axes[0]).lines
    assert [line.get_label() for line in lines] == ["u['a']", "u['c'][0]", "u['c'][1]"]
    assert [line.get_ydata()[-1] / np.e for line in lines] == pytest.approx([1, 2, 3], rel=1e-5)
    assert node.plotting.plot_phase(sol, axes[1]).get_ylabel() == "u['c'][0]"
    field = node.plotting.plot_field(sol, axes[2], leaf=lambda u: u["c"]).collections[0]
    assert field.get_array()[:, 0].tolist() == [2, 3]
    with pytest.raises(ValueError, match="leaf="):
        node.plotting.plot_field(sol, axes[2])
