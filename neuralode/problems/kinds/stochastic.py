"""The seed of a stochastic solve, the shape of its g, and the method that suits that g."""

import secrets
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.sparsity import jacobian_pattern
from neuralode.errors import NeedsValues, defined_at
from neuralode.problems.definitions import SDEProblem
from neuralode.problems.tree_states import StateTree
from neuralode.solvers.methods.implicit import known_contents
from neuralode.solvers.noise.diffusion import NoiseForm
from neuralode.solvers.switches.finding import find_switches
from neuralode.tracing import tnp, trees
from neuralode.tracing.ir import Graph, Shape, Var
from neuralode.tracing.primitives.random import Key
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.traces import current

_FRESH = "For new noise at each call of compiled code, pass seed=rng.integers(2**31)."


class Seed(NamedTuple):
    value: Tracer
    member: Operand = 0  # of an ensemble whose members share the value

    @property
    def key(self) -> Key:
        if self.value.shape:
            raise ValueError(
                f"seed must be one integer, but has shape {self.value.shape}. Only an "
                "EnsembleProblem takes one for each member."
            )
        return Key.of(self.value).at(self.member, 0)


def as_seed(seed: object) -> Seed:
    if seed is None:
        if current().staging:
            raise NeedsValues("A stochastic solve has no seed.", f"Pass any integer. {_FRESH}")
        seed = secrets.randbits(63)
    if isinstance(seed, Integral) and not isinstance(seed, bool):
        if not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"seed must fit in 64 bits, but is {seed}.")
        seed = np.uint64(int(seed) % 2**64).astype(np.int64)
    try:
        value = lift(seed, weak=False)
    except (TypeError, ValueError):
        value = None
    if value is None or value.dtype.kind != "i":
        raise TypeError(f"seed must be an integer, not {seed!r}. {_FRESH}")
    return Seed(value)


class Stochastic(NamedTuple):
    """What an `SDEProblem` and its options add to an initial value problem."""

    g: Callable[..., object]
    noise: str
    is_ito: bool
    key: Key
    picks_method: bool

    @staticmethod
    def of(problem: SDEProblem, seed: Seed, picks: bool, tree: StateTree | None) -> "Stochastic":
        if problem.noise == "diagonal" and tree is not None and max(tree.parts) > 1:
            raise TypeError(
                'Diagonal noise on a tree needs real leaves. Split them, or use noise="general".'
            )
        return Stochastic(problem.g, problem.noise, problem.calculus == "ito", seed.key, picks)

    def form(self, u0: Tracer, g: Shape, graph: Graph | None, theta: Sequence[Tracer]) -> NoiseForm:
        """That of a g of this shape, whose `graph` is missing if it cannot be traced."""
        shape = {"diagonal": u0.shape, "scalar": (), "general": g[-1:]}[self.noise]
        is_general = self.noise == "general"
        switches = find_switches(graph, theta)[0] if graph and not self.is_ito else None
        if switches and switches.on_state:
            raise ValueError(
                "g may jump with the state, and Stratonovich's integral is then not defined. Write "
                "a kink with np.maximum or abs, smooth a jump, or state the equation in Itô's "
                f"calculus.{defined_at(self.g)}"
            )
        is_additive = graph is not None and not _reads(graph, graph.inputs[len(theta)])
        commutes = is_additive or shape in ((), (1,))
        pattern = None
        if graph and self.noise == "diagonal":
            pattern = jacobian_pattern(graph, len(theta), known_contents(theta))
        if pattern is not None:
            rows, columns = pattern.nonzero()  # the two parts of a complex number share a noise
            commutes = bool(np.all(rows % u0.size == columns % u0.size))
        return NoiseForm(shape, is_general, self.is_ito, is_additive, commutes)


def _reads(graph: Graph, source: Var) -> bool:
    """Whether the result depends on an input, even if only in its value."""
    reached = {id(source)}
    for op in graph.ops:
        if not reached.isdisjoint(map(id, op.args)):
            reached.update(map(id, op.outs))
    return id(graph.outputs[0]) in reached


def diffusion(
    noise: str,
    shape: Shape,
    tree: StateTree | None,
    like_state: Callable[[object], Tracer],
    g: object,
) -> Tracer:
    """What `g` returned, as the loop wants it. `like_state` checks and converts one column."""
    if tree is None:
        leaves, shapes, structure = [lift(g)], [shape], None
    else:
        structure, shapes = tree.structure, list(tree.shapes)
        try:
            leaves = [lift(0.0 if x is None else x) for x in trees.leaves_like(structure, g)]
        except ValueError:
            return like_state(g)  # which names the difference
    if noise != "general":  # one number may stand for all components
        spread = [x if x.shape else tnp.broadcast_to(x, own) for x, own in zip(leaves, shapes)]
        return like_state(trees.unflatten(structure, spread))
    count = leaves[0].shape[-1:]
    if not count or not count[0] or any(x.shape != own + count for x, own in zip(leaves, shapes)):
        found, wanted = (", ".join(map(str, x)) for x in ([x.shape for x in leaves], shapes))
        raise ValueError(
            f'With noise="general", g must return the state\'s shape, {wanted}, and then an axis '
            f"of noises, but returned {found}."
        )
    if tree is None:
        return like_state(leaves[0])
    columns = [trees.unflatten(structure, [x[..., k] for x in leaves]) for k in range(count[0])]
    return tnp.stack(list(map(like_state, columns)), axis=-1)
