"""A tree of parameters as the one real vector that an optimiser moves."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.transforms import warn_of_derived
from neuralode.errors import user_stacklevel
from neuralode.tracing import trees
from neuralode.tracing.devices import any_on_device, is_device_array, to_device, to_host
from neuralode.tracing.packing import export, is_numeric
from neuralode.tracing.series import Labels
from neuralode.tracing.tracer import Tracer, lift
from neuralode.training.constraints import Constraint, Frozen

Tree = trees.Tree
Frozens = tuple[np.ndarray, ...]
# Larger frozen arrays stay constants, so that what follows from them alone is computed only once.
_MOST_FROZEN_NUMBERS = 64


class Segment(NamedTuple):
    """A fitted leaf, and where its real and (if any) imaginary part lie in the vector."""

    leaf: int
    like: Tracer
    spans: tuple[slice, ...]
    constraint: Constraint | None


class Parameters:
    """The map between a tree like `p0` and a float64 vector of its free variables.

    The vector lists the leaves in `flatten` order, less frozen, integer and boolean ones.
    `start` is that of `p0`, and `bounds` is `None` or a pair of such vectors, all on the host.
    """

    def __init__(self, p0: Tree, bounds: object = None, constraints: Tree = None) -> None:
        self._leaves, self._structure = trees.flatten(p0)
        self._paths = trees.paths(self._structure, "p0")
        warn_of_derived(self._structure)
        self.gpu = any_on_device(self._leaves)
        self.segments: list[Segment] = []
        self.size = 0
        self._select(spread(self._structure, constraints, "constraints"))
        self.start = np.concatenate([self._free(segment) for segment in self.segments])
        self.bounds = None if bounds is None else self._bounds(bounds)

    def _select(self, constraints: list[object]) -> None:
        discrete = []
        for index, (leaf, constraint) in enumerate(zip(self._leaves, constraints)):
            if not isinstance(constraint, (Constraint, Frozen, type(None))):
                raise TypeError(
                    f"The constraint on {self._paths[index]} is {constraint!r}. "
                    "Use Positive(), Between(lower, upper), Frozen() or None."
                )
            if isinstance(constraint, Frozen) or not is_numeric(leaf):
                continue
            like = lift(leaf, weak=False)
            if like.dtype.kind not in "fc":
                discrete.append(self._paths[index])
                continue
            starts = [self.size + k * like.size for k in range(len(like.parts))]
            spans = tuple(slice(start, start + like.size) for start in starts)
            self.segments.append(Segment(index, like, spans, constraint))
            self.size = spans[-1].stop
        if not self.size:
            raise ValueError(
                "p0 holds nothing to fit: every leaf is frozen, empty, an integer or a boolean. "
                "Write a number to be fitted as a float: 1.0, not 1."
            )
        if discrete:
            warnings.warn(
                f"Integers and booleans are left alone: {', '.join(discrete)}. Make them floats "
                "to fit them, or mark them Frozen() in constraints=.",
                stacklevel=user_stacklevel(),
            )

    def _free(self, segment: Segment) -> np.ndarray:
        path, constraint = self._paths[segment.leaf], segment.constraint
        values = np.concatenate([to_host(part).ravel() for part in segment.like.parts], dtype=float)
        if not np.isfinite(values).all():
            raise ValueError(f"{path} holds NaN or infinity. Start from finite values.")
        if constraint is None:
            return values
        if segment.like.is_complex:
            raise TypeError(f"{path} is complex, so {constraint} has no meaning for it.")
        with np.errstate(all="ignore"):
            free = constraint.free(values)
        if not np.isfinite(free).all():
            broken = values[~np.isfinite(free)][0]
            raise ValueError(f"{path} holds {broken}. Start strictly inside {constraint}.")
        return free

    def _bounds(self, bounds: object) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
            raise TypeError("bounds is a pair (lower, upper), each a number or a tree like p0.")
        lower, upper = self._side(bounds[0], -np.inf), self._side(bounds[1], np.inf)
        for k in np.flatnonzero(~((lower <= self.start) & (self.start <= upper)))[:1]:
            raise ValueError(
                f"{self.names()[k]} is {self.start[k]}, outside its bounds [{lower[k]}, "
                f"{upper[k]}]. bounds is (lower, upper), not a pair for each parameter, and the "
                "start must lie within."
            )
        return lower, upper

    def _side(self, tree: Tree, unbounded: float) -> np.ndarray:
        side = np.full(self.size, unbounded)
        limits = spread(self._structure, tree, "bounds")
        for index, like, spans, constraint in self.segments:
            if limits[index] is None:
                continue
            # Rounded as the parameter is, so that a float32 0.1 is within a bound of 0.1.
            with np.errstate(over="ignore"):
                limit = np.asarray(to_host(limits[index]), like.real_dtype)
            if (constraint or like.is_complex) and np.isfinite(limit).any():
                raise ValueError(
                    f"{self._paths[index]} is {constraint or 'complex'}, so it takes no bounds. "
                    "Give bounds as trees that leave it out."
                )
            try:
                side[spans[0]] = np.broadcast_to(limit, like.shape).ravel()
            except ValueError:
                raise ValueError(
                    f"{self._paths[index]} has shape {like.shape}, its bound {limit.shape}."
                ) from None
        return side

    def clip(self, x: np.ndarray) -> np.ndarray:
        """The nearest vector within the bounds."""
        return x if self.bounds is None else x.clip(*self.bounds)

    def blocked(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Which entries of `x` lie on a bound that `direction` points out of."""
        lower, upper = self.bounds or (-np.inf, np.inf)
        return ((x <= lower) & (direction < 0)) | ((x >= upper) & (direction > 0))

    @cached_property
    def _small_frozen(self) -> dict[int, Tracer]:
        fitted = {segment.leaf for segment in self.segments}
        others = {
            index: lift(leaf, weak=False)
            for index, leaf in enumerate(self._leaves)
            if index not in fitted and is_numeric(leaf)
        }
        return {
            index: x
            for index, x in others.items()
            if x.dtype.kind in "fc" and 0 < x.size <= _MOST_FROZEN_NUMBERS
        }

    def frozen_numbers(self) -> Frozens:
        """The small frozen leaves, as real arrays. On the GPU they stay constants."""
        leaves = () if self.gpu else self._small_frozen.values()
        return tuple(np.array(to_host(part)) for x in leaves for part in x.parts)

    def tree(self, vector: Any, frozen: Frozens = ()) -> Tree:
        """The parameters for a vector, which may be traced, and then the `frozen_numbers` too."""
        leaves, supply = list(self._leaves), iter(frozen)
        for index, like in self._small_frozen.items() if frozen else ():
            leaves[index] = Tracer(*[lift(next(supply)).value for _ in like.parts], weak=like.weak)

        def value(constraint: Constraint | None, span: slice) -> np.ndarray:
            return constraint.value(vector[span]) if constraint else vector[span]

        return self._assemble(leaves, value, isinstance(vector, Tracer))

    def gradient_tree(self, vector: np.ndarray, gradient: np.ndarray) -> Tree:
        """A gradient in the vector as one in the parameters, `None` for those not fitted."""

        def value(constraint: Constraint | None, span: slice) -> np.ndarray:
            return gradient[span] / constraint.slope(vector[span]) if constraint else gradient[span]

        return self._assemble([None] * len(self._leaves), value, False)

    def _assemble(
        self,
        leaves: list[object],
        value: Callable[[Constraint | None, slice], np.ndarray],
        traced: bool,
    ) -> Tree:
        leaves = [_as_constant(leaf) if traced else self._own_copy(leaf) for leaf in leaves]
        for index, like, spans, constraint in self.segments:
            parts = [lift(value(constraint, span), weak=False) for span in spans]
            values = [part.reshape(like.shape).astype(like.real_dtype).value for part in parts]
            leaf = Tracer(*values, weak=like.weak)
            leaves[index] = leaf if traced else export(leaf, self.gpu)
        return trees.unflatten(self._structure, leaves)

    def _own_copy(self, leaf: object) -> object:
        if isinstance(leaf, np.ndarray) and self.gpu and leaf.dtype.kind in "biufc":
            return to_device(leaf)
        return leaf.copy() if hasattr(leaf, "copy") else leaf

    def names(self) -> list[str]:
        """How Python would reach each entry of the vector, such as `p0['rates'][1]`."""
        return [x for s in self.segments for x in entry_names(self._paths[s.leaf], s.like)]

    def describe(self) -> list[str]:
        """A line for each fitted leaf. Vectors mean the same wherever these lines are equal."""
        return [
            f"{self._paths[index]}: {like.dtype}{list(like.shape)} {constraint or ''}".strip()
            for index, like, _, constraint in self.segments
        ]


def inexact_leaf(leaf: object) -> Tracer | None:
    """A floating or complex leaf as a tracer."""
    x = lift(leaf, weak=False) if is_numeric(leaf) else None
    return x if x is not None and x.dtype.kind in "fc" else None


def entry_names(name: str, leaf: Tracer) -> list[str]:
    """One for each real number of a leaf, with real parts before imaginary ones."""
    return [
        name + (str(list(position)) if position else "") + part
        for part in ((".real", ".imag") if leaf.is_complex else ("",))
        for position in np.ndindex(leaf.shape)
    ]


def _as_constant(leaf: object) -> object:
    """An array as a tracer, which mixes with arrays of either device and guards the original."""
    is_array = is_device_array(leaf) or (isinstance(leaf, np.ndarray) and is_numeric(leaf))
    return lift(leaf, weak=False) if is_array else leaf


def spread(structure: trees.TreeDef, partial: Any, name: str) -> list[object]:
    """What a partial tree says of each leaf of `structure`.

    Whatever is no container covers every leaf below it, and a missing key says `None`.
    A dict may stand for a dataclass or a named tuple, or pick entries of a list by index.
    """
    if structure is None:
        return [partial]
    kind, names, children, details = structure
    if kind is Labels:
        return [details.aligned(partial)]
    keys: Sequence[Hashable] = names or getattr(kind, "_fields", None) or range(len(children))
    if type(partial) is kind and hasattr(kind, "__dataclass_fields__"):
        partial = {key: getattr(partial, str(key)) for key in keys}
    if isinstance(partial, dict):
        for key in partial:
            if key not in keys:
                raise ValueError(f"{name} names {key!r}, but p0 has only {list(keys)} there.")
        parts = [partial.get(key) for key in keys]
    elif isinstance(partial, (list, tuple)):
        if kind is dict or len(partial) != len(children):
            raise ValueError(
                f"{name} has a sequence of {len(partial)} where p0 has {trees.describe(structure)}."
            )
        parts = list(partial)
    elif issubclass(kind, (list, tuple)) and getattr(partial, "shape", ()) == (len(children),):
        parts = list(partial)
    else:
        parts = [partial] * len(children)
    return [x for child, part in zip(children, parts) for x in spread(child, part, name)]
