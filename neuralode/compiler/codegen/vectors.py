"""SIMD types and helper functions for the C dialect, written out as a program asks for them.

A program has one lane count. A dtype too wide for a register at that count becomes a pair of
half vectors, since compilers take wider vectors apart element by element.
"""

import re
from collections.abc import Sequence

import numpy as np

from neuralode.compiler.codegen import vector_maths
from neuralode.compiler.codegen.text import C_TYPES, OPERATORS, scalar_operation, truncation_guard
from neuralode.tracing.ir import BOOL, INT32, INT64
from neuralode.tracing.primitives.elementwise import COSTLY

_BODIES = {
    "negative": "return -a;",
    "logical_not": "return ~a;",
    "select": "return PICK(__builtin_convertvector(a, I), b, c);",
    "maximum": "return PICK((a > b) | (a != a), a, b);",
    "minimum": "return PICK((a < b) | (a != a), a, b);",
    "sign": "return PICK(a > 0, 1 + (T){0}, PICK(a < 0, -1 + (T){0}, PICK(a == 0, (T){0}, a)));",
    "scale": "return (T)((I)(a * b) & (a != 0));",
    "add_scaled": "return a + b * (T)((I)c & (b != 0));",
    "threefry0": "THREEFRY(U) return (T)x;",
    "threefry1": "THREEFRY(U) return (T)y;",
}
_MASKED_FMA = (
    'unsigned short k; __asm__("vcmpp{p} $4, %2, %1, %0" : "=Yk"(k) : "v"(b), "v"((T){{0}})); '
    '__asm__("vfmadd231p{p} %2, %1, %0%{{%3%}}" : "+v"(a) : "v"(b), "vm"(c), "Yk"(k)); return a;'
)
# GCC would take these in halves, through memory.
_AVX = {"sqrt": "vsqrtp{}", "rint": "vroundp{} $8,", "floor": "vroundp{} $9,"}
_INFIX = ("add", "subtract", "multiply", "divide", "logical_and", "logical_or")
NATIVE = {*OPERATORS, *_BODIES, *vector_maths.NAMES, "cast", "absolute", "sqrt", "copysign"}
NATIVE |= {"listed"}
NATIVE |= {"floor", "ceil", "rint", "trunc", *(f"inverse_root{k}" for k in (1, 3, 5, 7))}


class Vectors:
    """Collects in `definitions` the types and functions for vectors of `lanes` elements."""

    def __init__(self, lanes: int, register_bytes: int, definitions: dict[str, str]) -> None:
        self.lanes, self.register_bytes, self.definitions = lanes, register_bytes, definitions
        self.mask_dtype = INT32 if 4 * lanes == register_bytes else INT64

    @property
    def _half(self) -> "Vectors":
        return Vectors(self.lanes // 2, self.register_bytes, self.definitions)

    def _is_pair(self, dtype: np.dtype) -> bool:
        return dtype.itemsize * self.lanes > self.register_bytes

    def _plain_type(self, element: str, itemsize: int) -> str:
        name = f"{element}x{self.lanes}"
        spelled = (
            f"unsigned {'int' if itemsize == 4 else 'long long'}" if element[0] == "w" else element
        )
        size = itemsize * self.lanes
        self.definitions.setdefault(
            name, f"typedef {spelled} {name} __attribute__((vector_size({size})));"
        )
        return name

    def type(self, dtype: np.dtype) -> str:
        """The vector of `dtype`. A boolean lane is all ones or all zeros."""
        dtype = self.mask_dtype if dtype == BOOL else dtype
        if not self._is_pair(dtype):
            return self._plain_type(C_TYPES[dtype], dtype.itemsize)
        name, half = f"{C_TYPES[dtype]}x{self.lanes}", self._half.type(dtype)
        self.definitions.setdefault(name, f"typedef struct {{ {half} low, high; }} {name};")
        return name

    def _define(
        self, name: str, result: str, parameters: Sequence[str], body: str, dtype: np.dtype
    ) -> str:
        """Define a function of `a`, `b`, ...; in its body `T` is the vector of `dtype`."""
        if not self._is_pair(dtype):
            integer = self.mask_dtype if dtype == BOOL else INT32 if dtype.itemsize == 4 else INT64
            words = {"T": self.type(dtype), "I": self.type(integer), "LANES": str(self.lanes)}
            words["U"] = self._plain_type(f"w{8 * integer.itemsize}", integer.itemsize)
            words |= {"BITS": f"({words['U']})", "FLOATS": f"({words['T']})"}
            if "PICK" in body and name != (pick := f"pick_{words['T']}"):
                bits = "return (T)(((I)b & a) | ((I)c & ~a));"
                words["PICK"] = self._define(
                    pick, words["T"], [words["I"], words["T"], words["T"]], bits, dtype
                )
            for word, instruction, test in (("AT_MOST", "min", "<"), ("AT_LEAST", "max", ">")):
                if word in body:
                    words[word] = self._limit(instruction, test, dtype)
            if "ANY" in body:
                words["ANY"] = self.bits(integer)
            body = re.sub(r"\b[A-Z_]+\b", lambda match: words.get(match[0], match[0]), body)
        what = name.partition("_")[0]
        is_long = what in COSTLY and what not in vector_maths.BRANCH_FREE
        is_bulky = is_long or what in ("gather", "scatter")
        kind = "OUTLINE" if is_bulky else "INLINE"
        listed = ", ".join(f"{type} {letter}" for type, letter in zip(parameters, "abcd"))
        self.definitions.setdefault(name, f"{kind} {result} {name}({listed}) {{ {body} }}")
        return name

    def _limit(self, instruction: str, test: str, dtype: np.dtype) -> str:
        body = f"return PICK(a {test} b, a, b);"
        if self.register_bytes >= 32:
            x86 = f"v{instruction}p{'d' if dtype.itemsize == 8 else 's'}"
            body = f'T v; __asm__("{x86} %2, %1, %0" : "=v"(v) : "v"(a), "v"(b)); return v;'
        vector = self.type(dtype)
        return self._define(self._name(instruction, dtype), vector, [vector] * 2, body, dtype)

    def _name(self, what: str, *dtypes: np.dtype) -> str:
        return f"{what}_{'_'.join(C_TYPES[dtype] for dtype in dtypes)}x{self.lanes}"

    def operation(self, name: str, args: Sequence[np.dtype], result: np.dtype) -> str:
        """The function for an elementwise primitive, or for "add_scaled": a + scale(b, c)."""
        function = self._name(name, args[-1], result)
        if function in self.definitions:
            return function
        if any(map(self._is_pair, (*args, result))):
            inner = self._half.operation(name, args, result)
            low, high = (
                ", ".join(f"{self._half_of(dtype, side)}({x})" for dtype, x in zip(args, "abc"))
                for side in ("low", "high")
            )
            body = f"return {self._join(result)}({inner}({low}), {inner}({high}));"
        else:
            body = self._body(name, args, result)
        return self._define(function, self.type(result), list(map(self.type, args)), body, args[-1])

    def side_by_side(self, name: str, dtype: np.dtype, count: int) -> str | None:
        """(pointer): apply a function to `count` vectors in place, if that is quicker."""
        if name not in vector_maths.BRANCH_FREE or self._is_pair(dtype):
            return None
        function = self._name(f"{name}_{count}", dtype)
        if function in self.definitions:
            return function
        body = vector_maths.side_by_side(name, dtype, count)
        return self._define(function, "void", [self.type(dtype) + " *"], body, dtype)

    def infix(self, name: str, dtype: np.dtype) -> str | None:
        """The C operator that does `name` on vectors. Compilers take less time over these."""
        return OPERATORS[name] if name in _INFIX and not self._is_pair(dtype) else None

    def in_memory(self, dtype: np.dtype, pointer: str, count: int) -> str | None:
        """The whole vector at `pointer` as something to read or assign, if C can say that."""
        if count != self.lanes or dtype == BOOL or self._is_pair(dtype):
            return None
        name = f"unaligned_{self.type(dtype)}"
        typedef = f"typedef {self.type(dtype)} {name} __attribute__((aligned({dtype.itemsize})));"
        self.definitions.setdefault(name, typedef)
        return f"*({name} *)({pointer})"

    def in_register(self, dtype: np.dtype, vector: str) -> str:
        """`vector`, hidden from GCC, which would read it from memory again for each use."""
        if dtype.kind != "f" or self._is_pair(dtype) or self.register_bytes < 32:
            return vector
        type, body = self.type(dtype), '__asm__("" : "+v"(a)); return a;'
        return f"{self._define(self._name('held', dtype), type, [type], body, dtype)}({vector})"

    def _body(self, name: str, args: Sequence[np.dtype], result: np.dtype) -> str:
        source, out = args[-1], self.type(result)
        if name == "cast" and source != result:
            operand = "a != 0" if result == BOOL else "-a" if source == BOOL else "a"
            if source.kind == "f" and result.kind == "i":
                fits, otherwise = truncation_guard("a", source, result)
                operand = f"PICK({fits}, a, {otherwise} - (T){{0}})"
            return f"return __builtin_convertvector({operand}, {out});"
        if name in OPERATORS:
            return f"return __builtin_convertvector(a {OPERATORS[name]} b, {out});"
        if name == "add_scaled" and source.itemsize * self.lanes == 64:
            return _MASKED_FMA.format(p="d" if source.itemsize == 8 else "s")
        if name in ("absolute", "copysign") and source.kind == "f":
            sign = " | ((U)b & ~(~(U){0} >> 1))" if name == "copysign" else ""
            return f"return (T)(((U)a & (~(U){{0}} >> 1)){sign});"
        if name in _AVX and source.itemsize * self.lanes == 32:
            x86 = _AVX[name].format("d" if source.itemsize == 8 else "s")
            return f'T v; __asm__("{x86} %1, %0" : "=x"(v) : "x"(a)); return v;'
        if name in _BODIES or name == "cast":
            return _BODIES.get(name, "return a;")
        if name in vector_maths.NAMES:
            return vector_maths.body(name, source)
        lane = scalar_operation(name, [f"{x}[l]" for x in "abc"[: len(args)]], source, result)
        return f"{out} v; for (int l = 0; l < LANES; l++) v[l] = {lane}; return v;"

    def _stored_half(self, dtype: np.dtype) -> str:
        """Half of this vector as it lies in the register: a mask is still the narrow one."""
        return self._half.type(self.mask_dtype if dtype == BOOL else dtype)

    def _half_of(self, dtype: np.dtype, side: str) -> str:
        half = self._half.type(dtype)
        if self._is_pair(dtype):
            body = f"return a.{side};"
        else:
            both = (
                f"union {{ T all; struct {{ {self._stored_half(dtype)} low, high; }}; }} u = {{a}};"
            )
            body = f"{both} return __builtin_convertvector(u.{side}, {half});"
        return self._define(self._name(side, dtype), half, [self.type(dtype)], body, dtype)

    def _join(self, dtype: np.dtype) -> str:
        whole, half = self.type(dtype), self._half.type(dtype)
        if self._is_pair(dtype):
            body = f"return ({whole}){{a, b}};"
        else:
            narrow = self._stored_half(dtype)
            elements = ", ".join(f"{v}[{k}]" for v in "xy" for k in range(self.lanes // 2))
            body = (
                f"const {narrow} x = __builtin_convertvector(a, {narrow}), "
                f"y = __builtin_convertvector(b, {narrow});\n"
                "#if defined(__clang__) || __GNUC__ >= 12\n"
                f"return __builtin_shufflevector(x, y, {', '.join(map(str, range(self.lanes)))});\n"
                f"#else\nreturn (T){{{elements}}};\n#endif\n"
            )
        return self._define(self._name("join", dtype), whole, [half, half], body, dtype)

    def splat(self, dtype: np.dtype) -> str:
        """(scalar) -> the vector that repeats it."""
        if self._is_pair(dtype):
            half = self._half.splat(dtype)
            body = f"return {self._join(dtype)}({half}(a), {half}(a));"
        else:
            body = "return (T){0} - a;" if dtype == BOOL else "return a - (T){0};"
        return self._define(
            self._name("splat", dtype), self.type(dtype), [C_TYPES[dtype]], body, dtype
        )

    def load(self, dtype: np.dtype) -> str:
        """(pointer, count) -> a vector whose first `count` lanes come from memory."""
        vector, copy = self.type(dtype), "v = {0}; __builtin_memcpy(&v, a, b * sizeof *a);"
        if dtype == BOOL:
            body = f"{self._plain_type('u8', 1)} {copy} return -__builtin_convertvector(v, T);"
        elif self._is_pair(dtype):
            half, n = self._half.load(dtype), self.lanes // 2
            low, high = f"{half}(a, b < {n} ? b : {n})", f"{half}(a + {n}, b < {n} ? 0 : b - {n})"
            body = f"return ({vector}){{{low}, {high}}};"
        else:
            whole = "T v; __builtin_memcpy(&v, a, sizeof v); return v;"
            body = f"if (b == LANES) {{ {whole} }} T {copy} return v;"
        parameters = [f"const {C_TYPES[dtype]} *", "int"]
        return self._define(self._name("load", dtype), vector, parameters, body, dtype)

    def store(self, dtype: np.dtype) -> str:
        """(pointer, vector, count): put the first `count` lanes in memory."""
        if dtype == BOOL:
            narrow = self._plain_type("u8", 1)
            body = (
                f"{narrow} v = __builtin_convertvector(-b, {narrow}); __builtin_memcpy(a, &v, c);"
            )
        elif self._is_pair(dtype):
            half, n = self._half.store(dtype), self.lanes // 2
            body = f"{half}(a, b.low, c < {n} ? c : {n}); "
            body += f"if (c > {n}) {half}(a + {n}, b.high, c - {n});"
        else:
            body = "__builtin_memcpy(a, &b, c * sizeof *a);"
        parameters = [f"{C_TYPES[dtype]} *", self.type(dtype), "int"]
        return self._define(self._name("store", dtype), "void", parameters, body, dtype)

    def _in_a_row(self, indices: str) -> str:
        """C for whether they count up, as they do while members keep in step."""
        return f"!{self.bits(INT32)}({indices} - {self.lane_numbers()} != {indices}[0])"

    def gather(self, dtype: np.dtype) -> str:
        """(pointer, indices) -> the vector of those elements."""
        elements, half = [f"a[b[{lane}]]" for lane in range(self.lanes)], self.lanes // 2
        if dtype != BOOL and self._is_pair(dtype):  # in registers: a load would wait for its stores
            elements = [f"{{{', '.join(x)}}}" for x in (elements[:half], elements[half:])]
        body = f"return ({self.type(dtype)}){{{', '.join(elements)}}};"
        if dtype == BOOL:
            body = f"{C_TYPES[dtype]} v[] = {{{', '.join(elements)}}}; "
            body += f"return {self.load(dtype)}(v, {self.lanes});"
        body = (
            f"if ({self._in_a_row('b')}) return {self.load(dtype)}(a + b[0], {self.lanes}); {body}"
        )
        parameters = [f"const {C_TYPES[dtype]} *", self.type(INT32)]
        return self._define(self._name("gather", dtype), self.type(dtype), parameters, body, dtype)

    def scatter(self, dtype: np.dtype) -> str:
        """(pointer, vector, indices, mask): store the active lanes."""
        body = (
            f"if ({self.bits()}(d) == {2**self.lanes - 1} && {self._in_a_row('c')}) "
            f"{{ {self.store(dtype)}(a + c[0], b, {self.lanes}); return; }} "
            f"{C_TYPES[dtype]} v[{self.lanes}]; {self.store(dtype)}(v, b, {self.lanes}); "
            f"for (unsigned m = {self.bits()}(d); m; m &= m - 1) "
            "{ const int l = __builtin_ctz(m); a[c[l]] = v[l]; }"
        )
        parameters = [f"{C_TYPES[dtype]} *", self.type(dtype), self.type(INT32), self.type(BOOL)]
        return self._define(self._name("scatter", dtype), "void", parameters, body, dtype)

    def pairs(self, kind: str, dtype: np.dtype, level: int) -> str:
        """(a, b) -> pairs of lanes combined by the operation `kind`, at a `level` of the tree that
        takes a vector for each lane to the vector of their totals.

        Shuffles inside blocks of 16 bytes are the quick ones, so the first levels stay there, and
        the rest move whole blocks.
        """
        block = min(16 // dtype.itemsize, self.lanes)
        if self._is_pair(dtype):
            return self._neighbours(kind, dtype, 1, self.lanes)
        if 2**level < block:
            return self._neighbours(kind, dtype, 1, block)
        return self._neighbours(kind, dtype, block, self.lanes)

    def _neighbours(self, kind: str, dtype: np.dtype, run: int, span: int) -> str:
        """(a, b) -> in each `span` of lanes, neighbouring runs combined: those of a, then of b."""
        vector, lanes = self.type(dtype), self.lanes
        if self._is_pair(dtype):
            half = self._half._neighbours(kind, dtype, 1, lanes // 2)
            body = f"return ({vector}){{{half}(a.low, a.high), {half}(b.low, b.high)}};"
        else:
            firsts = [
                start + side + k
                for start in range(0, lanes, span)
                for side in (0, lanes)
                for k in range(span)
                if k // run % 2 == 0
            ]
            even, odd = (
                f"SHUFFLE(I, a, b, {', '.join(str(k + shift) for k in firsts)})"
                for shift in (0, run)
            )
            body = f"return {self.operation(kind, [dtype, dtype], dtype)}({even}, {odd});"
        name = self._name(f"pairs_{kind}_{run}_{span}", dtype)
        return self._define(name, vector, [vector] * 2, body, dtype)

    def first(self, dtype: np.dtype, vector: str) -> str:
        """The text of a vector's first lane."""
        return f"{vector}.low[0]" if self._is_pair(dtype) else f"{vector}[0]"

    def listed(self, dtype: np.dtype, items: Sequence[str]) -> str:
        """The text of a vector of these scalars, and zeros after them."""
        if self._is_pair(dtype):
            halves = items[: self.lanes // 2], items[self.lanes // 2 :]
            items = [self._half.listed(dtype, half) for half in halves]
        elif dtype == BOOL:
            items = [f"-(i32){x}" for x in items]
        return f"(({self.type(dtype)}){{{', '.join(items) or 0}}})"

    def largest(self) -> str:
        """(indices) -> the largest of them."""
        body = "i32 m = a[0]; for (int l = 1; l < LANES; l++) m = a[l] > m ? a[l] : m; return m;"
        return self._define(self._name("largest", INT32), "i32", [self.type(INT32)], body, INT32)

    def lane_numbers(self) -> str:
        return f"(({self.type(INT32)}){{{', '.join(map(str, range(self.lanes)))}}})"

    def bits(self, integer: np.dtype | None = None) -> str:
        """(mask) -> a bit for each lane. Registers of 32 and 64 bytes are x86's alone."""
        integer = integer or self.mask_dtype
        size, letter = integer.itemsize * self.lanes, "d" if integer == INT32 else "q"
        body = "unsigned m = 0; for (int l = 0; l < LANES; l++) m |= (a[l] & 1) << l; return m;"
        if size == 64:
            test = f'"vptestm{letter} %1, %1, %0" : "=Yk"(k) : "v"(a)'
            body = f"unsigned short k; __asm__({test}); return k;"
        elif size == 32 or (size == 16 and self.register_bytes >= 32):
            move = f'"vmovmskp{"s" if integer == INT32 else "d"} %1, %0" : "=r"(m) : "x"(a)'
            body = f"unsigned m; __asm__({move}); return m;"
        return self._define(
            self._name("bits", integer), "unsigned", [self.type(integer)], body, integer
        )
