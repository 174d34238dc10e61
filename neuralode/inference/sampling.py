"""Posterior sampling: nutpie's NUTS on the compiled gradient of a log density."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.devices import to_host
from neuralode.training.objective import Objective
from neuralode.training.parameters import Parameters
from neuralode.training.results import named_leaves

SCATTER = 0.1  # of the chains' starts, relative to each parameter


def sample_posterior(
    log_density: Callable[[Any], Any],
    p0: trees.Tree,
    *,
    draws: int = 1000,
    tune: int = 1000,
    chains: int = 4,
    seed: int = 0,
    constraints: trees.Tree = None,
) -> Any:
    """Draws from the density `exp(log_density(p))`, as ArviZ's data. It needs the `bayes` extra.

    Args:
        log_density: The log likelihood plus the log prior, up to a constant. It is a density in
            the parameters themselves, whatever the `constraints`.
        p0: The chains start near it. A fit's `minimizer` is a good choice.
        draws, tune: How many draws each chain keeps, and how many it first spends on tuning.
        constraints: As for `sciml_train`.
    """
    for name, count in {"draws": draws, "tune": tune, "chains": chains}.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}.")
    try:
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc
    except ImportError as error:
        raise ImportError(
            'sample_posterior needs nutpie. Install it with pip install "neuralode[bayes]".'
        ) from error
    parameters = Parameters(p0, None, constraints)
    fitted = {segment.leaf for segment in parameters.segments}
    leaves = {name: x for index, name, x in named_leaves(p0) if index in fitted}
    for name in (name for name, x in leaves.items() if x.is_complex):
        raise TypeError(f"{name} is complex. Sample its two parts as real parameters.")
    objective = Objective(lambda p: -adapt(log_density)(p), parameters, "auto", False)
    objective.at(parameters.start)  # compiles, and raises what is wrong with the start
    errors: list[Exception] = []

    def with_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            point = objective.trial(x := np.array(x))
        except Exception as error:  # nutpie would keep only its text
            errors.append(error)
            raise
        if point is None:  # nutpie counts a divergence
            return -np.inf, np.zeros_like(x)
        value, gradient = -point.value, -np.array(to_host(point.grad), float)
        for _, _, (span,), constraint in parameters.segments:
            if constraint is not None:
                stretch, slope = constraint.log_slope(x[span])
                value += stretch.sum()
                gradient[span] += slope
        return value, gradient

    def by_name(x: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: np.array(constraint.value(x[span]) if constraint else x[span]).reshape(like.shape)
            for name, (_, like, (span,), constraint) in zip(leaves, parameters.segments)
        }

    def start(own_seed: int) -> np.ndarray:
        sizes = np.abs(parameters.start)
        for _, _, (span,), constraint in parameters.segments:
            if constraint is not None:
                sizes[span] = 1.0
        scatter = np.random.default_rng(own_seed).uniform(-SCATTER, SCATTER, parameters.size)
        return parameters.start + scatter * np.where(sizes > 0, sizes, SCATTER)

    model = from_pyfunc(
        parameters.size,
        lambda: with_gradient,
        lambda *_: by_name,
        [np.dtype(float)] * len(leaves),
        [x.shape for x in leaves.values()],
        list(leaves),
        make_initial_point_fn=start,
    )
    try:
        return nutpie.sample(
            model, draws=draws, tune=tune, chains=chains, seed=seed, progress_bar=False
        )
    except RuntimeError:
        if errors:
            raise errors[0] from None
        raise
