"""Products of vectors, matrices and tensors."""

from collections.abc import Callable, Sequence
from functools import reduce
from string import ascii_letters

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from neuralode.tracing.ir import FLOAT64, Value
from neuralode.tracing.numpy_api.arithmetic import bilinear
from neuralode.tracing.numpy_api.creation import diagonal
from neuralode.tracing.numpy_api.foreign import on_constants
from neuralode.tracing.numpy_api.joining import stack
from neuralode.tracing.numpy_api.scipy_objects.sparse import SparseMatrix, is_sparse, sparse_product
from neuralode.tracing.numpy_api.shapes import broadcast_to, hollow, moveaxis, ravel, transpose
from neuralode.tracing.primitives import arrays
from neuralode.tracing.promotion import common_dtype
from neuralode.tracing.tracer import HANDLERS, ArrayLike, Tracer, implements, lift

Term = tuple[Tracer, str]  # an operand of an einsum, and a label for each of its axes


def in_floats(multiply: Callable[[Value, Value], Value], x: Tracer, y: Tracer) -> Tracer:
    """A product of real floating values, for tracers of any dtype."""
    dtype, weak = common_dtype((x, y))
    working = dtype if dtype.kind == "f" else FLOAT64

    def product(a: Tracer, b: Tracer) -> Tracer:
        values = arrays.cast(a.value, working), arrays.cast(b.value, working)
        return Tracer(arrays.cast(multiply(*values), dtype), weak=weak)

    return bilinear(product, x, y)


def contract(x: Tracer, y: Tracer, labels: tuple[str, str, str]) -> Tracer:
    return in_floats(lambda a, b: arrays.contract(a, b, labels), x, y)


def _require_aligned(x: Tracer, y: Tracer, left: Sequence[int], right: Sequence[int]) -> None:
    if [x.shape[k] for k in left] != [y.shape[k] for k in right]:
        raise ValueError(f"Arrays of shapes {x.shape} and {y.shape} cannot be multiplied.")


@implements(np.matmul, np.linalg.matmul)
def matmul(a: ArrayLike | SparseMatrix, b: ArrayLike | SparseMatrix) -> Tracer:
    if is_sparse(a):
        return sparse_product(a, lift(b))
    if is_sparse(b):
        return sparse_product(b.T, lift(a).T).T
    x, y = lift(a), lift(b)
    if not (x.ndim and y.ndim):
        raise ValueError("@ does not take scalars. Use * instead.")
    _require_aligned(x, y, [-1], [-min(2, y.ndim)])
    if y.ndim <= 2:
        rows, columns = ascii_letters[26 : 25 + x.ndim], "n"[: y.ndim - 1]
        return contract(x, y, (rows + "k", "k" + columns, rows + columns))
    return _einsum("k,...kn->...n" if x.ndim == 1 else "...mk,...kn->...mn", x, y)


@implements(np.tensordot)
def _tensordot(
    a: ArrayLike, b: ArrayLike, axes: int | tuple[int | Sequence[int], int | Sequence[int]] = 2
) -> Tracer:
    x, y = lift(a), lift(b)
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    ours, theirs = normalize_axis_tuple(ours, x.ndim), normalize_axis_tuple(theirs, y.ndim)
    _require_aligned(x, y, ours, theirs)
    left, right = ascii_letters[: x.ndim], list(ascii_letters[x.ndim : x.ndim + y.ndim])
    for i, j in zip(ours, theirs):
        right[j] = left[i]
    out = [k for k in left if k not in right] + [k for k in right if k not in left]
    return contract(x, y, (left, "".join(right), "".join(out)))


@implements(np.dot, ".dot")
def _dot(a: ArrayLike, b: ArrayLike) -> Tracer:
    x, y = lift(a), lift(b)
    if not (x.ndim and y.ndim):
        return x * y
    return matmul(x, y) if y.ndim <= 2 else _tensordot(x, y, (-1, -2))


@implements(np.inner)
def _inner(a: ArrayLike, b: ArrayLike) -> Tracer:
    x, y = lift(a), lift(b)
    return _tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


HANDLERS[np.outer] = lambda a, b: ravel(a)[:, None] * ravel(b)
HANDLERS[np.vdot] = lambda a, b: matmul(ravel(a).conj(), ravel(b))
HANDLERS[np.vecdot] = lambda a, b: (lift(a).conj() * b).sum(-1)
HANDLERS[np.linalg.multi_dot] = lambda factors: reduce(matmul, factors)


@implements(np.kron)
def _kron(a: ArrayLike, b: ArrayLike) -> Tracer:
    x, y = lift(a), lift(b)
    left, right = (1,) * (y.ndim - x.ndim) + x.shape, (1,) * (x.ndim - y.ndim) + y.shape
    x = x.reshape([k for n in left for k in (n, 1)])
    y = y.reshape([k for n in right for k in (1, n)])
    return (x * y).reshape([m * n for m, n in zip(left, right)])


@implements(np.cross, np.linalg.cross)
def _cross(a: ArrayLike, b: ArrayLike, *, axis: int = -1) -> Tracer:
    x, y = list(moveaxis(a, axis, 0)), list(moveaxis(b, axis, 0))
    if len(x) == len(y) == 2:
        return x[0] * y[1] - x[1] * y[0]
    if not len(x) == len(y) == 3:
        raise ValueError(f"np.cross takes vectors of 3 components, not {len(x)} and {len(y)}.")
    return stack([x[k - 2] * y[k - 1] - x[k - 1] * y[k - 2] for k in range(3)], axis)


def _parse(subscripts: str, operands: list[Tracer]) -> tuple[list[Term], str]:
    """Explicit labels for each operand and for the result."""
    inputs, arrow, out = subscripts.replace(" ", "").partition("->")
    spare = "".join(k for k in ascii_letters if k not in subscripts)
    written = inputs.split(",")
    if len(written) != len(operands):
        raise ValueError(f"{subscripts!r} does not describe {len(operands)} operands.")
    hidden = [x.ndim - len(k) + 3 if "..." in k else 0 for x, k in zip(operands, written)]
    dots = spare[: max(hidden)]
    labels = [k.replace("...", dots[len(dots) - n :]) for k, n in zip(written, hidden)]
    if not arrow:
        out = "..." + "".join(sorted(k for k in inputs if k.isalpha() and inputs.count(k) == 1))
    out = out.replace("...", dots)
    fits = all(len(k) == x.ndim and set(k) <= set(ascii_letters) for x, k in zip(operands, labels))
    if not fits or len(set(out)) < len(out) or not set(dots) <= set(out) <= set("".join(labels)):
        raise ValueError(f"{subscripts!r} does not fit the shapes {[x.shape for x in operands]}.")
    return list(zip(operands, labels)), out


def _simplified(term: Term, needed: str) -> Term:
    """A term with its repeated labels as diagonals, summed over those that are not `needed`."""
    x, labels = term
    for label in sorted(set(labels)):
        while labels.count(label) > 1:
            i, j = labels.index(label), labels.rindex(label)
            _require_aligned(x, x, [i], [j])
            x, labels = (
                diagonal(x, 0, i, j),
                labels[:i] + labels[i + 1 : j] + labels[j + 1 :] + label,
            )
    lone = tuple(k for k, label in enumerate(labels) if label not in needed)
    return (x.sum(lone) if lone else x), "".join(k for k in labels if k in needed)


def _pair(first: Term, second: Term, needed: str) -> Term:
    (x, left), (y, right) = (
        _simplified(first, needed + second[1]),
        _simplified(second, needed + first[1]),
    )
    extents = dict(zip(left, x.shape))
    for label, n in zip(right, y.shape):
        (extents[label],) = np.broadcast_shapes(extents.get(label, 1), n)
    x, y = broadcast_to(x, [extents[k] for k in left]), broadcast_to(y, [extents[k] for k in right])
    out = "".join(k for k in extents if k in needed)
    return contract(x, y, (left, right, out)), out


def _relabelled(term: Term, out: str) -> Tracer:
    """Diagonals and transposes, with no sum, are a view that can be written."""
    x, labels = term

    def read(v: Value) -> Value:
        y, kept = _simplified((Tracer(v), labels), out)
        return transpose(y, [kept.index(k) for k in out]).value

    def write(v: Value, new: Value) -> Value:
        whole = Tracer(v)
        axes = dict(zip(out, np.indices(new.shape, sparse=True)))
        whole[tuple(axes[k] for k in labels)] = Tracer(new)
        return whole.value

    return x.make_view(read, write, lambda array: np.einsum(f"{labels}->{out}", array))


@implements(np.einsum)
def _einsum(subscripts: str | ArrayLike, *operands: ArrayLike, optimize: object = False) -> Tracer:
    if not isinstance(subscripts, str):
        return on_constants(np.einsum, (subscripts, *operands), {}, "numpy.einsum with sublists")
    terms, out = _parse(subscripts, [lift(x) for x in operands])
    if len(terms) == 1 and out and set(out) == set(terms[0][1]):
        return _relabelled(terms[0], out)
    path: Sequence[tuple[int, ...]] = [(0, 1)][: len(terms) - 1]
    if len(terms) > 2:
        explicit = ",".join(labels for _, labels in terms) + "->" + out
        blanks = [hollow(x.shape) for x, _ in terms]
        path = np.einsum_path(explicit, *blanks, optimize=("greedy", 2**62))[0][1:]
    for group in path:
        term, *others = [terms.pop(k) for k in sorted(group, reverse=True)][::-1]
        while others:
            other = others.pop()
            term = _pair(term, other, out + "".join(labels for _, labels in terms + others))
        terms.append(term)
    result, labels = _simplified(terms[0], out)
    return transpose(result, [labels.index(k) for k in out]).copy()
