"""Ensembles, restarts and bootstraps on a process pool and on a Dask cluster."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import cbrt

import neuralode as node
from neuralode.errors import EagerWarning
from neuralode.parallel import chunks

pytest.importorskip("cloudpickle")

STARTS = np.linspace(0.5, 2.0, 7)
TIMES = np.array([0.5, 1.0])
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


@pytest.fixture(autouse=True)
def few_chunks(monkeypatch):
    """Seven members then make chunks of two, the last of them padded."""
    monkeypatch.setattr(chunks, "MOST_CHUNKS", 4)


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


def decay(k, gain, starts, executor, **options):
    """u' = gain - k u, with k in p and the gain captured."""
    problem = node.ODEProblem(lambda u, p, t: gain - p * u, 1.0, (0.0, 1.0), k)
    ensemble = node.EnsembleProblem(problem, u0=starts)
    return node.solve(ensemble, saveat=TIMES, executor=executor, **TIGHT, **options)


def exact(k, gain, starts):
    return gain / k + (starts[:, None] - gain / k) * np.exp(-k * TIMES)


def check_gradients(executor):
    args, wrt = (1.5, 0.3, STARTS), (0, 1, 2)
    found = node.grad(lambda *args: np.sum(decay(*args, executor).u ** 2), wrt)(*args)
    expected = node.grad(lambda *args: np.sum(exact(*args) ** 2), wrt)(*args)
    assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-7)


def test_an_ensemble_on_a_pool_has_the_closed_form(pool):
    sol = decay(1.5, 0.3, STARTS, pool)
    assert_allclose(sol.u, exact(1.5, 0.3, STARTS), rtol=1e-7)
    assert sol.success.all() and sol.stats.compiled and sol.t.shape == (7, 2)


def test_gradients_reach_shared_captured_and_own_values(pool):
    check_gradients(pool)


def test_members_keep_their_own_doses_and_times(pool, xp):
    times = np.stack([STARTS, np.where(STARTS < 1, np.nan, 3.0)], axis=1)
    dose = node.TimedEvent(times[:, :1] / 2, lambda u, p, t, size: u + size, STARTS[:, None])
    problem = node.ODEProblem(lambda u, p, t: -p["k"] * u, 0.0, (0.0, 3.0))
    ensemble = node.EnsembleProblem(problem, p={"k": xp.asarray(1 / STARTS)})
    sol = node.solve(ensemble, saveat=times, events=dose, executor=pool, **TIGHT)
    expected = STARTS[:, None] * np.exp(0.5 - times / STARTS[:, None])
    assert isinstance(sol.u, xp.ndarray)
    assert_allclose(node.cpu(sol.u), expected, rtol=1e-7)


def test_a_fit_runs_eagerly_around_a_shared_out_solve(pool):
    def loss(k):
        return np.sum((decay(k, 0.3, STARTS, pool).u - exact(1.5, 0.3, STARTS)) ** 2)

    with pytest.warns(node.EagerWarning, match="executor"):
        fit = node.sciml_train(loss, 1.0, node.BFGS(), maxiters=8)
    assert_allclose(fit.minimizer, 1.5, rtol=1e-4)


def test_second_derivatives_are_shared_out_too(pool):
    found = node.hessian(lambda k: np.sum(decay(k, 0.3, STARTS, pool).u ** 2))(1.5)
    expected = node.hessian(lambda k: np.sum(exact(k, 0.3, STARTS) ** 2))(1.5)
    assert_allclose(found, expected, rtol=1e-6)


def test_a_pool_that_forks_inside_a_gradient_works():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        check_gradients(executor)


def test_members_fail_alone_and_are_named_by_their_own_number(pool):
    starts = np.where(np.arange(7) == 5, np.nan, STARTS)
    assert list(decay(1.5, 0.3, starts, pool, throw=False).success) == list(np.arange(7) != 5)
    with pytest.raises(node.SolverError, match=r"1 of 7 members failed: \[5\]"):
        decay(1.5, 0.3, starts, pool)


def test_code_that_cannot_be_traced_is_differentiated_on_the_workers(pool):
    def total(k):
        problem = node.ODEProblem(lambda u, p, t: -p * cbrt(u) ** 3, 1.0, (0.0, 1.0), k)
        sensealg = node.DiscreteAdjoint(autojacvec="finite_diff")
        ensemble = node.EnsembleProblem(problem, u0=STARTS[:2])
        return np.sum(node.solve(ensemble, sensealg=sensealg, executor=pool).u_final)

    assert_allclose(node.grad(total)(1.5), -STARTS[:2].sum() * np.exp(-1.5), rtol=1e-4)


def test_an_eager_solve_refuses_a_captured_derivative(pool):
    with pytest.raises(node.TraceError, match="Pass that value in p"):
        node.grad(lambda gain: np.sum(decay(1.5, gain, STARTS, pool, compile=False).u))(0.3)


def test_misuse_is_explained(pool):
    with pytest.raises(node.TraceError, match="outside jit"):
        node.jit(lambda k: decay(k, 0.3, STARTS, pool).u, eager_fallback=False)(1.5)
    with pytest.warns(EagerWarning, match="outside jit"):
        found = node.jit(lambda k: decay(k, 0.3, STARTS, pool).u)(1.5)
    assert_allclose(found, exact(1.5, 0.3, STARTS), rtol=1e-6)
    with pytest.raises(TypeError, match="get_executor"):
        decay(1.5, 0.3, STARTS, 4)
    with pytest.raises(ValueError, match="EnsembleProblem"):
        node.solve(node.ODEProblem(lambda u, p, t: -u, 1.0, (0, 1)), executor=pool)
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent"):
        node.restarts(lambda start: lock, [0], executor=pool)


def line_fit():
    x = np.linspace(0, 1, 12)
    y = 1 + 2 * x + 0.1 * np.random.default_rng(0).normal(size=12)
    return node.least_squares(lambda p: p[0] + p[1] * x - y, np.zeros(2))


def check_replicates(executor):
    fit = line_fit()
    here, there = (node.bootstrap(fit, 6, executor=e).minimizers for e in (None, executor))
    assert np.ptp(here, axis=0).min() > 0.01
    assert_allclose(there, here, rtol=1e-12)
    fits = node.restarts(
        lambda start: node.least_squares(lambda p: [p * p - 4, 0.1], start, compile=False),
        [-1.0, 3.0],
        executor=executor,
    )
    assert_allclose(fits.minimizers, [-2, 2], rtol=1e-6)


def test_replicates_on_a_pool_are_those_made_here(pool):
    check_replicates(pool)


def test_threads_serve_as_an_executor():
    with ThreadPoolExecutor(2) as executor:
        check_gradients(executor)
        check_replicates(executor)


def test_a_dask_cluster_survives_the_loss_of_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    ledger = tmp_path / "ledger"

    class Saboteur(distributed.WorkerPlugin):
        """Ends the first worker that starts a second task, and with it the result of its first."""

        started = 0

        def transition(self, key, start, finish, **_):
            self.started += finish == "executing"
            if self.started == 2:
                try:
                    ledger.touch(exist_ok=False)
                except FileExistsError:
                    return
                os._exit(1)

    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=str(tmp_path),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.register_plugin(Saboteur())
        for check in (check_gradients, check_replicates):
            check(client.get_executor())
            assert ledger.exists()
