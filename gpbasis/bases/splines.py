"""B-splines."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.bases import rules
from gpbasis.bases.base import Basis, Terms, require_one_input
from gpbasis.bases.rules import Rule
from gpbasis.core.arrays import as_count
from gpbasis.core.component import replace
from gpbasis.core.parameters import Parameter, as_known, shape_of
from gpbasis.core.precision import is_traced, namespace
from gpbasis.data.scales import Scales


class BSpline(Basis):
    """Clamped B-splines, which sum to 1. Degree 1 is the finite-element hat basis.

    Args:
        knots: Increasing breakpoints, ends included, or how many to space evenly over `domain`.
        degree: There are len(knots) + degree − 1 terms.
        domain: For a number of knots. `None` means the data's range in a model, else (0, 1).

    A span includes its left end, and the last one its right end too. Outside the knots, the first
    and last polynomial pieces continue.

    >>> BSpline([0, 1, 2], degree=1)(1.25).tolist()
    [0.0, 0.75, 0.25]
    """

    knots: Any
    degree: int = eqx.field(static=True)
    count: int = eqx.field(static=True, repr=False)
    # Whether a point's span is within one of where even spacing would put it.
    nearly_even: bool = eqx.field(static=True, repr=False)

    def __init__(self, knots: Any, degree: int = 3, domain: Any = None) -> None:
        self.degree = as_count(degree, "degree")
        if isinstance(knots, int | np.integer):
            self.count, self.nearly_even = as_count(knots, "knots", least=2), True
            ends = None if domain is None else rules.ends(rules.as_domain(domain), 1)
            self.knots = None if ends is None else self._even(ends[0][0], ends[1][0])
            return
        if domain is not None:
            raise ValueError("domain goes with a number of knots: breakpoints give their own.")
        self.knots = as_known(knots, "knots")
        if len(shape := shape_of(self.knots)) != 1 or shape[0] < 2:
            raise ValueError(f"knots must be a count or at least two breakpoints, but are {knots}.")
        self.count, self.nearly_even = shape[0], False
        if not is_traced(self.knots):
            at = np.asarray(self.knots)
            if np.any(np.diff(at) <= 0):
                raise ValueError(f"knots must increase, with no repeats, but are {at}.")
            drift = np.abs(at - self._even(at[0], at[-1])).max() * (self.count - 1) / np.ptp(at)
            self.nearly_even = bool(drift < 0.5) and not isinstance(knots, Parameter)

    def _even(self, low: Any, high: Any) -> Any:
        return namespace(low, high).linspace(low, high, self.count)

    @property
    def _breakpoints(self) -> Any:
        return self._even(0.0, 1.0) if self.knots is None else self.knots

    def _size(self, inputs: int) -> int:
        return self.count + self.degree - 1

    def _check(self, inputs: int, order: int) -> None:
        require_one_input(self, inputs)

    def _with_starts(self, scales: Scales) -> Self:
        return replace(self, knots=self._even(*scales.range()[0])) if self.knots is None else self

    def _on_standard_domain(self) -> Self:
        return replace(self, knots=self._breakpoints)

    def _span(self, x: Array, knots: Array) -> Array:
        last = self.count - 2
        if not self.nearly_even:
            return jnp.clip(
                jnp.searchsorted(knots, x, side="right", method="scan_unrolled") - 1, 0, last
            )
        guess = jnp.clip((x - knots[0]) * ((last + 1) / (knots[-1] - knots[0])), 0, last).astype(
            jnp.int32
        )
        return jnp.clip(guess - (x < knots[guess]) + (x >= knots[guess + 1]), 0, last)

    def _pieces(self, knots: Array) -> Array:
        """Each span's terms as polynomials in the position within it, `(spans, terms, powers)`.

        This is the Cox–de Boor recursion on coefficients, so a point costs no division by knots.
        """
        padded = jnp.pad(knots, self.degree, mode="edge")
        spans, width = self.count - 1, jnp.diff(knots)[:, None]

        def knot(offset: int) -> Array:
            first = self.degree + offset
            return (padded[first : first + spans, None] - knots[:-1, None]) / width

        pieces = [jnp.eye(1, self.degree + 1, dtype=knots.dtype).repeat(spans, axis=0)]
        for degree in range(1, self.degree + 1):
            raised = [jnp.zeros_like(pieces[0])]
            for index, piece in enumerate(pieces):
                left, right = knot(index + 1 - degree), knot(index + 1)
                rising = (jnp.roll(piece, 1, axis=1) - left * piece) / (right - left)
                raised[-1:] = [raised[-1] + piece - rising, rising]
            pieces = raised
        return jnp.stack(pieces, axis=1)

    def _cells(self) -> np.ndarray:
        return np.arange(self.count - 1, dtype=np.int32)[:, None] + np.arange(
            self.degree + 1, dtype=np.int32
        )

    def _local(self, x: Array) -> tuple[Array, Array]:
        knots = jnp.asarray(self._breakpoints, x.dtype)
        span = self._span(*jax.lax.stop_gradient((x[0], knots))).astype(jnp.int32)
        position = (x[0] - knots[span]) / jnp.diff(knots)[span]
        piece = self._pieces(knots)[span]
        values = piece[:, -1]
        for power in reversed(range(self.degree)):
            values = values * position + piece[:, power]
        return span, values

    def _terms(self, x: Array) -> Terms:
        span, values = self._local(x)
        return jax.lax.dynamic_update_slice(jnp.zeros(self._size(1), x.dtype), values, [span])

    def _breaks(self, inputs: int) -> list[Any]:
        return [self._breakpoints]

    def _rules(self, n: int, *, unweighted: bool) -> list[Rule]:
        return [rules.piecewise_legendre(self._breakpoints, n)]

    @property
    def _exact_nodes(self) -> int:
        return self.degree + 1

    def _constant(self, inputs: int) -> np.ndarray:
        return np.ones(self._size(inputs))

    def _pooled(self, squares: Array, inputs: int) -> Array:
        return jnp.full_like(squares, squares.mean())
