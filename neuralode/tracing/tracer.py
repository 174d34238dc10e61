"""The array that user code sees: mutable, with views and NumPy's protocols, over immutable values.

Operators and NumPy functions are looked up in `HANDLERS`, which `numpy_api` fills.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from math import prod
from types import EllipsisType
from typing import (
    TYPE_CHECKING,
    Any,
    NamedTuple,
    NoReturn,
    Protocol,
    TypeAlias,
    TypeVar,
    Union,
    final,
)

import numpy as np
from numpy.typing import DTypeLike

from neuralode.errors import NeedsValues, TraceError, is_users_file
from neuralode.tracing.devices import is_device_array, on_one_device, to_host
from neuralode.tracing.ir import BOOL, DTYPES, FLOAT32, FLOAT64, INT64, Shape, Value, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.traces import ROOT, concrete, current, is_uniform

Parts = tuple[Value, ...]  # one real value, or the real and the imaginary part
Operand: TypeAlias = Union["Tracer", np.ndarray, np.generic, complex]  # `complex`: any number
ArrayLike: TypeAlias = Operand | Sequence["ArrayLike"]
Axis: TypeAlias = int | Sequence[int] | None
_IndexItem: TypeAlias = ArrayLike | slice | EllipsisType | None
Index: TypeAlias = _IndexItem | tuple[_IndexItem, ...]
Handler = TypeVar("Handler", bound=Callable[..., object])
HANDLERS: dict[Hashable, Callable[..., Any]] = {}
COMPLEX: dict[np.dtype, np.dtype] = {
    FLOAT32: np.dtype(np.complex64),
    FLOAT64: np.dtype(np.complex128),
}
UNTRACEABLE_REMEDY = (
    "Write it with NumPy functions that can be traced (docs/numpy.md), give it a rule with "
    'custom_vjp, or, in a right-hand side, use autojacvec="finite_diff".'
)


def implements(*functions: Hashable) -> Callable[[Handler], Handler]:
    """Register the decorated function as what these NumPy functions do to tracers."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def unsupported(name: str) -> NoReturn:
    """Refuse an operation by name."""
    raise TraceError(f"{name} cannot be traced.", UNTRACEABLE_REMEDY)


def dispatch(key: Hashable, /, *args: object, **options: object) -> Any:
    """Apply a NumPy function, or the method ".name", to arguments that include tracers."""
    if options and "out" in options:
        out = options.pop("out")
        result = dispatch(key, *args, **options)
        return result if out is None else HANDLERS["out"](out, result)
    if key not in HANDLERS:
        return HANDLERS["foreign"](key, args, options)
    try:
        return HANDLERS[key](*args, **options)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise  # from inside the handler, which therefore took the arguments
    return HANDLERS["foreign"](key, args, options)


def _apply(function: np.ufunc, *operands: Any) -> "Tracer":
    """An operator, which for pandas and for Python's own numbers is more than the ufunc."""
    is_python = True
    for x in operands:
        if type(x) is Tracer:
            is_python &= x.is_python
        elif type(x) not in _PYTHON_DTYPES:
            if hasattr(type(x), "__pandas_priority__"):
                return HANDLERS["labelled"](function, *operands)
            is_python = False
    if is_python and is_users_file(sys._getframe(2).f_code.co_filename):
        return HANDLERS["python"](function, *operands)
    return HANDLERS[function](*operands)


def _by_numpy(function: np.ufunc) -> Callable[["Tracer", Operand], "Tracer"]:
    """An operator that is not traced: it works on constants, and otherwise says so."""
    return lambda self, other: function(self, other)


def _operator(
    function: np.ufunc, reflected: bool = False
) -> Callable[["Tracer", Operand], "Tracer"]:
    if reflected:
        return lambda self, other: _apply(function, other, self)
    return lambda self, other: _apply(function, self, other)


def _unary(function: np.ufunc) -> Callable[["Tracer"], "Tracer"]:
    return lambda self: _apply(function, self)


def _in_place(function: np.ufunc) -> Callable[["Tracer", Operand], "Tracer"]:
    def method(self: "Tracer", other: Operand) -> "Tracer":
        result = _apply(function, self, other)
        # A scalar is immutable, like NumPy's, unless it is a view of an array's element.
        is_array = self.shape or (self.shared is not None and self.shared.base.shape)
        return HANDLERS["out"](self, result) if is_array else result

    return method


class ViewBase(Protocol):
    """What a view needs of the array that it looks into. A `Tracer` is one."""

    @property
    def shape(self) -> Shape: ...
    @property
    def parts(self) -> Parts: ...
    @property
    def weak(self) -> bool: ...
    def rebind(self, parts: Parts) -> None: ...
    def adopt(self, dtype: np.dtype) -> None: ...


class View(NamedTuple):
    """How an array shares the contents of `base`."""

    base: ViewBase
    read: Callable[[Value], Value] = lambda value: value  # the view's value, from the base's
    # The base's, after a change. None where NumPy's view is read-only: a write then makes a copy.
    write: Callable[[Value, Value], Value] | None = lambda _, new: new
    mimic: Callable[[np.ndarray], Value] = lambda array: array  # the same view, of a NumPy array


@final
class Tracer:
    """An array whose operations go to the current trace.

    A `weak` tracer (a constant, or the time) takes the precision of the arrays that it meets.
    """

    __slots__ = ("_adopted", "_parts", "_seen", "is_python", "shared", "weak")
    __array_priority__ = 1000
    __pandas_priority__ = 5000  # so that `series * tracer` is left to us
    _seen: Parts

    def __init__(self, *parts: Value, weak: bool = False) -> None:
        self._parts, self.weak, self._adopted = parts, weak, False
        self.shared: View | None = None
        self.is_python = False  # whether plain code would have a float, an int or a bool here

    def as_python(self) -> "Tracer":
        """The same scalar, standing for one of Python's own numbers."""
        result = Tracer(*self.parts, weak=self.weak)
        result.is_python = not self.shape
        return result

    @property
    def parts(self) -> Parts:
        if self.shared is not None and (latest := self.shared.base.parts) is not self._seen:
            self._parts, self._seen = tuple(map(self.shared.read, latest)), latest
            self.weak = self.shared.base.weak
        return self._parts

    @property
    def value(self) -> Value:
        """The one value of a real array."""
        parts = self.parts
        if len(parts) != 1:
            unsupported("This operation on complex numbers")
        return parts[0]

    def map_parts(self, function: Callable[[Value], Value]) -> "Tracer":
        """A new array from a function that acts alike on real and imaginary parts."""
        return Tracer(*map(function, self.parts), weak=self.weak)

    def make_view(
        self,
        read: Callable[[Value], Value],
        write: Callable[[Value, Value], Value] | None,
        mimic: Callable[[np.ndarray], Value] | None = None,
    ) -> "Tracer":
        """An array that shares these contents. See `View`."""
        return view_of(View(self, read, write, mimic or read))

    def rebind(self, parts: Parts) -> None:
        """Replace the contents, here and in every array that shares them."""
        if self.shared is None or self.shared.write is None:
            self._parts, self.shared = parts, None
        else:
            self.shared.base.rebind(tuple(map(self.shared.write, self.shared.base.parts, parts)))

    def adopt(self, dtype: np.dtype) -> None:
        """Let an array that began as a constant take the widest precision stored in it."""
        if self.shared is not None and self.shared.write is None:
            self.rebind(self.parts)
        if self.shared is not None:
            self.shared.base.adopt(dtype)
        elif self.weak or (self._adopted and dtype.itemsize > self.real_dtype.itemsize):
            self._parts = tuple([arrays.cast(part, dtype) for part in self._parts])
            self.weak, self._adopted = False, True

    @property
    def is_complex(self) -> bool:
        return len(self._parts) == 2

    @property
    def shape(self) -> Shape:
        return self._parts[0].shape

    @property
    def real_dtype(self) -> np.dtype:
        return self.parts[0].dtype

    @property
    def dtype(self) -> np.dtype:
        return COMPLEX[self.real_dtype] if self.is_complex else self.real_dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    real = property(lambda self: HANDLERS[np.real](self), lambda self, new: self.real.fill(new))
    imag = property(lambda self: HANDLERS[np.imag](self), lambda self, new: self._set_imag(new))

    def _set_imag(self, new: ArrayLike) -> None:
        if not (self.is_complex and self.shape):
            raise TypeError("Only a complex array has an imaginary part to set.")
        self.imag[...] = new

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar has no len().")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tracer"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Index) -> "Tracer":
        return HANDLERS["getitem"](self, index)

    def __setitem__(self, index: Index, new: ArrayLike) -> None:
        HANDLERS["setitem"](self, index, new)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: object, **options: object
    ) -> object:
        if method == "__call__" and not options and ufunc in HANDLERS:
            if "pandas" in sys.modules:
                return HANDLERS["labelled"](ufunc, *operands)
            return HANDLERS[ufunc](*operands)
        return HANDLERS["ufunc"](ufunc, method, *operands, **options)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object],
        options: dict[str, object],
    ) -> object:
        return dispatch(function, *args, **options)

    def __array__(self, dtype: DTypeLike | None = None, copy: object = None) -> np.ndarray:
        return HANDLERS["array"](self, dtype)

    def _attribute(self, name: str) -> object:
        """Methods and properties of `ndarray`, registered as ".name" and "@name"."""
        if "." + name in HANDLERS:
            return partial(dispatch, "." + name, self)
        if "@" + name in HANDLERS:
            return HANDLERS["@" + name](self)
        if name.startswith("_"):
            raise AttributeError(f"An array has no attribute {name!r}.")
        return HANDLERS["attribute"](self, name)

    if TYPE_CHECKING:  # those that our own code uses, so that mypy refuses any other
        T: "Tracer"
        mT: "Tracer"

        def astype(self, dtype: DTypeLike) -> "Tracer": ...
        def reshape(self, *shape: int | Sequence[int]) -> "Tracer": ...
        def transpose(self, *axes: int | Sequence[int]) -> "Tracer": ...
        def ravel(self) -> "Tracer": ...
        def copy(self) -> "Tracer": ...
        def conj(self) -> "Tracer": ...
        def diagonal(self) -> "Tracer": ...
        def round(self, decimals: int = 0) -> "Tracer": ...
        def clip(self, low: Operand, high: Operand) -> "Tracer": ...
        def squeeze(self, axis: Axis = None) -> "Tracer": ...
        def argmax(self, axis: int | None = None) -> "Tracer": ...
        def sum(self, axis: Axis = None, *, keepdims: bool = False) -> "Tracer": ...
        def prod(self, axis: Axis = None, *, keepdims: bool = False) -> "Tracer": ...
        def max(self, axis: Axis = None, *, keepdims: bool = False) -> "Tracer": ...
        def min(self, axis: Axis = None, *, keepdims: bool = False) -> "Tracer": ...
        def any(self, axis: Axis = None, *, keepdims: bool = False) -> "Tracer": ...
        def all(self, axis: Axis = None, *, keepdims: bool = False) -> "Tracer": ...
    else:
        __getattr__ = _attribute

    def known(self) -> Any:
        """The contents as a NumPy or CuPy array, derivatives dropped; `None` while staging."""
        parts = [concrete(part) for part in self.parts]
        if any(part is None for part in parts):
            return None
        return join_parts(parts)

    @property
    def is_constant(self) -> bool:
        """Whether no trace follows this array, so that its contents may be used freely."""
        return Var not in map(type, self.parts)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"The truth of an array of shape {self.shape} is ambiguous. Use np.where to "
                "choose elementwise, or np.any or np.all."
            )
        flag = arrays.reshape((self if self.dtype == BOOL else self != 0).value, ())
        return flag.trace.decide(flag) if type(flag) is Var else bool(flag)

    def _number(self, differentiable: bool) -> float:
        if differentiable and any(map(_is_followed, self.parts)):
            raise TraceError(
                "A traced value was turned into a Python number, by float(), by a function that "
                "wants one, or by storing it in a NumPy array.",
                UNTRACEABLE_REMEDY,
            )
        if (contents := self.known()) is None:
            whole = self if self.dtype.kind == "i" else self.astype(INT64)
            question = arrays.reshape(whole.value, ())
            while type(question) is Var and question.value is not None:
                question = question.value
            return question.trace.integer(question) if type(question) is Var else int(question)
        return to_host(contents).item()

    def __float__(self) -> float:
        return float(self._number(True))

    def __complex__(self) -> complex:
        return complex(self._number(True))

    def __int__(self) -> int:
        return int(self._number(False))

    def __hash__(self) -> int:
        if self.shape:
            raise TypeError("An array cannot be hashed.")
        if not self.is_constant and not (self.dtype.kind == "i" and current().answers_integers):
            raise NeedsValues(
                "A traced value is used as the key of a dict, a set or a cache.",
                "Look it up in an array, with np.interp or an integer index.",
            )
        return hash(self._number(False))

    def __round__(self, ndigits: int | None = None) -> "Tracer":
        return HANDLERS[np.rint](self).astype(int) if ndigits is None else self.round(ndigits)

    def __index__(self) -> int:
        if self.dtype.kind != "i" or self.shape:
            raise TypeError(f"Only an integer scalar can be an index, not {self!r}.")
        return int(self)

    def __repr__(self) -> str:
        contents = self.known()
        if contents is None:
            return f"Traced({self.dtype}{list(self.shape)})"
        return str(to_host(contents))

    def __format__(self, spec: str) -> str:
        contents = self.known()
        return repr(self) if contents is None else format(to_host(contents), spec)

    def __copy__(self) -> "Tracer":
        return Tracer(*self.parts, weak=self.weak)

    def __deepcopy__(self, memo: object) -> "Tracer":
        return self.__copy__()

    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __divmod__, __rdivmod__ = _operator(np.divmod), _operator(np.divmod, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, True)
    __and__, __rand__ = _operator(np.bitwise_and), _operator(np.bitwise_and, True)
    __or__, __ror__ = _operator(np.bitwise_or), _operator(np.bitwise_or, True)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _operator(np.bitwise_xor, True)
    __lshift__, __rshift__ = _by_numpy(np.left_shift), _by_numpy(np.right_shift)
    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__ = _in_place(np.bitwise_xor)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]


def view_of(view: View) -> Tracer:
    """The array that `view` describes."""
    seen = view.base.parts
    result = Tracer(*map(view.read, seen), weak=view.base.weak)
    result.shared, result._seen = view, seen
    return result


def _is_followed(value: Value) -> bool:
    """Whether a derivative may yet pass through `value`: not once its tapes have ended."""
    while type(value) is Var and not value.trace.active and value.value is not None:
        value = value.value
    return type(value) is Var


def join_parts(parts: Sequence[Any]) -> Any:
    """A NumPy or CuPy array from its one or two real parts."""
    if len(parts) == 1:
        return parts[0]
    xp, (real, imaginary) = on_one_device(tuple(parts))
    joined = xp.empty(real.shape, COMPLEX[real.dtype])
    joined.real, joined.imag = real, imaginary
    return joined[()]


def supported_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of the IR that holds values of a real `dtype`."""
    if dtype in DTYPES:
        return dtype
    if dtype.kind not in "fiu":
        raise TypeError(f"Expected numbers, but got an array of dtype {dtype}.")
    return INT64 if dtype.kind != "f" else FLOAT32 if dtype.itemsize <= 4 else FLOAT64


def snapshot(array: np.ndarray) -> Parts:
    """The parts of a NumPy or CuPy array, copied so that later edits do not reach them."""
    if array.dtype.kind == "c":
        return (*snapshot(array.real), *snapshot(array.imag))
    dtype = supported_dtype(array.dtype)
    if is_device_array(array):
        return (array.astype(dtype, order="C"),)
    if is_uniform(array):
        return (arrays.full(array.shape, array.flat[0], dtype),)
    trace = current()
    original, copy = trace.snapshots.get(id(array), (None, None))
    if original is not array or copy.shape != array.shape or copy.tobytes() != array.tobytes():
        copy = array.astype(dtype, order="C")
        if trace is not ROOT:  # an array used twice is then captured once
            trace.snapshots[id(array)] = array, copy
    return (copy,)


_PYTHON_DTYPES = {float: np.float64, int: np.int64, bool: np.bool_}


def lift(x: object, weak: bool = True) -> Tracer:
    """`x` as a tracer. Constants are `weak` by default, and Python numbers always."""
    if type(x) is Tracer:
        return x
    kind = type(x)
    if type(x) is int and abs(x) >= 2**63:
        return Tracer(np.float64(x), weak=True)
    if kind in _PYTHON_DTYPES:
        return Tracer(_PYTHON_DTYPES[kind](x), weak=True)
    if hasattr(kind, "__pandas_priority__") and type(values := HANDLERS["series"](x)) is Tracer:
        return values
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("Masked arrays lose their mask here. Use np.where(mask, 0, x.data).")
    if is_device_array(x):
        return Tracer(*snapshot(x), weak=weak)
    if isinstance(x, (list, tuple)) and holds_arrays(x):
        return HANDLERS[np.stack](x)
    if kind is np.matrix:  # its `*` and its shapes are not an array's
        raise TraceError("np.matrix cannot be traced.", "Convert it with np.asarray.")
    if hasattr(x, "tocsr"):
        unsupported("This operation on a sparse matrix")
    x = np.asarray(x)
    if x.dtype == object:
        if x.size and all(isinstance(e, (Tracer, int, float, complex, np.number)) for e in x.flat):
            return HANDLERS[np.stack](list(x.flat)).reshape(x.shape)
        raise TypeError(f"Expected an array or a number, but got {kind.__name__}.")
    return Tracer(*snapshot(x), weak=weak or kind is complex)


def holds_arrays(items: Iterable[object]) -> bool:
    """Whether nested lists hold anything that NumPy cannot make an array of."""
    return any(
        holds_arrays(x)
        if isinstance(x, (list, tuple))
        else getattr(type(x), "__pandas_priority__", 0) >= Tracer.__pandas_priority__  # or a Series
        or is_device_array(x)
        or (type(x) is np.ndarray and x.dtype == "O")
        for x in items
    )
