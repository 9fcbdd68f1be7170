"""Figures, drawn through public interfaces. matplotlib is imported on first use."""

from gpbasis.plotting.diagnostics import plot_ellipses, plot_history, plot_loo
from gpbasis.plotting.functions import plot_basis, plot_field
from gpbasis.plotting.posteriors import plot_posterior

__all__ = [
    "plot_basis",
    "plot_ellipses",
    "plot_field",
    "plot_history",
    "plot_loo",
    "plot_posterior",
]
