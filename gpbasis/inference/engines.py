"""Where a fit's objective is evaluated: on one device, or with its rows split over a mesh."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from gpbasis.core import collectives
from gpbasis.core.component import replace
from gpbasis.core.precision import to_host
from gpbasis.data.dataset import Dataset
from gpbasis.data.observations import Obs
from gpbasis.data.spread_rows import SpreadRows
from gpbasis.inference.descent import Descent, advance
from gpbasis.inference.objective import Objective
from gpbasis.inference.search import solve_at
from gpbasis.models.solution import Solution


def as_line(mesh: Any, axis: str) -> Mesh:
    """The mesh's devices along one axis, with those of each process together."""
    if not isinstance(mesh, Mesh):
        raise TypeError(
            'mesh must be like jax.make_mesh((jax.device_count(),), ("devices",)), '
            f"but is {mesh!r:.100}."
        )
    return Mesh(np.array(sorted(mesh.devices.flat, key=lambda d: d.process_index)), (axis,))


class OneDevice:
    # Whether other processes take each step too, so that all must pause after the same ones.
    in_lockstep = False

    def __init__(self, objective: Any) -> None:
        self._objective = jax.device_put(objective)

    def solve(self, z: Any) -> tuple[Array, Solution]:
        return solve_at(self._objective, z)

    def advance(self, descent: Descent, until: Any, optimizer: Any) -> Descent:
        return advance(self._objective, descent, until, optimizer)


class SplitRows(OneDevice):
    def __init__(self, objective: Objective, mesh: Mesh, is_shared: bool) -> None:
        self._mesh, self.in_lockstep = as_line(mesh, collectives.ROWS), mesh.is_multi_process
        dataset, per_row = _own_rows(SpreadRows(objective.dataset, is_shared), self._mesh)
        leaves, structure = jax.tree.flatten(replace(objective, dataset=dataset))
        axes = [(collectives.ROWS,) * any(leaf is array for array in per_row) for leaf in leaves]
        self._specs = tuple(PartitionSpec(*axis) for axis in axes)
        shardings = (NamedSharding(self._mesh, spec) for spec in self._specs)
        placed = map(jax.make_array_from_process_local_data, shardings, map(np.asarray, leaves))
        self._objective = structure.unflatten(placed)

    def solve(self, z: Any) -> tuple[Array, Solution]:
        # Each process goes on with a copy of its own.
        with jax.set_mesh(self._mesh):
            found = on_shards(solve_at, self._mesh, self._specs, (), self._objective, z)
        return jax.device_put(jax.device_get(found))

    def advance(self, descent: Descent, until: Any, optimizer: Any) -> Descent:
        arguments = self._mesh, self._specs, (optimizer,), self._objective, descent, until
        with jax.set_mesh(self._mesh):
            return to_host(on_shards(_advance_together, *arguments))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def on_shards(
    function: Any, mesh: Mesh, specs: tuple, static: tuple, objective: Objective, *shared: Any
) -> Any:
    leaves, structure = jax.tree.flatten(objective)

    def local(leaves: tuple, shared: tuple) -> Any:
        return function(structure.unflatten(leaves), *shared, *static)

    whole = PartitionSpec()
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(specs, whole), out_specs=whole, check_vma=False
    )
    return mapped(tuple(leaves), shared)


class _Averaged(eqx.Module):
    """A device differentiates through its own rows only, counted once for every device. Averaging
    z, which changes nothing, makes the gradient the average of theirs: the whole one."""

    objective: Objective

    @property
    def is_stochastic(self) -> bool:
        return self.objective.is_stochastic

    @property
    def gradient_bits(self) -> int:
        return self.objective.gradient_bits

    def __call__(self, z: Array, key: Any) -> Array:
        return self.objective(collectives.averaged(z), key)


def _advance_together(
    objective: Objective, descent: Descent, until: Any, optimizer: Any
) -> Descent:
    return advance(_Averaged(objective), descent, until, optimizer)


def _own_rows(rows: SpreadRows, mesh: Mesh) -> tuple[Dataset, list[Any]]:
    """The observed rows that this process's devices take, equally many each, and their arrays."""
    local = len(mesh.local_devices)
    processes, per_row = [device.process_index for device in mesh.devices.flat], []

    def share(block: Obs, used: Any) -> tuple[Obs, Any]:
        seen = block._observed_points()
        if rows.is_shared:
            each = int(rows.gather(-(-len(seen) // local)).max())
        else:
            each = -(-len(seen) // mesh.size)
            seen = seen[processes.index(jax.process_index()) * each :][: local * each]
        # Spare places repeat a real point, at which the model is sure to be defined.
        index = np.append(seen, np.full(local * each - len(seen), block._observed_points()[0]))
        is_real = np.arange(len(index)) < len(seen)
        used = np.reshape(used, (len(block.y), block._width, -1))[index] & is_real[:, None, None]
        block = block._map_rows(lambda array: array[index])
        block.mask[~is_real] = False
        block._map_rows(per_row.append)
        per_row.append(used.reshape(len(index) * block._width, -1))
        return replace(block, exact_rows=int(rows.gather(block.exact_rows).max())), per_row[-1]

    blocks, used = zip(*map(share, rows.dataset.blocks, rows.dataset._used()), strict=True)
    return replace(rows.dataset, blocks=blocks, used=used, kept=(None,) * len(blocks)), per_row
