"""The names and dates that came with a user's table."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from gpbasis.core.storable import storable


@storable
class Labels(NamedTuple):
    """The columns' names, if they have any, and which columns are dates."""

    names: tuple[str, ...] = ()
    dates: tuple[int, ...] = ()

    @classmethod
    def of(cls, table: Any) -> "Labels":
        if hasattr(table, "columns"):
            names, types = list(table.columns), list(table.dtypes)
        else:
            names, types = [getattr(table, "name", None)], [getattr(table, "dtype", None)]
        dates = [k for k, dtype in enumerate(types) if getattr(dtype, "kind", None) == "M"]
        if isinstance(table, list | tuple) and table and hasattr(table[0], "isoformat"):
            dates = [0]
        # pandas numbers the columns that have no name.
        is_named = any(isinstance(name, str) for name in names) and len(set(names)) == len(names)
        return cls(tuple(map(str, names)) if is_named else (), tuple(dates))

    def ordered(self, table: Any) -> Any:
        """A table's columns, or a row's entries, in this order if both have names."""
        is_row = hasattr(table, "iloc") and table.ndim == 1 and len(self.names) > 1
        given = list(table.index if is_row else getattr(table, "columns", ()))
        if not self.names or not any(isinstance(name, str) for name in given):
            return table
        by_name = {str(name): name for name in given}
        if missing := [name for name in self.names if name not in by_name]:
            raise ValueError(f"x lacks the column(s) {missing}. It has {list(by_name)}.")
        return table[[by_name[name] for name in self.names]]

    def order_in(self, other: "Labels") -> np.ndarray | None:
        """Where each of these columns stands in `other`, if that is somewhere else."""
        if len(self.names) < 2 or not other.names or self.names == other.names:
            return None
        if sorted(self.names) != sorted(other.names):
            raise ValueError(f"Expected the columns {self.names}, but got {other.names}.")
        return np.array([other.names.index(name) for name in self.names])

    def position(self, column: Any) -> int:
        """A column's number, given that or its name."""
        if isinstance(column, str) and column not in self.names:
            raise ValueError(f"There is no column {column!r}. The names are {list(self.names)}.")
        return self.names.index(column) if isinstance(column, str) else column

    def name(self, column: int, otherwise: str) -> str:
        return self.names[column] if column < len(self.names) else otherwise


def check_row_order(**columns: Any) -> None:
    """Refuse pandas objects that label the same rows in different orders."""
    indexes = {name: column.index for name, column in columns.items() if hasattr(column, "iloc")}
    for (name, index), (other_name, other) in itertools.pairwise(indexes.items()):
        if index.equals(other) or not (index.is_unique and other.is_unique):
            continue
        if len(index) == len(other) and index.isin(other).all():
            raise ValueError(
                f"{name} and {other_name} have the same row labels in different orders. Sort them "
                "alike, or pair them by position with .to_numpy()."
            )
