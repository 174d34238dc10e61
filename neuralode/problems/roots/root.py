"""`root`: it checks its input, traces the residual, and says why a search failed."""

from collections.abc import Callable
from functools import lru_cache, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from neuralode.arguments import refusing_unknown, require_signature
from neuralode.autodiff.sparsity import jacobian_pattern
from neuralode.errors import NeedsValues, defined_at
from neuralode.linalg.coloured import DenseStructure
from neuralode.linalg.interface import Structure
from neuralode.linalg.newton import with_root_derivatives
from neuralode.problems.failures import SolverError, inside_a_solve
from neuralode.problems.functions.traced import split_off_constant
from neuralode.problems.normalising import positive_option
from neuralode.problems.roots.linearising import Linearisation
from neuralode.problems.roots.rules import root_of_graph
from neuralode.problems.roots.searching import Found, Method, Start, search
from neuralode.problems.solution import SolveFailure
from neuralode.problems.tree_states import StateTree, as_vector_or_array, shown
from neuralode.problems.values import (
    any_on_gpu,
    as_parameters,
    from_real,
    in_precision,
    numbers,
    to_real,
)
from neuralode.solvers.integrate.mass import Mass
from neuralode.solvers.methods.implicit import ALWAYS_DENSE, jacobian_structure
from neuralode.solvers.norms import Tolerance
from neuralode.tracing import tnp, trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.adapting.rehearsal import solved
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import FLOAT32, FLOAT64, Graph, Op, Shape, type_of
from neuralode.tracing.packing import export, pack
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.failing import Failure, absorbing_failures, fail_where
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current, interpret, numbers_may_change

DEFAULT_ROOT_TOLERANCES: dict[np.dtype, tuple[float, float]] = {
    FLOAT64: (1e-8, 1e-10),
    FLOAT32: (1e-4, 1e-6),
}
_OTHER_NAMES = {"args": "p", "xtol": "atol", "tol": "rtol", "maxiter": "maxiters", "y0": "x0"}
_COUPLED = (
    "With elementwise=True each element of f(x, p) must depend on its own element of x alone, but "
    "these are coupled. Leave elementwise out: independent blocks are found anyway."
)
_UNBRACKETED = (
    "root needs a finite bracket at whose two ends f has opposite signs, but it has the same sign "
    "at both, or is NaN. Widen the bracket."
)
_UNSOLVED_WITHIN = (
    "root did not converge within its bracket. f may change sign there by a jump or a pole, or be "
    "NaN in places. If not, raise maxiters or loosen rtol and atol."
)
_UNSOLVED = (
    "root did not converge. There may be no root, or f may be NaN or have a singular Jacobian on "
    "the way to it. Start nearer, give a bracket, raise maxiters or loosen rtol and atol."
)


class _Unknown(NamedTuple):
    """The first guess as one array, and what it stands for."""

    x: Tracer
    tree: StateTree | None


class _Refitted(BaseException):
    """The residual shows that the unknown has another shape or precision than its first guess."""

    def __init__(self, x: Tracer) -> None:
        self.x = x


@refusing_unknown(_OTHER_NAMES)
def root(
    f: Callable[..., object],
    x0: trees.Tree,
    p: trees.Tree = None,
    *,
    bracket: tuple[ArrayLike, ArrayLike] | None = None,
    elementwise: bool = False,
    rtol: float | None = None,
    atol: trees.Tree = None,
    maxiters: int = 100,
) -> Any:
    """The `x` with `f(x, p) == 0`, differentiated implicitly in `p` and in what `f` captures.

    If none is found it raises `SolverError`, or inside a right-hand side rejects the step.

    Args:
        x0: The first guess: a number, an array or a tree. `f` returns the like.
        bracket: `(low, high)`, between which `f` changes sign. For one unknown, or `elementwise`.
        elementwise: Whether each element is an equation of its own. `x0` and the bracket are then
            broadcast to the shape that `f` returns.
        rtol, atol: The error that is allowed in `x`: by default 1e-8 and 1e-10 in double
            precision, 1e-4 and 1e-6 in single.
        maxiters: The most iterations.
    """
    if not callable(f):
        raise TypeError(f"root needs a function of (x, p) first, not {type(f).__name__}.")
    require_signature(f, "f", ("x", "p"), "Give it those two, even if it does not use p.")
    if not isinstance(maxiters, Integral) or maxiters < 1:
        raise ValueError(f"maxiters must be a positive integer, not {maxiters!r}.")
    find = partial(_find, f, x0, p, bracket, bool(elementwise), rtol, atol, int(maxiters))
    return solved((x0, p, bracket), find)


def _find(
    f: Callable[..., object],
    x0: trees.Tree,
    p: trees.Tree,
    bracket: object,
    elementwise: bool,
    rtol: object,
    atol: trees.Tree,
    maxiters: int,
) -> trees.Tree:
    unknown = _Unknown(*as_vector_or_array(x0, "x0"))
    ends = None if bracket is None else _ends(bracket)
    if ends is not None and unknown.x.size > 1 and not elementwise:
        raise ValueError("A bracket needs one unknown, or independent ones and elementwise=True.")
    alone = elementwise or ends is not None
    if alone and (unknown.x.is_complex or unknown.tree is not None):
        raise TypeError("elementwise and bracket need x0 to be one real array. Leave them out.")
    # A guess that is no more than a constant takes its precision from the residual.
    adapts = unknown.tree is None and (lift(x0) if current().staging else numbers(x0, "x0")).weak
    x = tnp.broadcast_to(unknown.x, _joint_shape(unknown.x, *ends)) if ends else unknown.x
    while True:
        problem = _Equations(f, p, unknown._replace(x=x), alone, elementwise, adapts)
        try:
            found = problem.solved(_start(problem.unknown, ends, rtol, atol), maxiters)
            break
        except _Refitted as refitted:
            x = refitted.x
    x = found.x
    unsolved = _UNSOLVED if ends is None else _UNSOLVED_WITHIN
    for failed, kind, text in (
        (found.is_coupled if problem.may_couple else None, ValueError, _COUPLED),
        (found.is_unbracketed if ends else None, SolverError, _UNBRACKETED),
        (found.is_unsolved, SolverError, unsolved),
    ):
        x = x if failed is None else fail_where(failed, x, kind, text)
    return export(shown(from_real(x, unknown.x.is_complex), unknown.tree), any_on_gpu((x0, p)))


def _ends(bracket: Any) -> tuple[Tracer, Tracer]:
    if not hasattr(bracket, "__len__") or len(bracket) != 2:
        raise ValueError(f"bracket must be a pair (low, high), not {bracket!r}.")
    low, high = (numbers(end, "Each end of the bracket") for end in bracket)
    if low.is_complex or high.is_complex:
        raise TypeError("A bracket must be real.")
    return low, high


def _joint_shape(*given: Tracer) -> Shape:
    try:
        return np.broadcast_shapes(*(x.shape for x in given))
    except ValueError:
        shapes = ", ".join(str(x.shape) for x in given)
        raise ValueError(
            f"x0 and the bracket's ends do not broadcast together: {shapes}."
        ) from None


def _start(
    unknown: _Unknown, ends: tuple[Tracer, Tracer] | None, rtol: object, atol: trees.Tree
) -> Start:
    x, dtype = unknown.x, unknown.x.real_dtype
    usual_rtol, usual_atol = DEFAULT_ROOT_TOLERANCES[dtype]
    if unknown.tree is not None and atol is not None:
        atol = unknown.tree.spread(atol, "atol")
    relative = positive_option(usual_rtol if rtol is None else rtol, "rtol", zero=True)
    absolute = positive_option(usual_atol if atol is None else atol, "atol", True, x.shape)
    relative = np.maximum(relative, 4 * float(np.finfo(dtype).eps))

    def like(y: object) -> Tracer:
        return in_precision(lift(y), dtype)

    if ends is not None:
        ends = tnp.broadcast_to(like(ends[0]), x.shape), tnp.broadcast_to(like(ends[1]), x.shape)
    return Start(to_real(x), Tolerance(like(relative), like(absolute)), ends)


class _Equations:
    """The user's function, as a residual of one real array."""

    def __init__(
        self,
        f: Callable[..., object],
        p: trees.Tree,
        unknown: _Unknown,
        alone: bool,
        broadcasts: bool,
        adapts: bool,
    ) -> None:
        self.f, self.unknown, self.broadcasts = f, unknown, broadcasts
        self.alone = alone or to_real(unknown.x).size == 1
        self.may_couple = self.alone and unknown.x.size > 1
        self.adapts = adapts and unknown.x.real_dtype == FLOAT64
        self.p = as_parameters(p, None if self.adapts else unknown.x.real_dtype)

    def residual(self, real: Tracer) -> Tracer:
        x, tree = self.unknown
        given = Tracer(*from_real(real, x.is_complex).parts, weak=self.adapts)
        p = trees.map_leaves(lambda y: y.__copy__() if type(y) is Tracer else y, self.p)
        # A point on the way at which something in f fails is only one to step back from.
        with inside_a_solve(), absorbing_failures():
            returned = adapt(self.f)(shown(given, tree), p)
        if returned is None:
            raise TypeError(f"f returned None. Return the residual.{defined_at(self.f)}")
        if tree is not None:
            return tree.packed(returned, x.dtype, self._mistake)
        return to_real(self._like_unknown(lift(returned)))

    def _like_unknown(self, value: Tracer) -> Tracer:
        x = self.unknown.x
        if value.dtype == bool:
            raise self._mistake("is boolean. Write a - b for a == b.")
        if value.is_complex and not x.is_complex:
            raise self._mistake("is complex. Make x0 complex.")
        if self.adapts and value.real_dtype == FLOAT32 and not value.weak:
            raise _Refitted(in_precision(x, FLOAT32))
        if value.shape != x.shape and not value.size == x.size == 1:
            sizes = zip(x.shape[::-1], value.shape[::-1])
            is_spread = value.ndim >= x.ndim and all(n in (1, m) for n, m in sizes)
            if self.broadcasts and is_spread and x.ndim in (0, value.ndim):
                raise _Refitted(tnp.broadcast_to(x, value.shape))
            raise self._mistake(
                f"has shape {value.shape}, but x0 has {x.shape}. Return an equation for each "
                "unknown. For many separate equations from one guess, pass elementwise=True."
            )
        value = in_precision(value.reshape(x.shape), x.real_dtype)
        if x.is_complex and not value.is_complex:
            return Tracer(value.value, arrays.full(x.shape, 0, value.dtype))
        return value

    def _mistake(self, text: str) -> Exception:
        return ValueError(f"What f returns {text}{defined_at(self.f)}")

    def solved(self, start: Start, maxiters: int) -> Found:
        try:
            graph, theta = self._traced(start.x)
        except NeedsValues:
            if current().staging:
                raise
            return self._taped(start, maxiters)
        self.may_couple = self.may_couple and not _is_diagonal(graph)
        structure = None if self.alone else _structure(graph, theta, start.x)
        return root_of_graph(graph, theta, Method(structure, maxiters, self.may_couple), start)

    def _traced(self, x: Tracer) -> tuple[Graph, list[Tracer]]:
        """A graph of (*theta, x), and theta, which is all that does not change with `x`."""
        layout, types = pack((x,))[1], [type_of(x.value)]
        graph, captured, _ = trace_function(self.residual, layout, types, numbers_may_change())
        ops = [op for op in graph.ops if not _leaves_nan(op)]
        before, graph, _ = split_off_constant(
            Graph(graph.inputs, ops, graph.outputs), len(captured)
        )
        with np.errstate(all="ignore"):
            return graph, list(map(Tracer, interpret(before, captured)))

    def _taped(self, start: Start, maxiters: int) -> Found:
        """For an `f` that needs its values: it is called at every point, and nothing is sparse."""
        structure = None if self.alone else DenseStructure(start.x.size)
        with np.errstate(all="ignore"):
            found = search(self.residual, Method(structure, maxiters, self.may_couple), start)
            x = with_root_derivatives(
                lambda x: Linearisation(self.residual, x, structure).chord(x), found.x
            )
        return found._replace(x=x)


def _structure(graph: Graph, theta: list[Tracer], x: Tracer) -> Structure:
    """That of a DAE whose equations are all algebraic, and whose diagonal may thus have zeros."""
    if x.size <= ALWAYS_DENSE:
        return DenseStructure(x.size)
    from scipy.sparse import csr_array

    mass = Mass(csr_array((x.size, x.size)), x.size)
    return jacobian_structure(graph, theta, x.shape, mass, current().staging)


def _leaves_nan(op: Op) -> bool:
    """Whether `op` reports a failure whose result is NaN anyway."""
    return isinstance(op.params.get("handler"), (Failure, SolveFailure))


@lru_cache(maxsize=64)
def _is_diagonal(graph: Graph) -> bool:
    pattern = jacobian_pattern(graph, len(graph.inputs) - 1, {})
    return pattern is not None and np.array_equal(*pattern.nonzero())
