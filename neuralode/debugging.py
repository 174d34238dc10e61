"""`find_nan`."""

from collections.abc import Callable

import numpy as np

from neuralode.autodiff.forward import is_float
from neuralode.autodiff.transforms import partial_in, record
from neuralode.problems.failures import SolverError
from neuralode.tracing.packing import pack
from neuralode.tracing.provenance import Provenance
from neuralode.tracing.traces import ROOT, current
from neuralode.tracing.trees import Tree

_FROM_OUTSIDE = "The result is not finite, but no operation made it so. Look at the arguments."


def find_nan(f: Callable[..., object], x: Tree, *args: object) -> str | None:
    """Say what makes `f(x, *args)`, or its gradient in `x`, NaN or infinite; `None` if neither is.

    The answer names the operation with its operands, whether its value or its derivative is at
    fault, and the line, which may be in the right-hand side of a solve. A NaN that does no harm,
    in a rejected step or a branch that `np.where` drops, is passed over. If `f` returns a tuple,
    its first item counts, as for a loss. Everything runs eagerly, and so slowly.
    """
    if not callable(f):
        raise TypeError(f"find_nan needs a function, not a {type(f).__name__}: find_nan(loss, p).")
    if current() is not ROOT:
        raise TypeError("find_nan cannot run inside jit, grad or a loss. Call it on the whole.")
    with Provenance() as provenance, np.errstate(all="ignore"):
        try:
            found = _search(provenance, f, (x, *args))
        except SolverError as error:
            if not provenance.fatal or error.retcode not in ("Unstable", "DtLessThanMin"):
                raise
            return f"{provenance.origins[provenance.fatal]}\n  A solve fails at t = {error.t:.9g}."
    return None if found is None else found or _FROM_OUTSIDE


def _search(
    provenance: Provenance, f: Callable[..., object], args: tuple[object, ...]
) -> str | None:
    tape, inputs, result, _ = record(*partial_in(f, 0, args, {}), reverse=True)
    values = pack(result[0] if isinstance(result, tuple) and result else result)[0]
    values = [value for value in values if is_float(value)]
    if not values:
        raise TypeError("find_nan needs a function that returns floating-point values.")
    if (found := provenance.origin_of(values)) is not None:
        return found
    seeds = [np.ones(value.shape, value.dtype)[()] for value in values]
    gradients = tape.pull_values(values, seeds, pack(inputs)[0])
    return provenance.origin_of([x for x in gradients if x is not None])
