"""`Column` against exact solutions, and against the fits that CXTFIT's examples publish."""

from pathlib import Path

import numpy as np
import pytest

import neuralode as node
from neuralode.pde import Column
from support.transport import outflow, step

pytestmark = pytest.mark.filterwarnings("error")
CURVES = Path(__file__).resolve().parents[3] / "shared" / "data" / "columns"
TIMES, DEPTHS = np.linspace(0, 4, 81)[:, None], np.array([0.02, 0.1, 0.37, 0.9, 1.0])


def pulse(duration, height=1.0):
    return lambda t: height if t < duration else 0.0


@pytest.mark.parametrize("kind", ["flux", "resident"])
@pytest.mark.parametrize("boundary", ["flux", "concentration"])
@pytest.mark.parametrize("peclet", [1, 20, 500])
@pytest.mark.parametrize("duration", [9.0, 0.31], ids=["step", "pulse"])
def test_steps_and_pulses_in_an_open_column(duration, peclet, boundary, kind):
    length, velocity, retardation, height = 30.0, 12.0, 2.5, 3e-9
    passage = retardation * length / velocity
    column = Column(
        length, velocity, length * velocity / peclet, retardation=retardation, boundary=boundary,
        inlet=pulse(duration * passage, height),
    )  # fmt: skip
    found = column.breakthrough(TIMES * passage, DEPTHS * length, kind=kind)
    first, second = (step(DEPTHS, t, peclet, boundary, kind) for t in (TIMES, TIMES - duration))
    np.testing.assert_allclose(found / height, first - second, atol=5e-4)


def test_a_brief_smooth_pulse_is_not_stepped_over():
    times, width = np.linspace(1.5, 4, 6), 0.02

    def inlet(t):
        return np.exp(-(((t - 1.4) / width) ** 2))

    found = Column(1.0, 1.0, 0.1, inlet=inlet).breakthrough(times)
    entered = 1.4 + width * np.linspace(-4, 4, 201)
    responses = step(1, times[:, None] - entered, 10, "flux", "flux")
    expected = -np.diff(responses) @ inlet((entered[1:] + entered[:-1]) / 2)
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_a_front_too_sharp_for_the_grid_warns_and_does_not_overshoot():
    with pytest.warns(UserWarning, match=r"260 cells are too few.* cells=\d+"):
        found = Column(1.0, 1.0, 1e-7, inlet=pulse(0.31)).breakthrough(TIMES, DEPTHS)
    assert found.min() > -1e-4 and 0.99 < found.max() < 1 + 1e-4


def test_the_number_of_cells_that_a_warning_names_will_do():
    def solved(cells):
        return Column(1.0, 1.0, 5e-4, inlet=pulse(9.0), cells=cells).breakthrough(TIMES, DEPTHS)

    with pytest.warns(UserWarning) as caught:
        solved(None)
    named = int(str(caught[0].message).rsplit("=")[-1].strip("."))
    np.testing.assert_allclose(solved(named), step(DEPTHS, TIMES, 2000, "flux", "flux"), atol=1e-3)


def test_two_regions_with_decay_in_a_closed_column_and_their_derivatives():
    times, p = np.array([2.0, 0.5, 1.0, 2.0, 4.0]), np.array([5.0, 1.5, 0.6, 0.8, 0.3, 1.2])

    def exact(p):
        return outflow(times, *p[:5], closed=True) - np.where(
            times > p[5], outflow(np.abs(times - p[5]), *p[:5], closed=True), 0
        )

    def model(p):
        return Column(
            1.0, 1.0, 1 / p[0], retardation=p[1], beta=p[2], omega=p[3], decay=p[4],
            inlet=pulse(p[5]), outlet="closed", cells=60,
        ).breakthrough(times)  # fmt: skip

    weights = np.array([1.0, -2.0, 3.0, 0.5, 1.0])
    job = node.jit(node.value_and_grad(lambda p: ((c := model(p)) @ weights, c), has_aux=True))
    (_, found), gradient = job(p)
    slopes = [(exact(p + h) - exact(p - h)) @ weights / 2e-4 for h in 1e-4 * np.eye(6)]
    np.testing.assert_allclose(found, exact(p), atol=2e-4)
    np.testing.assert_allclose(gradient, slopes, atol=2e-3)
    with pytest.raises(ValueError, match=r"beta must be above 0 and at most 1, not 1\.2") as caught:
        job(p * [1, 1, 2, 1, 1, 1])
    assert isinstance(caught.value, node.SolverError)  # so a fit backs away


@pytest.mark.gpu
def test_a_column_with_a_number_on_the_gpu_is_solved_there():
    found = Column(1.0, 1.0, node.gpu(np.array(0.2)), cells=30).breakthrough([0.5, 1.0])
    assert type(found).__module__.startswith("cupy")
    np.testing.assert_allclose(found.get(), outflow([0.5, 1.0], 5.0), atol=2e-3)


def test_a_freundlich_front_takes_up_what_the_isotherm_says():
    """The area above the curve is what the column holds in the end."""
    k, n, feed, start = 2.0, 0.5, 4.0, 0.0
    column = Column(
        1.0, 1.0, 0.1, inlet=feed, initial=start, outlet="closed", cells=100,
        retardation=lambda c: 1 + k * n * c ** (n - 1),
    )  # fmt: skip
    times = np.linspace(0, 12, 1201)
    profiles = column.solve(times)
    retained = np.trapezoid(feed - profiles.mobile[:, -1], times)
    assert retained == pytest.approx(feed + k * feed**n, rel=1e-4)
    assert abs(profiles.mass_balance).max() < 1e-10
    assert profiles.mobile.min() > -1e-5 and profiles.mobile.max() < feed + 1e-4
    assert profiles.x.shape == (100,) and 0 < profiles.x[0] < profiles.x[-1] < 1


def test_a_column_that_starts_full_is_flushed():
    column = Column(2.0, 4.0, 1.0, inlet=0.0, initial=3.0, beta=0.5, omega=1.0, cells=40)
    times = np.array([0.2, 0.5, 1.0])
    found = column.breakthrough(np.append(0, times), compile=False)
    expected = 3 * (1 - outflow(column.pore_volumes(times), 8.0, beta=0.5, omega=1.0))
    np.testing.assert_allclose(found, [3, *expected], atol=3e-3)
    profiles = column.solve(times, compile=False)
    assert (profiles.immobile > profiles.mobile).all() and abs(profiles.mass_balance).max() < 1e-8


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("length", 0), ("velocity", -1.0), ("dispersion", -0.1), ("dispersion", np.nan),
        ("dispersion", [1.0, 2.0]), ("beta", 0.0), ("beta", 1.01), ("omega", -1), ("decay", -1),
        ("retardation", 0), ("inlet", "high"), ("initial", np.inf), ("boundary", "third"),
        ("outlet", None), ("cells", 2.5),
    ],
)  # fmt: skip
def test_nonsense_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        Column(**{"length": 1.0, "velocity": 1.0, "dispersion": 0.1, name: value})


@pytest.mark.parametrize(
    ("options", "call", "text"),
    [
        ({}, {"depth": 1.1}, "depth must be from 0 to length, not 1.1"),
        ({}, {"depth": [0.1, 0.2, 0.3]}, "do not broadcast"),
        ({}, {"times": [-1.0]}, "times must be finite and at least 0"),
        ({}, {"kind": "mean"}, "kind is"),
        ({"inlet": lambda t: [t, t]}, {}, "inlet.t. must return one number"),
        ({"retardation": lambda c: 0.5 - c}, {}, "retardation.c. must be positive"),
        ({"retardation": lambda c: c[:2]}, {}, "a value for each concentration"),
    ],
)
def test_a_question_without_meaning_is_refused(options, call, text):
    with pytest.raises(ValueError, match=text):
        Column(1.0, 1.0, 0.1, **options).breakthrough(**{"times": [1.0, 2.0]} | call)


@pytest.mark.skipif(not CURVES.is_dir(), reason="needs the measured curves")
def test_the_published_fit_of_a_sand_column():
    depth, times, measured = node.read_table(CURVES / "sand_step.csv")
    times, measured = times[depth == 11], measured[depth == 11]

    def residuals(p):
        return Column(11, p["v"], p["D"]).breakthrough(times, kind="resident") - measured

    fit = node.least_squares(residuals, {"v": 3.0, "D": 1.0})
    assert fit.minimizer == pytest.approx({"v": 2.451, "D": 0.1540}, rel=0.005)
    assert fit.stderr == pytest.approx({"v": 0.0015, "D": 0.0025}, rel=0.1)


@pytest.mark.long
@pytest.mark.skipif(not CURVES.is_dir(), reason="needs the measured curves")
@pytest.mark.parametrize(
    ("solute", "given", "volumes", "published"),
    [
        (
            "tritium", {"velocity": 37.5}, 3.102,
            {"dispersion": (2, 15.55, 3.81), "beta": (0.9, 0.8224, 0.0292),
             "omega": (10, 0.872, 0.253)},
        ),
        (
            "boron", {"velocity": 38.5, "retardation": 3.9, "dispersion": 15.5}, 6.494,
            {"beta": (0.5, 0.5776, 0.0139), "omega": (0.2, 0.7018, 0.0826)},
        ),
    ],
)  # fmt: skip
def test_the_published_fits_of_a_clay_loam(solute, given, volumes, published):
    """Each parameter has its start, its estimate and its standard error."""
    flushed, measured = node.read_table(CURVES / f"glendale_{solute}.csv")
    passage = 30 / given["velocity"]

    def residuals(p):
        column = Column(30, inlet=pulse(volumes * passage), **given, **p)
        return column.breakthrough(flushed * passage) - measured

    start, best, errors = ({name: float(x[k]) for name, x in published.items()} for k in range(3))
    fit = node.least_squares(residuals, start)
    assert fit.minimizer == pytest.approx(best, rel=0.005)
    assert fit.stderr == pytest.approx(errors, rel=0.1)
