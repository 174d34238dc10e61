from types import SimpleNamespace

import numpy as np
import pytest

import neuralode as node
from neuralode import plotting

plt = pytest.importorskip("matplotlib.pyplot")
T = np.linspace(0, 1, 5)


@pytest.fixture(autouse=True)
def offscreen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def solution(t, u, success=True):
    return SimpleNamespace(t=t, u=u, success=success)


def test_a_solution_is_drawn_in_order_of_time_on_the_given_axes(xp):
    t = xp.asarray(T[[2, 0, 4, 1, 3]])
    ax = plt.subplots()[1]
    assert plotting.plot_solution(solution(t, xp.stack([t, t**2], 1)), ax, labels="ab") is ax
    assert [line.get_label() for line in ax.lines] == ["a", "b"]
    np.testing.assert_allclose(ax.lines[1].get_data(), [T, T**2])


def test_complex_states_and_ensembles():
    members = solution(T, np.stack([1j * T, 2j * T]), np.array([True, True]))
    _, imaginary = plotting.plot_solution(members).lines
    assert imaginary.get_label() == "Im u[0]"
    np.testing.assert_allclose(imaginary.get_ydata(), [*T, np.nan, *2 * T])


def test_phase_portrait_and_field(xp):
    u = np.outer(T, [1, 2, 3])
    sol = solution(xp.asarray(T), xp.asarray(u))
    np.testing.assert_allclose(
        plotting.plot_phase(sol, components=(2, 0)).lines[0].get_data(), [3 * T, T]
    )
    np.testing.assert_allclose(
        plotting.plot_field(sol, x=[0, 2, 4]).collections[0].get_array(), u.T
    )
    with pytest.raises(ValueError, match="two of the state's 3"):
        plotting.plot_phase(sol, components=(0, 3))


def test_breakthrough_with_data_band_and_residuals(xp):
    t, data = xp.asarray(T), (xp.array([0.1, 0.6]), xp.array([1.0, 1.0]))
    ax = plotting.plot_breakthrough(t, 2 * t, data=data, band=(t, 3 * t), residuals=True)
    plotting.plot_breakthrough(t, t, ax, data=data, residuals=True)
    (strip,) = ax.child_axes
    np.testing.assert_allclose(strip.lines[1].get_ydata(), [0.8, -0.2])
    np.testing.assert_allclose(strip.lines[3].get_ydata(), [0.9, 0.4])
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == 3
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["data"]


def test_a_function_against_the_truth(xp):
    learned, true = plotting.plot_function(np.sin, xp.asarray(T)[:, None], truth=T).lines
    np.testing.assert_allclose([learned.get_ydata(), true.get_ydata()], [np.sin(T), T])


def test_points_in_any_order_and_several_outputs_make_curves_with_their_bands():
    x = T[[2, 0, 4, 1, 3]]
    y = np.stack([x, -x], 1)
    ax = plotting.plot_function(y, x, band=(y - 1, y + 1))
    np.testing.assert_allclose(ax.lines[1].get_data(), [T, -T])
    assert [band.get_paths()[0].vertices[:, 1].max() for band in ax.collections] == [2, 1]
    with pytest.raises(ValueError, match="5 points"):
        plotting.plot_function(y.T, x)


@pytest.mark.parametrize("end", [2.0, -2.0])
def test_a_solution_without_saveat_is_drawn_smooth_and_keeps_its_jumps(end):
    problem = node.ODEProblem(lambda u, p, t: 2 * t, 0.0, (0.0, end))
    jump = node.TimedEvent([end / 2], lambda u, p, t: u + 1)
    t, u = node.solve(problem, events=jump, compile=False).plot().lines[0].get_data()
    assert np.diff(t).max() < 0.01
    np.testing.assert_allclose(abs(np.diff(u - t**2)).sum(), 1)
    assert np.diff(t)[np.argmax(abs(np.diff(u - t**2)))] == 0


def test_successive_fits_join_and_a_negative_loss_is_not_logarithmic():
    ax = plotting.plot_loss([SimpleNamespace(history=[4, 3, 2]), SimpleNamespace(history=[2, 1])])
    assert ax.lines[1].get_xdata().tolist() == [2, 3] and ax.get_yscale() == "log"
    assert plotting.plot_loss([1.0, -1.0]).get_yscale() == "linear"


@pytest.mark.parametrize(
    "relabel",
    [
        lambda ax: ax.set_xlabel("pore volumes"),
        lambda ax: ax.set(xlabel="pore volumes"),
        lambda ax: plt.xlabel("pore volumes"),
        lambda ax: ax.child_axes[0].set_xlabel("pore volumes"),
    ],
)
def test_the_label_under_a_strip_of_residuals_is_that_of_the_axes(relabel):
    ax = plotting.plot_breakthrough(T, T, data=(T, T), residuals=True)
    relabel(ax)
    plotting.plot_breakthrough(T, 2 * T, ax, data=(T, T), residuals=True)
    ax.figure.canvas.draw()
    texts = [x for x in ax.figure.findobj(plt.Text) if x.get_text() in ("time", "pore volumes")]
    assert [x.get_text() for x in texts] == [ax.get_xlabel()] == ["pore volumes"]
    assert 0 < texts[0].get_window_extent().y1 < ax.child_axes[0].get_window_extent().y0
    ax.clear()
    assert plotting.plot_breakthrough(T, T, ax).xaxis.label.get_text() == "time"


def test_a_breakthrough_at_several_depths_against_pore_volumes():
    t = np.linspace(0, 4, 5)
    c, measured = np.outer(t, [1.0, 2.0]), np.array([[1.5, np.nan], [3.0, 7.0]])
    ax = plotting.plot_breakthrough(
        t, c, data=([1, 3], measured), residuals=True, depths=[10, 25],
        pore_volumes=lambda t: t / 2,
    )  # fmt: skip
    assert [x.get_text() for x in ax.get_legend().get_texts()] == ["depth 10", "depth 25"]
    assert ax.get_xlabel() == "pore volumes" and ax.lines[3].get_color() == ax.lines[1].get_color()
    errors = [x.get_xydata() for x in ax.child_axes[0].lines if x.get_marker() == "o"]
    np.testing.assert_allclose(errors, [[[0.5, 0.5], [1.5, 0]], [[0.5, np.nan], [1.5, 1]]])
