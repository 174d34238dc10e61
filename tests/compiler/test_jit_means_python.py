"""A compiled function or loss does what the same code does on plain arrays."""

import collections
import itertools
import logging
import math
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
from numpy.random import normal

import neuralode as node
from neuralode.errors import EagerWarning, TraceError

X = np.array([0.3, 1.2, -0.7])
DATA = np.arange(20.0)


def seeded(rng):
    rng.bit_generator.state = np.random.default_rng(5).bit_generator.state
    np.random.seed(5)
    random.seed(5)


def drawing(kind, rng):
    model, sample = types.SimpleNamespace(rng=rng), rng.standard_normal

    def then_branches(x, given):
        noise = rng.normal()
        return x * noise if x[0] > noise else x - noise

    def into_a_buffer(x, given):
        noise, out = rng.normal(), np.zeros(3)
        out[0] = x[0] * noise
        return out

    def unused(x, given):
        rng.random(7)
        return x + rng.random()

    return locals().get(kind) or {
        "captured": lambda x, given: x + rng.normal(size=3) * rng.uniform(0, 2),
        "passed": lambda x, given: x * given.exponential(),
        "attribute": lambda x, given: x * model.rng.poisson(30),
        "method": lambda x, given: x + sample(3),
        "global": lambda x, given: x * np.random.rand(3) + normal(),
        "Python's": lambda x, given: x * random.gauss(0, 1),
        "batch": lambda x, given: x * DATA[rng.choice(20, 4, replace=False)].sum(),
        "gradient": lambda x, given: node.grad(lambda x: np.sum((x - rng.normal()) ** 2))(x),
        "made inside": lambda x, given: x + np.random.default_rng(1).normal(),
    }[kind]  # fmt: skip


def calls(f, rng, xp=np):
    seeded(rng)
    return [node.cpu(f(xp.asarray(X), rng)) for _ in range(4)], rng.random()


@pytest.mark.parametrize(
    "kind",
    "captured,passed,attribute,method,global,Python's,batch,gradient,made inside,then_branches,"
    "into_a_buffer,unused".split(","),
)
def test_each_call_draws_what_python_would(kind, xp):
    rng = np.random.default_rng()
    f = drawing(kind, rng)
    (found, next_draw), (expected, expected_draw) = calls(node.jit(f), rng, xp), calls(f, rng)
    np.testing.assert_allclose(found, expected, rtol=1e-13)
    assert next_draw == expected_draw


def shuffles(x, rng):
    order = np.arange(3)
    rng.shuffle(order)
    return x[order]


@pytest.mark.parametrize(
    "f",
    [
        shuffles,
        lambda x, rng: x + rng.normal() if x[0] > 0 else x,
        lambda x, rng: x + rng.normal(x[0]),
        lambda x, rng: x + scipy.stats.norm.rvs(random_state=rng),
        lambda x, rng: x + scipy.stats.bernoulli.rvs(0.5),
    ],
)
def test_draws_that_cannot_be_inputs_run_eagerly(f):
    rng = np.random.default_rng()
    with pytest.warns(EagerWarning):
        found = calls(node.jit(f), rng)
    np.testing.assert_allclose(found[0], calls(f, rng)[0])


def test_a_noisy_fit_has_the_history_of_an_eager_one():
    def losses(compile):
        rng = np.random.default_rng(0)
        return node.sciml_train(
            lambda p: (p - rng.normal()) ** 2, 1.0, node.Adam(0.05), maxiters=50, compile=compile
        ).history

    np.testing.assert_allclose(losses(True), losses(False), rtol=1e-12)


def test_a_callback_may_change_what_the_loss_reads():
    def history(compile):
        schedule = types.SimpleNamespace(target=1.0, seen=[])

        def callback(state, value):
            schedule.seen.append(value)
            schedule.target = 1.0 + (state.iteration >= 3)

        def loss(p):
            return (p - schedule.target) ** 2 + 0 * len(schedule.seen)

        options = {"maxiters": 6, "callback": callback, "compile": compile}
        return node.sciml_train(loss, 0.0, node.Adam(0.1), **options).history

    with pytest.warns(EagerWarning, match="callback changes"):
        np.testing.assert_allclose(history("auto"), history(False))
    with pytest.raises(TraceError, match="callback changes"):
        history(True)


def test_batches_of_a_shuffled_table_share_a_program():
    rows, traced = pd.Series(DATA).sample(frac=1, random_state=0), []

    def loss(p, y):
        traced.append(None)
        return np.mean((p - y) ** 2)

    batches = [rows.iloc[k : k + 5] for k in range(0, 20, 5)]
    node.sciml_train(loss, 0.0, node.Adam(), data=batches, epochs=1, compile=True)
    assert len(traced) == 1


def test_a_frozen_number_is_a_float():
    def loss(p):
        return (p["a"] - (p["k"] if type(p["k"]) is float else 0)) ** 2

    p0, frozen = {"a": 0.0, "k": 2.0}, {"k": node.Frozen()}
    result = node.sciml_train(loss, p0, node.BFGS(), constraints=frozen, compile=True)
    assert result.minimizer["a"] == pytest.approx(2)


def with_memory(kind):
    box, batches, total = types.SimpleNamespace(step=0, on=0), itertools.cycle(DATA), np.zeros(3)

    def anneals(x):
        box.step += 1
        return x / box.step

    def switches(x):
        if x[0] > 5:
            box.on = 1
        return x + box.on

    def reads(x):
        return x + next(batches)

    def accumulates(x):
        total[:] += x
        return 2 * total

    history, queue, frame = [], [2.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0], pd.DataFrame({"w": [1.0]})

    def logs(x):
        history.append(x)
        return x * (1 if len(history) < 50 else 2)

    def pops(x):
        return x * queue.pop()

    def decays(x):
        frame["w"] *= 0.9
        return x * frame.w.values[0]

    class Counting:
        calls = 0

        def method(self, x):
            self.calls += 1
            return x * (1 if self.calls < 50 else 2)

    return (locals() | {"counts": Counting().method})[kind]


@pytest.mark.parametrize(
    "kind", "anneals switches reads accumulates logs pops decays counts".split()
)
def test_a_function_with_a_memory_runs_eagerly(kind):
    compiled, plain, inputs = node.jit(with_memory(kind)), with_memory(kind), [X, 30 * X, X]
    with pytest.warns(EagerWarning, match="test_jit_means_python"):
        found = [compiled(x) for x in inputs]
    np.testing.assert_allclose(found, [plain(x) for x in inputs])


@pytest.mark.parametrize("kind", [pd.Series, collections.UserDict, collections.ChainMap])
def test_a_callback_may_change_a_setting_in_a_librarys_container(kind):
    settings = kind({"target": 1.0})

    def callback(state, value):
        settings["target"] = 2.0

    with pytest.warns(EagerWarning, match="callback changes"):
        fit = node.sciml_train(
            lambda p: (p - settings["target"]) ** 2,
            *(0.0, node.Descent(0.4)),
            maxiters=30,
            callback=callback,
            save_best=False,
        )
    assert fit.minimizer == pytest.approx(2)


def test_the_check_takes_no_points_from_a_sampler():
    sobol = scipy.stats.qmc.Sobol(1, scramble=False)
    slope = node.grad(lambda p: p * sobol.random(1)[0, 0])
    assert [slope(1.0) for _ in range(4)] == [0, 0.5, 0.75, 0.25]


def test_the_check_leaves_no_trace(capsys, caplog):
    seen = types.SimpleNamespace(calls=0, losses=[])

    def loss(p):
        value = node.solve(node.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1), p)).u_final
        seen.calls += 1
        seen.losses.append(value)
        print("called")
        logging.warning("called")
        return value

    node.jit(node.grad(loss))(1.0)
    node.grad(loss)(1.0)
    assert seen.calls == len(seen.losses) == 2
    assert capsys.readouterr().out.count("called") == caplog.text.count("called") == 2


def test_a_loss_is_compared_on_both_sides_of_its_solve():
    problem = node.ODEProblem(lambda u, p, t: -p * u, np.ones(1), (0, 1))

    def before(p):
        return node.solve(problem, p=p if p.__class__ is np.ndarray else 2 * p).u_final

    def after(p):
        u = node.solve(problem, p=p).u_final
        return u if u.__class__ is np.ndarray else 2 * u

    for loss in (before, after):
        with pytest.warns(EagerWarning, match="another result"):
            assert node.jit(loss)(np.ones(1)) == pytest.approx(math.exp(-1), rel=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_no_difference(dtype):
    def f(x):
        weights = np.exp(x) / np.exp(x).sum()
        return np.array([weights.sum() - 1, np.mean(1e6 + x) - 1e6, (x[0] + 0.1) - 0.1 > x[0]])

    x = np.linspace(0.1, 3, 50, dtype=dtype)
    assert node.jit(f, eager_fallback=False)(x)[1] == pytest.approx(1.55, abs=0.2)


def best_so_far():
    best = {"value": np.inf}

    def loss(x):
        if x**2 < best["value"]:
            best["value"] = x**2
        return x**2

    return loss, best


def test_an_eager_loss_may_keep_its_best():
    loss, best = best_so_far()
    result = node.sciml_train(loss, 1.0, node.Adam(0.1), maxiters=5, compile=False)
    assert best["value"] == result.minimum


def test_no_made_up_result_stays_in_a_table_or_a_long_log():
    table, log = pd.DataFrame({"t": [0.0, 1.0]}), [0.0] * 2000
    problem = node.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1))

    def loss(p):
        u = node.solve(problem, p=p, saveat=[0.0, 1.0]).u
        table["model"] = u
        log.append(u[1])
        return u[1]

    node.jit(loss)(1.0)
    assert not any(isinstance(x, float) for x in [*table.model, *log[2000:]])


def guarded(x):
    try:
        with np.errstate(all="raise"):
            return np.log(8 - x)
    except FloatingPointError:
        return -100.0


def has_failed(k):
    problem = node.ODEProblem(lambda u, k, t: k * u * u, 1.0, (0, 1), k / 4.5)
    solution = node.solve(problem, throw=False)
    return -100.0 if solution.success is False else solution.u_final


@pytest.mark.parametrize("f", [guarded, has_failed, lambda x: {9: -100}.get(int(x), x)])
def test_what_only_python_can_tell_runs_eagerly(f):
    compiled = node.jit(f)
    with pytest.warns(EagerWarning):
        assert compiled(np.float64(1)) == pytest.approx(f(np.float64(1)))
    assert compiled(np.float64(9)) == -100


def test_a_while_loop_runs_eagerly():
    def halved(x):
        while x > 1e-3:
            x = x / 2
        return x

    with pytest.warns(EagerWarning, match="while x > 1e-3"):
        assert node.jit(halved)(1.0) == 2.0**-10
    with pytest.raises(TraceError, match="while"):
        node.jit(halved, eager_fallback=False)(1.0)


@np.errstate(over="ignore")
def test_python_errors_reach_the_users_except():
    def f(x):
        try:
            root = math.sqrt(x)
        except ValueError:
            root = -1.0
        try:
            big = 1 / math.exp(100 * x)
        except OverflowError:
            big = 7.0
        try:
            item = DATA[int(x)]
        except IndexError:
            item = 0.5
        with np.errstate(all="ignore"):
            return root + big + item + math.log(x * x + 1)

    compiled = node.jit(f, eager_fallback=False)
    for x in (0.01, -0.02, 9.0, 25.0):
        assert compiled(x) == pytest.approx(f(x))
    assert node.grad(f)(25.0) == pytest.approx(0.1 + 50 / 626)


def through_astype(y):
    y.astype(float, copy=False)[0] = 5
    return y


def through_einsum(y):
    np.einsum("ii->i", y)[:] *= 3
    np.einsum("ij->ji", y)[0, 1] = y[0, 1] ** 2
    return y


def through_an_element(y):
    y[0, 0, ...][...] = y[1, 1] * 2
    corner = y[..., 1, 0]
    corner += 1
    return y


@pytest.mark.parametrize("f", [through_astype, through_einsum, through_an_element])
def test_writes_go_through_views(f):
    y = np.array([[1.0, 2.0], [3.0, 4.0]])
    np.testing.assert_allclose(node.jit(f, eager_fallback=False)(y), f(y.copy()))
    assert node.check_gradient(lambda y: np.sum(f(y * 1) ** 2), y) < 1e-7


def test_integers_are_not_differentiated_in_silence():
    assert node.jvp(lambda x, y: x**2 * y, (3, 1.0), (1.0, 0.0)) == (9, 6)
    assert node.jvp(lambda k, y: DATA[k] * y, (3, 1.0), (0, 1.0)) == (3, 3)
    with pytest.warns(UserWarning, match="3.0 for 3"):
        assert node.grad(lambda x: x**2)(3) is None


def test_a_backward_rule_means_what_it_did_at_the_call():
    def loss(x):
        for c in (2.0, 3.0):
            scaled = node.custom_vjp(lambda x: c * x)  # noqa: B023
            scaled.defvjp(lambda x: (c * x, None), lambda _, seed: (c * seed,))  # noqa: B023
            x = scaled(x)
        return x

    assert node.grad(loss)(1.0) == node.jit(node.grad(loss))(1.0) == 6


class Settings(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    "p",
    [Settings(k=2.0), collections.OrderedDict(k=2.0), collections.defaultdict(int, k=2.0)],
    ids="own ordered default".split(),
)
def test_a_dict_keeps_its_class(p):
    found = node.jit(node.grad(lambda q: q["k"] ** 2 * (type(q) is type(p))))(p)
    assert type(found) is type(p)
    assert found == {"k": 4}


def test_threads_trace_side_by_side_and_leave_the_module_as_it_was():
    before, barrier = dict(globals()), threading.Barrier(4)

    def f(x, k):
        out = np.zeros(2)
        out[0], out[1] = math.exp(x) * k, max(float(x), 0)
        return out.sum()

    def work(k):
        barrier.wait()
        return [node.grad(f)(0.0 + n, k) for n in range(1, 30)]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, range(4)))
    np.testing.assert_allclose(found, np.outer(range(4), np.exp(range(1, 30))) + 1)
    assert globals().keys() == before.keys()
    assert all(globals()[name] is value for name, value in before.items())


@pytest.mark.parametrize("view", [np.diagonal, np.diag, lambda m: np.broadcast_to(m[0], (2, 3))[1]])
def test_a_read_only_view_follows_its_array(view):
    def f(x):
        m = np.outer(x, x)
        seen = view(m)
        m[0, 0] = 5 * x[1]
        return seen @ x

    assert node.jit(f, eager_fallback=False)(X) == pytest.approx(f(X))


def test_a_write_to_a_read_only_view_stays_there():
    def f(x):
        m = np.outer(x, x)
        diagonal = np.diag(m)
        diagonal[0] = 9
        return diagonal, m

    diagonal, m = node.jit(f, eager_fallback=False)(X)
    np.testing.assert_allclose(diagonal, [9, *X[1:] ** 2])
    np.testing.assert_allclose(m, np.outer(X, X))


def test_a_difference_once_seen_is_looked_for_at_every_call():
    def f(x):
        return np.maximum(x, 0) * (2 if x.__class__ is np.ndarray else 3)

    compiled = node.jit(f)
    with pytest.warns(EagerWarning, match="another result"):
        assert compiled(-np.ones(1)) == 0
    assert compiled(np.ones(1)) == 2


def test_a_difference_that_saturation_hides_is_noticed():
    def f(x):
        return np.tanh(x / 100 + (10 if x.__class__ is np.ndarray else 11))

    with pytest.warns(EagerWarning, match="another result"):
        np.testing.assert_allclose(node.jit(f)(X), f(X), rtol=1e-14)


def test_rounding_in_an_ill_conditioned_solve_is_no_difference():
    matrix, x = scipy.linalg.hilbert(9), np.cos(np.arange(9.0))
    inverse = scipy.linalg.invhilbert(9)
    compiled = node.jit(lambda x: np.linalg.solve(matrix, x), eager_fallback=False)
    np.testing.assert_allclose(compiled(x), inverse @ x, rtol=1e-3)
    gradient = node.grad(lambda x: np.linalg.solve(matrix, x)[0])(x)
    np.testing.assert_allclose(gradient, inverse[0], rtol=1e-3)


def test_rounding_in_a_finite_difference_is_no_difference():
    x = np.linspace(0.1, 2, 50)
    slope = node.jit(lambda x: (np.sinc(x + 1e-8) - np.sinc(x)) / 1e-8, eager_fallback=False)
    np.testing.assert_allclose(slope(x), (np.cos(np.pi * x) - np.sinc(x)) / x, atol=1e-6)
