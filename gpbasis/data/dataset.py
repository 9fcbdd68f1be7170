"""Several `Obs` checked against each other, and stacked into the rows that a solver sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpbasis.core.component import Component, replace
from gpbasis.core.precision import is_traced, namespace, precision_of
from gpbasis.data.noise import known_to_be_zero, noise_variance, with_start
from gpbasis.data.observations import Obs

Data = Obs | Sequence[Obs]


class Rows(NamedTuple):
    """Every observation, one column for each output. `values` is 0 where not `observed`."""

    points: Float[Array, "n d"]
    values: Float[Array, "n q"]
    observed: Bool[Array, "n q"]


class Dataset(Component):
    """The user's blocks, and which of their entries a solver is to use."""

    blocks: tuple[Obs, ...]
    # The blocks' masks, stacked, less any repeats of exact observations.
    used: Any
    # The rows worth solving for when many are masked, or None for all.
    kept: Any
    is_single: bool = eqx.field(static=True)

    def __init__(self, data: Data) -> None:
        blocks = self.blocks_of(data)
        if len({(block.inputs, block.outputs) for block in blocks}) > 1:
            shapes = "; ".join(f"x {block.x.shape} with y {block.y.shape}" for block in blocks)
            raise ValueError(f"The blocks differ in their inputs or outputs: {shapes}.")
        self.blocks, self.is_single = tuple(blocks), isinstance(data, Obs)
        self.used, self.kept = self._stack([block.mask for block in blocks]), None
        if not is_traced(self.used):
            seen = self.used.any(axis=1)
            if not seen.any():
                raise ValueError("mask is False everywhere, so no rows are observed.")
            # Dropping rows changes shapes and so compiles again: it pays only if they are many.
            if 4 * np.count_nonzero(seen) < 3 * len(seen):
                self.kept = np.flatnonzero(seen).astype(np.int32)

    @staticmethod
    def blocks_of(data: Data) -> Sequence[Obs]:
        blocks = (data,) if isinstance(data, Obs) else data
        if not isinstance(blocks, Sequence) or not all(isinstance(b, Obs) for b in blocks):
            raise TypeError("data must be gb.Obs(x, y), or a list of those.")
        if not blocks:
            raise ValueError("data is an empty list: it has no rows.")
        return blocks

    @property
    def dtype(self) -> np.dtype:
        return precision_of(*self.blocks)

    @property
    def inputs(self) -> int:
        return self.blocks[0].inputs

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.blocks[0].outputs

    @property
    def size(self) -> int:
        """The number of rows in `rows()`."""
        return len(self.used if self.kept is None else self.kept)

    def as_given(self, per_block: Sequence[Any]) -> Any:
        """One thing for each block, alone if the user gave a lone `Obs`."""
        return per_block[0] if self.is_single else list(per_block)

    def _stack(self, per_block: Sequence[Any]) -> Any:
        return namespace(per_block).concatenate([a.reshape(len(a), -1) for a in per_block])

    def _keep(self, stacked: Any) -> Any:
        return stacked if self.kept is None else stacked[self.kept]

    def rows(self, *, with_repeats: bool = False) -> Rows:
        observed = self._stack([block.mask for block in self.blocks]) if with_repeats else self.used
        points = self._stack([block.points() for block in self.blocks]).astype(self.dtype)
        values = jnp.where(observed, self._stack([block.y for block in self.blocks]), 0)
        return Rows(*map(self._keep, (points, values.astype(self.dtype), observed)))

    def noise_variance(self) -> Float[Array, "n q"]:
        """The noise variance of each entry of `rows()`, once the noise is resolved."""
        parts = [noise_variance(block.noise, block.points(), block.mask) for block in self.blocks]
        return self._keep(self._stack(parts))

    def unstack(self, values: Float[Array, "n q"]) -> list[Array]:
        """Split what is shaped like `rows()` into arrays shaped like each y, NaN where unused."""
        if self.kept is not None:
            values = jnp.zeros(self.used.shape, values.dtype).at[self.kept].set(values)
        parts = jnp.split(jnp.where(self.used, values, jnp.nan), self._ends()[:-1])
        return [part.reshape(b.y.shape) for part, b in zip(parts, self.blocks, strict=True)]

    def with_noise_start(self, level: Float[Array, " q"]) -> Self:
        level = level.reshape(self.outputs)
        blocks = tuple(replace(b, noise=with_start(b.noise, level)) for b in self.blocks)
        return replace(self, blocks=blocks)

    def exact(self) -> np.ndarray:
        """Which stacked entries are known to have no noise."""
        return self._stack([known_to_be_zero(b.noise, b.y.shape) for b in self.blocks])

    def without_exact_repeats(self) -> Self:
        """Use each exact observation once, and refuse two that contradict each other."""
        if is_traced(self.used, [(b.x, b.y) for b in self.blocks]) or not self.exact().any():
            return self
        points = self._stack([block.x for block in self.blocks])
        values = self._stack([block.y for block in self.blocks])
        used = self.used.copy()
        for output, exact in enumerate((self.exact() & used).T):
            rows, y = np.flatnonzero(exact), values[:, output]
            _, first, group = np.unique(
                points[rows], axis=0, return_index=True, return_inverse=True
            )
            originals = rows[first[group.ravel()]]
            rounding = 8 * np.finfo(self.dtype).eps * np.abs(y[rows]).max(initial=0)
            if (clashes := np.flatnonzero(np.abs(y[rows] - y[originals]) > rounding)).size:
                one, other = originals[clashes[0]], rows[clashes[0]]
                raise ValueError(
                    f"Exact observations contradict each other: {self.name_rows([one, other])} "
                    f"have the same x, but y = {y[one]} and {y[other]}. Give them a noise above 0."
                )
            used[rows[rows != originals], output] = False
        return replace(self, used=used)

    def name_rows(self, stacked_rows: Sequence[Any]) -> str:
        if len(self.blocks) == 1:
            return f"row{'s' * (len(stacked_rows) > 1)} {' and '.join(map(str, stacked_rows))}"
        starts = np.concatenate([[0], self._ends()])
        blocks = np.searchsorted(starts, stacked_rows, side="right") - 1
        pairs = zip(stacked_rows, blocks, strict=True)
        return " and ".join(f"row {row - starts[block]} of block {block}" for row, block in pairs)

    def _ends(self) -> np.ndarray:
        return np.cumsum([len(block.y) for block in self.blocks])
