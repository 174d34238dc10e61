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
        change = h * f.stage(u, t) + noise.euler(u, t, dw)
        return change if noise.form.is_ito else change + noise.excess(u, t, h)


class Milstein(StochasticSolver):
    """For scalar, additive or uncoupled diagonal noise, in either calculus. Both orders are 1."""

    def check(self, form: NoiseForm) -> None:
        if not form.commutes:
            self._refuse("reach its order here", form)

    def change(
        self, f: VectorField, noise: Diffusion, u: Tracer, t: Tracer, h: Tracer, dw: Tracer
    ) -> Tracer:
        kick = noise.ito(u, t, dw, h) if noise.form.is_ito else noise.stratonovich(u, t, dw)
        return h * f.stage(u, t) + kick


class StochasticHeun(StochasticSolver):
    """For any Stratonovich equation. Strong order ½, or 1 where `Milstein` applies; weak order 1,
    or 2 with additive noise."""

    evaluations = staged = 2
    kept = 1

    def check(self, form: NoiseForm) -> None:
        if form.is_ito and not form.commutes:
            self._refuse("solve this Itô equation", form)

    def change(
        self, f: VectorField, noise: Diffusion, u: Tracer, t: Tracer, h: Tracer, dw: Tracer
    ) -> Tracer:
        is_ito = noise.form.is_ito  # then only f is averaged, so that the noise's mean stays zero
        kick = noise.ito(u, t + 0.5 * h, dw, h) if is_ito else noise.euler(u, t, dw)
        first = f.keep(h * f.stage(u, t) + kick)
        kick = kick if is_ito else noise.euler(u + first, t + h, dw)
        return 0.5 * (first + h * f.stage(u + first, t + h) + kick)


def default_for(form: NoiseForm) -> StochasticSolver:
    if form.commutes:
        return Milstein()
    return EulerMaruyama() if form.is_ito else StochasticHeun()
