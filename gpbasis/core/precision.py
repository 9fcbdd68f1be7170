"""The public boundary, where the data's precision takes over from JAX's x64 flag."""

import functools
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from gpbasis.core.compiling import is_transformed
from gpbasis.core.component import Module
from gpbasis.core.memory import shed_compiled_code

P = ParamSpec("P")
T = TypeVar("T")

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")

# JAX traces a derivative rule on demand, which can be after the boundary has been left.
exact_products = functools.partial(jax.default_matmul_precision, "highest")

# A call that is quicker than this has compiled nothing of any size.
_SECONDS_TO_COMPILE = 0.25

_NEEDS_FLAG = (
    "float64 data cannot pass through jit, grad or vmap while JAX's x64 flag is off. Call "
    'jax.config.update("jax_enable_x64", True) at start-up, or give both x and y as float32.'
)


class Resident(Module):
    """Arrays that stay on the device when a result crosses the boundary."""

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling a JAX array rounds it to float32 while the x64 flag is off.
        return to_host(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        with jax.enable_x64(True):
            vars(self).update(jax.device_put(state))


def is_traced(*trees: Any) -> bool:
    return is_transformed() and any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """NumPy for concrete values, since each eager JAX operation compiles and may round."""
    return jnp if is_traced(*trees) else np


def x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(FLOAT64) == FLOAT64


def precision_of(*arrays: Any) -> np.dtype:
    """float32 if no array holds more than that, else float64."""
    return FLOAT32 if all(array.dtype.char in "fF" for array in arrays) else FLOAT64


def to_host(tree: T) -> T:
    """Turn concrete JAX arrays into NumPy's, which keep float64 whatever the flag says."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic | Tracer) or not isinstance(leaf, jax.Array):
            return leaf
        # A random key's type is none of NumPy's.
        return np.asarray(leaf).copy()[()] if isinstance(leaf.dtype, np.dtype) else leaf

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, Resident))


def boundary(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` in the `dtype` of its first argument, and hand back NumPy arrays."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        began = time.perf_counter()
        result = in_precision(*args, **kwargs)
        if time.perf_counter() - began > _SECONDS_TO_COMPILE and not is_traced(result):
            shed_compiled_code()
        return result

    def in_precision(*args: P.args, **kwargs: P.kwargs) -> T:
        subject: Any = args[0]
        if subject.dtype == FLOAT32:
            with exact_products():
                return to_host(function(*args, **kwargs))
        if x64_enabled():
            return to_host(function(*args, **kwargs))
        if is_traced(args, kwargs):
            raise TypeError(_NEEDS_FLAG)
        with jax.enable_x64(True):
            result = function(*args, **kwargs)
            # A closure can bring in a transform that the arguments do not show.
            if is_traced(result):
                raise TypeError(_NEEDS_FLAG)
            return to_host(result)

    return wrapper
