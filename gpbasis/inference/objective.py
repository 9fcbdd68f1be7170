"""A model's objective as a function of one vector of well-scaled coordinates."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.component import Module
from gpbasis.core.parameters import Bounded, Free, Latent, Positive
from gpbasis.core.precision import namespace
from gpbasis.core.trees import is_parameter, log_prior, partition, resolve, with_raw_values
from gpbasis.data.dataset import Dataset
from gpbasis.models.base import Model

Vector = Float[Array, " p"]


def raw_vector(model: Model, dataset: Dataset) -> Vector:
    """Everything that trains, in its unconstrained coordinates."""
    leaves = jax.tree.leaves(partition((model, dataset))[0])
    return join(leaves, dataset.dtype)


def join(arrays: list[Any], dtype: np.dtype) -> Vector:
    return jnp.concatenate([jnp.zeros(0, dtype), *(jnp.ravel(a).astype(dtype) for a in arrays)])


class Objective(Module):
    """The loss at z, where the unconstrained coordinates are origin + stride · z.

    z carries no units, so neither an optimiser's steps nor its weight decay depend on the data's.
    """

    model: Model
    dataset: Dataset
    origin: Vector
    stride: Vector
    # The furthest that a coordinate goes from its origin, short of overflow.
    reach: Vector

    @classmethod
    def around(cls, model: Model, dataset: Dataset) -> Self:
        """Coordinates centred on these values of the parameters."""
        log_reach = min(60, np.log(np.finfo(dataset.dtype).max) / 6)

        def frame(node: Any, frozen: Any) -> list[Any]:
            if not isinstance(node, Free):
                return [jnp.broadcast_to(a, node.shape) for a in (0, 1, np.inf)]
            logarithmic = isinstance(node, Positive | Bounded)
            stride = frozen.stride
            if stride is None:
                has_units = not (logarithmic or isinstance(node, Latent))
                stride = jnp.where(node.raw == 0, 1, jnp.abs(node.raw)) if has_units else 1
            reach = log_reach if logarithmic else np.inf
            return [jnp.broadcast_to(a, node.raw.shape) for a in (node.raw, stride, reach)]

        def nodes(half: Any) -> list[Any]:
            return jax.tree.leaves(half, is_leaf=lambda node: node is None or is_parameter(node))

        pairs = zip(*map(nodes, partition((model, dataset))), strict=True)
        frames = [frame(node, frozen) for node, frozen in pairs if jax.tree.leaves(node)]
        return cls(model, dataset, *(join([f[i] for f in frames], dataset.dtype) for i in range(3)))

    @property
    def is_stochastic(self) -> bool:
        return self.model._is_stochastic

    @property
    def gradient_bits(self) -> int:
        return self.model._gradient_bits

    def coordinates(self, raw: Vector) -> Vector:
        return (raw - self.origin) / self.stride

    def at(self, z: Vector) -> tuple[Model, Dataset]:
        raw = self.origin + namespace(self, z).clip(self.stride * z, -self.reach, self.reach)
        return with_raw_values((self.model, self.dataset), raw)

    def __call__(self, z: Vector, key: PRNGKeyArray | None = None) -> Float[Array, ""]:
        current = self.at(z)
        model, dataset = resolve(current, z.dtype)
        return model._objective(dataset, key) - log_prior(current)

    def hessian(self, z: Vector) -> Float[Array, "p p"]:
        of_prior = jax.hessian(lambda z: jnp.asarray(log_prior(self.at(z)), z.dtype))(z)
        return self.model._hessian(lambda z: resolve(self.at(z), z.dtype), z) - of_prior
