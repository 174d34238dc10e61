"""One program serves every value of the frozen parameters."""

import numpy as np
import pytest

import neuralode as node
from neuralode.compiler.runtime import running

T = np.linspace(0.2, 1, 5)
FROZEN = {"k": node.Frozen()}


def decay(p, rate):
    problem = node.ODEProblem(lambda u, k, t: -k * u, 1.0, (0.0, 1.0), rate)
    return p["a"] * node.solve(problem, saveat=T).u - np.exp(-T)


def of_members(p):
    problem = node.ODEProblem(lambda u, p, t: -p["k"] * u, 1.0, (0.0, 1.0), p)
    members = node.EnsembleProblem(problem, u0=np.ones(2))
    return p["a"] * node.solve(members, saveat=T).u[0] - np.exp(-T)


def blowing_up(rate):
    problem = node.ODEProblem(lambda u, p, t: p * u * u, 1.0, (0.0, 1.0), rate)
    return node.solve(problem, saveat=[1.0]).u_final


def squares(residuals, p0, **options):
    return node.sciml_train(lambda p: np.sum(residuals(p) ** 2), p0, node.BFGS(), **options)


@pytest.mark.parametrize(
    ("fitter", "residuals", "leaf"),
    [
        (node.least_squares, lambda p: decay(p, p["k"]), float),
        (squares, of_members, np.float64),
        (squares, lambda p: decay(p, np.sqrt(p["k"][0] ** 2)), lambda k: np.array([k, 0])),
    ],
)
def test_a_profile_compiles_once(fitter, residuals, leaf):
    programs = []
    for k in (0.5, 1.0, 2.0):
        fit = fitter(residuals, {"a": 0.3, "k": leaf(k)}, constraints=FROZEN, compile=True)
        curve = np.exp(-k * T)
        assert fit.minimizer["a"] == pytest.approx(curve @ np.exp(-T) / (curve @ curve), rel=1e-5)
        programs.append(running.executable.cache_info().misses)
    assert len(set(programs)) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda k: {2.0: 2.0}[k],
        lambda k: np.sum(np.ones(int(k))),
        lambda k: float(f"{k:.1f}"),
        lambda k: 2.0 if isinstance(k, float) else 7.0,
        lambda k: 2.0 if k > 1 else blowing_up(k),
    ],
)
def test_a_frozen_number_still_serves_where_its_value_is_needed(use):
    fit = squares(
        lambda p: p["a"] - use(p["k"]), {"a": 0.0, "k": 2.0}, constraints=FROZEN, compile=True
    )
    assert fit.minimizer == pytest.approx({"a": 2, "k": 2})


def test_a_frozen_exponent_suits_zero_and_negative_bases_and_keeps_single_precision():
    x = np.array([-1, 0, 2], np.float32)

    def residuals(p):
        result = (p["a"] * x) ** p["k"] - 9 * x * x
        assert result.dtype == np.float32
        return result

    fit = node.least_squares(residuals, {"a": np.float32(1), "k": 2.0}, constraints=FROZEN)
    assert fit.minimizer["a"] == pytest.approx(3)
