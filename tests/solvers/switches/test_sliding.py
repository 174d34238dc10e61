"""Sliding along one surface and leaving it, against closed forms; and what is too hard."""

import numpy as np
import pytest

import neuralode as node
from support.backends import compile_with_nvrtc, cuda_source, each_backend, run, traced

TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def by_sign(v, mu):
    return mu * np.sign(v)


def by_cases(v, mu):
    if v > 0:
        return mu
    return -mu if v < 0 else 0.0


@pytest.mark.parametrize("friction", [by_sign, by_cases])
def test_a_block_at_rest_sticks_until_the_pull_outgrows_friction(friction, xp):
    def travelled(mu):  # (3 - mu)³ / 6
        problem = node.ODEProblem(
            lambda u, mu, t: [u[1], t - friction(u[1], mu)], [0, 0], (0, 3), mu
        )
        sol = node.solve(problem, **TIGHT)
        return sol.u_final[0], sol.stats.naccept

    (value, steps), slope = node.cpu(
        node.jit(node.value_and_grad(travelled, has_aux=True))(xp.asarray(1.0))
    )
    assert (value, slope) == pytest.approx((8 / 6, -2)) and steps < 40


def thermostat(u, p, t):
    """The temperature, and the heat that has been paid for."""
    heat = 3.0 if u[0] < (p["day"] if t < p["dusk"] else 0.2) else 0.0
    return [heat - u[0], heat]


@pytest.mark.parametrize("solver", [node.Tsit5(), node.Rodas5P()])
def test_a_surface_may_move_away(solver):
    def cost(p):
        return node.solve(node.ODEProblem(thermostat, [0, 0], (0, 5), p), solver, **TIGHT).u_final[
            1
        ]

    def exact(p):
        warm, cool = -np.log(1 - p["day"] / 3), p["dusk"] + np.log(p["day"] / 0.2)
        return 3 * warm + p["day"] * (p["dusk"] - warm) + 0.2 * (5 - cool)

    p = {"day": 1.0, "dusk": 2.0}
    value, slope = node.jit(node.value_and_grad(cost))(p)
    assert value == pytest.approx(exact(p)) and slope == pytest.approx(node.grad(exact)(p))


def bills(day):
    rooms = node.ODEProblem(thermostat, [0, 0], (0, 5), {"day": 1.0, "dusk": 2.0})
    return (
        node.solve(
            node.EnsembleProblem(rooms, p={"day": day})
            if day.ndim
            else rooms.remake(p=rooms.p | {"day": day})
        )
        .u_final[..., 1]
        .sum()
    )


@each_backend("emulator", "kernels", "gpu", "gpu-kernels")
@pytest.mark.parametrize("day", [np.array(1.0), np.array([0.5, 1.0, 1.5])], ids=["one", "ensemble"])
@pytest.mark.sampled
def test_on_each_schedule_of_the_gpu(backend, day):
    expected = 3 / (3 - day) + 2 + np.log(1 - day / 3) - day / (3 - day) - 0.2 / day
    np.testing.assert_allclose(run(backend, node.grad(bills), [day]), expected, rtol=1e-4)


def test_nvrtc_builds_a_slide():
    built, log = compile_with_nvrtc(cuda_source(traced(node.grad(bills), [np.array(1.0)])[1]))
    assert built, log


def test_the_derivative_in_a_time_is_the_slope_along_the_surface():
    def cost(save, end):
        problem = node.ODEProblem(thermostat, [0, 0], (0, end), {"day": 1.0, "dusk": 2.0})
        sol = node.solve(problem, saveat=save)
        return sol.u[:, 1].sum() + sol.u_final[1]

    slopes = node.jit(node.grad(cost, (0, 1)))(np.array([3.0, 0.1, 1.0]), 5.0)
    assert [*slopes[0], slopes[1]] == pytest.approx([0, 3, 1, 0.2])


def test_a_curved_surface():
    def f(u, radius, t):
        return np.stack([-u[1], u[0]]) - np.sign(u @ u - radius**2) * u

    def x(radius):
        return node.solve(node.ODEProblem(f, [0.5, 0], (0, 9), radius), **TIGHT).u_final[0]

    assert node.jit(node.value_and_grad(x))(2.0) == pytest.approx((2 * np.cos(9), np.cos(9)))


def two_blocks(u, p, t):
    first = 0.5 - np.sign(u[0])
    second = 0.3 - np.sign(u[1])
    return [first, second]


def test_two_surfaces_at_once_fail_promptly_and_name_the_line():
    problem = node.ODEProblem(two_blocks, [0.1, 0.7], (0, 5))
    with pytest.raises(node.SolverError, match=r"(?s)Chattering.*second = 0\.3") as caught:
        node.solve(problem)
    assert caught.value.t == pytest.approx(1.0) and caught.value.solution.stats.naccept < 30
    with pytest.raises(node.SolverError, match=r"second = 0\.3"):
        node.jit(lambda u0: node.solve(problem, u0=u0).u_final)(np.array([0.1, 0.7]))
    sol = node.solve(node.EnsembleProblem(problem, u0=[[0.1, 0.7], [0.1, 9]]), throw=False)
    assert sol.retcode.tolist() == ["Chattering", "Success"]


def test_fixed_steps_chatter_their_way_through():
    sol = node.solve(node.ODEProblem(two_blocks, [0.1, 0.7], (0, 5)), node.Euler(), dt=0.01)
    assert np.abs(sol.u_final).max() < 0.02


def test_spiralling_onto_a_surface_fails_promptly():
    def twisting(u, p, t):
        return [u[1], -np.sign(u[0]) - 2 * u[1]]

    sol = node.solve(node.ODEProblem(twisting, [1.0, 0.0], (0, 1e4)), throw=False)
    assert sol.retcode == "Chattering" and sol.stats.naccept < 1e5


@pytest.mark.parametrize("heated", [[5], [5, 15]])
def test_a_banded_jacobian_serves_a_slide_or_is_found_wanting(heated):
    def rod(u, p, t):
        around = np.pad(u, 1)
        return around[2:] - 2 * u + around[:-2] + 5.0 * np.isin(np.arange(20), heated) * (u[5] < 1)

    problem = node.ODEProblem(rod, np.zeros(20), (0, 4))
    stiff = node.solve(problem, node.Rodas5P(), throw=False)
    if len(heated) == 1:
        np.testing.assert_allclose(stiff.u_final, node.solve(problem).u_final, atol=1e-5)
    else:
        assert stiff.retcode == "Chattering"
