"""Random programs of Python idioms, traced and run plainly.

    PYTHONPATH=.:tests python -m support.fuzzing_idioms 0 5000

A program of ordinary idioms must compile. One with an awkward idiom may warn or raise instead.
Neither may differ from plain Python in silence, in its values, its derivatives or a solve.
"""

import collections
import functools
import linecache
import random
import re
import sys
import textwrap
import types
import warnings
from unittest import mock

import numpy as np

import neuralode as node
from neuralode.errors import EagerWarning, TraceError
from neuralode.problems.functions.purity import Impure
from neuralode.tracing.traces import interpret
from support import idioms

SOLVES = 10  # one program in so many is also solved


def write(seed):
    """The source of a program, and the names of its idioms."""
    rng = random.Random(seed)
    names = rng.sample(sorted(idioms.ORDINARY), rng.randint(1, 4))
    if rng.random() < 0.3:
        names.insert(rng.randint(0, len(names)), rng.choice(sorted(idioms.AWKWARD)))
    makes_p, reads_p = rng.choice(list(idioms.PARAMETERS.values()))
    top, body = [idioms.PRELUDE, textwrap.dedent(makes_p)], [reads_p, "k, x = a - b / 3, u * 1.0"]
    fillers = {
        "#c": lambda: f"{rng.uniform(0.5, 1.5):.3f}",
        "#f": lambda: rng.choice(idioms.SCALAR_FUNCTIONS),
        "#i": lambda: str(rng.randrange(3)),
    }
    for number, name in enumerate(names):
        for part, text in zip((top, body), (idioms.ORDINARY | idioms.AWKWARD)[name]):
            text = textwrap.dedent(text).strip().replace("$", str(number))
            part.append(re.sub("#[cfi]", lambda found: fillers[found[0]](), text))
    function = textwrap.indent("\n".join([*body, "return np.tanh(x) - k * u"]), "    ")
    wrapper = rng.choice(list(idioms.WRAPPERS.values()))
    return "\n".join([*top, "def rhs(u, p, t):", function, wrapper, ""]), names


def load(source, seed):
    """A module of its own, with nothing remembered."""
    module, path = types.ModuleType("program"), f"program{seed}.py"
    linecache.cache[path] = len(source), None, source.splitlines(True), path
    sys.modules["program"] = module  # dataclasses look for it
    exec(compile(source, path, "exec"), vars(module))
    return module


def interpreted(graph, device):
    return np.errstate(all="ignore")(lambda values, frozen=(): interpret(graph, [*frozen, *values]))


def compare_values(new, points):
    ours, plain = new(), new()
    compiled = node.jit(ours.f)
    for u, (a, b), t in points:
        expected = np.array(plain.f(u.copy(), plain.parameters(a, b), t), float)
        found = np.array(compiled(u, ours.parameters(a, b), t), float)
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


def compare_derivatives(new, points, mode):
    u, (a, b), t = points[-1]

    def moved(module, s):
        return np.sum(module.f(u + s * np.array([1, -2, 0.5]), module.parameters(a, b), t + s))

    ours = new()
    found = mode(node.grad(lambda s: moved(ours, s)))(0.0)
    slopes = [(moved(new(), h) - moved(new(), -h)) / (2 * h) for h in (1e-6, 1e-7)]
    assert np.isclose(found, slopes, rtol=1e-4, atol=1e-6).any(), (found, slopes)


def compare_solves(new, points):
    ours, plain, (u0, (a, b), _) = new(), new(), points[0]
    p = plain.parameters(a, b)
    problem = node.ODEProblem(ours.f, u0, (0.0, 1.0), ours.parameters(a, b))
    # Fixed steps that no switch cuts, so that a jump in f is met in the same way.
    with mock.patch("neuralode.problems.functions.traced.find_switches", lambda *_: (None, False)):
        found = node.solve(problem, node.Euler(), dt=0.125, adaptive=False).u_final
    expected = u0
    for t in np.arange(8) / 8:
        expected = expected + np.array(plain.f(expected.copy(), p, float(t)), float) / 8
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


def check(seed):
    """How each comparison went: "compiled", "warned" or "raised". A silent difference raises."""
    source, names = write(seed)
    new, rng = functools.partial(load, source, seed), np.random.default_rng(seed)
    points = [(rng.normal(size=3), rng.uniform(0.5, 1.5, 2).tolist(), t) for t in (0.1, 0.9, 0.5)]
    comparisons = [
        compare_values,
        functools.partial(compare_derivatives, mode=lambda f: f),
        functools.partial(compare_derivatives, mode=node.jit),
        *[compare_solves] * (seed % SOLVES == 0),
    ]
    outcomes = []
    for compare in comparisons:
        with (
            mock.patch("neuralode.compiler.jit.executable", interpreted),
            mock.patch("neuralode.compiler.modes._warned", set()),
            warnings.catch_warnings(record=True, action="always", category=EagerWarning) as caught,
        ):
            try:
                compare(new, points)
                said = [str(x.message) for x in caught if x.category is EagerWarning]
                outcomes.append("warned" if said else "compiled")
            except (TraceError, Impure) as error:
                said = [str(error)]
                outcomes.append("raised")
            except Exception as error:
                error.add_note(f"Seed {seed}, {names}:\n{source}")
                raise
        assert not said or idioms.AWKWARD.keys() & set(names), (seed, names, said)
    return outcomes


if __name__ == "__main__":
    counts = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            counts.update(check(seed))
        except Exception as error:
            counts["failed"] += 1
            print(seed, write(seed)[1], repr(error)[:400], flush=True)
    print(dict(counts))
    sys.exit(counts["failed"] > 0)
