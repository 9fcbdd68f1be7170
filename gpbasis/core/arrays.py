"""Numbers as users hold them, turned into floating-point arrays or a clear error."""

import datetime
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpbasis.core.precision import FLOAT32, FLOAT64, is_traced, precision_of, x64_enabled

_SECOND = np.timedelta64(1, "s")


class _ComplexError(TypeError):
    pass


def as_real(values: Any, name: str) -> Any:
    """A float32 or float64 copy: NumPy unless traced, times in seconds, missing values NaN."""
    if isinstance(values, jax.Array | list | tuple) and is_traced(values):
        traced = jnp.asarray(values)
        if jnp.iscomplexobj(traced):
            raise _ComplexError(f"{name} must be real, but is complex.")
        return traced.astype(FLOAT32 if _is_narrow(traced.dtype) else float)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its rows must all have the same length.") from error
    if array.dtype.kind in "OUST":
        array = _from_objects(np.asarray(values, dtype=object), name)
    elif array.dtype.kind == "M":
        array = (array - np.datetime64(0, "s")) / _SECOND
    elif array.dtype.kind == "m":
        array = array / _SECOND
    elif array.dtype.kind == "c":
        raise _ComplexError(f"{name} must be real, but is complex.")
    array = np.array(array, dtype=FLOAT32 if _is_narrow(array.dtype) else FLOAT64, order="C")
    if np.ma.is_masked(values):
        array[np.ma.getmaskarray(np.ma.asanyarray(values))] = np.nan
    return array


def as_real_or_complex(values: Any, name: str) -> Any:
    try:
        return as_real(values, name)
    except _ComplexError:
        if is_traced(values):
            return jnp.asarray(values)
        return np.ma.array(values, copy=True).filled(np.nan)


def in_one_precision(owner: Any, *points: Any) -> list[Any]:
    """Points for a kernel or basis that is called outside a model, with no data to follow."""
    arrays = [as_real(x, "x") for x in points]
    traced = [array for array in arrays if is_traced(array)]
    rounded = not x64_enabled() and is_traced(owner, arrays)
    dtype = FLOAT32 if rounded else precision_of(*(traced or arrays))
    return [array.astype(dtype, copy=False) for array in arrays]


def as_finite(values: Any, name: str) -> Any:
    array = as_real(values, name)
    if not is_traced(array) and not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but is {array}.")
    return array


def check_finite(rows: Any, observed: Any, name: str, advice: str = "") -> None:
    if is_traced(rows) or (finite := np.isfinite(rows)).all():
        return
    if (bad := ~finite & observed).any():
        raise ValueError(f"{name} is NaN or infinite in {name_rows(bad)}.{advice}")


def as_count(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    return int(value)


def name_rows(flagged: np.ndarray) -> str:
    """The rows in which any entry is flagged, as in "rows 3, 7 and 20 more"."""
    rows = np.flatnonzero(flagged.reshape(len(flagged), -1).any(axis=1))
    more = f" and {len(rows) - 5} more" if len(rows) > 5 else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:5]))}{more}"


def _is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4


def _from_objects(objects: np.ndarray, name: str) -> np.ndarray:
    numbers = np.empty(objects.shape)
    for index, item in np.ndenumerate(objects):
        try:
            numbers[index] = _as_number(item)
        except (TypeError, ValueError):
            what = "text" if isinstance(item, str | bytes) else f"a {type(item).__name__}"
            where = f" in row {index[0]}" if index else ""
            raise TypeError(
                f"{name} must hold numbers or dates, but has {what}{where}: {item!r:.60}."
            ) from None
    return numbers


def _as_number(item: Any) -> float:
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return np.nan
    if isinstance(item, str | bytes):
        raise TypeError
    if isinstance(item, datetime.datetime):
        return item.replace(tzinfo=item.tzinfo or datetime.UTC).timestamp()
    if isinstance(item, datetime.date | np.datetime64):
        return float((np.datetime64(item) - np.datetime64(0, "s")) / _SECOND)
    if isinstance(item, datetime.timedelta | np.timedelta64):
        return float(np.timedelta64(item) / _SECOND)
    return float(item)
