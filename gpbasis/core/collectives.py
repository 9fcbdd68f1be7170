"""Sums over the devices that share a fit's rows. On one device they do nothing."""

from typing import TypeVar

import jax

T = TypeVar("T")

# The mesh axis over which `fit` splits rows. Any other axis holds problems of its own.
ROWS = "gpbasis_rows"


def _is_split() -> bool:
    return ROWS in jax.sharding.get_abstract_mesh().manual_axes


def summed(tree: T) -> T:
    return jax.lax.psum(tree, ROWS) if _is_split() else tree


def averaged(tree: T) -> T:
    return jax.lax.pmean(tree, ROWS) if _is_split() else tree


def stacked(rows: T) -> T:
    """The rows of all devices, one after another."""
    return jax.lax.all_gather(rows, ROWS, tiled=True) if _is_split() else rows
