"""What is to be solved: one initial value problem, or many of the same form."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from types import FunctionType
from typing import Any

from neuralode.solving.keywords import refusing_unknown
from neuralode.tracing.trees import Tree

_OTHER_NAMES = {"y0": "u0", "t_span": "tspan", "args": "p", "params": "p", "fun": "f"}


def check_argument_order(function: Any, role: str = "f") -> None:
    """Refuse what cannot be called as `function(u, p, t)`, and SciPy's order of arguments."""
    if not callable(function):
        raise TypeError(f"{role} must be a function of (u, p, t), not {type(function).__name__}.")
    bound = hasattr(function, "__func__")
    plain = getattr(function, "__func__", function)
    if not isinstance(plain, FunctionType):
        return
    code = plain.__code__
    names = code.co_varnames[bound : code.co_argcount]
    if names[:1] == ("t",):
        raise TypeError(
            f"{role} takes the time first, as in SciPy, but is called as {role}(u, p, t). Reorder "
            f"its parameters, or pass `lambda u, p, t: {function.__name__}(t, u)`."
        )
    if len(names) < 3 and not code.co_flags & 0x04:  # no *args
        raise TypeError(
            f"{role} takes ({', '.join(names)}), but is called as {role}(u, p, t): the state, the "
            "parameters and the time."
        )


@dataclass(frozen=True, eq=False)
class ODEProblem:
    """u' = f(u, p, t) from `u0` over `tspan`, or `mass_matrix @ u' = f(u, p, t)`."""

    f: Callable[..., Any]
    u0: Any
    tspan: Any
    p: Tree = None
    _: KW_ONLY
    mass_matrix: Any = None

    def __post_init__(self) -> None:
        check_argument_order(self.f)
        if not hasattr(self.tspan, "__len__") or getattr(self.tspan, "ndim", 1) != 1:
            raise ValueError(f"tspan must be a pair (start, end), not {self.tspan!r}.")
        if len(self.tspan) != 2:
            raise ValueError(
                f"tspan must be a pair (start, end), but has {len(self.tspan)} entries. Give the "
                "times at which you want the state to solve, as saveat."
            )

    def remake(self, **changes: Any) -> "ODEProblem":
        """A copy with a new `u0`, `tspan` or `p`."""
        return replace(self, **changes)


@dataclass(frozen=True, eq=False)
class EnsembleProblem:
    """Many copies of `problem`, each of which takes its own steps and fails alone.

    The first axis of `u0`, `tspan` and each leaf of `p` lists the members. What is not given is
    shared, and a dict `p` is merged into the shared one.
    """

    problem: ODEProblem
    _: KW_ONLY
    u0: Any = None
    p: Tree = None
    tspan: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.problem, ODEProblem):
            raise TypeError(f"An ensemble needs an ODEProblem, not {type(self.problem).__name__}.")

    def remake(self, **changes: Any) -> "EnsembleProblem":
        """A copy with a new `u0`, `tspan` or `p` for the members."""
        return replace(self, **changes)


for _kind in (ODEProblem, EnsembleProblem):
    _kind.__init__ = refusing_unknown(_OTHER_NAMES)(_kind.__init__)  # type: ignore[method-assign]
