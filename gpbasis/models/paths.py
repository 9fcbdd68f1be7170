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
from gpbasis.kernels.features import box_integrals
from gpbasis.models.expansion import by_row
from gpbasis.models.solution import DrawRequest
from gpbasis.models.survey import Survey
from gpbasis.operators.integrals import Integral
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
        is_integral = isinstance(sites.op, Integral) and sites.op.nodes is None

        def measured(features: Any, part: Sites) -> Array:
            exact = (
                jax.vmap(lambda box: box_integrals(features, box))(part.x) if is_integral else None
            )
            if exact is not None:
                return jnp.sum(exact, axis=1)
            return part.measure(lambda x: jnp.sum(features(x)))

        def of_chunk(part: Sites) -> Array:
            sums = jnp.array(
                [[measured(features, part) for features in term] for term in self.terms]
            )
            return jnp.sum(sums, axis=0).T * self.scale[None] / self.count**0.5

        return by_row(of_chunk, sites, self.count * sites.evaluations)
