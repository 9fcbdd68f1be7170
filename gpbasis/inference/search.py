"""The steps of a fit that one data set, a batch and a mesh all share."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.arrays import as_count
from gpbasis.core.compiling import compiled
from gpbasis.core.trees import log_prior
from gpbasis.data.dataset import Dataset
from gpbasis.inference.descent import Descent
from gpbasis.inference.lbfgs import LBFGS
from gpbasis.inference.objective import Objective
from gpbasis.inference.starts import guessed_starts, scattered
from gpbasis.models.base import Model, Problem
from gpbasis.models.solution import Solution


class Settings(NamedTuple):
    optimizer: Any
    steps: int
    restarts: int
    key: PRNGKeyArray | None

    @classmethod
    def of(cls, model: Model, optimizer: Any, steps: Any, restarts: Any, key: Any) -> Self:
        if optimizer is not None and not all(hasattr(optimizer, a) for a in ("init", "update")):
            raise TypeError(f"optimizer must be like optax.adam(0.05), but is {optimizer!r}.")
        steps = as_count(model._steps if steps is None else steps, "steps")
        if key is None and model._is_stochastic:
            key = jax.random.key(0)
        optimizer = optimizer or model._optimizer(steps) or LBFGS
        return cls(optimizer, steps, as_count(restarts or 0, "restarts"), key)

    @classmethod
    def of_pilot(cls, model: Model) -> Self:
        return cls.of(model, None, model._pilot_steps, 0, None)

    @property
    def capacity(self) -> int:
        """A history of one length for most limits means that a new `steps` compiles nothing."""
        return 1 << max(10, self.steps.bit_length())


def warmed_up(problems: list[Any], fit_all: Callable[[list[Problem]], list[Any]]) -> list[Any]:
    """Each problem once its model has had its pilot fits, which `fit_all` does side by side.

    What `fit_all` gives as text is a failure, and stands for that problem in the result.
    """
    results, waiting = list(problems), {}
    for index, (model, dataset) in enumerate(problems):
        waiting[index] = model._warmed_up(dataset), None
    while waiting:
        pilots = {}
        for index, (warm_up, found) in waiting.items():
            try:
                if isinstance(found, str):
                    results[index] = found
                else:
                    pilots[index] = warm_up.send(found)
            except StopIteration as end:
                results[index] = end.value
        fitted = fit_all(list(pilots.values())) if pilots else []
        waiting = {i: (waiting[i][0], found) for i, found in zip(pilots, fitted, strict=True)}
    return results


def starts_of(
    model: Model, dataset: Dataset, key: Any, restarts: int
) -> tuple[Objective, Float[Array, "k p"]]:
    """The objective, and a start for each guess and then for each restart."""
    objective, guessed = guessed_starts(model, dataset)
    return objective, jnp.concatenate([guessed, scattered(guessed, restarts, key)])


def descent_from(
    z: Array, model: Model, rows: Any, key: Any, optimizer: Any, capacity: int
) -> Descent:
    """A descent that has yet to move, for a model of this many observed rows."""
    tolerance = model._tolerance(jnp.asarray(rows, z.dtype))
    return Descent.at(z, optimizer, key, capacity, tolerance, model._patience)


def worth_descending(losses: Any, ranks: int, restarts: int) -> Any:
    """Which starts to descend from, given the guesses' losses along the last axis."""
    xp, guesses = (np if isinstance(losses, np.ndarray) else jnp), losses.shape[-1]
    # Each rank is a different reading of the data, and has its own best guess.
    by_rank = losses.reshape(*losses.shape[:-1], -1, ranks)
    best = xp.argmin(by_rank, axis=-2) * ranks + xp.arange(ranks).reshape(
        (1,) * (losses.ndim - 1) + (-1,)
    )
    extra = xp.broadcast_to(xp.arange(guesses, guesses + restarts), (*losses.shape[:-1], restarts))
    return xp.concatenate([best, extra], axis=-1)


@compiled
def solve_at(objective: Objective, z: Array) -> tuple[Array, Solution]:
    """The loss, made infinite if it is NaN, and the solution. The scan of the guesses and the end
    of a fit share this one compilation."""
    model, dataset = objective.at(z)
    solution = model._solve(dataset)
    loss = -solution.log_evidence - log_prior((model, dataset))
    return jnp.where(jnp.isnan(loss), jnp.inf, loss), solution


def _begin(
    model: Model,
    dataset: Dataset,
    rows: Any,
    key: Any,
    optimizer: Any,
    restarts: int,
    capacity: int,
) -> tuple[Objective, Descent]:
    objective, starts = starts_of(model, dataset, key, restarts)
    return objective, jax.vmap(
        lambda z: descent_from(z, objective.model, rows, key, optimizer, capacity)
    )(starts)


_BEGIN = {flag: compiled(_begin, (4, 5, 6), optimized=flag) for flag in (False, True)}


def begin(
    model: Model, dataset: Dataset, rows: Any, settings: Settings
) -> tuple[Objective, Descent]:
    """The objective, and a descent that has yet to move from each start."""
    options = settings.key, settings.optimizer, settings.restarts, settings.capacity
    return _BEGIN[model._has_costly_starts](model, dataset, rows, *options)
