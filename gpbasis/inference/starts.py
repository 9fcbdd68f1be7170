"""Where descents begin: the best of a scan over guesses, and random restarts."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.data.dataset import Dataset
from gpbasis.data.scales import Guess
from gpbasis.inference.objective import Objective, raw_vector
from gpbasis.models.base import Model, with_starts


def scan_starts(model: Model, dataset: Dataset) -> tuple[Objective, Float[Array, "k p"]]:
    """The objective, and the start for each of the model's guesses, the most promising first."""
    columns = zip(*model._guesses(dataset), strict=True)
    guesses = Guess(*(np.array(c, np.int32 if isinstance(c[0], int) else dataset.dtype) for c in columns))
    objective = Objective.around(*with_starts(model, dataset, Guess()))

    def start(guess: Guess) -> Array:
        return objective.coordinates(raw_vector(*with_starts(model, dataset, guess)))

    starts = jax.vmap(start)(guesses)
    if len(starts) == 1:
        return objective, starts
    losses = jax.lax.map(objective, starts)
    return objective, starts[jnp.argsort(jnp.where(jnp.isfinite(losses), losses, jnp.inf))]


def with_restarts(
    ranked: Float[Array, "k p"], restarts: int, key: PRNGKeyArray | None
) -> Float[Array, "r p"]:
    """The best start, then `restarts` others scattered about the better guesses."""
    if not restarts:
        return ranked[:1]
    key = jax.random.key(0) if key is None else key
    scatter = jax.random.normal(key, (restarts, ranked.shape[1]), ranked.dtype)
    centers = ranked[np.arange(restarts) % -(-len(ranked) // 2)]
    return jnp.concatenate([ranked[:1], centers + scatter])
