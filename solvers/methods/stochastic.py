"""Methods for du = f dt + g dW. Their steps are fixed, and their interpolant is a straight line."""

from neuralode.solvers.interface import Solver, Step, VectorField
from neuralode.solvers.noise.diffusion import Diffusion, NoiseForm
from neuralode.tracing.tracer import Tracer

_Empty = tuple[()]
_COUPLED = (
    "That needs noise that is scalar, or additive, or diagonal with each component of g reading "
    "only its own component of u, and this g is not seen to be."
)


class StochasticSolver(Solver[_Empty]):
    """A step's one stage is its Brownian increment."""

    order = degree = evaluations = staged = 1
    one_step = gives_change = True

    def check(self, form: NoiseForm) -> None:
        """Raise if this method would converge to another equation's solution, or more slowly."""
        raise NotImplementedError

    def change(
        self, f: VectorField, noise: Diffusion, u: Tracer, t: Tracer, h: Tracer, dw: Tracer
    ) -> Tracer:
        raise NotImplementedError

    def init(self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer) -> _Empty:
        return ()

    def step(self, f: VectorField, u: Tracer, state: _Empty, t: Tracer, h: Tracer) -> Step[_Empty]:
        assert f.noise is not None
        dw = f.noise.increment(t, h)
        change = self.change(f, f.noise, u, t, h, dw)
        return Step(u + change, state, None, [dw], change)

    def dense(
        self, f: VectorField, u: Tracer, step: Step[_Empty], t: Tracer, h: Tracer
    ) -> list[Tracer]:
        return [step.change_from(u)]

    def _refuse(self, task: str, form: NoiseForm) -> None:
        other = "EulerMaruyama" if form.is_ito else "StochasticHeun"
        raise ValueError(f"{self!r} cannot {task}. {_COUPLED} Use {other}().")


class EulerMaruyama(StochasticSolver):
    """For any Itô equation. Strong order ½, or 1 with additive noise; weak order 1."""

    def check(self, form: NoiseForm) -> None:
        if not (form.is_ito or form.commutes):
            self._refuse("turn this Stratonovich equation into Itô's form", form)

    def change(
        self, f: VectorField, noise: Diffusion, u: Tracer, t: Tracer, h: Tracer, dw: Tracer
    ) -> Tracer:
        return h * f.stage(u, t) + noise.change(u, t, dw, None if noise.form.is_ito else h)


class Milstein(StochasticSolver):
    """For scalar, additive or uncoupled diagonal noise, in either calculus. Both orders are 1."""

    def check(self, form: NoiseForm) -> None:
        if not form.commutes:
            self._refuse("reach its order here", form)

    def change(
        self, f: VectorField, noise: Diffusion, u: Tracer, t: Tracer, h: Tracer, dw: Tracer
    ) -> Tracer:
        twice = dw * dw - h if noise.form.is_ito else dw * dw
        return h * f.stage(u, t) + noise.change(u, t, dw, twice)


class StochasticHeun(StochasticSolver):
    """For any Stratonovich equation. Strong order ½, or 1 where `Milstein` applies; weak order 1,
    or 2 with additive noise."""

    evaluations = staged = 2
    kept = 1

    def check(self, form: NoiseForm) -> None:
        if form.is_ito and not form.commutes:
            self._refuse("turn this Itô equation into Stratonovich's form", form)

    def change(
        self, f: VectorField, noise: Diffusion, u: Tracer, t: Tracer, h: Tracer, dw: Tracer
    ) -> Tracer:
        weight = -h if noise.form.is_ito else None
        first = f.keep(h * f.stage(u, t) + noise.change(u, t, dw, weight))
        second = h * f.stage(u + first, t + h) + noise.change(u + first, t + h, dw, weight)
        return 0.5 * (first + second)


def default_for(form: NoiseForm) -> StochasticSolver:
    if form.commutes:
        return Milstein()
    return EulerMaruyama() if form.is_ito else StochasticHeun()
