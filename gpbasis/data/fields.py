"""A positive hyperparameter that varies with x."""

import abc
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array

from gpbasis.core.component import Component, replace
from gpbasis.core.parameters import Hyperparameter
from gpbasis.data.labels import Labels
from gpbasis.data.scales import Scales

T = TypeVar("T")


class Field(Component):
    """A function of one point that varies about a `level`, and takes its starts from the data."""

    level: Hyperparameter
    labels: Labels = eqx.field(static=True, repr=False)

    @abc.abstractmethod
    def __call__(self, x: Any) -> Any: ...

    @abc.abstractmethod
    def _started(self, scales: Scales, level: Array) -> Self:
        """The field, flat at `level` unless it has values already."""


def with_labelled_fields(tree: T, labels: Labels) -> T:
    """The tree, with each field of all the inputs knowing their names."""

    def is_end(node: Any) -> bool:
        return (
            isinstance(node, Field)
            or getattr(node, "dims", None) is not None
            or hasattr(node, "fn")
        )

    def label(node: Any) -> Any:
        return replace(node, labels=labels) if isinstance(node, Field) else node

    return jax.tree.map(label, tree, is_leaf=is_end) if any(labels) else tree
