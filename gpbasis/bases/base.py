"""What a basis is, and how bases concatenate."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from gpbasis import plotting
from gpbasis.bases import rules
from gpbasis.bases.rules import Rule
from gpbasis.core.arrays import as_count, as_real, in_one_precision
from gpbasis.core.compiling import compiled
from gpbasis.core.component import Component, replace
from gpbasis.core.memory import require_memory
from gpbasis.core.precision import boundary, namespace
from gpbasis.core.streams import Design
from gpbasis.core.trees import map_parameters, resolve
from gpbasis.data.points import as_site_array
from gpbasis.data.scales import Scales
from gpbasis.operators.accuracy import require_resolved
from gpbasis.operators.algebra import LinearOperator
from gpbasis.operators.integrals import map_integrals
from gpbasis.operators.sites import Sites

Terms = Inexact[Array, " p"]


class Basis(Component):
    """The terms φⱼ of an expansion f(x) = Σⱼ wⱼ φⱼ(x)."""

    def __call__(self, x: Any) -> Terms:
        """The terms at one point."""
        (point,) = in_one_precision(self, x)
        if point.ndim > 1:
            raise ValueError(
                f"A basis takes one point, but x has shape {point.shape}: use .matrix."
            )
        return self.matrix(point.reshape(1, -1))[0]

    def matrix(self, X: Any, op: LinearOperator | None = None) -> Inexact[Array, "n p"]:
        """The terms under `op` at each row of X, with rows ordered by point and then component."""
        (array,) = in_one_precision((self, op), X)
        sites = Sites(as_site_array(array, op), op)
        self._check(sites.inputs, sites.order)
        rows, size = len(sites) * sites.width, self._size(sites.inputs)
        require_memory(
            2 * rows * size * sites.x.dtype.itemsize,
            f"A matrix of {rows:,} rows and {size:,} terms",
            "Take fewer rows at a time, or fewer terms.",
        )
        check_quadrature(self, sites)
        return _matrix(sites.x, sites, self)

    def quadrature(self, n: int) -> tuple[Any, Any]:
        """Nodes and weights for the basis's inner product, with n nodes along each input.

        A spline has n in each span. Nodes are `(N,)` for one input and `(N, d)` for more.
        """
        nodes, weights = rules.product(
            plain(self)._rules(as_count(n, "n", least=1), unweighted=False)
        )
        return nodes[:, 0] if nodes.shape[1] == 1 else nodes, weights

    def mass_matrix(self) -> Inexact[Array, "p p"]:
        """The inner products ⟨φᵢ, φⱼ⟩, by a rule that is exact for the built-in families."""
        nodes, weights = self.quadrature(self._exact_nodes)
        rows = self.matrix(nodes) * namespace(weights).sqrt(weights)[:, None]
        return rows.conj().T @ rows

    def plot(self, ax: Any = None, *, x: Any = None) -> Any:
        """Draw the terms of a basis of one input at x, or else across its own domain."""
        if x is None:
            try:
                # Eight nodes reach about as far as an unbounded weight matters.
                nodes = self.quadrature(200)[0]
                nodes = nodes if np.ptp(nodes) < 2 * np.ptp(few := self.quadrature(8)[0]) else few
            except TypeError as error:
                raise TypeError(
                    f"{type(self).__name__} has no domain of its own: give x=."
                ) from error
            x = np.linspace(nodes.min(), nodes.max(), 500)
        x = as_real(x, "x").ravel()
        return plotting.plot_basis(x, self.matrix(x), ax)

    @property
    def indices(self) -> np.ndarray:
        """Each term's degree in each input, `(p, d)`."""
        raise TypeError(f"The terms of {type(self).__name__} have no degrees.")

    def __add__(self, other: Any) -> "Concatenation":
        return Concatenation(self, other)

    @abc.abstractmethod
    def _terms(self, x: Array) -> Terms:
        """The terms of a resolved basis at one point."""

    @abc.abstractmethod
    def _size(self, inputs: int) -> int: ...

    def _check(self, inputs: int, order: int) -> None:
        """Refuse points of this many columns, or derivatives of this order, if they do not suit."""

    def _with_starts(self, scales: Scales) -> Self:
        """Take from the data whatever is unstated, such as a domain."""
        return self

    def _on_standard_domain(self) -> Self:
        """The basis with any unstated domain stated as the standard one, so no data can move it."""

        def is_part(node: Any) -> bool:
            return isinstance(node, Basis) and node is not self

        return jax.tree.map(
            lambda n: n._on_standard_domain() if is_part(n) else n, self, is_leaf=is_part
        )

    def _cells(self) -> np.ndarray | None:
        """For a local basis, the terms that are not zero in each cell."""
        return None

    def _local(self, x: Array) -> tuple[Array, Array]:
        """For a local basis, the point's cell and the values of that cell's terms."""
        raise NotImplementedError

    def _breaks(self, inputs: int) -> list[Any]:
        """For each input, None or the points at which the terms are not smooth."""
        return [None] * inputs

    def _rules(self, n: int, *, unweighted: bool) -> list[Rule]:
        """A rule for each input, under the basis's weight or else under a weight of 1."""
        raise TypeError(
            f"{type(self).__name__} has no domain of its own to integrate over. "
            "project takes one as domain=."
        )

    @property
    def _exact_nodes(self) -> int:
        """The fewest nodes that integrate the product of any two terms."""
        return 32

    @property
    def _is_orthonormal(self) -> bool:
        return False

    @property
    def _has_density(self) -> bool:
        """Whether the basis is orthonormal under a probability density, so that one term is 1."""
        return self._is_orthonormal

    def _constant(self, inputs: int) -> np.ndarray:
        """Coefficients that sum the terms to 1, or zeros if no such sum is known."""
        return np.zeros(self._size(inputs))

    def _pooled(self, squares: Array, inputs: int) -> Array:
        """The terms' mean squares over the data, averaged where only their position differs."""
        return squares


def plain(basis: Basis) -> Basis:
    """The basis with each parameter at its value, for work on the host."""
    return map_parameters(lambda parameter: parameter.value, basis)


def design(basis: Basis, sites: Sites) -> Design:
    """The rows of a resolved basis, in local form where the basis and the operator allow it."""
    terms = basis._cells()
    if terms is None or not sites.is_local:
        return Design(dense_design(basis, sites))
    cell = jax.vmap(lambda x: basis._local(x)[0])(sites.x)
    values = sites.measure(lambda x: basis._local(x)[1])
    return Design(values, jnp.repeat(cell, sites.width), jnp.asarray(terms))


def dense_design(basis: Basis, sites: Sites) -> Inexact[Array, "p n"]:
    return split_at_breaks(basis, sites).measure(basis._terms)


def split_at_breaks(basis: Basis, sites: Sites) -> Sites:
    """The sites, with any integral taken piece by piece."""
    breaks, nodes = basis._breaks(sites.inputs), basis._exact_nodes + 2
    return map_integrals(lambda op: replace(op, breaks=breaks, nodes_per_piece=nodes), sites)


@boundary
@compiled
def _matrix(x: Array, sites: Sites, basis: Basis) -> Array:
    return dense_design(*resolve((basis, sites), x.dtype)).T


def check_quadrature(basis: Basis, sites: Sites) -> None:
    """Refuse boxes for which the operator's rule is too coarse to resolve the terms."""
    # A coarser rule would fail on polynomials that the operator's own gets exactly.
    require_resolved(basis, sites, lambda basis, box: _integrals(box.x, box, basis), 4 / 3)


@boundary
@compiled
def _integrals(x: Array, sites: Sites, basis: Basis) -> Array:
    """The terms' integrals, and beside them the size of what cancels in those."""
    basis, sites = resolve((basis, sites), x.dtype)
    terms = basis._terms
    return split_at_breaks(basis, sites).measure(
        lambda x: jnp.append(terms(x), 1e-3 * jnp.max(jnp.abs(terms(x))))
    )


def require_one_input(basis: Basis, inputs: int) -> None:
    if inputs != 1:
        name = type(basis).__name__
        raise ValueError(
            f"{name} takes one input, but x has {inputs} columns. Use TensorProduct, with one "
            "basis for each column."
        )


class Concatenation(Basis):
    """`a + b`: the terms of a, then those of b."""

    parts: tuple[Basis, ...]

    def __init__(self, *parts: Basis) -> None:
        if strangers := [part for part in parts if not isinstance(part, Basis)]:
            raise TypeError(f"A basis joins only bases, not {strangers[0]!r}: use bases.Function.")
        self.parts = parts

    def _terms(self, x: Array) -> Terms:
        return jnp.concatenate([part._terms(x) for part in self.parts])

    def _size(self, inputs: int) -> int:
        return sum(part._size(inputs) for part in self.parts)

    def _check(self, inputs: int, order: int) -> None:
        for part in self.parts:
            part._check(inputs, order)

    def _with_starts(self, scales: Scales) -> Self:
        return replace(self, parts=tuple(part._with_starts(scales) for part in self.parts))

    def _breaks(self, inputs: int) -> list[Any]:
        by_input = zip(*(part._breaks(inputs) for part in self.parts), strict=True)
        found = [[b for b in breaks if b is not None] for breaks in by_input]
        xp = namespace(found)
        return [xp.sort(xp.concatenate(breaks)) if breaks else None for breaks in found]

    def _rules(self, n: int, *, unweighted: bool) -> list[Rule]:
        return self.parts[0]._rules(n, unweighted=unweighted)

    @property
    def _exact_nodes(self) -> int:
        return max(32, *(2 * part._exact_nodes for part in self.parts))

    def _constant(self, inputs: int) -> np.ndarray:
        constants = [part._constant(inputs) for part in self.parts]
        first = np.argmax([constant.any() for constant in constants])
        return np.concatenate([constant * (i == first) for i, constant in enumerate(constants)])

    def _pooled(self, squares: Array, inputs: int) -> Array:
        pieces = jnp.split(squares, np.cumsum([part._size(inputs) for part in self.parts[:-1]]))
        return jnp.concatenate(
            [b._pooled(s, inputs) for b, s in zip(self.parts, pieces, strict=True)]
        )

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))
