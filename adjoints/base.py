"""What a sensitivity algorithm is, and the ways of making vector-Jacobian products of `f`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from neuralode.adjoints.sweep import Sweep
from neuralode.solvers.integrate.system import System
from neuralode.solvers.interface import Solver


@dataclass(frozen=True)
class VectorizedVJP:
    """`f` is traced once, and its transpose compiled as whole-array code."""


@dataclass(frozen=True)
class TapeVJP:
    """Any Python control flow is followed: the paths that `f` takes are recorded and compiled.

    With `compile=False` its array operations are recorded at each evaluation.
    """

    compile: bool = True

    def __post_init__(self) -> None:
        if self.compile not in (True, False):
            raise ValueError(f"TapeVJP takes compile=True or compile=False, not {self.compile!r}.")


@dataclass(frozen=True)
class FiniteDiffVJP:
    """Central differences, for an `f` that cannot be traced: two calls for each input element."""


AUTOJACVECS = {"vectorized": VectorizedVJP, "tape": TapeVJP, "finite_diff": FiniteDiffVJP}


def chosen(choice: Any, table: Mapping[str, type], base: Any, what: str) -> Any:
    """An instance, from itself, its class or its name in `table`."""
    if isinstance(choice, str):
        choice = table.get(choice, choice)
    if isinstance(choice, type) and issubclass(choice, base):
        choice = choice()
    if not isinstance(choice, base):
        listed = ", ".join(f'"{name}" or {kind.__name__}()' for name, kind in table.items())
        raise ValueError(f"{what}={choice!r} is not known. Choose from: {listed}.")
    return choice


@dataclass(frozen=True, kw_only=True)
class Sensealg:
    """A way to differentiate a solve. A subclass that gives a `name` can be chosen by it."""

    autojacvec: object = None
    by_name: ClassVar[dict[str, type]] = {}

    reverses: ClassVar[bool] = True  # if not, gradients are put together from forward mode

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            Sensealg.by_name[name] = cls

    def __post_init__(self) -> None:
        if self.autojacvec is not None:
            kinds = tuple(AUTOJACVECS.values())
            autojacvec = chosen(self.autojacvec, AUTOJACVECS, kinds, "autojacvec")
            object.__setattr__(self, "autojacvec", autojacvec)

    def sweep(self, system: System, active: Sequence[bool]) -> Sweep:
        """The reverse pass for derivatives in the `active` elements of theta, and in u0."""
        raise NotImplementedError

    def check(self, solver: Solver) -> None:
        """Raise if this cannot differentiate `solver`."""
