"""The posterior over the unknown function, the same for every model."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from gpbasis import plotting
from gpbasis.bases import chaos
from gpbasis.core.arrays import as_count, as_finite, name_rows
from gpbasis.core.compiling import compiled
from gpbasis.core.component import replace
from gpbasis.core.memory import require_memory
from gpbasis.core.parameters import Free
from gpbasis.core.precision import FLOAT32, boundary, is_traced, to_host
from gpbasis.core.storable import storable
from gpbasis.core.streaming import call_in_batches
from gpbasis.core.trees import map_parameters, parameters_of, resolve, same, tie, unstated_fields
from gpbasis.data.dataset import Data, Dataset
from gpbasis.data.labels import Labels
from gpbasis.data.noise import as_noise, check_noise, is_per_row, noise_variance
from gpbasis.data.padding import Lengths, padded
from gpbasis.data.points import as_queries
from gpbasis.models.expansion import Expansion, by_row
from gpbasis.models.prediction import Prediction
from gpbasis.models.solution import Draw, DrawRequest, Solution
from gpbasis.operators.sites import Sites, per_row_values


@storable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What a model believes about the function once it has seen the data.

    Results have one row for each query, followed by y's other axes. A scalar query, or one of
    shape `(d,)` with d > 1, is a single point, and its results have no leading axis.
    """

    model: Any
    _dataset: Dataset
    _solution: Solution
    # How the data were padded for the solve.
    _lengths: Lengths | None = dataclasses.field(metadata={"static": True})
    _term: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def data(self) -> Data:
        return self._dataset.as_given(self._dataset.blocks)

    @property
    def dtype(self) -> np.dtype:
        return self._dataset.dtype

    @property
    @boundary
    def log_evidence(self) -> Any:
        """NaN for collocation and projection, which have no model of the data."""
        return self._solution.log_evidence

    @property
    @boundary
    def jitter(self) -> Any:
        """What was added to each variance to factorise the covariance, as a fraction of it."""
        return self._solution.jitter.reshape(self._dataset.outputs)

    @property
    @boundary
    def coef(self) -> Any:
        """The mean of the basis's coefficients: `(p,)`, or `(p, q)` for q outputs."""
        return to_host(self._solution.expansion().coef).T.reshape(-1, *self._dataset.outputs)

    @property
    @boundary
    def coef_cov(self) -> Any:
        """Their covariance, with rows ordered by term and then by output."""
        return _coef_cov(self._solution.expansion())

    def moments(self) -> tuple[Any, Any]:
        """The mean and variance of the mean function, under an orthonormal basis's density."""
        return chaos.moments(self._basis(), self.coef)

    def sobol(self) -> chaos.Sobol:
        """Each input's share of that variance: `.first` alone, and `.total` with interactions."""
        return chaos.sobol(self._basis(), self.coef)

    @boundary
    def __call__(self, x: Any, *, op: Any = None) -> Any:
        """The mean at x."""
        return self._stream(functools.partial(_mean, self._solution), *self._queries(x, op))

    @boundary
    def predict(self, x: Any, *, op: Any = None, noise: Any = False) -> Prediction:
        """The mean and variance of the function, or of `op` applied to it, at each row of x.

        With `noise=True` they are those of a new observation, with the noise of the block that
        has the same operator. A number gives the standard deviation of that noise instead.
        """
        sites, single = self._queries(x, op)
        if isinstance(noise, bool | np.bool_):
            noise = self._data_noise(sites.op, "noise=True") if noise else None
        elif noise is not None:
            return self._with_stated_noise(self.predict(x, op=op), noise)
        outputs = self._dataset.outputs
        return self._stream(
            functools.partial(_marginals, outputs, self._solution, noise), sites, single
        )

    @boundary
    def covariance(self, x: Any, op: Any = None) -> Any:
        """The joint covariance at x, with rows ordered by point, then output, then component."""
        sites, _ = self._queries(x, op)
        rows = len(sites) * sites.width * math.prod(self._dataset.outputs)
        self._require_joint("A joint covariance", sites, rows * (rows + self._solution.width))
        return _covariance(self._solution, sites)

    @boundary
    def sample(self, key: PRNGKeyArray, x: Any, n: int = 1, op: Any = None) -> Any:
        """n joint draws at x, along a new leading axis."""
        (sites, single), count = self._queries(x, op), as_count(n, "n")
        rows = len(sites) * sites.width
        self._require_joint(
            "A joint sample", sites, rows * (self._solution.sample_size(rows) + count)
        )
        shape = (count, *self._shape(sites, single))
        return _sample(self._solution, key, sites, shape) if rows else np.zeros(shape, self.dtype)

    @boundary
    def sample_function(self, key: PRNGKeyArray, *, features: int = 1024) -> "SampledFunction":
        """One draw as a function `f(x, op=None)`, which is differentiable and has no memory.

        A GP's draws have the posterior's mean and covariance. Each is made of this many random
        features, so it repeats itself only far beyond the data.
        """
        count, rows = as_count(features, "features", least=1), padded(self._dataset, self._lengths)
        draw = _draw(self._solution, key, self.model, rows, self._term, count)
        return SampledFunction(dataclasses.replace(self, _solution=draw.solution), draw.prior_path)

    @boundary
    def loo(self, *, noise: bool = True) -> Prediction | list[Prediction]:
        """Each observation as predicted from all the others, with the parameters as they are.

        Results are shaped like y, NaN where masked, and one for each block of a list. They
        include the noise, so (y − mean) / std is standard normal, unless `noise=False`.
        """
        if self._term is not None:
            raise ValueError("A component does not predict observations: call loo on the whole.")
        found = to_host(_leave_one_out(self._solution, padded(self._dataset, self._lengths), noise))
        pairs = zip(found, (len(block.y) for block in self._dataset.blocks), strict=True)
        return self._dataset.as_given([Prediction(p.mean[:n], p.var[:n]) for p, n in pairs])

    def update(self, data: Data) -> "Posterior":
        """The posterior with more data and the same parameters. `noise=None` takes the data's."""
        blocks, added = list(self._dataset.blocks), []
        new = Dataset([*blocks, *Dataset.blocks_of(data)]).blocks[len(blocks) :]
        for block in self._with_fitted_values(new):
            if self.dtype == FLOAT32 != block.dtype and not self._dataset.is_complex:
                block = replace(
                    block, x=block.x.astype(FLOAT32), y=block.y.astype(FLOAT32), dtype=FLOAT32
                )
            block = replace(block, op=self._fitted_operator(block.op))
            if block.noise is None and self.model._honours_exact_rows:
                noise = self._data_noise(block.op, "New data with noise=None")
                index = next(i for i, old in enumerate(blocks) if same(old.op, block.op))
                block = block._with_noise(jax.tree.map(lambda leaf: leaf, noise))
            else:
                index = next((i for i, old in enumerate(blocks) if old._has_kind_of(block)), None)
            added.append(block)
            # Joining keeps a noise one parameter, and lets data that grow share compiled code.
            if index is None or per_row_values(block.op):
                blocks.append(block)
            else:
                blocks[index] = blocks[index]._joined(block)
        stays_single = self._dataset.is_single and len(blocks) == 1
        whole = self.model._updated(self, added, blocks[0] if stays_single else blocks)
        return whole if self._term is None else whole.component(self._term)

    def component(self, index: int) -> Self:
        """The posterior of one term of a sum of kernels, without the prior mean."""
        return dataclasses.replace(self, _solution=self._solution.component(index), _term=index)

    def plot(
        self,
        ax: Any = None,
        *,
        x: Any = None,
        output: int | str = 0,
        column: int | str | None = None,
    ) -> Any:
        """Draw the posterior and its data, and return the (first) matplotlib axes.

        One input gives a curve with its 95% band, two give maps of the mean and sd, and more give
        a slice along each.

        Args:
            ax: Where to draw: one axes, or one for each map or slice.
            x: The positions along a curve or slice.
            output: Which of several outputs.
            column: The one input to slice along, by number or name.
        """
        x = None if x is None else as_finite(x, "x").ravel()
        return plotting.plot_posterior(
            self,
            ax,
            x=x,
            output=self._dataset.y_labels.position(output),
            column=None if column is None else self._dataset.x_labels.position(column),
            show_data=self._term is None,
        )

    def plot_loo(self, ax: Any = None) -> Any:
        """Draw the standardised leave-one-out residuals, which should be standard normal."""
        predictions = self.loo()
        predictions = predictions if isinstance(predictions, list) else [predictions]
        return plotting.plot_loo(list(self._dataset.blocks), predictions, ax)

    def __repr__(self) -> str:
        term = "" if self._term is None else f", component={self._term}"
        return f"Posterior({self.model!r}, rows={self._dataset.size}{term})"

    def _for_storage(self) -> tuple[Any, list[Any]]:
        return self.model, list(self._dataset.blocks)

    def _basis(self) -> Any:
        basis = getattr(self.model, "basis", None)
        if basis is None or not basis._has_density:
            raise TypeError(
                "moments and sobol need an expansion in a basis that is orthonormal under a "
                "density: Legendre, Chebyshev, Hermite, Laguerre, Fourier or their TensorProduct."
            )
        return basis

    def _queries(self, x: Any, op: Any) -> tuple[Sites, bool]:
        labels, at_points = self._dataset.x_labels, getattr(op, "site", "point") == "point"
        x = labels.ordered(x) if at_points else x
        sites, single = as_queries(x, op, self._dataset.inputs, self.dtype)
        if at_points and (columns := set(Labels.of(x).dates) ^ set(labels.dates)):
            self._dataset.check_seconds(sites.x, columns)
        if sites.op is not None:
            self.model._check_order(sites.inputs, sites.order)
            sites = replace(sites, op=self._fitted_operator(self._with_fitted_values(sites.op)))
            self._require_fitted(sites.op)
            self._solution.check_sites(sites)
        return sites, single

    def _with_fitted_values(self, tree: Any) -> Any:
        return tie((self.model, self._dataset, tree))[2]

    def _fitted_operator(self, op: Any) -> Any:
        """The data's copy of an operator, if that is where its unnamed parameters were fitted."""

        def form(op: Any) -> Any:
            return map_parameters(lambda p: None if isinstance(p, Free) and not p.name else p, op)

        fitted = [block.op for block in self._dataset.blocks if same(form(block.op), form(op))]
        if not fitted or any(same(op, other) for other in fitted):
            return op
        if not all(same(fitted[0], other) for other in fitted):
            raise ValueError(
                "Several blocks fitted an operator like this one. Give its parameters a name=, or "
                "take the operator from posterior.data."
            )
        return jax.tree.map(lambda leaf: leaf, fitted[0])

    def _require_fitted(self, op: Any) -> None:
        """Refuse a query whose parameters look as if they were meant to be the fitted ones."""

        def unnamed(tree: Any) -> bool:
            return any(isinstance(p, Free) and not p.name for _, p in parameters_of(tree))

        own = [block.op for block in self._dataset.blocks]
        is_copy = unnamed(op) and unnamed(own) and not is_traced(op, own)
        if unstated_fields(op) or (is_copy and not any(same(op, other) for other in own)):
            raise ValueError(
                f"The operator {op!r} has a parameter that is none of the fitted ones. Give it the "
                "same name= as in the data, or write its value as a number."
            )

    def _shape(self, sites: Sites, single: bool) -> tuple[int, ...]:
        return (() if single else (len(sites),)) + self._dataset.outputs + sites.shape

    def _stream(self, function: Any, sites: Sites, single: bool) -> Any:
        results, shape = call_in_batches(function, sites), self._shape(sites, single)

        def shaped(result: Any) -> Any:
            if isinstance(result, np.ndarray) and not (finite := np.isfinite(result)).all():
                raise ValueError(
                    f"The prediction is not finite in {name_rows(~finite)}, where the kernel, "
                    "basis or mean is undefined, or overflows."
                )
            return result.reshape(shape + result.shape[3:])[()]

        return jax.tree.map(shaped, results)

    def _data_noise(self, op: Any, request: str) -> Any:
        blocks = [block for block in self._dataset.blocks if same(block.op, op)]
        if not blocks:
            raise ValueError(
                f"{request} needs a block of data with this operator. State the noise."
            )
        first, *others = blocks
        if any(is_per_row(block.noise, block.y.shape) for block in blocks):
            raise ValueError(
                f"{request} needs one noise level, but it is per row. State the noise."
            )
        if not all(same(first.noise, other.noise) for other in others):
            raise ValueError(f"{request} is ambiguous: the blocks' noises differ. State the noise.")
        return first.noise

    def _with_stated_noise(self, latent: Prediction, noise: Any) -> Prediction:
        shape = np.shape(latent.mean)
        sd = as_noise(as_finite(noise, "noise"), shape, shape).astype(self.dtype)
        check_noise(sd, np.ones(shape or 1, bool))
        xp = jnp if is_traced(sd, latent) else np
        return latent._widened(xp.broadcast_to(sd, shape) ** 2)

    def _require_joint(self, request: str, sites: Sites, numbers: int) -> None:
        require_memory(
            3 * numbers * self.dtype.itemsize * (sites.evaluations // sites.width),
            f"{request} of {len(sites):,} points",
            "Use predict, which gives the marginals at any number of points.",
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SampledFunction:
    """One function drawn from a posterior. It takes x and `op` as the posterior does."""

    _source: Posterior
    _prior_path: Any

    @property
    def dtype(self) -> np.dtype:
        return self._source.dtype

    @boundary
    def __call__(self, x: Any, *, op: Any = None) -> Any:
        mean = functools.partial(_mean, Draw(self._source._solution, self._prior_path))
        return self._source._stream(mean, *self._source._queries(x, op))


def _by_site(function: Any, solution: Solution | Draw, sites: Sites) -> Any:
    """A function of rows, at all sites in chunks, as `(site, output, component)`."""
    sites = resolve(sites, sites.x.dtype)
    results = by_row(function, sites, solution.width * sites.evaluations)
    return jax.tree.map(
        lambda a: a.reshape(len(sites), sites.width, *a.shape[1:]).swapaxes(1, 2), results
    )


def _interleaved(blocks: Array, width: int) -> Array:
    """One matrix from each output's own, with rows by point, then output, then component."""
    outputs, rows, _ = blocks.shape
    blocks = blocks.reshape(outputs, rows // width, width, rows // width, width)
    joined = jnp.einsum("aicjd,ab->iacjbd", blocks, jnp.eye(outputs, dtype=blocks.dtype))
    return joined.reshape(outputs * rows, outputs * rows)


@compiled
def _mean(solution: Solution | Draw, sites: Sites) -> Array:
    return _by_site(solution.mean, solution, sites)


@functools.partial(compiled, static_argnums=0)
def _marginals(
    outputs: tuple[int, ...], solution: Solution, noise: Any, sites: Sites
) -> Prediction:
    latent = _by_site(solution.prediction, solution, sites)
    if noise is None:
        return latent
    everywhere = jnp.ones((len(sites), *outputs, *sites.shape), bool)
    added = noise_variance(resolve(noise, sites.x.dtype), sites.x, everywhere)
    return latent._widened(added.reshape(latent.var.shape))


@compiled
def _covariance(solution: Solution, sites: Sites) -> Array:
    return _interleaved(solution.joint(resolve(sites, sites.x.dtype))[0], sites.width)


@compiled
def _coef_cov(expansion: Expansion) -> Array:
    return _interleaved(expansion.covariance(), 1)


@functools.partial(compiled, static_argnums=3)
def _sample(solution: Solution, key: PRNGKeyArray, sites: Sites, shape: tuple[int, ...]) -> Array:
    deviations = solution.deviations(key, resolve(sites, sites.x.dtype), shape[0])
    deviations = deviations.reshape(len(deviations), shape[0], len(sites), sites.width)
    return (_mean(solution, sites)[None] + jnp.moveaxis(deviations, 0, 2)).reshape(shape)


@functools.partial(compiled, static_argnums=(4, 5))
def _draw(
    solution: Solution, key: PRNGKeyArray, model: Any, dataset: Dataset, term: Any, features: int
) -> Draw:
    return solution.drawn(
        key, DrawRequest(*resolve((model, dataset), dataset.dtype), term, features)
    )


@functools.partial(compiled, static_argnums=2)
def _leave_one_out(solution: Solution, dataset: Dataset, noise: bool) -> list[Prediction]:
    dataset = resolve(dataset, dataset.dtype)
    mean, variance = solution.leave_one_out(dataset)
    if not noise:
        variance = jnp.maximum(variance - dataset.noise_variance(), 0)
    return list(map(Prediction, dataset.unstack(mean), dataset.unstack(variance)))
