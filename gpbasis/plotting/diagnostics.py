"""How a fit went, and how far to trust it."""

import itertools
from typing import Any

import numpy as np

from gpbasis.plotting.canvas import label_axis, new_axes, one_axes, thinned


def plot_history(history: np.ndarray, ax: Any) -> Any:
    ax = one_axes(ax)
    ax.plot(np.arange(1, len(history) + 1), history, marker="." if len(history) < 100 else None)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(xlabel="step", ylabel="−(log evidence + log prior)")
    return ax


def plot_loo(blocks: list[Any], predictions: list[Any], ax: Any) -> Any:
    """Each block's standardised residuals, against its predictions if there is just one kind."""
    ax, first = one_axes(ax), 0
    is_one_kind = len(blocks) == 1 and blocks[0].y.ndim == 1
    ax.axhspan(-1.96, 1.96, color="0.92", label="95% expected", zorder=0)
    ax.axhline(0, color="0.5", lw=0.8)
    for index, (block, prediction) in enumerate(zip(blocks, predictions, strict=True)):
        residuals = np.real((block.y - prediction.mean) / prediction.std).reshape(len(block.y), -1)
        rows = np.broadcast_to(first + np.arange(len(block.y))[:, None], residuals.shape)
        across, some = (
            prediction.mean.real if is_one_kind else rows.ravel(),
            thinned(residuals.size),
        )
        label = f"block {index}" if len(blocks) > 1 else None
        ax.scatter(across[some], residuals.ravel()[some], s=12, lw=0, label=label)
        first += len(block.y)
    name = blocks[0].y_labels.name(0, "y")
    label_axis(ax.xaxis, f"{name} as predicted from the other rows" if is_one_kind else "row")
    ax.set_ylabel("leave-one-out residual, in sd")
    ax.legend()
    return ax


def plot_ellipses(names: list[str], covariance: np.ndarray, natural: Any, ax: Any) -> Any:
    """The 68% and 95% regions of each pair. `natural(k, offsets)` gives a parameter's values."""
    last = len(names) - 1
    if ax is None:
        size = (4.5, 3.6) if last == 1 else (2.6, 2.2)
        ax = new_axes(last, last, size, sharex="col", sharey="row")
        for row, column in itertools.combinations(range(last), 2):
            ax[row, column].remove()
    if np.size(ax) != last**2:
        raise ValueError(
            f"{len(names)} parameters need {last} × {last} axes. Choose two with names=."
        )
    panels, angles = np.reshape(ax, (last, last)), np.linspace(0, 2 * np.pi, 200)
    for i, j in itertools.combinations(range(len(names)), 2):
        panel, root = panels[j - 1, i], np.linalg.cholesky(covariance[np.ix_([i, j], [i, j])])
        for level, opacity in ((0.95, 0.25), (0.68, 0.45)):
            edge = np.sqrt(-2 * np.log(1 - level)) * root @ [np.cos(angles), np.sin(angles)]
            outline = natural(i, edge[0]), natural(j, edge[1])
            panel.fill(*outline, color="C0", alpha=opacity, lw=0, label=f"{level:.0%}")
        panel.plot(natural(i, np.zeros(1)), natural(j, np.zeros(1)), "k+")
        panel.locator_params(nbins=4)
        label_axis(panel.xaxis, names[i] if j == last else "")
        label_axis(panel.yaxis, names[j] if i == 0 else "")
    panels[0, 0].legend(fontsize="small")
    return panels[0, 0]
