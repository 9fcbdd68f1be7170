"""Figures of a posterior, drawn through its public interface."""

import math
from typing import Any

import numpy as np


def _new_axes() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install 'gpbasis[plot]'.") from error
    return plt.subplots(layout="constrained")[1]


def _observed(blocks: list[Any], output: int) -> tuple[np.ndarray, np.ndarray]:
    """The points of one output over all blocks, and its values: NaN under an operator."""
    points, values = [], []
    for block in blocks:
        seen = np.reshape(block.mask, (len(block.y), math.prod(block.outputs), -1))[:, output].any(
            1
        )
        locations = block._sites().locations()[seen]
        points.append(locations.reshape(-1, locations.shape[-1]))
        y = np.real(block.y).reshape(len(block.y), -1)[seen, output]
        values.append(y if block.op is None else np.full(len(points[-1]), np.nan))
    return np.concatenate(points), np.concatenate(values)


def _span(column: np.ndarray, count: int) -> np.ndarray:
    margin = 0.05 * np.ptp(column) or 1.0
    return np.linspace(column.min() - margin, column.max() + margin, count)


def plot_posterior(
    posterior: Any, ax: Any, *, x: Any, output: int, column: int | None, show_data: bool
) -> Any:
    data = posterior.data
    points, values = _observed(data if isinstance(data, list) else [data], output)
    ax = _new_axes() if ax is None else ax

    def predict(queries: np.ndarray) -> list[np.ndarray]:
        prediction = posterior.predict(queries)
        parts = (prediction.mean, *prediction.interval(0.95))
        return [part.reshape(len(queries), -1)[:, output].real for part in parts]

    inputs = points.shape[1]
    inducing = np.reshape(np.asarray(getattr(posterior.model, "inducing", [])), (-1, inputs))
    marks = {"color": "tab:red", "label": "pseudo-inputs", "zorder": 4}
    # More points than this would hide the fit, and each other.
    shown = np.random.default_rng(0).permutation(len(points))[:5000] if len(points) > 5000 else ...
    if inputs == 2 and column is None and x is None:
        grid = np.meshgrid(*(_span(axis, 80) for axis in points.T))
        mean = predict(np.stack(grid, axis=-1).reshape(-1, 2))[0].reshape(grid[0].shape)
        ax.figure.colorbar(ax.contourf(*grid, mean, levels=20), ax=ax, label="mean")
        if show_data:
            ax.scatter(*points[shown].T, s=10, color="white", edgecolors="black", linewidths=0.5)
        if len(inducing):
            ax.scatter(*inducing.T, marker="+", **marks)
            ax.legend()
        ax.set(xlabel="x[0]", ylabel="x[1]")
        return ax

    column = column or 0
    line = _span(points[:, column], min(max(400, 4 * len(points)), 4000)) if x is None else x
    queries = np.tile(np.median(points, axis=0), (len(line), 1))
    queries[:, column] = line
    mean, low, high = predict(queries)
    (curve,) = ax.plot(line, mean, label="mean")
    ax.fill_between(line, low, high, color=curve.get_color(), alpha=0.25, lw=0, label="95% band")
    if show_data and inputs == 1:
        ax.scatter(points[shown][:, 0], values[shown], s=8, color="black", label="data", zorder=3)
    if len(inducing):
        floor = np.full(len(inducing), 0.03)
        ax.plot(inducing[:, column], floor, "^", transform=ax.get_xaxis_transform(), **marks)
    label = "x" if inputs == 1 else f"x[{column}], with the other inputs at their medians"
    ax.set(xlabel=label, ylabel="y")
    ax.legend()
    return ax
