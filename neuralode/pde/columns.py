"""`Column`: advection and dispersion through a porous medium, with sorption and exchange."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from neuralode.autodiff.transforms import stop_gradient
from neuralode.control.maps import vmap
from neuralode.errors import user_stacklevel
from neuralode.pde.finite_volumes import Boundary, Dirichlet, Grid1D, Neumann, Robin
from neuralode.pde.quantities import Quantity, as_numbers, checked, take
from neuralode.pde.storing import TOP, ConstantStorage, TabulatedStorage
from neuralode.problems.definitions import ODEProblem
from neuralode.problems.failures import may_warn
from neuralode.problems.solve import solve
from neuralode.solvers.methods.rodas5p import Rodas5P
from neuralode.tracing.adapting import adapt
from neuralode.tracing.adapting.rehearsal import is_rehearsing
from neuralode.tracing.branching import path_condition
from neuralode.tracing.packing import as_array, on_device
from neuralode.tracing.primitives.control import report
from neuralode.tracing.tracer import lift

CELLS = 260
FINEST = 0.15  # the first cell's width, over the mean
GROWTH, FAR = 1.1, 1e4  # of the cells past an open outlet, and their reach in column lengths
RTOL, ATOL = 1e-5, 1e-6
TOLERATED = 2e-3  # the estimated error, of the largest concentration, from which a grid warns

Function = Callable[[Any], Any]


@lru_cache(maxsize=16)
def _grid(cells: int, is_open: bool) -> Grid1D:
    """In column lengths. A front widens as the root of the distance, and so do the cells."""
    s = np.linspace(0, 1, cells + 1)
    faces = (s * (FINEST + (1 - FINEST) * s)).tolist()
    width = faces[-1] - faces[-2]
    while is_open and faces[-1] < FAR:
        width *= GROWTH + 0.02 * (faces[-1] - 1) ** 0.5  # far away, little reaches back
        faces.append(faces[-1] + width)
    return Grid1D.from_faces(faces)


@dataclass(frozen=True)
class ColumnSolution:
    """Concentrations in the cells, whose middles are at `x`, with a row for each time in `t`."""

    t: np.ndarray
    x: np.ndarray
    mobile: np.ndarray
    immobile: np.ndarray
    mass_balance: np.ndarray


@dataclass(frozen=True)
class _TooCoarse:
    cells: int

    def __call__(self, excess: SupportsFloat) -> None:
        if is_rehearsing():  # the solve's result is made up
            return
        # Few values are named, so that a fit does not warn anew at each of its points.
        needed = self.cells * 2 ** np.ceil(np.log2(1.3 * float(excess)))
        warnings.warn(
            f"{self.cells} cells are too few for this column's front: the grid spreads it, and a "
            f"fit would make up for that with the wrong dispersion. Pass cells={needed:.0f}.",
            stacklevel=user_stacklevel(),
        )


def _refuse_unseen_peak() -> None:
    if not is_rehearsing():
        raise ValueError(
            "The inlet has a peak so brief that its height was not found, and the retardation is "
            "tabulated only up to that. Make the pulse longer and lower, or start it at t = 0."
        )


class Column:
    """Advection and dispersion from t = 0, in any consistent units. Each number may be traced.

    Args:
        velocity: That of the pore water.
        inlet: The inflow's concentration, a number or a function of `t`.
        initial: The concentration everywhere at the start.
        retardation: A number, or a function of the concentration.
        beta, omega: CXTFIT's dimensionless two-region or two-site model. `beta=1` is equilibrium.
        decay: A first-order rate in the liquid, which the regions share as β and 1 − β.
        boundary: Whether `inlet` is imposed as a "flux" or as a "concentration".
        outlet: "open" if the medium goes on past `length`, or "closed" for no gradient there.
        cells: By default enough for Péclet numbers up to 500.
    """

    def __init__(
        self,
        length: Quantity,
        velocity: Quantity,
        dispersion: Quantity,
        *,
        inlet: Quantity | Function = 1.0,
        initial: Quantity = 0.0,
        retardation: Quantity | Function = 1.0,
        beta: Quantity = 1.0,
        omega: Quantity = 0.0,
        decay: Quantity = 0.0,
        boundary: str = "flux",
        outlet: str = "open",
        cells: int | None = None,
    ) -> None:
        self.length = _number(length, "length", "positive")
        self.velocity = _number(velocity, "velocity", "positive")
        self.dispersion = _number(dispersion, "dispersion", "positive")
        self.inlet = inlet if callable(inlet) else _number(inlet, "inlet", "finite")
        self.initial = _number(initial, "initial", "finite")
        self.retardation = (
            retardation
            if callable(retardation)
            else _number(retardation, "retardation", "positive")
        )
        self.beta = _number(beta, "beta", "above 0 and at most 1")
        self.omega = _number(omega, "omega", "zero or more")
        self.decay = _number(decay, "decay", "zero or more")
        self.boundary = _choice(boundary, "boundary", "flux", "concentration")
        self.outlet = _choice(outlet, "outlet", "open", "closed")
        if cells is not None and (not isinstance(cells, Integral) or cells < 4):
            raise ValueError(f"cells must be an integer from 4, not {cells!r}.")
        self.cells = CELLS if cells is None else int(cells)
        self._regions = 1 if type(self.beta) is float and self.beta == 1 else 2
        self._grid = _grid(self.cells, outlet == "open")
        self._gpu = on_device(
            [part for x in (length, velocity, dispersion, beta, omega) for part in lift(x).parts]
        )

    def pore_volumes(self, t: ArrayLike) -> np.ndarray:
        """How many times the column's water has been replaced by time `t`."""
        return as_array(lift(t) * self.velocity / self.length)

    def breakthrough(
        self,
        times: ArrayLike,
        depth: ArrayLike | None = None,
        *,
        kind: str = "flux",
        **options: Any,
    ) -> np.ndarray:
        """The "flux" or "resident" concentration at `depth`, by default the outlet.

        `times` and `depth` broadcast against each other, for one solve. `options` go to `solve`.
        """
        _choice(kind, "kind", "flux", "resident")
        times, depth = _times(times, "times"), as_numbers(self.length if depth is None else depth)
        within = (depth >= 0) & (depth <= self.length * (1 + 1e-9))
        z = checked(depth + 0 * self.length, within, "depth", "from 0 to length", 0.0) / self.length
        try:
            shape = np.broadcast_shapes(times.shape, z.shape)
        except ValueError:
            raise ValueError(
                f"times of shape {times.shape} and depth of shape {z.shape} do not broadcast. For "
                "every time at every depth, pass times[:, None]."
            ) from None
        flat = times.reshape(-1)
        scale, c, _ = self._solve(flat, False, options)
        flux, resident = self._at_faces(c[..., 0], self._inflows(flat) / scale)
        rows = np.arange(times.size).reshape(times.shape)
        faces = self._grid.faces[: self.cells + 1]
        found, roughness = _between(faces, flux if kind == "flux" else resident, rows, z)
        self._check_grid(np.max(z), roughness)
        # Nothing has entered yet, whatever the boundary's own value.
        found = np.where(np.broadcast_to(times, shape) > 0, scale * found, self.initial)
        return as_array(lift(found, weak=False), self._gpu)

    def solve(self, saveat: ArrayLike, **options: Any) -> ColumnSolution:
        """The profiles at the times `saveat`. `options` go to `solve`.

        `mass_balance` is the solute gained less that which the fluxes and decay account for, as a
        share of about what the column holds at the largest concentration that it meets.
        """
        times = _times(saveat, "saveat")
        if times.ndim != 1:
            raise ValueError(f"saveat must be a list of times, but has shape {times.shape}.")
        scale, c, balance = self._solve(times, True, options)
        mobile, immobile = c[:, : self.cells, 0], c[:, : self.cells, -1]
        self._check_grid(1.0, np.max(np.abs(np.diff(mobile, 2))))
        x = self.length * self._grid.centers[: self.cells]
        parts = times, x, scale * mobile, scale * immobile, balance
        return ColumnSolution(*(as_array(lift(x, weak=False), self._gpu) for x in parts))

    def _inflow(self, t: Any) -> Any:
        if not callable(self.inlet):
            return self.inlet
        if (returned := adapt(self.inlet)(t)) is None:
            raise ValueError("inlet(t) returned None. Return a number at every time, 0.0 for none.")
        if (value := lift(returned)).size != 1:
            raise ValueError(f"inlet(t) must return one number, not shape {value.shape}.")
        return value.reshape(()) * 1.0

    def _inflows(self, times: Any) -> Any:
        if not callable(self.inlet):
            return lift(self.inlet + 0 * times)
        return lift(vmap(self._inflow)(times))

    def _at_faces(self, c: Any, entering: Any) -> tuple[Any, Any]:
        """The flux concentration and the resident one."""
        grid, mixing = self._grid, self.dispersion / (self.velocity * self.length)
        inlet: Boundary = (
            Robin(1.0, mixing, entering) if self.boundary == "flux" else Dirichlet(entering)
        )
        resident = grid._carried(c, inlet, "left", "koren", mixing)
        return resident - mixing * grid.gradient(c, inlet, Neumann()), resident

    def _survey(self, end: Any) -> tuple[Any, Any]:
        """The largest concentration up to `end`, and a step too short to pass over a smooth pulse,
        as far as samples of the inlet show. A jump needs no such step: it is a switch."""
        values = self._inflows(end * np.append(np.linspace(0, 1, 513), np.geomspace(1e-4, 1, 128)))
        largest = np.maximum(np.max(np.abs(values)), np.abs(self.initial))
        changes = np.diff(values[:513]) != 0
        step = np.where(np.any(changes[1:] & changes[:-1]), end / 256, end)
        return stop_gradient((lift(np.where(largest > 0, largest, 1.0)), lift(step)))

    def _solve(self, times: Any, accounts: bool, options: dict[str, Any]) -> tuple[Any, Any, Any]:
        """A scale; in its units, the concentration by time, cell and region; the mass balance.

        The state is the amount in each region, and then each cell's account of gains and losses.
        """
        for name in sorted({"u0", "p", "saveat"} & set(options)):
            raise TypeError(f"A Column makes its own problem, so it takes no {name}.")
        last, rate, regions = np.max(times), self.velocity / self.length, self._regions
        end = np.where(last > 0, last, stop_gradient(lift(1 / rate)))  # a span cannot be empty
        (scale, step), beta = self._survey(stop_gradient(end)), self.beta
        storage = (
            TabulatedStorage(self.retardation, scale)
            if callable(self.retardation)
            else ConstantStorage(self.retardation)
        )
        shares = [beta, 1 - beta + 1e-9][:regions]  # a fit may reach beta = 1

        def slope(state: Any, _: None, t: Any) -> Any:
            c = [storage.concentration(state[:, k]) for k in range(regions)]
            gains = [-share * self.decay * x for share, x in zip(shares, c)]
            gains[0] -= rate * self._grid.divergence(
                self._at_faces(c[0], self._inflow(t) / scale)[0]
            )
            account = [sum(gains)] * accounts
            if regions == 2:
                exchange = rate * self.omega * (c[0] - c[1])
                gains = [gains[0] - exchange, gains[1] + exchange]
            rates = [gain / share for gain, share in zip(gains, shares)]
            return np.stack(rates + account, 1) / storage.capacity

        filled = np.ones((self._grid.cells, regions + accounts))
        start = lift(storage.amount(self.initial / scale) * filled, weak=False).astype(np.float64)
        problem = ODEProblem(slope, as_array(start, self._gpu), (0.0, end))
        options = {"solver": Rodas5P(), "rtol": RTOL, "atol": ATOL, "dtmax": step, **options}
        state = lift(solve(problem, saveat=times, **options).u, weak=False)
        c = storage.concentration(state[..., :regions])
        if callable(self.retardation) and may_warn():
            report(np.any(c > TOP) & path_condition(), _refuse_unseen_peak)
        if not accounts:
            return scale, c, None
        held = sum(share * state[..., k] for k, share in enumerate(shares))
        widths = np.diff(self._grid.faces[: self.cells + 1])
        return scale, c, (held - state[..., -1])[:, : self.cells] @ widths

    def _check_grid(self, z: Any, roughness: Any) -> None:
        """Warn if a front that has come as far as `z`, or one that sorption sharpens, needs more.

        The first estimate is the truncation error of the scheme on a step's error function.
        """
        peclet, cells = self.velocity * self.length / self.dispersion, self.cells
        spread = (0.03 * z**0.5 * peclet**2 / TOLERATED) ** (1 / 3) / cells
        excess = stop_gradient(lift(np.maximum(spread, (roughness / (16 * TOLERATED)) ** 0.5)))
        if may_warn():
            report((excess > 1) & path_condition(), _TooCoarse(cells), excess)


def _between(faces: np.ndarray, values: Any, rows: np.ndarray, z: Any) -> tuple[Any, Any]:
    """Some `rows` of `values` at `z`, by a cubic that stays within its four points; and the largest
    second difference among those."""
    first = np.clip(np.searchsorted(faces, stop_gradient(lift(z))) - 2, 0, len(faces) - 4)
    nodes = [take(faces, first + k) for k in range(4)]
    near = np.stack([values[rows, first + k] for k in range(4)])
    found = 0.0
    for k, node in enumerate(nodes):
        weight = 1.0
        for other in nodes[:k] + nodes[k + 1 :]:
            weight = weight * (z - other) / (node - other)
        found = found + weight * near[k]
    return np.clip(found, near.min(0), near.max(0)), np.max(np.abs(np.diff(near, 2, axis=0)))


_MEANINGS: dict[str, Function] = {
    "finite": np.isfinite,
    "positive": lambda x: (x > 0) & (x < np.inf),
    "zero or more": lambda x: (x >= 0) & (x < np.inf),
    "above 0 and at most 1": lambda x: (x > 0) & (x <= 1),
}
_OR = {
    "inlet": " or a function, such as lambda t: np.interp(t, times, values)",
    "retardation": " or a function, such as lambda c: isotherm.retardation(c, porosity, density)",
}


def _number(value: object, name: str, meaning: str) -> Any:
    try:
        x = as_numbers(value).reshape(())
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be one number{_OR.get(name, '')}, not {value!r}.") from None
    x = checked(x, _MEANINGS[meaning](x), name, meaning, 1.0)
    return float(x) if type(x) is np.ndarray else x


def _choice(value: str, name: str, *allowed: str) -> str:
    if value not in allowed:
        raise ValueError(f'{name} is "{allowed[0]}" or "{allowed[1]}", not {value!r}.')
    return value


def _times(times: ArrayLike, name: str) -> Any:
    if not (t := as_numbers(times)).size:
        raise ValueError(f"{name} is empty.")
    return checked(t, (t >= 0) & (t < np.inf), name, "finite and at least 0", 0.0)
