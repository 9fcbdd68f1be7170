"""Evaluating a function over many rows, a chunk at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.core.precision import is_traced

T = TypeVar("T")


def map_chunks(function: Callable[[Array], T], rows: Array, width: int) -> T:
    """Apply a row-wise `function`, which holds `width` numbers a row, in cache-sized chunks."""
    budget = 18 if jax.default_backend() == "cpu" else 26
    count, chunk = len(rows), 1 << max(10, budget - width.bit_length())
    if count <= chunk:
        return function(rows)
    padded = jnp.concatenate([rows, jnp.repeat(rows[-1:], -count % chunk, axis=0)])
    # Recomputing each chunk keeps the memory of a gradient bounded too.
    recomputed = jax.checkpoint(lambda part: function(part))
    parts = jax.lax.map(recomputed, padded.reshape(-1, chunk, *rows.shape[1:]))
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:count], parts)


def call_in_batches(compiled: Callable[[Any], T], rows: Any) -> T:
    """Call a row-wise function on batches whose size is a power of two, so few sizes compile."""
    count = len(rows)
    if count and not is_traced(rows):
        # Beyond a few thousand rows, padding wastes at most an eighth of the work.
        bits = (count - 1).bit_length()
        size = 1 << min(bits, max(11, bits - 4), 18)
        padded = np.concatenate([rows, np.repeat(rows[-1:], -count % size, axis=0)])
        first = compiled(padded[:size])
        if not is_traced(first):
            others = [compiled(padded[i : i + size]) for i in range(size, count, size)]
            return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], first, *others)
    return compiled(rows)


def map_leading(function: Callable[..., T], *arrays: Any) -> T:
    """`function` on one slice of the leading axis at a time, with no loop or copy for just one."""
    if len(arrays[0]) == 1:
        return jax.tree.map(lambda result: result[None], function(*(a[0] for a in arrays)))
    return jax.lax.map(lambda sliced: function(*sliced), arrays)
