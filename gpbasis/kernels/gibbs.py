"""A kernel whose lengthscale and amplitude vary with x."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.core.component import replace
from gpbasis.core.parameters import Hyperparameter, as_positive, as_positive_scalar, shape_of, start
from gpbasis.core.trees import adopt
from gpbasis.data.fields import Field
from gpbasis.data.points import with_shape
from gpbasis.data.scales import Scales
from gpbasis.kernels.base import Block, Kernel, Points


class Gibbs(Kernel):
    """a a′ Πₖ √(2 lₖ l′ₖ / (lₖ² + l′ₖ²)) exp(−(xₖ − x′ₖ)² / (lₖ² + l′ₖ²)), after Gibbs (1997).

    The lengthscale l and the amplitude a are each a number, as for `RBF`, a positive function of
    one point, or a `nested.LatentField()` to learn that function.

    >>> round(float(Gibbs(lambda x: 1 + x[0], 1.0)(0.0, 1.0)), 4)
    0.7323
    """

    lengthscale: Hyperparameter
    amplitude: Hyperparameter

    def __init__(self, lengthscale: Any = None, amplitude: Any = None, *, dims: Any = None) -> None:
        if not callable(lengthscale):
            lengthscale = as_positive(lengthscale, "Gibbs's lengthscale")
        if not callable(amplitude):
            amplitude = as_positive_scalar(amplitude, "Gibbs's amplitude")
        self.lengthscale, self.amplitude, self.dims = adopt(lengthscale), adopt(amplitude), dims

    def __call__(self, x: Any, x2: Any) -> Any:
        return self._block(x[None], x2[None])

    def _block(self, X: Points, X2: Points) -> Block:
        lengths, lengths2 = (_at(self.lengthscale, p, p.shape[1:], "lengthscale") for p in (X, X2))
        a, a2 = (_at(self.amplitude, p, (), "amplitude") for p in (X, X2))
        inverse = 1 / (lengths[:, :, None] ** 2 + lengths2.T[None] ** 2)
        overlap = jnp.prod(2 * lengths[:, :, None] * lengths2.T[None] * inverse, axis=1)
        exponent = jnp.sum((X[:, :, None] - X2.T[None]) ** 2 * inverse, axis=1)
        return jnp.outer(a, a2) * jnp.sqrt(overlap) * jnp.exp(-exponent)

    def _check(self, inputs: int) -> None:
        if (shape := shape_of(self.lengthscale)) not in ((), (inputs,)):
            raise ValueError(f"Gibbs's lengthscale has shape {shape}, for {inputs} column(s).")

    def _with_starts(self, scales: Scales) -> Self:
        def started(value: Any, level: Array) -> Any:
            return (
                value._started(scales, level) if isinstance(value, Field) else start(value, level)
            )

        return replace(
            self,
            lengthscale=started(self.lengthscale, scales.lengthscale()),
            amplitude=started(self.amplitude, scales.amplitude),
        )


def _at(value: Any, points: Points, shape: tuple[int, ...], name: str) -> Array:
    if callable(value):
        return jax.vmap(with_shape(value, shape, name))(points)
    return jnp.broadcast_to(value, (len(points), *shape))
