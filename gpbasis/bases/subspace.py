"""A learned orthonormal projection of the inputs, and where it starts."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpbasis.bases.base import Basis, Terms
from gpbasis.core.arrays import as_count
from gpbasis.core.component import replace
from gpbasis.core.parameters import Hyperparameter, Latent, is_unset, shape_of, start
from gpbasis.core.precision import namespace, to_host
from gpbasis.data.scales import PROBES, Scales, Standardizer

_REFINEMENTS = 12


class Subspace(Basis):
    """The coordinates of the standardised x along `rank` orthonormal directions."""

    span: Hyperparameter
    standardizer: Standardizer | None = eqx.field(repr=False)
    rank: int = eqx.field(static=True)

    def __init__(self, rank: int) -> None:
        self.span, self.standardizer, self.rank = Latent(), None, as_count(rank, "rank", least=1)

    @property
    def directions(self) -> Any:
        """Orthonormal columns `(d, rank)`, in the units of x, that span what the model sees."""
        if self.standardizer is None:
            raise ValueError("The directions come from data: read them from fit.model.")
        span = self.span.value / to_host(self.standardizer.scale)[:, None]
        return _orthonormal(span, namespace(span))

    def _size(self, inputs: int) -> int:
        return self.rank

    def _check(self, inputs: int, order: int) -> None:
        if self.rank > inputs:
            raise ValueError(f"rank is {self.rank}, but x has only {inputs} column(s).")
        if shape_of(self.span) not in ((), (inputs, self.rank)):
            raise ValueError(
                f"The directions are for {shape_of(self.span)[0]} inputs, not {inputs}."
            )

    def _with_starts(self, scales: Scales) -> Self:
        if not is_unset(self.span):
            return self
        standardizer = Standardizer.of(scales)
        spans = _likely_spans(scales, standardizer, self.rank)
        span = start(self.span, jax.lax.stop_gradient(spans[jnp.int32(scales.guess.rank)]))
        stride = jnp.asarray(0.5 * len(standardizer.scale) ** -0.5, spans.dtype)
        return replace(self, span=replace(span, stride=stride), standardizer=standardizer)

    def _terms(self, x: Array) -> Terms:
        if self.standardizer is None:
            raise ValueError("The directions come from data: use the kernel or basis of fit.model.")
        return self.standardizer(x) @ _orthonormal(self.span, jnp)


def _orthonormal(columns: Any, xp: Any) -> Any:
    """Gram–Schmidt, which keeps each column's sign."""
    q, r = xp.linalg.qr(columns)
    return q * xp.where(xp.diagonal(r) < 0, -1, 1).astype(q.dtype)[None]


def _likely_spans(scales: Scales, standardizer: Standardizer, rank: int) -> Float[Array, "3 d r"]:
    """Directions in which y varies, found from no hint, from its curvature, and from its trend.

    Each is refined by turns of kernel regression and averaging the outer products of its gradients
    (Radhakrishnan et al., 2024). The curvature is Li's principal Hessian directions (1992).
    """
    rows = scales.values_first().probe_rows(min(PROBES, len(scales.points)))
    weight = jnp.append(True, jnp.diff(rows) > 0).astype(scales.points.dtype)[:, None]
    x, y = jax.vmap(standardizer)(scales.points[rows]) * weight, scales.signal[rows]
    y = (y - jnp.sum(y * weight, axis=0, keepdims=True) / weight.sum()) * weight
    identity = jnp.eye(x.shape[1], dtype=x.dtype)

    def normalized(metric: Array) -> Array:
        # Directions that matter equally little keep one order, whatever the rounding.
        metric = metric / jnp.maximum(jnp.trace(metric), 1e-12)
        return metric + jnp.diag(jnp.linspace(2e-4, 1e-4, len(metric), dtype=x.dtype))

    def refine(metric: Array, _: None) -> tuple[Array, None]:
        products = x @ metric @ x.T
        squares = jnp.diagonal(products)[:, None] + jnp.diagonal(products)[None] - 2 * products
        distance = jnp.sqrt(jnp.maximum(squares, 0))
        decay = jnp.exp(-distance) * weight * weight.T
        alpha = jnp.linalg.solve((1 + distance) * decay + 0.03 * jnp.eye(len(x), dtype=x.dtype), y)
        pulled = jnp.einsum("ij,jq,jd->iqd", decay, alpha, x)
        slopes = ((pulled - (decay @ alpha)[..., None] * x[:, None]) @ metric).reshape(
            -1, len(metric)
        )
        return normalized(slopes.T @ slopes), None

    def leading(metric: Array) -> Array:
        metric = jax.lax.scan(refine, normalized(metric), length=_REFINEMENTS)[0]
        vectors = jnp.linalg.eigh(metric)[1][:, : -rank - 1 : -1]
        return vectors * jnp.where(jnp.sum(vectors**3, axis=0, keepdims=True) < 0, -1, 1)

    inverse = jnp.linalg.inv(x.T @ x + identity)
    trend = inverse @ x.T @ y
    bends = inverse @ jnp.einsum("nq,ni,nj->qij", y - x @ trend, x, x) @ inverse
    bend = normalized(jnp.einsum("qij,qjk->ik", bends, bends))
    hints = [identity, bend @ bend, normalized(trend @ trend.T) + bend / 4]
    return jax.lax.map(leading, jnp.stack(hints))
