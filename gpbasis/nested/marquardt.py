"""Nonlinear least squares under a Gaussian prior. On a network's weights, L-BFGS all but stalls."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.core import lapack


class _State(NamedTuple):
    point: Array
    loss: Array
    damping: Array
    # What the last step was expected to gain.
    promise: Array
    step: Array


def levenberg_marquardt(
    squares: Callable[[Array], Array],
    normal_equations: Callable[[Array], tuple[Array, Array]],
    start: Array,
    prior: tuple[Array, Array],
    steps: Array,
) -> Array:
    """Minimise squares(w) + ‖(w − mean) / sd‖². `normal_equations(w)` gives JᵀJ and Jᵀr."""
    mean, sd = prior

    def loss(point: Array) -> Array:
        return squares(mean + point * sd) + point @ point

    def step(state: _State) -> _State:
        gram, slope = normal_equations(mean + state.point * sd)
        gram, slope = gram * jnp.outer(sd, sd), slope * sd - state.point
        factor = lapack.cholesky(gram + (1 + state.damping) * jnp.eye(len(gram), dtype=gram.dtype))
        move = lapack.solve(factor, lapack.solve(factor, slope, False), True)
        promise, trial = move @ (slope + state.damping * move), loss(state.point + move)
        # Nielsen's rule (1999) is smooth in the gain, so rounding cannot send it another way.
        gain = jnp.nan_to_num((state.loss - trial) / promise, nan=-1)
        change = jnp.clip(1 - (2 * gain - 1) ** 3, 1 / 3, 4)
        point = jnp.where(gain > 0, state.point + move, state.point)
        value = jnp.where(gain > 0, trial, state.loss)
        return _State(point, value, state.damping * change, promise, state.step + 1)

    def unfinished(state: _State) -> Array:
        return (state.step < steps) & ~(
            state.promise < 10 * jnp.finfo(start.dtype).eps * state.loss
        )

    first = loss((start - mean) / sd)
    state = _State((start - mean) / sd, first, first / 100, first, jnp.int32(0))
    return mean + jax.lax.while_loop(unfinished, step, state).point * sd
