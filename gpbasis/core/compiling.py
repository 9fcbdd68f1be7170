"""`jax.jit`, with the compiler options that suit gpbasis's programs."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state

P = ParamSpec("P")
T = TypeVar("T")

# XLA stops at 256 bits even on a CPU with 512, where kernels then take a fifth longer.
_FOR_SPEED = {"xla_cpu_prefer_vector_width": 512}
_FOR_ONE_SHORT_RUN = {"xla_backend_optimization_level": 0}

with eval_context():
    _OUTSIDE_TRANSFORMS = get_opaque_trace_state()


def is_transformed() -> bool:
    """Whether the caller runs under `jit`, `grad`, `vmap` or the like."""
    return get_opaque_trace_state() != _OUTSIDE_TRANSFORMS


def compiled(
    function: Callable[P, T], static_argnums: Any = (), *, optimized: bool = True
) -> Callable[P, T]:
    """`jax.jit`. Code that is not `optimized` compiles in half the time, and runs half as fast."""
    options = _FOR_SPEED if optimized else _FOR_ONE_SHORT_RUN
    outermost = jax.jit(function, static_argnums=static_argnums, compiler_options=options)
    # JAX refuses options on a jit inside another.
    nested = jax.jit(function, static_argnums=static_argnums)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (nested if is_transformed() else outermost)(*args, **kwargs)

    return call
