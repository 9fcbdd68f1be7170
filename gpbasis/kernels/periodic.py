"""The periodic kernel, and where an unstated period starts."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.component import replace
from gpbasis.core.parameters import (
    Hyperparameter,
    Positive,
    as_positive,
    as_positive_scalar,
    is_unset,
    start,
)
from gpbasis.data.scales import RANKS, Scales
from gpbasis.kernels import features
from gpbasis.kernels.base import Block, Kernel, Points
from gpbasis.kernels.distances import squared_distances


class Periodic(Kernel):
    """amplitude² · exp(−2 Σₖ sin²(π (xₖ − x′ₖ) / periodₖ) / lengthscaleₖ²).

    The lengthscale has no unit: below 1 it allows harmonics. An unstated period starts from the
    data's periodogram. Write `gb.Fixed(period)` for a period that is known.
    """

    lengthscale: Hyperparameter
    amplitude: Hyperparameter
    period: Hyperparameter

    _per_input: ClassVar[tuple[str, ...]] = ("lengthscale", "period")

    def __init__(
        self,
        lengthscale: Any = None,
        amplitude: Any = None,
        period: Any = None,
        *,
        dims: Any = None,
    ) -> None:
        self.lengthscale = as_positive(lengthscale, "Periodic's lengthscale")
        self.amplitude = as_positive_scalar(amplitude, "Periodic's amplitude")
        self.period = as_positive(period, "Periodic's period")
        self.dims = dims

    def __call__(self, x: Any, x2: Any) -> Any:
        sines = jnp.sin(jnp.pi * (x - x2) / self.period) / self.lengthscale
        return self.amplitude**2 * jnp.exp(-2 * jnp.sum(sines**2))

    def _block(self, X: Points, X2: Points) -> Block:
        # On a circle the squared chord is 4 sin²: one sine for each point, not for each pair.
        origin = jax.lax.stop_gradient(X2[:1])
        period, radius = (
            jnp.broadcast_to(a, origin.shape) for a in (self.period, self.lengthscale)
        )

        def on_circle(points: Points) -> Array:
            angle = 2 * jnp.pi * (points - origin) / period
            return jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], axis=1)

        chords = squared_distances(on_circle(X), on_circle(X2), jnp.tile(radius[0], 2), smooth=True)
        return self.amplitude**2 * jnp.exp(-chords / 2)

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        # The spectrum is the difference of two Poisson variables, in multiples of the fundamental.
        (harmonics, phase), origin = jax.random.split(key), scales.center()
        rate = jnp.broadcast_to(0.5 / self.lengthscale**2, (2, count, len(origin)))
        up, down = jax.random.poisson(harmonics, jax.lax.stop_gradient(rate)).astype(origin.dtype)
        frequencies = 2 * jnp.pi * (up - down) / jnp.broadcast_to(self.period, up.shape)
        return features.waves(phase, frequencies, self.amplitude, origin)

    def _with_starts(self, scales: Scales) -> Self:
        spread, period = scales.spread(), self.period
        if is_unset(period):
            period = start(period, _likely_periods(scales)[:, jnp.int32(scales.guess.rank)])
        if isinstance(period, Positive):
            # A change of period adds up over the cycles that the data span.
            cycles = jnp.broadcast_to(spread / period.value, spread.shape)
            stride = 1 / jnp.maximum(1, 2 * jnp.pi * (cycles if period.raw.ndim else cycles.max()))
            period = replace(period, stride=stride)
        lengthscale = jnp.ones_like(spread) * 0.25**scales.guess.detail
        return replace(
            self,
            lengthscale=start(self.lengthscale, lengthscale),
            amplitude=start(self.amplitude, scales.amplitude),
            period=period,
        )


def _likely_periods(scales: Scales) -> Float[Array, "d rank"]:
    """For each column, the periods of the highest peaks in the periodogram."""
    weight = scales.observed.astype(scales.signal.dtype)
    count = min(8 * len(weight), 2**14)

    def of_column(x: Array) -> Array:
        # A trend would leak into the low frequencies and hide a weak cycle.
        powers = jnp.vander(x, 3) * weight[:, None]
        signal = scales.signal * weight[:, None]
        signal -= powers @ jnp.linalg.solve(
            powers.T @ powers + 1e-6 * jnp.eye(3, dtype=x.dtype), powers.T @ signal
        )
        gaps = jnp.diff(jnp.sort(jnp.where(scales.observed, x, jnp.nan)))
        span = jnp.maximum(jnp.nansum(gaps), 1)
        nyquist = 0.5 / jnp.nanmedian(jnp.where(gaps > 1e-6, gaps, jnp.nan))
        steps = jnp.arange(count, dtype=x.dtype)
        frequencies = (1.5 + steps / 8) / span

        def power(frequency: Array) -> Array:
            angle = 2 * jnp.pi * frequency * x
            return jnp.sum((jnp.cos(angle) @ signal) ** 2 + (jnp.sin(angle) @ signal) ** 2)

        spectrum = jax.lax.map(power, frequencies, batch_size=8)
        spectrum = jnp.where((frequencies < nyquist) & (steps < 8 * weight.sum()), spectrum, 0)
        peaks = []
        for _ in range(RANKS):
            peaks.append(frequencies[jnp.argmax(spectrum)])
            spectrum = jnp.where(jnp.abs(frequencies - peaks[-1]) * span > 2, spectrum, 0)
        return 1 / jnp.stack(peaks)

    spread = scales.spread()
    columns = jnp.where(weight[:, None] > 0, scales.points - scales.center()[None], 0).T
    return jax.lax.stop_gradient(jax.vmap(of_column)(columns / spread[:, None])) * spread[:, None]
