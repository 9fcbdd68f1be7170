"""Where descents may begin: the model's guesses, and random points about them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.streaming import map_leading
from gpbasis.data.dataset import Dataset
from gpbasis.data.scales import Guess
from gpbasis.inference.objective import Objective, raw_vector
from gpbasis.models.base import Model, with_starts


def guessed_starts(model: Model, dataset: Dataset) -> tuple[Objective, Float[Array, "k p"]]:
    """The objective, centred on the first of the model's guesses, and the start for each."""
    fields = zip(*model._guesses(dataset), strict=True)
    guesses = Guess(*(jnp.array(field, dataset.dtype) for field in fields))
    # A lone guess skips vmap, under which every branch of a conditional would run.
    each = jax.vmap if np.size(guesses.rank) > 1 else lambda f: functools.partial(map_leading, f)
    started = each(lambda *guess: with_starts(model, dataset, Guess(*guess)))(*guesses)
    objective = Objective.around(*jax.tree.map(lambda stacked: stacked[0], started))
    return objective, jax.vmap(lambda pair: objective.coordinates(raw_vector(*pair)))(started)


def scattered(starts: Float[Array, "k p"], count: int, key: PRNGKeyArray | None) -> Array:
    """`count` random starts, each about one unit from one of `starts`."""
    if not count:
        return starts[:0]
    choose, move = jax.random.split(jax.random.key(0) if key is None else key)
    centers = jax.random.choice(choose, starts, (count,), replace=count > len(starts))
    return centers + jax.random.normal(move, centers.shape, starts.dtype)
