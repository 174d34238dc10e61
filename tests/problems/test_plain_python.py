"""A solve of ordinary Python gives Python's answer, or says why it cannot."""

import contextlib
import dataclasses
import enum
import functools
import math
import random
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import interp1d
from scipy.optimize import fsolve

import neuralode as node
from neuralode.errors import EagerWarning, TraceError

TIGHT = {"rtol": 1e-7, "atol": 1e-9}
E = math.exp(-1)
WAYS = {
    "compiled": {"compile": True},
    "eager": {"compile": False},
    "tape": {"sensealg": node.DiscreteAdjoint(autojacvec=node.TapeVJP(compile=False))},
    "differences": {"sensealg": node.InterpolatingAdjoint(autojacvec="finite_diff")},
}
SENSEALGS = (
    node.DiscreteAdjoint,
    node.InterpolatingAdjoint,
    node.GaussAdjoint,
    node.QuadratureAdjoint,
    node.BacksolveAdjoint,
    node.ForwardSensitivity,
)
EVERY_WAY = WAYS | {
    f"{kind.__name__}-{compile}": {"sensealg": kind(), "compile": compile}
    for kind in SENSEALGS[1:]
    for compile in (True, False)
}
COMPILED = {name: way for name, way in EVERY_WAY.items() if way.get("compile")}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
every_way = pytest.mark.parametrize("way", EVERY_WAY.values(), ids=EVERY_WAY)
each_mode = pytest.mark.parametrize("compile", ["auto", False])


def final(f, p=None, u0=1.0, span=(0.0, 1.0), **options):
    return node.solve(node.ODEProblem(f, u0, span, p), **TIGHT | options).u_final


class Decay:
    def __init__(self, k=1.0):
        self.k = k

    def rhs(self, u, p, t):
        return -p * u

    def own(self, u, p, t):
        return -p * self.k * u

    def halve(self, u, p, t):
        return u / 2


@each_way
def test_bound_methods_inside_a_loss(way):
    model = Decay()

    def loss(k):
        return final(model.rhs, k, events=node.TimedEvent([0.5], model.halve), **way)

    assert node.grad(loss)(1.0) == pytest.approx(-E / 2, rel=2e-5)


def by_closure(p, way):
    total = 0
    for c in (1.0, 2.0, 3.0):
        total += final(lambda u, p, t: -p * c * u, p, **way)  # noqa: B023
    return total


def by_attribute(p, way):
    model, total = Decay(), 0
    for model.k in (1.0, 2.0, 3.0):
        total += final(model.own, p, **way)
    return total


def by_array(p, way):
    rate, total = np.zeros(1), 0
    for rate[0] in (1.0, 2.0, 3.0):
        total += final(lambda u, p, t: -p * rate[0] * u, p, **way)
    return total


def by_traced_closure(p, way):
    total = 0
    for c in (p, 2 * p, 3 * p):
        total += final(lambda u, p, t: -c * u, **way)  # noqa: B023
    return total


@every_way
def test_f_means_what_it_did_when_it_was_solved(way):
    found = node.grad(by_closure)(1.0, way | {"rtol": 1e-4})
    assert found == pytest.approx(-0.7879112127, rel=1e-3)


@pytest.mark.parametrize("loss", [by_attribute, by_array, by_traced_closure])
def test_whatever_has_changed_since(loss):
    found = node.grad(loss)(1.0, {"compile": False, "rtol": 1e-4})
    assert found == pytest.approx(-0.7879112127, rel=1e-3)


def test_so_does_an_eager_solution_that_is_read_later():
    model = Decay()
    solution = node.solve(node.ODEProblem(model.own, 1.0, (0.0, 1.0), 1.0), compile=False, **TIGHT)
    model.k = 5.0
    assert node.grad(solution)(0.5) == pytest.approx(-math.exp(-0.5), rel=2e-5)
    assert model.k == 5


def unpacks(u, p, t):
    k, b = p.values()
    return b - k * u


@each_way
def test_a_dict_keeps_its_order(way):
    value, slopes = node.value_and_grad(lambda p: final(unpacks, p, **way))({"k": 1.0, "b": 3.0})
    assert value == pytest.approx(2.264241118)
    assert list(slopes) == ["k", "b"]
    assert list(slopes.values()) == pytest.approx([5 * E - 3, 1 - E], rel=2e-5)


def test_a_fit_and_jit_keep_the_order_too():
    def loss(p):
        k, b = p.values()
        return (k - 1) ** 2 + (b - 3) ** 2

    compiled = node.jit(loss)
    assert [compiled({"k": 1.0, "b": 3.0}), compiled({"b": 3.0, "k": 1.0})] == [0, 8]
    found = node.sciml_train(loss, {"k": 0.0, "b": 0.0}, node.BFGS()).minimizer
    assert list(found.items()) == [("k", pytest.approx(1)), ("b", pytest.approx(3))]


@each_way
@pytest.mark.parametrize(("end", "expected"), [(1.0, E), (0.5, math.exp(-0.5))])
def test_a_table_that_raises_outside_its_range(end, expected, way):
    table = interp1d([0, end], [1.0, 1.0])

    def f(u, p, t):
        try:
            k = table(t)
        except ValueError:
            k = 0.0
        return -k * u

    assert final(f, **way) == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("kind", [Exception, TypeError])
def test_a_try_does_not_hide_what_cannot_be_traced(kind):
    def f(u, p, t):
        k = 0.0
        with contextlib.suppress(kind):
            k = math.gamma(1 + t) * (t > 0.9)  # at first it is the same either way
        return -k * u

    with pytest.warns(EagerWarning, match="math.gamma"):
        assert final(f, dtmax=0.05) == pytest.approx(final(f, dtmax=0.05, compile=False))
    with pytest.raises(TraceError, match="`try` caught"):
        final(f, compile=True)


def test_nor_does_one_in_a_loss():
    def loss(p):
        try:
            solution = node.solve(node.ODEProblem(lambda u, p, t: -p * u, 1.0, (0.0, 1.0), p))
            return (solution.u[-1] - 0.5) ** 2
        except Exception:
            return 1e6

    with pytest.warns(EagerWarning, match="saveat"):
        result = node.sciml_train(loss, 0.1, node.BFGS())
    assert result.minimizer == pytest.approx(math.log(2), rel=1e-4)


on = 0.0


def thermostat(u, p, t):
    global on
    if u < 19:
        on = 1.0
    elif u > 21:
        on = 0.0
    return -(u - 10) / 2 + 8 * on


def remembering(kind):
    """A function with a memory, of each kind."""
    box, flags, past, last = (
        types.SimpleNamespace(start=None, n=0),
        np.zeros(1),
        [20.0],
        np.zeros(1),
    )

    def in_an_array(u, p, t):
        if u < 19:
            flags[0] = 1
        return -(u - 10) / 2 + 8 * flags[0]

    def latch(u, p, t):
        if box.start is None and u < 19:
            box.start = t
        return -(u - 10) / 2 + (0 if box.start is None else 1 + t - box.start)

    def history(u, p, t):
        past.append(u)
        return -past[-2] / 2

    def peak(u, p, t):
        last[:] = np.maximum(last, t)
        return -last[0] * u

    def by_count(u, p, t):
        box.n += 1
        return -u * (box.n < 50)

    def in_p(u, p, t):
        if u < 19:
            p["on"] = 1.0
        return -(u - 10) / 2 + 8 * p["on"]

    return locals().get(kind, thermostat)


@each_mode
@pytest.mark.parametrize("kind", "global in_an_array latch history peak by_count in_p".split())
def test_an_f_with_a_memory_is_refused(kind, compile, monkeypatch):
    monkeypatch.setitem(globals(), "on", 0.0)
    with pytest.raises(ValueError, match=r"further state.*Event"):
        final(remembering(kind), {"on": 0.0}, 20.0, (0.0, 5.0), compile=compile)


@each_mode
def test_so_is_a_flag_that_an_event_sets(compile):
    valve = types.SimpleNamespace(is_open=False)

    def opens(u, p, t):
        valve.is_open = True
        return u

    with pytest.raises(ValueError, match="further state"):
        events = node.TimedEvent([0.5], opens)
        final(lambda u, p, t: -u * valve.is_open, events=events, compile=compile)


@each_way
def test_counting_logging_and_caching_are_no_memory(way):
    seen, cache = types.SimpleNamespace(calls=0, times=[], flux=None), {}

    def f(u, p, t):
        seen.calls += 1
        if seen.calls > 100_000:
            raise RuntimeError("too many")
        seen.times.append(t)
        seen.flux = -p * cache.setdefault("weights", np.ones(2)).mean() * u
        return seen.flux

    for _ in range(2):
        assert node.grad(lambda p: final(f, p, **way))(1.0) == pytest.approx(-E, rel=2e-5)
    assert seen.calls == len(seen.times) > 0


RNG = np.random.default_rng(0)
NOISY = {
    "captured": lambda u, p, t: -u + RNG.normal(),
    "global": lambda u, p, t: -u + np.random.randn(),
    "in p": lambda u, p, t: -u + p.normal(),
    "Python's": lambda u, p, t: -u + (random.random() < 1e-9),
    "unseeded": lambda u, p, t: -u + np.random.default_rng().normal(),
    "later": lambda u, p, t: -u + (RNG.normal() if t > 0.5 else 0),
}


@each_mode
@pytest.mark.parametrize("f", NOISY.values(), ids=NOISY)
def test_noise_in_f_is_refused(f, compile):
    with pytest.raises(ValueError, match="SDEProblem"):
        final(f, RNG, compile=compile)
    with pytest.raises(ValueError, match="SDEProblem"):
        node.sciml_train(lambda x: final(f, RNG, x), 1.0, node.Adam(), maxiters=1, compile=compile)


def test_a_seeded_generator_in_f_is_a_constant():
    expected = math.exp(np.random.default_rng(1).normal())
    found = final(lambda u, p, t: np.random.default_rng(1).normal() * u, compile=True)
    assert found == pytest.approx(expected)


@each_mode
@pytest.mark.parametrize("p", [{"k": 1.0}, np.ones(1), types.SimpleNamespace(k=1.0)], ids=type)
def test_an_affect_cannot_change_p(p, compile):
    def rate(p):
        return p.k if hasattr(p, "k") else p["k" if isinstance(p, dict) else 0]

    def affect(u, p, t):
        if hasattr(p, "k"):
            p.k = p.k * 2
        else:
            p["k" if isinstance(p, dict) else 0] = 2.0
        return u

    with pytest.raises(ValueError, match="further state"):
        events = node.TimedEvent([0.5], affect)
        final(lambda u, p, t: -rate(p) * u, p, events=events, compile=compile)


def test_an_ensemble_warns_of_parameters_that_do_not_fit():
    def solved(f, shared, own):
        problem = node.ODEProblem(f, 1.0, (0.0, 1.0), shared)
        return node.solve(node.EnsembleProblem(problem, p=own), compile=False)

    with pytest.warns(UserWarning, match="'K'.*'k'"):
        solved(lambda u, p, t: -p["k"] * u, {"k": 1.0}, {"K": np.ones(2)})
    with pytest.warns(UserWarning, match="np.stack"):
        solved(lambda u, p, t: p[1] - p[0] * u, np.ones(2), [np.ones(2), np.zeros(2)])
    with warnings.catch_warnings(action="error"):
        solved(lambda u, p, t: p["b"] - p["k"] * u, {"k": 1.0}, {"b": np.ones(2)})


class Mode(enum.IntEnum):
    A = 1
    B = 2


@dataclasses.dataclass
class Rates:
    k: float
    mode: Mode = Mode.A
    is_on: bool = True
    scale = 1.0


@each_way
def test_attributes_enums_and_flags(way):
    def f(u, p, t):
        return -p.scale * p.k * u if p.mode is Mode.B and p.is_on is True else 0 * u

    p = Rates(0.5, Mode.B)
    p.scale = 2.0
    value, slope = node.value_and_grad(lambda p: final(f, p, **way))(p)
    assert (value, slope.k) == pytest.approx((E, -2 * E), rel=2e-5)
    assert node.jit(f)(1.0, p, 0.0) == -1


def test_an_attribute_derived_from_the_fields_is_pointed_out():
    @dataclasses.dataclass
    class Soil:
        k: float

        def __post_init__(self):
            self.half_life = math.log(2) / self.k

    with pytest.warns(UserWarning, match="Soil.half_life"):
        assert node.grad(lambda p: p.k * p.half_life)(Soil(1.0)).k == math.log(2)


@each_mode
@pytest.mark.parametrize("get", [lambda: np, lambda: sys.modules["numpy"]], ids=["name", "table"])
def test_identity_and_type(get, compile):
    def helper(m, x):
        return x if type(m) is Model and get() is np else 0 * x

    class Model:
        def __call__(self, u, p, t):
            return -p * helper(self, u.T)

    found = node.grad(lambda p: final(Model(), p, np.ones(1), compile=compile)[0])(1.0)
    assert found == pytest.approx(-E, rel=2e-5)


def test_code_that_tells_tracers_from_arrays_runs_as_python():
    def f(u, p, t):
        return -p * u if u.__class__ is np.ndarray else 0 * u

    with pytest.warns(EagerWarning, match=r"(?s)another result.*def f\(u, p, t\)"):
        assert final(f, 1.0, np.ones(1)) == pytest.approx(E)
    with pytest.raises(TraceError, match="another result"):
        node.grad(lambda p: final(f, p, np.ones(1))[0])(1.0)
    found = node.grad(lambda p: final(f, p, np.ones(1), **WAYS["differences"])[0])(1.0)
    assert found == pytest.approx(-E, rel=2e-5)


@each_way
def test_a_series_keeps_its_labels(way):
    def loss(p):
        return final(lambda u, p, t: p["feed"] - p.decay * u, p, 0.0, (0.0, 2.0), **way)

    p = pd.Series({"feed": 2.0, "decay": 0.5})
    assert loss(p) == pytest.approx(2.528482235)
    expected = pd.Series({"feed": 1.264241118, "decay": -2.113928941})
    pd.testing.assert_series_equal(node.grad(loss)(p), expected, rtol=2e-5)


def test_a_series_is_fitted_by_its_labels():
    target = pd.Series({"a": 2.0, "z": 3.0})
    p0, upper = pd.Series({"z": 0.0, "a": 0.0}), pd.Series({"a": 1.0, "z": 9.0})
    result = node.sciml_train(
        lambda p: ((p - target) ** 2).sum(), p0, node.LBFGS(), bounds=(None, upper), compile=True
    )
    pd.testing.assert_series_equal(result.minimizer, pd.Series({"z": 3.0, "a": 1.0}))


@pytest.mark.parametrize("way", COMPILED.values(), ids=COMPILED)
def test_interp1d_as_forcing(way):
    air = interp1d((0, 2, 5, 8, 12), (4, 9, 3, 7, 5))
    if isinstance(way.get("sensealg"), node.BacksolveAdjoint):
        way = way | {"saveat": [6.0]}  # run backward, errors grow 400-fold over the whole span

    def loss(k):
        return final(lambda u, k, t: k * (air(t) - u), k, 10.0, (0.0, 12.0), rtol=1e-9, **way)

    assert node.value_and_grad(loss)(0.5) == pytest.approx((5.671711269, -0.4587513075), rel=2e-4)


@each_way
def test_piecewise_of_a_scalar(way):
    def f(u, p, t):
        return -p * np.piecewise(u, [u > 1, u <= 1], [1.0, lambda x: x])

    found = node.value_and_grad(lambda p: final(f, p, 2.0, (0.0, 2.0), **way))(2.0)
    assert found == pytest.approx((0.04978706837, -0.09957413674), rel=2e-5)


def test_fsolve_runs_eagerly_and_quietly(capfd):
    def f(u, k, t):
        return -fsolve(lambda z: z**3 + z - k * u, 1.0)[0]

    loss = functools.partial(final, f, u0=2.0)
    with pytest.warns(EagerWarning, match="scipy.optimize.fsolve") as caught:
        assert loss(1.0) == pytest.approx(1.130263469)
    assert len(caught) == 1
    with pytest.raises(TraceError, match=r"(?s)fsolve.*neuralode\.root.*finite_diff"):
        node.grad(loss)(1.0)
    found = node.grad(loss)(1.0, **WAYS["differences"])
    assert found == pytest.approx(-0.3959514405, rel=1e-5)
    assert capfd.readouterr().err == ""


def test_an_eager_strategy_cannot_be_compiled():
    with pytest.raises(TraceError, match="compile=True cannot be met"):
        final(Decay().rhs, 1.0, compile=True, **WAYS["tape"])


@each_mode
def test_pythons_own_numbers_keep_their_rules(compile):
    def f(u, p, t):
        try:
            rate = min(1 / max(0.0, 0.5 - float(t)), 1.0)
        except ZeroDivisionError:
            rate = 0.0
        day = math.floor(4 * t)
        return rate + (day > 0) + (day > 1) + 2**-day + day**40 / 3**40

    found = final(f, u0=0.0, tstops=[0.25, 0.5, 0.75], compile=compile)
    assert found == pytest.approx(0.5 + 1.25 + 1.875 / 4 + 0.25, rel=1e-5)


def test_an_affect_is_tried_only_at_its_own_times():
    doses = {0.25: 1.0, 0.5: 2.0}
    events = node.TimedEvent(list(doses), lambda u, p, t: u + doses[t])
    with pytest.warns(EagerWarning, match="key of a dict"):
        assert final(lambda u, p, t: 0 * u, events=events) == 4


def test_scipys_attributes_of_an_event_are_pointed_out():
    def condition(u, p, t):
        return u

    condition.terminal = True
    with pytest.warns(UserWarning, match="terminal="):
        node.Event(condition)


def test_an_except_gets_its_solver_error():
    def loss(k):
        try:
            return (final(lambda u, k, t: k * u * u, k, rtol=1e-4) - 2) ** 2
        except node.SolverError:
            return 1e6 + k

    with pytest.warns(EagerWarning, match="throw=False"):
        assert node.jit(loss)(2.0) == 1e6 + 2


def test_a_solve_that_is_kept_for_the_same_point_is_refused():
    class Objective:
        k = None

        def __call__(self, k):
            if self.k is None or k != self.k:
                self.k, self.u = k, final(Decay().rhs, k)
            return self.u + k

    loss = Objective()
    assert node.grad(loss)(1.0) == pytest.approx(1 - E)
    assert type(loss.u) is np.float64
    with pytest.raises(TraceError, match="skips a solve"):
        node.grad(loss)(1.0)


def test_a_traced_value_cannot_change_threads():
    with ThreadPoolExecutor(1) as pool, pytest.raises(TraceError, match="another thread"):
        node.grad(lambda k: pool.submit(final, Decay().rhs, k).result())(1.0)


def test_threads_may_share_a_buffer_and_a_log():
    du, log = np.zeros(1), []

    def f(u, p, t):
        du[0] = -p * u[0]
        log.append(None)
        return du

    def work(k):
        log.append(final(f, k, np.ones(1))[0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, np.linspace(0, 1, 100)))
    assert sorted(filter(None, log)) == pytest.approx(np.exp(np.linspace(-1, 0, 100)))
    assert type(du) is np.ndarray


@pytest.mark.filterwarnings("error")
def test_a_key_is_not_taken_for_a_global_of_its_name_unless_globals_are_looked_up():
    names = {"rate": iter([1, 2, 3])}
    exec("def f(u, p, t): return -p['rate'] * u", names)
    problem = node.ODEProblem(names["f"], 1.0, (0, 1), {"rate": 1.0})
    assert node.solve(problem).u_final == pytest.approx(np.exp(-1), rel=1e-5)

    source = "def f(u, p, t): globals()['calls'] += 1; return -globals()['calls'] * u"
    exec(source, names := {"calls": 0})
    with pytest.raises(ValueError, match="changed during the solve"):
        node.solve(node.ODEProblem(names["f"], 1.0, (0, 1)))
