"""Writing a loop that one thread runs, with its reduction, as its plan shapes it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import gcd, prod

from neuralode.compiler.codegen.expressions import Expressions, Point, Text, identity
from neuralode.compiler.codegen.nest_plans import UNROLLED_WORK, AxisPart, NestPlan, without
from neuralode.compiler.loops.elements import REDUCED, Load, Reduce
from neuralode.compiler.loops.ir import Loop
from neuralode.tracing.ir import BOOL, INT32

GUARDED_WORK = 2**7  # from here on, worth a second copy of a guarded product
SHORT_LOOP = 48  # nodes in all its turns
LONG_ROW = 64  # elements of a stack's row, from which it is worth fetching ahead
RUN_LENGTH = 256  # longer sums are added in runs, which keeps rounding errors small
Share = tuple[str, int]  # C for the number of a task, and how many tasks there are


class Nest(NestPlan):
    """For a thread of any serial team."""

    @contextmanager
    def _turns(
        self, stretch: AxisPart, share: Share | None = None, is_short: bool = False
    ) -> Iterator[tuple[str, int]]:
        """The loop over a stretch; with a `share` (task, tasks), over that task's turns."""
        start, turns, step = stretch.start, stretch.turns, stretch.points * stretch.width
        if turns == 1:
            with self.code.block(f"if ({share[0]} == {share[1] - 1})" if share else ""):
                yield "", start
            return
        first, last = str(start), str(start + turns * step)
        if share:
            first, last = (
                f"{start} + (i32)((i64)({share[0]} + {k}) * {turns} / {share[1]}) * {step}"
                for k in (0, 1)
            )
        if self.unrolled:
            self.code.line("#pragma unroll")
        elif is_short and not share:
            self.code.line(f"#pragma GCC unroll {turns}")
        i = self.code.name("j")
        with self.code.block(f"for (INDEX {i} = {first}; {i} < {last}; {i} += {step})"):
            yield i, 0

    def _is_short(self, axis: int, stretch: AxisPart) -> bool:
        """Whether this is an inner loop that would spend much of its time on turning."""
        if self.writer.team.on_gpu or self.reduction or self.tiles or self.order[1:][-1:] != [axis]:
            return False
        return stretch.turns * sum(store.value.weight for store in self.loop.stores) <= SHORT_LOOP

    def write(self, share: Share | None = None) -> None:
        with self.code.block():
            self._write(self.order, [Point()], share)
        self.code.forget()

    def write_row(self, row: str) -> None:
        """Write the part of the loop in which the first axis is at `row`."""
        with self.code.block():
            self._write(self.order, [Point({0: (row, 0)})], None)

    def _write(self, axes: Sequence[int], points: list[Point], share: Share | None) -> None:
        if not axes:
            if self.reduction:
                self.reduce(points)
            # A CPU runs ahead by itself, and has no registers to spare.
            together = self.writer.team.on_gpu or self.overlapped
            for group in [points] if together else [[point] for point in points]:
                self.writer.store_all(self.loop, group)
            self._fetch_ahead(points)
            return
        axis, inner_share = axes[0], None
        if share and len(axes) > 1:
            share, inner_share = _divided(share, max(x.turns for x in self.stretches(axis)))
        for stretch in self.stretches(axis):
            with self._turns(stretch, share, self._is_short(axis, stretch)) as (variable, start):
                inner = [
                    point.moved({axis: (variable, start + k * stretch.width)})
                    for point in points
                    for k in range(stretch.points)
                ]
                for point in inner if axis == self.vector_axis else ():
                    point.vector_axis, point.count = axis, stretch.width
                self._write(axes[1:], inner, inner_share)

    def _fetch_ahead(self, points: list[Point]) -> None:
        """A reverse pass reads stacks backward, in runs too short for the processor to foresee."""
        if self.writer.team.kind != "vector":
            return
        outside = (
            x for store in self.loop.stores for x in without(store.value, self.reduction).loads()
        )
        for load in {x.signature: x for x in outside if x.buffer.row >= LONG_ROW}.values():
            for address in dict.fromkeys(self.writer.address(load, point) for point in points):
                self.code.line(f"__builtin_prefetch({address} - {load.buffer.row}, 0, 2);")

    def reduce(self, points: list[Point]) -> None:
        """Set `reduced` at each point.

        A guard changes only a sum that would be NaN, so a dear one is applied only then.
        """
        reduction, writer = self.reduction, self.writer
        assert reduction is not None
        plain = reduction.unguarded if self._guard_is_dear(reduction) else None
        totals = self._totals(plain or reduction, points)
        if plain:
            totals = list(map(writer.changeable, totals))
            with self.code.block(f"if (__builtin_expect({self._has_nan(totals, points)}, 0))"):
                for total, guarded in zip(totals, self._totals(reduction, points)):
                    self.code.line(f"{total.code} = {guarded.code};")
        for point, total in zip(points, totals):
            point.reduced = total

    def _guard_is_dear(self, reduction: Reduce) -> bool:
        """Whether this is a long sum of two loads, on a processor without masked arithmetic."""
        long = prod(reduction.extents) >= 8 and self.loop.work >= GUARDED_WORK
        unmasked = 0 < self.writer.vectors.register_bytes < 64 and reduction.body.weight == 3
        return long and unmasked

    def _has_nan(self, totals: list[Text], points: list[Point]) -> str:
        """C for whether any total is NaN. Idle lanes and padding may hold anything."""
        writer, axis, tests = self.writer, self.vector_axis, []
        is_padded = axis is not None and self.loop.shape[axis] % self.lanes > 0
        groups = defaultdict(list)
        for total, point in zip(totals, points):
            groups[point.axes[axis] if is_padded and axis is not None else None].append(total)
        for place, terms in groups.items():
            while len(terms) > 1:
                terms = [*terms[2:], writer.operation("add", terms[:2], terms[0].dtype)]
            wrong = writer.operation("not_equal", terms * 2, BOOL)
            if writer.team.kind == "lanes" and wrong.vector:
                wrong = writer.operation("logical_and", [wrong, writer.mask], BOOL)
            tests.append(f"{writer.vectors.bits()}({wrong.code})" if wrong.vector else wrong.code)
            if place is not None and axis is not None:
                left = f"{self.loop.shape[axis] - place[1]} - {place[0] or 0}"
                tests[-1] += f" & ({left} < {self.lanes} ? (1 << ({left})) - 1 : -1)"
        return " | ".join(tests)

    def _totals(self, reduction: Reduce, points: list[Point]) -> list[Text]:
        if self.summed_axis is None:
            vector = self.vector_axis is not None or reduction.varying
            return self._accumulate(reduction, points, vector)
        groups = [self._lanes_of(point) for point in points]
        totals = iter(self._accumulate(reduction, [p for group in groups for p in group], True))
        return [
            self._across_lanes([next(totals) for _ in group], point.count > 0)
            for point, group in zip(points, groups)
        ]

    def _lanes_of(self, point: Point) -> list[Point]:
        if point.vector_axis is None:
            return [point]
        variable, start = point.axes[point.vector_axis]
        return [point.moved({point.vector_axis: (variable, start + k)}) for k in range(point.count)]

    def _across_lanes(self, totals: list[Text], as_vector: bool) -> Text:
        """The vector whose lane k combines all lanes of `totals[k]`."""
        assert self.reduction is not None
        vectors, dtype = self.writer.vectors, self.reduction.dtype
        names = [x.code for x in totals]
        for level in range(self.lanes.bit_length() - 1):
            pairs = vectors.pairs(self.reduction.kind, dtype, level)
            names = [
                self.code.temporary(vectors.type(dtype), f"{pairs}({a}, {b})")
                for a, b in zip(names[::2], [*names[1::2], names[-1]])
            ]
        return (
            Text(names[0], dtype, True)
            if as_vector
            else Text(vectors.first(dtype, names[0]), dtype)
        )

    def _accumulate(self, reduction: Reduce, points: list[Point], vector: bool) -> list[Text]:
        writer = self.writer
        start = writer.widened(writer.value(identity(reduction), Point()), vector)
        axes = [REDUCED + k for k, n in enumerate(reduction.extents) if n > 1]
        axes.sort(key=lambda axis: axis == self.summed_axis)

        order, held = self._order_of_terms(points), self._shared_loads(reduction, points)

        def new_totals() -> list[Text]:
            type = writer.type(start.dtype, vector)
            return [start._replace(code=self.code.variable(type, start.code)) for _ in points]

        def in_own_totals(totals: list[Text], add_terms: Callable[[list[Text]], None]) -> None:
            inner = new_totals()
            add_terms(inner)
            for total, part in zip(totals, inner):
                both = writer.operation_text(reduction.kind, [total, part], total.dtype)
                self.code.line(f"{total.code} = {both.code};")

        def descend(
            depth: int, at: dict[int, tuple[str, int]], count: int, totals: list[Text]
        ) -> None:
            if depth == len(axes):
                writer.held = held
                for k in order:
                    self._add_term(reduction, totals[k], points[k].moved(at), count, start)
                writer.held = []
                return
            axis = axes[depth]
            below = prod(reduction.extents[k - REDUCED] for k in axes[depth + 1 :])
            width = self.lanes if axis == self.summed_axis else 1
            turns, ragged = divmod(reduction.extents[axis - REDUCED], width)
            length = max(RUN_LENGTH // below, 1)
            runs, rest = divmod(turns, length) if turns * below > 4 * RUN_LENGTH else (0, turns)

            def run(base: tuple[str, int], stretch: AxisPart, into: list[Text]) -> None:
                with self._turns(stretch) as (variable, offset):
                    names = " + ".join(filter(None, (base[0], variable)))
                    here = {axis: (f"({names})" if names else "", base[1] + offset)}
                    descend(depth + 1, at | here, stretch.width, into)

            if runs:
                with self._turns(AxisPart(0, runs, length, width)) as base:
                    in_own_totals(
                        totals, lambda into: run(base, AxisPart(0, length, 1, width), into)
                    )
            if rest:
                run(("", 0), AxisPart(runs * length * width, rest, 1, width), totals)
            if ragged:
                run(("", 0), AxisPart(turns * width, 1, 1, ragged), totals)

        totals = new_totals()
        descend(0, {}, 1, totals)
        return totals

    def _shared_loads(self, reduction: Reduce, points: list[Point]) -> list[Load]:
        """The factors of a product whose every element serves several points of a tile."""
        if self.writer.team.kind != "vector":
            return []
        tiled = [axis for axis in self.order if points[0].axes[axis] != points[-1].axes[axis]]
        loads = (x for x in reduction.body.children if isinstance(x, Load))
        return [x for x in loads if not all(map(x.stride, tiled))]

    def _order_of_terms(self, points: list[Point]) -> list[int]:
        """A tile's longer side goes outermost: registers then hold only the shorter's factors."""
        if self.writer.team.on_gpu:
            return list(range(len(points)))
        sides = sorted(self.order, key=lambda axis: -len({point.axes[axis] for point in points}))
        return sorted(range(len(points)), key=lambda k: [points[k].axes[a][1] for a in sides])

    def _add_term(
        self, reduction: Reduce, total: Text, point: Point, count: int, neutral: Text
    ) -> None:
        writer = self.writer
        if self.summed_axis is not None:
            point.vector_axis, point.count = self.summed_axis, count
        if self.summed_axis is None or count == self.lanes:
            new = writer.combined(reduction.kind, total, reduction.body, point)
        else:
            lanes = Text(writer.vectors.lane_numbers(), INT32, True)
            inside = writer.operation("less", [lanes, Text(str(count), INT32)], BOOL)
            new = writer.combined(reduction.kind, total, reduction.body, point, inside, neutral)
        self.code.line(f"{total.code} = {new.code};")


def _divided(share: Share, turns: int) -> tuple[Share, Share | None]:
    """The shares of an axis and of those inside it, if its own turns would leave threads idle."""
    task, tasks = share
    if 2 * turns > tasks:
        return share, None
    outer = gcd(turns, tasks)
    inner = tasks // outer
    return (f"({task} / {inner})", outer), (f"({task} % {inner})", inner)


def reduced_value(writer: Expressions, reduction: Reduce) -> Point:
    """The point at which a reduction to one scalar is known."""
    point = Point()
    nest = Nest(writer, Loop((), []), reduction)
    nest.unrolled = nest.unrolled and prod(reduction.extents) <= UNROLLED_WORK
    nest.reduce([point])
    return point
