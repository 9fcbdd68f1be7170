"""Data whose rows may be spread over several processes, and a sample that stands for them all."""

import hashlib
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from gpbasis.core.component import replace
from gpbasis.core.precision import to_host
from gpbasis.data.dataset import Dataset
from gpbasis.data.observations import Obs
from gpbasis.data.repeats import without_exact_repeats

# Starts and pilot fits gain nothing from more points than this.
SAMPLE_SIZE = 2**16


class SpreadRows(NamedTuple):
    """This process's share of some data. `is_shared` says whether others hold further rows."""

    dataset: Dataset
    is_shared: bool = False

    @classmethod
    def across_processes(cls, dataset: Dataset) -> Self:
        """Processes that pass the very same data mean one copy of them."""
        if jax.process_count() == 1:
            return cls(dataset)
        multihost_utils.assert_equal(
            _digest(
                [np.array([b._inputs, *b.y.shape[1:], b.dtype.itemsize]) for b in dataset.blocks]
            ),
            "Every process must pass the same blocks, with the same columns and precision.",
        )
        digests = multihost_utils.process_allgather(_digest(jax.tree.leaves(dataset)))
        return cls(dataset, bool(np.any(digests != digests[:1])))

    def gather(self, values: Any) -> Any:
        """The values of each process that holds rows, along a new leading axis."""
        if not self.is_shared:
            return np.asarray(values)[None]
        return to_host(multihost_utils.process_allgather(np.asarray(values)))

    def observed_count(self) -> int:
        return int(self.gather(self.dataset.observed_count()).sum())

    def sample(self) -> Dataset:
        """The same data in every process, however the rows are spread: all of them if they are few,
        and else random ones with the range of x and the average of y of the whole."""
        seen = [block._observed_points() for block in self.dataset.blocks]
        total = self.gather(sum(map(len, seen))).sum()
        if total <= SAMPLE_SIZE and not self.is_shared:
            return self.dataset
        share = min(1, SAMPLE_SIZE / total)
        blocks = [
            self._sampled(b, rows, share) for b, rows in zip(self.dataset.blocks, seen, strict=True)
        ]
        if share < 1 and any(block.op is None for block in blocks):
            sums, counts = (self.gather(part).sum(axis=0) for part in _totals(self.dataset.blocks))
            own_sums, own_counts = _totals(blocks)
            shift = sums / np.maximum(counts, 1) - own_sums / np.maximum(own_counts, 1)
            blocks = [b if b.op else replace(b, y=(b.y + shift).astype(b.y.dtype)) for b in blocks]
        return without_exact_repeats(Dataset(self.dataset.as_given(blocks)))

    def _sampled(self, block: Obs, seen: np.ndarray, share: float) -> Obs:
        ends = np.cumsum(self.gather(len(seen)))
        first = ends[jax.process_index() if self.is_shared else 0] - len(seen)
        count = min(ends[-1], max(256, round(share * ends[-1])))
        points = block.x.reshape(len(block.x), -1)
        lows, places = _extremes(points if len(seen) == len(points) else points[seen])
        lows, places = self.gather(lows), self.gather(first + places)
        extremes = np.take_along_axis(places, lows.argmin(axis=0)[None], axis=0)
        ranks = np.union1d(
            np.random.default_rng(0).choice(ends[-1], count, replace=False), extremes
        )
        own, owners = (
            seen[np.clip(ranks - first, 0, len(seen) - 1)],
            ends.searchsorted(ranks, "right"),
        )
        block = block._map_rows(lambda a: self.gather(a[own])[owners, np.arange(len(ranks))])
        return block._with_noise(block.noise)


def _extremes(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's least value and then its negated greatest, and the first rows with them."""
    low, high = points.min(axis=0), points.max(axis=0)
    # An argmin down the columns would copy them, and take several times as long.
    rows = [(points == end).argmax(axis=0) for end in (low, high)]
    return np.r_[low, -high], np.concatenate(rows)


def _totals(blocks: Any) -> tuple[Any, Any]:
    """The sum and number of the observed values of the function itself."""
    plain = [block for block in blocks if block.op is None]
    sums = (np.sum(b.y, axis=0, where=b.mask, dtype=np.result_type(b.y, float)) for b in plain)
    return sum(sums), sum(block.mask.sum(axis=0) for block in plain)


def _digest(arrays: list[Any]) -> np.ndarray:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    return np.frombuffer(digest.digest(), np.uint8)
