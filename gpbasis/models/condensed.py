"""A linear model whose many rows are reduced, once, to a few with the same evidence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.core.compiling import compiled
from gpbasis.core.component import replace
from gpbasis.core.minimum import triangular_rows
from gpbasis.core.precision import is_traced, namespace
from gpbasis.core.streaming import map_leading
from gpbasis.core.streams import Chunk, Design, Stream
from gpbasis.core.trees import resolve, trains
from gpbasis.data.dataset import Dataset, Rows
from gpbasis.data.noise import scales_as_one
from gpbasis.data.observations import Obs
from gpbasis.models.base import Model, Problem
from gpbasis.models.linear import LinearModel, NoisyRows

# With fewer entries in the design, a pass over the rows costs little more than a step without.
_FEWEST_ENTRIES = 2**17


class _Reduced(NamedTuple):
    """One block's weighted rows, for each output."""

    triangle: Float[Array, "q k k"]
    rows: Float[Array, " q"]
    log_variance: Float[Array, " q"]
    # The noise of the block's first row, when the rows were weighted.
    variance: Float[Array, "width q"]


class _Condensed(LinearModel):
    """Its data are each block's first row, whose noise tells how all of the block's has grown."""

    blocks: tuple[_Reduced, ...] = ()

    def _noisy_rows(
        self, rows: Rows, output: Array, y: Array, variance: Array, noisy: Array
    ) -> NoisyRows:
        streams, count, log_variance = [], 0, 0
        ends = np.cumsum([len(block.variance) for block in self.blocks])
        for block, now in zip(self.blocks, jnp.split(variance, ends[:-1]), strict=True):
            growth = jnp.where(
                block.rows[output] > 0, now.sum() / block.variance[:, output].sum(), 1
            )
            columns = block.triangle[output].T * jax.lax.rsqrt(growth)
            size = len(columns) - 1
            streams.append(Stream(lambda c: Chunk(Design(c[:-1]), c[-1]), columns[None], size))
            count += block.rows[output]
            log_variance += block.log_variance[output] + block.rows[output] * jnp.log(growth)
        return NoisyRows(tuple(streams), count, log_variance)


def condensed(model: Model, dataset: Dataset) -> Problem:
    """A problem with the same parameters and objective, whose steps take no pass over the rows.

    There is one if the parameters only scale each block's noise, or shape the prior.
    """
    if type(model) is not LinearModel or model.basis._cells() is not None:
        return model, dataset
    size, blocks = model.basis._size(dataset.inputs), dataset.blocks
    if (
        dataset.size < max(_FEWEST_ENTRIES / size, 8 * size * len(blocks))
        or trains((model.basis, [b.op for b in blocks]))
        or any(b.exact_rows or not scales_as_one(b.noise, b.y.shape, b.components) for b in blocks)
    ):
        return model, dataset
    firsts = list(map(_first_row, blocks))
    if not all(b.y.size == 1 or (not is_traced(b.mask) and b.mask.all()) for b in firsts):
        return model, dataset
    nothing = (None,) * len(blocks)
    stubs = replace(dataset, blocks=tuple(firsts), used=nothing, kept=nothing)
    # Only the search sees these, and an optimum's derivative does not pass through a search.
    constants = jax.tree.map(_constant, (model, dataset, stubs))
    reduced = _reduce(*constants)
    return replace(_Condensed(model.basis, "flat"), **vars(model), blocks=reduced), stubs


def _constant(leaf: Any) -> Any:
    return jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf


def _first_row(block: Obs) -> Obs:
    """The first of the rows in which most is observed."""
    row = block.mask.reshape(len(block.y), -1).sum(axis=1).argmax()
    return block._map_rows(lambda array: namespace(array, row).asarray(array)[row][None])


@compiled
def _reduce(model: LinearModel, dataset: Dataset, stubs: Dataset) -> tuple[_Reduced, ...]:
    model, dataset, stubs = resolve((model, dataset, stubs), dataset.dtype)

    def of_block(index: int) -> _Reduced:
        rows = dataset.block(index).rows()

        def of_output(output: Array, *per_row: Array) -> tuple[Array, ...]:
            (stream,), count, log_variance = model._noisy_rows(rows, output, *per_row)
            return triangular_rows(stream), count, log_variance

        per_row = rows.values.T, dataset.block(index).noise_variance().T, rows.observed.T
        outputs = np.arange(rows.values.shape[1], dtype=np.int32)
        triangle, count, log_variance = map_leading(of_output, outputs, *per_row)
        return _Reduced(triangle, count, log_variance, stubs.block(index).noise_variance())

    return tuple(map(of_block, range(len(dataset.blocks))))
