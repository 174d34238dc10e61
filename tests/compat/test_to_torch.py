"""to_torch, against PyTorch's checks by finite differences and against closed forms."""

import copy
import pickle

import numpy as np
import pytest

import neuralode as node
from neuralode import work
from neuralode.compat import solve_ivp, splitting, to_torch
from neuralode.compiler.runtime.running import executable

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close
TIGHT = {"rtol": 1e-10, "atol": 1e-12}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tensor(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a PyTorch with CUDA")
    return lambda x: torch.tensor(x, dtype=torch.float64, device=request.param, requires_grad=True)


@to_torch
def spring(u0, k):
    problem = node.ODEProblem(lambda u, k, t: [u[1], -k * u[0]], u0, (0, 1), k)
    return node.solve(problem, saveat=[0.5, 1], **TIGHT).u


def test_gradcheck_in_both_modes(tensor):
    assert torch.autograd.gradcheck(
        spring, (tensor([1.0, 0.5]), tensor(4.0)), check_forward_ad=True
    )


@pytest.mark.long
def test_second_derivatives(tensor):
    assert torch.autograd.gradgradcheck(spring, (tensor([1.0, 0.5]), tensor(4.0)))


def test_the_backward_pass_does_not_solve_again():
    point = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in ([1.0, 0.0], 4.0)]
    end, costs, gradients = spring(*point)[1, 0], [], []
    for _ in range(2):  # the first uses up what the forward pass kept
        before = work.tally().done
        gradients.append(torch.autograd.grad(end, point, retain_graph=True))
        costs.append(work.tally().done - before)
    assert_close(*gradients)
    assert costs[0] < costs[1]


@pytest.mark.parametrize("room", [2**28, pytest.param(2**16, marks=pytest.mark.long)])
def test_more_steps_than_there_was_room_for(tensor, room, monkeypatch):
    monkeypatch.setattr(splitting, "MOST_BYTES", room)
    monkeypatch.setattr(splitting, "CHEAP_BYTES", 2**15)
    f, ks = to_torch(spring.__wrapped__), [tensor(k) for k in (4.0, 900.0, 1.0)]
    sum(f(tensor([1.0, 0.0]), k)[1, 0] for k in ks).backward()
    for k in ks:
        assert_close(k.grad, -torch.sin(k.sqrt()) / (2 * k.sqrt()))


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"solver": node.BDF()},
        {"sensealg": node.InterpolatingAdjoint()},
        {"sensealg": node.BacksolveAdjoint()},
        {"sensealg": node.DiscreteAdjoint(checkpoints=4)},
        {"sensealg": node.ForwardSensitivity()},
        {"sensealg": node.DiscreteAdjoint(autojacvec="tape")},
        {"events": node.Event(lambda u, p, t: u - 0.5, lambda u, p, t: u)},
    ],
    ids=" ".join,
)
def test_gradients_in_times_with_other_methods(options, tensor):
    def end(k, t):
        problem = node.ODEProblem(lambda u, k, t: -k * u, 1.0, (0, 2), k)
        return node.solve(problem, saveat=t, rtol=1e-9, atol=1e-11, **options).u

    k, t = tensor(1.5), tensor([0.2, 1.0])
    found, expected = (
        torch.autograd.grad(y.sum(), (k, t)) for y in (to_torch(end)(k, t), (-k * t).exp())
    )
    assert_close(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.long
def test_the_transforms_of_torch_func(tensor):
    u0, ks = tensor([1.0, 0.0]).detach(), tensor([1.0, 4.0, 9.0]).detach()
    expected = -torch.sin(ks.sqrt()) / (2 * ks.sqrt())

    def end(k):
        return spring(u0, k)[1, 0]

    assert_close(torch.func.vmap(torch.func.grad(end))(ks), expected)
    assert_close(torch.func.grad(lambda k: torch.func.vmap(end)(k).sum())(ks), expected)
    assert_close(torch.func.jacfwd(end)(ks[1]), expected[1])


def test_trees_modules_and_other_leaves(tensor):
    x = tensor([[1.0, 2.0]])
    layer = torch.nn.Linear(2, 3).to(x)
    layer.bias.requires_grad_(False)
    scales = torch.nn.ParameterList([torch.nn.Parameter(tensor(2.0))])

    def f(p, x, name, *, shift):
        y = (x @ p["layer"]["weight"].T + p["layer"]["bias"]) * p["scales"][0] + shift
        return {name: y, "largest": np.argmax(y), "rest": (None, "text", np.exp(1j * y))}

    found = to_torch(f)({"layer": layer, "scales": scales}, x, "y", shift=0.5)
    y = layer(x) * scales[0] + 0.5
    assert_close((found["y"], found["largest"]), (y, y.argmax()))
    assert found["rest"][:2] == (None, "text")
    losses = [z.imag.sum() + z.real.square().sum() for z in (found["rest"][2], torch.exp(1j * y))]
    assert_close(*[torch.autograd.grad(loss, (x, layer.weight, scales[0])) for loss in losses])


def test_complex_and_single_precision(tensor):
    z = torch.complex(tensor([1.0, 2.0]), tensor([0.5, -1.0]))
    assert torch.autograd.gradcheck(to_torch(lambda z: z * z.conj() * z), (z.conj(),))
    assert to_torch(lambda x, a: a * x)(tensor([1.0]).float(), 2.0).dtype == torch.float32


def test_arguments_are_not_copied(tensor):
    from neuralode.compat.for_torch import _as_arrays, _as_tensor

    x = tensor([1.0, 2.0])
    with _as_arrays([x]) as (array,):
        assert _as_tensor(array).data_ptr() == x.data_ptr()


@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.filterwarnings("ignore::neuralode.errors.EagerWarning")
def test_a_gradient_has_the_random_numbers_of_its_value(is_eager, tensor):
    rng, x = np.random.default_rng(0), tensor([1.0, 2.0])
    f = to_torch(lambda x: (x[x > 0] if is_eager else x) * rng.normal(size=2))
    first, second = f(x), f(x)
    assert not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first / x)


def test_code_that_needs_values_runs_eagerly(tensor):
    f = to_torch(lambda x: x[x > 0] ** 3)
    with pytest.warns(node.EagerWarning):
        assert f(tensor([1.0, 2.0, -1.0])).tolist() == [1, 8]
    assert torch.autograd.gradgradcheck(f, (tensor([-1.0, 2.0, -3.0]),))


def test_mistakes_raise(tensor):
    with pytest.raises(node.SolverError):
        spring(tensor([1.0, 0.0]), tensor(np.nan))
    u0 = tensor([1.0, 0.0]) * 1
    end = spring(u0, tensor(4.0)).sum()
    u0 += 1
    with pytest.raises(RuntimeError, match="inplace"):
        end.backward()


LAYER = torch.nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("f", "hint"),
    [
        (lambda m, x: m(x), "dict of its parameters"),
        (lambda m, x: m.weight @ x, "dict of its parameters"),
        (lambda m, x: torch.tanh(x), r"write np\.tanh"),
        (lambda m, x: LAYER(x), "Call a Module outside"),
        (lambda m, x: x * LAYER.bias, "Pass that as an argument"),
        (
            lambda m, x: (
                node.solve(node.ODEProblem(lambda u, p, t: LAYER.bias * u, x, (0, 1))).u_final
            ),
            "Pass that as an argument",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::neuralode.errors.EagerWarning")
def test_pytorch_code_inside_gets_a_hint(f, hint):
    with pytest.raises(Exception, match=hint):
        to_torch(f)(LAYER, torch.ones(2))


def test_an_integer_is_a_constant_only_if_its_value_is_needed(tensor):
    f, x = to_torch(lambda x, n: np.tile(x, n).reshape(n, -1) ** 2), tensor([1.0, 2.0])
    for n in (2, 3):
        assert torch.autograd.grad(f(x, n).sum(), x)[0].tolist() == [2 * n, 4 * n]
    scaled = to_torch(lambda x, n: n * x)
    scaled(x, 2)
    before = executable.cache_info().misses
    assert scaled(x, 3).tolist() == [3, 6] and executable.cache_info().misses == before


def test_a_failed_solve_ivp_warns(tensor):
    f = to_torch(lambda k: solve_ivp(lambda t, y: k * y * y, (0, 2), [1]).y[0, -1])
    with pytest.warns(RuntimeWarning, match="solve_ivp failed"):
        f(tensor(1.0))


class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.f, self.spring = to_torch(self.scaled), spring

    @staticmethod
    def scaled(x):
        return 2 * x


def test_a_module_that_holds_one_can_be_pickled(tensor):
    for found in (pickle.loads(pickle.dumps(Scaling())), copy.deepcopy(Scaling())):
        assert found.f(tensor(3.0)) == 6 and found.spring is spring


@pytest.mark.gpu
def test_work_follows_that_on_the_current_stream():
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch with CUDA")
    f, host = to_torch(lambda x, a: a * x * x), torch.tensor(3.0, requires_grad=True)
    for _ in range(3):  # the first waits for the compiler
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(10**6, device="cuda", requires_grad=True)
            torch.cuda._sleep(10**8)
            y = f(x + 2, host)
            torch.cuda._sleep(10**8)
            dx, da = torch.autograd.grad(y, (x, host), torch.ones_like(y) / 2)
            assert y.is_cuda and bool((y == 12).all() & (dx == 6).all())
            assert da.is_cpu and da.item() == pytest.approx(2e6)


@pytest.mark.long
def test_two_solves_a_loop_and_a_branch(tensor):
    def f(u0, k):
        first = spring.__wrapped__(u0, k)[1]
        middle, _ = node.scan(lambda u, _: (np.sin(k * u), None), first, length=40)
        return spring.__wrapped__(first + middle, k), k**2 if k > 1 else -k

    assert torch.autograd.gradcheck(to_torch(f), (tensor([1.0, 0.5]), tensor(1.1)))
