"""What an optimiser owes the training loop."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import ClassVar, Generic, NoReturn, TypeVar

from neuralode.arguments import refusing_unknown
from neuralode.training.objective import Evaluation, Objective

# An optimiser's state between iterations: a tree of arrays and numbers, empty at the start.
# Steps make a new one and change nothing in place, so an interrupt cannot leave it half updated.
Memory = Mapping[str, object]
OwnMemory = TypeVar("OwnMemory", bound=Memory)
_Kind = TypeVar("_Kind", bound=type)
_OTHER_NAMES = {
    **dict.fromkeys(("learning_rate", "eta", "step_size"), "lr"),
    **dict.fromkeys(("b1", "b2", "beta1", "beta2"), "betas"),
    **dict.fromkeys(("m", "maxcor", "history_size"), "memory"),
    **dict.fromkeys(("maxiter", "maxiters", "max_iter"), "sciml_train(..., maxiters=)"),
}


def naming_unknown_settings(kind: _Kind) -> _Kind:
    """A class decorator: an unknown keyword raises, naming the setting that was meant."""
    kind.__init__ = refusing_unknown(_OTHER_NAMES)(kind.__init__)  # type: ignore[misc]
    return kind


class Stop(Exception):
    """Ends an optimiser's run."""

    def __init__(self, message: str, converged: bool = False) -> None:
        self.message, self.converged = message, converged


class Stuck(Stop):
    """Ends a run that failing trial points keep from going on."""


class Optimizer(Generic[OwnMemory]):
    """A dataclass of settings. A subclass defines `step`, or `minimize` to own the loop."""

    takes_minibatches: ClassVar[bool] = False
    clips: ClassVar[bool] = False  # whether it heeds the objective's `clip_norm`

    def step(
        self, objective: Objective, point: Evaluation, memory: OwnMemory
    ) -> tuple[Evaluation, OwnMemory]:
        """The next iterate and state, or `Stop`."""
        raise NotImplementedError

    def minimize(
        self,
        objective: Objective,
        point: Evaluation,
        memory: OwnMemory,
        accept: Callable[[Evaluation, OwnMemory], None],
    ) -> NoReturn:
        """Hand each iterate to `accept`, until it or this raises `Stop`."""
        while True:
            point, memory = self.step(objective, point, memory)
            accept(point, memory)

    def describe(self) -> str:
        """The settings, as text that is the same in every process."""
        settings = (f"{name}={_stable(value)}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(settings)})"

    def pattern(self) -> str:
        """A regular expression for what `describe` gives, or gave before an option was added."""
        return _pattern(self, _stable)


def _pattern(settings: object, show: Callable[[object], str]) -> str:
    """An option may be missing if it has its default, which must do what was done without it."""
    parameters = inspect.signature(type(settings)).parameters
    parts = []
    for option, value in vars(settings).items():
        text = re.escape(show(value))
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith("neuralode."):
            text = _pattern(value, repr)  # a schedule may gain options too
        is_default = option in parameters and show(parameters[option].default) == show(value)
        parts.append(f"(?:{option}={text}(?:, )?)" + "?" * is_default)
    return rf"{type(settings).__name__}\({''.join(parts)}\)"


def _stable(setting: object) -> str:
    if isinstance(setting, Real):
        return repr(float(setting))
    anonymous = callable(setting) and not dataclasses.is_dataclass(setting)
    return "<function>" if anonymous else repr(setting)


def require_number(
    name: str, value: object, *, zero: bool = False, below: float = float("inf")
) -> None:
    """Raise unless `value` is a positive number (or `zero`) less than `below`."""
    if not (
        isinstance(value, Real)
        and (float(value) > 0 or (zero and value == 0))
        and float(value) < below
    ):
        limit = f" and below {below}" if below < float("inf") else ""
        kind = "at least" if zero else "above"
        raise ValueError(f"{name} must be a finite number {kind} 0{limit}, not {value!r}.")
