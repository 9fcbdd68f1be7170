"""Gauss–Legendre quadrature, piece by piece."""

import functools
from typing import Any

import scipy


@functools.lru_cache(maxsize=64)
def _standard_rule(count: int) -> tuple[Any, Any]:
    return scipy.special.roots_legendre(count)


def piecewise_legendre(edges: Any, count: int) -> tuple[Any, Any]:
    """`count` nodes between each pair of edges, and their weights, in the edges' precision."""
    nodes, weights = (a.astype(edges.dtype)[None] for a in _standard_rule(count))
    half = (edges[1:, None] - edges[:-1, None]) / 2
    return (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()
