"""Comparing a gradient with finite differences."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from neuralode.arguments import refusing_unknown
from neuralode.autodiff.transforms import fresh, grad
from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.devices import is_device_array, to_device, to_host
from neuralode.tracing.packing import export

MAX_ELEMENTWISE = 12
RANDOM_DIRECTIONS = 4
# The default tolerance and the relative steps, by the bytes of a real number. Of several steps,
# one is likely to be above the noise of an adaptive solve and yet short of the nearest kink.
_SETTINGS = {8: (1e-4, (1e-4, 1e-2, 1e-6)), 4: (2e-2, (1e-2, 1e-1, 1e-3))}


def _directions(x: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Where to step from `x`, each element in proportion to its size, with a name for each."""
    size = np.where(x == 0, 1, np.abs(x))
    for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
        if x.size > MAX_ELEMENTWISE:
            for _ in range(RANDOM_DIRECTIONS):
                yield " along a random direction", unit * size * rng.choice([-1, 1], x.shape)
            continue
        for index in np.ndindex(x.shape):
            direction = np.zeros_like(x)
            direction[index] = unit * size[index]
            yield str(list(index)) * bool(index) + ".imag" * (unit == 1j), direction


def _compare(
    along: Callable[[float], float], claimed: float, floor: float, step: float, epsilon: float
) -> tuple[float, float]:
    """The relative error of a `claimed` slope, beyond rounding, and the slope measured."""
    values = [along(k * step) for k in (1, -1, 0.5, -0.5)]
    measured = (8 * (values[2] - values[3]) - (values[0] - values[1])) / (6 * step)
    rounding = 8 * epsilon * max(map(abs, values)) / step
    gap = abs(measured - claimed)
    if not np.isfinite(gap):
        return np.inf, measured
    return (gap / max(abs(measured), abs(claimed), floor) if gap > rounding else 0.0), measured


@refusing_unknown({"tol": "rtol"})
def check_gradient(f: Callable[..., object], x: trees.Tree, *, rtol: float | None = None) -> float:
    """Compare `grad(f)(x)` with central differences, and return the largest relative error.

    Small leaves are checked element by element, and large ones along random directions. An error
    above `rtol` (1e-4 in double precision, 2e-2 in single) raises `AssertionError` with its place.
    """
    leaves, structure = trees.flatten(x)
    gradients = trees.leaves_like(structure, grad(f)(x))
    if all(g is None for g in gradients):
        raise TypeError("check_gradient needs floating-point values: write 1.0 for 1.")

    def value(position: int, leaf: np.ndarray) -> np.ndarray:
        leaf = to_device(leaf) if is_device_array(leaves[position]) else leaf
        moved = trees.unflatten(structure, [*leaves[:position], leaf, *leaves[position + 1 :]])
        with np.errstate(all="ignore"):
            return np.asarray(to_host(export(adapt(f)(fresh(moved)))))

    worst, rng = 0.0, np.random.default_rng(0)
    for position, path in enumerate(trees.paths(structure)):
        if gradients[position] is not None:
            point, slope = (np.asarray(to_host(y[position])) for y in (leaves, gradients))
            error = _check_leaf(partial(value, position), point, slope, "x" + path, rtol, rng)
            worst = max(worst, error)
    return worst


def _check_leaf(
    value: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    slope: np.ndarray,
    name: str,
    rtol: float | None,
    rng: np.random.Generator,
) -> float:
    precision = max(np.finfo(x.dtype), np.finfo(value(x).dtype), key=lambda info: info.eps)
    default, steps = _SETTINGS[precision.dtype.itemsize]
    tolerance = default if rtol is None else rtol
    claims = [(where, d, float(np.vdot(slope, d).real)) for where, d in _directions(x, rng)]
    floor = 1e-2 * max((abs(claimed) for _, _, claimed in claims), default=0)
    worst = 0.0
    for where, direction, claimed in claims:

        def along(h: float, direction: np.ndarray = direction) -> float:
            return float(value((x + h * direction).astype(x.dtype)))

        best = (np.inf, np.nan)
        for step in steps:
            best = min(best, _compare(along, claimed, floor, step, float(precision.eps)))
            if best[0] <= tolerance:
                break
        if not best[0] <= tolerance:
            length = np.linalg.norm(direction.ravel())
            raise AssertionError(
                f"The derivative in {name}{where} is {claimed / length:.8g}, but finite "
                f"differences give {best[1] / length:.8g}: a relative error of {best[0]:.2g}, "
                f"above {tolerance:g}. Check any custom rule; if f solves an equation, tighten "
                "its rtol and atol."
            )
        worst = max(worst, best[0])
    return worst
