"""Axes, and what is written on them."""

from typing import Any

import numpy as np


def new_axes(rows: int = 1, columns: int = 1, size: tuple = (6, 3.6), **options: Any) -> np.ndarray:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib, from the extra gpbasis[plot]: pip install matplotlib."
        ) from error
    figsize = size[0] * columns, size[1] * rows
    return plt.subplots(
        rows, columns, figsize=figsize, layout="constrained", squeeze=False, **options
    )[1]


def one_axes(ax: Any) -> Any:
    return new_axes()[0, 0] if ax is None else ax


def literal(text: str) -> str:
    """A user's text, which matplotlib would read as a formula between two dollar signs."""
    return text.replace("$", r"\$")


def shown(values: np.ndarray, is_date: bool) -> np.ndarray:
    return np.round(1e6 * np.asarray(values, float)).astype("datetime64[us]") if is_date else values


def label_axis(axis: Any, text: str, is_date: bool = False) -> None:
    axis.set_label_text(literal(text))
    if is_date:
        from matplotlib import dates

        axis.set_major_locator(locator := dates.AutoDateLocator())
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))


def thinned(count: int, most: int = 5000) -> Any:
    """An index of few enough points not to hide a fit, or each other."""
    return np.random.default_rng(0).permutation(count)[:most] if count > most else slice(None)
