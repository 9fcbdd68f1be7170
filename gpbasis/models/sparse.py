"""Sparse Gaussian processes: FITC (Snelson and Ghahramani, 2006) and VFE (Titsias, 2009).

With W K_uu Wᵀ = I, the features V = W K_uf make f = Vᵀu + g, where u is standard normal and g is
what the pseudo-inputs miss. FITC adds g's variance to the noise, and VFE pays for it in the bound.
Either way, u follows from the weight-space solve.
"""

import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.core.arrays import as_count, as_finite
from gpbasis.core.component import replace
from gpbasis.core.evidence import collapsed_bound, log_integral
from gpbasis.core.memory import require_memory
from gpbasis.core.parameters import (
    Bounded,
    Hyperparameter,
    Parameter,
    Real,
    is_unset,
    shape_of,
    start,
)
from gpbasis.core.streaming import map_leading
from gpbasis.core.trees import freeze, parameters_of, resolve
from gpbasis.core.weights import Prior, solve_weights
from gpbasis.data.dataset import Dataset
from gpbasis.data.observations import Obs
from gpbasis.data.scales import Scales
from gpbasis.kernels.base import Kernel
from gpbasis.models.base import WarmUp
from gpbasis.models.exact import GP
from gpbasis.models.expansion import Expansion
from gpbasis.models.inducing import cluster_centers, correlation_lengths, scattered_order
from gpbasis.models.process import Process
from gpbasis.models.sparse_rows import SparseRows
from gpbasis.models.sparse_solution import SparseSolution, Summary

_PILOT_ROWS = 1024


class _Sparse(Process):
    inducing: Hyperparameter
    count: int = eqx.field(static=True, repr=False)

    _is_variational: ClassVar[bool]
    _streams_rows: ClassVar[bool] = True
    _gradient_bits: ClassVar[int] = 7

    def __init__(self, kernel: Kernel, inducing: Any, mean: Any = None) -> None:
        super().__init__(kernel, mean)
        if np.ndim(inducing) == 0 and not isinstance(inducing, Parameter):
            self.count = as_count(inducing, "inducing", least=1)
            self.inducing = replace(Real(), implicit=True)
            return
        if not isinstance(inducing, Parameter):
            inducing = replace(Real(as_finite(inducing, "inducing")), implicit=True)
        if len(shape := shape_of(inducing)) not in (1, 2) or 0 in shape:
            raise ValueError(f"inducing must be a count, or points (m,) or (m, d), not {shape}.")
        self.inducing, self.count = inducing, shape[0]

    def _check(self, dataset: Dataset) -> None:
        require_memory(
            (12 + 2 * math.prod(dataset.outputs)) * self.count**2 * dataset.dtype.itemsize,
            f"A sparse GP with {self.count:,} pseudo-inputs",
            "Use fewer.",
        )
        super()._check(dataset)
        if (shape := shape_of(self.inducing)) and (*shape, 1)[1] != dataset.inputs:
            raise ValueError(f"inducing has shape {shape}, but x has {dataset.inputs} column(s).")

    def _warmed_up(self, dataset: Dataset) -> WarmUp:
        needs_kernel = any(is_unset(parameter) for _, parameter in parameters_of(self.kernel))
        needs_floor = not self._is_variational and any(b.noise is None for b in dataset.blocks)
        if not (needs_kernel or needs_floor):
            return self, dataset

        # A sparse model has a floor under its noise, so it takes rows that an exact one refuses.
        inexact = tuple(b._with_noise(None) if b.exact_rows else b for b in dataset.blocks)
        exact = replace(GP(self.kernel, self.mean), output_scale=self.output_scale)
        pilot, subset = yield exact, replace(dataset, blocks=inexact).thinned(_PILOT_ROWS)

        def with_noise(block: Obs, found: Obs) -> Obs:
            if block.noise is None and not self._is_variational:
                # Left free, FITC's noise collapses, and its intervals pinch shut at each
                # pseudo-input. A subset can mistake detail for noise, and so gives a lower floor.
                sd = found.noise.value
                floor = sd * (0.95 if dataset.size <= _PILOT_ROWS else 0.5)
                floored = replace(Bounded(1.5 * sd, floor, 1e12 * sd), implicit=True)
                found = replace(found, noise=floored)
            noise = block.noise if block.exact_rows else found.noise
            return replace(block, noise=noise, op=found.op if needs_kernel else block.op)

        pairs = zip(dataset.blocks, subset.blocks, strict=True)
        blocks = tuple(with_noise(b, f) if needs_kernel or b.noise is None else b for b, f in pairs)
        dataset = replace(dataset, blocks=blocks)
        if not needs_kernel:
            return self, dataset
        # A mean that follows the data should follow all of them.
        mean = self.mean if self.mean is None or self._trend is not None else pilot.mean
        started = replace(self, kernel=pilot.kernel, mean=mean, output_scale=pilot.output_scale)
        if self._is_variational or is_unset(self.inducing) or not isinstance(self.inducing, Real):
            return started, dataset
        # FITC strands pseudo-inputs that start badly placed, where VFE spreads them over the data.
        bound = replace(
            VFE(freeze(started.kernel), self.inducing, mean), output_scale=started.output_scale
        )
        bound, _ = yield bound, dataset
        return replace(started, inducing=bound.inducing), dataset

    def _tolerance(self, rows: Array) -> Array:
        # Pseudo-inputs can creep on for ever, long after predictions have stopped improving.
        return jnp.clip(3e-8 * rows**2, 1e-4, 3e-4 * rows) if self._is_variational else 3e-4 * rows

    def _with_design_fixed(self) -> Self:
        return replace(self, inducing=freeze(self.inducing))

    def _with_own_starts(self, scales: Scales) -> Self:
        inducing = self.inducing
        if not isinstance(inducing, Real):
            return self
        lengths = correlation_lengths(resolve(self.kernel, scales.points.dtype), scales)
        if is_unset(inducing):
            # These come in the best order for a factor, which `Summary` is to restore.
            centers = cluster_centers(scales, lengths, self.count)
            inducing = start(inducing, centers[np.argsort(scattered_order(self.count))])
        return replace(self, inducing=replace(inducing, stride=lengths))

    def _summary(self) -> Summary:
        return Summary.of(self.kernel, self.inducing.reshape(self.count, -1))

    def _map_outputs(self, summary: Summary, dataset: Dataset, function: Any) -> Any:
        """`function(output, rows)` for each output's `SparseRows`."""
        rows, scales = dataset.rows(), self._output_scales(dataset.dtype)

        def of_output(output: Array, scale: Array, *per_row: Array) -> Any:
            trend = self._trend
            prior = Prior(flat=False) if trend is None else trend._prior(dataset.inputs, output)
            groups = tuple(zip(rows.sites, *map(rows.split, per_row), strict=True))
            return function(output, SparseRows(self, summary, scale, prior, groups))

        per_row = self._residual(rows).T, dataset.noise_variance().T, rows.observed.T
        return map_leading(of_output, np.arange(len(scales), dtype=np.int32), scales, *per_row)

    def _log_evidence(self, dataset: Dataset) -> Float[Array, ""]:
        def evidence(_: Array, rows: SparseRows) -> Array:
            if not self._is_variational:
                return log_integral(rows.streams(), rows.flat_tail)
            raw = rows.streams(whitened=False)
            return collapsed_bound(rows.streams(), rows.flat_tail, raw, rows.summary.whitening)

        return jnp.sum(self._map_outputs(self._summary(), dataset, evidence))

    def _can_extend(self, solution: Any, rows: int) -> bool:
        return solution.is_cheaper_to_extend(rows, solution.width)

    def _extended(self, solution: Any, dataset: Dataset) -> SparseSolution:
        plain, dataset = resolve((self, dataset), dataset.dtype)
        if plain._trend is not None:
            # The solution holds the mean's prior, and its coefficients as they are.
            plain = replace(plain, mean=replace(plain.mean, prior_cov="flat"))

        def extend(output: Array, rows: SparseRows) -> Any:
            before = Prior(solution.coef[output], solution.root[output], flat=False)
            weights = solve_weights(rows.streams(), before)
            evidence = weights.log_volume - weights.misfit / 2
            return evidence, weights.mean, weights.root, weights.determined

        found = self._solution(
            solution.summary, plain._map_outputs(solution.summary, dataset, extend)
        )
        return replace(found, log_evidence=solution.log_evidence + found.log_evidence)

    def _solve(self, dataset: Dataset) -> SparseSolution:
        def condition(_: Array, rows: SparseRows) -> Any:
            prior = rows.prior
            weights = solve_weights(rows.streams(), Prior(flat=False, flat_tail=rows.flat_tail))
            mean, root, tail = weights.mean, weights.root, slice(self.count, None)
            if prior.root is not None:
                mean, root = (a.at[tail].set(prior.root @ a[tail]) for a in (mean, root))
            if prior.mean is not None:
                mean = mean.at[tail].add(prior.mean)
            evidence = jnp.where(
                weights.determined, weights.log_volume - weights.misfit / 2, jnp.nan
            )
            return evidence, mean, root, weights.determined

        plain, resolved = resolve((self, dataset), dataset.dtype)
        summary = plain._summary()
        return self._solution(summary, plain._map_outputs(summary, resolved, condition))

    def _solution(self, summary: Summary, per_output: tuple[Array, ...]) -> SparseSolution:
        (evidence, coef, root, determined), trend = per_output, None
        if self._trend is not None:
            trend = Expansion(
                self._trend.basis, coef[:, self.count :], root[:, self.count :], determined
            )
        return SparseSolution(
            log_evidence=jnp.sum(evidence),
            jitter=jnp.full(len(coef), summary.jitter),
            prior=self,
            summary=summary,
            coef=coef,
            root=root,
            kernel_weights=coef[:, : self.count] @ summary.whitening,
            trend=trend,
        )


class FITC(_Sparse):
    """y ~ N(mean, Q + diag(K − Q) + noise), with Q = K_fu K_uu⁻¹ K_uf, in O(n m²) time.

    Args:
        inducing: How many pseudo-inputs, or where they start. `Fixed(z)` pins them.
        mean: As for `GP`.

    >>> import gpbasis as gb
    >>> model = FITC(gb.kernels.RBF(1.0, 1.0), inducing=[0.0, 1.0], mean=0.0)
    >>> round(float(model.condition(gb.Obs([0, 0, 1], [1, 3, 0], noise=0.1))(0.0)), 5)
    1.98439
    """

    _is_variational: ClassVar[bool] = False
    __init__ = _Sparse.__init__


class VFE(_Sparse):
    """Takes the arguments of `FITC`. Its evidence is a lower bound on the exact GP's:
    log N(y | mean, Q + noise) − ½ tr(noise⁻¹ (K − Q))."""

    _is_variational: ClassVar[bool] = True
    __init__ = _Sparse.__init__
