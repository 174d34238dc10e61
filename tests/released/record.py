"""Record what a commit offers its users, in a folder that the tests beside this file read.

    PYTHONPATH=CHECKOUT python record.py FOLDER

A record is made once, with the code of its own commit, and is never edited. The tests import
`trees` and `fit` to ask the same of today's code.
"""

import dataclasses
import inspect
import json
import re
import runpy
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import neuralode as node
from neuralode import pde

STOPPED_AT, MAXITERS = 7, 16


@dataclasses.dataclass(frozen=True)
class Relax:
    """A function that can be saved, and with it the problems and events that hold it."""

    level: float

    def __call__(self, u, p, t):
        return p * (self.level - u)


class Pair(NamedTuple):
    first: object
    second: object


def plain_tree():
    dtypes = "? i1 u2 i4 i8 f2 f4 f8 c8 c16 S3 U3 m8[s] M8[D]".split()
    return {
        "numbers": [None, True, 2**70, -2.5, float("inf"), float("nan"), 1 - 2j, "µ"],
        "arrays": [np.arange(3).astype(dtype) for dtype in dtypes],
        "scalars": (np.float32(1.5), np.int64(3), np.bool_(True), np.array(2.0)),
        "fortran": np.arange(6.0).reshape(2, 3).T,
        "empty": [np.zeros((0, 2)), {}, [], ()],
        "keys": {3: 0, 2.5: 1, (1, "a"): 2, None: 3, 1j: 4, np.int32(7): 5},
        "own": Pair(Relax(1.0), [Pair(1, 2)]),
        "weights": node.Chain(node.Dense(2, 3), np.tanh).init(dtype=np.float32),
    }


def settings():
    problem = node.ODEProblem(Relax(0.0), np.ones(2), (0.0, 1.0), 2.0, mass_matrix=np.eye(2))
    return [
        node.EnsembleProblem(problem, p=np.array([1.0, 2.0])),
        node.Event(Relax(0.5), Relax(1.0), direction=-1, max_firings=3),
        node.TimedEvent([0.5], Relax(1.0)),
        node.DiscreteAdjoint(checkpoints=4),
        node.BacksolveAdjoint(autojacvec=node.TapeVJP()),
        node.GaussAdjoint(autojacvec=node.VectorizedVJP()),
        node.InterpolatingAdjoint(autojacvec=node.FiniteDiffVJP()),
        node.QuadratureAdjoint(),
        node.ForwardSensitivity(),
        node.Descent(node.ExponentialDecay(0.1, 0.5, 10)),
        node.Adam(node.CosineDecay(0.1, 20, warmup=2), eps=1e-6),
        node.AdamW(weight_decay=0.1),
        node.BFGS(gtol=1e-3),
        node.LBFGS(memory=3),
        [node.Frozen(), node.Positive(), node.Between(0.0, 2.0)],
        [pde.Dirichlet(1.0), pde.Neumann(), pde.Robin(1.0, 2.0, 3.0)],
        [pde.Linear(0.5), pde.Langmuir(1.0, 2.0), pde.Freundlich(3.5e-4, np.array([0.874]))],
    ]


def trees():
    """What any commit builds alike."""
    return {"plain": plain_tree(), "settings": settings()}


def solutions():
    """Of u' = -p u from 1, with p = 2 unless it is the ensemble's 1 and 3."""
    problem = node.ODEProblem(lambda u, p, t: -p * u, np.ones(1), (0.0, 1.0), 2.0)
    options = {"saveat": [1.0, 0.0, 0.5], "rtol": 1e-10, "atol": 1e-12}
    halved = node.Event(lambda u, p, t: u[0] - 0.5, terminal=True, max_firings=2)
    single = node.solve(problem, **options)
    return {
        "single": single,
        "stats": single.stats,
        "event": node.solve(problem, events=halved, **options),
        "ensemble": node.solve(node.EnsembleProblem(problem, p=np.array([1.0, 3.0])), **options),
        "failed": node.solve(problem, maxiters=2, throw=False, **options),
    }


def results():
    """The minimum of (p - 3)² from 1, the range of 1 and 2, and the formula for zero."""
    fit = node.sciml_train(lambda p: (p["k"] - 3) ** 2, {"k": 1.0}, node.BFGS())
    starts = node.restarts(lambda p: node.sciml_train(lambda p: p**2, p, maxiters=0), [1.0, 2.0])
    formula = node.sparse_regression({"sin x": np.sin}, np.ones(3), np.zeros(3))
    return {"fit": fit, "band": starts.band(lambda p: p, 1), "formula": formula}


def loss(p, shift=0.0):
    return np.sum(10 * (p["x"] - p["y"] ** 2) ** 2) + (1 + shift - p["y"]) ** 2


FITS = {
    "adam": {"opt": node.Adam(0.1)},
    "adam_schedule": {"opt": node.Adam(node.CosineDecay(0.2, 20, warmup=2), betas=(0.8, 0.9))},
    "adamw_batches": {"opt": node.AdamW(0.1), "data": [0.1, -0.2, 0.3]},
    "bfgs": {"opt": node.BFGS(), "bounds": (-3, 3)},
    "lbfgs": {"opt": node.LBFGS(memory=3), "constraints": {"y": node.Between(-3.0, 3.0)}},
    "adam_then_bfgs": {"maxiters": 5},
}


def fit(name, **options):
    """One of the `FITS`, which is still on its way at `MAXITERS`."""
    start = {"x": np.array([-1.2, 1.0, 2.5]), "y": -2.0}
    return node.sciml_train(loss, start, **{"maxiters": MAXITERS} | FITS[name] | options)


def parameters(thing):
    """Each parameter's name, kind and default. A default that is no literal is written "..."."""
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, BaseException)):
        return []
    found = []
    for name, parameter in inspect.signature(thing).parameters.items():
        default = parameter.default
        literal = isinstance(default, (type(None), int, float, str, tuple))
        text = None if default is parameter.empty else repr(default) if literal else "..."
        found.append([name, parameter.kind.name, text])
    return [] if any(name.startswith("_") for name, _, _ in found) else found


def interface(text):
    """The exported names, and those of their members that `text` mentions."""
    mentioned, found = set(re.findall(r"[.`](\w+)", text)), {}
    for module in (node, node.pde, node.plotting):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(thing)
            # What a solver or a sensealg has inside is for docs/extending.md.
            if isinstance(thing, type) and not re.search("solvers|adjoints", thing.__module__):
                owners = [base for base in thing.__mro__ if base.__module__.startswith("neuralode")]
                for member in sorted({key for base in owners for key in vars(base)} & mentioned):
                    if not member.startswith("_"):
                        found[f"{path}.{member}"] = parameters(getattr(thing, member))
    return found


def main(folder):
    root = Path(node.__file__).parents[1]
    for name, tree in (trees() | {"solutions": solutions(), "results": results()}).items():
        node.save(folder / f"{name}.npz", tree)
    for name in FITS:
        path = folder / "checkpoints" / f"{name}.npz"
        path.unlink(missing_ok=True)
        fit(name, checkpoint=path, callback=lambda state, _: state.iteration == STOPPED_AT)
    node.save(folder / "unbroken.npz", {name: fit(name) for name in FITS})

    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    pages = [page for page in pages if page.name != "extending.md"]
    examples = sorted(root.glob("examples/*.py"))
    snippets = runpy.run_path(root / "tests" / "test_docs.py")["program"]
    programs = {page: "".join(snippets(page)) for page in pages}
    programs |= {example: example.read_text(encoding="utf-8") for example in examples}
    # In an archive, no formatter and no search-and-replace can bring them up to date.
    with zipfile.ZipFile(folder / "programs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path, code in programs.items():
            if code.strip():
                archive.writestr(path.relative_to(root).as_posix(), code)

    text = "".join(path.read_text(encoding="utf-8") for path in pages + examples)
    rows = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in interface(text).items())
    (folder / "interface.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
