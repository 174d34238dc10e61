"""Functions that write to y or store something, against SciPy's own answers."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.integrate

import neuralode as node
from neuralode import compat

SOLVES = {
    "solve_ivp": lambda m, f, *args: m.solve_ivp(f, (0, 2), [1, 0], args=args).y,
    "odeint": lambda m, f, *args: m.odeint(f, [1, 0], [0, 2], args, tfirst=True),
    "event": lambda m, f, *args: (
        m.solve_ivp(
            lambda *_: [-1, 0], (0, 2), np.array([1.0, 0]), args=args, events=lambda *x: f(*x)[0]
        ).y
    ),
}


def boundary(t, y):
    y[1] = 1
    return [y[1] - 2, 0]


def on_one_path(t, y):
    if y[0] < 0:
        y[0] = 0
    return [-1, 0]


def masked(t, y):
    y[y < 0] = 0
    return [-1, 0]


def through_a_view(t, y):
    first = np.asarray(y)[:1]
    np.maximum(first, 0, out=first)
    return [-1, 0]


@pytest.mark.parametrize("solve", SOLVES)
@pytest.mark.parametrize("f", [boundary, on_one_path, masked, through_a_view])
def test_a_write_to_y_gets_scipys_answer(f, solve):
    with pytest.warns(node.EagerWarning, match="writes to y"):
        found = SOLVES[solve](compat, f)
    assert found.tolist() == SOLVES[solve](scipy.integrate, f).tolist()


@pytest.mark.parametrize("transform", [node.grad, node.jit])
@pytest.mark.parametrize("f", [boundary, on_one_path])
def test_a_write_to_y_raises_where_scipy_cannot_answer(f, transform):
    with pytest.raises(node.TraceError, match=r"y = y\.copy\(\)"):
        transform(lambda y0: compat.solve_ivp(f, (0, 2), y0).y[0, -1])(np.array([1.0, 0.0]))
    with pytest.raises(node.TraceError, match=r"y = y\.copy\(\)"):
        compat.solve_ivp(f, (0, 2), [1, 0], compile=False)


def in_a_buffer(t, y, kept):
    kept.out[0] = 2 * y[0]


def in_a_new_buffer(t, y, kept):
    kept.flux = np.zeros(2)
    kept.flux[:] = y


def in_an_attribute(t, y, kept):
    kept.flux = 2 * y[0]


def in_a_dict(t, y, kept):
    kept.p["flux"] = 2 * y[0]


def in_a_log(t, y, kept):
    kept.calls += 1
    kept.log.append(t)


def as_a_flag(t, y, kept):
    if y[0] < -5:
        kept.flux = True


def as_a_count_of_some_calls(t, y, kept):
    if y[0] < 0.5:
        kept.calls += 1


@pytest.mark.parametrize("solve", SOLVES)
@pytest.mark.parametrize(
    "store",
    [
        *(in_a_buffer, in_a_new_buffer, in_an_attribute, in_a_dict, in_a_log),
        *(as_a_flag, as_a_count_of_some_calls),
    ],
)
def test_what_is_stored_is_what_scipy_leaves(store, solve):
    def f(t, y, kept):
        store(t, y, kept)
        return -y

    ours, theirs = (SimpleNamespace(out=np.zeros(1), p={}, log=[], calls=0) for _ in range(2))
    with pytest.warns(node.EagerWarning, match="stores something"):
        SOLVES[solve](compat, f, ours)
    SOLVES[solve](scipy.integrate, f, theirs)
    np.testing.assert_equal(vars(ours), vars(theirs))


def test_a_counter_and_writes_to_copies_still_compile():
    class Model:
        calls = 0

        def f(self, t, y):
            self.calls += 1
            first, _ = y
            first += 1
            y = y.copy()
            y[1] = first
            return -y if t < 5 else y

    model = Model()
    found = compat.solve_ivp(model.f, (0, 2), [1, 0], rtol=1e-8)
    np.testing.assert_allclose(found.y[:, -1], [np.exp(-2), np.exp(-2) - 3], rtol=1e-5)
    assert 0 < model.calls < found.nfev
