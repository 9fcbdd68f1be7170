"""The one optimisation loop: a state that can be advanced, paused, batched and resumed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from gpbasis.core.compiling import compiled
from gpbasis.inference.lbfgs import LBFGS

# The loss is in nats and the coordinates have no units, so absolute tolerances suit any data.
_FLAT_SLOPE = 1e-4
_GENTLE_SLOPE = 0.05
_PATIENCE = 10


class Iterate(NamedTuple):
    z: Array
    loss: Array
    # The largest entry of the gradient.
    slope: Array


class Descent(NamedTuple):
    z: Array
    optimizer_state: Any
    key: PRNGKeyArray | None
    step: Array
    best: Iterate
    tolerance: Array
    patience: Array
    # The loss when it last fell by more than `tolerance`, and the step at which it did.
    milestone: Array
    milestone_step: Array
    finished: Array
    converged: Array
    history: Array

    @classmethod
    def at(
        cls,
        z: Array,
        optimizer: Any,
        key: PRNGKeyArray | None,
        capacity: int,
        tolerance: Any = 1e-4,
        patience: int = _PATIENCE,
    ) -> Self:
        infinity, zero, no = jnp.array(jnp.inf, z.dtype), jnp.int32(0), jnp.array(False)
        history = jnp.full(capacity, jnp.nan, z.dtype)
        best = Iterate(z, infinity, infinity)
        return cls(
            z,
            optimizer.init(z),
            key,
            zero,
            best,
            jnp.array(tolerance, z.dtype),
            jnp.int32(patience),
            infinity,
            zero,
            no,
            no,
            history,
        )


@functools.partial(compiled, static_argnums=3)
def advance(objective: Callable[..., Array], state: Descent, until: Any, optimizer: Any) -> Descent:
    """Step until the descent has finished or has taken `until` steps in all."""
    # Only the default optimiser backs away from a failure, and only its stalling proves a minimum.
    searches = optimizer is LBFGS
    # A minibatch's loss says little about one iterate, so such a descent runs its whole schedule.
    is_noisy = getattr(objective, "is_stochastic", False) and not searches

    def step(state: Descent) -> Descent:
        key = (
            jax.random.fold_in(state.key, state.step)
            if is_noisy and state.key is not None
            else None
        )
        loss, gradient = jax.value_and_grad(objective)(state.z, key)
        slope = jnp.max(jnp.abs(gradient), initial=0)
        finite = jnp.isfinite(loss) & jnp.isfinite(slope)
        improved = finite & (is_noisy | (loss <= state.best.loss))
        best: Any = optax.tree.where(improved, Iterate(state.z, loss, slope), state.best)

        gained = best.loss < state.milestone - state.tolerance
        stalled = ~gained & (state.step - state.milestone_step >= state.patience)
        failed = ~jnp.isfinite(best.loss) if searches else ~finite
        converged = ~failed & ((best.slope < _GENTLE_SLOPE) | (searches & stalled & finite))
        finished = failed | (best.slope < _FLAT_SLOPE) | (stalled & (converged | searches))
        history = state.history.at[state.step].set(best.loss if searches else loss)
        if is_noisy:
            finished = failed

        if searches:
            gradient = _rounded(gradient, getattr(objective, "gradient_bits", 23))
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            gradient,
            state.optimizer_state,
            state.z,
            value=loss,
            grad=gradient,
            value_fn=lambda z: objective(z.astype(state.z.dtype), key),
        )
        return Descent(
            z=jnp.asarray(optax.apply_updates(state.z, updates)),
            optimizer_state=optimizer_state,
            key=state.key,
            step=state.step + 1,
            best=best,
            tolerance=state.tolerance,
            patience=state.patience,
            milestone=jnp.where(gained, best.loss, state.milestone),
            milestone_step=jnp.where(gained, state.step, state.milestone_step),
            finished=finished,
            converged=converged,
            history=history,
        )

    state = jax.lax.while_loop(lambda s: ~s.finished & (s.step < until), step, state)
    return _judged_by_history(state) if is_noisy else state


def _rounded(gradient: Array, bits: int) -> Array:
    """Its last digits vary with units and devices, and would steer a chaotic descent apart."""
    grain = 2.0 ** -(bits + 10)
    return jax.lax.reduce_precision(grain * jnp.round(gradient / grain), 8, bits)


def _judged_by_history(state: Descent) -> Descent:
    """A noisy descent has converged if its last tenth is hardly below the tenth before."""
    age, window = state.step - 1 - jnp.arange(len(state.history)), jnp.maximum(state.step // 10, 1)
    last, before = ((age >= k * window) & (age < (k + 1) * window) for k in (0, 1))
    loss, earlier = (jnp.mean(state.history, where=part) for part in (last, before))
    slack = state.tolerance + 4 * jnp.sqrt(jnp.var(state.history, where=last) / window)
    converged = ~state.finished & (window >= _PATIENCE) & (earlier - loss < slack)
    best = state.best._replace(loss=jnp.where(jnp.isfinite(loss), loss, state.best.loss))
    return state._replace(converged=converged, best=best)


@functools.cache
def annealed_adam(steps: int, eps: float = 1e-8) -> Any:
    """For minibatches. One object for each length of schedule means one compilation."""
    return optax.adam(
        optax.warmup_cosine_decay_schedule(0.0, 0.03, steps // 50, max(steps, 1)), eps=eps
    )
