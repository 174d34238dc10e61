"""`misfit` shares one program among experiments, and only where that changes nothing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import neuralode as node
from support import backends

RNG = np.random.default_rng(0)


def experiments(counts):
    return [
        node.Experiment(
            np.sort(RNG.uniform(1, 3, n)), RNG.normal(size=n), {"k": k, "dose": 1.0 + k}
        )
        for k, n in enumerate(counts)
    ]


def graph_of(model, listed, p):
    return backends.traced(node.misfit(model, listed), [p])[1]


def count(graph, name):
    return str(graph).count(f" = {name}(")


def decay(p, setup, times, shift=0.0):
    problem = node.ODEProblem(
        lambda u, p, t: -p * u, [setup["dose"]], (0, times[-1]), p[setup["k"]]
    )
    return node.solve(problem, node.RK4(), dt=0.01, saveat=times - shift).u[:, 0]


def test_one_solve_serves_experiments_with_their_own_times_and_parameters(xp):
    listed, p = experiments([4, 9, 6, 9]), np.array([0.3, 0.5, 0.7, 0.9])
    listed[1].measured[2] = np.nan
    exact = node.misfit(lambda p, setup, t: setup["dose"] * np.exp(-p[setup["k"]] * t), listed)
    residuals = node.misfit(decay, listed)
    assert count(graph_of(decay, listed, p), "custom") == 1

    def both(f):
        return node.value_and_grad(lambda p: (np.sum(np.sin(r := f(p))), r), has_aux=True)

    found = node.jit(both(residuals), eager_fallback=False)(xp.asarray(p))
    node.tree_map(lambda a, b: assert_allclose(a, b, atol=1e-8), node.cpu(found), both(exact)(p))


def test_save_times_keep_their_derivatives():
    residuals = node.misfit(lambda p, *rest: decay(p, *rest, shift=p[2]), experiments([3, 3]))
    graph = backends.traced(node.grad(lambda p: residuals(p)[0]), [np.ones(3)])[1]
    assert count(graph, "map") > 0  # a solve refuses a time whose derivative it was not told of


MIXING = {
    "mean": lambda u, t: u - u.mean(),
    "reversed": lambda u, t: u[::-1],
    "last": lambda u, t: u / u[-2],
    "count": lambda u, t: u / len(t),
    "of times": lambda u, t: u * (t - t.mean()),
    "product": lambda u, t: u * (u @ u),
    "rolled": lambda u, t: np.roll(u, 1),
    "joined": lambda u, t: np.concatenate([u[1:], u[:1]]),
    "columns": lambda u, t: np.stack([u, 2 * u]).reshape(-1)[1::2],
    "spectrum": lambda u, t: np.fft.fft(u).real,
}
SEPARATE = {
    "plain": lambda u, t: np.where(t > 2, u, -u) / u[0],
    "product": lambda u, t: np.stack([u, t * u], axis=1) @ np.array([1.0, 2.0]),
    "differences": lambda u, t: np.concatenate([u[:1], np.diff(u)]),
}


@pytest.mark.parametrize(
    ("change", "maps"),
    [(f, 2) for f in MIXING.values()] + [(f, 1) for f in SEPARATE.values()],
    ids=[*MIXING, *SEPARATE],
)
def test_times_are_padded_only_if_the_model_treats_each_alone(change, maps):
    def model(p, setup, times):
        return change(setup["dose"] * np.exp(-p * times), times)

    listed = experiments([4, 7, 4, 7])
    values, graph, captured, _ = backends.traced(node.misfit(model, listed), [0.5])
    (found,) = node.tracing.traces.interpret(graph, [*captured, *values])
    assert_allclose(
        found, np.concatenate([model(0.5, e.setup, e.times) - e.measured for e in listed])
    )
    assert count(graph, "map") == maps


def test_a_model_may_keep_results_for_the_loss():
    listed = experiments([3, 3])

    def loss(p):
        kept = []

        def model(p, setup, times):
            kept.append(p * times)
            return kept[-1]

        return np.sum(node.misfit(model, listed)(p)) + np.sum(kept)

    assert node.jit(loss, eager_fallback=False)(2.0) == pytest.approx(loss(2.0))
