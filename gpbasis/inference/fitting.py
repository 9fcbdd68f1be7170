"""`fit`: from a model and data to fitted parameters and a posterior."""

import functools
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from gpbasis.core.arrays import as_count
from gpbasis.core.component import replace
from gpbasis.core.precision import boundary, is_traced, to_host
from gpbasis.core.trees import keep_originals, log_prior, tie
from gpbasis.data.dataset import Data, Dataset
from gpbasis.data.padding import padded
from gpbasis.inference.descent import Descent, advance
from gpbasis.inference.lbfgs import LBFGS
from gpbasis.inference.objective import Objective
from gpbasis.inference.result import ConvergenceWarning, Fit
from gpbasis.inference.starts import guessed_starts, scattered
from gpbasis.models.base import Model, lengths_for, prepare, verified_posterior
from gpbasis.models.solution import Solution

_DEFAULT_STEPS = 1000
_PILOT_STEPS = 200
_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_BEFORE_PROGRESS = 3.0


def fit(
    model: Model,
    data: Data,
    *,
    optimizer: Any = None,
    steps: int | None = None,
    restarts: int | None = None,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> Fit:
    """Maximise the evidence, times any priors, over the free parameters of model and data.

    Args:
        optimizer: Any optax optimiser. The default is L-BFGS with a line search.
        steps: The most evaluations of the gradient in each descent. The default is 1,000.
        restarts: How many further descents to make from random starts. The best one wins.
        key: Seeds the restarts. Without it they are the same at every call.
        progress: Whether to show a progress bar. By default one appears after a few seconds.

    >>> import gpbasis as gb
    >>> x = np.linspace(0, 6, 40)
    >>> result = fit(gb.GP(gb.kernels.RBF()), gb.Obs(x, np.sin(x), noise=0.01))
    >>> round(float(result.predict(np.pi / 2).mean), 2)
    1.0
    """
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.05), but is {optimizer!r}.")
    steps = as_count(_DEFAULT_STEPS if steps is None else steps, "steps")
    restarts = as_count(restarts or 0, "restarts")
    result = _fit(prepare(model, data), model, optimizer or LBFGS, steps, restarts, key, progress)
    if not is_traced(result) and not result.converged:
        advice = "Allow more steps=" if result.steps == steps else "Try other starting values"
        warnings.warn(
            f"The fit did not converge in {result.steps} steps, and holds the best parameters it "
            f"reached. {advice}, or another optimizer=.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


@boundary
def _fit(
    dataset: Dataset,
    model: Model,
    optimizer: Any,
    steps: int,
    restarts: int,
    key: PRNGKeyArray | None,
    progress: bool | None,
) -> Fit:
    warm_up = model._warmed_up(dataset)
    try:
        pilot, subset = next(warm_up)
        while True:
            found = _fit(subset, pilot, LBFGS, _PILOT_STEPS, 0, None, progress).posterior
            pilot, subset = warm_up.send((found.model, found._dataset))
    except StopIteration as end:
        model, given = end.value
    lengths = lengths_for(model, given)
    dataset = padded(given, lengths)
    # A history of one capacity for most limits means that a new `steps` compiles nothing.
    capacity = 1 << max(10, steps.bit_length())
    objective, descents = to_host(_begin(model, dataset, key, optimizer, restarts, capacity))
    started = tie(keep_originals((objective.model, objective.dataset), (model, dataset)))
    objective = Objective(*started, objective.origin, objective.stride, objective.reach)

    searched = replace(objective, dataset=objective.dataset.without_constant_outputs())
    guesses = len(descents.step) - restarts
    if is_traced(objective, descents):
        best = _search_traced(searched, descents, guesses, steps, optimizer)
        status = best.converged, best.step, best.history[:steps]
    else:
        best = _search(searched, descents, guesses, steps, optimizer, progress)
        status = bool(best.converged), int(best.step), best.history[: best.step]
    _, solution = _solve(objective, best.best.z)
    model, dataset = objective.at(best.best.z)
    return Fit(
        verified_posterior(model, given.with_parameters_of(dataset), solution, lengths), *status
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _begin(
    model: Model, dataset: Dataset, key: Any, optimizer: Any, restarts: int, capacity: int
) -> tuple[Objective, Descent]:
    """A descent that has yet to move for each guess, and then for each restart."""
    objective, guessed = guessed_starts(model, dataset)
    starts = jnp.concatenate([guessed, scattered(guessed, restarts, key)])
    tolerance = model._tolerance(jnp.asarray(dataset.observed_count(), dataset.dtype))
    return objective, jax.vmap(lambda z: Descent.at(z, optimizer, key, capacity, tolerance))(starts)


@jax.jit
def _solve(objective: Objective, z: Array) -> tuple[Array, Solution]:
    """The loss, made infinite if it is NaN, and the solution. The scan and the end of a fit
    share this one compilation."""
    model, dataset = objective.at(z)
    solution = model._solve(dataset)
    loss = -solution.log_evidence - log_prior((model, dataset))
    return jnp.where(jnp.isnan(loss), jnp.inf, loss), solution


def _search_traced(
    objective: Objective, descents: Descent, guesses: int, steps: int, optimizer: Any
) -> Descent:
    losses = jax.lax.map(lambda z: _solve(objective, z)[0], descents.z[:guesses])
    chosen = jnp.append(jnp.argmin(losses), jnp.arange(guesses, len(descents.step)))
    starts = _member(jax.tree.map(jnp.asarray, descents), chosen)
    ends = jax.lax.map(lambda start: advance(objective, start, steps, optimizer), starts)
    return _member(ends, jnp.argmin(ends.best.loss))


def _search(
    objective: Objective,
    descents: Descent,
    guesses: int,
    steps: int,
    optimizer: Any,
    progress: bool | None,
) -> Descent:
    """`_search_traced` in Python, which can report progress and raise."""
    on_device = jax.device_put(objective)
    losses = [float(_solve(on_device, z)[0]) for z in descents.z[:guesses]] if guesses > 1 else [0]
    chosen = [np.argmin(losses), *range(guesses, len(descents.step))]
    ends = [_run(on_device, _member(descents, i), steps, optimizer, progress) for i in chosen]
    best = min(ends, key=lambda descent: descent.best.loss)
    if steps and not np.isfinite(best.best.loss):
        # If the evidence itself is at fault, the solution can say why.
        _solve(on_device, best.best.z)[1].verify(objective.dataset)
        raise ValueError(
            f"The gradient for {objective.model!r} is not finite. A kernel of your own needs a "
            "gradient where x = x2, which the square root of a distance lacks: take the root of "
            "jnp.maximum(r2, 1e-30)."
        )
    return best


def _member(descents: Descent, index: Any) -> Descent:
    return jax.tree.map(lambda stacked: stacked[index], descents)


def _run(
    objective: Objective, descent: Descent, steps: int, optimizer: Any, progress: bool | None
) -> Descent:
    """Advance in short bursts, so that progress shows and Ctrl-C is heard."""

    def burst(length: int) -> Descent:
        until = np.int32(min(descent.step + length, steps))
        return to_host(advance(objective, descent, until, optimizer))

    # The first burst compiles, which says nothing about how long the fit will take.
    descent, length = burst(0), 1
    delay = _SECONDS_BEFORE_PROGRESS if progress is None else 0
    with tqdm(
        desc="fit", unit=" steps", delay=delay, disable=progress is False, leave=False
    ) as bar:
        while not descent.finished and descent.step < steps:
            began, before = time.perf_counter(), int(descent.step)
            descent = burst(length)
            rate = length / (time.perf_counter() - began)
            length = max(1, int(rate * _SECONDS_BETWEEN_REPORTS))
            bar.set_postfix(loss=f"{descent.best.loss:.3f}", refresh=False)
            bar.update(int(descent.step) - before)
    return descent
