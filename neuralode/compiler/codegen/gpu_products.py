"""The text of a tiled matrix product. See `products` for which loops get it."""

from math import prod

from neuralode.compiler.codegen.cooperative import unravel
from neuralode.compiler.codegen.expressions import Expressions, Point, Text
from neuralode.compiler.codegen.text import BLOCK_BARRIER, C_TYPES
from neuralode.compiler.loops import products
from neuralode.compiler.loops.elements import REDUCED, Load
from neuralode.compiler.loops.ir import Loop


def write_product(writer: Expressions, loop: Loop, product: products.TiledProduct) -> None:
    """Each thread keeps 2 x 4 results, and fetches the next slice while this one is multiplied."""
    code, reduction, (*batch, rows, columns) = writer.code, loop.reduction, loop.shape
    assert reduction is not None
    element, terms, depth = C_TYPES[reduction.dtype], reduction.extents[0], products.DEPTH
    across, row_axis = -(-columns // products.COLUMNS), len(batch)
    tile, start, k = (code.name(prefix) for prefix in "nkk")
    count = prod(batch) * product.tiles
    with code.block(f"for (i32 {tile} = blockIdx.x; {tile} < {count}; {tile} += gridDim.x)"):
        point = Point(unravel(code, f"({tile} / {product.tiles})", tuple(batch)))
        top = code.temporary("i32", f"{tile} % {product.tiles} / {across} * {products.ROWS}")
        left = code.temporary("i32", f"{tile} % {across} * {products.COLUMNS}")
        a = _Panel(writer, point, product.left, (row_axis, top, products.ROWS, rows), terms, 0)
        b = _Panel(
            writer,
            point,
            product.right,
            (row_axis + 1, left, products.COLUMNS, columns),
            terms,
            a.size,
        )
        i, j = (
            code.temporary("i32", text) for text in ("threadIdx.x / 16 * 2", "threadIdx.x % 16 * 4")
        )
        totals = {(r, c): code.variable(element, "0") for r in range(2) for c in range(4)}
        first = f"{writer.value(reduction.part, point).code} * {depth}" if reduction.part else "0"
        step = depth * reduction.parts
        for panel in (a, b):
            panel.fetch(first)
        code.line("#pragma unroll 1")
        with code.block(f"for (i32 {start} = {first}; {start} < {terms}; {start} += {step})"):
            code.line(BLOCK_BARRIER)
            for panel in (a, b):
                panel.publish()
            code.line(BLOCK_BARRIER)
            with code.block(f"if ({start} + {step} < {terms})"):
                for panel in (a, b):
                    panel.fetch(f"{start} + {step}")
            code.line("#pragma unroll 16")
            with code.block(f"for (i32 {k} = 0; {k} < {depth}; {k}++)"):
                for (r, c), total in totals.items():
                    x, y = a.read(k, f"{i} + {r}"), b.read(k, f"{j} + {c}")
                    x, y = (x, y) if reduction.body.children[0] is product.left else (y, x)
                    guard = (
                        f"if ({x} != 0) " if getattr(reduction.body, "name", "") == "scale" else ""
                    )
                    code.line(f"{guard}{total} += {x} * {y};")
        results = {}
        for (r, c), total in totals.items():
            row, column = (f"({top} + {i})", r), (f"({left} + {j})", c)
            at = point.moved({row_axis: row, row_axis + 1: column})
            at.reduced = Text(total, reduction.dtype)
            results[f"{row[0]} + {r} < {rows} && {column[0]} + {c} < {columns}"] = at
        if rows % products.ROWS == 0 and columns % products.COLUMNS == 0:
            writer.store_all(loop, list(results.values()))
            return
        for inside, at in results.items():
            with code.block(f"if ({inside})"):
                writer.store_all(loop, [at])


class _Panel:
    """A slice of one factor on its way through registers to shared memory, zeros past its edges."""

    def __init__(
        self,
        writer: Expressions,
        point: Point,
        factor: Load,
        span: tuple[int, str, int, int],
        terms: int,
        offset: int,
    ) -> None:
        self.writer, self.point, self.factor, self.terms = writer, point, factor, terms
        self.axis, self.origin, width, self.extent = span
        self.element, self.pitch = C_TYPES[factor.dtype], width + products.PADDING
        self.memory, self.size = f"(({self.element} *)fast + {offset})", self.pitch * products.DEPTH
        depth, threads = products.DEPTH, writer.team.threads
        self.ragged = terms % depth or self.extent % width
        numbers = [f"(i32)(threadIdx.x + {n})" for n in range(0, width * depth, threads)]
        if dict(factor.strides)[REDUCED] == 1:  # eight neighbours read one sector of memory
            self.places = [
                (f"({n} % 8 + {n} / {8 * width} * 8)", f"({n} / 8 % {width})") for n in numbers
            ]
        else:
            self.places = [(f"({n} / {width})", f"({n} % {width})") for n in numbers]
        self.registers = [writer.code.variable(self.element) for _ in numbers]

    def fetch(self, start: str) -> None:
        code = self.writer.code
        for register, (k, i) in zip(self.registers, self.places):
            term, index = f"({start} + {k})", f"({self.origin} + {i})"
            inside = f"if ({term} < {self.terms} && {index} < {self.extent})"
            code.line(f"{register} = 0;")
            with code.block(inside if self.ragged else ""):
                at = self.point.moved({REDUCED: (term, 0), self.axis: (index, 0)})
                code.line(f"{register} = {self.writer.value(self.factor, at).code};")

    def publish(self) -> None:
        for register, (k, i) in zip(self.registers, self.places):
            self.writer.code.line(f"{self.memory}[{k} * {self.pitch} + {i}] = {register};")

    def read(self, k: str, i: str) -> str:
        return self.writer.code.temporary(self.element, f"{self.memory}[{k} * {self.pitch} + {i}]")
