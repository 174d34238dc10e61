"""Refusing an unknown keyword by naming the one that was meant."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def refusing_unknown(other_names: Mapping[str, str]) -> Callable[[F], F]:
    """A decorator. `other_names` maps what other libraries call an argument to our name for it."""

    def decorate(function: F) -> F:
        known = [name for name in inspect.signature(function).parameters if name != "self"]
        owner = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def checked(*args: Any, **keywords: Any) -> Any:
            for name in keywords:
                if name not in known:
                    close = difflib.get_close_matches(name, known, 1)
                    meant = other_names.get(name, close[0] if close else None)
                    hint = f"Did you mean {meant}?" if meant else f"It takes {', '.join(known)}."
                    raise TypeError(f"{owner}() has no argument {name!r}. {hint}")
            return function(*args, **keywords)

        return checked  # type: ignore[return-value]

    return decorate
