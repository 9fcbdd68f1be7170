"""optax's L-BFGS direction, with a line search that takes one evaluation for each update.

optax's own line searches call the objective themselves, so it would be compiled several times.
Here a trial point is simply the next iterate, which the update after it accepts or moves.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array

# No coordinate moves further in one step, so a step cannot jump onto a distant plateau.
_LONGEST_STEP = 2.0

_PAIRS = 30
_curvature = optax.scale_by_lbfgs(memory_size=_PAIRS)


class _State(NamedTuple):
    # Holds the last accepted point and its gradient.
    memory: Any
    value: Array
    direction: Array
    length: Array
    overshot: Array
    # The best trial so far on this line, to return to if a longer step does worse.
    good_length: Array
    good_value: Array


def _init(params: Any) -> _State:
    zero = jnp.zeros((), params.dtype)
    return _new_line(_curvature.init(params), zero + jnp.inf, 0 * params)


def _new_line(memory: Any, value: Array, direction: Array) -> _State:
    length = jnp.minimum(1, _longest(direction))
    return _State(memory, value, direction, length, jnp.array(False), 0 * length, value)


def _longest(direction: Array) -> Array:
    return _LONGEST_STEP / jnp.max(jnp.abs(direction), initial=1e-30)


def _update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, _State]:
    gradient, value, length = updates, extra["value"], state.length
    slope = state.memory.updates @ state.direction
    finite = jnp.isfinite(value) & jnp.all(jnp.isfinite(gradient))
    decreased = finite & (value <= state.value + 1e-4 * length * slope)
    decreased &= state.overshot | (value <= state.good_value)
    still_steep = gradient @ state.direction < 0.9 * slope
    extend = decreased & still_steep & ~state.overshot & (length < _longest(state.direction))

    parabola = -slope * length / (2 * (value - state.value - slope * length))
    # Two digits suffice, and keep the loss's rounding errors out of the step.
    parabola = jnp.round(jnp.clip(jnp.nan_to_num(parabola), 0.1, 0.5), 2)
    shorter = length * jnp.where(finite, parabola, 0.2)
    longer = jnp.minimum(4 * length, _longest(state.direction))
    shorter = jnp.where(state.overshot | (state.good_length == 0), shorter, state.good_length)
    retry = optax.tree.where(
        extend,
        state._replace(length=longer, good_length=length, good_value=value),
        state._replace(length=shorter, overshot=jnp.array(True)),
    )

    # A pair of negative curvature would turn the direction uphill, so the last one stands in.
    memory, last = state.memory, (state.memory.count - 2) % _PAIRS
    convex = (params - memory.params) @ (gradient - memory.updates) > 0
    repeated = memory._replace(
        params=params - memory.diff_params_memory[last],
        updates=gradient - memory.diff_updates_memory[last],
    )
    memory = optax.tree.where(convex, memory, repeated)
    uphill, memory = _curvature.update(gradient, memory, params)
    moved = _new_line(memory, value, -jnp.asarray(uphill))

    following: Any = optax.tree.where(decreased & ~extend, moved, retry)
    return following.memory.params + following.length * following.direction - params, following


LBFGS = optax.GradientTransformationExtraArgs(_init, _update)
