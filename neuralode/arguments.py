"""Refusing a call that cannot work, to us or to the user's function, by saying what was meant."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, Self, TypeVar

from neuralode.errors import defined_at

F = TypeVar("F", bound=Callable[..., object])


def refusing_unknown(other_names: Mapping[str, str], usage: str = "") -> Callable[[F], F]:
    """A decorator, for a function or a class, that refuses unknown and surplus arguments.

    `other_names` maps what other libraries call an argument to our name for it, and `usage` is
    shown to a caller who passes too much by position.
    """

    def decorate(function: Any) -> Any:
        if isinstance(function, type):
            function.__init__ = decorate(function.__init__)  # type: ignore[misc]
            return function
        parameters = inspect.signature(function).parameters
        known = [name for name in parameters if name != "self"]
        positional = [name for name, x in parameters.items() if x.kind is not x.KEYWORD_ONLY]
        owner = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def checked(*args: object, **keywords: object) -> object:
            if len(args) > len(positional):
                listed = ", ".join(name for name in positional if name != "self") or "nothing"
                named = ", ".join(f"{name}=" for name in known if name not in positional)
                hint = usage or (named and f"Give the rest by name: {named}.")
                raise TypeError(f"{owner}() takes {listed} by position, but got more. {hint}")
            for name in keywords:
                if name not in known:
                    close = difflib.get_close_matches(name, known, 1)
                    meant = other_names.get(name, close[0] if close else None)
                    hint = f"Did you mean {meant}?" if meant else f"It takes {', '.join(known)}."
                    raise TypeError(f"{owner}() has no argument {name!r}. {hint}")
            return function(*args, **keywords)

        return checked

    return decorate


def require_signature(
    function: Callable[..., object], role: str, passed: Sequence[str], remedy: str
) -> None:
    """Raise unless the user's `function` accepts the arguments that are named in `passed`."""
    if type(function) is FunctionType and function.__code__.co_argcount == len(passed):
        return  # the usual case, and a signature takes longer to make than a small solve to run
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # a built-in need not have one
        return
    try:
        signature.bind(*passed)
    except TypeError:
        raise TypeError(
            f"{role} takes ({', '.join(signature.parameters)}), but is called as "
            f"{role}({', '.join(passed)}). {remedy}{defined_at(function)}"
        ) from None


class called:
    """Stands in a class under another library's name for an attribute, and points to ours."""

    def __init__(self, ours: str) -> None:
        self.ours = ours

    def __set_name__(self, owner: type, name: str) -> None:
        self.text = f"A {owner.__name__} has no .{name}. Use .{self.ours}."

    def __get__(self, instance: object, owner: type) -> Self:
        if instance is None:
            return self
        raise AttributeError(self.text)
