"""Compiling a function of the parameters once for all values of the frozen ones."""

from collections.abc import Callable
from functools import wraps
from typing import Generic, TypeVar

from neuralode.compiler.jit import jit_loss
from neuralode.errors import NeedsValues, Unrepeatable, defined_at
from neuralode.problems.failures import SolverError
from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.adapting.states import State
from neuralode.tracing.branching import path_condition
from neuralode.training.parameters import Frozens, Parameters

R = TypeVar("R")


class CompiledForFit(Generic[R]):
    """Calls `f(frozen, *args)`, which hands `frozen` on to `Parameters.tree`.

    A number that is traced as a constant becomes part of the program, so the frozen ones are its
    arguments. If `f` needs their values, as for a size, a key or an `if`, they are constants
    after all.
    """

    def __init__(self, f: Callable[..., R], parameters: Parameters, compile: bool | str) -> None:
        def without_branches(*args: object) -> R:
            result = f(*args)
            if path_condition() is not True:  # every branch would run, even a frozen switch's
                raise NeedsValues("A Python `if` may depend on a frozen parameter.")
            return result

        self._with_constants = jit_loss(f, compile)
        self._with_arguments = jit_loss(without_branches, True)
        self._frozen: Frozens = parameters.frozen_numbers() if compile else ()

    def __call__(self, *args: object) -> R:
        if self._frozen:
            try:
                return self._with_arguments(self._frozen, *args)
            except SolverError:
                raise
            except Exception:  # an error with another cause comes again below
                self._frozen = ()
        return self._with_constants((), *args)

    def heeding(self, callback: Callable[..., object], loss: object) -> Callable[..., object]:
        """The `callback`. If it changes what the user's `loss` reads, compiling is given up."""
        reach = Reach(loss)

        @wraps(callback)
        def heeded(*args: object) -> object:
            if not self._with_constants.is_compiled:
                return callback(*args)
            before = State(reach, again=True)
            answer = callback(*args)
            if before.has_new_numbers():
                cause = "The callback changes a value that the loss reads, which compiling froze."
                self._frozen = ()
                self._with_constants.abandon(Unrepeatable(cause, "", defined_at(callback).strip()))
            return answer

        return heeded
