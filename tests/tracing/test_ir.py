"""The IR's printer and checker, and trees."""

import collections
import dataclasses

import numpy as np
import pytest
from staging import trace

import neuralode as node
from neuralode.tracing import ir, trees

X = np.arange(3.0)


def example():
    return trace(lambda x: np.sum(np.sin(x) * np.sin(x)), X).graph


def test_the_printer_shows_each_operation_once():
    graph = trace(lambda x: (np.cos(x), np.sin(x) * np.sin(x))[1], X).graph
    assert str(graph).splitlines() == [
        "graph(v0:f64[3]):",
        "  v1:f64[3] = sin(v0)",
        "  v2:f64[3] = multiply(v1, v1)",
        "  return v2",
    ]


def test_hoisted_numbers_leave_the_graph_alone_but_small_exponents_are_built_in():
    def graph(scale, exponent):
        return trace(lambda x: scale * x**exponent, X, hoist=True).graph

    assert graph(2.0, 1.5) == graph(3.0, 2.5)
    assert graph(2.0, 2) == graph(3.0, 2.0) != graph(2.0, 3)
    assert "power" not in str(graph(2.0, 3))


def reorder(graph):
    graph.ops.reverse()


def repeat(graph):
    graph.ops.append(graph.ops[-1])


def retype(graph):
    graph.ops[-1].outs[0].type = ir.Type((2,), ir.FLOAT64)


def mix_dtypes(graph):
    graph.ops[1].args = (graph.ops[1].args[0], np.float32(1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (reorder, "not defined before"),
        (repeat, "second time"),
        (retype, "gives"),
        (mix_dtypes, "multiply is not defined"),
    ],
)
def test_the_checker_finds_damage(damage, message):
    graph = example()
    ir.check(graph)
    damage(graph)
    with pytest.raises(TypeError, match=message):
        ir.check(graph)


def test_a_tracer_that_outlives_its_trace_is_refused():
    kept = []
    trace(lambda x: kept.append(x), X)
    with pytest.raises(node.TraceError, match="after the function"):
        kept[0] + 1


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Box:
    contents: object


TREE = {"b": [1, Point(2, None)], "a": Box((3, 4))}


def test_trees_round_trip_in_sorted_order():
    leaves, structure = trees.flatten(TREE)
    assert leaves == [3, 4, 1, 2]
    assert trees.unflatten(structure, leaves) == TREE
    assert trees.paths(structure) == [
        "['a'].contents[0]",
        "['a'].contents[1]",
        "['b'][0]",
        "['b'][1].x",
    ]


def test_trees_are_matched_leaf_by_leaf():
    structure = trees.flatten(TREE)[1]
    assert trees.leaves_like(structure, {"a": None, "b": [5, (6, None)]}) == [None, None, 5, 6]
    with pytest.raises(ValueError, match="differ in structure"):
        trees.leaves_like(structure, {"a": None})
