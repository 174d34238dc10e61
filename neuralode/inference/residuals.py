"""The user's residuals and their Jacobian, as compiled functions of one host vector."""

from collections.abc import Callable
from functools import partial

import numpy as np

from neuralode.autodiff.alarms import disarm
from neuralode.autodiff.jacobians import jacobian
from neuralode.inference.experiments import Weighing, weighing
from neuralode.tracing import tnp, trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.devices import is_device_array, to_device, to_host
from neuralode.tracing.packing import as_array, pack
from neuralode.tracing.tracer import Tracer, lift
from neuralode.training.compiling import CompiledForFit
from neuralode.training.parameters import Frozens, Parameters


def as_vector(tree: trees.Tree) -> Tracer:
    """The real numbers of a tree, leaf by leaf, with real parts before imaginary ones."""
    values = pack(tree)[0]
    if not sum(np.prod(x.shape) for x in values):
        raise ValueError(f"Expected an array of numbers, or a tree of them, but got {tree!r}.")
    return tnp.concatenate([Tracer(x).reshape(-1) for x in values])


def on_host(tree: trees.Tree) -> np.ndarray:
    """`as_vector` of a tree that is not traced, as a NumPy array."""
    return np.asarray(to_host(as_vector(tree).known()), float)


class Residuals:
    """Pickling it leaves the compiled code behind."""

    def __init__(
        self, function: Callable[..., trees.Tree], parameters: Parameters, compile: bool | str
    ) -> None:
        self.function, self.parameters, self.compile = function, parameters, compile
        self.program = CompiledForFit(self._evaluate, parameters, compile)
        self.weighing: Weighing | None = None  # known once the function has run
        self.eps = float(np.finfo(float).eps)

    def __reduce__(self) -> tuple[object, ...]:
        learned = {"eps": self.eps, "weighing": self.weighing}
        return Residuals, (self.function, self.parameters, self.compile), learned

    def _vector(self, frozen: Frozens, x: Tracer) -> Tracer:
        call = partial(adapt(self.function), self.parameters.tree(x, frozen))
        residuals, self.weighing = weighing(call)
        disarm()  # the search looks at the Jacobian, and can name the parameter
        return as_vector(residuals)

    def _evaluate(self, frozen: Frozens, x: np.ndarray, wanted: str) -> np.ndarray:
        if wanted == "jacobian":
            return jacobian(partial(self._vector, frozen))(x)
        return as_array(self._vector(frozen, lift(x, weak=False)), is_device_array(x))

    def _call(self, x: np.ndarray, wanted: str) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = self.program(to_device(x) if self.parameters.gpu else x, wanted)
        self.parameters.gpu = is_device_array(result)  # the function may bring device arrays too
        return to_host(result)

    def values(self, x: np.ndarray) -> np.ndarray:
        """The residuals, in double precision. `eps` becomes that of their own precision."""
        values = self._call(x, "values")
        dtypes = [segment.like.real_dtype for segment in self.parameters.segments]
        self.eps = max(float(np.finfo(t).eps) for t in (values.dtype, *dtypes) if t.kind == "f")
        return values.astype(float)

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        """Their derivatives in the free variables."""
        return self._call(x, "jacobian")
