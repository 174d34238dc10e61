"""Factoring and substituting with a fixed order of pivots, and making that safe.

Rows, and then columns, are scaled so that the largest entry of each is 1. A pivot that is lost in
rounding, even after the exchanges within its panel, is replaced by a small one. Each solution is
then put back into the matrix, and refined until its residual is what rounding alone would leave.
If it never gets there, it is NaN.

The CPU calls `compiler/cpu/sparse_lu.h`. The same is written here in array operations, for the GPU
and for SIMD lanes, and the factors of either serve the other.
"""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neuralode.compiler.loops.teams import round_up
from neuralode.linalg.sparse_lu.groups import EntryGroups
from neuralode.linalg.sparse_lu.ordering import matched_rows, minimum_degree
from neuralode.linalg.sparse_lu.supernodes import Supernodes
from neuralode.linalg.sparse_lu.tiles import Tiles
from neuralode.tracing import tnp
from neuralode.tracing.ir import Constant, Graph, Type, Value, type_of
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives.composites import LAPACK, PANEL, SparseRoutine, refinement_limits
from neuralode.tracing.primitives.control import while_loop
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import bind, interpret, stage_closed

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_INDEX = 2**30  # of the factors and the fronts, whose tables have 32 bits


class Pivots:
    """Pivot k is in row `rows[k]` and column `columns[k]` of a matrix of this `pattern`."""

    def __init__(self, pattern: "csr_array") -> None:
        matched = matched_rows(pattern)
        links = (pattern[matched] + pattern[matched].T).tocsr()
        self.nodes = Supernodes(links, minimum_degree(links))
        self.rows, self.columns = matched[self.nodes.order], self.nodes.order


class Elimination:
    """What the routines know of the matrices whose entries are listed in these places."""

    def __init__(self, pivots: Pivots, rows: np.ndarray, columns: np.ndarray) -> None:
        self.nodes, self.size, self.count = pivots.nodes, len(pivots.rows), len(rows)
        # Each pair is for the rows and for the columns, which are numbered by their pivots.
        self.orders = pivots.rows, pivots.columns
        self.places = np.argsort(pivots.rows)[rows], np.argsort(pivots.columns)[columns]
        # The factors follow the scaled entries, a pair of scales and a pair of weights.
        self.head = round_up(self.count + 4 * self.size, PANEL)
        self.stored = self.head + self.nodes.stored
        self._name = repr(Constant(np.concatenate([*self.orders, *self.places])))

    @cached_property
    def table_and_room(self) -> tuple[Constant, int]:
        fronts, room = self.nodes.table(*self.places)
        if max(self.stored, room) > MAX_INDEX:
            raise ValueError(
                f"The Jacobian of {self.size:,} unknowns is too large to factor. That takes "
                f"{max(self.stored, room):,} numbers in one array, and the limit is {MAX_INDEX:,}. "
                "Use a coarser grid or an explicit solver."
            )
        table = np.concatenate([[self.size, self.count], *self.orders, *self.places, fronts])
        return Constant(table.astype(np.int32)), room

    @cached_property
    def tiles(self) -> Tiles:
        return Tiles(self.nodes)

    @cached_property
    def groups(self) -> list[EntryGroups]:
        return [EntryGroups(own, self.size) for own in self.places]

    def __repr__(self) -> str:
        return self._name


def _at(x: Tracer, index: np.ndarray) -> Tracer:
    return gather_rows(x, index.astype(np.int32))


class _Checked(SparseRoutine):
    def __init__(self, plan: Elimination, *options: int) -> None:
        self.plan, self.options = plan, list(options)
        self.table, self.room = plan.table_and_room

    def staged(self, *args: Tracer) -> Tracer:
        raise NotImplementedError

    def graph(self, *types: Type) -> Graph:
        return _graph(self, *types)

    def evaluate(self, *args: Value) -> list[Value]:
        return interpret(self.graph(*map(type_of, args)), args)

    def __call__(self, *args: Tracer) -> Tracer:
        return Tracer(bind(LAPACK, *[x.value for x in args], routine=self)[0])

    def __repr__(self) -> str:
        return f"{self.name}{self.options} {self.plan}"

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Checked) and repr(self) == repr(other)


@lru_cache(maxsize=16)
def _graph(routine: _Checked, *types: Type) -> Graph:
    return stage_closed(lambda *xs: [routine.staged(*map(Tracer, xs)).value], types)


class SparseFactor(_Checked):
    """The entries → one array, with all that a substitution needs."""

    name = "sparse_factor"

    def __init__(self, plan: Elimination) -> None:
        super().__init__(plan)
        self.work = 2 * plan.nodes.updates + 8 * plan.stored

    def result_types(self, *types: Type) -> list[Type]:
        return [Type((self.plan.stored,), types[0].dtype)]

    def staged(self, *args: Tracer) -> Tracer:
        (entries,), plan, limits, scales = args, self.plan, refinement_limits(args[0].dtype), []
        for groups, own in zip(plan.groups, plan.places):
            scales.append(1 / groups.sizes(entries))
            entries = entries * _at(scales[-1], own)
        # The rounding in a long row's residual grows with its length, as well as with its size.
        norms = [groups.sums(abs(entries)) for groups in plan.groups]
        weights = [1 / (norm * (1 + norm / limits.close)) for norm in norms]
        gap = np.zeros(plan.head - plan.count - 4 * plan.size, entries.dtype)
        factors = plan.tiles.factor(entries, *plan.places, limits.epsilon, limits.stand_in)
        return tnp.concatenate([entries, *scales, *weights, gap, factors])


class _Refinement(NamedTuple):
    turn: Tracer
    x: Tracer
    residual: Tracer
    error: Tracer  # backward, and NaN unless all is finite
    goes_on: Tracer


class SparseSubstitute(_Checked):
    """b and the factors → x with A x = b, or Aᵀ x = b."""

    name = "sparse_substitute"

    def __init__(self, plan: Elimination, transposed: bool) -> None:
        super().__init__(plan, transposed)
        self.transposed, self.work = transposed, 2 * plan.stored
        self.room = 3 * plan.size + PANEL + int(plan.nodes.sides.max())

    def result_types(self, *types: Type) -> list[Type]:
        return [types[0]]

    def staged(self, *args: Tracer) -> Tracer:
        (b, stored), plan, limits = args, self.plan, refinement_limits(args[0].dtype)
        mine, other, n = int(self.transposed), int(not self.transposed), plan.size
        entries, factors = stored[: plan.count], stored[plan.head :]
        scales, weights = stored[plan.count : plan.count + 4 * n].reshape(2, 2, n)
        given = _at(b, plan.orders[mine]) * scales[mine]

        def refine(state: _Refinement) -> _Refinement:
            turn, x, residual, last, _ = state
            x = x + plan.tiles.substitute(factors, residual, self.transposed)
            residual = given - plan.groups[mine].sums(entries * _at(x, plan.places[other]))
            size = tnp.max(abs(x)) + limits.negligible
            error = tnp.max(abs(residual) * weights[mine]) / size + tnp.sum(0 * x + 0 * residual)
            goes_on = (error > limits.close * limits.epsilon) & (error < last / 2)
            return _Refinement(turn + 1, x, residual, error, goes_on & (turn < limits.sweeps))

        unknown = Tracer(b.dtype.type(np.inf))
        start = _Refinement(counter(1), tnp.zeros_like(b), given, unknown, Tracer(np.True_))
        _, x, _, error, _ = while_loop(lambda state: state.goes_on, refine, start)
        x = tnp.where(error <= limits.tolerated * limits.epsilon, x * scales[other], np.nan)
        return _at(x, np.argsort(plan.orders[other]))
