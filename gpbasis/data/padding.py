"""Masked rows that bring data of many sizes to a few shapes, so that few programs compile."""

from typing import Any

import numpy as np

from gpbasis.core.component import replace
from gpbasis.core.precision import is_traced, namespace
from gpbasis.data.dataset import Dataset
from gpbasis.data.observations import Obs

# For each block: its number of points, and of the rows that are kept of them, or 0 for all.
Lengths = tuple[tuple[int, int], ...]

# Beyond this, copying the data costs more than sharing a program is likely to save.
_LONGEST_PADDED = 2**16


def least_lengths(dataset: Dataset) -> Lengths:
    """The least that `padded` takes. Spare entries of `kept` need a masked point to refer to."""
    pairs = zip(dataset.blocks, dataset.kept, strict=True)
    return tuple((len(b.y), 0) if kept is None else (len(b.y) + 1, len(kept)) for b, kept in pairs)


def shared_lengths(dataset: Dataset, *others: Any) -> Lengths | None:
    """Round lengths that data of about this size share. None if nothing is gained by them."""
    if is_traced(dataset, others) or max(len(b.y) for b in dataset.blocks) > _LONGEST_PADDED:
        return None

    def rounded(count: int, width: int) -> int:
        rows = count * width
        step = 32 if rows <= 128 else 16 if rows <= 512 else 1 << max(5, rows.bit_length() - 7)
        step = max(1, step // width)
        return -(-count // step) * step

    pairs = zip(dataset.blocks, least_lengths(dataset), strict=True)
    return tuple((rounded(points, b._width), rounded(kept, 1)) for b, (points, kept) in pairs)


def padded(dataset: Dataset, lengths: Lengths | None) -> Dataset:
    if lengths is None or any(block._learns_per_row for block in dataset.blocks):
        return dataset
    blocks, used, kept = [], [], []
    for block, flags, chosen, (points, rows) in zip(
        dataset.blocks, dataset.used, dataset.kept, lengths, strict=True
    ):
        size = points * block._width
        blocks.append(_padded_block(block, points))
        used.append(None if flags is None else _filled(flags, size, False))
        kept.append(None if chosen is None else _filled(chosen, rows, size - 1))
    return replace(dataset, blocks=tuple(blocks), used=tuple(used), kept=tuple(kept))


def _padded_block(block: Obs, points: int) -> Obs:
    size, exact = points * block._width, block.exact_rows
    if exact:
        # The count is static, and only an upper bound.
        everywhere = exact == len(block.y) * block._width
        exact = size if everywhere else min(size, 1 << (exact - 1).bit_length())
    return replace(block._map_rows(lambda array: _filled(array, points, 0)), exact_rows=exact)


def _filled(array: Any, length: int, fill: Any) -> Any:
    extra = np.full((length - len(array), *array.shape[1:]), fill, array.dtype)
    return namespace(array).concatenate([array, extra])
