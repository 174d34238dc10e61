"""The plots that a fit calls for.

Each takes NumPy or CuPy arrays, draws on `ax` (a new figure by default) and returns the axes.
Further keywords go to Matplotlib. Calls on the same axes add to them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from neuralode.tracing import trees
from neuralode.tracing.devices import to_host

__all__ = [
    "plot_breakthrough", "plot_field", "plot_function", "plot_loss", "plot_phase", "plot_solution",
]  # fmt: skip

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from neuralode.problems.solution import Solution

Curve = (
    npt.ArrayLike | Callable[[np.ndarray], npt.ArrayLike]
)  # its values, or a function that gives them
_MOST_IN_LEGEND = 8
_SMOOTH = 500  # points at which a solution without saveat is interpolated
_DATA_STYLE: dict[str, Any] = {
    "linestyle": "none",
    "marker": "o",
    "markersize": 3.5,
    "color": "0.25",
}


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def _host(array: npt.ArrayLike) -> np.ndarray:
    return np.asarray(trees.map_leaves(to_host, array))


def _finish(ax: "Axes", xlabel: str, ylabel: str) -> "Axes":
    ax.set(xlabel=ax.get_xlabel() or xlabel, ylabel=ax.get_ylabel() or ylabel)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(edgecolor="none")
    return ax


def _columns(states: trees.Tree, axes: int) -> np.ndarray:
    """The real components of all leaves along one axis, after the first `axes`."""
    leaves = [_host(x) for x in trees.leaves(states)]
    leaves = [np.stack([x.real, x.imag], axis=-1) if x.dtype.kind == "c" else x for x in leaves]
    return np.concatenate([x.reshape(*x.shape[:axes], -1) for x in leaves], axis=-1)


def _names(sol: "Solution") -> list[str]:
    """Of each of the `_columns`."""
    leaves, structure = trees.flatten(sol.u)
    axes, names = np.ndim(to_host(sol.success)) + 1, []
    for path, x in zip(trees.paths(structure, "u"), leaves):
        places = [f"{path}[{i}]" for i in range(np.prod(x.shape[axes:], dtype=int))]
        parts = ("Re ", "Im ") if x.dtype.kind == "c" else ("",)
        is_named = structure is not None and x.ndim == axes
        names += [part + place for place in ([path] if is_named else places) for part in parts]
    return names


def _trajectories(
    sol: "Solution", pick: Callable[[trees.Tree], trees.Tree] = lambda u: u
) -> tuple[np.ndarray, np.ndarray]:
    """Times `(members, rows)` in rising order, and real states `(members, rows, components)`."""
    t, members = _host(sol.t), np.ndim(to_host(sol.success))
    u = _columns(pick(sol.u), members + 1)
    if not members:
        # The steps alone would show corners.
        if getattr(sol, "_steps", None) is not None and 1 < len(t) < _SMOOTH:
            between = np.linspace(t[0], t[-1], _SMOOTH)[1:-1]
            between = between[~np.isin(between, t)]
            if t[-1] < t[0]:  # so that the two rows of a jump stay in order
                t, u = t[::-1], u[::-1]
            t, u = np.append(t, between), np.concatenate([u, _columns(pick(sol(between)), 1)])
        u = u[None]
    t = np.broadcast_to(t, u.shape[:2])
    order = np.argsort(t, axis=1, kind="stable")
    return np.take_along_axis(t, order, 1), np.take_along_axis(u, order[..., None], 1)


def _joined(rows: np.ndarray) -> np.ndarray:
    """The members' curves as one, with a gap between each and the next."""
    return np.pad(rows, [(0, 0), (0, 1)], constant_values=np.nan).ravel()[:-1]


def plot_solution(
    sol: "Solution", ax: "Axes | None" = None, *, labels: Sequence[str] | None = None, **style: Any
) -> "Axes":
    """Each component of a solution against time, in one colour for all members of an ensemble."""
    t, u = _trajectories(sol)
    count = u.shape[-1]
    if labels is None:
        labels = _names(sol) if 1 < count <= _MOST_IN_LEGEND else [""] * count
    elif len(labels) != count:
        raise ValueError(f"There are {len(labels)} labels for {count} curves.")
    ax = _axes(ax)
    from matplotlib import colormaps

    for component, label in enumerate(labels):
        own: dict[str, Any] = {"label": label or None}
        if count > _MOST_IN_LEGEND and not {"c", "color"} & set(style):  # a cycle would repeat
            own["color"] = colormaps["viridis"](0.9 * component / count)
        ax.plot(_joined(t), _joined(u[..., component]), **own | style)
    return _finish(ax, "t", "u")


def plot_phase(
    sol: "Solution", ax: "Axes | None" = None, *, components: tuple[int, int] = (0, 1), **style: Any
) -> "Axes":
    """One component of a solution against another, with a dot at the earliest time."""
    _, u = _trajectories(sol)
    if len(components) != 2 or not all(-u.shape[-1] <= k < u.shape[-1] for k in components):
        raise ValueError(f"components={components} must name two of the state's {u.shape[-1]}.")
    x, y = (u[..., k] for k in components)
    ax = _axes(ax)
    (line,) = ax.plot(_joined(x), _joined(y), **style)
    ax.plot(x[:, 0], y[:, 0], "o", color=line.get_color(), markersize=4)
    return _finish(ax, *(_names(sol)[k] for k in components))


def plot_field(
    sol: "Solution",
    ax: "Axes | None" = None,
    *,
    x: npt.ArrayLike | None = None,
    label: str = "u",
    leaf: Callable[[Any], npt.ArrayLike] | None = None,
    **style: Any,
) -> "Axes":
    """A solution on a 1-D grid as colour over time and position `x`, with a colour bar.

    `leaf` picks the field from `sol.u`, as `lambda u: u["c"]` does where that is a tree.
    """
    pick = leaf or (lambda u: u)
    if trees.flatten(picked := pick(sol.u))[1] is not None:
        raise ValueError('The state is a tree. Pick a field, as with leaf=lambda u: u["c"].')
    (t, u), field = _trajectories(sol, pick), _host(picked)
    if field.ndim != 2 or len(u) != 1 or field.dtype.kind == "c":
        raise ValueError(
            f"plot_field needs one real solution of shape (times, cells), not {field.dtype}"
            f"{list(field.shape)}."
        )
    positions = np.arange(u.shape[-1]) if x is None else _host(x)
    ax = _axes(ax)
    own: dict[str, Any] = {"shading": "nearest"}
    mesh = ax.pcolormesh(t[0], positions, u[0].T, **own | style)
    if t[0, 0] < t[0, -1]:  # the outer cells reach beyond the solved times
        ax.set_xlim(t[0, 0], t[0, -1])
    ax.figure.colorbar(mesh, ax=ax, label=label)
    return _finish(ax, "t", "cell" if x is None else "x")


def _along(x: np.ndarray, y: npt.ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The points in rising order, and a column of values for each curve."""
    y = _host(y)
    if not y.ndim or len(y) != len(x):
        raise ValueError(f"There are {len(x)} points, but the values there have shape {y.shape}.")
    order = np.argsort(x, kind="stable")
    return x[order], y.reshape(len(x), -1)[order]


def _curves(
    ax: "Axes",
    x: np.ndarray,
    y: npt.ArrayLike,
    band: tuple[npt.ArrayLike, npt.ArrayLike] | None,
    style: dict[str, Any],
) -> Any:
    """Draw lines with their bands, and return their colours."""
    lines = ax.plot(*_along(x, y), **style)
    if band is not None:
        (points, lower), (_, upper) = (_along(x, side) for side in band)
        for line, *sides in zip(lines, lower.T, upper.T, strict=True):
            ax.fill_between(points, *sides, color=line.get_color(), alpha=0.2, linewidth=0)
    return [line.get_color() for line in lines]


def plot_breakthrough(
    t: npt.ArrayLike,
    c: npt.ArrayLike,
    ax: "Axes | None" = None,
    *,
    data: tuple[npt.ArrayLike, npt.ArrayLike] | None = None,
    band: tuple[npt.ArrayLike, npt.ArrayLike] | None = None,
    residuals: "bool | Axes" = False,
    pore_volumes: Callable[[np.ndarray], npt.ArrayLike] | None = None,
    depths: Sequence[float] | None = None,
    **style: Any,
) -> "Axes":
    """A modelled concentration `c` against time `t`.

    `data` is `(times, measured)` and `band` is `(lower, upper)` at `t`. With `residuals`, which is
    `True` for a strip under the plot or else axes of your own, measured minus modelled is drawn
    too, the model interpolated linearly. `pore_volumes`, such as a `Column`'s, converts the times
    for the axis. With `depths`, `c` and what was measured have a column for each, NaN for a gap.
    """
    if residuals and data is None:
        raise ValueError("Residuals need data=(times, measured).")
    if pore_volumes is not None and not callable(pore_volumes):
        raise TypeError("pore_volumes converts times: pass a Column's method of that name.")

    def on_axis(times: npt.ArrayLike) -> np.ndarray:
        return _host(times if pore_volumes is None else pore_volumes(_host(times)))

    t, c, ax = on_axis(t), _host(c), _axes(ax)
    if depths is not None:
        if c.shape[1:] != (len(depths),):
            raise ValueError(f"For {len(depths)} depths, c needs as many columns, not {c.shape}.")
        prefix = f"{style['label']}, " if style.get("label") else ""
        labels = [f"{prefix}depth {depth:g}" for depth in _host(depths)]
        style["label"] = labels if len(labels) > 1 else labels[0]
    if data is not None:
        times, measured = on_axis(data[0]), _host(data[1])
        columns = measured.reshape(len(times), -1).T
        several = len(columns) > 1 and len(columns) == c[0].size
        if len(columns) > 1 and not several and (residuals or depths is not None):
            raise ValueError(f"The data need a column for each curve, not shape {measured.shape}.")
        drawn = [line for line in ax.lines if line.get_gid() == "data"]
        is_new = not any(np.array_equal(x.get_ydata(), measured, equal_nan=True) for x in drawn)
        if is_new and not several:
            ax.plot(times, measured, label=None if drawn else "data", gid="data", **_DATA_STYLE)
    colours = _curves(ax, t, c, band, style)
    axis = "time" if pore_volumes is None else "pore volumes"
    if data is not None:
        t, c = _along(t, c)
        for modelled, column, colour in zip(c.T, columns, colours):
            dots = _DATA_STYLE | {"color": colour}
            if several:
                ax.plot(times, column, gid="data", **dots)
            if residuals:
                errors = column - np.interp(times, t, modelled, left=np.nan, right=np.nan)
                strip = (_strip_of(ax) or _new_strip(ax)) if residuals is True else residuals
                strip.axhline(0, color="0.6", linewidth=0.8)
                strip.plot(times, errors, **dots)
                _finish(strip, axis, "residual")
    return _finish(ax, axis, "concentration")


def _strip_of(ax: "Axes") -> "Axes | None":
    children: list[Any] = ax.child_axes
    return next((child for child in children if child.get_label() == "residuals"), None)


def _new_strip(ax: "Axes") -> "Axes":
    label = ax.get_xlabel()
    ax.set_xlabel("")
    strip = ax.inset_axes((0, -0.3, 1, 0.25), sharex=ax, label="residuals", xlabel=label)
    ax.tick_params(labelbottom=False)
    for name in ("set_xlabel", "get_xlabel"):
        setattr(ax, name, partial(_on_bottom_axis, ax, name))
    return strip


def _on_bottom_axis(ax: "Axes", method: str, *args: object, **options: object) -> object:
    """The strip covers the place of the label of `ax`, so it takes that label's calls."""
    bottom = _strip_of(ax) or ax  # which has none after `ax.clear()`
    return getattr(type(bottom), method)(bottom, *args, **options)


def plot_function(
    f: Curve,
    x: Any,
    ax: "Axes | None" = None,
    *,
    truth: Curve | None = None,
    band: tuple[npt.ArrayLike, npt.ArrayLike] | None = None,
    **style: Any,
) -> "Axes":
    """A learned function at the points `x`, against the `truth` if it is known.

    `f` and `truth` are functions of `x`, or their values there. `band` is `(lower, upper)`.
    """

    ax, points = _axes(ax), _host(x).ravel()
    values = _host(f(x) if callable(f) else f)
    columns = values.size // max(len(points), 1)
    label = [f"learned[{k}]" for k in range(columns)] if columns > 1 else "learned"
    _curves(ax, points, values, band, {"label": label} | style)
    if truth is not None:
        true = _along(points, truth(x) if callable(truth) else truth)
        ax.plot(*true, "--", color="black", linewidth=1.2)[0].set_label("true")
    return _finish(ax, "x", "f(x)")


def plot_profile(profile: Any, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """What `Profile.plot` draws."""
    ax = _axes(ax)
    own: dict[str, Any] = {"marker": "o", "markersize": 3.5}
    (line,) = ax.plot(profile.values, profile.sse, **own | style)
    ax.axhline(profile.threshold, color="0.4", linestyle="--", label=f"{100 * profile.level:g}%")
    ends = np.clip(profile.interval, profile.values[0], profile.values[-1])
    ax.axvspan(*ends, color=line.get_color(), alpha=0.15, linewidth=0)
    return _finish(ax, profile.name, "sum of squares")


def plot_loss(fits: Any, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The loss against the iteration, from a fit, a list of successive fits, or its values."""
    fits = [fits] if hasattr(fits, "history") else fits
    if len(fits) and hasattr(fits[0], "history"):
        histories = [_host(fit.history) for fit in fits]
    else:
        histories = [_host(fits)]
    ax, start = _axes(ax), 0
    for history in histories:
        ax.plot(start + np.arange(len(history)), history, **style)
        start += len(history) - 1
    if not any((history < 0).any() for history in histories) and any(map(np.any, histories)):
        ax.set_yscale("log")
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)
    return _finish(ax, "iteration", "loss")
