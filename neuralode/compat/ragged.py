"""Inside compiled code, a result whose length depends on the steps or on the events."""

from collections.abc import Callable
from types import EllipsisType
from typing import NoReturn

from numpy.lib.mixins import NDArrayOperatorsMixin

from neuralode.errors import NeedsValues
from neuralode.tracing.tracer import Tracer

_Item = int | slice | EllipsisType


class Ragged(NDArrayOperatorsMixin):
    """Only the entries along `axis` for which `entry` has an array can be read, as in `y[:, -1]`.

    Any other use needs values, and so takes the code around it back to eager execution.
    """

    def __init__(
        self, name: str, entry: Callable[[int], Tracer | None], ndim: int = 1, axis: int = 0
    ) -> None:
        self._name, self._entry, self._axis, self.ndim = name, entry, axis, ndim

    @property
    def T(self) -> "Ragged":
        return Ragged(self._name, self._entry, self.ndim, self.ndim - 1 - self._axis)

    def __getitem__(self, index: _Item | tuple[_Item, ...]) -> "Tracer | Ragged":
        items = list(index) if isinstance(index, tuple) else [index]
        if len(items) > self.ndim or not all(isinstance(x, _Item) for x in items):
            self._refuse()
        items = [slice(None) if x is ... else x for x in items]
        items += [slice(None)] * (self.ndim - len(items))
        along = items.pop(self._axis)

        def entry(k: int) -> Tracer | None:
            whole = self._entry(k)
            return None if whole is None else whole[tuple(items)]

        if isinstance(along, int) and (found := entry(along)) is not None:
            return found
        if along != slice(None):
            self._refuse()
        ndim = 1 + sum(isinstance(x, slice) for x in items)
        return Ragged(self._name, entry, ndim, min(self._axis, ndim - 1))

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise NeedsValues(
            f"In compiled code, the length of solve_ivp's {self._name} is not known.",
            "Pass t_eval, or read y[:, -1], t[-1] or a terminal event's t_events[k][0].",
        )

    __array__ = __array_ufunc__ = __array_function__ = __len__ = __iter__ = __bool__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()
