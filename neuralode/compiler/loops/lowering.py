"""Lowering a whole graph: its order of operations, refs, loops, branches, calls and maps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, zip_longest
from typing import Any, cast

from neuralode.compiler.loops import ir
from neuralode.compiler.loops.arrays import Array, ArrayBuilder, clamp, dense_strides, integer, view
from neuralode.compiler.loops.elements import CAPACITY, Apply, Expr, Load, Number, Scalar
from neuralode.compiler.loops.ir import Assign, Function
from neuralode.compiler.loops.teams import Team, member_team, round_up
from neuralode.tracing.ir import BOOL, GROWING, INT32, Constant, Graph, Op, Shape, Type, Value, Var
from neuralode.tracing.primitives.control import CALL
from neuralode.tracing.primitives.refs import REF_WRITE

CPU_TASKS = 64  # pieces of a map: enough to balance threads, few enough to sum quickly
GPU_WORKERS = 2**16
SMALL_ARRAY = 2**12
MAX_PARTIAL_SUMS = 2**26


@dataclass
class Shared:
    """What the builders of one program have in common."""

    inputs: int
    names: Iterator[int] = field(default_factory=count)
    functions: dict[Any, Function] = field(default_factory=dict)
    constants: dict[Constant, int] = field(default_factory=dict)


def lower(graph: Graph, team: Team, reported: int, kind: type["Builder"]) -> ir.Program:
    """The loop program of a graph that `passes.prepare` has made.

    The `reported` outputs after the first are written only if that is true.
    """
    shared, main = Shared(len(graph.inputs)), Function("main", team)
    builder = kind(team, main.body, shared)
    inputs = [builder.array(builder.io(k, t), t.shape) for k, t in enumerate(graph.input_types)]
    results = builder.run(graph, inputs)
    first, stacks, rarely = len(inputs) + len(shared.constants), {}, builder.nested([])
    for position, (result, type) in enumerate(zip(results, graph.output_types)):
        if type.ref:
            assert isinstance(result.expr, Load)
            stacks[position] = result.expr
        else:
            owner = rarely if 0 < position <= reported else builder
            owner.store(builder.io(first + position, type), result)
    if reported:
        main.body.append(ir.If(Apply("cast", [results[0].expr], BOOL), rarely.block, []))
    constants = [constant.array for constant in shared.constants]
    return ir.Program(main, list(shared.functions.values()), constants, stacks)


def _inputs_of(op: Op) -> Iterator[tuple[Any, Graph, Var]]:
    """Each operand that a structural operation hands to a graph, with the input it becomes."""
    operands = iter(op.args[op.primitive.name == "cond" :])
    for graph in op.subgraphs():
        for var in graph.inputs:
            yield next(operands), graph, var


@lru_cache(maxsize=1024)
def _ref_use(graph: Graph, position: int) -> tuple[int, bool]:
    return _use_of(graph.ops, graph.inputs[position])


def _use_of(ops: Sequence[Op], ref: Value) -> tuple[int, bool]:
    """The most indices that `ops` put on a ref, and whether they change it."""
    depth, changed = 0, False
    for op in ops:
        if op.primitive.structural and any(arg is ref for arg in op.args):
            name = op.primitive.name
            if name in ("ref_read", "ref_write", "ref_add"):
                depth = max(depth, len(op.args) - (1 if name == "ref_read" else 2))
                changed |= name != "ref_read"
            for operand, graph, var in _inputs_of(op):
                if operand is ref:
                    inner = _ref_use(graph, graph.inputs.index(var))
                    depth, changed = max(depth, inner[0]), changed or inner[1]
    return depth, changed


def _sole_writes(graph: Graph) -> dict[Value, Op]:
    """By the value written, each write to a stack that nothing else in the graph touches."""
    uses: Counter[Value] = Counter(x for op in graph.ops for x in op.args if type(x) is Var)
    return {
        op.args[1]: op
        for op in graph.ops
        if op.primitive is REF_WRITE and op.args[0].shape[:1] == (GROWING,)
        if uses[op.args[0]] == 1 and type(op.args[1]) is Var
    }


def _countdown(body: Graph) -> int | None:
    """The place in a loop's state of a count that each turn lowers by one, until it is zero."""
    made = {op.outs[0]: (op.primitive.name, *op.args) for op in body.ops if op.outs}
    pairs = zip(body.inputs[-len(body.outputs) :], body.outputs)
    for k, (before, after) in enumerate(pairs):
        if type(after) is Var and after.type == Type((), INT32):
            lowers = made.get(after) == ("subtract", before, 1)
            if lowers and made.get(cast(Var, body.outputs[0])) == ("less", 0, after):
                return k
    return None


class Builder(ArrayBuilder):
    def __init__(self, team: Team, block: ir.Block, shared: Shared) -> None:
        super().__init__(team, block, shared.names)
        self.shared = shared
        self._numbered: dict[tuple[Expr, int, bool], Expr] = {}  # all stacks share a row's number
        self.diverges = team.kind == "lanes"  # then whatever can change is kept for each lane

    def nested(self, block: ir.Block, team: Team | None = None) -> "Builder":
        return Builder(team or self.team, block, self.shared)

    def io(self, position: int, type: Type) -> Load:
        buffer = self.new_buffer(type.dtype, type.size, "io", False)
        buffer.offset = position
        return view(buffer, dense_strides(type.shape))

    def run(self, graph: Graph, args: Sequence[Array]) -> list[Array]:
        values = dict(zip(graph.inputs, args, strict=True))
        uses = Counter(x for op in graph.ops for x in {x for x in op.args if type(x) is Var})
        uses.update(x for x in graph.outputs if type(x) is Var)

        def look_up(operands: Sequence[Any]) -> list[Array]:
            return [values[x] if type(x) is Var else Array(Number(x), ()) for x in operands]

        for var in graph.inputs:
            if uses[var] > 1 and not var.type.ref:
                values[var] = self.stored(values[var])
        writes, done = _sole_writes(graph), set[Op]()
        for position, op in enumerate(graph.ops):
            operands = look_up(op.args)
            if op.primitive.name in ("while", "map"):  # later operations share the prepared copies
                operands = self._pin_shared(op, operands)
                values.update((x, new) for x, new in zip(op.args, operands) if type(x) is Var)
            if op.primitive is CALL:
                rows = [self._row_for(writes.get(out), values) for out in op.outs]
                done.update(writes[out] for out, row in zip(op.outs, rows) if row)
                results = self._call(operands, op.params["graph"], rows)
            else:
                results = [] if op in done else self._lower(op, operands, graph.ops, position)
            for out, result in zip(op.outs, results):
                reused = uses[out] > 1 and not out.type.ref and not _is_comparison(result.expr)
                values[out] = self.shared_by(result, out, graph) if reused else result
        return look_up(graph.outputs)

    def _row_for(self, write: Op | None, values: dict[Var, Array]) -> Load | None:
        """The row of a stack where a call's result will go, if it can be put there at once."""
        if write is None or self.team.kind != "vector":
            return None
        ref, _, *index = (values.get(x) if type(x) is Var else None for x in write.args)
        if ref is None or len(index) != 1 or index[0] is None:
            return None
        row, shape = self._element(ref, [index[0]], True), ref.shape[1:]
        strides, size, room = self.team.layout(shape)
        is_alike = row.strides == view(row.buffer, strides).strides and row.room == room
        return row if is_alike and size > 1 else None

    def shared_by(self, x: Array, var: Var, graph: Graph) -> Array:
        """`x`, ready for the several operations of `graph` that read it as `var`."""
        return self.stored(x)

    def _lower(self, op: Op, args: list[Array], ops: list[Op], position: int) -> list[Array]:
        name = op.primitive.name
        if op.primitive.elementwise:
            return [self.elementwise(name, args, op.outs[0].type)]
        if name == "new_ref":
            return [self._new_ref(_use_of(ops[position:], op.outs[0])[0], **op.params)]
        if name == "ref_read":
            x = self.array(self._element(args[0], args[1:], False), op.outs[0].shape)
            changes = x.size > 1 and _use_of(ops[position:], op.args[0])[1]
            return [self.copied(x) if changes else x]
        if name in ("ref_write", "ref_add"):
            target = self._element(args[0], args[2:], True)
            self.store(target, args[1], add=name == "ref_add", masked=True)
            return []
        if op.primitive.multiple:
            return getattr(self, f"_{name}")(args, **op.params)
        return [getattr(self, name)(*args, **op.params)]

    def constant(self, data: Constant) -> Array:
        number = self.shared.constants.setdefault(data, len(self.shared.constants))
        type = Type(data.array.shape, data.array.dtype)
        return self.array(self.io(self.shared.inputs + number, type), type.shape)

    def _new_ref(self, depth: int, type: Type, fill: float) -> Array:
        if type.shape[:1] == (GROWING,):
            stack = self.allocate(type.shape, type.dtype, self.diverges, "heap", max(depth, 1))
            return Array(stack, type.shape)
        ref = self.allocate(type.shape, type.dtype, self.diverges, leading=depth)
        self.store(ref, Array(Number(type.dtype.type(fill)), type.shape))
        return Array(ref, type.shape)

    def _element(self, ref: Array, index: Sequence[Array], writing: bool) -> Load:
        assert isinstance(ref.expr, Load)
        rows = []
        for x, extent in zip(index, ref.shape):
            if (key := (x.expr, extent, writing)) in self._numbered:
                row = self._numbered[key]
            elif extent != GROWING:
                row = clamp(x.expr, integer(max(extent - 1, 0)))
            elif writing:
                row = Apply("reserve", [clamp(x.expr, integer(2**31 - 2))], INT32)
            else:
                row = clamp(x.expr, Apply("subtract", [CAPACITY, integer(1)], INT32))
            rows.append(self._numbered.setdefault(key, self.scalar(row)))
        return ref.expr.rows(rows, len(ref.shape))

    def ref_holds(self, ref: Array, rows: Array) -> Array:
        room = Apply("cast", [CAPACITY], rows.expr.dtype)
        return self.array(Apply("less_equal", [rows.expr, room], BOOL), ())

    def _is_pinned(self, x: Array) -> bool:
        """Whether a function can take `x` as it lies, without being compiled again for it."""
        if x.size <= 1:
            return True
        if not isinstance(x.expr, Load) or not self.is_free(x):
            return False
        buffer, team = x.expr.buffer, self.team
        if any(index.varying for index in x.expr.children):
            return False
        if buffer.team != team and buffer.space != "io" and not x.expr.children:
            return True
        # Vectors may read past an array's end, and a GPU block works best from shared memory.
        if buffer.space == "io" and team.kind == "vector":
            return False
        if buffer.space in ("io", "heap") and team.cooperates and buffer.size <= SMALL_ARRAY:
            return False
        return x.expr.strides == view(buffer, team.layout(x.shape)[0]).strides

    def _pinned(self, x: Array) -> Array:
        return x if self._is_pinned(x) else self.copied(x)

    def _pin_shared(self, op: Op, args: list[Array]) -> list[Array]:
        """Prepare once, outside, what every turn of a loop or member of a map will read."""
        fixed = op.params.get("shared", len(args) - len(op.outs))
        pinned = {
            var: x if var.type.ref else self._pinned(x)
            for var, x in dict(zip(op.args[:fixed], args)).items()
            if type(var) is Var
        }
        return [pinned.get(var, x) if type(var) is Var else x for var, x in zip(op.args, args)]

    def _variable(self, type: Type, first: Array | None = None) -> Array:
        """A place that branches or turns of a loop assign to."""
        if type.size <= 1:
            target = self.new_scalar(type.dtype, self.diverges)
            self.block.append(Assign(target, first.expr if first else Number(type.dtype.type(0))))
            return Array(target, type.shape)
        place = self.allocate(type.shape, type.dtype, self.diverges)
        if first is not None:
            self.store(place, first)
        return Array(place, type.shape)

    def _assign(self, variables: Sequence[Array], values: Sequence[Array]) -> None:
        """Assign all at once: no value sees another's variable already changed."""
        pairs = [(v.expr, x) for v, x in zip(variables, values) if v.expr is not x.expr]
        changing = {t.buffer if isinstance(t, Load) else t for t, _ in pairs}
        ready = []
        for target, x in pairs:
            if isinstance(target, Load):
                loads = [node for node in x.expr.walk() if isinstance(node, Load)]
                if any(n.buffer in changing and n.signature != target.signature for n in loads):
                    x = self.copied(x)
            elif x.expr in changing:
                x = Array(self.scalar(Apply("cast", [x.expr], x.expr.dtype)), x.shape)
            ready.append((target, x))
        for target, x in ready:
            if isinstance(target, Load):
                self.store(target, x, masked=True)
        self.block += [Assign(t, x.expr, new=False) for t, x in ready if isinstance(t, Scalar)]

    def _while(self, args: list[Array], body: Graph) -> list[Array]:
        split = len(args) - len(body.outputs)
        state = [self._variable(t, x) for t, x in zip(body.output_types, args[split:])]
        inner, seen, pace = self.nested([]), list(state), None
        if self.diverges and (k := _countdown(body)) is not None:
            pace = cast(Scalar, state[k].expr), self.new_scalar(INT32, False)
            seen[k] = Array(pace[1], ())
        inner._assign(state, inner.run(body, args[:split] + seen))
        self.block.append(ir.While(state[0].expr, inner.block, pace))
        return state

    def _cond(self, args: list[Array], then: Graph, otherwise: Graph) -> list[Array]:
        results = [self._variable(type) for type in then.output_types]
        split, blocks = 1 + len(then.inputs), []
        for graph, operands in ((then, args[1:split]), (otherwise, args[split:])):
            inner = self.nested([])
            inner._assign(results, inner.run(graph, operands))
            blocks.append(inner.block)
        self.block.append(ir.If(args[0].expr, *blocks))
        return results

    def _call(
        self, args: list[Array], graph: Graph, places: Sequence[Load | None] = ()
    ) -> list[Array]:
        types = graph.input_types
        args = [x if t.ref else self._pinned(x) for x, t in zip(args, types)]
        forms = tuple(
            (x.expr.varying, x.expr.strides, x.expr.room if t.ref else None, x.expr.buffer.team)
            if isinstance(x.expr, Load)
            else (self.diverges,)
            for x, t in zip(args, types)
        )
        key = graph, self.team, forms
        if key not in self.shared.functions:
            function = self._define(graph, forms)
            self.shared.functions[key] = function
        results = [
            Array(place or self.allocate(t.shape, t.dtype, self.diverges), t.shape)
            if t.size > 1
            else Array(self.new_scalar(t.dtype, self.diverges), t.shape)
            for t, place in zip_longest(graph.output_types, places)
        ]
        arrays = [x.expr for x in results if isinstance(x.expr, Load)]
        refs = [x.expr for x, t in zip(args, types) if t.ref and isinstance(x.expr, Load)]
        scalars = [x.expr for x in results if isinstance(x.expr, Scalar)]
        operands = [x.expr for x in args] + arrays
        self.block.append(ir.Call(self.shared.functions[key], operands, refs + arrays, scalars))
        return results

    def _define(self, graph: Graph, forms: Sequence[tuple[Any, ...]]) -> Function:
        function = Function(f"function{next(self.names)}", self.team)
        inner, inputs = self.nested(function.body), []
        for type, (varying, *layout) in zip(graph.input_types, forms):
            expr: Expr
            if layout:
                buffer = self.new_buffer(type.dtype, 0, "parameter", varying)
                expr, buffer.team = Load(buffer, 0, layout[0], room=layout[1]), layout[2]
                function.parameters.append(buffer)
            else:
                expr = self.new_scalar(type.dtype, varying)
                function.parameters.append(expr)
            inputs.append(Array(expr, type.shape))
        for x in inner.run(graph, inputs):
            if x.size > 1:
                target = self.allocate(x.shape, x.expr.dtype, self.diverges, "parameter")
                if self._can_stand_for(x.expr, target):  # it is computed in the caller's array
                    target = cast(Load, x.expr)
                    target.buffer.space = "parameter"
                else:
                    inner.store(target, x)
                function.parameters.append(target.buffer)
            else:
                function.results.append(x.expr)
        return function

    def _can_stand_for(self, x: Expr, target: Load) -> bool:
        """Whether `x` is all of a CPU function's own array, and laid out like `target`."""
        if not isinstance(x, Load) or x.buffer.space != "frame" or self.team.on_gpu:
            return False
        is_alike = (x.buffer.size, x.varying) == (target.buffer.size, target.varying)
        return is_alike and x.signature[1:] == target.signature[1:]

    def _partial_sums(self, type: Type, workers: int, team: Team, zeroed: bool) -> Load:
        """A row for each worker. In lanes and on a GPU, workers lie side by side."""
        shape: Shape = (workers, *type.shape)
        if team.kind != "vector":
            buffer = self.new_buffer(type.dtype, workers * type.size, "frame", False)
            strides = [int(workers > 1)] + [s * workers for s in dense_strides(type.shape)]
            sums, everything = view(buffer, strides), view(buffer, [int(buffer.size > 1)])
            shape = (buffer.size,)
        else:
            sums = everything = self.allocate(shape, type.dtype, False, leading=1)
        if zeroed:
            self.store(everything, Array(_zero(type), shape))
        return sums

    def _map(self, args: list[Array], body: Graph, shared: int, summed: int) -> list[Array]:
        members, types = args[shared].shape[0], body.output_types
        split, team = len(types) - summed, member_team(self.team, body, members)
        workers = _workers(team, members, sum(t.size for t in types[split:]))
        rows = [self._in_memory(x) if x.size else None for x in args[shared:]]
        leading = int(team.kind != "lanes")
        outputs = [
            self.allocate((members, *t.shape), t.dtype, False, leading=leading)
            for t in types[:split]
        ]
        adds = workers != members  # otherwise each worker's sum is its one member's result
        outputs += [self._partial_sums(t, workers, team, adds) for t in types[split:]]
        once, inner = self.nested([], team), self.nested([], team)
        member, worker = (self.new_scalar(INT32, inner.diverges) for _ in range(2))
        mine = [
            inner.array(x.rows([member], len(t.shape) + 1) if x else _zero(t), t.shape)
            for x, t in zip(rows, body.input_types[shared:])
        ]
        has_own_block = team.kind == "block" and not team.is_group
        common = [
            once.copied(x) if has_own_block and 1 < x.size <= SMALL_ARRAY else x
            for x in args[:shared]
        ]
        for k, (x, output) in enumerate(zip(inner.run(body, common + mine), outputs)):
            target = output.rows([member if k < split else worker], len(x.shape) + 1)
            inner.store(target, x, add=adds and k >= split, masked=True)
        if members:
            blocks, queue = (once.block, inner.block), None
            is_uneven = any(isinstance(s, ir.While) for s in inner.block)
            if is_uneven and team.is_group and self.team.kind == "grid":
                queue = self.allocate((), INT32, False)
                self.store(queue, Array(integer(0), ()))
            self.block.append(ir.Map(team, members, workers, member, worker, *blocks, queue))
        return [
            self.array(x, (members, *t.shape))
            if k < split
            else self.reduce(self.array(x, (workers, *t.shape)), (0,), "sum")
            for k, (x, t) in enumerate(zip(outputs, types))
        ]


def _zero(type: Type) -> Expr:
    return Number(type.dtype.type(0))


def _is_comparison(expr: Expr) -> bool:
    """Whether repeating `expr` costs less than storing its booleans."""
    plain = all(isinstance(x, (Load, Scalar, Number)) for x in expr.children)
    return isinstance(expr, Apply) and expr.dtype == BOOL and plain


def _workers(team: Team, members: int, summed_size: int) -> int:
    side_by_side = team.lanes if team.kind == "lanes" else 1
    if not team.on_gpu:
        limit = CPU_TASKS * side_by_side
    else:
        limit = 4 * GPU_WORKERS // max(team.threads, 4) if summed_size else members
    limit = min(limit, MAX_PARTIAL_SUMS // max(summed_size, 1))
    return round_up(max(1, min(members, limit)), side_by_side)
