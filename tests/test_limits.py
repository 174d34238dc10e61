"""Past each limit of docs/limits.md comes a refusal, under caps on memory and time."""

import pytest

from support.processes import output_of, python

CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import numpy as np, neuralode as node

def solve(f, u0=1.0, solver=node.Tsit5(), **options):
    return node.solve(node.ODEProblem(f, u0, (0, 1)), solver, compile=True, **options)

def decay(u, p, t):
    return -u

def square(u, p, t):
    return -u * u

def endless(u, p, t):
    while True:
        u = np.sin(u)

def ladder(u, p, t):
    return next((k for k in range(100) if u < k), 0.0)

def branches(u, p, t):
    return [1.0 if x > 0 else 2.0 for x in u]

def huge(name):
    with open(path := {folder!r} + name, "wb") as file:
        file.truncate(2**33)
    return path

try:
    {call}
except (node.TraceError, node.CompileError, ValueError, MemoryError) as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        ("solve(endless)", "200,000 operations"),
        ("solve(ladder)", "48"),
        ("solve(branches, np.ones(30))", "128"),
        ("solve(lambda u, p, t: np.sort(u), np.ones(10**5))", "1024"),
        ("solve(decay, np.ones(10**5), saveat=1e-5)", "2,147,483,647"),
        ("solve(decay, saveat=1e-12)", "100,000,000"),
        ("solve(lambda u, p, t: np.mean(u) - u, np.ones(10**5), node.Rodas5P())", "67,108,864"),
        (
            "node.grad(lambda u: solve(square, u, dtmax=1e-4).u_final[0])(np.ones(10**4))",
            "checkpoints",
        ),
        ("node.read_table(huge('/table.csv'))", "268,435,456"),
        ("node.load(huge('/tree.npz'))", "max_bytes"),
    ],
)
def test_a_refusal_names_the_limit(call, limit, tmp_path):
    code = CAPPED.format(call=call, folder=str(tmp_path))
    assert limit in output_of(python(code, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"))
