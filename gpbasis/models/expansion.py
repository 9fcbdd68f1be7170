"""A function as Gaussian coefficients on a basis, and the rows that determine them."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from gpbasis.bases.base import Basis, check_quadrature, dense_design, design
from gpbasis.core.compiling import compiled
from gpbasis.core.component import Module, replace
from gpbasis.core.memory import require_memory
from gpbasis.core.storable import storable
from gpbasis.core.streaming import chunk_size, map_chunks, map_leading
from gpbasis.core.streams import Chunk, Stream
from gpbasis.core.trees import resolve
from gpbasis.data.dataset import Dataset, Rows
from gpbasis.models.solution import Draw, DrawRequest, PerOutput, Solution
from gpbasis.operators.sites import Sites, per_row_values


def check_basis(basis: Basis, dataset: Dataset) -> None:
    basis._check(dataset.inputs, dataset.order)
    size = basis._size(dataset.inputs)
    require_memory(
        size
        * ((6 + math.prod(dataset.outputs)) * size + 4 * sum(dataset.exact_rows()))
        * dataset.dtype.itemsize,
        f"A basis of {size:,} terms",
        "Lower the degree, cap the total degree, or use a GP.",
    )


def row_width(basis: Basis, sites: Sites) -> int:
    """How many numbers the basis holds for each site."""
    cells = basis._cells()
    terms = cells.shape[1] if cells is not None and sites.is_local else basis._size(sites.inputs)
    pieces = math.prod(
        len(b) for b in basis._breaks(sites.inputs) if b is not None and sites.kind == "box"
    )
    return terms * sites.evaluations * pieces


def stream_over(sites: Sites, per_row: Any, function: Any, size: int, width: int) -> Stream:
    """`function(sites, *per_row)` on chunks of the sites. Zeros in `per_row` pad the last one."""
    chunks = -(-len(sites) // chunk_size(width))
    length = -(-len(sites) // chunks)
    extra = chunks * length - len(sites)

    def chunked(array: Array, repeats: int, mode: str) -> Array:
        padding = [(0, extra * repeats)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode).reshape(chunks, length * repeats, *array.shape[1:])

    def chunk(rows: Any) -> Chunk:
        own = iter(rows[0])
        return function(sites.map_rows(lambda _: next(own)), *rows[1])

    own = [chunked(array, 1, "edge") for array in (sites.x, *per_row_values(sites.op))]
    return Stream(chunk, (own, [chunked(a, sites.width, "constant") for a in per_row]), size)


def streams(basis: Basis, rows: Rows, weight: Array, target: Array) -> tuple[Stream, ...]:
    """The rows of a resolved basis and of `target`, each times its weight."""

    def chunk(sites: Sites, weight: Array, target: Array) -> Chunk:
        return Chunk(design(basis, sites).scaled(weight), target * weight)

    return tuple(
        stream_over(sites, per_row, chunk, basis._size(sites.inputs), row_width(basis, sites))
        for sites, *per_row in zip(rows.sites, rows.split(weight), rows.split(target), strict=True)
    )


def design_of(basis: Basis, rows: Rows) -> Inexact[Array, "p n"]:
    return jnp.concatenate([dense_design(basis, sites) for sites in rows.sites], axis=1)


def by_row(function: Any, sites: Sites, width: int) -> Any:
    """A function that gives one result for each row of some sites, for all of these in chunks."""

    def by_site(part: Sites) -> Any:
        return jax.tree.map(
            lambda a: a.reshape(len(part), part.width, *a.shape[1:]), function(part)
        )

    results = map_chunks(by_site, sites, width)
    return jax.tree.map(lambda a: a.reshape(len(sites) * sites.width, *a.shape[2:]), results)


@storable
class Expansion(Module):
    """For each output, coefficients of mean `coef` and covariance root · middle · rootᴴ."""

    basis: Basis
    coef: Inexact[Array, "q p"]
    root: Inexact[Array, "q p p"]
    determined: Bool[Array, " q"]
    # None stands for I.
    middle: Inexact[Array, "q p p"] | None = None

    def plain_basis(self) -> Basis:
        return resolve(self.basis, jnp.finfo(self.coef.dtype).dtype)

    def inner(self, left: Array, right: Array, pattern: str) -> Array:
        """Contract two products with `root`, whose first axis is the output and last the term."""
        if self.middle is not None:
            left = jnp.einsum("q...p,qpr->q...r", left, self.middle)
        return jnp.einsum(pattern, left, right.conj())

    def covariance(self) -> Inexact[Array, "q p p"]:
        return self.inner(self.root, self.root, "qip,qjp->qij")

    def deviations(self, key: PRNGKeyArray, count: int) -> Inexact[Array, "q p n"]:
        """Draws of the coefficients, less their mean."""
        white = jax.random.normal(key, (*self.root.shape[::2], count), self.coef.dtype)
        if self.middle is not None:
            values, vectors = jnp.linalg.eigh(self.middle)
            white = vectors @ (jnp.sqrt(jnp.maximum(values, 0))[..., None] * white)
        return self.root @ white

    def moved(self, change: Inexact[Array, "q p"]) -> Self:
        return replace(self, coef=self.coef + change)

    def verify(self, dataset: Dataset) -> None:
        if not np.asarray(self.determined).all():
            raise ValueError(
                f"The data do not determine all {self.coef.shape[1]} coefficients of "
                f"{self.basis!r}: {self._cause(dataset)}, or give the coefficients a prior with "
                "gb.LinearModel(basis)."
            )

    def _cause(self, dataset: Dataset) -> str:
        found = _examine(self.basis, dataset, np.argmin(np.asarray(self.determined)))
        (gram, groups), basis = jax.device_get(found), self.basis
        squares, constant = np.abs(np.diagonal(gram)), basis._constant(dataset.inputs)
        if not np.isfinite(gram).all():
            return "the basis is not finite at some of the points, or overflows. Use another basis"
        if constant.any() and (constant @ gram @ constant).real <= 1e-12 * (constant**2 @ squares):
            return (
                "they say nothing about the function's level. Add one value to anchor it, such as "
                "gb.Obs([x0], [0.0], noise=0.0)"
            )
        distinct = sum(len(np.unique(x[seen], axis=0)) * width for x, seen, width in groups)
        if distinct < len(squares):
            return f"there are more terms than the {distinct} distinct point(s). Use fewer terms"
        if (empty := np.flatnonzero(squares == 0)).size:
            return (
                f"term(s) {', '.join(map(str, empty[:8]))} are 0 at every point, as when a knot "
                "span has no data. Use fewer terms or move the knots"
            )
        return (
            "at these points some terms duplicate or combine others (are linearly dependent), to "
            "within rounding. Remove terms or take a better-conditioned basis"
        )


@compiled
def _examine(basis: Basis, dataset: Dataset, output: Any) -> tuple[Array, list[Any]]:
    """The unweighted normal matrix, and each group's sites, which were observed, and its width."""
    rows = dataset.rows()
    seen = rows.observed[:, output]
    weight = seen.astype(dataset.dtype)
    parts = streams(resolve(basis, dataset.dtype), rows, weight, weight)
    groups = [
        (sites.x.reshape(len(sites), -1), mask.reshape(len(sites), -1).any(axis=1), sites.width)
        for sites, mask in zip(rows.sites, rows.split(seen), strict=True)
    ]
    return jnp.asarray(sum(part.moments(None)[0] for part in parts)), groups


class WeightSolution(Solution):
    fitted: Expansion
    # Of each output: the weighted squared residual, and its degrees of freedom under a flat prior.
    misfit: Float[Array, " q"]
    freedom: Float[Array, " q"]
    # The fraction by which the worst exact row is missed.
    violation: Float[Array, " q"]

    @property
    def width(self) -> int:
        cells = self.fitted.basis._cells()
        return self.fitted.coef.shape[1] if cells is None else cells.shape[1]

    def expansion(self) -> Expansion:
        return self.fitted

    def check_sites(self, sites: Sites) -> None:
        check_quadrature(self.fitted.basis, sites)

    def mean(self, sites: Sites) -> PerOutput:
        return jax.vmap(design(self.fitted.plain_basis(), sites).dot, out_axes=1)(self.fitted.coef)

    def marginals(self, sites: Sites) -> tuple[PerOutput, PerOutput]:
        fitted = self.fitted
        rows = design(fitted.plain_basis(), sites)
        if rows.terms is None:
            spread = jnp.einsum("km,qkp->qmp", rows.values, fitted.root)
            variance = fitted.inner(spread, spread, "qmp,qmp->mq")
        else:
            own = fitted.root[:, rows.terms]
            blocks = fitted.inner(own, own, "qcip,qcjp->qcij")
            values = rows.values.T

            def quadratic(blocks: Array) -> Array:
                return jnp.einsum("mi,mij,mj->m", values, blocks[rows.cell], values)

            variance = map_leading(quadratic, blocks).T
        return jax.vmap(rows.dot, out_axes=1)(fitted.coef), jnp.maximum(variance.real, 0)

    def _spread(self, sites: Sites) -> Inexact[Array, "q m p"]:
        rows = dense_design(self.fitted.plain_basis(), sites)
        return jnp.einsum("km,qkp->qmp", rows, self.fitted.root)

    def joint(self, sites: Sites) -> tuple[Array, Array]:
        spread = self._spread(sites)
        covariance = self.fitted.inner(spread, spread, "qip,qjp->qij")
        return covariance, jnp.diagonal(covariance, axis1=1, axis2=2).real

    def sample_size(self, rows: int) -> int:
        return self.fitted.coef.shape[1]

    def deviations(self, key: PRNGKeyArray, sites: Sites, count: int) -> Array:
        rows = dense_design(self.fitted.plain_basis(), sites)
        return jnp.einsum("qpn,pm->qnm", self.fitted.deviations(key, count), rows)

    def drawn(self, key: PRNGKeyArray, request: DrawRequest) -> Draw:
        return Draw(replace(self, fitted=self.fitted.moved(self.fitted.deviations(key, 1)[..., 0])))

    def leave_one_out(self, dataset: Dataset) -> tuple[PerOutput, PerOutput]:
        if self.fitted.middle is not None:
            raise TypeError("loo needs a model of the noise: use least_squares or a LinearModel.")
        rows, noise = dataset.rows(), dataset.noise_variance()
        parts = [by_row(self.marginals, s, row_width(self.fitted.basis, s)) for s in rows.sites]
        mean, variance = map(jnp.concatenate, zip(*parts, strict=True))
        return left_out(rows.values, mean, variance, noise)

    def with_noise_scaled(self, factor: Float[Array, " q"]) -> Self:
        """The solution under a flat prior if all noise were `factor` times as large."""
        change = -self.freedom * jnp.log(factor) - self.misfit * (factor**-2 - 1) / 2
        evidence = self.log_evidence + jnp.sum(change) * (1 + jnp.iscomplexobj(self.fitted.coef))
        scaled = evidence, self.fitted.root * factor[:, None, None], self.misfit / factor**2
        return eqx.tree_at(lambda s: (s.log_evidence, s.fitted.root, s.misfit), self, scaled)

    def verify(self, dataset: Dataset) -> None:
        if (violation := np.max(np.asarray(self.violation))) > violation_limit(dataset.dtype):
            raise ValueError(
                f"The exact rows contradict each other under {self.fitted.basis!r}: the closest "
                f"fit misses them by {violation:.1e} of their size. Give them a noise above 0, "
                "add terms or take better-conditioned ones, or use collocate."
            )
        self.fitted.verify(dataset)
        if not all(np.isfinite(np.asarray(a)).all() for a in (self.fitted.coef, self.misfit)):
            raise ValueError(
                f"The fit of {self.fitted.basis!r} is not finite. Either the basis is not finite "
                "at some point, or a noise function is 0, or the numbers overflow this precision."
            )


def left_out(y: Array, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
    """Each row's mean and variance given the others, from a weight-space fit to them all."""
    # One minus the leverage. It is 0 for a row that alone fixes some direction.
    remainder = 1 - variance / jnp.where(noise > 0, noise, jnp.nan)
    remainder = jnp.where(remainder > 100 * jnp.finfo(noise.dtype).eps, remainder, jnp.nan)
    return y - (y - mean) / remainder, noise / remainder


def violation_limit(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps) ** (1 / 3)
