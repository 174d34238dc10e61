"""Solutions without `saveat`, which have a row for every step and can be called with a time."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from neuralode.problems.job import Job
from neuralode.problems.rule import SolveSpec
from neuralode.problems.solution import NEEDS_SAVEAT, Rows, Solution
from neuralode.problems.values import as_times, from_real, settled
from neuralode.solvers.integrate.dense_output import DenseOutput
from neuralode.solvers.integrate.loop import Entry, Integrator, Outcome, Recorder
from neuralode.solvers.integrate.system import System
from neuralode.tracing import trees
from neuralode.tracing.ir import Graph, Type, Value, type_of
from neuralode.tracing.packing import export
from neuralode.tracing.primitives.refs import Cell
from neuralode.tracing.primitives.stacks import Stack
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, concrete, current, running_in, stage_closed


class _Keeper(Recorder):
    """Keeps each entry as a piece. That of a firing has no length, and holds the state before."""

    wants_pieces = True

    def __init__(self, system: System) -> None:
        self.zeros = [np.zeros_like(system.inputs.u0)] * system.solver.degree
        t0 = system.inputs.t0
        self.pieces = Stack(DenseOutput(t0, t0, system.inputs.u0, self.zeros))

    def piece(self, number: Tracer, piece: DenseOutput) -> None:
        self.pieces.write(piece, number)

    def jump(self, number: Tracer, entry: Entry, u: Tracer) -> None:
        self.pieces.write(DenseOutput(entry.t, np.zeros_like(entry.t), u, self.zeros), number)


def _run(program: SolveSpec, *values: Value) -> list[Value]:
    system = program.system(list(map(Tracer, values)))
    keeper = _Keeper(system)
    results = trees.leaves(Integrator(system, keeper).run())
    return [lift(x).value for x in results] + [ref.handle for ref in keeper.pieces.refs]


@lru_cache(maxsize=64)
def _graph(program: Any, types: tuple[Type, ...]) -> Graph:
    return stage_closed(lambda *values: _run(program, *values), types)


def _first_rows(stack: Any, count: int) -> Tracer:
    """Of a stack that compiled code returned as an array, or eager code as it is."""
    if not isinstance(stack, Cell):
        return Tracer(stack[:count])
    rows = [Tracer(row) for row in stack.rows()[:count]]
    return np.stack(rows) if rows else Tracer(np.zeros((0, *stack.shape[1:]), stack.dtype))


def keep_steps(job: Job) -> tuple[Outcome, DenseOutput]:
    """Solve without derivatives: the outcome, and the pieces of all entries, stacked."""
    while True:
        program, args = job.program(job.inputs)
        values = [concrete(x.value) for x in args]
        if job.backend is None:
            with np.errstate(all="ignore"):
                results = _run(program, *values)
        else:
            results = job.backend(_graph(program, tuple(map(type_of, values))), values)
        cut = len(results) - 3 - job.plan.solver.degree
        outcome = program.outcome(list(map(Tracer, results[:cut])))
        if not job.make_room(outcome):
            count = int(outcome.naccept) + sum(int(log.fired) for log in outcome.logs)
            t, h, u, *coefficients = (_first_rows(x, count) for x in results[cut:])
            return outcome, DenseOutput(t, h, u, coefficients)


class Steps:
    """The steps of a solve that nothing traced enters."""

    def __init__(self, job: Job, outcome: Outcome, pieces: DenseOutput) -> None:
        self.clock, self.is_complex, self.gpu = job.clock, job.u0.is_complex, job.on_gpu
        self.pieces, self.end, self.u_end = pieces, settled(outcome.t), outcome.u
        self.starts, self.failed = settled(pieces.t), bool(np.isnan(settled(outcome.u)).any())

    def _outward(self, u: Tracer) -> Any:
        return export(from_real(u, self.is_complex, 1), self.gpu)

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
            u = np.concatenate([self.pieces.u, self.u_end[None]])
            u = self._outward(u if len(entries) == len(u) else u[entries])
            reached = np.int32(len(times) - self.failed)
            t, reached = export((lift(self.clock.mirrored(times)), lift(reached)), self.gpu)
        return Rows(t, u, None, reached)

    def rows(self) -> Rows:
        return self._rows

    def at(self, t: Tracer) -> Any:
        saves = self.clock.saves(t, padded=False)
        times = saves.sorted[:-1] if saves.rank is None else saves.sorted[saves.rank]
        column = (-1,) + (1,) * self.u_end.ndim
        u = np.where((times == self.end).reshape(column), self.u_end, np.nan)
        if len(self.starts):
            index = np.searchsorted(self.starts, times, side="right") - 1
            piece = trees.map_leaves(lambda x: x[index], self.pieces)
            with np.errstate(all="ignore"):
                inside = piece.at_position(piece.position(times).reshape(column))
            u = np.where((times < self.end).reshape(column), inside, u)
        return self._outward(u)


class Unsaved:
    """What stands in for the rows of a solution that had no `saveat`.

    Derivatives, compiled code and ensembles get rows by solving `again` with save times, which
    takes the same steps.
    """

    def __init__(
        self,
        solution: Any,
        again: Callable[[Any, bool], Solution] | None,
        job: Any = None,
        steps: Steps | None = None,
    ) -> None:
        self.solution, self.again, self.job, self._steps = solution, again, job, steps
        self.trace = current() if steps is None else ROOT

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the steps are pickled, not the problem."""
        return Unsaved, (None, None, None, self.steps if self.job else self._steps)

    @property
    def steps(self) -> Steps:
        if self._steps is None:
            if self.job is None:
                raise ValueError(NEEDS_SAVEAT)
            with running_in(ROOT):
                self._steps = Steps(self.job, *keep_steps(self.job))
        return self._steps

    def _solved_at(self, times: Tracer, padded: bool = False) -> Tracer:
        if self.again is None:
            raise ValueError("This needs the problem, which pickling left behind. Solve again.")
        return self.again(times, padded).u

    def rows(self) -> Rows:
        return self._traced_rows if self.trace.active and self.steps else self.steps.rows()

    @cached_property
    def _traced_rows(self) -> Rows:
        times, _ = self.steps.times
        rows = self.steps.rows()
        # A row before a jump is taken an instant earlier, and padding keeps shapes few.
        wanted = np.where(
            times == np.append(times[1:], np.nan), np.nextafter(times, -np.inf), times
        )
        padded = np.full(max(64, 1 << len(times).bit_length()), np.nan)
        padded[: len(times) - 1] = self.steps.clock.mirrored(wanted[:-1])
        job, last = self.job, self.solution
        if len(times) == 1:
            return rows._replace(t=last.t_final[None], u=last.u_final[None])
        u = self._solved_at(padded, padded=True)[1 : len(times) - 1]
        return rows._replace(
            t=np.concatenate([job.clock.given[0][None], lift(rows.t)[1:-1], last.t_final[None]]),
            u=np.concatenate([job.u0[None], u, last.u_final[None]]),
        )

    def at(self, t: Any) -> Any:
        times, members = as_times(t, "t"), ()
        if (self.job or self._steps) and not self.trace.active and times.is_constant:
            u = self.steps.at(times.reshape(-1))
        else:
            u, members = self._solved_at(times.reshape(-1)), self.solution._status.shape
        u = u.reshape(members + times.shape + u.shape[len(members) + 1 :])
        return u[()] if type(u) is np.ndarray else u
