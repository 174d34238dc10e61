"""What a step keeps, so that its derivatives need not compute it again."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Protocol

from neuralode.autodiff.activations import Activations
from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import stop_gradient
from neuralode.tracing.primitives import control
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import current


class Kept(NamedTuple):
    stages: list[Tracer]  # what the method passed to `f.keep`
    activations: list[Tracer]  # from inside each `f.stage`


class Memo(Protocol):
    def keep(self, x: Tracer) -> Tracer: ...

    def call(self, f: Activations, args: Sequence[Tracer]) -> Tracer: ...


class Recording:
    """Fills `kept` while a step is taken."""

    def __init__(self) -> None:
        self.kept = Kept([], [])

    def keep(self, x: Tracer) -> Tracer:
        self.kept.stages.append(x)
        return x

    def call(self, f: Activations, args: Sequence[Tracer]) -> Tracer:
        result, *inner = map(Tracer, control.call(f.recording, *[x.value for x in args]))
        self.kept.activations.extend(inner)
        return result


def afresh(f: Activations, args: Sequence[Tracer]) -> Tracer:
    """`f` by way of its activations, so that it and its derivatives share the code of a step's."""
    if not isinstance(current(), Tape):
        return Recording().call(f, args)
    _, *inner = control.call(f.recording, *[stop_gradient(x).value for x in args])
    return Tracer(control.call(f.replaying, *[x.value for x in args], *inner)[0])


class Replaying:
    """Hands out what a step `kept`, while that step is taken again on a tape."""

    def __init__(self, tape: Tape, kept: Kept) -> None:
        self.tape, self.stages, self.activations = tape, iter(kept.stages), iter(kept.activations)

    def keep(self, x: Tracer) -> Tracer:
        return self.tape.remember(x, next(self.stages))

    def call(self, f: Activations, args: Sequence[Tracer]) -> Tracer:
        given = [*args, *islice(self.activations, len(f.types))]
        return Tracer(control.call(f.replaying, *[x.value for x in given])[0])
