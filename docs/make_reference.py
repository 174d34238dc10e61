"""Write api.md from the public docstrings: python docs/make_reference.py"""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

import neuralode as node
from neuralode import compat

SECTIONS = {
    "Solving": ("problems",),
    "Solvers": ("solvers",),
    "Sensitivity algorithms": ("adjoints",),
    "Differentiating and compiling": ("autodiff", "compiler", "debugging"),
    "Loops, branches and maps": ("control",),
    "Networks": ("nn",),
    "Training": ("training",),
    "Inference": ("inference",),
    "Files": ("tables", "storage"),
    "Errors and warnings": ("errors",),
}
INTRODUCTION = """# API reference

Names are imported from `neuralode`, except those of the last three sections.
`python docs/make_reference.py` writes this page from the docstrings.
"""


class _Named(str):
    __repr__ = str.__str__


def signature(thing: Any, skip: int = 0) -> str:
    """Without annotations, whose text differs between versions of Python and NumPy."""
    if isinstance(thing, type) and issubclass(thing, BaseException):
        return ""
    parameters = []
    for parameter in list(inspect.signature(thing).parameters.values())[skip:]:
        if parameter.name.startswith("_"):  # only the library makes such an object
            return ""
        default = parameter.default
        if default is not parameter.empty and hasattr(default, "__name__"):
            default = _Named(default.__name__)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def entry(name: str, thing: Any) -> str:
    text = thing.__doc__ or ""
    if not text or (dataclasses.is_dataclass(thing) and text.startswith(f"{name}(")):
        raise ValueError(f"{name} has no docstring.")
    # A docstring's list of arguments becomes a Markdown one.
    text = re.sub(
        r"(?m)^    ([\w, ]+): ", r"- `\1`: ", inspect.cleandoc(text).replace("Args:\n", "")
    )
    lines = [f"### {name}\n", f"`{name}{signature(thing)}`\n", text + "\n"]
    members = vars(thing).items() if isinstance(thing, type) else ()
    for key, member in members:
        is_method = inspect.isfunction(member)
        if not key.startswith("_") and (is_method or type(member) is property) and member.__doc__:
            summary = " ".join(inspect.cleandoc(member.__doc__).split())
            lines.append(f"- `.{key}{signature(member, 1) if is_method else ''}`: {summary}")
    return "\n".join(lines).rstrip() + "\n"


def reference() -> str:
    things = {name: getattr(node, name) for name in sorted(node.__all__, key=str.lower)}
    things = {name: thing for name, thing in things.items() if not inspect.ismodule(thing)}
    parts = [INTRODUCTION]
    for title, packages in SECTIONS.items():
        names = [name for name, x in things.items() if x.__module__.split(".")[1] in packages]
        parts += [f"## {title}\n", *(entry(name, things.pop(name)) for name in names)]
    if things:
        raise ValueError(f"No section takes {list(things)}.")
    for module in (node.pde, node.plotting, compat):
        parts += [
            f"## {module.__name__}\n",
            *(entry(n, getattr(module, n)) for n in module.__all__),
        ]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference())
