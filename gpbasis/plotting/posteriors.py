"""A posterior as a curve, as maps, or as slices."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpbasis.plotting.canvas import label_axis, literal, new_axes, one_axes, shown, thinned

_MOST_SLICES = 12
_INDUCING = {"color": "tab:red", "label": "pseudo-inputs", "zorder": 4}


class Scene(NamedTuple):
    """A posterior's data for one output. `values` and `slopes` are NaN at points of other kinds."""

    posterior: Any
    output: int
    labels: Any
    y_label: str
    points: np.ndarray
    values: np.ndarray
    slopes: np.ndarray
    inducing: np.ndarray
    shows_data: bool

    def predict(self, queries: np.ndarray) -> list[np.ndarray]:
        """The mean, the standard deviation, and the ends of the 95% interval."""
        prediction = self.posterior.predict(queries)
        parts = (prediction.mean, prediction.std, *prediction.interval(0.95))
        return [part.reshape(len(queries), -1)[:, self.output].real for part in parts]

    def name(self, column: int) -> str:
        return self.labels.name(column, "x" if self.points.shape[1] == 1 else f"x[{column}]")

    def along(self, column: int, values: np.ndarray) -> np.ndarray:
        return shown(values, column in self.labels.dates)

    def span(self, column: int, count: int) -> np.ndarray:
        values = self.points[:, column].astype(float)
        margin = 0.05 * np.ptp(values) or 1.0
        return np.linspace(values.min() - margin, values.max() + margin, count)


def _scene(posterior: Any, output: int, shows_data: bool) -> Scene:
    dataset, parts = posterior._dataset, []
    if not 0 <= output < (outputs := math.prod(dataset.outputs)):
        raise ValueError(f"There is no output {output}: y has {outputs}.")
    for block in dataset.blocks:
        seen = np.reshape(block.mask, (len(block.y), outputs, -1))[:, output].any(axis=1)
        points = block._sites().locations()[seen].reshape(-1, dataset.inputs)
        y = np.real(block.y).reshape(len(block.y), outputs, -1)[seen, output, 0]
        is_slope = dataset.inputs == 1 and repr(block.op) in ("grad", "partial(0)")
        blank = np.full(len(points), np.nan)
        parts.append((points, y if block.op is None else blank, y if is_slope else blank))
    inducing = np.reshape(
        np.asarray(getattr(posterior.model, "inducing", [])), (-1, dataset.inputs)
    )
    y_label = dataset.y_labels.name(output, "y" if outputs == 1 else f"y[{output}]")
    points, values, slopes = map(np.concatenate, zip(*parts, strict=True))
    return Scene(
        posterior, output, dataset.x_labels, y_label, points, values, slopes, inducing, shows_data
    )


def plot_posterior(
    posterior: Any, ax: Any, *, x: Any, output: int, column: int | None, show_data: bool
) -> Any:
    scene = _scene(posterior, output, show_data)
    inputs, is_alone = scene.points.shape[1], ax is not None and np.ndim(ax) == 0
    if inputs == 2 and column is None and x is None:
        return _maps(scene, new_axes(1, 2, (4.6, 3.6))[0] if ax is None else np.ravel(ax))
    if inputs == 1 or column is not None or x is not None or is_alone:
        ax = _curve(scene, one_axes(ax), column or 0, x)
        _legend_on_top(ax)
        if inputs > 1:
            ax.set_xlabel(f"{ax.get_xlabel()} (other inputs at their medians)")
        return ax

    count = min(inputs, _MOST_SLICES) if ax is None else min(inputs, np.size(ax))
    if ax is None:
        rows = -(-count // 4)
        ax = new_axes(rows, -(-count // rows), (2.8, 2.4), sharey=True)
        which = f"The first {count} of {inputs} inputs" if count < inputs else "Each input"
        ax[0, 0].figure.suptitle(f"{which}, with the others at their medians", fontsize="medium")
        for spare in ax.ravel()[count:]:
            spare.remove()
    for index, panel in enumerate(np.ravel(ax)[:count]):
        _curve(scene, panel, index, None)
        if (place := panel.get_subplotspec()) is not None and not place.is_first_col():
            panel.set_ylabel("")
    return np.ravel(ax)[0]


def _legend_on_top(ax: Any) -> None:
    """In a strip of its own, since a band leaves no corner free."""
    ax.update_datalim([(0, ax.dataLim.y1 + 0.12 * ax.dataLim.height)], updatex=False)
    ax.autoscale_view(scalex=False)
    ax.legend(
        loc="upper left",
        ncols=5,
        fontsize="small",
        frameon=False,
        columnspacing=1,
        handlelength=1.4,
    )


def _curve(scene: Scene, ax: Any, column: int, x: Any) -> Any:
    inputs = scene.points.shape[1]
    if not 0 <= column < inputs:
        raise ValueError(f"There is no column {column}: x has {inputs}.")
    count = min(max(400, 4 * len(scene.points)), 4000) if inputs == 1 else 200
    line = scene.span(column, count) if x is None else x
    queries = np.tile(np.median(scene.points, axis=0).astype(float), (len(line), 1))
    queries[:, column] = line
    (mean, _, low, high), line = scene.predict(queries), scene.along(column, line)
    (curve,) = ax.plot(line, mean, label="mean")
    ax.fill_between(line, low, high, color=curve.get_color(), alpha=0.25, lw=0, label="95% band")

    floor, some = {"transform": ax.get_xaxis_transform()}, thinned(len(scene.points))
    at, values, slopes = scene.points[some, column], scene.values[some], scene.slopes[some]
    if scene.shows_data:
        is_dot, is_slope = np.isfinite(values) & (inputs == 1), np.isfinite(slopes)
        if is_dot.any():
            size = np.clip(2000 / is_dot.sum(), 2, 14)
            dots = scene.along(column, at[is_dot]), values[is_dot]
            ax.scatter(*dots, s=size, color="black", lw=0, label="data", zorder=3)
        if is_slope.any():
            _tangents(scene, ax, at[is_slope], slopes[is_slope])
        if (others := at[~is_dot & ~is_slope]).size:
            label = "other data" if inputs == 1 else "data"
            rug = scene.along(column, others), np.full(len(others), 0.015)
            ax.plot(*rug, "|", color="black", alpha=0.5, label=label, **floor)
    if len(scene.inducing):
        marks = scene.along(column, scene.inducing[:, column]), np.full(len(scene.inducing), 0.04)
        ax.plot(*marks, "^", markersize=5, **floor, **_INDUCING)
    label_axis(ax.xaxis, scene.name(column), column in scene.labels.dates)
    label_axis(ax.yaxis, scene.y_label)
    return ax


def _tangents(scene: Scene, ax: Any, at: np.ndarray, slopes: np.ndarray) -> None:
    """Each observed slope, as a short line through the mean."""
    offsets = np.array([-1, 1, 0]) * np.ptp(scene.span(0, 2)) / 45
    heights = scene.predict(at[:, None])[0][:, None] + slopes[:, None] * offsets * [1, 1, np.nan]
    ends = scene.along(0, (at[:, None] + offsets).ravel())
    ax.plot(ends, heights.ravel(), color="tab:orange", lw=2, label="slopes", zorder=4)


def _maps(scene: Scene, panels: np.ndarray) -> Any:
    grid = np.meshgrid(scene.span(0, 80), scene.span(1, 80))
    mean, sd = (a.reshape(80, 80) for a in scene.predict(np.stack(grid, -1).reshape(-1, 2))[:2])
    axes, name = [scene.along(k, grid[k]) for k in (0, 1)], literal(scene.y_label)
    layers = [(mean, f"mean of {name}", "viridis"), (sd, f"sd of {name}", "magma")]
    for ax, (values, title, colors) in zip(panels, layers, strict=False):
        ax.figure.colorbar(ax.contourf(*axes, values, levels=20, cmap=colors), ax=ax, label=title)
        if scene.shows_data:
            points = scene.points[thinned(len(scene.points), 300)]
            where = (scene.along(k, points[:, k]) for k in (0, 1))
            ax.scatter(*where, s=8, color="white", edgecolors="black", linewidths=0.5)
        if len(scene.inducing):
            ax.scatter(
                *(scene.along(k, scene.inducing[:, k]) for k in (0, 1)), marker="+", **_INDUCING
            )
            ax.legend()
        for k, axis in enumerate((ax.xaxis, ax.yaxis)):
            label_axis(axis, scene.name(k), k in scene.labels.dates)
    if len(panels) == 1:
        lines = panels[0].contour(*axes, sd, levels=4, colors="white", linewidths=0.7)
        panels[0].clabel(lines, fmt=lambda level: f"sd {level:.2g}", fontsize="x-small")
    return panels[0]
