"""Numbers that may be plain, traced or on the GPU, and the check that one makes sense."""

from dataclasses import dataclass
from typing import Any, SupportsFloat

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.problems.failures import SolverError, may_warn
from neuralode.tracing.branching import path_condition
from neuralode.tracing.devices import is_device_array, to_device, to_host
from neuralode.tracing.primitives.control import report
from neuralode.tracing.tracer import Tracer, lift

# A tracer or a CuPy array is typed as the NumPy array that it mimics.
Quantity = float | np.floating | np.ndarray


class Nonsense(SolverError, ValueError):
    """A value has no physical meaning. A fit backs away from it, as from a solve that fails."""


@dataclass(frozen=True)
class _Refusal:
    name: str
    meaning: str

    def __call__(self, value: SupportsFloat) -> None:
        raise Nonsense(f"{self.name} must be {self.meaning}, not {float(value):g}.")


def as_numbers(x: object) -> Any:
    """`x` as a tracer if it is or holds one, and else as floats on the host."""
    lifted = lift(x)
    return np.asarray(to_host(lifted.known()), float) if lifted.is_constant else lifted * 1.0


def checked(value: Any, holds: Any, name: str, meaning: str, harmless: Quantity) -> Any:
    """`value`, which raises unless it `holds` everywhere.

    Compiled code raises when it returns, and works with the `harmless` value until then. Inside a
    right-hand side nothing can be raised, and NaN rejects the step.
    """
    fine = lift(holds)
    if fine.known() is not None:
        for bad in to_host(stop_gradient(lift(value)).known())[~to_host(fine.known())].flat[:1]:
            _Refusal(name, meaning)(bad)
        return value
    if not may_warn():
        return np.where(holds, value, np.nan)
    first = lift(value).reshape(-1)[np.argmin(fine.reshape(-1))]
    report(~fine.all() & path_condition(), _Refusal(name, meaning), stop_gradient(first))
    return np.where(holds, value, harmless)


def like(constant: Any, u: Any) -> Any:
    """A host array in a form that leaves the precision and the device of `u` alone."""
    if type(constant) is not np.ndarray or type(u) is Tracer:
        return constant
    constant = constant.astype(np.result_type(u.real.dtype, np.float32))
    return to_device(constant) if is_device_array(u) else constant


def take(array: Any, index: Any) -> Any:
    """`array[..., index]`, for an index that may be traced."""
    return (lift(array) if type(index) is Tracer else array)[..., index]
