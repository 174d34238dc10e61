"""Time Rodas5P on the sorption column: against SciPy's BDF, and as the grid is refined.

    python stiff.py [--gpu] [CELLS ...]

The solve is that of the Freundlich column. SciPy is given the same `f`, tolerances and save times,
and the Jacobian's band. Errors are against SciPy's LSODA at a tolerance of 1e-11. The gradient is
in the weights of a 1-10-20-10-1 network that stands in for the isotherm.
"""

import argparse
import statistics
import time

import numpy as np
from scipy.integrate import solve_ivp
from scipy.sparse import diags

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
    """The result on the host, and the median time in milliseconds after a first call."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = node.cpu(call())
        times.append(1e3 * (time.perf_counter() - start))
    return result, statistics.median(times[1:])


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
        (_, steps), elapsed = timed(lambda c0=c0: gradient(p, c0))
        times.append(elapsed)
        print(
            f"gradient  {cells:6} cells {elapsed:9.2f} ms {elapsed / times[0]:6.1f}x  {steps} steps"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cells", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    put = node.gpu if args.gpu else node.cpu
    race(args.cells[0], put)
    scaling(args.cells, put)
