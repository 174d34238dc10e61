"""Solutions without `saveat`, which have a row for every step and can be called with a time."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from neuralode.problems.driver import Driver
from neuralode.problems.solution import Rows, Solution, needs_saveat
from neuralode.problems.solve_rule import SolveSpec
from neuralode.problems.times import is_single
from neuralode.problems.tree_states import StateTree, shown
from neuralode.problems.values import Settled, as_times, from_real
from neuralode.solvers.integrate.dense_output import DenseOutput
from neuralode.solvers.integrate.entries import Entry, Outcome, Recorder
from neuralode.solvers.integrate.loop import Integrator
from neuralode.solvers.integrate.system import System
from neuralode.tracing import tnp, trees
from neuralode.tracing.ir import Graph, Type, Value, type_of
from neuralode.tracing.packing import export
from neuralode.tracing.primitives.refs import Cell
from neuralode.tracing.primitives.stacks import Stack
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, current, on_host, running_in, stage_closed


class _DenseRecorder(Recorder):
    """Keeps each entry as a piece. That of a firing has no length, and holds the state before."""

    wants_pieces = True

    def __init__(self, system: System) -> None:
        self.zeros = [tnp.zeros_like(system.inputs.u0)] * system.solver.degree
        t0 = system.inputs.t0
        self.pieces = Stack(DenseOutput(t0, t0, system.inputs.u0, self.zeros))

    def piece(self, number: Tracer, piece: DenseOutput) -> None:
        self.pieces.write(piece, number)

    def jump(self, number: Tracer, entry: Entry, u: Tracer) -> None:
        self.pieces.write(DenseOutput(entry.t, tnp.zeros_like(entry.t), u, self.zeros), number)


def _run(spec: SolveSpec, *values: Value) -> list[Value]:
    system = spec.system(list(map(Tracer, values)))
    recorder = _DenseRecorder(system)
    results = trees.leaves(Integrator(system, recorder).run())
    return [lift(x).value for x in results] + [ref.handle for ref in recorder.pieces.refs]


@lru_cache(maxsize=64)
def _graph(spec: SolveSpec, types: tuple[Type, ...]) -> Graph:
    return stage_closed(lambda *values: _run(spec, *values), types)


def _first_rows(stack: Any, count: int) -> Tracer:
    """Of a stack that compiled code returned as an array, or eager code as it is."""
    if not isinstance(stack, Cell):
        return Tracer(stack[:count])
    rows = [Tracer(row) for row in stack.rows()[:count]]
    return tnp.stack(rows) if rows else Tracer(np.zeros((0, *stack.shape[1:]), stack.dtype))


def keep_steps(driver: Driver) -> tuple[Outcome, DenseOutput]:
    """Solve without derivatives: the outcome, and the pieces of all entries, stacked."""
    while True:
        spec, args = driver.operands(driver.inputs)
        values = [x.known() for x in args]
        if driver.backend is None:
            with np.errstate(all="ignore"):
                results = _run(spec, *values)
        else:
            results = driver.backend(_graph(spec, tuple(map(type_of, values))), values)
        cut = len(results) - 3 - driver.plan.solver.degree
        outcome = spec.outcome(list(map(Tracer, results[:cut])))
        if not driver.make_room(outcome):
            count = int(outcome.naccept + outcome.firings)
            t, h, u, *coefficients = (_first_rows(x, count) for x in results[cut:])
            return outcome, DenseOutput(t, h, u, coefficients)


class Steps:
    """The steps of a solve that nothing traced enters."""

    tree: StateTree | None = None  # an older pickle has none

    def __init__(self, driver: Driver, outcome: Outcome, pieces: DenseOutput) -> None:
        self.span, self.gpu = driver.span, driver.on_gpu
        self.is_complex, self.tree = driver.problem.u0.is_complex, driver.problem.tree
        self.pieces, self.end, self.u_end = pieces, on_host(outcome.t.value), outcome.u
        self.starts, self.failed = (
            on_host(pieces.t.value),
            bool(np.isnan(on_host(outcome.u.value)).any()),
        )

    def _outward(self, u: Tracer) -> trees.Tree:
        return export(shown(from_real(u, self.is_complex, 1), self.tree), self.gpu)

    @cached_property
    def times(self) -> tuple[np.ndarray, np.ndarray]:
        """The times of the rows, and their entries. Of rows at one time, the outer two are kept."""
        t = np.append(self.starts, self.end)
        inner = np.r_[False, (t[1:-1] == t[:-2]) & (t[1:-1] == t[2:]), False][: len(t)]
        return t[~inner], np.flatnonzero(~inner)

    @cached_property
    def _rows(self) -> Rows:
        times, entries = self.times
        with running_in(ROOT):
            u = tnp.concatenate([self.pieces.u, self.u_end[None]])
            states = self._outward(u if len(entries) == len(u) else u[entries])
            count = np.int32(len(times) - self.failed)
            t, reached = export((lift(self.span.mirrored(times)), lift(count)), self.gpu)
        return Rows(t, states, None, reached)

    def rows(self) -> Rows:
        return self._rows

    def at(self, t: Tracer) -> trees.Tree:
        saves = self.span.saves(t, padded=False, name="sol(t)'s t")
        times = saves.sorted[:-1] if saves.rank is None else saves.sorted[saves.rank]
        column = (-1,) + (1,) * self.u_end.ndim
        u = tnp.where((times == self.end).reshape(column), self.u_end, np.nan)
        if len(self.starts):
            index = np.searchsorted(self.starts, times, side="right") - 1
            piece = trees.map_leaves(lambda x: x[index], self.pieces)
            with np.errstate(all="ignore"):
                inside = piece.at_position(piece.position(times).reshape(column))
            u = tnp.where((times < self.end).reshape(column), inside, u)
        return self._outward(u)

    def extended(self, t: np.ndarray) -> trees.Tree:
        """The states at any times: before the first step and after the last, theirs go on."""
        times, column = self.span.mirrored(t), (-1,) + (1,) * self.u_end.ndim
        steps = np.flatnonzero(on_host(self.pieces.h.value) > 0)
        index = steps[np.maximum(np.searchsorted(self.starts[steps], times, side="right") - 1, 0)]
        piece = trees.map_leaves(lambda x: x[index], self.pieces)
        with np.errstate(all="ignore"):
            u = piece.at_position(piece.position(times).reshape(column))
        is_last = (times == self.end) & (not self.failed)
        return self._outward(tnp.where(is_last.reshape(column), self.u_end, u))


class DenseSolution:
    """What stands in for the rows of a solution that had no `saveat`.

    Derivatives, compiled code and ensembles get rows by solving `again` with save times, which
    takes the same steps.
    """

    def __init__(
        self,
        solution: Any,
        again: Callable[[Settled, bool], Solution] | None,
        driver: Any = None,
        steps: Steps | None = None,
    ) -> None:
        self.solution, self.again, self.driver, self._steps = solution, again, driver, steps
        self.trace = current() if steps is None else ROOT

    def __reduce__(self) -> tuple[object, ...]:
        """Only the steps are pickled, not the problem."""
        return DenseSolution, (None, None, None, self.steps if self.driver else self._steps)

    @property
    def steps(self) -> Steps:
        if self._steps is None:
            if self.driver is None:
                raise needs_saveat()
            with running_in(ROOT):
                self._steps = Steps(self.driver, *keep_steps(self.driver))
        return self._steps

    def _solved_at(self, times: Settled, padded: bool = False) -> trees.Tree:
        return self._again(times, padded).u

    def path(self, times: Settled) -> trees.Tree:
        return self._again(times, False).W

    def _again(self, times: Settled, padded: bool) -> Solution:
        if self.again is None:
            raise ValueError("This needs the problem, which pickling left behind. Solve again.")
        return self.again(times, padded)

    def rows(self) -> Rows:
        return self._traced_rows if self.trace.active and self.steps else self.steps.rows()

    @cached_property
    def _traced_rows(self) -> Rows:
        times, _ = self.steps.times
        rows = self.steps.rows()
        # A row before a jump is taken an instant earlier, which holds only beside the jump's own
        # time, so the last is asked for too. Padding keeps shapes few.
        wanted = np.where(
            times == np.append(times[1:], np.nan), np.nextafter(times, -np.inf), times
        )
        padded = np.full(max(64, 1 << len(times).bit_length()), np.nan)
        padded[: len(times)] = self.steps.span.mirrored(wanted)
        driver, last = self.driver, self.solution
        if len(times) == 1:
            u = trees.map_leaves(lambda x: x[None], last.u_final)
            return rows._replace(t=last.t_final[None], u=u)

        def joined(first: Tracer, saved: Tracer, final: Tracer) -> Tracer:
            return tnp.concatenate([first[None], saved[1 : len(times) - 1], final[None]])

        return rows._replace(
            t=np.concatenate([driver.span.given[0][None], lift(rows.t)[1:-1], last.t_final[None]]),
            u=trees.map_leaves(joined, driver.u0, self._solved_at(padded, True), last.u_final),
        )

    @property
    def is_plain(self) -> bool:
        """Whether the steps are all that there is to it: no derivative or program follows them."""
        return bool(self.driver or self._steps) and not self.trace.active

    def at(self, t: object) -> Any:
        times, members = as_times(t, "t"), ()
        if is_single(t):  # their precision says how near a firing they count as on it
            times = times.astype(np.float32)
        if self.is_plain and times.is_constant:
            u = self.steps.at(times.reshape(-1))
        else:
            u, members = self._solved_at(times.reshape(-1)), self.solution._status.shape

        def shaped(x: Tracer | np.ndarray) -> object:
            x = x.reshape(members + times.shape + x.shape[len(members) + 1 :])
            return x[()] if type(x) is np.ndarray else x

        return trees.map_leaves(shaped, u)
