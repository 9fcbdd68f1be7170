"""One draw from a posterior as a function, by pathwise conditioning (Wilson et al., 2020).

A draw g from the prior becomes one from the posterior once the posterior mean, given g's own
values at the data, is taken off it.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.component import replace
from gpbasis.core.precision import Resident
from gpbasis.kernels.base import random_features
from gpbasis.kernels.combined import term_of, terms_in
from gpbasis.models.expansion import by_row
from gpbasis.models.solution import DrawRequest
from gpbasis.models.survey import Survey
from gpbasis.operators.sites import Sites


class PriorPath(Resident):
    """For each output, a draw from each term of a kernel, as a sum of random features."""

    terms: tuple[Any, ...]
    scale: Float[Array, " q"]
    count: int = eqx.field(static=True)

    @classmethod
    def drawn(cls, key: PRNGKeyArray, request: DrawRequest, scale: Array) -> "PriorPath":
        survey, kernel = Survey.of(request.dataset, None), request.model.kernel
        scales = survey.scales(survey.rows.values)

        def of_term(index: int) -> list[Any]:
            keys = jax.random.split(jax.random.fold_in(key, index), len(scale))
            return [
                random_features(term_of(kernel, index), k, scales, request.features) for k in keys
            ]

        return cls(tuple(map(of_term, range(terms_in(kernel)))), scale, request.features)

    def only(self, term: int | None) -> "PriorPath":
        return self if term is None else replace(self, terms=(self.terms[term],))

    def at(self, sites: Sites) -> Float[Array, "n q"]:
        def value(x: Array) -> Array:
            sums = [[jnp.sum(features(x)) for features in term] for term in self.terms]
            return jnp.sum(jnp.array(sums), axis=0) * self.scale / self.count**0.5

        return by_row(lambda part: part.measure(value).T, sites, self.count * sites.evaluations)
