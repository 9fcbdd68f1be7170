"""What the two ways to reduce dimension share: tables in, and tables out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpbasis.core.arrays import as_count, as_real, check_finite
from gpbasis.core.precision import is_traced
from gpbasis.core.streaming import call_in_batches
from gpbasis.data.labels import Labels
from gpbasis.data.points import as_queries, as_site_array
from gpbasis.operators.sites import Sites


def as_table(x: Any, rank: Any) -> tuple[np.ndarray, int, Labels]:
    table = as_site_array(as_real(x, "x"), None)
    if is_traced(table):
        raise TypeError(
            "A reduction is fitted outside jit, grad and vmap. Its transforms run inside."
        )
    if 0 in table.shape:
        raise ValueError(f"x has no rows or no columns: its shape is {table.shape}.")
    check_finite(table, True, "x")
    return table, as_count(rank, "rank", least=1), Labels.of(x)


def by_rows(function: Callable[[Sites], Any], x: Any, columns: int, dtype: np.dtype) -> Any:
    sites, single = as_queries(x, None, columns, dtype)
    result = call_in_batches(function, sites)
    return result[0] if single else result
