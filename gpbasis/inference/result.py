"""The result of a fit."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gpbasis import plotting
from gpbasis.core.component import describe
from gpbasis.core.parameters import Latent
from gpbasis.core.precision import is_traced
from gpbasis.core.storable import storable
from gpbasis.core.tables import Table, Tabulated
from gpbasis.core.trees import parameters_of
from gpbasis.data.dataset import Data, Dataset
from gpbasis.kernels.combined import input_names
from gpbasis.models.base import Model, key_of
from gpbasis.models.posterior import Posterior
from gpbasis.models.prediction import Prediction


class ConvergenceWarning(UserWarning):
    """A fit stopped before it had found a minimum."""


@storable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Tabulated):
    """A fitted model and its posterior.

    Attributes:
        converged: Whether the best descent ended at a minimum.
        steps: How often that descent evaluated the objective and its gradient.
        history: Its loss at each step, −(log evidence + log prior). Under `jit` or `vmap` the
            length is the limit on steps, and NaN fills the end.
    """

    posterior: Posterior
    converged: Any
    steps: Any
    history: Any

    @property
    def model(self) -> Any:
        return self.posterior.model

    @property
    def data(self) -> Data:
        """The data, holding the fitted noise."""
        return self.posterior.data

    @property
    def log_evidence(self) -> Any:
        return self.posterior.log_evidence

    @property
    def params(self) -> dict[str, Any]:
        """Every parameter in the data's units, by its `name` or else by its place."""
        return params_of(self.model, self.posterior._dataset)

    def predict(self, x: Any, *, op: Any = None, noise: Any = False) -> Prediction:
        """`posterior.predict`."""
        return self.posterior.predict(x, op=op, noise=noise)

    def update(self, data: Data) -> Posterior:
        """`posterior.update`. To fit again from here, pass the result's model and data to `fit`."""
        return self.posterior.update(data)

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """`posterior.plot`."""
        return self.posterior.plot(ax, **options)

    def plot_loo(self, ax: Any = None) -> Any:
        """`posterior.plot_loo`."""
        return self.posterior.plot_loo(ax)

    def plot_history(self, ax: Any = None) -> Any:
        """Draw the loss at each step."""
        return plotting.plot_history(self.history, ax)

    def _for_storage(self) -> tuple[Any, list[Any]]:
        return self.posterior._for_storage()

    def _table(self) -> Table:
        title = f"Fit of {type(self.model).__name__}"
        if is_traced(self) or np.ndim(self.converged):
            return Table(f"{title}, traced or batched", [])
        rows = {"log evidence": f"{self.log_evidence:.4f}"}
        for key, value in self.params.items():
            names = entry_names(key, value, self.model, self.posterior._dataset)
            rows |= (
                dict(zip(names, map(describe, value), strict=True))
                if names
                else {key: describe(value)}
            )
        if np.any(self.posterior.jitter):
            rows["jitter"] = describe(self.posterior.jitter)
        status = "converged in" if self.converged else "NOT converged after"
        count = sum(b._as_rows(b.mask).any(axis=1).sum() for b in self.posterior._dataset.blocks)
        linear = getattr(self.model, "mean", self.model)
        is_flat = isinstance(getattr(linear, "prior_cov", None), str)
        notes = ["Under a flat prior, the evidence does not compare models."] * is_flat
        title = f"{title} to {count:,} rows: {status} {self.steps} steps"
        return Table(title, list(rows.items()), notes=notes)


def entry_names(key: str, value: Any, model: Model, dataset: Dataset) -> list[str]:
    """Such as `kernel.lengthscale[depth]`, if the parameter has one entry for each named column."""
    names, field = (), key.rpartition(".")[2]
    if key.startswith("noise") and not any(block.op for block in dataset.blocks):
        names = dataset.y_labels.names
    elif key.startswith("kernel."):
        names = input_names(getattr(model, "kernel", None), dataset.x_labels.names).get(
            key.removeprefix("kernel").removesuffix(f".{field}"), ()
        )
    return [f"{key}[{name}]" for name in names] if np.shape(value) == (len(names),) else []


def params_of(model: Model, dataset: Dataset) -> dict[str, Any]:
    return {
        key_of(parameter, path, dataset): parameter.value
        for path, parameter in parameters_of((model, dataset))
        if not isinstance(parameter, Latent)
    }
