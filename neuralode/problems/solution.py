"""What a solve returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from neuralode.arguments import called
from neuralode.errors import NeedsValues
from neuralode.problems.failures import SolverError, advice_for
from neuralode.solvers import status
from neuralode.solvers.integrate.entries import Log
from neuralode.tracing.devices import on_one_device, to_host
from neuralode.tracing.ir import Value
from neuralode.tracing.packing import Layout, export, on_device, unpack
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import ROOT, current, running_in

MEMBERS_NAMED = 10


class _UnknownSteps(NeedsValues, ValueError):
    """Eager code can read the steps of a solve, and compiled code cannot."""


def needs_saveat() -> ValueError:
    text = (
        "Under jit, in a compiled loss and in an ensemble the number of steps is not fixed, so t "
        "and u need saveat. Pass saveat=times to solve, or read u_final."
    )
    return _UnknownSteps(text) if current().staging else ValueError(text)


def _on_host(x: Any) -> Any:
    """The contents as a NumPy array, or `None` while they are being staged."""
    return to_host(x.known() if type(x) is Tracer else x)


def _simple(x: Any) -> Any:
    """A known scalar as a Python number, and anything else as it is."""
    contents = None if x.shape else _on_host(x)
    return x if contents is None else contents.item()


class Stats(NamedTuple):
    """Steps accepted and rejected, evaluations of `f`, and whether native code ran."""

    naccept: Any
    nreject: Any
    nf: Any
    compiled: bool


class TracedRetcode:
    """The return code inside compiled code, where it can only be compared with its names."""

    def __init__(self, code: Tracer) -> None:
        self._code = code

    def __eq__(self, name: object) -> Any:
        cause = status.cause(self._code)
        matches = [cause == k for k, known in enumerate(status.RETCODES) if known == name]
        if not matches:
            raise ValueError(f"{name!r} is not one of {', '.join(dict.fromkeys(status.RETCODES))}.")
        return np.any(np.stack(matches), axis=0)

    def __ne__(self, name: object) -> Any:
        return ~(self == name)


class Rows(NamedTuple):
    """The saved rows. One is valid if its `rank` in time is below the number `reached`."""

    t: Any
    u: Any
    rank: Any
    reached: Any


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """The result of `solve`. In an ensemble everything gains a first axis of members.

    It is a tree, so `jit` and `has_aux` can return it.
    """

    t_final: Any
    u_final: Any
    _t0: Any
    _t1: Any
    _status: Any
    _counts: tuple[Any, Any, Any]
    _rows: Rows | None
    _logs: list[Log | None]
    _compiled: str  # not a bool, which would become an array in a tree
    _steps: Any = None  # without saveat: has `rows()` and `at(times)`
    _switch_lines: str = ""  # the user's line for each threshold
    _failures: str = ""  # a paragraph for each operation in f that may fail
    _path: Any = None  # the rows of W

    def __getstate__(self) -> dict[str, Any]:
        """Without `saveat`, W needs the problem, which pickling leaves behind."""
        if self._path is None or self._rows is not None or self._status.shape:
            return vars(self)
        return vars(self) | {"_rows": self._saved(), "_path": self.W}

    def _saved(self) -> Rows:
        if self._rows is not None:
            return self._rows
        if self._steps is None:
            raise needs_saveat()
        return self._steps.rows()

    @property
    def t(self) -> Any:
        """The saved times."""
        return self._saved().t

    @property
    def u(self) -> Any:
        """The state at each saved time, time first. Rows that were never reached are NaN."""
        return self._saved().u

    @property
    def W(self) -> Any:
        """The Brownian path of an `SDEProblem` at each saved time, from zero at the start."""
        if self._path is None:
            raise AttributeError("Only the solution of an SDEProblem has a Brownian path, W.")
        times = self.t
        return self._path if self._rows is not None else self._steps.path(times)

    @property
    def valid(self) -> Any:
        """Whether each row was reached."""
        t, _, rank, reached = self._saved()
        rank = np.arange(t.shape[-1]) if rank is None else rank
        if type(reached) is not Tracer:
            _, (rank, reached) = on_one_device((rank, reached))
        return rank < reached[..., None]

    @property
    def success(self) -> Any:
        """Whether the solve reached the end of the span or a terminal event."""
        return _simple(~status.failed(self._status))

    @property
    def retcode(self) -> Any:
        """ "Success", "Terminated", "MaxIters", "DtLessThanMin", "Unstable" or "Chattering"."""
        code = _on_host(self._status)
        if code is None:
            return TracedRetcode(self._status)
        code = status.cause(code)
        return np.array(status.RETCODES)[code] if code.shape else status.RETCODES[code]

    @property
    def stats(self) -> Stats:
        return Stats._make([*map(_simple, self._counts), self._compiled == "yes"])

    @property
    def event_times(self) -> "_Firings":
        """For each event, the times at which it fired."""
        return _Firings(self._logs, "times")

    @property
    def event_states(self) -> "_Firings":
        """For each event, the state just before each firing."""
        return _Firings(self._logs, "states")

    def __call__(self, t: object) -> Any:
        """The state at a time or at an array of times, if the solve had no `saveat`."""
        if self._steps is None:
            raise ValueError("sol(t) needs every step, which is kept only with saveat=None.")
        return self._steps.at(t)

    y, ys, ts, shape = called("u.T"), called("u"), called("t"), called("u.shape")
    t_events, y_events = called("event_times"), called("event_states")

    def _not_an_array(self, *args: object, **options: object) -> NoReturn:
        raise TypeError("A Solution is not an array. Use sol.u, which has a row for each of sol.t.")

    __getitem__ = __sub__ = __rsub__ = __array_ufunc__ = __array_function__ = _not_an_array

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw the state against time, and return the axes."""
        from neuralode.plotting import plot_solution

        return plot_solution(self, ax=ax, **options)

    def __repr__(self) -> str:
        code = _on_host(self._status)
        if code is None:
            return "Solution(traced)"
        if code.shape:
            return f"Solution({len(code)} members, {status.failed(code).sum()} failed)"
        return f"Solution({self.retcode}, t_final={self.t_final:.6g}, {self.stats})"

    def error(self, circumstances: object = None) -> SolverError:
        """The error that tells of this solution's failure. It needs no `circumstances`."""
        facts = (self._status, self.t_final, self._t0, self._t1, *self._counts[:2])
        columns = [np.ravel(_on_host(x)) for x in facts]
        members = np.flatnonzero(status.failed(columns[0]))
        code, t, t0, t1, accepted, rejected = (column[members[0]].item() for column in columns)
        who = "The solve"
        if self._status.shape:
            listed = ", ".join(map(str, members[:MEMBERS_NAMED]))
            listed += ", ..." * (len(members) > MEMBERS_NAMED)
            who = (
                f"{len(members)} of {len(columns[0])} members failed: [{listed}]. With throw=False "
                f"the others are returned. Member {members[0]}"
            )
        cause = int(status.cause(code))
        advice = advice_for(code, accepted + rejected, (t - t0) / (t1 - t0 or 1), bool(self._logs))
        if cause == status.CHATTERING:
            advice += "\n  " + self._switch_lines.split("\n")[code - cause]
        if culprit := status.culprit(code):
            text = self._failures.split("\n\n")[culprit - 1]
            advice = f"There, or just ahead, an operation in f fails: {text}"
        retcode = status.RETCODES[cause]
        return SolverError(f"{who} failed at t = {t:.12g} ({retcode}). {advice}", retcode, t, self)


class _Firings(list[Any]):
    """A list with an entry for each event, which raises for an event that has no room for them."""

    def __init__(self, logs: list[Log | None], field: str) -> None:
        super().__init__(log and getattr(log, field) for log in logs)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        if found is None:
            raise ValueError(
                "Under jit and in an ensemble, listing an event's firings needs its max_firings."
            )
        return found

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))


@dataclass(frozen=True)
class SolveFailure:
    """Raises for a failed solution, given its packed values. It can stand in a graph."""

    layout: Layout
    ends_loops = True

    def __call__(self, *values: Value) -> None:
        with running_in(ROOT):
            solution = export(unpack(self.layout, values), on_device(values))
        raise solution.error()
