"""Writing the Fourier transform along one axis, with a line of the array in each SIMD lane."""

from math import prod

import numpy as np

from neuralode.compiler.codegen.expressions import Expressions
from neuralode.compiler.codegen.nests import Share
from neuralode.compiler.codegen.text import literal
from neuralode.compiler.cpu.templates import Template, offset, shared_range
from neuralode.compiler.loops.elements import Load
from neuralode.compiler.loops.ir import LineTransform
from neuralode.compiler.loops.teams import round_up


def radices(n: int) -> list[int]:
    """Factors of `n` that have a butterfly: odd primes, and 8, 4 or 2."""
    twos = (n & -n).bit_length() - 1
    eights, rest = divmod(twos, 3)
    found = [8] * eights + [2**rest] * (rest > 0)
    if rest == 1 and eights:
        found[-2:] = 4, 4
    n, factor = n >> twos, 3
    while n > 1:
        if n % factor:
            factor += 2
        else:
            found.append(factor)
            n //= factor
    return found


def _position(k: int, factors: list[int]) -> int:
    """Where input k must lie for stages in place to leave the results in order."""
    if not factors:
        return 0
    return k % factors[-1] * prod(factors[:-1]) + _position(k // factors[-1], factors[:-1])


def _roots(c: Template, n: int) -> str:
    turns = np.arange(n) / n
    roots = np.exp(-2j * np.pi * turns)
    roots = np.where(4 * turns % 1 == 0, roots.round(), roots)
    listed = ", ".join(map(literal, roots.view(np.float64).astype(c.dtype)))
    return c.define(f"roots{n}_T", f"static const T roots{n}_T[] = {{{listed}}};")


def _stages(c: Template, n: int) -> str:
    factors, roots = radices(n), _roots(c, n)
    body = "".join(
        f"  {{ complex_T x[{r}]; stage_T(z, {n}, {prod(factors[:k])}, {r}, {roots}, x); }}\n"
        for k, r in enumerate(factors)
    )
    return c.define(f"fft{n}_T", f"OUTLINE void fft{n}_T(complex_T *z) {{\n{body}}}")


def _slots(c: Template, n: int, inverse: bool, halved: bool) -> str:
    """The table of the vectors that a line's elements are read into. The inverse transform is
    the forward one of the negated frequencies."""
    m = n // 2 if halved else n
    factors = radices(m)
    slots = [2 * _position(-k % m if inverse else k, factors) for k in range(m)]
    if halved:
        slots = [*slots, n] if inverse else [slot + part for slot in slots for part in (0, 1)]
    name = f"slots{n}_{inverse:d}{halved:d}_T"
    return c.define(name, f"static const i32 {name}[] = {{{', '.join(map(str, slots))}}};")


def _block(c: Template, job: LineTransform, steps: list[tuple[int, int]]) -> list[str]:
    """The statements for one block of lines. `steps` go along a line and between its parts."""
    n, halved = job.length, job.real and job.length % 2 == 0
    m, kept = n // 2 if halved else n, n // 2 + 1 if job.real else n
    slots, ((step_in, part_in), (step_out, part_out)) = _slots(c, n, job.inverse, halved), steps

    def read(part: int, length: int) -> str:
        source = f"x + {part * part_in}, from, {step_in}"
        return f"read_lines_T((V *)z + {part}, {slots}, {source}, {length}, count);"

    def write(part: int, apart: int, length: int) -> str:
        target = f"y + {part * part_out}, to, {step_out}"
        return f"write_lines_T((V *)z + {part}, {apart}, {target}, {length}, count);"

    before, after = [read(0, kept), read(1, kept)], [write(0, 2, kept), write(1, 2, kept)]
    if halved and job.inverse:
        before.append(f"fold_T(z, {m}, {_roots(c, n)}, {slots});")
        after = [write(0, 1, n)]
    elif halved:
        before, after = [read(0, n)], [f"unfold_T(z, {m}, {_roots(c, n)});", *after]
    elif job.real and job.inverse:
        before, after = [*before, f"mirror_T(z, {n}, {slots});"], [write(0, 2, n)]
    elif job.real:
        before = [read(0, n), f"for (int k = 0; k < {n}; k++) z[k].im = (V){{0}};"]
    return [f"complex_T z[{m + 1}];", *before, f"{_stages(c, m)}(z);", *after]


def write(writer: Expressions, job: LineTransform, share: Share | None) -> None:
    """With a `share` (task, tasks), only that task's lines."""
    c, code = Template.widest(writer.vectors, job.target.dtype), writer.code
    c.include("fourier.h")
    members = writer.team.lanes if job.target.buffer.varying else 1

    def strides(load: Load) -> list[int]:
        """The members of a map, which lie side by side, count as one more axis of lines."""
        width = members if load.buffer.varying else 1
        found = [load.stride(k) * width for k in range(len(job.lines) + 2)]
        return [int(width > 1), *found]

    source, target = strides(job.source), strides(job.target)
    axes = [axis for axis in zip((members, *job.lines), source, target) if axis[0] > 1]
    axes.sort(key=lambda axis: -min(abs(axis[1]), axis[2]))
    extents, *line_strides = map(list, zip(*axes or [(1, 0, 0)]))
    last = extents[-1]
    if last >= c.lanes and any(steps[-1] == 1 for steps in line_strides):
        extents[-1] = round_up(last, c.lanes)  # no block then straddles two runs of neighbours
    run, filled = (extents[-1], last) if extents[-1] != last else (prod(extents),) * 2
    first, end = shared_range(-(-prod(extents) // c.lanes), share)
    with code.block(f"for (i64 block = {first}; block < {end}; block++)"):
        code.line(c("const T *x = ") + writer.address(job.source) + ";")
        code.line(c("T *y = ") + writer.address(job.target) + ";")
        lines = [
            f"const i64 left = {filled} - block * LANES % {run};",
            "const int count = left < LANES ? left : LANES;",
            "i64 from[LANES], to[LANES];",
            "for (int l = 0; l < LANES; l++) {",
            "  const i64 line = block * LANES + (l < count ? l : count - 1);",
            f"  from[l] = {offset('line', extents, line_strides[0])};",
            f"  to[l] = {offset('line', extents, line_strides[1])};",
            "}",
            *_block(c, job, [(steps[-2], steps[-1]) for steps in (source, target)]),
        ]
        for line in lines:
            code.line(c(line))
