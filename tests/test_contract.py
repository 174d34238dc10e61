"""The calls that programs are written against. Arguments may be added, but none may change."""

import inspect

import numpy as np
import pytest

import neuralode as node

# Where a default is written `...`, it is the library's to choose.
SIGNATURES = {
    "ODEProblem": lambda f, u0, tspan, p=None, *, mass_matrix=None: 0,
    "EnsembleProblem": lambda problem, *, u0=None, p=None, tspan=None: 0,
    "solve": lambda problem, solver=..., *, u0=..., p=..., saveat=None, rtol=..., atol=...,
    dt=None, adaptive=True, dtmax=None, tstops=(), maxiters=1_000_000, events=(), sensealg=None,
    compile="auto", throw=True, executor=None: 0,
    "Event": lambda condition, affect=None, *, direction=0, terminal=False, max_firings=None: 0,
    "TimedEvent": lambda times, affect, values=None: 0,
    "Interpolated": lambda times, values, kind="linear": 0,
    "gpu": lambda tree, dtype=None: 0,
    "cpu": lambda tree: 0,
    "grad": lambda f, argnums=0, has_aux=False: 0,
    "value_and_grad": lambda f, argnums=0, has_aux=False: 0,
    "jacobian": lambda f, argnums=0: 0,
    "hessian": lambda f, argnums=0: 0,
    "jvp": lambda f, primals, tangents: 0,
    "vjp": lambda f, *primals: 0,
    "jit": lambda f: 0,
    "check_gradient": lambda f, x: 0,
    "Dense": lambda n_in, n_out, activation=None: 0,
    "MLP": lambda sizes, activation=np.tanh, final_activation=None: 0,
    "MonotoneMLP": lambda sizes, activation=np.tanh, final_activation=None, *, increasing=True: 0,
    "Conv1d": lambda c_in, c_out, kernel, activation=None, *, stride=1, padding="same": 0,
    "Conv2d": lambda c_in, c_out, kernel, activation=None, *, stride=1, padding="same": 0,
    "Chain": lambda *layers: 0,
    "NeuralODE": lambda net, tspan, solver=..., **options: 0,
    "flatten": lambda tree: 0,
    "sciml_train": lambda loss, p0, opt=None, data=None, *, maxiters=None, epochs=None,
    callback=None, bounds=None, save_best=True, compile="auto", progress="auto",
    checkpoint=None: 0,
    "Adam": lambda lr=...: 0,
    "AdamW": lambda lr=...: 0,
    "Descent": lambda lr=...: 0,
    "BFGS": lambda *, initial_stepnorm=None, gtol=None: 0,
    "LBFGS": lambda *, initial_stepnorm=None, gtol=None: 0,
    "SciPy": lambda method=...: 0,
    "least_squares": lambda residuals, p0, *, bounds=None, maxiters=None, callback=None: 0,
    "save": lambda path, tree: 0,
    "load": lambda path: 0,
    "read_table": lambda path, *, sheet=None, header="auto": 0,
}  # fmt: skip


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_holds(name):
    actual = inspect.signature(getattr(node, name)).parameters
    for position, promised in enumerate(inspect.signature(SIGNATURES[name]).parameters.values()):
        found = actual[promised.name]
        if promised.kind is promised.POSITIONAL_OR_KEYWORD:
            assert (found.kind, list(actual).index(found.name)) == (promised.kind, position)
        if promised.default not in (promised.empty, ...):
            assert found.default == promised.default


def test_the_other_names_exist():
    names = """
        Tsit5 DP5 BS3 Vern7 RK4 Euler Rodas5P Rosenbrock23 SolverError custom_vjp stop_gradient
        DiscreteAdjoint InterpolatingAdjoint GaussAdjoint QuadratureAdjoint BacksolveAdjoint
        ForwardSensitivity VectorizedVJP TapeVJP FiniteDiffVJP sigmoid relu softplus gelu silu rbf
    """
    assert {*names.split(), *SIGNATURES} <= set(node.__all__)
