"""Running one function for each member of a stack: in turn on a CPU, and all at once elsewhere."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gpbasis.core.compiling import compiled
from gpbasis.core.component import take

AXIS = "gpbasis_members"


def runs_in_turn() -> bool:
    return jax.default_backend() == "cpu"


class Mapper(NamedTuple):
    """Compiles a function once for `width` members, and runs it for any number up to that."""

    width: int
    in_turn: bool
    mesh: Mesh | None = None

    @classmethod
    def for_rows(cls, rows: int, mesh: Mesh | None = None) -> "Mapper":
        in_turn = runs_in_turn()
        # A CPU's stacks are kept to about a second's work, and a GPU's to 2²⁵ entries of K.
        bits = (
            min(6, 20 - 2 * (rows - 1).bit_length())
            if in_turn
            else min(14, 25 - 2 * (rows - 1).bit_length())
        )
        return cls((1 << max(bits, 0)) * (1 if mesh is None else mesh.size), in_turn, mesh)

    def narrowed(self, count: int) -> "Mapper":
        """A mapper for so few members. It differs only where idle places cost as much as others."""
        width, devices = self.width, 1 if self.mesh is None else self.mesh.size
        while not self.in_turn and width >= 8 * max(count, 16 * devices):
            width //= 8
        return self._replace(width=width)

    def __call__(self, function: Any, stacked: Any, shared: tuple = (), static: tuple = ()) -> Any:
        """`function(member, *shared, *static)` for each member, stacked on the host."""
        count, devices = (
            len(jax.tree.leaves(stacked)[0]),
            1 if self.mesh is None else self.mesh.size,
        )
        # Members are dealt to the devices like cards, so that each has as many.
        member = np.arange(self.width).reshape(-1, devices).T.ravel()
        inputs = take(stacked, np.where(member < count, member, 0)), member < count
        if self.mesh is not None:
            sharding = NamedSharding(self.mesh, PartitionSpec(AXIS))
            inputs = jax.tree.map(
                lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), inputs
            )
        with jax.set_mesh(self.mesh):
            results = _mapped(function, static, self.in_turn, self.mesh, inputs, shared)
        return take(jax.device_get(results), np.argsort(member)[:count])


@functools.partial(compiled, static_argnums=(0, 1, 2, 3))
def _mapped(
    function: Any,
    static: tuple,
    in_turn: bool,
    mesh: Mesh | None,
    inputs: tuple[Any, Any],
    shared: tuple,
) -> Any:
    def on_device(stacked: Any, active: Any, shared: tuple) -> Any:
        one = jax.jit(lambda member: function(member, *shared, *static))
        if not in_turn:
            return jax.vmap(one)(stacked)

        def visit(index: Any, results: Any) -> Any:
            found = one(take(stacked, index))
            return jax.tree.map(lambda all, own: all.at[index].set(own), results, found)

        shapes = jax.eval_shape(one, take(stacked, 0))
        blank = jax.tree.map(lambda s: jnp.zeros((len(active), *s.shape), s.dtype), shapes)
        return jax.lax.fori_loop(0, jnp.sum(active), visit, blank)

    if mesh is None:
        return on_device(*inputs, shared)
    split, whole = PartitionSpec(AXIS), PartitionSpec()
    results = jax.shard_map(
        on_device, mesh=mesh, in_specs=(split, split, whole), out_specs=split, check_vma=False
    )(*inputs, shared)
    return jax.lax.with_sharding_constraint(results, NamedSharding(mesh, whole))
