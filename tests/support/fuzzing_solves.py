"""Random solves with random options, against SciPy's DOP853 and its finite differences.

PYTHONPATH=.:tests python -m support.fuzzing_solves FIRST_SEED COUNT [cpu | gpu [kernels]]

Seeds that are a multiple of 1000 apart share a program, and differ in their numbers. Those
from 700 to 999 use BDF and Auto.
"""

import random
import sys
from dataclasses import dataclass
from unittest import mock

import numpy as np
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.solvers.stiff import alternating
from support.emulating import as_kernels
from support.fuzzing_switches import SURFACES, TIMED

SHAPES = [(), (1,), (2,), (3,), (5,), (9,), (17,), (40,), (2, 3), (7, 2), (33, 1), (3, 1, 4)]
EXPLICIT = ["Tsit5", "Tsit5", "DP5", "BS3", "Vern7", "RK4"]
IMPLICIT = ["Rodas5P", "Rosenbrock23"]
LATER = ["BDF", "Auto", "AutoBDF"]  # for the programs from FIRST_LATER on
FIRST_LATER = 700
SENSEALGS = ["discrete", "checkpoints", "interpolating", "gauss", "quadrature", "forward"]
PARAMETERS = ("rate", "inner", "outer", "level", "on", "width", "table", "threshold")
PROGRAMS = 1000
JUMP = 0.37  # how far through the span f jumps


@dataclass(frozen=True)
class Case:
    seed: int
    shape: tuple
    single: bool
    solver: str
    sensealg: str
    way: int  # in which time runs
    members: int  # 0 for no ensemble
    own: tuple  # the inputs of which each member has its own
    coupling: str
    jumps: bool
    doses: int
    root: str
    transform: str
    timed: str  # a kind of switch
    surfaces: str


def make_case(seed):
    rng = random.Random(seed % PROGRAMS)
    solver, members = rng.choice(EXPLICIT + IMPLICIT), rng.choice([0, 0, 0, 1, 3, 11, 19])
    solver = rng.choice(LATER) if seed % PROGRAMS >= FIRST_LATER else solver
    shape = rng.choice(SHAPES)
    sensealgs = SENSEALGS + ["backsolve"] * (solver in EXPLICIT)
    own = [name for name in ("rate", "end", "saves", "doses") if members and rng.random() < 0.5]
    return Case(
        seed=seed,
        shape=shape,
        single=rng.random() < 0.3,
        solver=solver,
        sensealg=rng.choice(sensealgs),
        way=rng.choice([1, 1, -1]),
        members=members,
        own=("u0", *own) if members else (),
        coupling=rng.choice(["network", "neighbours", "mean"] if shape else ["mean"]),
        jumps=rng.random() < 0.4,
        doses=rng.choice([0, 0, 1, 3]),
        root=rng.choice(["none", "none", "kick", "terminal"]),
        transform=rng.choice(["jit", "jit", "plain", "jvp"]),
        timed=rng.choice([*TIMED]),
        surfaces=rng.choice([*SURFACES]),
    )


def make_inputs(case):
    """Everything that is differentiated. Times are distances along the span, about 2 long."""
    rng, width = np.random.default_rng(case.seed), case.shape[-1] if case.shape else 1

    def draw(name, low, high, *shape):
        return np.array(rng.uniform(low, high, (case.members,) * (name in case.own) + shape))

    sizes = random.Random(case.seed % PROGRAMS + PROGRAMS)
    hidden = sizes.choice([1, 4, 13])
    return {
        "u0": draw("u0", -1, 1, *case.shape),
        "rate": draw("rate", 0.2, 1),
        "inner": draw("inner", -1, 1, width, hidden) / width**0.5,
        "outer": draw("outer", -1, 1, hidden, width) / hidden**0.5,
        "start": draw("start", -0.1, 0.1),
        "end": draw("end", 1.9, 2.1),
        "saves": draw("saves", 0.11, 1.89, sizes.choice([1, 2, 6])),
        "doses": draw("doses", 0.11, 1.89, case.doses),
        "amounts": draw("doses", -0.5, 0.5, case.doses),
        "level": draw("level", 0.6, 1.4),
        "on": draw("rate", 0.3, 1.2),
        "width": draw("width", 0.01, 0.3),
        "table": draw("table", -1, 1, 8),
        "threshold": draw("threshold", -0.3, 0.3),
    }


class Model:
    """Plain NumPy, which neuralode and SciPy are both given."""

    def __init__(self, case):
        self.case, self.timed = case, TIMED[case.timed]
        self.surfaces = SURFACES[case.surfaces]

    def f(self, u, p, t):
        return self.smooth(u, p, t) + self.case.way * self.surfaces.term(u, p, self.case.way * t)

    def smooth(self, u, p, t):
        """All but the switches on the state."""
        case = self.case
        if case.coupling == "network":
            drive = np.tanh(u @ p["inner"]) @ p["outer"]
        elif case.coupling == "neighbours":
            drive = np.sin(np.roll(u, 1, 0) - u) * p["outer"][0]
        else:
            drive = np.cos(np.mean(u) * p["inner"][0, 0] + u)
        du = drive * (1 + 0.5 * np.sin(3 * t)) - case.way * p["rate"] * u
        du = du + self.timed.term(p, case.way * t) * np.cos(u)
        return du + np.where(case.way * t < JUMP, 0.4, -0.2) if case.jumps else du

    def condition(self, u, p, t):
        """It rises steadily, so that no crossing is a graze."""
        return self.case.way * t + 0.05 * np.tanh(np.mean(u)) - p["level"]

    def kick(self, u, p, t):
        return u + 0.3 * p["rate"] * (2 + np.sin(u + t))

    def dose(self, u, p, t, amount):
        return u * (1 - 0.2 * amount * amount) + amount * np.cos(t)


def score(rows, u_final, t_final):
    weights = np.cos(np.arange(rows.size)).reshape(rows.shape)
    return np.sum(weights * np.sin(rows)) + np.sum(np.sin(u_final)) + np.sum(t_final)


def ours(case, x):
    model, way, events = Model(case), case.way, []
    if case.doses:
        events.append(node.TimedEvent(way * x["doses"], model.dose, values=x["amounts"]))
    if case.root != "none":
        terminal = case.root == "terminal"
        affect = None if terminal else model.kick
        events.append(node.Event(model.condition, affect, terminal=terminal, max_firings=4))
    p = {name: x[name] for name in PARAMETERS}
    u0, span = x["u0"].astype("f4" if case.single else "f8"), (way * x["start"], way * x["end"])
    if case.members:
        spans = np.stack(np.broadcast_arrays(*span), -1) if "end" in case.own else None
        own = {name: p[name] for name in ("rate", "on")} if "rate" in case.own else None
        p |= dict.fromkeys(own or (), 0.0)
        shared = node.ODEProblem(model.f, u0[0], span if spans is None else (0, 1), p)
        problem = node.EnsembleProblem(shared, u0=u0, p=own, tspan=spans)
    else:
        problem = node.ODEProblem(model.f, u0, span, p)
    accuracy = {"rtol": 1e-5, "atol": 1e-6} if case.single else {"rtol": 1e-9, "atol": 1e-10}
    if case.solver == "RK4":
        accuracy = {"dt": 0.02 if case.single else 0.004, "adaptive": False}
    sol = node.solve(
        problem,
        node.Auto(stiff=node.BDF()) if case.solver == "AutoBDF" else getattr(node, case.solver)(),
        saveat=way * x["saves"],
        tstops=[way * JUMP] * (case.jumps and case.seed % 2),
        events=events,
        sensealg=node.DiscreteAdjoint(3) if case.sensealg == "checkpoints" else case.sensealg,
        compile=True,
        **accuracy,
    )
    reached = sol.valid.reshape(sol.valid.shape + (1,) * len(case.shape))
    return score(np.where(reached, sol.u, 0), sol.u_final, sol.t_final)


def scipy_member(case, x):
    """The saved rows, zero where never reached, and the last state and time."""
    model, way, shape = Model(case), case.way, case.shape
    u, t, rows = x["u0"], x["start"], np.zeros((len(x["saves"]), *shape))
    marks = [s for s in (JUMP, *model.timed.times(x)) if x["start"] < s < x["end"]]
    stops = [*zip(x["doses"], x["amounts"]), *((s, None) for s in (*marks, x["end"]))]
    sides = model.surfaces.first_sides(u, x, t)

    def root(s, y):
        return model.condition(y.reshape(shape), x, way * s)

    for stop, amount in sorted(stops, key=lambda pair: pair[0]):
        inside = t + 1e-13, stop - 1e-13

        def smooth(s, y, inside=inside):
            return way * model.smooth(y.reshape(shape), x, way * np.clip(s, *inside))

        while t < stop:
            sides = model.surfaces.unless_let_go(sides, smooth(t, np.ravel(u)), x)
            events = [*model.surfaces.exits(sides, smooth, x), *[root] * (case.root != "none")]
            for event in events:
                event.terminal = True
            sol = solve_ivp(
                lambda s, y, sides=sides: np.ravel(model.surfaces.held(sides, smooth(s, y), x)),
                (t, stop),
                np.ravel(u),
                "DOP853",
                dense_output=True,
                events=events,
                rtol=1e-13,
                atol=1e-13,
                max_step=0.02 if sides.size else np.inf,
            )
            for k in np.flatnonzero((x["saves"] >= t) & (x["saves"] < sol.t[-1])):
                rows[k] = sol.sol(x["saves"][k]).reshape(shape)
            u, t = sol.y[:, -1].reshape(shape), sol.t[-1]
            for event in (e for e, times in zip(events, sol.t_events) if len(times)):
                if event is not root:
                    sides = event.then(sides)
                elif case.root == "terminal":
                    return rows, u, way * t
                else:
                    sides = model.surfaces.first_sides(u := model.kick(u, x, way * t), x, t)
        if amount is not None:
            sides = model.surfaces.first_sides(u := model.dose(u, x, way * t, amount), x, t)
    return rows, u, way * t


def scipys(case, x):
    if not case.members:
        return score(*scipy_member(case, x))
    own = {*case.own, *["amounts"] * ("doses" in case.own), *["on"] * ("rate" in case.own)}
    members = [{k: v[m] if k in own else v for k, v in x.items()} for m in range(case.members)]
    return score(*map(np.array, zip(*[scipy_member(case, member) for member in members])))


def restless():
    """These problems are not stiff, so make Auto change its method every few steps all the same."""
    legs = {"EXPLICIT_LEG": 7, "ONE_STEP_LEG": 3, "MULTISTEP_LEG": 8}
    return mock.patch.multiple(alternating, PATIENCE=1e-30, PUTTING_OFF=1.0, **legs)


@restless()
def mismatch(seed, device):
    """How the value or a directional derivative of this case differs from SciPy's, or `None`."""
    case, put = make_case(seed), getattr(node, device)
    x, rng = make_inputs(case), np.random.default_rng(seed + 1)
    direction = {name: np.array(rng.normal(size=v.shape)) for name, v in x.items()}

    def loss(x):
        return ours(case, x)

    if case.transform == "jvp":
        value, slope = node.cpu(node.jvp(loss, (put(x),), (put(direction),)))
    else:
        both = node.value_and_grad(loss)
        value, gradient = node.cpu((node.jit(both) if case.transform == "jit" else both)(put(x)))
        slope = sum(np.sum(gradient[name] * direction[name]) for name in x)
    ahead, behind = (
        scipys(case, {name: x[name] + h * direction[name] for name in x}) for h in (1e-6, -1e-6)
    )
    expected = np.array([(ahead + behind) / 2, (ahead - behind) / 2e-6])
    is_rough = case.solver in ("Rosenbrock23", "BDF", "AutoBDF")
    accuracy = 2e-3 if case.single else 3e-5 if is_rough else 2e-6
    if np.all(abs([value, slope] - expected) <= accuracy * (x["u0"].size ** 0.5 + abs(expected))):
        return None
    return f"{case}: {value}, {slope} for {expected}"


def main(first, count, device="cpu", schedule=None):
    if schedule == "kernels":
        with as_kernels():
            return main(first, count, device)
    failures = 0
    for seed in range(int(first), int(first) + int(count)):
        try:
            problem = mismatch(seed, device)
        except Exception as error:
            problem = f"{make_case(seed)}: {error!r:.400}"
        if problem:
            failures += 1
            print(problem, flush=True)
    print(f"{count} solves on the {device}: {failures} mismatches")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
