"""The Laplace approximation: a Gaussian over the hyperparameters, about their optimum."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from gpbasis import plotting
from gpbasis.core.arrays import as_count
from gpbasis.core.compiling import compiled
from gpbasis.core.parameters import Free
from gpbasis.core.precision import boundary, is_traced, namespace, to_host
from gpbasis.core.storable import storable
from gpbasis.core.tables import Table, Tabulated
from gpbasis.core.trees import free_parameters, log_prior, with_raw_values
from gpbasis.data.padding import padded
from gpbasis.inference.curvature import Curvature, Spread, curvature, hyperparameters_only, spread
from gpbasis.inference.result import Fit, entry_names
from gpbasis.models.base import Problem, key_of
from gpbasis.models.posterior import Posterior
from gpbasis.models.prediction import Prediction, normal_quantile


@storable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Laplace(Tabulated):
    """Error bars on the hyperparameters of a fit.

    Attributes:
        fit: The fit.
        hessian: That of −(log evidence + log prior), in the unconstrained coordinates: the
            logarithm of a `Positive`, the logit of a `Bounded`, and a `Real` itself.
    """

    fit: Fit
    hessian: Any
    _spread: Spread

    @property
    def dtype(self) -> np.dtype:
        return self.fit.posterior.dtype

    @property
    def names(self) -> list[str]:
        """The rows of `hessian` and `cov`, such as `kernel.lengthscale[1]`."""
        return [
            key + (str(list(index)) if index else "")
            for key, parameter in self._parameters().items()
            for index in np.ndindex(parameter.raw.shape)
        ]

    @property
    def cov(self) -> Any:
        """The inverse of `hessian`. What is undetermined has infinite variance, and 0 beside."""
        return self._spread.covariance

    @property
    def undetermined(self) -> list[str]:
        """The `names` that the data leave free to slide."""
        return [n for n, flat in zip(self.names, self._spread.undetermined, strict=True) if flat]

    @property
    def is_minimum(self) -> Any:
        """Under `jit` or `vmap`, where `laplace` cannot raise, whether the rest can be trusted."""
        return self._spread.is_minimum

    @property
    def std(self) -> dict[str, Any]:
        """Standard errors in the data's units, keyed as in `params`. Undetermined is infinite."""
        return standard_errors(self._parameters(), self.cov)

    def interval(self, level: float = 0.95) -> dict[str, tuple[Any, Any]]:
        """The ends of each central interval. They respect a parameter's range, unlike ± `std`."""
        reach = normal_quantile(level) * self.cov.diagonal() ** 0.5
        low, high = (self._values_at(sign * reach) for sign in (-1, 1))
        return {key: (low[key], high[key]) for key in low}

    def sample(self, key: PRNGKeyArray, n: int = 1) -> dict[str, Any]:
        """n draws of each hyperparameter, along a leading axis. Flat directions stay put."""
        return self._values_at(self._offsets(key, as_count(n, "n")))

    @property
    @boundary
    def log_evidence(self) -> Any:
        """log p(data), with the hyperparameters integrated over their priors."""
        if without := [key for key, p in self._parameters().items() if p.prior is None]:
            raise ValueError(
                f"The evidence needs a prior on every free parameter, and {', '.join(without)} "
                "lack(s) one. Write gb.Positive(prior=...), or gb.Fixed(value)."
            )
        if not is_traced(self) and self.undetermined:
            raise ValueError(
                f"The evidence diverges: not even the priors fix {', '.join(self.undetermined)}."
            )
        log_volume = namespace(self).linalg.slogdet(self.hessian / (2 * math.pi))[1] / -2
        return self.fit.log_evidence + log_prior(self._problem()) + log_volume

    @boundary
    def predict(self, x: Any, *, op: Any = None, noise: Any = False) -> Prediction:
        """The moments of `fit.predict` over the hyperparameters, never narrower than its own.

        They are right to second order. That takes a solve at one standard deviation to either
        side along each principal axis.
        """
        center, problem = self.fit.predict(x, op=op, noise=noise), self._problem()
        mean, added = center.mean, 0 * center.var

        def at(shift: Any) -> Prediction:
            model, dataset = _shifted(problem, shift)
            return model.condition(dataset.as_given(dataset.blocks)).predict(x, op=op, noise=noise)

        for axis in self._spread.axes.T:
            if is_traced(axis) or axis.any():
                up, down = at(axis), at(-axis)
                bend = (up.mean + down.mean) / 2 - center.mean
                mean = mean + bend
                added = added + abs(up.mean - down.mean) ** 2 / 4 + 2 * abs(bend) ** 2
                added = added + (up.var + down.var) / 2 - center.var
        return Prediction(mean, center.var + namespace(added).maximum(added, 0))

    def plot(self, ax: Any = None, *, names: Sequence[str] | None = None) -> Any:
        """Draw the 68% and 95% regions of each pair of `names`, and return the (first) axes.

        The default is the first five that are determined, or two if `ax` is one axes. The regions
        are ellipses in the unconstrained coordinates, and are drawn in the data's units.
        """
        usable = [name for name in self.names if name not in self.undetermined]
        names = (
            usable[: 5 if ax is None else math.isqrt(np.size(ax)) + 1] if names is None else names
        )
        if len(names) < 2 or not set(names) <= set(usable):
            raise ValueError(f"The plot needs two or more of the determined parameters {usable}.")
        rows = [self.names.index(name) for name in names]

        def natural(k: int, offsets: np.ndarray) -> np.ndarray:
            values = self._values_at(np.outer(offsets, np.eye(len(self.cov))[rows[k]])).values()
            return np.hstack([v.reshape(len(offsets), -1) for v in values])[:, rows[k]]

        labels = [self._labels()[row] for row in rows]
        return plotting.plot_ellipses(labels, self.cov[np.ix_(rows, rows)], natural, ax)

    def _labels(self) -> list[str]:
        """`names`, with the names of columns in place of their numbers."""
        labels, context = [], (self.fit.model, self.fit.posterior._dataset)
        for key, parameter in self._parameters().items():
            own = self.names[len(labels) : len(labels) + parameter.raw.size]
            labels += entry_names(key, parameter.raw, *context) or own
        return labels

    def _for_storage(self) -> tuple[Any, list[Any]]:
        return self.fit._for_storage()

    @boundary
    def _offsets(self, key: PRNGKeyArray, count: int) -> Any:
        return jax.random.normal(key, (count, len(self.cov)), self.dtype) @ self._spread.axes.T

    def _problem(self) -> Problem:
        return hyperparameters_only(self.fit.model, self.fit.posterior._dataset)

    def _parameters(self) -> dict[str, Free]:
        return keyed_parameters(self._problem())

    def _values_at(self, shift: Any) -> dict[str, Any]:
        """Natural values at these offsets from the optimum, which lie along the last axis."""

        xp, values = namespace(self, shift), {}
        for key, parameter, offset in _pieces(self._parameters(), shift):
            with np.errstate(over="ignore"):
                values[key] = parameter._from_raw(
                    xp.broadcast_to(parameter.raw, offset.shape) + offset
                )
        return values

    def _table(self) -> Table:
        title = f"Laplace approximation for {type(self.fit.model).__name__}"
        if is_traced(self) or self.hessian.ndim != 2:
            return Table(f"{title}, traced or batched", [])
        intervals, rows = self.interval(0.95), []
        for key, error in self.std.items():
            columns = (self.fit.params[key], error, *intervals[key])
            for value, sd, low, high in zip(*map(np.ravel, columns), strict=True):
                # Enough digits to show two of the error's.
                digits = int(np.clip(np.log10(abs(value) / sd + 1), 1, 13)) + 3
                known = f"{sd:.2g}", f"{low:.{digits}g} to {high:.{digits}g}"
                rows.append(
                    [f"{value:.{digits}g}", *(known if sd < np.inf else ("undetermined", ""))]
                )
        rows = [[name, *row] for name, row in zip(self._labels(), rows, strict=True)]
        return Table(title, rows, ("parameter", "estimate", "std. error", "95% interval"))

    def _require_minimum(self) -> None:
        found = self._spread
        if found.is_minimum:
            return
        name = self.names[found.culprit]
        if not np.isfinite(found.shortfall):
            cause = "its derivatives are not finite there"
        elif found.is_saddle:
            cause = f"it curves downward, chiefly along {name}"
        else:
            cause = f"it could fall by {found.shortfall:.2g} more, chiefly along {name}"
        advice = "Allow more steps=, or try restarts="
        if self.fit.converged:
            advice = (
                "If the data have no noise, rounding stops the evidence short of any peak: state a "
                "small noise. Otherwise fit again from fit.model and fit.data"
            )
        raise ValueError(
            f"The fit is not at a minimum of its objective, so it has no error bars: {cause}. "
            f"{advice}."
        )


def keyed_parameters(problem: Problem) -> dict[str, Free]:
    return {key_of(p, path, problem[1]): p for path, p in free_parameters(problem)}


def _pieces(parameters: dict[str, Free], flat: Any, batch_axes: int = 0) -> Iterator[Any]:
    """Each key and parameter, with its piece of the last axis of `flat` in its own shape."""
    first = 0
    for key, parameter in parameters.items():
        shape = parameter.raw.shape[batch_axes:]
        piece, first = flat[..., first : first + math.prod(shape)], first + math.prod(shape)
        yield key, parameter, piece.reshape(flat.shape[:-1] + shape)


def standard_errors(parameters: dict[str, Free], covariance: Any) -> dict[str, Any]:
    xp, errors = namespace(parameters, covariance), {}
    variances = xp.diagonal(covariance, axis1=-2, axis2=-1)
    for key, parameter, variance in _pieces(parameters, variances, variances.ndim - 1):
        slope = xp.exp(parameter._log_jacobian(to_host(parameter.raw))).astype(variance.dtype)
        errors[key] = xp.where(variance < xp.inf, slope, 1) * variance**0.5
    return errors


def _shifted(problem: Problem, shift: Any) -> Problem:
    origin = [parameter.raw.ravel() for _, parameter in free_parameters(problem)]
    return with_raw_values(problem, namespace(origin).concatenate(origin) + shift)


_compiled_curvature = compiled(curvature)


@boundary
def _curvature_of(posterior: Posterior) -> Curvature:
    dataset = padded(posterior._dataset, posterior._lengths)
    return _compiled_curvature(posterior.model, dataset.without_constant_outputs(dataset))


def laplace_of(fit: Fit) -> Laplace:
    found = _curvature_of(fit.posterior)
    result = Laplace(fit, found.hessian, spread(found))
    if not is_traced(found):
        result._require_minimum()
    return result
