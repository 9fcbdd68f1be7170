"""A tanh network whose weights are one vector, of order 1 in every layer."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.core.arrays import as_count
from gpbasis.core.precision import is_traced


def as_widths(widths: Any) -> tuple[int, ...]:
    if np.ndim(widths) != 1:
        raise TypeError(f"widths lists the hidden layers, as in [32, 32], but is {widths!r}.")
    return tuple(as_count(width, "A layer's width", least=1) for width in widths)


def as_seed(key: Any) -> Any:
    """A key as plain integers, which a model can hold and a file can store."""
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must be like jax.random.key(0), but is {key!r}.")
    seed = jax.random.key_data(key)[-2:]
    return seed if is_traced(seed) else np.array(seed)


def as_key(seed: Any) -> Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def layer_sizes(widths: Sequence[int]) -> list[int]:
    """How many weights each layer has, biases included. `widths` starts with the inputs."""
    return [(before + 1) * after for before, after in itertools.pairwise(widths)]


def random_weights(seed: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    # One stream serves both precisions, so that they start from the same network.
    return jax.random.normal(as_key(seed), shape, jnp.float32).astype(dtype)


def forward(weights: Float[Array, " p"], widths: Sequence[int], x: Array) -> Array:
    """The last layer's output, before any tanh, for inputs along the last axis of x."""
    layers = jnp.split(weights, np.cumsum(layer_sizes(widths))[:-1])
    for depth, (layer, width) in enumerate(zip(layers, widths[1:], strict=True)):
        matrix, x = layer.reshape(-1, width), jnp.tanh(x) if depth else x
        x = x @ matrix[:-1] / math.sqrt(len(matrix))
        x += jnp.broadcast_to(matrix[-1], x.shape)
    return x
