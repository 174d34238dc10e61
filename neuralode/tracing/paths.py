"""Tracing only the paths through a function that it has been seen to take.

A path is the list of answers to what Python asks of traced values: the truth of a test, or an
integer. The graph merges the known paths, and also tells whether its arguments lie on one. Where
they do not, compiled code stops and reports them, and the next tracing learns their path.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, ParamSpec, TypeVar, cast

import numpy as np

from neuralode.errors import NewPath, TraceError
from neuralode.tracing import tnp
from neuralode.tracing.adapting import adapt
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.branching import Traced
from neuralode.tracing.decisions import Explorer
from neuralode.tracing.ir import BOOL, Concrete, Type, Value, Var
from neuralode.tracing.packing import Layout, pack, unpack
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, concrete, current, interpret, running_in

MOST_PATHS = 32
_Script = tuple[int, ...]
P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class Paths:
    """What is known of one function. Any script is safe, since its answers are tested."""

    scripts: list[_Script] = field(default_factory=list)
    version: int = 0
    missed: Sequence[Concrete] | None = None  # the inputs of this version's graph, off its paths
    jumps: bool = False  # whether the function has been seen to

    def note_jump(self) -> None:
        self.jumps = True
        raise NewPath

    @property
    def is_full(self) -> bool:
        return len(self.scripts) > MOST_PATHS

    def add(self, script: _Script) -> None:
        self.scripts = sorted({script, *(x for x in self.scripts if x != script[: len(x)])})
        self.version, self.missed = self.version + 1, None


@functools.lru_cache(maxsize=1024)
def paths_of(name: str) -> Paths:
    return Paths()


@dataclass(frozen=True)
class Missed:
    """Notes the inputs for which a graph had no path, and raises. It can stand in a graph."""

    name: str
    version: int

    def __call__(self, *inputs: Concrete) -> None:
        self.note(inputs)
        raise NewPath(self, inputs)

    def note(self, inputs: Sequence[Concrete]) -> None:
        if (paths := paths_of(self.name)).version == self.version:
            paths.missed = inputs


def again_after_new_paths(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, called until it meets no new path. Compiled code around it does that instead."""

    @functools.wraps(function)
    def repeated(*args: P.args, **kwargs: P.kwargs) -> R:
        tries = 0
        while True:
            try:
                return function(*args, **kwargs)
            except NewPath as error:
                if current().staging or (tries := tries + 1) > 4 * MOST_PATHS:
                    raise
                if error.args:
                    Missed.note(*error.args)  # it may come from a worker in another process

    return repeated


class _NoAnswer(BaseException):
    """Ends a path where its script does. No `except Exception` of the user's catches it."""


class _Path(NamedTuple):
    script: _Script
    questions: list[Var]
    result: Tracer | None  # None if the script ends too soon


class _Follower(Explorer):
    """Answers from a script, and beyond it from any `values` of the graph's inputs."""

    answers_integers = True
    values: dict[Var, Concrete | None] | None = None

    def follow(self, run: Callable[[], Tracer], script: _Script) -> _Path:
        self.restart([])
        self.answers, self.questions = list(script), list[Var]()
        try:
            result: Tracer | None = Tracer(run().value)
        except _NoAnswer:
            result = None
        return _Path(tuple(self.answers[: len(self.questions)]), self.questions, result)

    def bookmark(self) -> Callable[[], None]:
        rewind, asked = super().bookmark(), len(self.questions)

        def both() -> None:
            rewind()
            del self.questions[asked:]

        return both

    def decide(self, condition: Var) -> bool:
        return bool(self.integer(condition))

    def integer(self, question: Var) -> int:
        if question in self.questions:
            return self.answers[self.questions.index(question)]
        self.questions.append(question)
        if len(self.questions) > len(self.answers):
            self.answers.append(self._evaluated(question))
        answer = self.answers[len(self.questions) - 1]
        if question.dtype == BOOL:
            self.decisions.append((question, bool(answer)))
        else:
            with running_in(self):
                self.decisions.append((cast(Var, (Tracer(question) == answer).value), True))
        return answer

    def _evaluated(self, question: Var) -> int:
        if self.values is None:
            raise _NoAnswer
        graph, _ = self.finish([question])
        known = {x: concrete(value) for x, value in self.origins.items()} | self.values
        given = [value for x in graph.inputs if (value := known.get(x)) is not None]
        if len(given) < len(graph.inputs):
            raise _NoAnswer
        with running_in(ROOT), np.errstate(all="ignore"):
            return int(Tracer(interpret(graph, given)[0]))


def _merged(paths: Sequence[_Path], blank: Tracer, depth: int = 0) -> tuple[Tracer, Tracer]:
    """The result on the paths that agree up to `depth`, and whether the inputs lie on one."""
    if not paths:
        return blank, lift(False)
    if len(first := paths[0].questions) <= depth:
        return blank if paths[0].result is None else paths[0].result, lift(True)
    question = Tracer(first[depth])
    answered = sorted((x for x in paths if len(x.script) > depth), key=lambda x: x.script)
    # What a question is made from stays in the graph, so that a report brings its values.
    result, is_known = blank, question != question
    for k, (answer, group) in enumerate(groupby(answered, lambda x: x.script[depth])):
        own, is_own_known = _merged(list(group), blank, depth + 1)
        holds = question == (bool(answer) if question.dtype == BOOL else answer)
        result = tnp.where(holds, own, result) if k else own
        is_known = tnp.where(holds, is_own_known, is_known)
    return result, is_known


def trace_paths(
    function: Callable[..., Tracer],
    layout: Layout,
    types: Sequence[Type],
    hoist: bool,
    examples: Sequence[Value],
    paths: Paths,
    start: Sequence[Value],
) -> Traced:
    """Like `trace_function`, for a result like the first argument, and then whether it is known.

    The first path is that of the arguments at the `start`.
    """
    function = adapt(function)

    def replayed(trace: _Follower) -> tuple[Traced, Callable[[], Tracer]]:
        inputs = [trace.new_input(t) for t in types]
        trace.origins.update(zip(inputs, examples))

        def run() -> Tracer:
            return function(*unpack(layout, inputs))

        found = []
        for script in paths.scripts:
            try:
                found.append(trace.follow(run, script))
            except TraceError:
                raise
            except (
                Exception
            ):  # another function of this name took it; it is learnt again if need be
                continue
        blank = Tracer(arrays.full(types[0].shape, 0, types[0].dtype))
        values, result = pack(_merged(found, blank))
        return Traced(*trace.finish(values), result), run

    if paths.missed is not None or not paths.scripts:
        with silenced(), _Follower(hoist) as trace:
            (graph, _, _), run = replayed(trace)
            trace.values = dict(zip(trace.inputs, map(concrete, start)))
            given, paths.missed = paths.missed or (), None
            if [x.shape for x in given] == [x.shape for x in graph.inputs]:
                trace.values = dict(zip(graph.inputs, given))
            paths.add(trace.follow(run, ()).script)
    with _Follower(hoist) as trace:
        return replayed(trace)[0]
