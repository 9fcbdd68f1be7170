"""The data sets of a batch, in whatever form they come, and their order of work."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gpbasis.core.arrays import as_real
from gpbasis.data.dataset import Dataset
from gpbasis.data.observations import Obs
from gpbasis.data.padding import Lengths, common_lengths, layout_of

# A bucket may do this many times the work that its members would need unpadded. A narrower one
# would save less than its compilation costs, in all but the largest batches.
_MOST_WASTE = 2.5


class _Stacked(Sequence):
    """Arrays whose first axis is the member. Each `Obs` is made only when it is needed."""

    def __init__(self, x: Any, y: Any, noise: Any = None, mask: Any = None, op: Any = None) -> None:
        x, y = (a if isinstance(a, np.ndarray) else as_real(a, n) for a, n in ((x, "x"), (y, "y")))
        if y.ndim < 2 or not (x.shape[:2] == y.shape[:2] or x.shape[:1] == y.shape[1:2]):
            raise ValueError(
                "Stacked data need y of (members, n), and x of (members, n) or (members, n, d), "
                f"or one x of n rows for all. Their shapes are {x.shape} and {y.shape}."
            )
        self._own: dict[str, Any] = {"y": y}
        self._shared: dict[str, Any] = {"op": op}
        (self._own if x.shape[:2] == y.shape[:2] else self._shared)["x"] = x
        for name, value in {"noise": noise, "mask": mask}.items():
            self._add(name, value)

    def _add(self, name: str, value: Any) -> None:
        """A noise or mask is each member's own if its first axis counts the members."""
        if not hasattr(value, "__len__"):
            self._shared[name] = value
            return
        array, (count, rows) = np.asanyarray(value), self._own["y"].shape[:2]
        if array.shape == (count,) == (rows,):
            raise ValueError(
                f"{name} could be one for each member or one for each row. Give it the shape "
                f"({count}, 1) or (1, {count})."
            )
        if array.shape[:1] == (count,):
            self._own[name] = array
        else:
            self._shared[name] = array[0] if array.ndim > 1 and len(array) == 1 else array

    def __len__(self) -> int:
        return len(self._own["y"])

    def __getitem__(self, index: Any) -> Any:
        return Obs(**self._shared, **{name: array[index] for name, array in self._own.items()})


class _Mapped(Sequence):
    """An `Obs` whose every array has a leading axis, as `jax.vmap` makes it."""

    def __init__(self, stacked: Obs) -> None:
        self._stacked = jax.tree.map(np.asarray, stacked)

    def __len__(self) -> int:
        return len(self._stacked.y)

    def __getitem__(self, index: Any) -> Any:
        one = jax.tree.map(lambda array: array[index], self._stacked)
        return Obs(one.x, one.y, op=one.op, noise=one.noise, mask=one.mask)


def as_members(datasets: Any) -> Sequence:
    if isinstance(datasets, Obs):
        if datasets.x.shape[:2] != datasets.y.shape[:2] or datasets.y.ndim < 2:
            raise TypeError("datasets is one data set. Pass a list of them, or use gb.fit.")
        return _Mapped(datasets)
    if isinstance(datasets, Mapping):
        if not {"x", "y"} <= set(datasets) <= {"x", "y", "noise", "mask", "op"}:
            raise TypeError(
                "A dict of stacked arrays has the keys x and y, and perhaps noise, mask and op. "
                "For a dict of data sets, pass its values."
            )
        return _Stacked(**datasets)
    if isinstance(datasets, tuple) and len(datasets) == 2 and hasattr(datasets[1], "shape"):
        return _Stacked(*datasets)
    if not isinstance(datasets, Iterable) or isinstance(datasets, str | np.ndarray):
        raise TypeError(f"datasets must be a list of data sets, or (x, y), not {datasets!r:.80}.")
    return datasets if isinstance(datasets, Sequence) else list(datasets)


class Bucket(NamedTuple):
    """Members that are padded to the same lengths."""

    lengths: Lengths
    members: np.ndarray


def buckets(prepared: Iterable[tuple[int, Dataset]]) -> Iterator[Bucket]:
    """Members of one kind, from the largest down, in as few buckets as waste little."""
    kinds: dict[Any, dict[Any, list[int]]] = collections.defaultdict(dict)
    for index, dataset in prepared:
        kind = dataset.dtype, dataset.inputs, tuple(b.y.shape[1:] for b in dataset.blocks)
        kinds[kind].setdefault((dataset.size, layout_of(dataset)), []).append(index)

    for sizes in kinds.values():
        layouts, members, needed, top = [], [], 0, 0
        for (size, layout), indices in sorted(sizes.items(), reverse=True):
            own = len(indices) * _cost(size)
            if members and (len(members) + len(indices)) * top > _MOST_WASTE * (needed + own):
                yield Bucket(common_lengths(layouts), np.sort(members))
                layouts, members, needed = [], [], 0
            top = top if members else _cost(size)
            layouts.append(layout)
            members += indices
            needed += own
        yield Bucket(common_lengths(layouts), np.sort(members))


def _cost(rows: int) -> int:
    """A step's work, in entries of the kernel."""
    return 1000 + rows**2
