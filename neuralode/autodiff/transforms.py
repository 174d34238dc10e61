"""`grad`, `jvp` and their kin, over plain NumPy code."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuralode.arguments import refusing_unknown
from neuralode.autodiff.alarms import check_pulled, check_pushed
from neuralode.autodiff.tape import Tape
from neuralode.errors import defined_at, user_stacklevel
from neuralode.tracing import trees
from neuralode.tracing.adapting.functions import adapt, releasing
from neuralode.tracing.adapting.sessions import as_writable
from neuralode.tracing.devices import any_on_device, is_device_array
from neuralode.tracing.packing import export, on_device, pack, unpack
from neuralode.tracing.paths import again_after_new_paths
from neuralode.tracing.primitives.elementwise import STOP_GRADIENT
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import bind
from neuralode.tracing.trees import T

Tree = trees.Tree
Function = Callable[..., Tree]

naming_unknown = refusing_unknown({"aux": "has_aux"})


def only_inexact(derivatives: T) -> T:
    """The tree with `None` for each leaf that has no derivative."""
    return trees.map_leaves(
        lambda x: x if isinstance(x, Tracer) and x.dtype.kind in "fc" else None, derivatives
    )


def fresh(tree: T) -> T:
    """The tree as new tracers, which code may edit without harm."""
    values, layout = pack(tree)
    return unpack(layout, values)


def _unless_discrete(tracer: object, original: object) -> object:
    """Python's own integers and booleans stay such, for `flag is True` and `table[k]`."""
    return original if type(original) in (bool, int) else tracer


def warn_of_constants(primals: Sequence[Tree]) -> None:
    """Warn of what looks as if it is being differentiated, and is not."""
    for leaves, structure in map(trees.flatten, primals):
        if leaves and all(map(_is_integer, leaves)):
            warnings.warn(
                "Integers have no derivative, so that in an argument of integers is None. Write "
                "3.0 for 3, or x.astype(float).",
                stacklevel=user_stacklevel(),
            )
        warn_of_derived(structure)


def warn_of_derived(structure: trees.TreeDef) -> None:
    if derived := trees.derived_extras(structure):
        warnings.warn(
            f"{', '.join(derived)}, set in __post_init__, does not follow the fields as they vary. "
            "Make it a property if it depends on them.",
            stacklevel=user_stacklevel(),
        )


def _is_integer(x: object) -> bool:
    return type(x) is int or getattr(getattr(x, "dtype", None), "kind", None) in ("i", "u")


def record(
    f: Function, primals: Sequence[Tree], reverse: bool
) -> tuple[Tape, tuple[Tree, ...], Tree, bool]:
    """The tape of `f(*primals)`, its inputs and its result, and whether it touched the GPU."""
    with releasing(), Tape(reverse) as tape:
        inputs = tape.watch(tuple(primals))
        given = trees.map_leaves(_unless_discrete, fresh(inputs), tuple(primals))
        result = fresh(adapt(f)(*given))
    return tape, inputs, result, on_device(pack((inputs, result))[0])


def split_aux(result: Tree, has_aux: bool) -> tuple[Tree, Tree]:
    if not has_aux:
        return result, None
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError("With has_aux=True the function must return a pair: (value, extras).")
    return result[0], result[1]


def vjp(f: Function, *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and a function from its cotangent to a tuple of the primals' cotangents."""
    warn_of_constants(primals)
    tape, inputs, result, gpu = record(f, primals, reverse=True)
    output, aux = split_aux(result, has_aux)

    def pullback(cotangent: Tree) -> Tree:
        found = only_inexact(tape.pull(output, cotangent, inputs))
        check_pulled(tape, output, cotangent, found)
        return export(found, gpu)

    value, aux = export(tape.values((output, aux)), gpu)
    return (value, pullback, aux) if has_aux else (value, pullback)


def _movable(x: Any, tangent: Any) -> object:
    """An integer as a float, if its tangent moves it."""
    if not _is_integer(x) or tangent is None:
        return x
    known = lift(tangent).known()
    is_still = _is_integer(tangent) if known is None else not known.any()
    return x if is_still else x * 1.0


@again_after_new_paths
def jvp(f: Function, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Any, Any]:
    """`f(*primals)` and its derivative in the direction `tangents`."""
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError("jvp takes tuples with an entry for each argument: jvp(f, (x,), (dx,)).")
    primals = trees.map_leaves(_movable, tuple(primals), tuple(tangents))
    tape, inputs, result, gpu = record(f, primals, reverse=False)
    tangent = only_inexact(tape.push(inputs, tuple(tangents), result))
    check_pushed(tape, result, tangents, tangent)
    return export((tape.values(result), tangent), gpu)


def _shielded(arguments: T) -> T:
    """Arguments that are not differentiated, with device arrays made to mix with host ones."""
    if not any_on_device(trees.leaves(arguments)):
        return arguments
    return trees.map_leaves(lambda x: as_writable(x) if is_device_array(x) else x, arguments)


def partial_in(
    f: Function, argnums: int | Sequence[int], args: Sequence[Tree], kwargs: dict[str, Tree]
) -> tuple[Function, list[Tree]]:
    """`f` as a function of the arguments at `argnums` alone, and those arguments."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= k < len(args) for k in numbers):
        raise TypeError(f"argnums={argnums}, but the call has {len(args)} positional arguments.")
    if len({k % len(args) for k in numbers}) < len(numbers):
        raise ValueError(f"argnums={argnums} names an argument twice.")

    warn_of_constants([args[k] for k in numbers])

    def restricted(*chosen: Tree) -> Tree:
        merged, options = _shielded(list(args)), _shielded(kwargs)
        for k, value in zip(numbers, chosen):
            merged[k] = value
        return adapt(f)(*merged, **options)

    return restricted, [args[k] for k in numbers]


def require_real_scalar(value: Tree, f: Function, extras: str, arrays: str) -> None:
    """Raise unless `f`'s `value` has a gradient. The texts say how to return more than a scalar."""
    if value is None:
        problem = "returned None. Does it lack a return statement?"
    elif type(value) is not Tracer:
        remedy = extras if isinstance(value, (tuple, list)) else "Reduce it to one number."
        problem = f"returned a {type(value).__name__}. {remedy}"
    elif value.shape:
        problem = (
            f"returned shape {value.shape}. Reduce it with np.sum or np.mean, or use {arrays}."
        )
    elif value.dtype.kind == "c":
        problem = "returned a complex one. Take np.abs(x) ** 2 or np.real(x)."
    else:
        return
    raise TypeError(f"A gradient needs a real scalar, but the function {problem}{defined_at(f)}")


def check_transform(name: str, f: object, argnums: object) -> None:
    """Refuse a call of the function, or its argument, where the function itself belongs."""
    usage = f"Write {name}(f)(x): {name}(f) is a function."
    if not callable(f):
        raise TypeError(f"{name} needs a function, but got a {type(f).__name__}. {usage}")
    numbers = argnums if isinstance(argnums, (tuple, list, range)) else [argnums]
    if not all(isinstance(k, (int, np.integer)) for k in numbers):
        raise TypeError(f"argnums holds positions of arguments, not {argnums!r}. {usage}")


@naming_unknown
def value_and_grad(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """The function that gives `f`'s value and its gradient in the arguments at `argnums`."""
    check_transform("value_and_grad", f, argnums)

    @functools.wraps(f)
    @again_after_new_paths
    def both(*args: Tree, **kwargs: Tree) -> tuple[Tree, Tree]:
        tape, inputs, result, gpu = record(*partial_in(f, argnums, args, kwargs), reverse=True)
        value, _ = split_aux(result, has_aux)
        require_real_scalar(value, f, "Pass has_aux=True to return extras.", "jacobian")
        gradients = only_inexact(tape.pull(value, 1.0, inputs))
        check_pulled(tape, value, 1.0, gradients)
        chosen = gradients[0] if isinstance(argnums, int) else gradients
        return export((tape.values(result), chosen), gpu)

    return both


@naming_unknown
def grad(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of a real scalar function, as a tree like the argument.

    For a complex leaf it is ∂/∂Re + i ∂/∂Im. Boolean and integer leaves get `None`.
    """
    check_transform("grad", f, argnums)
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f)
    def gradient(*args: Tree, **kwargs: Tree) -> Tree:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def stop_gradient(x: T) -> T:
    """`x`, held constant for every derivative."""

    def stop(leaf: Tree) -> Tree:
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:
            leaf = lift(leaf)
        if not isinstance(leaf, Tracer) or leaf.dtype.kind not in "fc":
            return leaf
        return leaf.map_parts(lambda value: bind(STOP_GRADIENT, value))

    return trees.map_leaves(stop, x)
