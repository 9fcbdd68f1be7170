"""The forms that an observation's noise can take."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpbasis.core.arrays import as_real, name_rows
from gpbasis.core.component import Component, replace
from gpbasis.core.parameters import Free, Hyperparameter, Parameter, as_positive, is_unset, start
from gpbasis.core.precision import is_traced
from gpbasis.core.trees import adopt, map_parameters, resolve, trains
from gpbasis.data.points import with_shape


class Noise(Component):
    """Error bars known up to a factor or a floor: √((scale · sd)² + floor²).

    Numbers are known. Wrap `scale` or `floor` in `Positive` to learn it.

    >>> from gpbasis import Positive
    >>> Noise([0.1, 0.3], scale=Positive(1.0))
    Noise(sd=[0.1, 0.3], scale=Positive(1), floor=0)
    """

    sd: Hyperparameter
    scale: Hyperparameter
    floor: Hyperparameter

    def __init__(self, sd: Any, scale: Any = 1.0, floor: Any = 0.0) -> None:
        self.sd = _as_level(sd, "sd")
        self.scale = _as_level(scale, "scale")
        self.floor = _as_level(floor, "floor")


def _as_level(value: Any, name: str) -> Any:
    if value is None:
        return as_positive(None, name)
    return value if isinstance(value, Parameter) else as_real(value, name)


def _levels(noise: Any) -> list[Any]:
    """The arrays of standard deviations and factors that make up a noise."""
    parts = [noise.sd, noise.scale, noise.floor] if isinstance(noise, Noise) else [noise]
    stated = [p for p in parts if not (p is None or callable(p) or is_unset(p))]
    return [part.value if isinstance(part, Parameter) else part for part in stated]


def as_noise(noise: Any, shape: tuple[int, ...], given_shape: tuple[int, ...]) -> Any:
    """Check a user's noise against a y of `shape`, which the user gave in `given_shape`."""
    if noise is None or callable(noise):
        return adopt(noise)
    if not isinstance(noise, Parameter | Noise):
        noise = as_real(noise, "noise")
    alike = {given_shape, shape[:1]} if math.prod(shape[1:]) == 1 else {given_shape}
    if any(level.shape in alike - {shape} for level in _levels(noise)):
        noise = jax.tree.map(lambda a: a.reshape(shape) if a.shape in alike else a, noise)
    for level in _levels(noise):
        pairs = zip(level.shape[::-1], shape[::-1], strict=False)
        if level.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ValueError(f"noise has shape {level.shape}, which does not fit y's {shape}.")
    return noise


def check_noise(noise: Any, observed: np.ndarray) -> None:
    for level in _levels(noise):
        if is_traced(level) or np.all(valid := np.isfinite(level) & (level >= 0)):
            continue
        if (invalid := ~valid & observed).any():
            first = np.broadcast_to(level, observed.shape)[invalid][0]
            where = f" in {name_rows(invalid)}" if level.ndim == observed.ndim else ""
            raise ValueError(
                f"noise is a standard deviation and must be finite and not negative, but is "
                f"{first}{where}. Leave out bad rows with mask=."
            )


def is_per_row(noise: Any, shape: tuple[int, ...]) -> bool:
    return any(level.ndim == len(shape) and len(level) > 1 for level in _levels(noise))


def scales_as_one(noise: Any, shape: tuple[int, ...], components: tuple[int, ...]) -> bool:
    """Whether a fit can change each output's noise only by one factor for all its entries."""
    if isinstance(noise, Noise) and trains(noise):
        has_floor = not known_to_be_zero(noise.floor, shape).all()
        return not (has_floor or trains(noise.sd)) and scales_as_one(noise.scale, shape, components)
    if not isinstance(noise, Free):
        return not trains(noise)
    sizes = (1,) * (len(shape) - noise.raw.ndim) + noise.raw.shape
    return sizes[0] == 1 == math.prod(sizes[len(shape) - len(components) :])


def map_noise_rows(function: Callable[[Any], Any], noise: Any, shape: tuple[int, ...]) -> Any:
    """Apply `function` to the arrays of a noise that have one entry for each row of y."""
    if callable(noise):
        return noise
    return jax.tree.map(lambda a: function(a) if a.ndim == len(shape) and len(a) > 1 else a, noise)


def known_to_be_zero(noise: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Which entries of y are exact, as far as concrete values show."""

    def zero(level: Any) -> np.ndarray:
        level = getattr(level, "held", level)
        return np.broadcast_to(isinstance(level, np.ndarray) and level == 0, shape)

    if isinstance(noise, Noise):
        return (zero(noise.sd) | zero(noise.scale)) & zero(noise.floor)
    return zero(noise)


def with_start(noise: Any, level: Float[Array, "*components"]) -> Any:
    """Give unknown noise its start: `level`, or its smallest entry where one value serves all."""
    if noise is None:
        return start(as_positive(None, "noise"), level)
    if isinstance(noise, Noise):
        sd = resolve(noise.sd, level.dtype)
        usable = jnp.isfinite(sd) & (sd > 0)
        typical = jnp.where(
            usable.any(), jnp.sum(sd, where=usable) / jnp.maximum(usable.sum(), 1), 1
        )
        noise = replace(
            noise, scale=start(noise.scale, (jnp.min(level) / typical).astype(level.dtype))
        )
    return noise if callable(noise) else map_parameters(lambda p: start(p, jnp.min(level)), noise)


def noise_variance(noise: Any, points: Array, observed: Bool[Array, "n *components"]) -> Array:
    """The variance of each entry under a resolved noise, and 0 where nothing was observed."""

    def spread(level: Array) -> Array:
        # Masked entries may hold NaN, which must not reach a product's gradient.
        return jnp.where(observed, jnp.broadcast_to(level, observed.shape), 0)

    if isinstance(noise, Noise):
        return (spread(noise.scale) * spread(noise.sd)) ** 2 + spread(noise.floor) ** 2
    if callable(noise):
        noise = jax.vmap(with_shape(noise, observed.shape[1:], "noise"))(points)
    return spread(noise) ** 2
