"""A basis of one kernel function about each of some centres."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.bases.base import Basis, Terms
from gpbasis.core.component import replace
from gpbasis.core.parameters import Real, as_known, shape_of
from gpbasis.data.scales import Scales
from gpbasis.kernels.base import Kernel, as_kernel, check_inputs, check_order, with_starts


class Radial(Basis):
    """kernel(x, c) for each centre c. A fit trains the kernel, and centres wrapped in `Real`."""

    centers: Any
    kernel: Kernel

    def __init__(self, centers: Any, kernel: Kernel) -> None:
        self.centers = as_known(centers, "centers")
        self.kernel = as_kernel(kernel)
        if len(shape := shape_of(self.centers)) not in (1, 2) or 0 in shape:
            raise ValueError(f"centers must be (m,) or (m, d), but have shape {shape}.")

    def _size(self, inputs: int) -> int:
        return shape_of(self.centers)[0]

    def _check(self, inputs: int, order: int) -> None:
        shape = shape_of(self.centers)
        if (*shape, 1)[1] != inputs:
            raise ValueError(f"Radial's centers have shape {shape}, but x has {inputs} column(s).")
        check_inputs(self.kernel, inputs)
        # Only one of the kernel's two arguments is differentiated.
        check_order(self.kernel, -(-order // 2))

    def _with_starts(self, scales: Scales) -> Self:
        unit = scales._replace(amplitude=jnp.ones_like(scales.amplitude))
        centers = self.centers
        if isinstance(centers, Real):
            centers = replace(centers, stride=scales.spread() / 4)
        kernel = with_starts(self.kernel._with_unit_amplitude(unit.columns(self.kernel.dims)), unit)
        return replace(self, centers=centers, kernel=kernel)

    def _terms(self, x: Array) -> Terms:
        return jax.vmap(lambda center: self.kernel(x, center))(self.centers.reshape(-1, len(x)))

    def _pooled(self, squares: Array, inputs: int) -> Array:
        return jnp.full_like(squares, squares.mean())
