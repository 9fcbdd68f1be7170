"""Deep Gaussian processes, by doubly stochastic variational inference (Salimbeni and Deisenroth,
2017). Each layer is a sparse GP, and each hidden one adds its output to its input."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.arrays import as_count
from gpbasis.core.component import Component, replace
from gpbasis.core.parameters import Hyperparameter, Latent, Real, as_positive, start
from gpbasis.core.trees import freeze, resolve
from gpbasis.data.dataset import Dataset
from gpbasis.data.observations import Obs
from gpbasis.data.scales import Guess, Scales, ranked_rows
from gpbasis.inference.descent import annealed_adam
from gpbasis.kernels.base import Kernel, with_starts
from gpbasis.kernels.stationary import RBF
from gpbasis.models.base import Model, WarmUp
from gpbasis.models.sparse import VFE
from gpbasis.models.sparse_solution import SparseSolution
from gpbasis.models.survey import Survey
from gpbasis.nested.deep_solution import (
    COMPONENTS,
    DeepSolution,
    Warp,
    refuse_operator,
    spread_draws,
)
from gpbasis.operators.sites import Sites

_WIDEST = 16
_MOST_COPIED_ROWS = 2**21


class Belief(Component):
    """A Gaussian over each output's whitened inducing values: a mean, and a triangular root."""

    mean: Hyperparameter
    log_diagonal: Hyperparameter
    lower: Hyperparameter

    @classmethod
    def of(cls, mean: Array, root: Array) -> Self:
        diagonal = jnp.diagonal(root, axis1=1, axis2=2)
        # Entries are relative to their column, so that a step suits tight and loose ones alike.
        lower = jnp.tril(root / diagonal[:, None], -1)
        stride = jnp.asarray(3 / math.sqrt(mean.shape[1]), mean.dtype)
        return cls(
            Latent(mean), Latent(jnp.log(jnp.abs(diagonal))), replace(Latent(lower), stride=stride)
        )

    def root(self) -> Array:
        unit = jnp.tril(self.lower, -1) + jnp.eye(self.mean.shape[1], dtype=self.mean.dtype)[None]
        return unit * jnp.exp(self.log_diagonal)[:, None]

    def divergence(self) -> Array:
        squares = jnp.sum(self.mean**2) + jnp.sum(self.root() ** 2) - self.mean.size
        return squares / 2 - jnp.sum(self.log_diagonal)

    def solution(self, process: VFE) -> SparseSolution:
        summary, zero = resolve(process, self.mean.dtype)._summary(), jnp.zeros((), self.mean.dtype)
        weights = self.mean @ summary.whitening
        return SparseSolution(zero, zero, process, None, summary, self.mean, self.root(), weights)


class DeepGP(Model):
    """A composition of sparse GPs, trained in minibatches. It takes values, but no operators.

    A fit starts from that of `VFE`. `log_evidence` is the variational bound, with the last layer
    at its optimum. Predictions are mixtures, and have `log_prob`.

    Args:
        layers: How many RBF layers, or a kernel for each. Every kernel sees the units of x.
        inducing: How many pseudo-inputs each layer has, or where they start.
        batch_size: The rows that a step takes.
    """

    hidden: tuple[VFE, ...]
    last: VFE
    # One for each layer, and what a unit of each hidden output adds to x.
    beliefs: tuple[Belief, ...] | None = eqx.field(repr=False)
    mixing: Any = eqx.field(repr=False)
    # The spread of each output, which sets a floor under the noise.
    variation: Any = eqx.field(repr=False)
    batch_size: int = eqx.field(static=True)

    _is_stochastic: ClassVar[bool] = True
    _steps: ClassVar[int] = 4000

    def __init__(
        self, layers: int | Sequence[Kernel], inducing: Any, *, batch_size: int = 256
    ) -> None:
        if not isinstance(layers, Sequence):
            layers = [RBF() for _ in range(as_count(layers, "layers", least=1))]
        if not layers:
            raise ValueError("layers must have at least one kernel.")
        self.last = VFE(layers[-1], inducing)
        self.hidden = tuple(VFE(kernel, self.last.count, mean=0.0) for kernel in layers[:-1])
        self.beliefs = self.mixing = self.variation = None
        self.batch_size = as_count(batch_size, "batch_size", least=1)

    def _check(self, dataset: Dataset) -> None:
        for block in dataset.blocks:
            refuse_operator(block.op)
        self.last._check(dataset)
        for layer in self.hidden:
            replace(self.last, kernel=layer.kernel)._check(dataset)

    def _check_order(self, inputs: int, order: int) -> None:
        """`DeepSolution.check_sites` refuses every operator."""

    def _guesses(self, dataset: Dataset) -> list[Guess]:
        return [Guess()]

    def _optimizer(self, steps: int) -> Any:
        # Slopes below a hundredth of a nat are as good as none, and must not be scaled up.
        return annealed_adam(steps, eps=1e-2)

    def _tolerance(self, rows: Array) -> Any:
        return 0.05 * rows

    def _warmed_up(self, dataset: Dataset) -> WarmUp:
        if self.beliefs is not None:
            return self, dataset
        last, dataset = yield self.last, dataset
        return replace(self, last=last), dataset

    def _with_design_fixed(self) -> Self:
        return replace(self, hidden=freeze(self.hidden), last=self.last._with_design_fixed())

    def _with_starts(self, dataset: Dataset, guess: Guess | None) -> tuple[Self, Dataset]:
        last, dataset = self.last._with_starts(dataset, guess)
        if self.beliefs is not None:
            return replace(self, last=last), dataset
        survey = Survey.of(dataset, None)
        scales = survey.scales(survey.rows.values, 0.3)
        mixing, shallow = _mixing(scales), last._solve(dataset)
        inducing = replace(
            Real(resolve(last.inducing, dataset.dtype)), implicit=True, stride=scales.spread()
        )
        ratios = start(as_positive(None, ""), jnp.ones(len(mixing) - 1, dataset.dtype))
        hidden = tuple(
            replace(
                layer,
                kernel=with_starts(layer.kernel, scales),
                inducing=inducing,
                output_scale=ratios if len(mixing) > 1 else None,
            )
            for layer in self.hidden
        )
        # Hidden layers start as the identity, and sure of it.
        still = jnp.zeros((len(mixing), last.count), dataset.dtype)
        beliefs = [Belief.of(still, 0.01 * jax.vmap(jnp.diag)(1 + still)) for _ in hidden]
        beliefs.append(Belief.of(shallow.coef, jnp.linalg.qr(shallow.root.mT, mode="r").mT))
        return replace(
            self,
            hidden=hidden,
            last=last,
            beliefs=tuple(beliefs),
            mixing=mixing,
            variation=survey.variation,
        ), dataset

    def _warp(self, beliefs: Sequence[Belief]) -> Warp:
        layers = (
            belief.solution(layer) for belief, layer in zip(beliefs, self.hidden, strict=False)
        )
        return Warp(tuple(layers), jnp.asarray(self.mixing, beliefs[0].mean.dtype))

    def _objective(self, dataset: Dataset, key: PRNGKeyArray | None) -> Float[Array, ""]:
        if key is None or self.beliefs is None:
            return -self._log_evidence(dataset)
        warp, last = self._warp(self.beliefs), self.beliefs[-1].solution(self.last)

        def loss(block: Obs, key: PRNGKeyArray) -> Array:
            for_rows, for_layers = jax.random.split(key)
            seen = jnp.reshape(block.mask, (len(block.y), -1)).any(axis=1)
            # One row from each of equal strata. Few rows are each taken several times.
            strata = jnp.arange(self.batch_size) + jax.random.uniform(
                for_rows, (self.batch_size,), jnp.float32
            )
            chosen = ranked_rows(seen, strata / self.batch_size)
            part = block._map_rows(lambda array: jnp.asarray(array)[chosen])
            batch = replace(dataset, blocks=(part,), used=(None,), kept=(None,))
            rows, noise = batch.rows(), self._floored_noise(batch)
            shape = len(self.hidden), self.batch_size, len(warp.mixing)
            white = jax.random.normal(for_layers, shape, jnp.float32).astype(dataset.dtype)
            mean, variance = last.marginals(Sites(warp(rows.sites[0].x, white)))
            terms = jnp.log(2 * math.pi * noise) + ((rows.values - mean) ** 2 + variance) / noise
            return (
                jnp.sum(terms, where=rows.observed)
                * seen.sum(dtype=dataset.dtype)
                / (2 * self.batch_size)
            )

        losses = map(loss, dataset.blocks, jax.random.split(key, len(dataset.blocks)))
        return jnp.asarray(sum(losses) + sum(belief.divergence() for belief in self.beliefs))

    def _floored_noise(self, dataset: Dataset) -> Array:
        """The noise variance, kept above what the layers' rounding amounts to."""
        point = dataset.rows().sites[0].x[0]
        size = self.last.kernel(point, point) * self.last._output_scales(dataset.dtype) ** 2
        size = jnp.maximum(size, self.variation**2)
        return jnp.maximum(dataset.noise_variance(), 1e3 * np.finfo(dataset.dtype).eps * size[None])

    def _log_evidence(self, dataset: Dataset) -> Float[Array, ""]:
        return self._solve(dataset).log_evidence

    def _solve(self, dataset: Dataset) -> DeepSolution:
        """Given the hidden layers, the best last layer is VFE's on copies of the warped data."""
        plain, dataset = resolve((self, dataset), dataset.dtype)
        assert plain.beliefs is not None
        rows, noise, warp = dataset.rows(), plain._floored_noise(dataset), self._warp(plain.beliefs)
        copies = min(max(_MOST_COPIED_ROWS // dataset.size, 2), COMPONENTS) if self.hidden else 1
        warped = spread_draws(warp, rows.sites[0].x, copies).reshape(-1, dataset.inputs)
        y, sd, seen = (
            jnp.repeat(a, copies, axis=0)
            for a in (rows.values, jnp.sqrt(copies * noise), rows.observed)
        )
        last = self.last._solve(Dataset(Obs(warped, y, noise=sd, mask=seen)))
        # The copies' densities have other normalising constants than the rows'.
        constants = copies * jnp.log(2 * math.pi * copies * noise) - jnp.log(2 * math.pi * noise)
        bound = last.log_evidence + jnp.sum(constants, where=rows.observed) / 2
        bound -= sum(belief.divergence() for belief in plain.beliefs[:-1])
        return DeepSolution(bound, last.jitter, warp, last)


def _mixing(scales: Scales) -> Float[Array, "width d"]:
    """Hidden outputs move each input, or only the leading principal components of many."""
    spread = scales.spread()
    if len(spread) <= _WIDEST:
        return jnp.diag(spread)
    standard = (scales.probes(2048) - scales.center()[None]) / spread[None]
    return jnp.linalg.eigh(standard.T @ standard)[1][:, -_WIDEST:].T * spread[None]
