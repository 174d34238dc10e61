"""`sciml_train`: the loop around an optimiser, with its callbacks, data and checkpoints."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from neuralode.arguments import refusing_unknown, require_signature
from neuralode.errors import user_stacklevel
from neuralode.problems.failures import SolverError
from neuralode.tracing import trees
from neuralode.training.batches import Batches, Position
from neuralode.training.checkpoints import Checkpoint
from neuralode.training.first_order import Adam
from neuralode.training.objective import Evaluation, NotFinite, Objective
from neuralode.training.optimizer import Memory, Optimizer, Stop, Stuck, require_number
from neuralode.training.parameters import Parameters
from neuralode.training.quasi_newton import BFGS, LARGEST_DENSE, LBFGS
from neuralode.training.results import FitResult, TrainState, progress_bar

DEFAULT_MAXITERS = 1000
_DEFAULT_WARM_UP = 300
_LARGEST_DENSE_BY_DEFAULT = 2000


class Phase(NamedTuple):
    """An optimiser, and the most updates that it may make."""

    optimizer: Optimizer
    maxiters: float


@refusing_unknown(
    {"cb": "callback", "optimizer": "opt", "method": "opt", "x0": "p0", "verbose": "progress"}
    | dict.fromkeys(("lb", "ub", "lower_bounds", "upper_bounds"), "bounds")
    | dict.fromkeys(("iterations", "steps"), "maxiters")
    | dict.fromkeys(("lr", "learning_rate"), "opt=Adam(lr)")
    | dict.fromkeys(("clip", "clipnorm", "max_norm", "max_grad_norm"), "clip_norm")
)
def sciml_train(
    loss: Callable[..., object],
    p0: trees.Tree,
    opt: Optimizer | None = None,
    data: object = None,
    *,
    maxiters: int | None = None,
    epochs: int | None = None,
    callback: Callable[..., object] | None = None,
    bounds: Sequence[trees.Tree] | None = None,
    constraints: trees.Tree = None,
    save_best: bool = True,
    compile: bool | str = "auto",
    progress: bool | str = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    clip_norm: float | None = None,
    skip_failures: int = 0,
) -> FitResult:
    """Minimise `loss(p, *batch)` over the tree `p`, starting from `p0`.

    Args:
        loss: Returns the objective, or a tuple of it and extras for the callback.
        p0: The starting parameters, on the device where the work is to run.
        opt: The optimiser. By default Adam, then BFGS; with `data`, Adam alone.
        data: The batches, which may be endless, or a function from the epoch to its batches.
        maxiters: The most updates, for each optimiser. By default 1000, or no limit with `epochs`.
        epochs: The most passes over `data`.
        callback: Called as `callback(state, value, *extras)` after each update; `True` stops.
        bounds: `(lower, upper)`, each a number or a tree in which a missing key is unbounded.
        constraints: A tree, which may be partial too, of `Positive()`, `Between()` and `Frozen()`.
        save_best: Return the lowest iterate instead of the last. With `data` it is the last.
        compile: `True` raises if the loss cannot be compiled whole; `False` runs it eagerly.
        progress: Whether to show a bar. "auto" does in terminals and notebooks.
        checkpoint: A file to save to as the fit goes, and to resume from if it exists.
        clip_norm: Adam, AdamW and descent scale a longer gradient down to this Euclidean norm.
        skip_failures: The most batches in a row to pass over because a solve fails on them, or
            the loss or its gradient is not finite. The result's `skipped` says how many were.
    """
    _check_arguments(
        loss, callback, progress, maxiters=maxiters, epochs=epochs, skip_failures=skip_failures
    )
    if isinstance(p0, Optimizer):
        raise TypeError("The parameters come before the optimiser: sciml_train(loss, p0, opt).")
    if callable(p0) and trees.flatten(p0)[1] is None:
        raise TypeError(f"p0 holds the starting values, not {p0!r}. A network's are net.init().")
    if isinstance(data, Integral):
        raise TypeError(f"The fourth argument is data. Write maxiters={data}.")
    if epochs is not None and data is None:
        raise ValueError("epochs counts passes over data, but there is none. Use maxiters.")
    if skip_failures and data is None:
        raise ValueError(
            "skip_failures passes over batches of data, but there is none. Leave it out: a step "
            "to a point that fails is shortened anyway."
        )
    parameters = Parameters(p0, bounds, constraints)
    stages = _stages(opt, maxiters, epochs, data is not None, parameters.size)
    objective = Objective(loss, parameters, compile, extras=callback is not None)
    facts = parameters.describe()
    if clip_norm is not None:
        _check_clipping(clip_norm, stages[0].optimizer)
        objective.clip_norm = float(clip_norm)
        facts.append(f"clip_norm={objective.clip_norm}")
    objective.may_skip = bool(skip_failures)
    if parameters.bounds is not None:
        parameters.bounds = trees.map_leaves(objective.place, parameters.bounds)
    callback = callback and objective.program.heeding(callback, loss)
    run = _Run(objective, stages, callback, save_best and data is None, int(skip_failures or 0))
    if data is not None:
        run.batches, run.epochs = (
            Batches(data, epochs, maxiters),
            math.inf if epochs is None else epochs,
        )
    if checkpoint is not None:
        optimizers = [stage.optimizer for stage in stages]
        run.checkpoint = Checkpoint(checkpoint, optimizers, facts)
    return run.fit(progress)


def _check_arguments(
    loss: object, callback: object, progress: object, **counts: float | None
) -> None:
    if not callable(loss):
        raise TypeError(
            f"The loss comes first and is a function, not a {type(loss).__name__}. Write "
            "sciml_train(loss, p0, opt), without calling loss."
        )
    if callback is not None and not callable(callback):
        raise TypeError(f"callback is a function of (state, value, *extras), not {callback!r}.")
    if progress not in ("auto", True, False):
        raise ValueError(f'progress is "auto", True or False, not {progress!r}.')
    for name, count in counts.items():
        whole = isinstance(count, Integral) or (isinstance(count, float) and count.is_integer())
        if count is not None and not (whole and count >= 0):
            raise ValueError(f"{name} must be a whole number, at least 0, not {count!r}.")


def _check_clipping(clip_norm: object, optimizer: Optimizer) -> None:
    require_number("clip_norm", clip_norm)
    if not optimizer.clips:
        raise ValueError(
            f"{type(optimizer).__name__} needs the true gradient to choose the length of its "
            "steps, so it takes no clip_norm. Leave that out, or use Adam."
        )


def _stages(
    opt: object, maxiters: int | None, epochs: int | None, minibatches: bool, size: int
) -> list[Phase]:
    limit = maxiters if maxiters is not None else DEFAULT_MAXITERS if epochs is None else math.inf
    if opt is None and minibatches:
        return [Phase(Adam(0.01), limit)]
    if opt is None:
        second = BFGS() if size <= _LARGEST_DENSE_BY_DEFAULT else LBFGS()
        warm_up = _DEFAULT_WARM_UP if maxiters is None else limit
        return [Phase(Adam(0.01), warm_up), Phase(second, limit)]
    if not isinstance(opt, Optimizer):
        raise TypeError(
            "opt is an optimiser such as Adam(0.01), BFGS() or SciPy('L-BFGS-B'), "
            f"with its parentheses, not {opt!r}."
        )
    if minibatches and not opt.takes_minibatches:
        raise ValueError(
            f"{type(opt).__name__} needs the same loss at every step, so it takes no minibatches. "
            "Use Adam, or let the loss cover all the data."
        )
    if isinstance(opt, BFGS) and size > LARGEST_DENSE:
        raise ValueError(
            f"BFGS's matrix for {size:,} parameters takes {size**2 / 2**27:.1f} GiB. Use LBFGS()."
        )
    return [Phase(opt, limit)]


class _Progress(NamedTuple):
    """All that a run needs to go on. It is replaced in one assignment, so it is always whole."""

    point: Evaluation
    best: Evaluation
    memory: Memory
    iteration: int = 0
    stage: int = 0
    stage_began: int = 0
    position: Position = (0, 0)  # of the batch on which `point` was evaluated
    wasted: int = 0  # of the objective's allowance
    skipped: int = 0  # batches before `position`


class _Run:
    """One call of `sciml_train`."""

    state: _Progress

    def __init__(
        self,
        objective: Objective,
        stages: list[Phase],
        callback: Callable[..., object] | None,
        keep_best: bool,
        skip_failures: int,
    ) -> None:
        self.objective, self.stages = objective, stages
        self.callback, self.keep_best = callback, keep_best
        self.batches: Batches | None = None
        self.epochs = math.inf
        self.checkpoint: Checkpoint | None = None
        self.history: list[float] = []
        self.position: Position = (0, 0)
        self.cancelled = False
        self.skip_failures = skip_failures
        self.failed: list[Position] = []  # the batches passed over since the last point

    def fit(self, progress: bool | str) -> FitResult:
        self._begin()
        self._save()  # so that a path that cannot be written fails before any work is done
        total = sum(stage.maxiters for stage in self.stages)
        self.bar = progress_bar(
            progress, int(total) if total < math.inf else None, self.state.iteration
        )
        try:
            stop = self._run_stages()
            minimum = self._final.value if self.batches is None else self._mean_loss(self.batches)
        except KeyboardInterrupt:
            stop, minimum = Stop("Interrupted."), self._final.value
        finally:
            self._save()
            if self.bar is not None:
                self.bar.close()
        done, skipped, message = self.state.iteration, self._place()[1], stop.message
        if skipped:
            message += f" Skipped {skipped} batch{'es' * (skipped > 1)} whose loss failed."
        if isinstance(stop, Stuck):
            warnings.warn(f"The fit ended early. {message}", stacklevel=user_stacklevel())
        return FitResult(
            minimizer=self.objective.parameters.tree(self._final.x),
            minimum=minimum,
            history=np.array(self.history[: done + 1]),
            iterations=done,
            converged=stop.converged,
            message=message,
            skipped=skipped,
        )

    @property
    def _final(self) -> Evaluation:
        return self.state.best if self.keep_best else self.state.point

    def _begin(self) -> None:
        saved = self.checkpoint.read() if self.checkpoint else None
        if self.batches is not None:
            self.upcoming = self.batches.following(saved["position"] if saved else (0, 0))
        self._next_batch()
        if saved is not None:
            return self._resume(saved)
        try:
            point = self._first_point(self.objective.place(self.objective.parameters.start))
        except NotFinite as error:
            error.args = (
                f"{error} at p0. print(neuralode.find_nan(loss, p0)) names the operation and "
                "the line that made it so; with data, pass the batch after p0.",
            )
            raise
        self._check_start(point)
        self.state, self.history = _Progress(point, point, {}), [point.value]
        self._move_on(self.state)

    def _first_point(self, x: np.ndarray) -> Evaluation:
        while True:
            try:
                return self.objective.at(x)
            except (SolverError, NotFinite) as error:
                if not self._passes_over():
                    if self.batches is not None:
                        error.add_note(self._skipping_remedy())
                    raise
            self._next_batch()

    def _passes_over(self) -> bool:
        """Whether the current batch, which has failed, is given up for the next."""
        is_spare = self.position[0] >= self.epochs
        in_a_row = sum((epoch >= self.epochs) == is_spare for epoch, _ in self.failed)
        if in_a_row < self.skip_failures:
            self.failed.append(self.position)
        return in_a_row < self.skip_failures

    def _skipping_remedy(self) -> str:
        epoch, index = self.position
        where = f"That is batch {index} of epoch {epoch}"
        if not self.skip_failures:
            return f"{where}. skip_failures=n passes over up to n such batches in a row."
        return f"{where}, and more than skip_failures={self.skip_failures} in a row have failed."

    def _place(self) -> tuple[Position, int]:
        """Where a rerun would resume, and how many batches were skipped before that.

        Batches past the last epoch only give the last point a value, and more epochs replace them.
        """
        spare = [position for position in self.failed if position[0] >= self.epochs]
        return [*spare, self.position][0], self.state.skipped + len(self.failed) - len(spare)

    def _move_on(self, state: _Progress) -> None:
        """Take `state`, whose point was evaluated on the current batch."""
        position, skipped = self._place()
        self.state, self.failed = state._replace(position=position, skipped=skipped), []

    def _check_start(self, point: Evaluation) -> None:
        if self.callback is not None:
            passed = ["state", "value", *[f"extras[{k}]" for k in range(len(point.extras))]]
            remedy = "The extras are what the loss returns after its value; state.p is the iterate."
            require_signature(vars(self.callback)["__wrapped__"], "callback", passed, remedy)
        if not self.objective.depends_on_p:
            warnings.warn(
                "The loss does not depend on its first argument, so its gradient is zero. If it "
                "solves a problem, hand the parameters over: solve(problem, p=p).",
                stacklevel=user_stacklevel(),
            )

    def _resume(self, saved: dict[str, Any]) -> None:
        def place(leaf: object) -> object:
            return self.objective.place(leaf) if isinstance(leaf, np.ndarray) else leaf

        self.history = saved.pop("history").tolist()
        saved = trees.map_leaves(place, saved)
        # Evaluated again, so that no stale value survives a change in the loss or its data.
        x, best_x = (self.objective.parameters.clip(saved.pop(name)) for name in ("x", "best_x"))
        point = self._first_point(x)
        best = self.objective.at(best_x) if self.batches is None else point
        if self.batches is not None:  # with more epochs, another batch may now come next
            self.history[-1] = point.value
        self.state = _Progress(point, best, **saved)
        self._move_on(self.state)
        self.objective.allowance.wasted = self.state.wasted

    def _save(self) -> None:
        if self.checkpoint is None:
            return
        fields = self.state._asdict()
        fields["x"], fields["best_x"] = fields.pop("point").x, fields.pop("best").x
        fields["history"] = np.array(self.history[: self.state.iteration + 1])
        self.checkpoint.write(fields, self.objective.parameters.tree(self._final.x))

    def _next_batch(self) -> None:
        if self.batches is not None:
            self.position, self.objective.batch = next(self.upcoming)

    def _run_stages(self) -> Stop:
        while True:
            state = self.state
            optimizer = self.stages[state.stage].optimizer
            if self.bar is not None:
                self.bar.set_description(type(optimizer).__name__)
            try:
                self._prepare_update()
                optimizer.minimize(self.objective, state.point, state.memory, self._accept)
            except Stop as stop:
                if isinstance(stop, Stuck) and self.batches is not None:
                    if self._passes_over():
                        continue
                    return Stuck(f"{stop.message} {self._skipping_remedy()}")
                if self.cancelled or state.stage + 1 == len(self.stages):
                    return stop
            best, done = self.state.best, self.state.iteration
            self.state = _Progress(best, best, {}, done, state.stage + 1, stage_began=done)

    def _prepare_update(self) -> None:
        state = self.state
        limit = self.stages[state.stage].maxiters
        if state.iteration - state.stage_began >= limit:
            raise Stop(f"Reached maxiters={limit}.")
        if state.position[0] >= self.epochs:
            raise Stop(f"Reached epochs={self.epochs}.")
        self._next_batch()

    def _accept(self, point: Evaluation, memory: Memory) -> None:
        _, best, _, iteration, stage, began, *_ = self.state
        self.objective.allowance.advance()
        self.history.append(point.value)
        best = point if point.value <= best.value else best
        wasted = self.objective.allowance.wasted
        self._move_on(_Progress(point, best, memory, iteration + 1, stage, began, wasted=wasted))
        if self.bar is not None:
            skipped = f", skipped={self.state.skipped}" if self.state.skipped else ""
            self.bar.set_postfix_str(f"loss={point.value:.4e}{skipped}", refresh=False)
            self.bar.update()
        if self.callback is not None:
            seen = TrainState(self.objective.parameters, point, iteration + 1)
            if _is_true(self.callback(seen, point.value, *point.extras)):
                self.cancelled = True
                raise Stop("The callback asked to stop.")
        if self.checkpoint is not None and self.checkpoint.due:
            self._save()
        self._prepare_update()

    def _mean_loss(self, batches: Batches) -> float:
        values = []
        for batch in batches.closing(self.state.position[0], self.state.iteration):
            self.objective.batch = batch
            point = self.objective.trial(self.state.point.x)
            if point is not None or not self.skip_failures:
                values.append(math.nan if point is None else point.value)
        return math.fsum(values) / len(values) if values else math.nan


def _is_true(answer: object) -> bool:
    """Only a boolean counts, so that a callback may end by plotting or by writing to a file."""
    return answer is True or (getattr(answer, "dtype", None) == np.dtype(bool) and bool(answer))
