"""Refusing integrals that their quadrature rule does not resolve."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpbasis.core.precision import is_traced
from gpbasis.operators.integrals import map_integrals
from gpbasis.operators.sites import Sites


def require_resolved(
    subject: Any, sites: Sites, integrate: Callable[[Any, Sites], Any], nodes_factor: float
) -> None:
    """Compare `integrate(subject, box)` on the widest box with a rule of another size."""
    if sites.kind != "box" or is_traced(subject, sites) or not len(sites):
        return
    widest = np.argmax(np.abs(np.diff(np.asarray(sites.locations()), axis=1)).prod(axis=(1, 2)))
    one = sites.map_rows(lambda array: np.asarray(array)[widest : widest + 1])
    other = map_integrals(
        lambda op: op.with_nodes(int(op.node_count(one.inputs) * nodes_factor) or 1), one
    )
    if is_traced(results := [integrate(subject, rule) for rule in (one, other)]):
        return
    own, check = np.asarray(results)
    if np.abs(own - check).max() > 1e-3 * np.abs(own).max():
        raise ValueError(
            f"{subject!r} varies too fast across the box {one.x[0]} for the quadrature. Use more "
            "nodes, as in ops.integral.with_nodes(512), or split the box."
        )
