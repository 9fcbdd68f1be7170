"""Kernels whose every sample solves a PDE (Albert and Rath, Entropy 22, 152, 2020)."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from gpbasis.core import bessel
from gpbasis.core.component import replace
from gpbasis.core.parameters import Hyperparameter, as_known, as_positive_scalar, is_unset, start
from gpbasis.core.trees import resolve
from gpbasis.data.scales import Scales
from gpbasis.kernels import features
from gpbasis.kernels.base import Kernel


def _require_inputs(kernel: Kernel, inputs: int, allowed: tuple[int, ...], meaning: str) -> None:
    if inputs not in allowed:
        raise ValueError(
            f"{type(kernel).__name__} takes {meaning}, but acts on {inputs} column(s)."
        )


def _powers(coefficients: Array, powers: Array, center: Array, radius: Array, x: Array) -> Array:
    u = (x - center) / radius
    return jnp.where(u @ u < 1, (coefficients * (u[0] + 1j * u[1]) ** powers).real, jnp.nan)


class Harmonic(Kernel):
    """Solutions of Δu = 0 inside a disc: amplitude² · Re (1 + z z̄′) / (1 − z z̄′).

    z is x − `center` in units of `radius`, as a complex number. A wider disc gives smoother
    functions. An unstated centre is 0 or, if the radius is unstated too, the data's middle.
    """

    radius: Hyperparameter
    amplitude: Hyperparameter
    center: Hyperparameter

    _per_input: ClassVar[tuple[str, ...]] = ("center",)

    def __init__(
        self, radius: Any = None, amplitude: Any = None, *, center: Any = None, dims: Any = None
    ) -> None:
        self.radius = as_positive_scalar(radius, "Harmonic's radius")
        self.amplitude = as_positive_scalar(amplitude, "Harmonic's amplitude")
        self.center, self.dims = as_known(center, "Harmonic's center"), dims

    def __call__(self, x: Any, x2: Any) -> Any:
        u, v = ((p - (0 if self.center is None else self.center)) / self.radius for p in (x, x2))
        squares = (u @ u) * (v @ v)
        value = self.amplitude**2 * (1 - squares) / (1 - 2 * u @ v + squares)
        return value * jnp.where((u @ u < 1) & (v @ v < 1), 1, jnp.nan)

    def _check(self, inputs: int) -> None:
        _require_inputs(self, inputs, (2,), "2 inputs")

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        # The kernel is 1 + 2 Σₙ Re (z z̄′)ⁿ. Each feature takes one power, from a heavy-tailed law.
        (choice, phase), dtype = jax.random.split(key), scales.points.dtype
        uniform = jax.random.uniform(choice, (count,), dtype, jnp.finfo(dtype).eps)
        power = jnp.floor(4 / uniform) - 4
        probability = 4 / ((power + 4) * (power + 5))
        height = self.amplitude * jnp.sqrt(jnp.where(power > 0, 4, 2) / probability)
        angles = jax.random.uniform(phase, (count,), dtype, 0, 2 * jnp.pi)
        center = jnp.broadcast_to(0 if self.center is None else self.center, (2,)).astype(dtype)
        coefficients = height * jnp.exp(1j * angles)
        return Partial(_powers, coefficients, power.astype(jnp.int32), center, self.radius)

    def _with_starts(self, scales: Scales) -> Self:
        if not is_unset(self.radius):
            return super()._with_starts(scales)
        center = scales.range().mean(axis=1) if self.center is None else self.center
        offsets = scales.points - jnp.broadcast_to(resolve(center, scales.points.dtype), (1, 2))
        extent = jnp.sqrt(jnp.max(jnp.sum(offsets**2, axis=1), where=scales.observed, initial=0))
        radius = jnp.where(extent > 0, extent, 1) * (1 + 2 * 0.05**scales.guess.detail)
        return replace(
            super()._with_starts(scales), center=center, radius=start(self.radius, radius)
        )


class Helmholtz(Kernel):
    """Solutions of Δu + wavenumber² u = 0: amplitude² times J₀(s) in 2-D, or sin(s)/s in 3-D.

    s is the wavenumber times the distance. A constant is no solution, so a GP's default mean is 0.
    """

    wavenumber: Hyperparameter
    amplitude: Hyperparameter

    _allows_constant: ClassVar[bool] = False

    def __init__(self, wavenumber: Any = None, amplitude: Any = None, *, dims: Any = None) -> None:
        self.wavenumber = as_positive_scalar(wavenumber, "Helmholtz's wavenumber")
        self.amplitude, self.dims = as_positive_scalar(amplitude, "Helmholtz's amplitude"), dims

    def __call__(self, x: Any, x2: Any) -> Any:
        wave = bessel.j0 if len(x) == 2 else bessel.sinc
        return self.amplitude**2 * wave(jnp.sum((self.wavenumber * (x - x2)) ** 2))

    def _check(self, inputs: int) -> None:
        _require_inputs(self, inputs, (2, 3), "2 or 3 inputs")

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        (heading, phase), origin = jax.random.split(key), scales.center()
        directions = jax.random.normal(heading, (count, len(origin)), origin.dtype)
        directions /= jnp.linalg.norm(directions, axis=1, keepdims=True)
        return features.waves(phase, self.wavenumber * directions, self.amplitude, origin)

    def _with_starts(self, scales: Scales) -> Self:
        wavenumber = start(self.wavenumber, 1.5 / scales.lengthscale().mean())
        return replace(super()._with_starts(scales), wavenumber=wavenumber)


def _decay(rates: Array, onset: Array, x: Array) -> Array:
    return jnp.exp(-rates * (x[1] - onset))


class Heat(Kernel):
    """Solutions of ∂u/∂t = diffusivity · ∂²u/∂x², for inputs (x, t).

    At the time `onset`, u has an RBF kernel of this lengthscale and amplitude, and it diffuses
    from there. An unstated onset is 0 or, if the lengthscale is unstated too, the earliest time.
    """

    diffusivity: Hyperparameter
    lengthscale: Hyperparameter
    amplitude: Hyperparameter
    onset: Hyperparameter

    def __init__(
        self,
        diffusivity: Any = None,
        lengthscale: Any = None,
        amplitude: Any = None,
        *,
        onset: Any = None,
        dims: Any = None,
    ) -> None:
        self.diffusivity = as_positive_scalar(diffusivity, "Heat's diffusivity")
        self.lengthscale = as_positive_scalar(lengthscale, "Heat's lengthscale")
        self.amplitude = as_positive_scalar(amplitude, "Heat's amplitude")
        self.onset, self.dims = as_known(onset, "Heat's onset"), dims

    def __call__(self, x: Any, x2: Any) -> Any:
        onset = 0 if self.onset is None else self.onset
        square = self.lengthscale**2 + 2 * self.diffusivity * ((x[1] - onset) + (x2[1] - onset))
        spread = jnp.exp(-((x[0] - x2[0]) ** 2) / (2 * square)) / jnp.sqrt(square)
        return self.amplitude**2 * self.lengthscale * spread

    def _check(self, inputs: int) -> None:
        _require_inputs(self, inputs, (2,), "the 2 inputs (x, t)")

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        (spectrum, phase), origin = jax.random.split(key), scales.center()
        wavenumbers = jax.random.normal(spectrum, (count,), origin.dtype) / self.lengthscale
        waves = features.waves(phase, jnp.c_[wavenumbers, 0 * wavenumbers], self.amplitude, origin)
        onset = jnp.zeros_like(self.amplitude) if self.onset is None else self.onset
        return features.multiplied(
            [waves, Partial(_decay, self.diffusivity * wavenumbers**2, onset)]
        )

    def _with_starts(self, scales: Scales) -> Self:
        length, (earliest, _) = scales.columns((0,)).lengthscale()[0], scales.range()[1]
        follows_data = self.onset is None and is_unset(self.lengthscale)
        return replace(
            self,
            diffusivity=start(self.diffusivity, length**2 / (8 * scales.spread()[1])),
            lengthscale=start(self.lengthscale, length),
            amplitude=start(self.amplitude, scales.amplitude),
            onset=earliest if follows_data else self.onset,
        )
