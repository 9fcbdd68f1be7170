"""Sums and products of kernels."""

import functools
import math
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray

import gpbasis.kernels.features as features
from gpbasis.core.component import replace
from gpbasis.core.parameters import Free, is_unset
from gpbasis.data.scales import Scales
from gpbasis.kernels.base import (
    Block,
    Kernel,
    Points,
    block,
    check_inputs,
    random_features,
    unstated,
    walk,
    with_starts,
)


def _flatten(kind: type, kernels: tuple[Any, ...]) -> tuple[Kernel, ...]:
    parts = []
    for kernel in kernels:
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"A kernel combines only with kernels, not with {kernel!r}. Scale it by its "
                "amplitude=, or use kernels.Constant(amplitude)."
            )
        parts += kernel._parts() if type(kernel) is kind and kernel.dims is None else [kernel]
    return tuple(parts)


def _features_of_parts(whole: Kernel, key: PRNGKeyArray, *arguments: Any) -> list[Partial]:
    parts = enumerate(whole._parts())
    return [random_features(part, jax.random.fold_in(key, i), *arguments) for i, part in parts]


class Sum(Kernel):
    """`a + b`: independent functions, added."""

    terms: tuple[Kernel, ...]

    def __init__(self, *terms: Kernel, dims: Any = None) -> None:
        self.terms, self.dims = _flatten(Sum, terms), dims

    def __call__(self, x: Any, x2: Any) -> Any:
        return functools.reduce(operator.add, (term(x, x2) for term in self.terms))

    def _check(self, inputs: int) -> None:
        for part in self._parts():
            check_inputs(part, inputs)

    def _block(self, X: Points, X2: Points) -> Block:
        return functools.reduce(operator.add, (block(term, X, X2) for term in self.terms))

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        return features.added(_features_of_parts(self, key, scales, count))

    def _with_starts(self, scales: Scales) -> Self:
        scales = scales._replace(amplitude=scales.amplitude / math.sqrt(len(self.terms)))
        terms = []
        for index, term in enumerate(self.terms):
            # Terms that start alike get equal gradients and never part, so their starts are
            # spread from broad to fine.
            rivals = [i for i, other in enumerate(self.terms) if _competes(term, other)]
            detail = scales.guess.detail
            if len(rivals) > 1:
                detail = rivals.index(index) / (len(rivals) - 1) * (0.2 + 0.8 * detail)
            terms.append(with_starts(term, scales.with_detail(detail)))
        return replace(self, terms=tuple(terms))

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms)) if self.dims is None else super().__repr__()


def terms_in(kernel: Kernel) -> int:
    return len(kernel.terms) if isinstance(kernel, Sum) else 1


def term_of(kernel: Kernel, index: int) -> Kernel:
    terms = kernel.terms if isinstance(kernel, Sum) else (kernel,)
    if not -len(terms) <= index < len(terms):
        raise ValueError(f"There is no component {index}: the kernel has {len(terms)} term(s).")
    return Sum(terms[index], dims=kernel.dims) if isinstance(kernel, Sum) else kernel


def _is_periodic(kernel: Kernel) -> bool:
    return any(hasattr(part, "period") for part in walk(kernel))


def _competes(first: Kernel, second: Kernel) -> bool:
    both = (first, second)
    scanned = all(unstated(term, "lengthscale") and not _is_periodic(term) for term in both)
    return scanned and first.dims == second.dims


class Product(Kernel):
    """`a * b`. Only the product of the amplitudes matters, so just one unstated one is learned."""

    factors: tuple[Kernel, ...]

    def __init__(self, *factors: Kernel, dims: Any = None) -> None:
        self.factors, self.dims = _flatten(Product, factors), dims

    def __call__(self, x: Any, x2: Any) -> Any:
        return functools.reduce(operator.mul, (factor(x, x2) for factor in self.factors))

    def _check(self, inputs: int) -> None:
        for part in self._parts():
            check_inputs(part, inputs)

    def _block(self, X: Points, X2: Points) -> Block:
        return functools.reduce(operator.mul, (block(factor, X, X2) for factor in self.factors))

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        return features.multiplied(_features_of_parts(self, key, scales, count))

    def _with_starts(self, scales: Scales) -> Self:
        carrier = self._carrier()
        cycles = [_columns(f, scales) for f in self.factors if _is_periodic(f)]
        factors = []
        for index, factor in enumerate(self.factors):
            own = scales
            if index != carrier:
                factor = factor._with_unit_amplitude(scales.columns(factor.dims))
                own = own._replace(amplitude=jnp.ones_like(scales.amplitude))
            if not _is_periodic(factor) and _columns(factor, scales) in cycles:
                # Beside a cycle, a lengthscale says how slowly its shape drifts.
                own = own.with_detail(0.0)
            factors.append(with_starts(factor, own))
        return replace(self, factors=tuple(factors))

    def _carrier(self) -> int | None:
        """The factor whose unstated amplitude takes the data's size, if any is to."""
        amplitudes = [getattr(factor, "amplitude", None) for factor in self.factors]
        if any(isinstance(a, Free) and not is_unset(a) for a in amplitudes):
            return None
        waiting = [i for i, factor in enumerate(self.factors) if unstated(factor, "amplitude")]
        # A sum's weights, and a parameter that the user wrote, are learned in any case.
        return min(waiting, key=lambda i: getattr(amplitudes[i], "implicit", False), default=None)

    def __repr__(self) -> str:
        if self.dims is not None:
            return super().__repr__()
        return " * ".join(f"({f!r})" if isinstance(f, Sum) else repr(f) for f in self.factors)


def _columns(kernel: Kernel, scales: Scales) -> tuple[int, ...]:
    return kernel.dims or tuple(range(scales.points.shape[1]))


def input_names(kernel: Any, names: tuple[str, ...], path: str = "") -> dict[str, tuple[str, ...]]:
    """The names of the columns that each part of a kernel acts on, by its path."""
    if names and kernel.dims is not None:
        names = tuple(names[column] for column in kernel.dims)
    found = {path: names}
    for field in ("terms", "factors"):
        for index, part in enumerate(getattr(kernel, field, ())):
            found |= input_names(part, names, f"{path}.{field}[{index}]")
    return found
