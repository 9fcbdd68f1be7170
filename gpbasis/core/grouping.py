"""A call that a CPU runs a few members at a time under `vmap`, so that each stays in cache.

`jax.custom_batching` would do, but that reverse mode cannot pass through it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")

# The numbers that one array of a group may hold.
_IN_CACHE = 2**17


def in_groups(function: Callable[[Any], T], argument: Any, size: int) -> T:
    """`function(argument)`, which closes over nothing traced, and whose arrays are of `size`."""
    if jax.default_backend() != "cpu":
        return function(argument)
    arrays, static = eqx.partition(argument, eqx.is_array)
    jaxpr, shapes = jax.make_jaxpr(lambda a: function(eqx.combine(a, static)), return_shape=True)(
        arrays
    )
    results = _primitive.bind(*jax.tree.leaves(arrays), jaxpr=jaxpr, group=_IN_CACHE // size or 1)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _call(*operands: Any, jaxpr: Any, group: int) -> list[Any]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    moving = [k for k, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    call = _with_some(primals, moving, parameters)
    return jax.jvp(call, ([primals[k] for k in moving],), ([tangents[k] for k in moving],))


def _batched(axis: Any, operands: Any, axes: Any, **parameters: Any) -> tuple[Any, list[Any]]:
    mapped = [k for k, place in enumerate(axes) if place is not None]
    if not mapped:
        results = _primitive.bind(*operands, **parameters)
        return results, [None] * len(results)
    # Groups of one size compile once. The last is filled up with repeats.
    groups = -(-axis.size // parameters["group"])
    size = -(-axis.size // max(groups, 1))
    index = jnp.arange(groups * size).reshape(groups, size) % max(axis.size, 1)
    members = [jnp.moveaxis(operands[k], axes[k], 0)[index] for k in mapped]
    results = jax.lax.map(jax.vmap(_with_some(operands, mapped, parameters)), members)
    return [r.reshape(index.size, *r.shape[2:])[: axis.size] for r in results], [0] * len(results)


def _with_some(operands: Any, places: list[int], parameters: dict) -> Callable[[list], list]:
    """The call as a function of the operands at these places."""

    def call(some: list[Any]) -> list[Any]:
        given = dict(zip(places, some, strict=True))
        return _call(*(given.get(k, a) for k, a in enumerate(operands)), **parameters)

    return call


_primitive = Primitive("gpbasis_in_groups")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, jaxpr, group: jaxpr.out_avals)
_primitive.def_impl(_call)
mlir.register_lowering(_primitive, mlir.lower_fun(_call))
ad.primitive_jvps[_primitive] = _jvp
batching.fancy_primitive_batchers[_primitive] = _batched
