"""A network with the Laplace approximation over all its weights (MacKay, 1992; von Toussaint, Gori
and Dose, 2004).

Linearised about its weights, a network is a linear model whose basis is its Jacobian. That model's
posterior is the Gauss–Newton approximation, and its evidence sets the noise and the prior.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis import priors
from gpbasis.bases.base import Basis, Terms, dense_design
from gpbasis.bases.polynomials import Linear
from gpbasis.core.component import replace
from gpbasis.core.evidence import log_integral
from gpbasis.core.parameters import Fixed, as_positive, start
from gpbasis.core.streaming import map_leading
from gpbasis.core.streams import Chunk, Design
from gpbasis.core.trees import freeze, resolve
from gpbasis.core.weights import Prior
from gpbasis.data.dataset import Dataset
from gpbasis.data.scales import Guess, Standardizer
from gpbasis.models.base import WarmUp, initialized
from gpbasis.models.expansion import WeightSolution, stream_over, streams
from gpbasis.models.linear import LinearModel
from gpbasis.models.solution import PerOutput
from gpbasis.models.survey import Survey
from gpbasis.nested.marquardt import levenberg_marquardt
from gpbasis.nested.perceptron import as_seed, as_widths, forward, layer_sizes, random_weights
from gpbasis.operators.sites import Sites

_DEFAULT = "gauss-newton"
_TURNS = 4
# The steps for the weights in each turn, and in the last.
_STEPS = 60
_LAST_STEPS = {_DEFAULT: _STEPS, "exact": 3000}


class Tangent(Basis):
    """The derivatives, in its weights, of level + size · network(x). Each output has a network."""

    weights: Any = eqx.field(repr=False)
    level: Any = eqx.field(repr=False)
    size: Any = eqx.field(repr=False)
    standardizer: Any = eqx.field(repr=False)
    widths: tuple[int, ...] = eqx.field(static=True)

    def _layers(self, inputs: int) -> list[int]:
        return layer_sizes((inputs, *self.widths, 1))

    def _size(self, inputs: int) -> int:
        return sum(self._layers(inputs))

    def _check(self, inputs: int, order: int) -> None:
        if self.standardizer is not None:
            self.standardizer.check(inputs, "network")

    def _of_output(self, output: Any) -> Self:
        own = {n: jnp.asarray(getattr(self, n))[output][None] for n in ("weights", "level", "size")}
        return replace(self, **own)

    def _value(self, weights: Array, x: Array) -> Array:
        widths = (len(x), *self.widths, 1)
        return self.level[0] + self.size[0] * forward(weights, widths, self.standardizer(x))[0]

    def _terms(self, x: Array) -> Terms:
        return jax.grad(self._value)(self.weights[0], x)


class Network(LinearModel):
    """A tanh network with error bars from the Laplace approximation over all its weights.

    A fit takes turns between the most probable weights and the noise and prior of highest evidence.
    `prior_cov` holds the prior variance of each layer's weights. Predictions are linearised in the
    weights. For p weights, a step of the evidence takes O(n p² + p³) time.

    Args:
        widths: The hidden layers. With none, this is `LinearModel(bases.Linear())`.
        hessian: `"gauss-newton"`, or `"exact"` for the full Hessian at the most probable weights.
    """

    basis: Any
    seed: Any = eqx.field(repr=False)
    # The random start of the weights, and their prior mean. A mean of 0 would prune every unit
    # that the data can do without, and with it the doubt that it stands for.
    anchor: Any = eqx.field(repr=False)
    hessian: str = eqx.field(static=True)
    # For one turn of a fit: the weights to improve on, and the most steps to spend on that.
    turn: tuple[Any, Any] | None = eqx.field(repr=False)

    _streams_rows: ClassVar[bool] = False

    def __init__(self, widths: Any, *, key: PRNGKeyArray, hessian: str = _DEFAULT) -> None:
        if hessian not in (_DEFAULT, "exact"):
            raise ValueError(f'hessian must be "gauss-newton" or "exact", not {hessian!r}.')
        self.basis = Tangent(None, None, None, None, as_widths(widths))
        self.prior_cov, self.anchor = as_positive(None, "prior_cov"), None
        self.seed, self.hessian, self.turn = as_seed(key), hessian, None

    @property
    def _pilot_steps(self) -> int:
        return 10

    def _check(self, dataset: Dataset) -> None:
        LinearModel(self.basis, "flat")._check(dataset)
        if dataset.is_complex or (self.basis.widths and sum(dataset.exact_rows())):
            raise ValueError("A Network takes real y, with a noise above 0 or None.")
        if self.basis.level is not None and len(self.basis.level) != math.prod(dataset.outputs):
            raise ValueError(f"The model was set up for other outputs than y's {dataset.outputs}.")

    def _guesses(self, dataset: Dataset) -> list[Guess]:
        return [Guess()]

    def _started(self, survey: Survey) -> tuple[Self, Dataset]:
        line, dataset = LinearModel(Linear())._started(survey)
        if self.turn is not None:
            plain, resolved = resolve((self, dataset), dataset.dtype)
            weights = plain._per_output(resolved, functools.partial(plain._best_weights, resolved))
            return replace(self, basis=replace(self.basis, weights=weights), turn=None), dataset
        if self.basis.weights is not None:
            return self, dataset
        level, size = line.prior_cov.level.ravel(), line.prior_cov.strength.value.ravel()
        layers, dtype = self.basis._layers(dataset.inputs), dataset.dtype
        # The more inputs a hidden unit has, the sooner it overfits, and the tighter its prior.
        fan_in = 1 + np.array([dataset.inputs, *self.basis.widths][:-1])
        scales = np.append(fan_in**-0.5, 2**0.5 if self.basis.widths else 1).astype(dtype)
        # The last layer starts at 0, so that the first steps are a regression on random features.
        spread = np.repeat(np.arange(len(layers)) < len(fan_in), layers).astype(dtype)
        weights = random_weights(self.seed, (len(size), sum(layers)), dtype) * spread[None]
        standardizer = Standardizer.of(survey.scales(survey.rows.values))
        basis = Tangent(weights, level, size, standardizer, self.basis.widths)
        variances = np.broadcast_to(scales**2, (*dataset.outputs, len(layers)))
        prior_cov = start(self.prior_cov, variances)
        if basis.widths:
            # The linearised evidence would let one layer shrink without end while the next grows.
            prior_cov = replace(prior_cov, prior=priors.LogNormal(np.log(variances), 0.1))
        return replace(self, basis=basis, prior_cov=prior_cov, seed=None, anchor=weights), dataset

    def _warmed_up(self, dataset: Dataset) -> WarmUp:
        if self.turn is not None or not self.basis.widths:
            return self, dataset
        model, dataset = initialized(dataset, self)
        if isinstance(model.prior_cov, Fixed):
            return model._for_a_turn(_LAST_STEPS[self.hessian]), dataset
        for _ in range(_TURNS):
            found, dataset = yield replace(model._for_a_turn(_STEPS), hessian=_DEFAULT), dataset
            # The weights answer a change of their prior so strongly that whole steps oscillate.
            halfway = replace(model.prior_cov, raw=(model.prior_cov.raw + found.prior_cov.raw) / 2)
            model = replace(model, basis=found.basis, prior_cov=halfway)
        problem = model._for_a_turn(_LAST_STEPS[self.hessian]), dataset
        # The exact Hessian is positive definite only while the weights stay a minimum.
        return problem if self.hessian == _DEFAULT else freeze(problem)

    def _for_a_turn(self, steps: int) -> Self:
        turn = self.basis.weights, np.int32(steps)
        return replace(self, basis=replace(self.basis, weights=None), turn=turn)

    def _best_weights(self, dataset: Dataset, output: Array, y: Array, weight: Array) -> Array:
        assert self.turn is not None
        rows, sd = dataset.rows(), self._prior_sd(dataset.inputs, output)
        basis = replace(self.basis, weights=self.turn[0])._of_output(output)

        def misfit(weights: Array) -> Array:
            return y - rows.measure(lambda x: basis._value(weights, x))

        def normal_equations(weights: Array) -> tuple[Array, Array]:
            parts = streams(replace(basis, weights=weights[None]), rows, weight, misfit(weights))
            gram, slope = jax.tree.map(lambda *a: sum(a), *(p.moments(None)[:2] for p in parts))
            return gram, slope

        def squares(weights: Array) -> Array:
            return jnp.sum((weight * misfit(weights)) ** 2)

        return levenberg_marquardt(
            squares, normal_equations, basis.weights[0], (self.anchor[output], sd), self.turn[1]
        )

    def _basis_of(self, output: Array) -> Basis:
        return self.basis._of_output(output)

    def _moments(self, inputs: int, output: Array) -> tuple[Array, Array]:
        """The prior mean and standard deviation of the coefficients of the tangent basis.

        The network is linear in its last layer, whose coefficients are its weights. The others are
        changes of the weights.
        """
        basis, layers = self.basis._of_output(output), self.basis._layers(inputs)
        mean = jnp.asarray(self.anchor[output] - basis.weights[0]).at[-layers[-1] :].set(0)
        mean = mean.at[-1].set(basis.level[0] / basis.size[0])
        return mean, self._prior_sd(inputs, output)

    def _prior_sd(self, inputs: int, output: Array) -> Array:
        layers = self.basis._layers(inputs)
        variances = self.prior_cov.reshape(-1, len(layers))[output]
        return jnp.sqrt(variances)[np.repeat(np.arange(len(layers)), layers)]

    def _prior(self, inputs: int, output: Array) -> Prior:
        mean, sd = self._moments(inputs, output)
        return Prior(mean, jnp.diag(sd), flat=False)

    def _per_output(self, dataset: Dataset, function: Any) -> Any:
        """`function(output, y, weight)`, with a weight of 1 over the noise, or 0 if unobserved."""
        rows, variance = dataset.rows(), dataset.noise_variance()
        weight = jnp.where(rows.observed, jax.lax.rsqrt(jnp.where(rows.observed, variance, 1)), 0)
        outputs = np.arange(weight.shape[1], dtype=np.int32)
        return map_leading(function, outputs, rows.values.T, weight.T)

    def _objective(self, dataset: Dataset, key: PRNGKeyArray | None) -> Float[Array, ""]:
        rows = dataset.rows()

        def of_evidence(output: Array, y: Array, weight: Array) -> Array:
            basis, (mean, sd) = self._basis_of(output), self._moments(dataset.inputs, output)

            def chunk(sites: Sites, y: Array, weight: Array) -> Chunk:
                terms, seen = dense_design(basis, sites), weight > 0
                tally = jnp.sum(jnp.log(jnp.where(seen, weight / math.sqrt(2 * math.pi), 1)))
                design = Design(terms * sd[:, None]).scaled(weight)
                return Chunk(design, (y - mean @ terms) * weight, tally)

            parts, size = zip(rows.sites, rows.split(y), rows.split(weight), strict=True), len(sd)
            chunks = (stream_over(s, own, chunk, size, size * s.evaluations) for s, *own in parts)
            return -log_integral(tuple(chunks), 0)

        if sum(dataset.exact_rows()):
            return -super()._log_evidence(dataset)
        return jnp.sum(self._per_output(dataset, of_evidence))

    def _can_extend(self, solution: Any, rows: int) -> bool:
        return self.hessian == _DEFAULT and super()._can_extend(solution, rows)

    def _log_evidence(self, dataset: Dataset) -> Float[Array, ""]:
        return self._solve(dataset).log_evidence

    def _solve(self, dataset: Dataset) -> WeightSolution:
        linear = NetworkSolution(**vars(super()._solve(dataset)))
        if self.hessian != "exact":
            return linear
        plain, dataset = resolve((self, dataset), dataset.dtype)

        def correct(output: Array, y: Array, weight: Array) -> tuple[Array, Array]:
            def misfit(weights: Array) -> Array:
                basis = plain.basis._of_output(output)
                return weight * (y - dataset.rows().measure(lambda x: basis._value(weights, x)))

            weights, root = plain.basis.weights[output], linear.fitted.root[output]
            slope = jax.grad(lambda moved: misfit(weights) @ misfit(moved))
            bend = jax.lax.map(
                lambda r: jax.jvp(slope, (weights,), (r,))[1] @ root, root.T, batch_size=16
            )
            factor = jnp.linalg.cholesky(jnp.eye(len(root), dtype=root.dtype) + bend)
            return solve_triangular(factor, root.T, lower=True).T, jnp.sum(
                jnp.log(jnp.diagonal(factor))
            )

        root, excess = plain._per_output(dataset, correct)
        evidence = linear.log_evidence - jnp.sum(excess)
        return replace(linear, fitted=replace(linear.fitted, root=root), log_evidence=evidence)


class NetworkSolution(WeightSolution):
    """Each output has a basis of its own."""

    def _outputs(self) -> Iterator[WeightSolution]:
        fitted = self.fitted
        for k in range(len(fitted.coef)):
            basis = cast(Tangent, fitted.plain_basis())._of_output(k)
            own = replace(fitted, basis=basis, coef=fitted.coef[k, None], root=fitted.root[k, None])
            yield replace(WeightSolution(**vars(self)), fitted=own)

    def _joined(self, axis: int, results: Any) -> Any:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *results)

    def mean(self, sites: Sites) -> PerOutput:
        return self._joined(1, (part.mean(sites) for part in self._outputs()))

    def marginals(self, sites: Sites) -> tuple[PerOutput, PerOutput]:
        return self._joined(1, (part.marginals(sites) for part in self._outputs()))

    def joint(self, sites: Sites) -> tuple[Array, Array]:
        return self._joined(0, (part.joint(sites) for part in self._outputs()))

    def deviations(self, key: PRNGKeyArray, sites: Sites, count: int) -> Array:
        parts = enumerate(self._outputs())
        return self._joined(
            0, (p.deviations(jax.random.fold_in(key, k), sites, count) for k, p in parts)
        )

    def verify(self, dataset: Dataset) -> None:
        super().verify(dataset)
        if not np.isfinite(np.asarray(self.fitted.root)).all():
            raise ValueError(
                "The exact Hessian is not positive definite, so these weights are no minimum. Fit "
                'the network, allow more steps=, or use hessian="gauss-newton".'
            )
