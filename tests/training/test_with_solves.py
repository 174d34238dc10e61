"""Networks, solves and optimisers together, in single precision on either device."""

import numpy as np
import pytest
from scipy.linalg import expm

import neuralode as node
from neuralode.tracing import trees
from neuralode.tracing.devices import to_host


def on(xp, tree):
    return trees.map_leaves(lambda x: xp.asarray(x, np.float32), tree)


def is_float32_on(xp, tree):
    return all(isinstance(x, xp.ndarray) and x.dtype == np.float32 for x in trees.leaves(tree))


def test_a_float64_constant_in_an_activation_leaves_training_in_float32(xp):
    layer = node.Dense(2, 1, lambda x: node.sigmoid(x) * 2 * np.float64(100))
    x = on(xp, np.random.default_rng(0).normal(size=(16, 2)))
    y = layer(on(xp, {"w": np.array([[0.5], [-0.3]]), "b": np.array([0.2])}), x)
    seen = []
    fit = node.sciml_train(
        lambda w: np.mean((layer(w, x) - y) ** 2), on(xp, layer.init()), node.Adam(0.05),
        maxiters=300, callback=lambda state, _: seen.append(state),
    )  # fmt: skip
    assert is_float32_on(xp, (y, fit.minimizer, seen[0].p, seen[0].grad))
    np.testing.assert_allclose(to_host(fit.minimizer["w"]), [[0.5], [-0.3]], atol=1e-3)


def test_a_relu_network_trains_on_pairs_of_an_array_and_a_python_float(xp):
    net = node.MLP([2, 16, 1], node.relu)
    points = np.random.default_rng(0).normal(size=(20, 2))
    data = [(on(xp, x), float(abs(x[0]) - x[1])) for x in points]

    def loss(weights, x, y):
        return (net(weights, x)[0] - y) ** 2

    start = on(xp, net.init())
    before = node.sciml_train(loss, start, node.Adam(0.01), data, epochs=0)
    after = node.sciml_train(loss, start, node.Adam(0.01), data, epochs=20)
    assert after.minimum < 0.05 * before.minimum
    assert is_float32_on(xp, after.minimizer)


def sorption_model(xp, sensealg, **options):
    """The loss and the flat start of a short column with a learned stencil and retardation."""
    net = node.MLP([1, 3, 1], final_activation=node.sigmoid)
    weights, rebuild = node.flatten(net.init(dtype=np.float32))
    start = on(xp, np.concatenate([weights, [0.1, -1.1, 1.05, 0.7]]))

    def rhs(c, p, t):
        outlet, centre, neighbour, exponent = p[-4:]
        left = np.concatenate([np.ones(1), c[:-1]])
        right = np.concatenate([c[1:], outlet * 0.04 * (c[-2:-1] - c[-1:])])
        gate = net(rebuild(p[:-4]), c.reshape(-1, 1)).reshape(-1)
        return gate * 10.0**-exponent * (neighbour * (left + right) + 2 * centre * c)

    problem = node.ODEProblem(rhs, xp.zeros(4, np.float32), (0.0, 10.0))

    def loss(p):
        sol = node.solve(problem, p=p, saveat=[5.0, 10.0], sensealg=sensealg, **options)
        return np.mean((sol.u[:, -1] - 0.05) ** 2) + 1e-2 * (p[-3] + p[-2]) ** 2

    return loss, start


EAGER_TAPE = node.InterpolatingAdjoint(autojacvec=node.TapeVJP(compile=False))


def test_the_sorption_model_on_a_tape_has_the_compiled_gradient_of_the_cpu(xp):
    loss, start = sorption_model(np, node.DiscreteAdjoint())
    expected = node.grad(loss)(start)
    loss, start = sorption_model(xp, EAGER_TAPE)
    gradient = node.grad(loss)(start)
    assert is_float32_on(xp, gradient)
    np.testing.assert_allclose(to_host(gradient), expected, atol=1e-3 * np.abs(expected).max())


def test_every_optimiser_lowers_the_sorption_loss_on_a_tape(xp):
    loss, p = sorption_model(xp, EAGER_TAPE, dt=2.5, adaptive=False)
    for opt in (node.Adam(0.005), node.BFGS(), node.LBFGS()):
        with pytest.warns(node.EagerWarning):
            fit = node.sciml_train(loss, p, opt, maxiters=2)
        assert fit.iterations == 2 and fit.minimum < fit.history[0]
        p = fit.minimizer
        assert is_float32_on(xp, p)


def test_a_trial_whose_solve_fails_is_backed_away_from_but_the_start_raises():
    problem = node.ODEProblem(lambda u, p, t: p * u * u, 1.0, (0.0, 1.0))  # blows up for p >= 1

    def loss(p):
        return (node.solve(problem, p=p, saveat=[1.0]).u_final - 4) ** 2

    fit = node.sciml_train(loss, 0.0, node.BFGS(initial_stepnorm=10))
    assert fit.converged and fit.minimizer == pytest.approx(0.75, abs=1e-5)
    assert node.sciml_train(loss, 0.0, node.Adam(2.4), maxiters=1).minimizer == pytest.approx(0.6)
    with pytest.raises(node.SolverError):
        node.sciml_train(loss, 2.0)


def test_a_linear_neural_ode_is_the_matrix_exponential_and_learns_its_matrix(xp):
    layer = node.NeuralODE(node.Dense(2, 2), (0.0, 0.5), rtol=1e-5)
    matrix, x = np.array([[-0.1, 2], [-2, -0.1]]), np.random.default_rng(0).normal(size=(5, 2))
    y = layer(on(xp, {"w": matrix, "b": np.zeros(2)}), x)
    assert is_float32_on(xp, y)
    np.testing.assert_allclose(to_host(y), x @ expm(0.5 * matrix), atol=1e-4)
    fit = node.sciml_train(lambda w: np.sum((layer(w, x) - y) ** 2), on(xp, layer.init()))
    np.testing.assert_allclose(to_host(fit.minimizer["w"]), matrix, atol=1e-2)
