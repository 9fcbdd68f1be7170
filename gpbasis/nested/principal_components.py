"""Kernel principal component analysis (Schölkopf, Smola and Müller, 1998)."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.bases.polynomials import Linear
from gpbasis.core.compiling import compiled
from gpbasis.core.eigen import leading_eigenpairs
from gpbasis.core.memory import require_memory
from gpbasis.core.precision import boundary, to_host
from gpbasis.core.storable import storable
from gpbasis.core.streaming import map_chunks
from gpbasis.core.trees import keep_originals, resolve
from gpbasis.data.labels import Labels
from gpbasis.data.observations import Obs
from gpbasis.data.scales import Guess, Scales
from gpbasis.inference.fitting import fit_prepared
from gpbasis.inference.search import Settings
from gpbasis.kernels.base import Kernel, as_kernel, block, check_inputs, with_starts
from gpbasis.kernels.stationary import Matern52
from gpbasis.models.base import prepare
from gpbasis.models.exact import GP
from gpbasis.models.linear import LinearModel
from gpbasis.models.posterior import Posterior
from gpbasis.nested.reduction import as_table, by_rows
from gpbasis.operators.sites import Sites

_ROWS_FOR_INVERSE = 384
_STEPS_FOR_INVERSE = 40


@storable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KernelPCA:
    """The leading components of some data in a kernel's feature space.

    Attributes:
        kernel: The kernel, with what was unstated taken from the data.
        scores: The data's coordinates, `(n, rank)`. A component that the data lack is 0.
        explained_variance: The variance of each column of `scores`.
        explained_variance_ratio: The same, as a fraction of all variance in feature space.
    """

    kernel: Kernel
    scores: Any
    explained_variance: Any
    explained_variance_ratio: Any
    _points: Any
    _weights: Any
    _offset: Any
    _labels: Labels = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self._points.dtype

    @boundary
    def transform(self, x: Any) -> Any:
        """The scores of new points."""
        project = functools.partial(_project, self)
        return by_rows(project, self._labels.ordered(x), self._points.shape[1], self.dtype)

    def inverse_transform(self, scores: Any) -> Any:
        """The points that have about these scores, by a GP that the first call fits."""
        points = self._inverse(scores)
        return points if self._points.shape[1] > 1 else points[..., None]

    @functools.cached_property
    def _inverse(self) -> Posterior:
        rows = np.random.default_rng(0).permutation(len(self.scores))
        first, more = rows[:_ROWS_FOR_INVERSE], rows[_ROWS_FOR_INVERSE : 4 * _ROWS_FOR_INVERSE]
        model = GP(Matern52(None, None), mean=LinearModel(Linear()))
        data = Obs(self.scores[first], self._points[first])
        with jax.ensure_compile_time_eval():
            rough = Settings.of(model, None, _STEPS_FOR_INVERSE, 0, None)
            posterior = fit_prepared(prepare(model, data), model, rough, progress=False).posterior
            return (
                posterior.update(Obs(self.scores[more], self._points[more]))
                if len(more)
                else posterior
            )

    def _for_storage(self) -> tuple[Any, list[Any]]:
        return self.kernel, []

    def __repr__(self) -> str:
        return f"KernelPCA({self.kernel!r}, explained={np.sum(self.explained_variance_ratio):.2%})"


def kernel_pca(kernel: Kernel, x: Any, rank: int) -> KernelPCA:
    """The `rank` leading principal components of the rows of x under a kernel.

    Nothing is fitted: an unstated lengthscale follows each column's spread, and an unstated
    amplitude is 1. The largest score of each component is positive.

    >>> from gpbasis import kernels
    >>> kernel_pca(kernels.Linear(1.0), [[1, 1], [2, 2], [3, 3]], 2).explained_variance.round(6)
    array([1.333333, 0.      ])
    """
    (table, rank, labels), kernel = as_table(x, rank), as_kernel(kernel)
    check_inputs(kernel, table.shape[1])
    if rank > len(table):
        raise ValueError(f"rank is {rank}, but x has only {len(table)} row(s).")
    require_memory(
        2 * len(table) ** 2 * table.itemsize,
        f"Kernel PCA of {len(table):,} rows",
        "Fit it to a subset, and transform the rest.",
    )
    return _analysis(table, kernel, rank, labels)


@boundary
def _analysis(table: np.ndarray, kernel: Kernel, rank: int, labels: Labels) -> KernelPCA:
    started, matrix = _started_matrix(table, kernel)
    matrix, count = np.asarray(matrix), len(table)
    averages = matrix @ np.full(count, 1 / count, table.dtype)
    if not np.isfinite(averages).all():
        raise ValueError(f"{kernel!r} is not finite on these data.")

    def centered(vectors: np.ndarray) -> np.ndarray:
        image = ((vectors - vectors.mean(axis=0)).T @ matrix).T
        return image - image.mean(axis=0)

    rounding = 10 * np.finfo(table.dtype).eps * np.trace(matrix)
    values, vectors = leading_eigenpairs(centered, count, rank, table.dtype, rounding)
    values = np.where(values > rounding, values, 0)
    vectors = vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(rank)])
    weights = (vectors - vectors.mean(axis=0)) / np.sqrt(np.where(values > 0, values, np.inf))
    total = max(np.trace(matrix) - averages.sum(), rounding) or 1
    kernel = keep_originals(to_host(started), kernel)
    summary = vectors * np.sqrt(values), values / count, values / total
    return KernelPCA(kernel, *summary, table, weights, averages @ weights, labels)


@compiled
def _started_matrix(table: Any, kernel: Kernel) -> tuple[Kernel, Array]:
    everywhere, one = jnp.ones(len(table), bool), jnp.ones((), table.dtype)
    kernel = with_starts(kernel, Scales(table, table, everywhere, everywhere, one, Guess(), True))
    return kernel, block(resolve(kernel, table.dtype), table, table)


@compiled
def _project(analysis: KernelPCA, sites: Sites) -> Array:
    kernel = resolve(analysis.kernel, sites.x.dtype)

    def scores(part: Sites) -> Array:
        return block(kernel, part.x, analysis._points) @ analysis._weights - analysis._offset[None]

    return map_chunks(scores, sites, len(analysis._points))
