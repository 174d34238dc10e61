"""Running functions on an executor's workers.

Functions travel by value, through cloudpickle, so lambdas and closures suit a plain process pool.
Traced programs travel as graphs, and each worker compiles them for its own processor.
"""

import io
import pickle
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from functools import cache, partial
from types import FunctionType
from typing import Any, TypeVar

from neuralode.autodiff.tape import Tape
from neuralode.tracing.ir import Op, Primitive, Value, Var
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import ROOT, running_in
from neuralode.work import waiting_for, working_on

T = TypeVar("T")
R = TypeVar("R")


def _primitive(name: str) -> Primitive:
    return Primitive.registry[name]


def _operation(*fields: Any) -> Op:
    op = Op(*fields)
    for out in op.outs:
        out.op = op
    return op


@cache
def _pickler() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        watched: dict[Var, int]

        def persistent_id(self, x: object) -> int | None:
            if type(x) is Var and isinstance(x.trace, Tape):
                return self.watched.setdefault(x, len(self.watched))
            return None

        def reducer_override(self, x: Any) -> object:
            kind = type(x)
            if kind is Var:  # without its links, which would nest as deep as the graph is long
                return Var, (None, x.type)
            if kind is Op:
                return _operation, (x.primitive, x.args, x.params, x.outs)
            if kind is Primitive:
                return _primitive, (x.name,)
            if kind is Tracer:
                return partial(Tracer, weak=x.weak), x.parts
            if kind is FunctionType and hasattr(x.__globals__, "real"):  # made by adapted code
                plain = FunctionType(
                    x.__code__, x.__globals__.real, x.__name__, x.__defaults__, x.__closure__
                )
                plain.__kwdefaults__, x = x.__kwdefaults__, plain
            return super().reducer_override(x)

    return Pickler


def dumps(thing: object) -> tuple[bytes, list[Var]]:
    """`thing` as bytes, and the values being differentiated, which are left out of them."""
    stream = io.BytesIO()
    pickler = _pickler()(stream)
    pickler.watched = {}
    try:
        pickler.dump(thing)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The work cannot be sent to the executor: {error}. Keep open files, locks and "
            "connections out of what your functions capture."
        ) from error
    return stream.getvalue(), list(pickler.watched)


def loads(payload: bytes, watched: Sequence[Value] = ()) -> Any:
    """The inverse of `dumps`, with `watched` in place of the values that it left out."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Value:
            return watched[index]

    return Unpickler(io.BytesIO(payload)).load()


def _work(job: str, function: bytes, item: bytes) -> bytes:
    # A forked worker inherits the trace that was open at the fork.
    with running_in(ROOT), working_on(job):
        return dumps(loads(function)(loads(item)))[0]


def map_on(executor: Executor | None, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`function` of each item, in order: on the executor's workers, or without one here."""
    if executor is None:
        return [function(item) for item in items]
    if not isinstance(executor, Executor):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, such as ProcessPoolExecutor() or a "
            f"Dask client's get_executor(), not {executor!r}."
        )
    job, payload, futures = uuid.uuid4().hex, dumps(function)[0], []
    with waiting_for(job):
        try:
            for item in items:
                futures.append(executor.submit(_work, job, payload, dumps(item)[0]))
            return [loads(future.result()) for future in futures]
        finally:
            for future in futures:
                future.cancel()
