"""A network's last hidden layer as a basis."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from gpbasis import priors
from gpbasis.bases.base import Basis, Terms
from gpbasis.bases.subspace import Subspace
from gpbasis.core.component import replace
from gpbasis.core.parameters import Hyperparameter, Latent
from gpbasis.data.scales import Scales, Standardizer
from gpbasis.nested.perceptron import as_seed, as_widths, forward, layer_sizes, random_weights

# The spread of the starting weights, which lets a unit bend within the data.
_GAIN = 1.5
# The error bars know nothing of the hidden weights, so looser ones would overfit unnoticed.
_LEEWAY = 0.12


class NeuralBasis(Basis):
    """A constant, and the last hidden layer of a tanh network on the standardised x.

    In a `LinearModel`, a fit trains the network through the evidence. Each weight has a narrow
    prior about its random start, which keeps the error bars honest. `Network` frees them all.

    Args:
        widths: The hidden layers. The number of inputs comes from the data.
        rank: Makes the first layer an orthonormal projection to this many inputs.
    """

    subspace: Subspace | None
    weights: Hyperparameter = eqx.field(repr=False)
    standardizer: Standardizer | None = eqx.field(repr=False)
    seed: Any = eqx.field(repr=False)
    widths: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, widths: Any, *, rank: int | None = None, key: PRNGKeyArray) -> None:
        self.widths, self.seed = as_widths(widths), as_seed(key)
        self.subspace = None if rank is None else Subspace(rank)
        self.weights = self.standardizer = None

    @property
    def directions(self) -> Any:
        """With a `rank`: orthonormal columns `(d, rank)`, in the units of x, of the projection."""
        if self.subspace is None:
            raise AttributeError("Only a NeuralBasis with a rank= has directions.")
        return self.subspace.directions

    def _widths(self, inputs: int) -> tuple[int, ...]:
        return inputs if self.subspace is None else self.subspace.rank, *self.widths

    def _size(self, inputs: int) -> int:
        return 1 + self._widths(inputs)[-1]

    def _constant(self, inputs: int) -> np.ndarray:
        return np.eye(self._size(inputs))[0]

    def _pooled(self, squares: Array, inputs: int) -> Array:
        return squares.at[1:].set(squares[1:].mean())

    def _check(self, inputs: int, order: int) -> None:
        if self.subspace is not None:
            self.subspace._check(inputs, order)
        if self.standardizer is not None:
            self.standardizer.check(inputs, "network")

    def _with_starts(self, scales: Scales) -> Self:
        if self.standardizer is not None:
            return self
        count = sum(layer_sizes(self._widths(scales.points.shape[1])))
        values = _GAIN * random_weights(self.seed, (count,), scales.points.dtype)
        return replace(
            self,
            subspace=self.subspace and self.subspace._with_starts(scales),
            weights=Latent(values, priors.Normal(values, _LEEWAY)),
            standardizer=Standardizer.of(scales),
            seed=None,
        )

    def _terms(self, x: Array) -> Terms:
        if self.standardizer is None:
            raise ValueError("The network is sized by data: use fit.model.basis, or gb.initialize.")
        inputs = self.standardizer(x) if self.subspace is None else self.subspace._terms(x)
        if self.widths:
            inputs = jnp.tanh(forward(self.weights, self._widths(len(x)), inputs))
        return jnp.append(jnp.ones(1, x.dtype), inputs)
