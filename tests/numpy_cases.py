"""Calls of every supported NumPy function, as source text over the arrays of `INPUTS`."""

import numpy as np
import scipy.sparse
import scipy.special

_rng = np.random.default_rng(0)
INPUTS = {
    "x": _rng.uniform(0.2, 0.9, 5),
    "y": _rng.normal(size=5),
    "A": _rng.normal(size=(3, 5)),
    "M": _rng.normal(size=(3, 3)),
    "T": _rng.normal(size=(2, 3, 5)),
    "s": np.float64(0.7),
    "z": _rng.normal(size=5) + 1j * _rng.normal(size=5),
    "i": np.array([3, -1, 0, 3]),
    "k": np.int64(2),
}
_hub = np.eye(30, 5)[::-1].copy()
_hub[0] = 1
NAMES = {
    "np": np,
    "special": scipy.special,
    "sparse": scipy.sparse,
    "band": scipy.sparse.diags([1.0, -2.0, 3.0], [-1, 0, 1], shape=(5, 5)),
    "scattered": scipy.sparse.csr_array(np.eye(40)[_rng.permutation(40)] * _rng.normal(size=40)),
    "hub": scipy.sparse.coo_array(np.vstack([_hub, np.zeros((30, 5))])),
    "mask": np.array([True, False, True, True, False]),
    "knots": np.linspace(0, 1, 40) ** 2,
    "noise": _rng.normal(size=(9, 9)),
    "nan": np.nan,
    "windows": np.lib.stride_tricks.sliding_window_view,
}

_REAL = "cbrt floor ceil trunc fabs deg2rad radians rad2deg degrees signbit isposinf isneginf"
_COMPLEX = """sqrt exp expm1 exp2 log log1p log2 log10 sin cos tan sinh cosh tanh arcsin arccos
arctan arcsinh arctanh rint sign absolute negative positive square reciprocal conjugate real imag
angle sinc isnan isinf isfinite iscomplexobj isrealobj nan_to_num copy"""
_BINARY = """add subtract multiply divide power float_power maximum minimum fmax fmin fmod remainder
floor_divide divmod arctan2 hypot copysign nextafter logaddexp logaddexp2 heaviside less less_equal
greater greater_equal equal not_equal isclose allclose array_equal"""
_SPECIAL = "erf erfc ndtr expit log_expit logit expm1 log1p cbrt gammaln digamma erfcx"
_REDUCTIONS = """sum prod max min amax amin ptp mean var std any all count_nonzero argmax argmin
nansum nanmean nanmax nanmin nanvar nanstd median average"""

# Lines hold cases apart by " | ". A case with ";" is statements, then an expression.
_TEXT = {
    "arithmetic": """
np.arccosh(1 + x) | np.arccosh(z) | special.xlogy(x, x) | special.expit(800 * y) | np.sinc(0.01 * y)
y**2 | y**3 | y**-2 | y**0 | y**2.0 | x**0.5 | 2**y | x**s | i**2 | 2**k | z**2 | z**1.5 | z**z
x**z
z * z[::-1] | z + x | x - z | z / x | x / z | z / z[::-1] | 1j * x | s + z | z == z[0] | z != z[0]
i // 2 | i % 3 | i % -3 | i / 2 | i * x[:4] | abs(i) | y // 0.3 | y % -0.3 | np.sqrt(z - z.real)
(y > 0) & mask | np.bitwise_or(y > 0, mask) | (y > 0) ^ mask | ~(y > 0) | (y > 0) + mask
(y > 0) * mask | (y > 0) < mask | (y > 0) * x | np.logical_and(y, mask) | np.logical_or(y > 0, mask)
np.logical_xor(y, mask) | np.logical_not(y) | np.where(y > 0, x, 2) | np.where(mask, z, x)
np.select([y > 0.5, y > 0], [x, y], -1) | np.clip(y, -0.5, s) | y.clip(min=0) | np.round(y, 1)
np.around(y) | y.round(2) | (3 * y).astype(int) | np.astype(i, float) | x.astype(complex) | z.conj()
z.conjugate() | z.real * z.imag | np.add.outer(x, y) | np.nan_to_num(np.where(mask, x, nan), nan=2)
np.logaddexp(s, 0.7) | np.divide(x, y, out=np.zeros_like(x), where=y > 0)
np.add(i, 1, dtype=float)
np.fmax(np.where(mask, x, nan), y) | np.result_type(x, i).itemsize | round(y[0], 1)
np.piecewise(y, [y < 0, y < -0.3], [np.sin, 2, lambda v: v * v]) | np.digitize(y, [-0.5, 0])
np.digitize(x, [0.8, 0.3], True)
""",
    "reductions": """
T.sum((0, 2)) | T.mean(-1) | T.max(0) | T.min() | T.prod(1) | T.var(1, ddof=1) | T.std() | z.var()
z.prod() | z.mean() | (y > 0).sum() | (y > 0).mean() | (A > 0).any(0) | (A > 0).all(1)
(y > 0).max()
A.argmax(0) | A.argmin() | np.sum(x, where=mask) | np.mean(x, where=y > 0) | np.max(y, initial=9)
np.average(A, 1, x) | np.nanmean(np.where(mask, A, nan), 1) | np.nanmax(np.where(mask, A, nan), 1)
np.nanstd(np.where(mask, x, nan)) | np.cumsum(A) | A.cumsum(1) | np.cumprod(A, 0) | z.cumprod()
np.trace(M) | T.trace(1, 1, 2) | x[:0].sum() | x[:0].prod() | np.prod(x * mask)
np.add.reduce(A) | np.multiply.reduce(A, 1) | np.maximum.reduce(A) | np.minimum.reduce(A)
np.logical_or.reduce(A > 0) | np.logical_and.reduce(A > 0) | np.add.accumulate(A)
np.multiply.accumulate(y) | np.maximum.accumulate(y) | np.minimum.accumulate(y)
np.sort(A) | np.sort(A, 0) | np.argsort(i, kind="stable") | y.argsort() | y.sort(); y
np.sort(np.where(mask, y, nan))[:3] | np.quantile(A, [0.1, 0.8], 1) | np.percentile(y, 30)
np.searchsorted(knots, x) | np.searchsorted([0, 3, 3], i, "right") | np.sort(x).searchsorted(s)
""",
    "shapes": """
A.reshape(5, 3) | np.reshape(T, (-1, 5)) | A.reshape((5, 3), order="F") | A.ravel()
np.ravel(A, "F")
A.flatten() | A.T | T.mT | T.transpose(1, 0, 2) | np.transpose(T, (2, 0, 1)) | np.swapaxes(T, 0, 2)
T.swapaxes(0, 1) | np.moveaxis(T, 0, -1) | np.matrix_transpose(T) | np.linalg.matrix_transpose(A)
np.expand_dims(A, (0, 2)) | np.squeeze(A[None]) | A[:1].squeeze(0) | np.atleast_1d(s)
np.atleast_2d(x) | np.atleast_3d(A) | np.broadcast_to(x, (2, 5)) | np.broadcast_arrays(x, A)
np.flip(A) | np.flipud(A) | np.fliplr(A) | np.shape(A) | np.ndim(A) | np.size(A) | x[:1].item()
M.tolist() | A.itemsize | A.nbytes | np.concatenate([x, [s], [1.0], z]) | np.concatenate([A, M], 1)
np.concatenate([A, M], None) | np.stack([x, y], -1) | np.hstack([s, x, 1]) | np.vstack([A, x])
np.dstack([x, y]) | np.column_stack([x, A.T]) | np.append(x, s) | np.block([[M, A], [x[:3], y]])
np.split(x, [1, 3]) | np.array_split(x, 3) | np.hsplit(A, 5) | np.vsplit(A, 3) | np.roll(A, 2)
np.roll(A, (1, -2), (0, 1)) | np.roll(x, 5) | np.tile(x, 2) | np.tile(A, (2, 1, 2))
np.repeat(A, 2, 0)
x.repeat([1, 0, 2, 1, 1]) | np.delete(A, 1, 1) | np.insert(x, 1, s) | np.pad(x, 2)
np.pad(z, (0, 1))
np.pad(A, ((1, 0), (2, 1)), constant_values=(1, 2)) | np.pad(x, 1, constant_values=(s, 0))
np.pad(A, 2, "edge") | np.pad(x, (1, 7), "wrap") | np.pad(A, 2, "reflect")
np.pad(x, 2, "symmetric")
np.zeros_like(z) | np.ones_like(x, int) | np.full_like(x, s) | np.empty_like(x, shape=(2, 3)).shape
np.linspace(s, 2, 4) | np.linspace(x, y, 3, endpoint=False, axis=1) | np.logspace(0, s, 3)
np.meshgrid(x, y[:2]) | np.meshgrid(x, y[:2], indexing="ij") | np.diag(x) | np.diag(x, -1)
np.diag(A, 1) | np.diagonal(T, -1, 1, 2) | A.diagonal() | np.triu(A, 1) | np.tril(T)
""",
    "indexing": """
x[-1] | x[::-2] | A[1, 1:4] | T[..., None, 0] | x[4:1] | x[[0, 0, 3]] | x[[3, 2, 1, 0]] | x[[]]
x[mask]
A[:, mask] | A[[0, 2], [1, 1]] | T[:, [0, 2], 1] | T[0, :, [1, 4]] | T[[[0], [1]], ..., [1, 0, 4]]
A[np.ix_([0, 2], [1, 4, 0])] | A[np.eye(3, 5, dtype=bool)] | x[i] | x[k] | A[k] | A[:, i] | A[k, i]
T[..., k] | T[None, 1, k] | z[i] | np.take(A, i, 1) | x.take(i + 4, mode="wrap") | x[True]
np.take_along_axis(A, A.argsort(1), 1) | x[1] = s; x | x[1:3] = y[:2]; x | A[:, 0] = 2; A
x[[0, 0, 3]] = y[:3]; x | x[mask] = y[:3]; x | y[y > 0] = s; y | x[i] = y[:4]; x | x[k] = s; x
A[k] = x; A | A[k][1] = s; A | A[:, i] = s; A | T[0, :, [1, 4]] = M[:2]; T | A[M[0] > 0] = x; A
x[1:] += y[1:]; x | x[1:] *= x[:-1]; x | x[[0, 0, 2]] += s; x | z[0] = s; z | z *= x; z
v = A[0]; v[1] = s; A | v = A.T; v[0] *= 2; A | v = A.reshape(-1); v[7] = s; A
v = x[1:]; x[2] = s; v | v = A.T.reshape(-1); v[1] = s; A | v = A[:, 1:].ravel(); A[0] = s; v
v = x[[0, 1]]; v[0] = s; x | v = x[0]; x[0] = s; v | v = x.copy(); v[0] = s; x
np.multiply(x, y, out=A[1]); A | np.sum(A, 0, out=x); x | np.add.at(x, [0, 0, 2], y[:3]); x
np.subtract.at(A, (slice(None), i), s); A | x.fill(s); x | np.copyto(x, y, where=mask); x
np.fill_diagonal(A, s); A | np.fill_diagonal(A.T, 2); A | np.bincount([4, 0, 4, 1, 4], x, 7)
np.fill_diagonal(M, x[:3]); M | a, b, c = M; a * b - c | np.array([s, 2 * s]) * x[:2]
np.exp(np.array([s, x[0]])) | np.array([x, y]).sum(0) | z.real[1] = s; z | z.imag = x; z
z.real = y; z | M.flat[::4] += s; M | A.T.flat[1] = s; A
np.maximum.at(x, i, y[:4]); x | np.minimum.at(A, (slice(None), [0, 4, 0, 0]), y[1:]); A
np.maximum.at(y, slice(2), s); y | np.bincount(abs(i), y[:4], 5) | np.bincount(abs(i), minlength=4)
windows(x, 3) | windows(T, (2, 2, 3), (1, 2, 2)) | windows(np.tile(A, 3), 10, 1)
v = windows(x, 2); x[1] = s; v
""",
    "linear algebra": """
np.linalg.norm(A) | np.linalg.norm(z) | np.linalg.norm(T, axis=1, keepdims=True)
np.linalg.norm(y, 1)
np.linalg.norm(y, np.inf) | np.linalg.norm(z, 3) | np.linalg.norm(y, 0) | np.linalg.norm(A, 1)
np.linalg.norm(A, np.inf) | np.linalg.norm(0 * x) | np.linalg.solve(M, x[:3])
np.linalg.solve(M, A)
np.linalg.solve(noise + s, np.tile(y, 2)[:9]) | np.linalg.solve(T[..., :3], x[:3])
np.linalg.solve(M + z[:3], z[2:]) | np.linalg.solve(M, z[:3]) | np.linalg.inv(M) | np.linalg.det(M)
np.linalg.solve(np.diag(x[:2])[::-1], y[:2])
np.linalg.det(noise * s + x[0]) | np.linalg.slogdet(M) | np.linalg.det(T[:, :2, :2] * z[0])
np.linalg.matrix_power(M, 5) | np.linalg.matrix_power(M, -1) | np.linalg.matrix_power(M, 0)
""",
    "fourier": """
np.fft.fft(z) | np.fft.fft(x, 64) | np.fft.fft(z, 131) | np.fft.ifft(z, 34, norm="ortho")
np.fft.fft(A, axis=0) | np.fft.fft(x, 1) | np.fft.rfft(x) | np.fft.rfft(A, 4, norm="forward")
np.fft.irfft(z) | np.fft.irfft(z, 7) | np.fft.irfft(z, 36) | np.fft.fft2(T) | np.fft.ifft2(A * z)
np.fft.rfft2(A) | np.fft.irfft2(A * z) | np.fft.fftn(T) | np.fft.ifftn(T, (4, 2), (0, 2))
np.fft.rfftn(T) | np.fft.irfftn(T * z) | np.fft.fftshift(A) | np.fft.ifftshift(A, 1)
""",
    "products": """
A @ x | x @ A.T | x @ y | M @ A | T @ x | M @ T | M[0] @ T | T @ T.mT | T[:1] @ T.mT | z @ z | A @ z
i @ i | np.linalg.matmul(M, A) | np.dot(M, T) | np.dot(s, x) | A.dot(x) | np.inner(A, T)
np.outer(x, z)
np.vdot(z, z[::-1]) | np.vecdot(A, z) | np.kron(M, x) | np.tensordot(T, A)
np.tensordot(M, T, (0, 1))
np.cross(M, M[0]) | np.linalg.cross(M[0], M[1]) | np.linalg.multi_dot([M, A, x])
np.einsum("ij,j", A, x) | np.einsum("ii", M) | np.einsum("ii->i", M) | np.einsum("ij->j", A)
np.einsum("...j,...j->...", T, A) | np.einsum("i,ij,jk,k", M[0], M, A, z)
np.einsum("i,j->ji", x, y)
np.einsum("bij,ik,j->kb", T, M, x) | np.einsum("ij,ij->ij", A, A[:1]) | np.einsum("ij,k->i", A, x)
band @ x | x @ band | band.dot(z) | band * x | x * band | band @ A.T | A @ band | hub @ x
hub.dot(x)
scattered @ np.tile(x, 8) | sparse.csr_array((2, 5)) @ x
np.diff(A) | np.diff(A, 2, 0) | np.diff(x, prepend=s, append=y) | np.gradient(y) | np.gradient(A, s)
np.gradient(A, np.cumsum(x), axis=1, edge_order=2) | np.gradient(y, 0.1, edge_order=2)
np.trapezoid(A, x) | np.trapezoid(A, dx=s, axis=0) | np.interp(y, np.cumsum(x) - 1.5, A[0])
np.interp(x, knots, np.sin(knots)) | np.interp(y, [0, 0.5], x[:2], -1, s) | np.polyval(M[0], z)
np.convolve(x, y[:2]) | np.convolve(x[:2], y, "same") | np.convolve(x, y[:4], "same")
np.convolve(x, z[:3], "valid") | np.convolve(np.tile(x, 9), knots, "same") | np.correlate(x, z[:2])
np.correlate(x[:2], z, "same") | np.correlate(x, y[:4], "same") | np.correlate(x[:3], y, "full")
""",
}
GROUPS = {
    name: [case for line in text.strip().splitlines() for case in line.split(" | ")]
    for name, text in _TEXT.items()
}
GROUPS["real functions"] = [
    *(f"np.{name}(x)" for name in (_REAL + " " + _COMPLEX).split()),
    *(f"np.{name}(x, y)" for name in _BINARY.split()),
    *(f"special.{name}(x)" for name in _SPECIAL.split()),
]
GROUPS["complex functions"] = [f"np.{name}(z)" for name in _COMPLEX.split()]
GROUPS["reductions"] += [
    f"np.{name}(T{options})"
    for name in _REDUCTIONS.split()
    for options in ("", ", axis=1, keepdims=True")
]
CASES = [case for group in GROUPS.values() for case in group]


def evaluate(case, inputs):
    """The result of a case, as a list of arrays, on copies of `inputs`."""
    names = NAMES | {name: array.copy() for name, array in inputs.items()}
    statements, _, expression = case.rpartition("; ")
    exec(statements, names)
    result = eval(expression, names)
    return list(result) if isinstance(result, (list, tuple)) else [result]
