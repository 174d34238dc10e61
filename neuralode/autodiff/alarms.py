"""Complaining of a derivative that is NaN or infinite although its value is finite.

Code that wants this, as a solve does, arms the tapes around it. Only a whole transform is judged:
on the way, a NaN may yet be dropped, and one may arise in what the solve's inputs are made from.
"""

from collections.abc import Callable, Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from neuralode.autodiff.forward import is_float
from neuralode.autodiff.tape import Tape, seeded
from neuralode.tracing import tnp
from neuralode.tracing.ir import Value
from neuralode.tracing.packing import pack
from neuralode.tracing.primitives.control import report
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, Trace, concrete, current
from neuralode.tracing.trees import Tree

Alarm = Callable[[], None]  # it must be able to stand in a graph

_armed: WeakKeyDictionary[Trace, Alarm] = WeakKeyDictionary()


def arm(alarm: Alarm, overrules: bool) -> None:
    """Give `alarm` to each tape around this call that has none, or if it `overrules` to all."""
    trace = current()
    while trace is not ROOT and trace.provenance is None:
        if isinstance(trace, Tape) and (overrules or trace not in _armed):
            _armed[trace] = alarm
        trace = trace.parent


def order_of_derivative() -> int:
    """How many tapes stand around this call."""
    trace, count = current(), 0
    while trace is not ROOT:
        trace, count = trace.parent, count + isinstance(trace, Tape)
    return count


def disarm() -> None:
    """Leave the derivatives of the current tape to a caller that looks at them itself."""
    _armed.pop(current(), None)


def _needs_look(tape: Tape, found: Tree) -> bool:
    """Plain arrays that are finite, as nearly all are, are passed without any traced operation."""
    if tape not in _armed:
        return False
    arrays = map(concrete, pack(found)[0])
    return not all(x is not None and np.isfinite(x).all() for x in arrays)


def _all(flags: Iterable[Tracer]) -> Tracer:
    every = lift(True)
    for flag in flags:
        every = every & tnp.all(flag)
    return every


def _finite(tree: Tree) -> Tracer:
    return _all(tnp.isfinite(Tracer(x)) for x in pack(tree)[0] if is_float(x))


def check_pulled(tape: Tape, outputs: Tree, cotangents: Tree, found: Tree) -> None:
    """After a reverse sweep. An output whose cotangent is zero need not be finite."""
    if not _needs_look(tape, found):
        return
    pairs = zip(*seeded(tape.values(outputs), cotangents))
    used = [(Tracer(y), Tracer(seed)) for y, seed in pairs if seed is not None]
    due = _all(tnp.isfinite(seed) & (tnp.isfinite(y) | (seed == 0)) for y, seed in used)
    report(due & ~_finite(found), _armed[tape])


def check_pushed(tape: Tape, outputs: Tree, tangents: Tree, found: Tree) -> None:
    """After a forward sweep, which `found` a tree like the outputs."""
    if _needs_look(tape, found):
        pairs = zip(*seeded(tape.values(outputs), found))
        sound = _all(_sound(y, slope) for y, slope in pairs if slope is not None)
        report(_finite(tangents) & ~sound, _armed[tape])


def check_blocks(tape: Tape, outputs: Sequence[Tracer], blocks: Sequence[Sequence[Tracer]]) -> None:
    """After a Jacobian, which has a row of blocks for each real output."""
    if _needs_look(tape, blocks):
        rows = zip(outputs, blocks)
        sound = _all(_sound(tape.below(y.value), x.value) for y, row in rows for x in row)
        report(~sound, _armed[tape])


def _sound(output: Value, slopes: Value) -> Tracer:
    """Whether each of the slopes, whose first axes are the output's, is finite where that is."""
    y = Tracer(output).reshape(output.shape + (1,) * (len(slopes.shape) - len(output.shape)))
    return tnp.isfinite(Tracer(slopes)) | ~tnp.isfinite(y)
