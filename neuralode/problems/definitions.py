"""What is to be solved: an initial value problem or many of one form, and their events."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral, Real
from types import FunctionType
from typing import Any

import numpy as np

from neuralode.arguments import refusing_unknown, require_signature
from neuralode.errors import defined_at, user_stacklevel
from neuralode.tracing.trees import Tree

_OTHER_NAMES = {"y0": "u0", "t_span": "tspan", "args": "p", "params": "p", "fun": "f"}


def check_arguments(function: object, role: str = "f", extra: tuple[str, ...] = ()) -> None:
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


def _foreign_order(
    names: tuple[str, ...], function: Callable[..., object], role: str
) -> str | None:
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


def _check_span(tspan: Any, usage: str) -> None:
    if not hasattr(tspan, "__len__") or getattr(tspan, "ndim", 1) != 1:
        raise ValueError(f"tspan must be a pair (start, end), such as (0.0, 10.0), not {tspan!r}.")
    if len(tspan) != 2:
        raise ValueError(
            f"tspan must be a pair (start, end), but has length {len(tspan)}. The order is "
            f"{usage}, and times to save at go to solve, as saveat."
        )


@refusing_unknown(_OTHER_NAMES)
@dataclass(frozen=True, eq=False)
class ODEProblem:
    """u' = f(u, p, t) from `u0` over `tspan`, or `mass_matrix @ u' = f(u, p, t)`."""

    f: Callable[..., object]
    u0: Any
    tspan: Any
    p: Tree = None
    _: KW_ONLY
    mass_matrix: object = None

    def __post_init__(self) -> None:
        check_arguments(self.f)
        _check_span(self.tspan, "ODEProblem(f, u0, tspan, p)")

    def remake(self, **changes: Any) -> "ODEProblem":
        """A copy with a new `u0`, `tspan` or `p`."""
        return replace(self, **changes)


@refusing_unknown(_OTHER_NAMES | {"noise_type": "noise", "sde_type": "calculus"})
@dataclass(frozen=True, eq=False)
class SDEProblem:
    """du = f(u, p, t) dt + g(u, p, t) dW from `u0` over `tspan`.

    With "diagonal" `noise` each component of `u` has its own W, and with "scalar" all share one.
    With "general", `g` has a last axis of noises. `calculus` is "ito" or "stratonovich".
    """

    f: Callable[..., object]
    g: Callable[..., object]
    u0: Any
    tspan: Any
    p: Tree = None
    _: KW_ONLY
    noise: str = "diagonal"
    calculus: str = "ito"

    def __post_init__(self) -> None:
        check_arguments(self.f)
        check_arguments(self.g, "g")
        _check_span(self.tspan, "SDEProblem(f, g, u0, tspan, p)")
        choices = {"noise": ("diagonal", "scalar", "general"), "calculus": ("ito", "stratonovich")}
        for name, known in choices.items():
            if not isinstance(value := getattr(self, name), str) or value not in known:
                raise ValueError(f"{name} must be one of {known}, not {value!r}.")

    def remake(self, **changes: Any) -> "SDEProblem":
        """A copy with a new `u0`, `tspan` or `p`."""
        return replace(self, **changes)


@refusing_unknown(_OTHER_NAMES | {"constant_lags": "lags", "delays": "lags", "u0": "history"})
@dataclass(frozen=True, eq=False)
class DDEProblem:
    """u' = f(u, past, p, t) over `tspan`, where `past[i]` is u(t - lags[i]).

    `history` is the state up to the start, or `history(p, t)`. `lags` is a list, or `lags(p)`.
    """

    f: Callable[..., object]
    history: Any
    tspan: Any
    p: Tree = None
    _: KW_ONLY
    lags: Any

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise TypeError(f"f must be a function of (u, past, p, t), not {self.f!r}.")
        remedy = "past[i] is the state lags[i] earlier."
        require_signature(self.f, "f", ("u", "past", "p", "t"), remedy)
        if callable(self.history):
            remedy = "For a function of the time alone, pass `lambda p, t: history(t)`."
            require_signature(self.history, "history", ("p", "t"), remedy)
        if callable(self.lags):
            require_signature(self.lags, "lags", ("p",), "A lag cannot vary with u or t.")
        _check_span(self.tspan, "DDEProblem(f, history, tspan, p, lags=...)")

    @property
    def u0(self) -> Any:
        """The history, for which a `u0` stands if it is a state."""
        return self.history

    def remake(self, **changes: Any) -> "DDEProblem":
        """A copy with a new `history`, `tspan`, `p` or `lags`."""
        if (u0 := changes.pop("u0", self.history)) is not self.history:
            if callable(self.history):
                raise ValueError(
                    "u0 replaces a history that is a state, but this one is a function. Let it "
                    "read what varies from p. For a jump at the start, use a TimedEvent."
                )
            changes["history"] = u0
        return replace(self, **changes)


Problem = ODEProblem | SDEProblem | DDEProblem


@refusing_unknown(_OTHER_NAMES)
@dataclass(frozen=True, eq=False)
class EnsembleProblem:
    """Many copies of `problem`, each of which takes its own steps and fails alone.

    The first axis of `tspan`, and of each leaf of `u0` and `p`, lists the members. What is not
    given is shared, and a dict is merged into the shared one.
    """

    problem: Problem
    _: KW_ONLY
    u0: Any = None
    p: Tree = None
    tspan: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.problem, Problem):
            raise TypeError(
                "An ensemble needs an ODEProblem, an SDEProblem or a DDEProblem, not "
                f"{type(self.problem).__name__}."
            )

    def remake(self, **changes: Any) -> "EnsembleProblem":
        """A copy with a new `u0`, `tspan` or `p` for the members."""
        return replace(self, **changes)


@refusing_unknown({"cond_fn": "condition"})
@dataclass(frozen=True, eq=False)
class Event:
    """Fires where `condition(u, p, t)` crosses zero. `affect(u, p, t)` returns the new state.

    `direction` is 1 for upward crossings only, -1 for downward ones and 0 for both. With
    `terminal=True` the first firing ends the solve, and with `terminal=n` the nth. `max_firings` is
    the room kept for listing the firings, which is needed under `jit` and in ensembles; a solve in
    which the event fires more often fails.
    """

    condition: Callable[..., object]
    affect: Callable[..., object] | None = None
    _: KW_ONLY
    direction: int = 0
    terminal: bool | int = False
    max_firings: int | None = None

    def __post_init__(self) -> None:
        check_arguments(self.condition, "condition")
        if self.affect is not None:
            check_arguments(self.affect, "affect")
        if self.direction not in (-1, 0, 1):
            raise ValueError(f"direction must be -1, 0 or 1, not {self.direction!r}.")
        for name in ("terminal", "direction"):
            if getattr(self.condition, name, 0) and not getattr(self, name):
                warnings.warn(
                    f"condition.{name} is not read, as SciPy would. Pass Event(..., {name}=...).",
                    stacklevel=user_stacklevel(),
                )
        limit = self.max_firings
        if limit is not None and (not isinstance(limit, Integral) or limit < 1):
            raise ValueError(f"max_firings must be a positive integer or None, not {limit!r}.")
        last = _last_firing(self.terminal)
        if limit is not None and limit < last:
            raise ValueError(
                f"terminal={last} is never reached, since a solve fails after max_firings={limit}. "
                "Raise max_firings, or leave it out."
            )


def _last_firing(terminal: object) -> int:
    """The number of the firing that ends a solve, or 0."""
    if terminal is None:
        return 0
    if isinstance(terminal, (np.generic, np.ndarray)) and not terminal.shape:
        terminal = terminal.item()
    if not (isinstance(terminal, Real) and float(terminal).is_integer()) or terminal < 0:
        raise ValueError(
            "terminal must be True, False or the number of the firing that ends the solve, such "
            f"as 3, not {terminal!r}."
        )
    return int(float(terminal))


@refusing_unknown({"doses": "values", "tstops": "times"})
@dataclass(frozen=True, eq=False)
class TimedEvent:
    """Fires at `times`. `affect(u, p, t)` returns the new state.

    With `values`, one for each time, it is called as `affect(u, p, t, value)`.
    """

    times: Any
    affect: Callable[..., object]
    values: Any = None

    def __post_init__(self) -> None:
        if callable(self.times):
            raise TypeError("TimedEvent takes the times first: TimedEvent(times, affect).")
        check_arguments(self.affect, "affect", () if self.values is None else ("value",))
