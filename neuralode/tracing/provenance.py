"""A trace that evaluates at once, and remembers which operation made each NaN and infinity.

Stopping at the first one would not do: many are harmless, such as those of a rejected step or of
the branch that `np.where` drops. So each is followed, element by element, to wherever it goes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from neuralode.errors import user_line
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import Primitive, Value
from neuralode.tracing.traces import Trace, bind_in, concrete, on_host

Results = TypeVar("Results", bound=Sequence[Value | None])

_MOVES = ("broadcast", "reshape", "transpose", "slice", "place", "gather")
_KNOWN_AS = {"contract": "a matrix product", "convolve": "a convolution"}
_KNOWN_AS |= {"scale": "multiply", "cast": "astype"}


class Site(NamedTuple):
    """An operation that the user's code asked for."""

    name: str
    line: str
    operands: Sequence[Value] = ()  # those of an elementwise one

    @staticmethod
    def here(primitive: Primitive, args: Sequence[Value], params: Mapping[str, object]) -> "Site":
        name = str(params.get("kind", primitive.name))
        return Site(_KNOWN_AS.get(name, name), user_line(), args if primitive.elementwise else ())

    def call(self, where: np.ndarray) -> str:
        """The operation, with its operands at the first element that `where` marks."""
        operands = [on_host(x) for x in self.operands]
        if not operands or np.broadcast_shapes(*[x.shape for x in operands]) != where.shape:
            return self.name
        numbers = [f"{np.broadcast_to(x, where.shape)[where][0]:.6g}" for x in operands]
        return f"{self.name}({', '.join(numbers)})"


# What is running is the user's own code (`None`), the derivative of a `Site`, or the inside of a
# rule such as a solve, whose operations would mean nothing to the user.
HIDDEN = Site("", "")


def _not_finite(value: Value) -> np.ndarray | None:
    """Which elements are NaN or infinite, or `None` if none is."""
    contents = concrete(value)
    if contents is None or contents.dtype.kind != "f":
        return None
    finite = np.isfinite(to_host(contents))
    return None if finite.all() else np.asarray(~finite)


class Provenance(Trace):
    """Each NaN or infinity gets a *mark*: the index of its origin in `origins`. Zero is none."""

    def __init__(self) -> None:
        super().__init__()
        self.origins = [""]
        self.running: Site | None = None
        self.suspect = 0  # the mark that a rule's own code took in last
        self.fatal = 0  # the suspect of the latest rule that failed
        self._own = 0  # the mark that blames the rule now running
        self._rule: tuple[object, Site] = None, HIDDEN  # the latest to be applied
        self._marks: dict[int, tuple[Value | None, np.ndarray]] = {}

    def __enter__(self) -> "Provenance":
        super().__enter__()
        self.provenance = self
        return self

    def origin_of(self, values: Sequence[Value]) -> str | None:
        """That of the first NaN or infinity among `values`: empty if unknown, `None` if none."""
        for value in values:
            if (bad := _not_finite(value)) is not None:
                return self.origins[int(self._marks_of(value)[bad][0])]
        return None

    def _new_mark(self, text: str, line: str) -> int:
        self.origins.append(f"{text}\n  {line}")
        return len(self.origins) - 1

    def _marks_of(self, value: Value) -> np.ndarray:
        known = self._marks.get(id(concrete(value)))
        return np.zeros(value.shape) if known is None else known[1]

    def _keep(self, value: Value, marks: np.ndarray) -> None:
        if marks.any():
            self._marks[id(concrete(value))] = concrete(value), marks  # held, so the id stays its

    def _adopt(self, values: Sequence[Value | None], mark: int) -> None:
        """Give `mark` to what has lost its own, as it does in a ref or in untraced code."""
        for value in values:
            if value is not None and (bad := _not_finite(value)) is not None:
                marks = self._marks_of(value)
                self._keep(value, np.where(bad & (marks == 0), mark, marks))

    def process(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
        if primitive.multiple:  # evaluated in this trace, so that its insides are seen
            return primitive.evaluate(*args, **params)
        result = bind_in(self.parent, primitive, args, params)
        if (bad := _not_finite(result)) is not None:
            self._keep(result, self._follow(primitive, args, params, result, bad))
        return result

    def _follow(
        self,
        primitive: Primitive,
        args: Sequence[Value],
        params: Mapping[str, object],
        out: Value,
        bad: np.ndarray,
    ) -> np.ndarray:
        """The marks of a result. One of -1 stands for an operand's NaN that had no mark."""
        given = []
        for x in args:
            marks, wrong = self._marks_of(x), _not_finite(x)
            given.append(marks if wrong is None else np.where(wrong & (marks == 0), -1, marks))
        marks = np.where(bad, _carried(primitive, args, params, given), 0)
        if self.running is HIDDEN:
            taken = marks[(marks > 0) & (marks != self._own)]
            self.suspect = int(taken.max()) if taken.size else self.suspect
            return np.where(bad & (marks == 0), self._own, np.maximum(marks, 0))
        site = self.running or Site.here(primitive, args, params)
        if (met := marks < 0).any():
            text = (
                f"An operand of {site.call(met)} is not finite. It comes from the data, from an "
                "argument, or from code that is not traced."
            )
            marks = np.where(met, self._new_mark(text, site.line), marks)
        if (made := bad & (marks == 0)).any():
            what, number = "derivative" if self.running else "value", np.asarray(to_host(out))[made]
            text = f"The {what} of {site.call(made)} is {number[0]}."
            marks = np.where(made, self._new_mark(text, site.line), marks)
        return marks

    def site(
        self, primitive: Primitive, args: Sequence[Value], params: Mapping[str, object]
    ) -> Site:
        """What to blame for the derivative of an operation that is being applied now."""
        if "rule" in params and params["rule"] is self._rule[0]:  # a tape meets it once inside
            return self._rule[1]
        return self.running or Site.here(primitive, args, params)

    def applied(
        self, rule: object, name: str, args: Sequence[Value], run: Callable[[], Results]
    ) -> Results:
        """`run()`, which applies a rule that is known by `name`."""
        site = self.running or Site(name, user_line())
        self._rule = rule, site
        return self._through_rule(site, False, args, run)

    @contextmanager
    def during(self, running: Site | None, incoming: Sequence[Value | None] = ()) -> Iterator[None]:
        """Say what runs for a while, and which values it is handed."""
        if self.running is HIDDEN and running is not HIDDEN:
            self._adopt(incoming, self.suspect or self._own)
        outer, self.running = self.running, running
        try:
            yield
        finally:
            self.running = outer

    def _through_rule(
        self,
        site: Site,
        derivative: bool,
        incoming: Sequence[Value | None],
        run: Callable[[], Results],
    ) -> Results:
        """`run()`, which gives the values or the derivatives of a rule as a list."""
        if site is HIDDEN:
            with self.during(HIDDEN):
                return run()
        handed = [self._marks_of(x).max(initial=0) for x in incoming if x is not None]
        text = f"The {'derivative' if derivative else 'value'} of {site.name} is not finite."
        outer, self._own = self._own, self._new_mark(text, site.line)
        self.suspect = int(max(handed, default=0))
        try:
            with self.during(HIDDEN):
                results = run()
            self._adopt(results, self.suspect or self._own)
            return results
        finally:
            self._own = outer

    def differentiating(
        self, site: Site, is_rule: bool, seeds: Sequence[Value | None], run: Callable[[], Results]
    ) -> Results:
        """`run()`, which carries tangents or cotangents across the operation at `site`."""
        if is_rule:
            return self._through_rule(site, True, seeds, run)
        with self.during(site, seeds):
            return run()

    def failed(self) -> None:
        """Note that the rule now running has failed."""
        self.fatal = self.suspect

    def stored(self, value: Value) -> None:
        """Note that `value` goes into a ref, where marks cannot follow."""
        self.suspect = int(self._marks_of(value).max(initial=0)) or self.suspect


def _carried(
    primitive: Primitive,
    args: Sequence[Value],
    params: Mapping[str, object],
    marks: list[np.ndarray],
) -> np.ndarray | int:
    """The marks that the elements of a result take from the operands."""
    if primitive.name == "select":
        return np.where(to_host(args[0]), marks[1], marks[2])
    if primitive.elementwise:
        found = marks[0]
        for more in marks[1:]:
            found = np.where(found == 0, more, found)
        return found
    if primitive.name in _MOVES and params.get("mode") != "add":
        moved = [m if x.dtype.kind == "f" else to_host(x) for x, m in zip(args, marks)]
        return primitive.evaluate(*moved, **params)
    return next((m[m != 0][0] for m in marks if m.any()), 0)
