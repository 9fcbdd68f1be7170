"""Exact observations that repeat, or contradict, each other."""

import numpy as np

from gpbasis.core.component import replace
from gpbasis.core.precision import is_traced
from gpbasis.core.trees import same
from gpbasis.data.dataset import Dataset
from gpbasis.data.noise import known_to_be_zero
from gpbasis.operators.sites import per_row_values


def without_exact_repeats(dataset: Dataset) -> Dataset:
    """Use each exact observation once, and refuse two that contradict each other."""
    pending = [
        index
        for index, b in enumerate(dataset.blocks)
        if b.exact_rows and not is_traced(b.x, b.y, b.mask) and not per_row_values(b.op)
    ]
    used = list(dataset.used)
    while pending:
        op = dataset.blocks[pending[0]].op
        alike = [index for index in pending if same(op, dataset.blocks[index].op)]
        pending = [index for index in pending if index not in alike]
        for index, mask in zip(alike, _first_occurrences(dataset, alike), strict=True):
            used[index] = mask
    return replace(dataset, used=tuple(used))


def _first_occurrences(dataset: Dataset, indices: list[int]) -> list[np.ndarray]:
    blocks = [dataset.blocks[index] for index in indices]
    width = blocks[0]._width
    points = np.concatenate([block.x.reshape(len(block.x), -1) for block in blocks])
    places = np.c_[points.repeat(width, axis=0), np.tile(np.arange(width), len(points))]
    values = np.concatenate([b._as_rows(b.y) for b in blocks])
    used = np.concatenate([b._as_rows(b.mask) for b in blocks])
    exact = np.concatenate([b._as_rows(known_to_be_zero(b.noise, b.y.shape)) for b in blocks])
    origins = [
        (index, row) for index, b in zip(indices, blocks, strict=True) for row in range(len(b.y))
    ]

    for output, (y, flags) in enumerate(zip(values.T, (exact & used).T, strict=True)):
        rows = np.flatnonzero(flags)
        _, first, group = np.unique(places[rows], axis=0, return_index=True, return_inverse=True)
        originals = rows[first[group.ravel()]]
        rounding = 64 * np.finfo(dataset.dtype).eps * np.abs(y[rows]).max(initial=0)
        if (clashes := np.flatnonzero(np.abs(y[rows] - y[originals]) > rounding)).size:
            one, other = originals[clashes[0]], rows[clashes[0]]
            where = dataset.name_places([origins[one // width], origins[other // width]])
            raise ValueError(
                f"Exact observations contradict each other: {where} have the same x, but "
                f"y = {y[one]} and {y[other]}. Give them a noise above 0."
            )
        used[rows[rows != originals], output] = False
    return np.split(used, np.cumsum([len(block.y) * width for block in blocks])[:-1])
