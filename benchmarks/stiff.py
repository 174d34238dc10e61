"""Time the stiff solvers against SciPy and CasADi.

    python stiff.py [--gpu] [--only column grid brusselator network] [CELLS ...]

column       The Freundlich column. SciPy is given the same `f`, tolerances and save times, and the
             Jacobian's band. Errors are against SciPy's LSODA at a tolerance of 1e-11. Then, as the
             grid is refined, the gradient in a 1-10-20-10-1 network that stands for the isotherm.
grid         A solve of the Brusselator on a periodic 64 x 64 grid. SciPy's BDF has the pattern.
brusselator  Its gradient on 32 x 32 cells, in two rates for each cell.
network      The gradient of 300 reactions among 150 species, in their rates, which span 8 decades.

CasADi's CVODES has the exact sparse Jacobian, states in a fill-reducing order, and the faster of
its sparse LU and QR. Its network is compiled to C, and its grid runs in its virtual machine.
In the last three, errors are relative to the largest element of our result at a tolerance of 1e-11.
A peer runs at several tolerances, and each of our times is set against the peer's at the same
error, interpolated between them.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp
from scipy.sparse import csr_array, diags, identity, kron, kronsum
from scipy.sparse.linalg import splu

import neuralode as node

DAYS = np.linspace(0, 10_000, 101)
TOLERANCES = {"rtol": 1e-6, "atol": 1e-8}
ISOTHERM = node.pde.Freundlich(k_f=1.016 / 2880, n=0.874)
net = node.MLP([1, 10, 20, 10, 1], np.tanh, final_activation=node.sigmoid)


def transport(c):
    grid = node.pde.Grid1D(1.0, len(c))
    return grid.diffusion(c, 5e-4, node.pde.Dirichlet(1.0), node.pde.Robin(1.0, 0.1))


def freundlich(c, p, t):
    return transport(c) / ISOTHERM.retardation(c, 0.29, 2880.0)


def learned(c, p, t):
    return transport(c) * net(p, c[:, None])[:, 0]


def simulate(rhs, c0, p=None):
    problem = node.ODEProblem(rhs, c0, (0.0, DAYS[-1]), p)
    return node.solve(problem, node.Rodas5P(), saveat=DAYS, **TOLERANCES)


def with_scipy(cells, **options):
    span = (0.0, DAYS[-1])
    return solve_ivp(
        lambda t, c: freundlich(c, None, t), span, np.zeros(cells), t_eval=DAYS, **options
    ).y.T


def timed(call, repeats=7):
    """The result on the host, and the median milliseconds after a first call, or else of that."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = node.cpu(call())
        times.append(1e3 * (time.perf_counter() - start))
    return result, statistics.median(times[1:] or times)


def race(cells, put):
    exact = with_scipy(cells, method="LSODA", lband=1, uband=1, rtol=1e-11, atol=1e-13)
    band = diags([1.0, 1.0, 1.0], [-1, 0, 1], (cells, cells))
    c0, solve = put(np.zeros(cells)), node.jit(lambda c0: simulate(freundlich, c0).u)
    calls = {
        "Rodas5P": lambda: solve(c0),
        "SciPy BDF": lambda: with_scipy(cells, method="BDF", jac_sparsity=band, **TOLERANCES),
        "SciPy LSODA": lambda: with_scipy(cells, method="LSODA", lband=1, uband=1, **TOLERANCES),
    }
    times = {}
    for name, call in calls.items():
        u, times[name] = timed(call)
        ratio, error = times[name] / times["Rodas5P"], np.abs(u - exact).max()
        print(f"solve     {cells:6} cells {times[name]:9.2f} ms {ratio:6.1f}x  ", end="")
        print(f"{name}, error {error:.1e}")


def scaling(sizes, put):
    def loss(p, c0):
        solution = simulate(learned, c0, p)
        return np.mean((solution.u[:, -1] - 0.05) ** 2), solution.stats.naccept

    gradient, p, times = node.jit(node.grad(loss, has_aux=True)), put(net.init(0)), []
    for cells in sizes:
        c0 = put(np.zeros(cells))
        first = timed(lambda c0=c0: gradient(p, c0), 0)[1] / 1e3
        (_, steps), elapsed = timed(lambda c0=c0: gradient(p, c0), 2)
        times.append(elapsed)
        print(f"gradient  {cells:6} cells {elapsed:9.2f} ms {elapsed / times[0]:6.1f}x  ", end="")
        print(f"{steps} steps, first call {first:.1f} s")


class Model(NamedTuple):
    f: Callable
    u0: np.ndarray
    p: np.ndarray
    times: np.ndarray
    pattern: csr_array
    in_casadi: Callable  # f on its symbols, with the state and the parameters flattened


def brusselator(n):
    """After Hairer and Wanner's BRUSS-2D, without its source."""
    x, y = np.meshgrid(*[np.arange(n) / n] * 2, indexing="ij")
    u0 = np.stack([22 * y * (1 - y) ** 1.5, 27 * x * (1 - x) ** 1.5])
    p = np.stack([1 + 0.2 * np.sin(2 * np.pi * x), 3.4 + 0.2 * np.cos(2 * np.pi * y)])
    mixing = 0.1 * n**2
    ring = diags([1.0, 1.0, -2.0, 1.0, 1.0], [1 - n, -1, 0, 1, n - 1], (n, n))
    laplacian = kron(identity(2), kronsum(ring, ring)).tocsc()

    def f(u, p, t):
        around = np.roll(u, 1, 1) + np.roll(u, -1, 1) + np.roll(u, 1, 2) + np.roll(u, -1, 2)
        made = u[0] ** 2 * u[1] - p[1] * u[0]
        return mixing * (around - 4 * u) + np.stack([p[0] - u[0] + made, -made])

    def in_casadi(ca, u, p):
        (a, b), (feed, back) = ca.vertsplit(u, n * n), ca.vertsplit(p, n * n)
        made = a**2 * b - back * a
        return mixing * (ca.DM(laplacian) @ u) + ca.vertcat(feed - a + made, -made)

    pattern = csr_array(abs(laplacian) + kron(np.ones((2, 2)), identity(n * n)) != 0)
    return Model(f, u0, p, np.linspace(1.15, 11.5, 10), pattern, in_casadi)


def network(species=150, reactions=300):
    """Random reactions A + B → C + D, in the logarithms of their rates."""
    rng, each = np.random.default_rng(0), np.arange(reactions)
    a, b, c, d = np.transpose([rng.choice(species, 4, replace=False) for _ in each])
    taken, made = (
        csr_array((np.ones(2 * reactions), (np.r_[pair], np.r_[each, each])), (species, reactions))
        for pair in ((a, b), (c, d))
    )
    change = made - taken

    def f(u, p, t):
        return change @ (np.exp(p) * u[a] * u[b])

    def in_casadi(ca, u, p):
        return ca.DM(kron([[1]], change).tocsc()) @ (ca.exp(p) * u[a.tolist()] * u[b.tolist()])

    u0, p = rng.uniform(0.5, 1.5, species), np.log(10) * rng.uniform(-2, 6, reactions)
    pattern = csr_array(abs(change) @ taken.T + identity(species) != 0)
    return Model(f, u0, p, np.logspace(-3, 1.5, 10), pattern, in_casadi)


def ours(model, solver, put, differentiate):
    """A function of the tolerance: the saved states, or the gradient of their mean square."""

    def states(p, u0, rtol):
        problem = node.ODEProblem(model.f, u0, (0.0, model.times[-1]), p)
        return node.solve(problem, solver, saveat=model.times, rtol=rtol, atol=rtol / 100).u

    call = node.jit(node.grad(lambda *x: np.mean(states(*x) ** 2)) if differentiate else states)
    p, u0 = put(model.p), put(model.u0)
    return lambda rtol: call(p, u0, np.float64(rtol))


def scipy_states(model, rtol):
    def f(t, u):
        return model.f(u.reshape(model.u0.shape), model.p, t).ravel()

    options = {"rtol": rtol, "atol": rtol / 100, "jac_sparsity": model.pattern}
    span = (0.0, model.times[-1])
    return lambda: solve_ivp(f, span, model.u0.ravel(), "BDF", model.times, **options).y.T


def casadi_gradient(model, rtol, linear_solver, compiled=False):
    import casadi as ca

    dominant = (model.pattern + model.u0.size * identity(model.u0.size)).tocsc()
    rank = splu(dominant, "MMD_AT_PLUS_A", options={"SymmetricMode": True}).perm_c
    order = np.argsort(rank)
    u, p = ca.SX.sym("u", model.u0.size), ca.SX.sym("p", model.p.size)
    ode = {"x": u, "p": p, "ode": model.in_casadi(ca, u[rank.tolist()], p)[order.tolist()]}
    options = {"reltol": rtol, "abstol": rtol / 100, "linear_solver": linear_solver}
    if compiled:
        options |= {"jit": True, "compiler": "shell", "jit_options": {"flags": ["-O1"]}}
    solve = ca.integrator("solve", "cvodes", ode, 0.0, model.times, options)
    p = ca.MX.sym("p", model.p.size)
    states = solve(x0=model.u0.ravel()[order], p=p)["xf"]
    # A sum keeps the adjoint near 1, where the absolute tolerance suits it.
    gradient = ca.Function("gradient", [p], [ca.gradient(ca.sumsqr(states), p) / states.numel()])
    return lambda: gradient(model.p.ravel()).full()


def fastest_casadi(model):
    """`casadi_gradient` as a function of the tolerance."""
    times = {x: timed(casadi_gradient(model, 1e-4, x), 0)[1] for x in ("csparse", "qr")}
    best, compiled = min(times, key=times.get), model.u0.size < 1000
    return f"CVODES with {best}", lambda rtol: casadi_gradient(model, rtol, best, compiled)


def large_race(name, model, put, differentiate):
    calls = {x.__name__: ours(model, x(), put, differentiate) for x in (node.Rodas5P, node.BDF)}
    for label, call in calls.items():
        print(f"{name:12} {label}: first call {timed(lambda c=call: c(1e-3), 0)[1] / 1e3:.1f} s")
    exact = node.cpu(calls["BDF"](1e-11)).ravel()

    def measured(label, rtol, call, repeats):
        result, elapsed = timed(call, repeats)
        error = np.abs(result.ravel() - exact).max() / np.abs(exact).max()
        line = f"{name:12} {label:20} rtol {rtol:.0e} {elapsed:9.1f} ms, error {error:.1e}"
        return line, np.log(error), np.log(elapsed)

    curve = []
    if differentiate and not importlib.util.find_spec("casadi"):
        print(f"{name:12} CasADi is not installed")
    else:
        scipy = "SciPy BDF", lambda rtol: scipy_states(model, rtol)
        label, peer = fastest_casadi(model) if differentiate else scipy
        for rtol in (1e-4, 1e-6, 1e-8):
            try:
                line, *point = measured(label, rtol, peer(rtol), 0)
                curve.append(point)
            except RuntimeError as error:
                line = f"{name:12} {label:20} rtol {rtol:.0e} failed: {str(error).splitlines()[-1]}"
            print(line, flush=True)
    for label, call in calls.items():
        for rtol in (1e-4, 1e-6):
            line, error, elapsed = measured(label, rtol, lambda c=call, r=rtol: c(r), 1)
            # Below the peer's smallest error, its time for that one counts.
            if curve and error <= max(curve)[0]:
                ratio = np.exp(np.interp(error, *np.transpose(sorted(curve))) - elapsed)
                line += f", {ratio:.1f}x at that error"
            print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cells", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--gpu", action="store_true")
    cases = ["column", "grid", "brusselator", "network"]
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    args = parser.parse_args()
    put = node.gpu if args.gpu else node.cpu
    if "column" in args.only:
        race(args.cells[0], put)
        scaling(args.cells, put)
    if "grid" in args.only:
        large_race("grid", brusselator(64), put, differentiate=False)
    if "brusselator" in args.only:
        large_race("brusselator", brusselator(32), put, differentiate=True)
    if "network" in args.only:
        large_race("network", network(), put, differentiate=True)
