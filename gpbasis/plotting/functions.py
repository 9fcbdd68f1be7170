"""Bases and latent fields."""

from typing import Any

import numpy as np

from gpbasis.plotting.canvas import label_axis, one_axes, shown

_MOST_IN_LEGEND = 8


def plot_basis(x: np.ndarray, terms: Any, ax: Any) -> Any:
    ax = one_axes(ax)
    for index, term in enumerate(terms.T):
        (line,) = ax.plot(x, term.real, label=f"$\\varphi_{{{index}}}$")
        if np.iscomplexobj(term):
            ax.plot(x, term.imag, ":", color=line.get_color())
    if terms.shape[1] <= _MOST_IN_LEGEND:
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    ax.set(xlabel="x", ylabel=r"$\varphi_j(x)$")
    return ax


def plot_field(points: np.ndarray, column: int, values: np.ndarray, labels: Any, ax: Any) -> Any:
    ax, is_date = one_axes(ax), column in labels.dates
    ax.plot(shown(points[:, column], is_date), values)
    ax.set(ylim=(0, 1.1 * values.max()), ylabel="field")
    label_axis(
        ax.xaxis, labels.name(column, "x" if points.shape[1] == 1 else f"x[{column}]"), is_date
    )
    return ax
