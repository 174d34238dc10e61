"""The names by which a fit's report calls its parameters, and the table of them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from neuralode.tracing import trees
from neuralode.tracing.devices import to_host
from neuralode.tracing.packing import is_numeric
from neuralode.tracing.tracer import Tracer, lift

MOST_LISTED = 12  # numbers of one array; a larger one gets a single row
MOST_ROWS = 60


def short_name(path: str) -> str:
    """`net.w[0]` for `p0['net']['w'][0]`. Without a first key, it starts with `p`."""
    name = re.sub(r"\[(['\"])(.*?)\1\]", r".\2", path.removeprefix("p0"))
    return name[1:] if name.startswith(".") else f"p{name}"


def named_leaves(tree: trees.Tree) -> Iterator[tuple[int, str, Tracer]]:
    """The place, name and value of each floating or complex leaf."""
    leaves, structure = trees.flatten(tree)
    for index, (path, leaf) in enumerate(zip(trees.paths(structure), leaves)):
        if is_numeric(leaf) and (x := lift(leaf, weak=False)).dtype.kind in "fc":
            yield index, short_name(path), x


def entry_names(name: str, leaf: Tracer) -> list[str]:
    """One for each real number of a leaf, with real parts before imaginary ones."""
    return [
        name + (str(list(position)) if position else "") + part
        for part in ((".real", ".imag") if leaf.is_complex else ("",))
        for position in np.ndindex(leaf.shape)
    ]


def table(tree: trees.Tree, errors: Sequence[str] = ()) -> str:
    """A row for each number, with its entry of `errors` if there are any."""
    rows, start = [("parameter", "value", "standard error" * bool(errors))], 0
    for _, name, leaf in named_leaves(tree):
        values = np.concatenate([np.ravel(to_host(part)) for part in leaf.parts])
        own = errors[start : start + len(values)] or [""] * len(values)
        if len(values) > MOST_LISTED:
            rows.append((name, f"{' × '.join(map(str, leaf.shape))} numbers", ""))
        else:
            rows += zip(entry_names(name, leaf), (f"{x:.6g}" for x in values), own)
        start += len(values)
    if len(rows) > MOST_ROWS + 1:
        rows[MOST_ROWS:] = [(f"and {len(rows) - MOST_ROWS} more", "", "")]
    first, second, third = (max(map(len, column)) for column in zip(*rows))
    return "\n".join(f"{a:<{first}}  {b:>{second}}  {c:>{third}}".rstrip() for a, b, c in rows)
