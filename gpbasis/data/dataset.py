"""Several `Obs` checked against each other, and stacked into the rows that a solver sees."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact

from gpbasis.core.component import Component, replace
from gpbasis.core.precision import is_traced, namespace, precision_of
from gpbasis.core.trees import resolve
from gpbasis.data.labels import Labels
from gpbasis.data.noise import noise_variance
from gpbasis.data.observations import Obs
from gpbasis.operators.algebra import Function
from gpbasis.operators.sites import Sites

Data = Obs | Sequence[Obs]


class Rows(NamedTuple):
    """Every observation, with one column for each output. `values` is 0 where not `observed`.

    `sites` holds one group for each block, or for each run of blocks of plain values.
    """

    sites: tuple[Sites, ...]
    values: Inexact[Array, "n q"]
    observed: Bool[Array, "n q"]

    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(len(group) * group.width for group in self.sites)]

    def split(self, stacked: Any) -> list[Any]:
        return [stacked[first:last] for first, last in itertools.pairwise(self.offsets())]

    def measure(self, function: Function) -> Array:
        """Every row's measurement of `function`, along a new last axis."""
        return jnp.concatenate([group.measure(function) for group in self.sites], axis=-1)


class Dataset(Component):
    """The user's blocks, and which of their entries a solver is to use."""

    blocks: tuple[Obs, ...]
    # For each block, its mask as rows less any repeats of exact observations, or None for its mask.
    used: tuple[Any, ...]
    # For each block, the rows worth solving for when many are masked, or None for all.
    kept: tuple[Any, ...]
    is_single: bool = eqx.field(static=True)

    def __init__(self, data: Data) -> None:
        blocks = self.blocks_of(data)
        if len({(block._inputs, block.outputs) for block in blocks}) > 1:
            shapes = "; ".join(f"x {block.x.shape} with y {block.y.shape}" for block in blocks)
            raise ValueError(f"The blocks differ in their inputs or outputs: {shapes}.")
        labels = (
            _first_labels(b.x_labels for b in blocks),
            _first_labels(b.y_labels for b in blocks),
        )
        self.blocks = tuple(block._in_order(*labels) for block in blocks)
        self.is_single = isinstance(data, Obs)
        self.used, self.kept = (None,) * len(blocks), tuple(map(_worth_keeping, blocks))
        masks = [block.mask for block in blocks]
        if not is_traced(masks) and not any(mask.any() for mask in masks):
            raise ValueError("mask is False everywhere, so no rows are observed.")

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
        return self.blocks[0]._inputs

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.blocks[0].outputs

    @property
    def x_labels(self) -> Labels:
        return _first_labels(block.x_labels for block in self.blocks)

    @property
    def y_labels(self) -> Labels:
        return _first_labels(block.y_labels for block in self.blocks)

    @property
    def order(self) -> int:
        return max((block.op.order for block in self.blocks if block.op is not None), default=0)

    @property
    def is_complex(self) -> bool:
        return any(block.y.dtype.kind == "c" for block in self.blocks)

    @property
    def size(self) -> int:
        """The number of rows in `rows()`."""
        return sum(self._sizes())

    def _sizes(self) -> list[int]:
        pairs = zip(self.blocks, self.kept, strict=True)
        return [len(b.y) * b._width if kept is None else len(kept) for b, kept in pairs]

    def _groups(self) -> list[list[int]]:
        runs = itertools.groupby(
            range(len(self.blocks)), lambda i: self.blocks[i].op is None or -i - 1
        )
        return [list(run) for _, run in runs]

    def exact_rows(self) -> list[int]:
        """For each group of `rows()`, how many rows at most are exact."""
        most = [min(b.exact_rows, size) for b, size in zip(self.blocks, self._sizes(), strict=True)]
        return [sum(most[i] for i in group) for group in self._groups()]

    def check_seconds(self, queries: Any, columns: Iterable[int]) -> None:
        """Refuse numbers that stand in for dates, in queries or data, but cannot be seconds."""
        block = self.blocks[0]
        if is_traced(queries, block) or not len(queries) or block._sites().kind != "point":
            return
        for column in columns:
            own, asked = block._observed_rows()._sites().x[:, column], queries[:, column]
            small, large = sorted(np.abs(a).max() for a in (own, asked))
            if large > 1e3 * small and np.abs(asked - own.mean()).min() > 2 * np.ptp(own) > 0:
                raise ValueError(
                    f"Column {column} of x has dates in only one of the data and the query. A date "
                    f"counts as seconds since 1970, which compares {own[0]:g} with {asked[0]:g}."
                )

    def block(self, index: int) -> Self:
        """One block, as data of its own."""
        return replace(self, **{n: (getattr(self, n)[index],) for n in ("blocks", "used", "kept")})

    def in_order(self, labels: Labels) -> Self:
        """The data with their named columns in this order."""
        if labels.order_in(self.x_labels) is None:
            return self
        return replace(self, blocks=tuple(b._in_order(labels, Labels()) for b in self.blocks))

    def without_constant_outputs(self, sample: "Dataset") -> Self:
        """Leave out outputs that never vary in `sample`, if another does. Their evidence has no
        maximum, and would drag the parameters that all outputs share."""
        if not self.outputs or is_traced([(b.y, b.mask) for b in sample.blocks]):
            return self
        # Under an operator, a constant shows as rows of zeros.
        values = [np.ma.array(b._as_rows(b.y), mask=~b._as_rows(b.mask)) for b in sample.blocks]
        plain = [y for b, y in zip(self.blocks, values, strict=True) if b.op is None]
        parts = [y for b, y in zip(self.blocks, values, strict=True) if b.op is not None]
        parts += [np.ma.concatenate(plain) - np.ma.concatenate(plain).max(axis=0)] if plain else []
        varies = np.ma.concatenate(parts).filled(0).any(axis=0)
        if varies.all() or not varies.any():
            return self
        return replace(self, used=tuple(used & varies[None] for used in self._used()))

    def thinned(self, most: int) -> Self:
        """About `most` of the observed rows, spread over every block."""

        def thin(block: Obs) -> np.ndarray:
            rows = np.arange(len(block.y) * block._width)
            if not is_traced(block.mask) and block.mask.any():
                rows = np.flatnonzero(block._as_rows(block.mask).any(axis=1))
            count = min(len(rows), max(16, most * len(rows) // self.size))
            # A regular stride could fall in step with a grid or a cycle.
            return np.sort(np.random.default_rng(0).choice(rows, count, replace=False)).astype(
                np.int32
            )

        return self if self.size <= most else replace(self, kept=tuple(map(thin, self.blocks)))

    def observed_count(self) -> Any:
        """How many entries of `rows()` count."""
        return self._stack(self._used()).sum()

    def with_parameters_of(self, other: "Dataset") -> Self:
        pairs = zip(self.blocks, other.blocks, strict=True)
        return replace(self, blocks=tuple(own._with_parameters_of(found) for own, found in pairs))

    def as_given(self, per_block: Sequence[Any]) -> Any:
        """One thing for each block, alone if the user gave a lone `Obs`."""
        return per_block[0] if self.is_single else list(per_block)

    def _used(self) -> list[Any]:
        pairs = zip(self.blocks, self.used, strict=True)
        return [block._as_rows(block.mask) if used is None else used for block, used in pairs]

    def _stack(self, per_block: Sequence[Any]) -> Any:
        pairs = zip(per_block, self.kept, strict=True)
        return namespace(per_block, self.kept).concatenate(
            [a if k is None else a[k] for a, k in pairs]
        )

    def stack(self, like_y: Sequence[Any]) -> Any:
        """Arrays shaped like each block's y, in the shape of `rows().values`."""
        return self._stack([b._as_rows(a) for b, a in zip(self.blocks, like_y, strict=True)])

    def rows(self, *, with_repeats: bool = False) -> Rows:
        masks = [block.mask for block in self.blocks]
        observed = self.stack(masks) if with_repeats else self._stack(self._used())
        dtype = jnp.result_type(self.dtype, 1j) if self.is_complex else self.dtype
        values = jnp.where(observed, self.stack([block.y for block in self.blocks]), 0)
        sites = [resolve(block._clean_sites(), self.dtype) for block in self.blocks]
        sites = [
            s if kept is None else s.rows(kept) for s, kept in zip(sites, self.kept, strict=True)
        ]
        groups = (
            replace(sites[group[0]], x=jnp.concatenate([sites[i].x for i in group]))
            for group in self._groups()
        )
        return Rows(tuple(groups), values.astype(dtype), jnp.asarray(observed))

    def noise_variance(self) -> Float[Array, "n q"]:
        """The noise variance of each entry of `rows()`, once the noise is resolved."""
        return self.stack(
            [noise_variance(b.noise, b._clean_sites().x, b.mask) for b in self.blocks]
        )

    def unstack(self, values: Inexact[Array, "n q"]) -> list[Array]:
        """Split what is shaped like `rows()` into arrays shaped like each y, NaN where unused."""
        parts = jnp.split(values, np.cumsum(self._sizes())[:-1])

        def restore(block: Obs, part: Array, used: Array, kept: Any) -> Array:
            if kept is not None:
                part = jnp.zeros(used.shape, part.dtype).at[kept].set(part)
            return block._like_y(jnp.where(used, part, jnp.nan))

        return list(map(restore, self.blocks, parts, self._used(), self.kept))

    def name_rows(self, stacked_rows: Sequence[int]) -> str:
        """The user's rows behind some rows of `rows()`."""
        starts, places = np.cumsum([0, *self._sizes()]), []
        for row in stacked_rows:
            index = int(np.searchsorted(starts, row, side="right")) - 1
            within, kept = row - starts[index], self.kept[index]
            places.append(
                (
                    index,
                    (within if kept is None else kept[within]) // self.blocks[index]._width,
                )
            )
        return self.name_places(places)

    def name_places(self, places: list[tuple[int, Any]]) -> str:
        """Rows given as pairs of a block and a row of it."""
        if len(self.blocks) == 1:
            return f"row{'s' * (len(places) > 1)} {' and '.join(str(row) for _, row in places)}"
        return " and ".join(f"row {row} of block {index}" for index, row in places)


def _first_labels(labels: Iterable[Labels]) -> Labels:
    return max(labels, key=lambda some: (bool(some.names), bool(some.dates)))


def _worth_keeping(block: Obs) -> np.ndarray | None:
    if is_traced(block.mask) or block.mask.all():
        return None
    seen = block._as_rows(block.mask).any(axis=1)
    # Dropping rows changes shapes and so compiles again: it pays only if they are many.
    if 4 * np.count_nonzero(seen) >= 3 * len(seen):
        return None
    return (np.flatnonzero(seen) if seen.any() else np.zeros(1)).astype(np.int32)
