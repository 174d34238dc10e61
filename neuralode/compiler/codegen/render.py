"""A loop program as the text of one C function or one CUDA kernel, named `run`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from importlib import resources
from itertools import groupby
from math import prod
from typing import cast

from neuralode.compiler.codegen import cooperative, gpu_products, metering, nests
from neuralode.compiler.codegen.expressions import Expressions, Point, Text
from neuralode.compiler.codegen.splitting import Run, Splitter, free_variables
from neuralode.compiler.codegen.text import BLOCK_BARRIER, C_TYPES, Code
from neuralode.compiler.codegen.vectors import Vectors
from neuralode.compiler.cpu import fourier, lapack, transposing
from neuralode.compiler.cpu import products as cpu_products
from neuralode.compiler.loops import ir, products
from neuralode.compiler.loops.elements import Apply, Buffer, Load, Scalar
from neuralode.compiler.loops.ir import Block, Function, statements
from neuralode.compiler.loops.memory import Needs, in_total
from neuralode.compiler.loops.teams import WARP, Team
from neuralode.tracing.ir import BOOL, INT32

MOST_TASK_WORK = 2**27
FILE_BYTES, MAX_FILES = 40_000, 4


@cache
def _prelude() -> str:
    return resources.files(__package__).joinpath("prelude.h").read_text("utf-8")


def render(program: ir.Program, memory: dict[Team, Needs], register_bytes: int = 0) -> list[str]:
    """One CUDA source, or C sources that can be compiled at the same time.

    `register_bytes` is the width of the CPU's vectors.
    """
    team = program.main.team
    unit = Unit(Vectors(team.lanes, register_bytes, {}), memory)
    unit.splitter = None if team.on_gpu else Splitter(program)
    for function in program.functions:
        unit.function(function)
    if team.on_gpu:
        # Room for a second block on each multiprocessor hides waiting; products need the registers.
        crowded = team.kind == "grid" and not products.in_program(program)
        bounds = f"{team.threads}, {2 if crowded else 1}"
        header = f'extern "C" __global__ void __launch_bounds__({bounds}) run(CONTEXT)'
    else:
        header = "EXPORTED void run(CONTEXT)"
    with unit.definition(header, team) as writer:
        writer.block(program.main.body)
    shared = "\n".join([unit.start(team.on_gpu), *unit.declarations])
    groups = [unit.definitions] if team.on_gpu else _balanced(unit.definitions)
    return ["\n\n".join([shared, *group]) + "\n" for group in groups]


def _balanced(definitions: list[str]) -> list[list[str]]:
    """Groups of similar length. They depend on the program alone, as its results' bits must."""
    total = sum(map(len, definitions))
    groups: list[list[str]] = [[] for _ in range(min(1 + total // FILE_BYTES, MAX_FILES))]
    for text in sorted(definitions, key=len, reverse=True):
        min(groups, key=lambda group: sum(map(len, group))).append(text)
    return [group for group in groups if group]


def _is_worth_threads(s: ir.Loop | ir.LineTransform) -> bool:
    """Whether a large statement can be shared out. Waking threads costs more than a small one."""
    return isinstance(s, ir.LineTransform) or (not s.ordered and max(s.shape, default=1) > 1)


def _tasks(work: int) -> int:
    """A power of two. A program stops only between tasks, so none may take long."""
    return max(metering.LOOP_TASKS, 1 << (work // MOST_TASK_WORK).bit_length())


class Unit:
    """The definitions of one source file."""

    def __init__(self, vectors: Vectors, memory: dict[Team, Needs]) -> None:
        self.vectors, self.memory = vectors, memory
        self.declarations: list[str] = []
        self.definitions: list[str] = []
        self.outlined = 0
        self.prices = metering.Prices()
        self.splitter: Splitter | None = None

    def start(self, on_gpu: bool) -> str:
        """What must precede the declarations and definitions so far."""
        defines = "#define ON_GPU\n#define INDEX i32" if on_gpu else "#define INDEX i64"
        return "\n".join([defines, _prelude(), *self.vectors.definitions.values()])

    @contextmanager
    def definition(self, header: str, team: Team, inside_map: bool = False) -> Iterator["Writer"]:
        writer = Writer(self, team, Code(), inside_map)
        yield writer
        self.declarations += [] if team.on_gpu else [header + ";"]
        self.definitions.append("\n".join([header + " {", *writer.code.lines, "}"]))

    def declaration(self, x: Buffer | Scalar, restrict: str = "") -> str:
        if isinstance(x, Buffer):
            return f"{C_TYPES[x.dtype]} *{restrict}{x.name}"
        return f"{self.vectors.type(x.dtype) if x.varying else C_TYPES[x.dtype]} {x.name}"

    def function(self, function: Function) -> None:
        team, name, in_lanes = function.team, function.name, function.team.kind == "lanes"
        # Other threads of a GPU team change these arrays, which `restrict` would deny.
        restrict = "" if team.cooperates else "__restrict__ "
        parameters = ["CONTEXT", *(self.declaration(x, restrict) for x in function.parameters)]
        parameters += [self.declaration(Scalar("active", BOOL, True))] if in_lanes else []
        parameters += ["unsigned active"] if team.is_group else []
        fields = [Scalar(f"r{k}", x.dtype, in_lanes) for k, x in enumerate(function.results)]
        if fields:
            listed = " ".join(self.declaration(x) + ";" for x in fields)
            self.declarations.append(f"typedef struct {{ {listed} }} {name}_results;")
        result = f"{name}_results" if fields else "void"
        with self.definition(f"CALLED {result} {name}({', '.join(parameters)})", team) as writer:
            if team.on_gpu:
                writer.describe(function.parameters)
            writer.declare_locals(function.body)
            writer.block(function.body)
            values = [writer.widened(writer.value(x, Point()), in_lanes) for x in function.results]
            if fields:
                writer.code.line(f"{result} results = {{{', '.join(x.code for x in values)}}};")
                writer.code.line("return results;")


class Writer(Expressions):
    """Writes statements."""

    def __init__(self, unit: Unit, team: Team, code: Code, inside_map: bool) -> None:
        super().__init__(team, code, unit.vectors, inside_map)
        self.unit = unit
        self.busy = 0  # GPU threads that have been given work since the last barrier

    def describe(self, parameters: Sequence[Buffer | Scalar]) -> None:
        """Tell the GPU's compiler what allows it wide loads, and those from shared memory."""
        self.code.line("frame = (char *)__builtin_assume_aligned(frame, 16);")
        for x in parameters:
            if isinstance(x, Buffer) and x.aligned:
                pointer = f"{C_TYPES[x.dtype]} *"
                self.code.line(f"{x.name} = ({pointer})__builtin_assume_aligned({x.name}, 16);")
            if isinstance(x, Buffer) and self.team.kind == "grid":
                self.code.line(f"__builtin_assume(__isGlobal({x.name}));")
            if isinstance(x, Buffer) and x.always_in in ("fast", "local"):
                kind = "Shared" if x.always_in == "fast" else "Local"
                self.code.line(f"__builtin_assume(__is{kind}({x.name}));")

    def declare_locals(self, block: Block) -> None:
        if self.team.is_group:
            own = f"threadIdx.x / {self.team.threads} * {self.unit.memory[self.team].fast}"
            self.code.line(f"char *const member_fast = fast + {own};")
        used = (buffer for s in statements(block) for buffer in ir.buffers_used(s))
        for buffer in dict.fromkeys(used):
            if buffer.space == "local":
                array = f"{C_TYPES[buffer.dtype]} {buffer.name}[{max(buffer.size, 1)}]"
                self.code.line(f"{array} __attribute__((aligned(16)));")

    def block(self, block: Block) -> None:
        splitter = (
            self.unit.splitter if self.team.kind == "vector" and not self.inside_map else None
        )
        for apart, run in groupby(splitter.split(block) if splitter else block, self._spans_a_gpu):
            if apart:
                self._in_a_function(cast(list[ir.Loop], list(run)))
                self.code.forget()
                continue
            for statement in run:
                getattr(self, f"_write_{type(statement).__name__.lower()}")(statement)
                self.code.forget()

    def _spans_a_gpu(self, s: ir.Statement | Run) -> bool:
        is_shared = isinstance(s, ir.Loop) and not s.ordered and prod(s.shape) > 1
        return is_shared and self.team.kind == "grid"

    def _write_run(self, run: Run) -> None:
        self.unit.outlined += 1
        name, declare = f"run{self.unit.outlined}", self.unit.declaration
        fields = " ".join(declare(x) + ";" for x in run.crossing)
        self.unit.declarations.append(f"typedef struct {{ char spare; {fields} }} {name}_data;")
        self.code.line(f"{name}_data {name};")
        for x in run.taken:
            self.code.line(f"{name}.{x.name} = {x.name};")
        for k, part in enumerate(run.parts):
            header = f"CALLED void {name}_part{k}(CONTEXT, {name}_data *data)"
            with self.unit.definition(header, self.team) as writer:
                for x in part.taken:
                    writer.code.line(f"{declare(x, 'restrict ')} = data->{x.name};")
                writer.block(part.block)
                for x in part.given:
                    writer.code.line(f"data->{x.name} = {x.name};")
            self.code.line(f"{name}_part{k}(PASS(frame, heap), &{name});")
        for x in run.given:
            self.code.line(f"{declare(x)} = {name}.{x.name};")

    def _write_assign(self, assign: ir.Assign) -> None:
        target, reduction, point = assign.target, assign.value.reduction, Point()
        if reduction:
            point = (cooperative if self.team.cooperates else nests).reduced_value(self, reduction)
        value = self.widened(self.value(assign.value, point), target.varying)
        if not assign.new and target.varying:
            value = self.operation(
                "select", [self.mask, value, self.value(target, point)], value.dtype
            )
        self.code.line(
            f"{self.unit.declaration(target) if assign.new else target.name} = {value.code};"
        )

    def _write_loop(self, loop: ir.Loop) -> None:
        if self.team.has_a_row_each(loop.shape) and not loop.ordered:
            nests.Nest(self, loop, loop.reduction).write_row("(i32)threadIdx.x")
        elif self.team.cooperates and not loop.ordered:
            self.busy = cooperative.write_loop(self, loop, self.busy)
        elif self.team.cooperates:
            with self.code.block(f"if ({cooperative.thread_and_count(self.team)[0]} == 0)"):
                nests.Nest(self, loop, None).write()
        elif row := loop.row_of_lanes:
            self._row_by_row(loop, row)
        elif product := cpu_products.recognise(self, loop):
            self._shared(loop, lambda w, share: cpu_products.write(w, loop, product, share))
        elif copy := transposing.recognise(self, loop):
            self._shared(loop, lambda w, share: transposing.write(w, loop, copy, share))
        else:
            self._shared(loop, lambda w, share: nests.Nest(w, loop, loop.reduction).write(share))

    def _row_by_row(self, loop: ir.Loop, row: Scalar) -> None:
        """Most lanes are at the same row. A pass in whole vectors for each row beats a scatter."""
        outer, bits, common = (
            self.mask,
            self.vectors.bits(),
            Scalar(self.code.name("r"), INT32, False),
        )
        stores = [replace(x, target=x.target.indexed_by(common)) for x in loop.stores]
        left = self.code.name("m")
        with self.code.block(f"for (unsigned {left} = {bits}({outer.code}); {left};)"):
            self.code.line(f"const i32 {common.name} = {row.name}[__builtin_ctz({left})];")
            self.mask = self._among(outer, row, common)
            nests.Nest(self, replace(loop, stores=stores), loop.reduction).write()
            self.code.line(f"{left} &= ~{bits}({self.mask.code});")
        self.mask = outer

    def _among(self, lanes: Text, each: Scalar, common: Scalar) -> Text:
        """Those of the `lanes` in which `each` has the `common` value."""
        same = self.value(Apply("equal", [each, common], BOOL), Point())
        return self.operation("logical_and", [lanes, same], BOOL)

    def _write_linetransform(self, job: ir.LineTransform) -> None:
        self._shared(job, lambda writer, share: fourier.write(writer, job, share))

    def _write_lapackcall(self, call: ir.LapackCall) -> None:
        if metering.is_large(call):
            self._pay(call.work)
        lapack.write(self, call)

    def _shared(
        self,
        statement: ir.Loop | ir.LineTransform,
        write: Callable[["Writer", nests.Share | None], None],
    ) -> None:
        """Write a statement, in shares for the CPU's threads if it is large."""
        if self.team.on_gpu or not metering.is_large(statement):
            write(self, None)
        elif self.team.kind == "vector" and not self.team.member and _is_worth_threads(statement):
            tasks = _tasks(statement.work)

            def write_share(writer: Writer) -> None:
                writer._pay(statement.work // tasks)
                write(writer, ("task", tasks))

            self._in_threads([statement], self.team, tasks, write_share)
        else:
            self._pay(statement.work)
            write(self, None)

    def _pay(self, work: int) -> None:
        self.code.line(f"pay(meter, {work});")

    def _write_serial(self, serial: ir.Serial) -> None:
        alone = Writer(self.unit, Team("thread"), self.code, self.inside_map)
        with self.code.block(f"if ({cooperative.thread_and_count(self.team)[0]} == 0)"):
            alone.block(serial.body)

    def _write_barrier(self, _: ir.Barrier) -> None:
        self.busy = 0
        if self.team.kind == "grid":
            self._converge()
            self.code.line("grid_barrier(status);")
        else:
            warp = f"__syncwarp({cooperative.lanes_of(self)});"
            self.code.line(warp if self.team.threads <= WARP else BLOCK_BARRIER)

    def _converge(self) -> None:
        """Before a call. ptxas may leave a warp split after a branch, and join it at the function's
        next barrier, but a callee takes it to be whole. `__syncwarp` does not leave it joined. A
        group's barriers have masks, and check for themselves."""
        is_joined = any(line.strip() == BLOCK_BARRIER for line in self.code.lines[-1:])
        if self.team.cooperates and not self.team.is_group and not is_joined:
            self.code.line(BLOCK_BARRIER)

    def _narrowed(self, flag: Text) -> tuple[Text, str]:
        """The active lanes in which `flag` holds, and C for whether there are any."""
        if flag.vector:
            mask = self.operation("logical_and", [self.mask, flag], BOOL)
            return mask, f"{self.vectors.bits()}({mask.code})"
        if self.team.is_group:
            votes = self.code.variable("unsigned", f"__ballot_sync({self.mask.code}, {flag.code})")
            return Text(votes, BOOL), votes
        return self.mask, flag.code

    @contextmanager
    def _where(self, flag: Text, narrowed: tuple[Text, str]) -> Iterator[None]:
        """A branch. SIMD lanes enter it together, masked. Groups of a warp join again after it."""
        outer, (self.mask, any_lane) = self.mask, narrowed
        with self.code.block(f"if ({any_lane if flag.vector else flag.code})"):
            yield
        self.mask = outer
        if self.team.is_group:
            self.code.line(f"__syncwarp({outer.code});")

    def _write_if(self, branch: ir.If) -> None:
        flag = self.value(branch.flag, Point())
        for taken, block in (
            (flag, branch.then),
            (self.operation("logical_not", [flag], BOOL), branch.otherwise),
        ):
            with self._where(taken, self._narrowed(taken)):
                self.block(block)

    @contextmanager
    def _while(self, header: str, flag: Callable[[], Text], body: Block) -> Iterator[None]:
        """A loop that goes on while `flag` holds in any active lane. Each turn costs `body`."""
        turns = self.code.variable("unsigned", "0") if self.team.on_gpu else ""
        with self.code.block(header):
            narrowed = self._narrowed(going := flag())
            self.code.line(f"if (!{narrowed[1]}) break;")
            with self._where(going, narrowed):
                if not self.team.on_gpu:
                    self._pay(self.unit.prices.of(body))
                yield
            if self.team.on_gpu:
                spent = metering.is_spent(self.team, body, turns, self.mask.code)
                self.code.line(f"if ({spent}) break;")

    def _write_while(self, loop: ir.While) -> None:
        with self._while("for (;;)", lambda: self.value(loop.flag, Point()), loop.body):
            if loop.pace:
                each, most = loop.pace
                counts = self.operation(
                    "select", [self.mask, self.value(each, Point()), Text("0", INT32)], INT32
                )
                self.code.line(f"const i32 {most.name} = {self.vectors.largest()}({counts.code});")
                self.mask = self._among(self.mask, each, most)
            self.block(loop.body)

    def _write_call(self, call: ir.Call) -> None:
        self._converge()
        function = call.function
        args = ["PASS(member_frame, member_heap)" if self.inside_map else "PASS(frame, heap)"]
        for arg, parameter in zip(call.args, function.parameters, strict=True):
            if isinstance(arg, Load):
                args.append(self.address(arg))
            else:
                args.append(self.widened(self.value(arg, Point()), parameter.varying).code)
        if self.team.kind == "lanes" or self.team.is_group:
            args.append(self.mask.code)
        text = f"{function.name}({', '.join(args)})"
        if not call.results:
            self.code.line(text + ";")
            return
        results = self.code.variable(f"{function.name}_results", text)
        for k, target in enumerate(call.results):
            self.code.line(f"{self.unit.declaration(target)} = {results}.r{k};")

    def _write_map(self, map: ir.Map) -> None:
        if not map.team.on_gpu:
            width = map.team.lanes if map.team.kind == "lanes" else 1

            def write(writer: Writer) -> None:
                writer._claim_scratch("thread")
                writer._members(map, f"task * {width}")

            self._in_threads([map], map.team, map.workers // width, write)
            return
        slot, slots = "(i32)blockIdx.x", "(i32)gridDim.x"
        if map.team.per_block > 1:  # warps are dealt round the blocks, so that few fill the GPU
            warp = f"(threadIdx.x / {WARP} * gridDim.x + blockIdx.x)"
            slot = f"(i32)(({warp} * {WARP} + threadIdx.x % {WARP}) / {map.team.threads})"
            slots += f" * {map.team.per_block}"
        first, writer = self.code.name("w"), Writer(self.unit, map.team, self.code, True)
        writer.mask = Text("~0u", BOOL)
        with self.code.block():
            self.code.line(BLOCK_BARRIER)  # a product may still be using shared memory
            writer._claim_scratch(slot)
            writer.block(map.prologue)
            following = f"{first} + {slots}"
            if map.queue:
                taken = f"take_members({self.address(map.queue)}, {WARP // map.team.threads})"
                following = f"{slots} + {taken} + threadIdx.x % {WARP} / {map.team.threads}"
            with writer._counting(first, slot, map.workers, following, map.body):
                writer._members(map, first)

    def _counting(
        self, name: str, start: str, stop: object, following: str, body: Block
    ) -> AbstractContextManager[None]:
        header = f"for (i32 {name} = {start};; {name} = {following})"
        return self._while(header, lambda: Text(f"({name} < {stop})", BOOL), body)

    def _claim_scratch(self, slot: str) -> None:
        main, own = in_total(self.unit.memory).main, self.unit.memory[self.team]
        self.code.line(f"char *member_frame = frame + {main.frame} + (i64){slot} * {own.frame};")
        self.code.line(
            f"char *member_heap = heap + ({main.heap} + (i64){slot} * {own.heap}) * capacity;"
        )

    def _members(self, map: ir.Map, first: str) -> None:
        """The members of the worker `first`, and of those in the next lanes."""
        code, in_lanes = self.code, self.team.kind == "lanes"
        lane = f" + {self.vectors.lane_numbers()}" if in_lanes else ""
        code.line(f"{self.unit.declaration(map.worker)} = {first}{lane};")
        self.declare_locals(map.body)
        m = code.name("m")
        stop, step = str(map.members), map.workers
        if self.team.kind == "vector":  # neighbours, as in the loops that make and use the rows
            first, stop = (
                f"(i32)((i64)({first} + {k}) * {map.members} / {map.workers})" for k in (0, 1)
            )
            step = 1
        with self._counting(m, first, stop, f"{m} + {step}", map.body):
            number = Text(f"({m}{lane})", INT32, in_lanes)
            if in_lanes:
                self.mask = self.operation("less", [number, Text(str(map.members), INT32)], BOOL)
                last = Text(str(map.members - 1), INT32)
                number = self.operation("minimum", [number, last], INT32)
            code.line(f"{self.unit.declaration(map.member)} = {number.code};")
            self.block(map.body)

    def _in_a_function(self, loops: Sequence[ir.Loop]) -> None:
        """Beside a barrier of the whole GPU a call costs nothing, and small functions compile
        faster and keep their indices out of the caller's registers."""
        self.unit.outlined += 1
        name, free = f"loop{self.unit.outlined}", free_variables([*loops])
        parameters = ", ".join(["CONTEXT", *map(self.unit.declaration, free)])
        with self.unit.definition(f"CALLED void {name}({parameters})", self.team) as writer:
            writer.describe(free)
            for loop in loops:
                if product := products.in_loop(self.team, loop):
                    gpu_products.write_product(writer, loop, product)
                else:
                    self.busy = cooperative.write_loop(writer, loop, self.busy)
                writer.code.forget()
        self._converge()
        self.code.line(f"{name}({', '.join(['PASS(frame, heap)', *(x.name for x in free)])});")

    def _in_threads(
        self, block: Block, team: Team, tasks: int, write: Callable[["Writer"], None]
    ) -> None:
        """Move `block` into a function of (task, thread), and have the pool run it."""
        self.unit.outlined += 1
        name, free = f"task{self.unit.outlined}", free_variables(block)
        fields = " ".join(self.unit.declaration(x) + ";" for x in free)
        self.unit.declarations.append(f"typedef struct {{ CONTEXT_FIELDS {fields} }} {name}_data;")
        header = f"CALLED void {name}(const void *given, i32 task, i32 thread, Meter *meter)"
        with self.unit.definition(header, team, team.member) as writer:
            writer.code.line(f"const {name}_data *data = given;")
            writer.code.line("UNPACK_CONTEXT(data)")
            for x in free:
                writer.code.line(f"{self.unit.declaration(x, 'restrict ')} = data->{x.name};")
            write(writer)
        values = ", ".join(["CONTEXT_VALUES", *(x.name for x in free)])
        self.code.line(f"meter->share(meter, {name}, &({name}_data){{{values}}}, {tasks});")
