"""Quadrature rules, and the domains that they cover."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from gpbasis.core import quadrature
from gpbasis.core.arrays import as_finite
from gpbasis.core.memory import require_memory
from gpbasis.core.precision import is_traced, namespace


class Rule(NamedTuple):
    """A rule along one input."""

    nodes: Any
    weights: Any

    def mapped(self, center: Any, scale: Any, *, is_density: bool) -> "Rule":
        return Rule(
            center + scale * self.nodes, self.weights if is_density else scale * self.weights
        )


@functools.lru_cache(maxsize=64)
def gauss(diagonal: tuple, couplings: tuple) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log weights for the density whose Jacobi matrix this is (Golub and Welsch, 1969).

    A weight is 1 / Σₖ φₖ(node)². That keeps its relative accuracy in the far tails, where
    eigenvectors have none.
    """
    nodes = np.asarray(scipy.linalg.eigvalsh_tridiagonal(diagonal, couplings))
    previous, current, log_sum = np.zeros_like(nodes), np.ones_like(nodes), np.zeros_like(nodes)
    for k, coupling in enumerate(couplings):
        following = (
            (nodes - diagonal[k]) * current - (k and couplings[k - 1]) * previous
        ) / coupling
        # Keeping the sum of squares at 1 prevents overflow.
        growth = np.hypot(1, following)
        previous, current = current / growth, following / growth
        log_sum += 2 * np.log(growth)
    return nodes, -log_sum


def piecewise_legendre(edges: Any, count: int) -> Rule:
    """`count` nodes between each pair of edges, for a weight of 1."""
    return Rule(*quadrature.piecewise_legendre(edges * np.float64(1), count))


def product(rules: Sequence[Rule]) -> tuple[Any, Any]:
    """The nodes `(n, d)` and weights of the tensor-product rule. The last input varies fastest."""
    count = math.prod(len(rule.nodes) for rule in rules)
    require_memory(
        32 * count * (len(rules) + 1),
        f"A quadrature rule of {count:,} nodes",
        "Use fewer nodes, or least_squares on random points.",
    )
    xp = namespace(rules)
    grid = xp.meshgrid(*(rule.nodes for rule in rules), indexing="ij")
    weights = functools.reduce(xp.kron, (rule.weights for rule in rules))
    return xp.stack(grid, axis=-1).reshape(count, -1), weights


def as_domain(domain: Any) -> Any:
    """`(low, high)` for all inputs, or one such pair for each."""
    if domain is None:
        return None
    domain = as_finite(domain, "domain")
    if domain.ndim not in (1, 2) or domain.shape[-1] != 2:
        raise ValueError(f"domain must be (low, high), or one such pair for each input: {domain}.")
    if not is_traced(domain) and np.any(domain[..., 0] >= domain[..., 1]):
        raise ValueError(f"Each pair in domain must have low < high, but it is {domain.tolist()}.")
    return domain


def ends(domain: Any, inputs: int) -> tuple[Any, Any]:
    """The lower and upper ends for each input."""
    pairs = namespace(domain).broadcast_to(domain, (inputs, 2))
    return pairs[:, 0], pairs[:, 1]
