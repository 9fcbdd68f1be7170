"""`fit`: from a model and data to fitted parameters and a posterior."""

import contextlib
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from gpbasis.core.component import replace, take
from gpbasis.core.precision import boundary, is_traced, to_host
from gpbasis.core.trees import keep_originals, tie
from gpbasis.data.dataset import Data, Dataset
from gpbasis.data.padding import padded
from gpbasis.data.spread_rows import SpreadRows
from gpbasis.inference.descent import Descent, advance
from gpbasis.inference.engines import OneDevice, SplitRows, as_line
from gpbasis.inference.implicit import as_optimum
from gpbasis.inference.objective import Objective
from gpbasis.inference.result import ConvergenceWarning, Fit
from gpbasis.inference.search import Settings, begin, solve_at, warmed_up, worth_descending
from gpbasis.inference.second_start import MARGIN, second_problem
from gpbasis.models.base import Model, Problem, lengths_for, prepare, verified_posterior
from gpbasis.models.condensed import condensed

_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_BEFORE_PROGRESS = 3.0
_STEPS_IN_LOCKSTEP = 5


def fit(
    model: Model,
    data: Data,
    *,
    optimizer: Any = None,
    steps: int | None = None,
    restarts: int | None = None,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
    mesh: Any = None,
) -> Fit:
    """Maximise the evidence, times any priors, over the free parameters of model and data.

    Args:
        optimizer: Any optax optimiser. The default is L-BFGS with a line search, unless the model
            brings its own.
        steps: The most evaluations of the gradient in each descent. The default is 1,000, or the
            model's own.
        restarts: How many further descents to make from random starts. The best one wins.
        key: Seeds the restarts and minibatches. Without it they are the same at every call.
        progress: Whether to show a progress bar. By default one appears after a few seconds.
        mesh: A `jax.sharding.Mesh` over whose devices `FITC`, `VFE` and `LinearModel` split their
            rows. Under `jax.distributed`, each process may pass only its own.

    >>> import gpbasis as gb
    >>> x = np.linspace(0, 6, 40)
    >>> result = fit(gb.GP(gb.kernels.RBF()), gb.Obs(x, np.sin(x), noise=0.01))
    >>> round(float(result.predict(np.pi / 2).mean), 2)
    1.0
    """
    dataset = prepare(model, data)
    settings = Settings.of(model, optimizer, steps, restarts, key)
    if mesh is not None:
        _require_splittable(model, dataset, mesh)
    result = fit_prepared(dataset, model, settings, progress, mesh)
    if is_traced(result):
        return result
    # Processes that hold different rows could judge their fit differently.
    is_alone = mesh is None or not mesh.is_multi_process
    if is_alone and (other := second_problem(model, dataset, result.log_evidence, settings)):
        model, dataset = other
        with contextlib.suppress(ValueError):
            second = fit_prepared(dataset, model, settings, progress, mesh)
            result = second if second.history[-1] < result.history[-1] - MARGIN else result
    if not result.converged:
        ran_out = result.steps == settings.steps
        advice = "Allow more steps=" if ran_out else "Try other starting values"
        warnings.warn(
            f"The fit did not converge in {result.steps} steps, and holds the best parameters it "
            f"reached. {advice}, or another optimizer=.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


def _can_split(model: Model, dataset: Dataset) -> bool:
    tied_to_rows = any(block._learns_per_row for block in dataset.blocks)
    return model._streams_rows and not tied_to_rows and not is_traced(model, dataset)


def _require_splittable(model: Model, dataset: Dataset, mesh: Any) -> None:
    as_line(mesh, "rows")
    if not _can_split(model, dataset):
        raise TypeError(
            f"mesh= cannot split the rows of this {type(model).__name__}. It takes FITC, VFE or a "
            "LinearModel, outside jit, with no parameter that has a value for each row. For many "
            "data sets, use fit_batch."
        )


@boundary
def fit_prepared(
    dataset: Dataset, model: Model, settings: Settings, progress: bool | None, mesh: Any = None
) -> Fit:
    def fit_pilots(pilots: list[Problem]) -> list[Problem]:
        fits = (fit_prepared(rows, m, Settings.of_pilot(m), progress) for m, rows in pilots)
        return [(found.model, found.posterior._dataset) for found in fits]

    is_distributed = mesh is not None and mesh.is_multi_process
    rows = SpreadRows.across_processes(dataset) if is_distributed else SpreadRows(dataset)
    sample = rows.sample() if _can_split(model, dataset) else dataset
    count = rows.observed_count() if rows.is_shared else dataset.observed_count()
    ((model, sample),) = warmed_up([(model, sample)], fit_pilots)

    ranks, sample = model._rival_ranks, padded(sample, lengths_for(model, sample))
    objective, descents = to_host(begin(model, sample, count, settings))
    model, sample = tie(keep_originals((objective.model, objective.dataset), (model, sample)))
    lengths = lengths_for(model, dataset)
    whole = padded(dataset.with_parameters_of(sample), lengths)
    objective = Objective(model, whole, objective.origin, objective.stride, objective.reach)
    searched = whole.without_constant_outputs(sample)

    problem = condensed(model, searched) if mesh is None else (model, searched)
    if is_traced(objective, descents):
        own = replace(objective, model=problem[0], dataset=problem[1])
        best = _search_traced(*jax.lax.stop_gradient((own, descents)), ranks, settings)
        z = best.best.z
        z = as_optimum(replace(objective, dataset=searched), z) if settings.steps else z
        _, solution = solve_at(objective, z)
        status = best.converged & solution.is_sound, best.step, best.history[: settings.steps]
    else:

        def engine_for(model: Model, dataset: Dataset) -> OneDevice:
            own = replace(objective, model=model, dataset=dataset)
            return OneDevice(own) if mesh is None else SplitRows(own, mesh, rows.is_shared)

        engine = engine_for(*problem)
        best = _search(engine, descents, ranks, settings, progress)
        status = bool(best.converged), int(best.step), best.history[: best.step]
        engine = engine if problem[1] is whole else engine_for(model, whole)
        _, solution = engine.solve(z := best.best.z)
        if settings.steps and not np.isfinite(best.best.loss):
            # If the evidence itself is at fault, the solution can say why.
            solution.verify(whole)
            raise ValueError(
                f"The gradient for {model!r} is not finite. A kernel of your own needs a gradient "
                "where x = x2, which the square root of a distance lacks: take the root of "
                "jnp.maximum(r2, 1e-30)."
            )
    model, whole = objective.at(z)
    return Fit(verified_posterior(model, dataset, whole, solution, lengths), *status)


def _search_traced(
    objective: Objective, descents: Descent, ranks: int, settings: Settings
) -> Descent:
    guessed = descents.z[: len(descents.z) - settings.restarts]
    losses = jax.lax.map(lambda z: solve_at(objective, z)[0], guessed)
    chosen = worth_descending(losses, ranks, settings.restarts)
    starts = take(jax.tree.map(jnp.asarray, descents), chosen)
    ends = jax.lax.map(lambda s: advance(objective, s, settings.steps, settings.optimizer), starts)
    return take(ends, jnp.argmin(ends.best.loss))


def _search(
    engine: OneDevice, descents: Descent, ranks: int, settings: Settings, progress: bool | None
) -> Descent:
    """`_search_traced` in Python, which can report progress and raise."""
    guessed = descents.z[: len(descents.z) - settings.restarts]
    losses = [float(engine.solve(z)[0]) for z in guessed] if len(guessed) > 1 else [0]
    chosen = worth_descending(np.array(losses), ranks, settings.restarts)
    ends = [run(engine, take(descents, index), settings, progress) for index in chosen]
    return min(ends, key=lambda descent: descent.best.loss)


def run(engine: OneDevice, descent: Descent, settings: Settings, progress: bool | None) -> Descent:
    """Advance in short bursts, so that progress shows and Ctrl-C is heard."""

    def burst(length: int) -> Descent:
        until = np.int32(min(descent.step + length, settings.steps))
        return to_host(engine.advance(descent, until, settings.optimizer))

    # The first burst compiles, which says nothing about how long the fit will take.
    descent, length = burst(0), 1
    delay = _SECONDS_BEFORE_PROGRESS if progress is None else 0
    with tqdm(
        desc="fit", unit=" steps", delay=delay, disable=progress is False, leave=False
    ) as bar:
        while not descent.finished and descent.step < settings.steps:
            began, before = time.perf_counter(), int(descent.step)
            descent = burst(_STEPS_IN_LOCKSTEP if engine.in_lockstep else length)
            rate = length / (time.perf_counter() - began)
            length = max(1, int(rate * _SECONDS_BETWEEN_REPORTS))
            bar.set_postfix(loss=f"{descent.best.loss:.3f}", refresh=False)
            bar.update(int(descent.step) - before)
    return descent
