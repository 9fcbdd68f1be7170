"""Evaluating a function over many rows, a chunk at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gpbasis.core.precision import is_traced

T = TypeVar("T")


def chunk_rows(width: int) -> int:
    """How many rows of `width` numbers make a chunk: a power of two, to limit compilations."""
    budget = 2**20 if jax.default_backend() == "cpu" else 2**26
    return 1 << max(9, min(16, (budget // width).bit_length() - 1))


def map_rows(function: Callable[[Any], T], rows: Any, chunk: int) -> T:
    """Apply a compiled, row-wise `function` to all of `rows`, in bounded memory.

    Concrete rows are padded to a power of two, so most new sizes compile nothing.
    """
    count = len(rows)
    if count and not is_traced(rows):
        size = min(chunk, 1 << (count - 1).bit_length())
        padded = np.concatenate([rows, np.repeat(rows[-1:], -count % size, axis=0)])
        first = function(padded[:size])
        if not is_traced(first):
            others = [function(padded[i : i + size]) for i in range(size, count, size)]
            return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], first, *others)
    if count <= chunk:
        return function(rows)
    padded = jnp.concatenate([rows, jnp.repeat(rows[-1:], -count % chunk, axis=0)])
    parts = jax.lax.map(jax.checkpoint(function), padded.reshape(-1, chunk, *rows.shape[1:]))
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:count], parts)


def map_leading(function: Callable[..., T], *arrays: Any) -> T:
    """`function` on one slice of the leading axis at a time, with no loop or copy for just one."""
    if len(arrays[0]) == 1:
        return jax.tree.map(lambda result: result[None], function(*(a[0] for a in arrays)))
    return jax.lax.map(lambda sliced: function(*sliced), arrays)
