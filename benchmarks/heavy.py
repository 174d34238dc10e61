"""Workloads that fill a GPU. Each library convolves and scatters in its own way."""

import numpy as np
from workloads import Workload, mlp, weights

SINGLE = np.float32


def beside(xp, array, like):
    """A NumPy constant in a form that goes with `like`."""
    return xp.as_tensor(array, device=like.device) if xp.__name__ == "torch" else array


def convolution(xp, x, w, b, stride=1):
    """Channels last, padded with zeros to keep the size."""
    if xp.__name__ == "numpy":
        import neuralode as node

        return node.Conv2d(*w.shape[2:], w.shape[:2], stride=stride)({"w": w, "b": b}, x)
    if xp.__name__ == "torch":
        planes, filters = x.movedim(3, 1), w.permute(3, 2, 0, 1)
        return xp.nn.functional.conv2d(planes, filters, b, stride, len(w) // 2).movedim(1, 3)
    import jax

    axes = ("NHWC", "HWIO", "NHWC")
    return b + jax.lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", dimension_numbers=axes)


def summed_at(xp, rows, values, like):
    sums = xp.zeros_like(like)
    if xp.__name__ == "numpy":
        np.add.at(sums, rows, values)
    elif xp.__name__ == "torch":
        sums = sums.index_add(0, beside(xp, rows, like), values)
    else:
        sums = sums.at[rows].add(values)
    return sums


def filters(rng, side, channels):
    p = {}
    for i, (m, n) in enumerate(zip(channels, channels[1:])):  # noqa: RUF007
        p[f"w{i}"] = (rng.normal(size=(side, side, m, n)) / (side * side * m) ** 0.5).astype(SINGLE)
        p[f"b{i}"] = (0.1 * rng.normal(size=n)).astype(SINGLE)
    return p


def big(gpu):
    """4,096 rows through a 256-1024-1024-256 network."""
    rows, states, width = (4096, 256, 1024) if gpu else (128, 128, 512)
    u0 = np.random.default_rng(5).normal(size=(rows, states)).astype(SINGLE)
    p = weights([states, width, width, states], SINGLE)
    return Workload(lambda xp, u, p, t: mlp(xp, p, u, 3), u0, p, np.array([3.0]), 1e-3, 1e-4)


def images(gpu):
    """Two 3 × 3 convolutions of 64 channels, on 128 images."""
    count, side, channels = (128, 28, 64) if gpu else (8, 14, 32)

    def rhs(xp, u, p, t):
        hidden = xp.tanh(convolution(xp, u, p["w0"], p["b0"]))
        return convolution(xp, hidden, p["w1"], p["b1"])

    p = filters(rng := np.random.default_rng(6), 3, [channels] * 3)
    u0 = rng.normal(size=(count, side, side, channels)).astype(SINGLE)
    return Workload(rhs, u0, p, np.array([1.0]), 1e-3, 1e-4)


def nbody(gpu):
    """4,096 bodies under softened gravity, differentiated in their masses."""
    n, rng = 4096 if gpu else 256, np.random.default_rng(7)

    def rhs(xp, u, p, t):
        x, v = u[0], u[1]
        offsets = x[None] - x[:, None]
        strength = p["mass"] * ((offsets * offsets).sum(-1) + 0.25) ** -1.5
        return xp.stack([v, (strength[..., None] * offsets).sum(1)])

    u0 = rng.normal(size=(2, n, 3)) * np.array([1, 0.3])[:, None, None]
    p = {"mass": (rng.uniform(0.5, 1.5, n) / n).astype(SINGLE)}
    return Workload(rhs, u0.astype(SINGLE), p, np.linspace(0, 2, 3), 1e-4, 1e-6)


def vortices(gpu):
    """Vorticity on 512² points by a pseudo-spectral method, with a learned source."""
    n = 512 if gpu else 64
    kx, ky = np.meshgrid(np.fft.fftfreq(n, 1 / n), np.fft.rfftfreq(n, 1 / n), indexing="ij")
    squared = kx**2 + ky**2
    stream = (squared > 0) / np.maximum(squared, 1)
    operators = np.array(
        [1j * ky * stream, -1j * kx * stream, 1j * kx, 1j * ky, -squared], np.complex64
    )

    def rhs(xp, u, p, t):
        vx, vy, ux, uy, diffusion = xp.fft.irfft2(beside(xp, operators, u) * xp.fft.rfft2(u))
        learned = mlp(xp, p, u.reshape(-1, 1), 2).reshape(n, n)
        return p["nu"] * diffusion - vx * ux - vy * uy + 0.1 * learned

    white = np.random.default_rng(8).normal(size=(n, n))
    u0 = np.fft.irfft2(np.fft.rfft2(white) * np.exp(-squared / 18))
    p = weights([1, 8, 1], SINGLE) | {"nu": np.array([16 / n**2], SINGLE)}
    return Workload(rhs, (u0 / u0.std()).astype(SINGLE), p, np.linspace(0, 1, 3), 1e-4, 1e-5)


def mesh(gpu):
    """Messages along the 600,000 edges of a graph, from a 16-32-8 network."""
    n, rng = 100_000 if gpu else 1000, np.random.default_rng(9)
    heads = np.arange(n, dtype=np.int32).repeat(6)
    tails = (heads + rng.integers(1, 200, 6 * n, np.int32)) % n

    def rhs(xp, u, p, t):
        edges = xp.concatenate([u[beside(xp, tails, u)], u[beside(xp, heads, u)]], 1)
        return summed_at(xp, heads, mlp(xp, p, edges, 2), u) / 6 - u

    u0 = rng.normal(size=(n, 8)).astype(SINGLE)
    return Workload(rhs, u0, weights([16, 32, 8], SINGLE), np.array([2.0]), 1e-4, 1e-5)


def attention(gpu):
    """Self-attention and a feed-forward layer, on 64 sequences of 200 tokens."""
    count, tokens, size = (64, 200, 96) if gpu else (4, 50, 48)
    rng = np.random.default_rng(10)

    def rhs(xp, u, p, t):
        scores = (u @ p["query"]) @ xp.swapaxes(u @ p["key"], 1, 2) / size**0.5
        shares = xp.exp(4 * xp.tanh(scores / 4))
        mixed = (shares / shares.sum(-1)[..., None]) @ (u @ p["value"])
        return mixed + mlp(xp, p, u, 2, "silu")

    p = weights([size, 3 * size, size], SINGLE)
    for name in ("query", "key", "value"):
        p[name] = (rng.normal(size=(size, size)) / size**0.5).astype(SINGLE)
    u0 = rng.normal(size=(count, tokens, size)).astype(SINGLE)
    return Workload(rhs, u0, p, np.array([1.0]), 1e-3, 1e-4)


def oscillators(gpu):
    """6,000 phases in double precision, each pair coupled by how far apart the two sit."""
    n, rng = 6000 if gpu else 300, np.random.default_rng(11)
    sites = rng.uniform(0, 1, n)

    def rhs(xp, u, p, t):
        x = xp.asarray(beside(xp, sites, u))
        reach = xp.exp(-p["decay"] * (x[:, None] - x) ** 2)
        return p["pace"] + p["gain"] * (reach * xp.sin(u - u[:, None])).mean(1)

    p = {"pace": rng.normal(size=n), "gain": np.array([4.0]), "decay": np.array([9.0])}
    return Workload(rhs, rng.uniform(0, 3, n), p, np.linspace(0, 2, 5), 1e-6, 1e-8)


def closure(gpu):
    """Spectral diffusion on 24 grids of 90 × 90, with a 5 × 5 convolutional closure."""
    count, n = (24, 90) if gpu else (2, 30)
    k = np.fft.fftfreq(n, 1 / n)
    damping = -(k[:, None] ** 2 + k[: n // 2 + 1] ** 2).astype(SINGLE) * (20 / n**2)

    def rhs(xp, u, p, t):
        hidden = xp.tanh(convolution(xp, u[..., None], p["w0"], p["b0"]))
        hidden = xp.tanh(convolution(xp, hidden, p["w1"], p["b1"]))
        learned = convolution(xp, hidden, p["w2"], p["b2"])[..., 0]
        return xp.fft.irfft2(beside(xp, damping, u) * xp.fft.rfft2(u)) + learned

    p = filters(rng := np.random.default_rng(12), 5, [1, 24, 24, 1])
    u0 = rng.normal(size=(count, n, n)).astype(SINGLE)
    return Workload(rhs, u0, p, np.linspace(0, 1, 3), 1e-3, 1e-4)


def patterns(gpu):
    """Two species that react and diffuse in a periodic box of 96³ cells."""
    n, rng = 96 if gpu else 20, np.random.default_rng(13)

    def rhs(xp, u, p, t):
        spread = sum(xp.roll(u, step, axis) for step in (-1, 1) for axis in (1, 2, 3)) - 6 * u
        growth = u[0] * u[1] ** 2
        reaction = xp.stack([p["feed"] * (1 - u[0]) - growth, growth - p["loss"] * u[1]])
        return p["diffusion"][:, None, None, None] * spread + reaction

    p = {"feed": [0.04], "loss": [0.1], "diffusion": [0.1, 0.05]}
    p = {name: np.array(value, SINGLE) for name, value in p.items()}
    u0 = rng.uniform(0.2, 0.6, (2, n, n, n)).astype(SINGLE)
    return Workload(rhs, u0, p, np.linspace(0, 20, 3), 1e-4, 1e-5)


def neurons(gpu):
    """5,000 rate neurons, differentiated in all their 25 million weights."""
    n, rng = 5000 if gpu else 600, np.random.default_rng(14)
    p = {"w": (1.5 * rng.normal(size=(n, n)) / n**0.5).astype(SINGLE), "b": np.zeros(n, SINGLE)}

    def rhs(xp, u, p, t):
        return p["w"] @ xp.tanh(u) + p["b"] - u

    return Workload(rhs, rng.normal(size=n).astype(SINGLE), p, np.linspace(0, 5, 6), 1e-4, 1e-5)


def neighbours(gpu):
    """40,000 nodes, each passing the mean of 8 others through a 64-128-64 network."""
    n, rng = 40_000 if gpu else 500, np.random.default_rng(15)
    others = rng.integers(0, n, (n, 8), np.int32)

    def rhs(xp, u, p, t):
        return mlp(xp, p, u[beside(xp, others, u)].mean(1), 2) - u

    u0 = rng.normal(size=(n, 64)).astype(SINGLE)
    return Workload(rhs, u0, weights([64, 128, 64], SINGLE), np.array([2.0]), 1e-3, 1e-4)


def waves(gpu):
    """Burgers' equation on 600 lines of 1,000 points, spectrally and in double precision."""
    lines, n = (600, 1000) if gpu else (8, 200)
    k = np.fft.rfftfreq(n, 1 / n)
    slope, curvature = 1j * k * (k < n / 3), -((k / n) ** 2)

    def rhs(xp, u, p, t):
        flux, spectrum = xp.fft.rfft(p["speed"] * u * u), xp.fft.rfft(u)
        damped = p["nu"] * beside(xp, curvature, u) * spectrum
        return xp.fft.irfft(damped - beside(xp, slope, u) * flux / n)

    white = np.random.default_rng(16).normal(size=(lines, n))
    u0 = np.fft.irfft(np.fft.rfft(white) * np.exp(-k / 10))
    p = {"speed": np.array([2.0]), "nu": np.array([8.0])}
    return Workload(rhs, u0 / u0.std(), p, np.linspace(0, 10, 3), 1e-6, 1e-8)


HEAVY = {w.__name__: w for w in (big, images, nbody, vortices, mesh)}
OTHERS = {
    w.__name__: w for w in (attention, oscillators, closure, patterns, neurons, neighbours, waves)
}
