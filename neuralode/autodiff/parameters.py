"""Trees of parameters: as one vector, and on either device."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from neuralode.tracing import tnp, trees
from neuralode.tracing.devices import cupy, is_device_array, to_device, to_host
from neuralode.tracing.ir import Value
from neuralode.tracing.packing import export, is_numeric, on_device
from neuralode.tracing.tracer import ArrayLike, Tracer, lift
from neuralode.tracing.traces import ROOT, running_in
from neuralode.tracing.trees import T

Tree = trees.Tree


def _is_inexact(leaf: object) -> bool:
    return is_numeric(leaf) and (leaf if hasattr(leaf, "dtype") else lift(leaf)).dtype.kind in "fcO"


def flatten(tree: Tree) -> tuple[Any, Callable[[ArrayLike], Any]]:
    """The floating and complex leaves as one vector, and a function that rebuilds the tree.

    Dict keys are taken in sorted order. Boolean and integer leaves have no gradient, so they stay
    out of the vector and come back unchanged. Both directions can be traced.
    """
    leaves, structure = trees.flatten(tree)
    chosen = {k: lift(x, weak=False) for k, x in enumerate(leaves) if _is_inexact(x)}
    vector = tnp.concatenate([x.reshape(-1) for x in chosen.values()] or [lift(np.zeros(0))])
    starts = [0, *accumulate(x.size for x in chosen.values())]
    # Leaves of the vector's own dtype follow that of whatever vector they are rebuilt from.
    forms = [
        (
            k,
            x.shape,
            None if x.dtype == vector.dtype or (x.weak and not vector.is_complex) else x.dtype,
        )
        for k, x in chosen.items()
    ]
    others = [None if k in chosen else leaf for k, leaf in enumerate(leaves)]

    def unflatten(flat: ArrayLike) -> Tree:
        source, rebuilt = lift(flat, weak=False), list(others)
        if source.shape != (starts[-1],):
            raise ValueError(
                f"Expected a vector of {starts[-1]} numbers, not shape {source.shape}."
            )
        for (k, shape, dtype), start, stop in zip(forms, starts, starts[1:]):
            piece = source[start:stop].copy().reshape(shape)
            if dtype is not None:
                piece = (piece if dtype.kind == "c" else piece.real).astype(dtype)
            rebuilt[k] = piece
        return _like_input(trees.unflatten(structure, rebuilt), flat)

    return _like_input(vector, tree), unflatten


def _like_input(result: T, given: Tree) -> T:
    """Plain arrays for plain arrays, and tracers for tracers."""
    if Tracer in map(type, trees.leaves(given)):
        return result
    with running_in(ROOT):
        return export(result, on_device(trees.leaves(given)))


def _moved(leaf: object, move: Callable[[Any], Value]) -> object:
    """A traced array stays where its trace puts it."""
    if type(leaf) is Tracer:
        return leaf.map_parts(move) if leaf.is_constant else leaf
    return move(leaf)


def gpu(tree: T, dtype: DTypeLike | None = None) -> Any:
    """The tree with its arrays and floating-point numbers on the GPU.

    `dtype` sets the precision of the floating and complex leaves; the others keep their own.
    """
    cupy()
    if dtype is not None and np.dtype(dtype).name not in (
        "float32",
        "float64",
        "complex64",
        "complex128",
    ):
        raise TypeError(f"dtype must be float32, float64, complex64 or complex128, not {dtype}.")

    def upload(leaf: Any) -> object:
        if not is_numeric(leaf) or isinstance(leaf, int):
            return leaf
        if type(leaf) is not Tracer and not is_device_array(leaf):
            leaf = np.asarray(leaf)
        if dtype is not None and leaf.dtype.kind in "fc":
            leaf = leaf.astype(np.result_type(dtype, 1j if leaf.dtype.kind == "c" else 1.0))
        return _moved(leaf, to_device)

    return trees.map_leaves(upload, tree)


def cpu(tree: T) -> T:
    """The tree with its arrays on the host."""
    return trees.map_leaves(lambda leaf: _moved(leaf, to_host), tree)
