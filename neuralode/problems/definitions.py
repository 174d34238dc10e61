"""What is to be solved: one initial value problem, or many of the same form."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from types import FunctionType
from typing import Any

from neuralode.arguments import refusing_unknown, require_signature
from neuralode.errors import defined_at
from neuralode.tracing.trees import Tree

_OTHER_NAMES = {"y0": "u0", "t_span": "tspan", "args": "p", "params": "p", "fun": "f"}


def check_arguments(function: Any, role: str = "f", extra: tuple[str, ...] = ()) -> None:
    """Refuse what cannot be called as `function(u, p, t, *extra)`, and other libraries' orders."""
    if not callable(function):
        raise TypeError(f"{role} must be a function of (u, p, t), not {type(function).__name__}.")
    bound = hasattr(function, "__func__")
    plain = getattr(function, "__func__", function)
    names: tuple[str, ...] = ()
    if isinstance(plain, FunctionType):
        names = plain.__code__.co_varnames[bound : plain.__code__.co_argcount]
    if mistake := _foreign_order(names, function, role):
        raise TypeError(mistake + defined_at(function))
    if hasattr(function, "init"):
        remedy = "For a network, pass `lambda u, p, t: net(p, u)`."
    elif role == "affect":
        remedy = "It gets a fourth argument exactly if it belongs to a TimedEvent with values."
    else:
        remedy = "Give it those three: the state, all the parameters in one, and the time."
    require_signature(function, role, ("u", "p", "t", *extra), remedy)


def _foreign_order(names: tuple[str, ...], function: Any, role: str) -> str | None:
    """What to tell the user if the names of the parameters show another convention."""
    if names[:1] == ("du",) and len(names) == 4:
        return f"{role} fills du, as in Julia, but is called as {role}(u, p, t). Return du instead."
    if names[:1] == ("t",):
        order, call = "the time first, as in SciPy", "t, u" + ", *p" * (len(names) > 2)
    elif names[1:2] == ("t",):
        order, call = "the time second, as in odeint", "u, t" + ", *p" * (len(names) > 2)
    elif names[:2] == ("p", "u"):
        order, call = "the parameters first", "p, u, t"
    else:
        return None
    name = function.__name__ if function.__name__.isidentifier() else role
    call = call.replace("*p", "p") if len(names) == 3 else call
    return (
        f"{role} takes {order}, but is called as {role}(u, p, t). Reorder its parameters, or pass "
        f"`lambda u, p, t: {name}({call})`."
    )


@refusing_unknown(_OTHER_NAMES)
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
        check_arguments(self.f)
        if not hasattr(self.tspan, "__len__") or getattr(self.tspan, "ndim", 1) != 1:
            raise ValueError(
                f"tspan must be a pair (start, end), such as (0.0, 10.0), not {self.tspan!r}."
            )
        if len(self.tspan) != 2:
            raise ValueError(
                f"tspan must be a pair (start, end), but has length {len(self.tspan)}. The order "
                "is ODEProblem(f, u0, tspan, p), and times to save at go to solve, as saveat."
            )

    def remake(self, **changes: Any) -> "ODEProblem":
        """A copy with a new `u0`, `tspan` or `p`."""
        return replace(self, **changes)


@refusing_unknown(_OTHER_NAMES)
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
