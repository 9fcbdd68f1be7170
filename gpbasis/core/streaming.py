"""Evaluating a function over many rows, a chunk at a time."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.core.precision import is_traced, to_host

T = TypeVar("T")


class Rowwise(Protocol):
    def __len__(self) -> int: ...

    def map_rows(self, function: Callable[[Any], Any]) -> Self: ...


R = TypeVar("R", bound=Rowwise)


def chunk_size(width: int) -> int:
    """How many rows of `width` numbers suit the cache, yet keep matrix products efficient."""
    if jax.default_backend() != "cpu":
        return 1 << max(0, 26 - width.bit_length())
    return 1 << max(0, min(10, 24 - width.bit_length()), 18 - width.bit_length())


def _padded(rows: R, multiple: int, xp: Any) -> R:
    extra = -len(rows) % multiple
    return (
        rows.map_rows(lambda a: xp.concatenate([a, xp.repeat(a[-1:], extra, axis=0)]))
        if extra
        else rows
    )


def map_chunks(function: Callable[[R], T], rows: R, width: int) -> T:
    """Apply a row-wise `function`, which holds `width` numbers a row, a chunk at a time."""
    count, chunk = len(rows), chunk_size(width)
    if count <= chunk:
        return function(rows)
    padded = _padded(rows, chunk, jnp)

    # Recomputing each chunk keeps the memory of a gradient bounded too.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def part(first: Array) -> T:
        return function(padded.map_rows(lambda a: jax.lax.dynamic_slice_in_dim(a, first, chunk)))

    parts = jax.lax.map(part, np.arange(0, count, chunk, dtype=np.int32))
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:count], parts)


def call_in_batches(function: Callable[[R], T], rows: R) -> T:
    """Call a row-wise function on batches whose size is a power of two, so few sizes compile.

    Concrete results come back as NumPy arrays.
    """
    count = len(rows)
    if not count or is_traced(rows):
        return to_host(function(rows))
    # Beyond a few thousand rows, padding wastes at most an eighth of the work.
    bits = (count - 1).bit_length()
    size = 1 << min(bits, max(11, bits - 4), 18)
    if size == count:
        return to_host(function(rows))

    def batch(first: int) -> T:
        return function(_padded(rows.map_rows(lambda a: a[first : first + size]), size, np))

    if is_traced(head := batch(0)):
        return function(rows)
    others = map(batch, range(size, count, size))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], head, *others)


def map_leading(function: Callable[..., T], *arrays: Any) -> T:
    """`function` on one slice of the leading axis at a time, with no loop or copy for just one."""
    if len(arrays[0]) == 1:
        return jax.tree.map(
            lambda result: jnp.asarray(result)[None], function(*(a[0] for a in arrays))
        )
    return jax.lax.map(lambda sliced: function(*sliced), arrays)
