"""Masked rows that bring data of many sizes to a few shapes, so that few programs compile."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpbasis.core.component import replace
from gpbasis.core.precision import is_traced, namespace
from gpbasis.data.dataset import Dataset
from gpbasis.data.labels import Labels
from gpbasis.data.observations import Obs

# For each block: its number of points, and of the rows that are kept of them, or 0 for all.
Lengths = tuple[tuple[int, int], ...]
# The same, with the rows that each point gives.
Layout = tuple[tuple[int, int, int], ...]

# Beyond this, copying the data costs more than sharing a program is likely to save.
_LONGEST_PADDED = 2**16


def layout_of(dataset: Dataset) -> Layout:
    pairs = zip(dataset.blocks, dataset.kept, strict=True)
    return tuple((len(b.y), 0 if kept is None else len(kept), b._width) for b, kept in pairs)


def common_lengths(layouts: Sequence[Layout]) -> Lengths:
    """The least lengths that hold each of these layouts."""
    lengths = []
    for block in zip(*layouts, strict=True):
        longest = max(points for points, _, _ in block)
        rows = max(kept or points * width for points, kept, width in block)
        # Spare entries of `kept` need a masked point to refer to.
        lengths.append((longest + 1, rows) if any(kept for _, kept, _ in block) else (longest, 0))
    return tuple(lengths)


def shared_lengths(dataset: Dataset, *others: Any) -> Lengths | None:
    """Round lengths that data of about this size share. None if nothing is gained by them."""
    if is_traced(dataset, others) or max(len(b.y) for b in dataset.blocks) > _LONGEST_PADDED:
        return None

    def rounded(count: int, width: int) -> int:
        rows = count * width
        step = 32 if rows <= 128 else 16 if rows <= 512 else 1 << max(5, rows.bit_length() - 7)
        step = max(1, step // width)
        return -(-count // step) * step

    pairs = zip(dataset.blocks, common_lengths([layout_of(dataset)]), strict=True)
    return tuple((rounded(points, b._width), rounded(kept, 1)) for b, (points, kept) in pairs)


def unpadded(dataset: Dataset, lengths: Any) -> Dataset:
    blocks, used, kept = [], [], []
    for block, flags, chosen, (points, rows) in zip(
        dataset.blocks, dataset.used, dataset.kept, lengths, strict=True
    ):
        block = block._map_rows(lambda array, points=points: array[:points])
        blocks.append(block._with_noise(block.noise))
        used.append(None if flags is None else flags[: points * block._width])
        kept.append(chosen[:rows] if rows else None)
    return replace(dataset, blocks=tuple(blocks), used=tuple(used), kept=tuple(kept))


def padded(dataset: Dataset, lengths: Lengths | None) -> Dataset:
    if lengths is None or any(block._learns_per_row for block in dataset.blocks):
        return dataset
    blocks, used, kept = [], [], []
    for block, flags, chosen, (points, rows) in zip(
        dataset.blocks, dataset.used, dataset.kept, lengths, strict=True
    ):
        size = points * block._width
        if rows and chosen is None:
            chosen = np.arange(len(block.y) * block._width, dtype=np.int32)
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
    block = block._map_rows(lambda array: _filled(array, points, 0))
    # Names are static too, and new ones would compile again.
    return replace(block, exact_rows=exact, x_labels=Labels(), y_labels=Labels())


def _filled(array: Any, length: int, fill: Any) -> Any:
    if len(array) == length:
        return array
    extra = np.full((length - len(array), *array.shape[1:]), fill, array.dtype)
    return namespace(array).concatenate([array, extra])
