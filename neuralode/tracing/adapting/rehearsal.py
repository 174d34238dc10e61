"""The check of a traced call against plain Python: the user's own function, on plain arrays.

It runs at a few samples, and then at the first again, which shows memory and noise. Its solves are
not run: they get the results that the samples have for the traced ones. What it changes is put
back, and what it prints or logs is dropped.
"""

import builtins
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from neuralode.errors import (
    Diverges,
    Unrepeatable,
    defined_at,
    listing_trace_errors,
    user_stacklevel,
)
from neuralode.tracing import trees
from neuralode.tracing.adapting import ranges, signs
from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.adapting.samples import MOST_WORK, Change, Inconclusive, Sample, jitter
from neuralode.tracing.adapting.sessions import Session, open_sessions, suspended
from neuralode.tracing.adapting.states import MANY, State
from neuralode.tracing.adapting.stores import (
    Bindings,
    ClassStore,
    ObjectStore,
    may_remove,
    replaced,
)
from neuralode.tracing.adapting.substitutes import original_of
from neuralode.tracing.decisions import explorers
from neuralode.tracing.devices import is_device_array, to_host
from neuralode.tracing.ir import Value, Var
from neuralode.tracing.packing import is_numeric
from neuralode.tracing.series import TracedSeries
from neuralode.tracing.tracer import Tracer, join_parts, lift
from neuralode.tracing.traces import ROOT, current, running_in

R = TypeVar("R")
SHIFTS = (0.0, 0.4, -0.9, -2.0)  # the example itself, larger, smaller, and of the other sign
JITTERS = 12  # a difference of large numbers often rounds alike several times in a row
# Code that mentions one of these may do what cannot be taken back, so it is not called again.
IRREVERSIBLE = frozenset(
    "write writerow save savez savetxt savefig plot breakpoint set_trace".split()
)


class _Rehearsing(threading.local):
    answer: Callable[[object], Any] | None = None  # in place of a solve
    outside: Sequence[Session] = ()  # of the solve that is running, which hides those in its `f`


_rehearsing = _Rehearsing()


def is_rehearsing() -> bool:
    return _rehearsing.answer is not None


def _held(tree: trees.T) -> trees.T:
    """The tree as it is now, whatever is written to its tracers later."""
    return trees.map_leaves(lambda x: x.__copy__() if type(x) is Tracer else x, tree)


def solved(problem: trees.Tree, run: Callable[[], R]) -> R:
    """`run()`, the solve of a `problem`, which a rehearsal does not repeat."""
    if _rehearsing.answer is not None:
        return _rehearsing.answer(problem)
    outside, _rehearsing.outside = _rehearsing.outside, open_sessions()
    try:
        with suspended():
            result = run()
    finally:
        _rehearsing.outside = outside
    for session in (x for x in open_sessions() if x not in outside):
        session.has_solved = True
        if session.solves is not None:
            session.solves.append(_held((problem, result)))
    return result


@contextmanager
def silenced() -> Iterator[None]:
    """Drop what this thread prints and logs, for calls that the user did not ask for."""
    thread = threading.get_ident()

    def muted(store: ObjectStore, name: str) -> tuple[ObjectStore, str, object]:
        function: Any = store.get(name)

        def substitute(*args: object, **options: object) -> object:
            is_ours = threading.get_ident() == thread and bindings.are_in_place
            return None if is_ours else function(*args, **options)

        return store, name, substitute

    outputs = (
        muted(ObjectStore(vars(builtins)), "print"),
        muted(ObjectStore(vars(builtins)), "breakpoint"),
        muted(ClassStore(logging.Logger), "handle"),
    )
    with Bindings(outputs) as bindings:
        yield


@contextmanager
def _as_plain_python() -> Iterator[None]:
    with suspended(data_too=True), silenced(), running_in(ROOT), np.errstate(all="ignore"):
        yield


def _numbers(tree: trees.Tree) -> list[Any]:
    return [
        lift(x) if type(x) is np.ndarray and x.dtype == object else x
        for x in trees.leaves(tree)
        if is_numeric(x) and getattr(x, "size", 1) <= MOST_WORK
    ]


def _vector(leaves: list[Any]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *[np.ravel(np.asarray(to_host(x))) for x in leaves]])


def _parts(leaves: Any) -> list[Value]:
    return [part for x in leaves if type(x) is Tracer for part in x.parts]


def _is_live(x: Tracer) -> bool:
    return all(type(part) is not Var or part.trace.active for part in x._parts)


class _FurtherSolve(Inconclusive):
    """The plain function solves where the traced one did not."""


class Invocation(NamedTuple):
    """A function and its arguments, which lie in containers so that they can be substituted."""

    function: Callable[..., Any]
    args: list[object]
    options: dict[str, object]


class _Rehearsal:
    def __init__(
        self, call: Invocation, before: State, session: Session, result: trees.Tree
    ) -> None:
        self.call, self.before, self.solves = call, before, session.solves or []
        # Such a result is not compared, but the plain function would still have to compute it.
        if any(type(x) is Var and x.type.size > MOST_WORK for x in _parts(trees.leaves(result))):
            raise Inconclusive
        self.expected = _numbers(_held(result))
        self.expected += _numbers([problem for problem, _ in self.solves])
        self.decisions = [pair for trace in explorers() for pair in trace.decisions]
        self.scale, self.eps = 0.0, float(np.finfo(float).eps)
        self.signs = signs.FixedSigns(None) if session.has_eigenvectors else None
        self.doubts: list[str] = []

    def prepare(self) -> None:
        """Once the state is as before the call: note what is traced in it."""
        self.places = list(self.before.reach.places)
        self.arguments = _held((self.call.args, self.call.options))
        self.given = {id(x): x.__copy__() for x in self.before.reach.tracers if _is_live(x)}
        given = trees.leaves((self.arguments, [result for _, result in self.solves]))
        self.inputs = _parts([*given, *self.given.values()])

    def sample(self, shift: float) -> tuple[Sample, bool]:
        """A sample, and whether it leads along the path that was traced."""
        sample = Sample(shift)
        sample.compute(self.inputs, makes_up=True)
        sample.compute([condition for condition, _ in self.decisions], makes_up=False)
        return sample, all(sample[condition] == answer for condition, answer in self.decisions)

    def _note(self, x: Any) -> None:
        if x.dtype.kind in "fc":
            self.eps = max(self.eps, float(np.finfo(x.dtype).eps))

    def traced(self, sample: Sample) -> np.ndarray:
        sample.compute(_parts(self.expected), makes_up=False)
        found = [
            join_parts([sample[part] for part in x.parts]) if type(x) is Tracer else x
            for x in self.expected
        ]
        for x in found:
            self._note(np.asarray(to_host(x)))
        return _vector(found)

    def plain(self, sample: Sample, change: Change | None = None) -> np.ndarray:
        """What the function gives, with its inputs after any `change`."""
        arrays: dict[int, object] = {}

        def concrete(x: Any) -> object:
            if is_device_array(x):
                return to_host(x) if x.size <= MOST_WORK else x
            if type(x) is TracedSeries:
                return x.places().__class__(concrete(x.values), x.index, name=x.name)
            if type(x).__module__.startswith("pandas") and getattr(x, "size", np.inf) <= MOST_WORK:
                return arrays.setdefault(id(x), x.copy())  # so that no made-up column stays in it
            if type(x) is np.ndarray and sample.is_noisy and x.size <= MANY:
                return arrays.setdefault(id(x), sample.noisy(x))
            if type(x) is not Tracer:
                return self.signs(original_of(x)) if self.signs else original_of(x)
            if id(x) not in arrays and _is_live(x):
                arrays[id(x)] = self._array(self.given.get(id(x), x), sample, change)
            return arrays.get(id(x), x)

        supply, problems = iter(self.solves), []

        def answer(problem: trees.Tree) -> object:
            if current() is not ROOT:
                raise Inconclusive
            if (solve := next(supply, None)) is None:
                raise _FurtherSolve
            problems.append([np.array(to_host(x)) for x in _numbers(problem)])
            return trees.map_leaves(concrete, solve[1])

        entries = [(s, key, replaced(x, concrete)) for s, key, x in self.places]
        if not self.before.reach.may_reseed:
            self.before.restore_generators()
        _rehearsing.answer = answer
        try:
            changed = [e for e, place in zip(entries, self.places) if e[2] is not place.value]
            with Bindings([*changed, *(self.signs.places() if self.signs else ())]):
                args, options = trees.map_leaves(concrete, self.arguments)
                found = _numbers(self.call.function(*args, **options))
                return _vector(found + [x for problem in problems for x in problem])
        finally:
            _rehearsing.answer = None

    def _array(self, x: Tracer, sample: Sample, change: Change | None) -> object:
        array = np.array(join_parts([sample[part] for part in x.parts]))
        self._note(array)
        if array.dtype.kind in "fc":
            self.scale = max(self.scale, float(np.max(abs(array), initial=0, where=array < np.inf)))
            if change is not None:
                array = change(array)
        return array.item() if x.weak and not x.shape else array[()]

    def _apart(self, ours: np.ndarray, theirs: np.ndarray, spread: np.ndarray | float = 0) -> bool:
        """Whether two results are further apart than rounding, and the `spread`, explain."""
        if ours.shape != theirs.shape:
            return True
        # Tight, since a saturating function shrinks a real difference almost to rounding.
        relative = min(3 * np.sqrt(self.eps), 1e6 * self.eps)
        allowed = relative * abs(theirs) + 100 * (self.eps * self.scale + spread)
        # Single precision overflows where NumPy promotes, and Python has complex roots.
        is_lost = np.isnan(ours) & np.isfinite(theirs) & np.isreal(theirs) & (self.eps < 1e-10)
        return bool(np.any(is_lost | np.isfinite(ours) & (abs(ours - theirs) > allowed)))

    def _alone(self, sample: Sample, change: Change | None = None) -> np.ndarray:
        self.before.restore()
        return self.plain(sample, change)

    def verdict(self, staging: bool) -> Exception | None:
        samples = [self.sample(shift) for shift in (SHIFTS if staging else SHIFTS[:1])]
        ours = {sample: self.traced(sample) for sample, leads_here in samples if leads_here}
        if not ours:
            return None
        theirs: dict[Sample, np.ndarray] = {}
        for sample in ours:  # off the traced path, a `while` loop might never end
            with suppress(Exception):  # the function need not be defined there
                theirs[sample] = self.plain(sample)
        for sample in list(theirs)[:1]:
            if self._apart(self.plain(sample), theirs[sample]):
                return _unrepeatable(self.call.function) if staging else None
        for sample in [x for x in ours if x in theirs and self._apart(ours[x], theirs[x])]:
            alone = self._alone(sample)
            if self._apart(alone, theirs[sample]):
                return _unrepeatable(self.call.function) if staging else None
            if not self._is_rounding(sample, ours[sample], alone):
                return _diverges(self.call.function)
        if not staging and all(self._solves_more(samples[0][0], x) for x in (1e-4, -1e-4)):
            return _reuses(self.call.function)
        if (example := samples[0][0]) in theirs and self.eps > 1e-10:
            self._doubt_range(example)
        if self.signs and self._depends_on_signs(theirs):
            self.doubts.append(signs.DEPENDS_ON_SIGNS)
        return None

    def _doubt_range(self, sample: Sample) -> None:
        with ranges.noting_range() as met:
            single = self._alone(sample)
        if met and ranges.spoils_result(single, partial(self._alone, sample)):
            self.doubts.append(ranges.SPOILS_RESULT)
        elif ranges.spoils_derivative(sample, self.traced):
            self.doubts.append(ranges.SPOILS_DERIVATIVE)

    def _depends_on_signs(self, theirs: dict[Sample, np.ndarray]) -> bool:
        for reversal in signs.REVERSALS:
            self.signs = signs.FixedSigns(reversal)
            if any(self._apart(self._alone(x), theirs[x]) for x in theirs):
                return True
        return False

    def _is_rounding(self, sample: Sample, ours: np.ndarray, theirs: np.ndarray) -> bool:
        """Whether noise in the inputs, the constants or the graph moves a result nearly as far."""
        change, spread = jitter(100 * self.eps), np.zeros(theirs.shape)
        for _ in range(JITTERS if ours.shape == theirs.shape else 0):
            noisy = sample.rounded_otherwise()
            noisy.compute(self.inputs, makes_up=True)
            spread = np.fmax(spread, abs(self.traced(noisy) - ours))
            with suppress(Exception):  # it may need its constants exact
                spread = np.maximum(spread, abs(self._alone(noisy, change) - theirs))
            if not self._apart(ours, theirs, spread):
                return True
        return False

    def _solves_more(self, sample: Sample, shift: float) -> bool:
        """Whether it would solve beside the sample, where at the sample it did not."""
        try:
            self._alone(sample, lambda x: x * (1 + shift))
        except _FurtherSolve:
            return True
        return False


def _reuses(function: Callable[..., object]) -> Unrepeatable:
    return Unrepeatable(
        "The function skips a solve at exactly these arguments, as when it keeps the last result, "
        "so the derivative of that solve would be lost.",
        "Solve at every call: value_and_grad gives both from one solve.",
        defined_at(function).strip(),
    )


def _unrepeatable(function: Callable[..., object]) -> Unrepeatable:
    return Unrepeatable(
        "The function gives another result when it is called again with the same arguments.",
        "Pass what changes as an argument, or draw from a NumPy generator that is made outside it.",
        defined_at(function).strip(),
    )


def _diverges(function: Callable[..., object]) -> Diverges:
    return Diverges(
        "The function gives another result on traced arrays than on plain ones.",
        "Look for arithmetic with a DataFrame (use .to_numpy()), a test of type or identity such "
        "as `type(u) is np.ndarray`, numbers too small for float32, or a write to shared memory.",
        defined_at(function).strip(),
    )


def rehearse(call: Invocation, before: State, session: Session, result: trees.Tree) -> None:
    """Raise unless the `result` of the `session`, begun in the state `before`, is Python's."""
    if any(outer.hides_arrays for outer in open_sessions()):
        return
    if not may_remove() and before.has_grown():
        return
    after, staging = State(Reach(*call), MANY), current().staging
    error, doubts = None, []
    try:
        with suppress(Inconclusive, Exception):
            rehearsal = _Rehearsal(call, before, session, result)
            before.restore()
            rehearsal.prepare()
            with _as_plain_python(), listing_trace_errors() as raised:
                verdict = rehearsal.verdict(staging)
            # Any other came of a tracer that we could not replace, and the code may have caught it.
            error = verdict if raised == [verdict] else None
            doubts = rehearsal.doubts
    finally:
        before.restore()
        after.restore()
    if error is not None:
        raise error
    for doubt in doubts:
        warnings.warn(doubt + defined_at(call.function), RuntimeWarning, user_stacklevel())
