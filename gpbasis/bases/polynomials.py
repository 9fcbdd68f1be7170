"""Polynomial families, each by its three-term recurrence, of a total degree in several inputs."""

import abc
import functools
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.bases import rules
from gpbasis.bases.base import Basis, Terms
from gpbasis.bases.rules import Rule
from gpbasis.core.arrays import as_count
from gpbasis.core.component import replace
from gpbasis.core.parameters import Parameter, as_known, require_positive, shape_of
from gpbasis.core.precision import namespace
from gpbasis.data.scales import Scales

_STANDARD_DOMAIN = np.array([-1.0, 1.0])


def total_degree_indices(inputs: int, degree: int) -> np.ndarray:
    """Every row of degrees that sums to at most `degree`, by total and then first input first."""
    rows = np.zeros((1, 0), int)
    for _ in range(inputs):
        parts = [(rows[rows.sum(axis=1) <= degree - k], k) for k in range(degree, -1, -1)]
        rows = np.concatenate([np.c_[np.full(len(rest), k), rest] for rest, k in parts])
    return rows[np.argsort(rows.sum(axis=1), kind="stable")]


class _Family(Basis):
    """φₖ₊₁ = (aₖ t + bₖ) φₖ − cₖ φₖ₋₁ in t = (x − center) / scale, from φ₀ = 1."""

    degree: int = eqx.field(static=True)
    # The number of inputs that a model found in its data.
    bound_inputs: int | None = eqx.field(static=True, repr=False)

    def __init__(self, degree: int) -> None:
        self.degree, self.bound_inputs = as_count(degree, "degree"), None

    @abc.abstractmethod
    def _recurrence(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...

    @abc.abstractmethod
    def _frame(self, inputs: int) -> tuple[Any, Any]:
        """The center and scale of each input."""

    @property
    def _stated_inputs(self) -> int | None:
        return None

    @property
    def _inputs(self) -> int:
        return self._stated_inputs or self.bound_inputs or 1

    @property
    def indices(self) -> np.ndarray:
        return total_degree_indices(self._inputs, self.degree)

    def _size(self, inputs: int) -> int:
        return math.comb(inputs + self.degree, inputs)

    def _check(self, inputs: int, order: int) -> None:
        if self._stated_inputs not in (None, inputs):
            raise ValueError(f"{self!r} is for {self._stated_inputs} input(s), but x has {inputs}.")

    def _with_starts(self, scales: Scales) -> Self:
        return replace(self, bound_inputs=scales.points.shape[1])

    def _univariate(self, t: Array) -> Array:
        """Each degree at each entry of t, along a new first axis."""

        def step(pair: tuple[Array, Array], abc: Array) -> tuple[tuple[Array, Array], Array]:
            return (pair[1], (abc[0] * t + abc[1]) * pair[1] - abc[2] * pair[0]), pair[1]

        table = jnp.asarray(np.stack(self._recurrence(), axis=1), t.dtype)
        return jax.lax.scan(step, (jnp.zeros_like(t), jnp.ones_like(t)), table)[1]

    def _terms(self, x: Array) -> Terms:
        center, scale = (jnp.asarray(a, x.dtype) for a in self._frame(len(x)))
        t = (x - center) / scale
        if len(x) == 1:
            return self._univariate(t[0])
        table, degrees = self._univariate(t), total_degree_indices(len(x), self.degree)
        return functools.reduce(jnp.multiply, (table[degrees[:, k], k] for k in range(len(x))))

    @property
    def _exact_nodes(self) -> int:
        return self.degree + 1

    def _constant(self, inputs: int) -> np.ndarray:
        return np.eye(1, self._size(inputs))[0]


class Monomial(_Family):
    """Raw powers 1, x, x², … They are ill-conditioned at high degree: prefer `Legendre`.

    >>> Monomial(3)(2.0).tolist()
    [1.0, 2.0, 4.0, 8.0]
    """

    __init__ = _Family.__init__

    def _recurrence(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        zeros = np.zeros(self.degree + 1)
        return zeros + 1, zeros, zeros

    def _frame(self, inputs: int) -> tuple[Any, Any]:
        return np.zeros(inputs), np.ones(inputs)

    def _rules(self, n: int, *, unweighted: bool) -> list[Rule]:
        return [rules.piecewise_legendre(_STANDARD_DOMAIN, n)] * self._inputs


class Linear(Monomial):
    """1, x₁ … x_d."""

    degree: int = eqx.field(static=True, repr=False)

    def __init__(self) -> None:
        super().__init__(1)

    def _terms(self, x: Array) -> Terms:
        return jnp.concatenate([jnp.ones(1, x.dtype), x])


class _Orthonormal(_Family):
    """The polynomials with t φₖ = βₖ₊₁ φₖ₊₁ + αₖ φₖ + βₖ φₖ₋₁, orthonormal under a density."""

    __init__ = _Family.__init__

    @abc.abstractmethod
    def _jacobi(self, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """αₖ and βₖ₊₁."""

    @abc.abstractmethod
    def _unweighted_rule(self, n: int) -> Rule:
        """A rule in t for a weight of 1."""

    def _gauss(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        alpha, beta = self._jacobi(np.arange(float(n)))
        return rules.gauss(tuple(alpha.tolist()), tuple(beta[:-1].tolist()))

    def _recurrence(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        alpha, beta = self._jacobi(np.arange(self.degree + 1.0))
        return 1 / beta, -alpha / beta, np.append(0, beta[:-1]) / beta

    def _rules(self, n: int, *, unweighted: bool) -> list[Rule]:
        nodes, log_weights = self._gauss(n)
        rule = self._unweighted_rule(n) if unweighted else Rule(nodes, np.exp(log_weights))
        frames = zip(*self._frame(self._inputs), strict=True)
        return [rule.mapped(center, scale, is_density=not unweighted) for center, scale in frames]

    @property
    def _is_orthonormal(self) -> bool:
        return True


class _OnInterval(_Orthonormal):
    domain: Any

    def __init__(self, degree: int, domain: Any = None) -> None:
        super().__init__(degree)
        self.domain = rules.as_domain(domain)

    @property
    def _stated_inputs(self) -> int | None:
        return len(self.domain) if self.domain is not None and self.domain.ndim == 2 else None

    def _frame(self, inputs: int) -> tuple[Any, Any]:
        low, high = rules.ends(_STANDARD_DOMAIN if self.domain is None else self.domain, inputs)
        return (low + high) / 2, (high - low) / 2

    def _with_starts(self, scales: Scales) -> Self:
        bound = super()._with_starts(scales)
        return replace(bound, domain=scales.range()) if self.domain is None else bound

    def _on_standard_domain(self) -> Self:
        return replace(self, domain=_STANDARD_DOMAIN) if self.domain is None else self

    def _unweighted_rule(self, n: int) -> Rule:
        return rules.piecewise_legendre(_STANDARD_DOMAIN, n)


class Legendre(_OnInterval):
    """√(2k + 1) Pₖ, orthonormal under the uniform density on `domain`.

    `domain` is `(low, high)`, or one such pair for each input. `None` means the data's range in a
    model, and (−1, 1) otherwise.

    >>> (Legendre(2)(1.0) ** 2).round(12).tolist()
    [1.0, 3.0, 5.0]
    """

    __init__ = _OnInterval.__init__

    def _jacobi(self, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 0 * k, (k + 1) / np.sqrt((2 * k + 1) * (2 * k + 3))


class Chebyshev(_OnInterval):
    """1, then √2 Tₖ, orthonormal under the arcsine density on `domain`, as in `Legendre`."""

    __init__ = _OnInterval.__init__

    def _jacobi(self, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 0 * k, np.where(k == 0, 0.5**0.5, 0.5)


class _Unbounded(_Orthonormal):
    center: Any
    scale: Any

    def __init__(self, degree: int, center: Any = 0.0, scale: Any = 1.0) -> None:
        super().__init__(degree)
        self.center = as_known(center, "center")
        self.scale = as_known(scale, "scale")
        if not isinstance(scale, Parameter):
            require_positive(self.scale, "scale")
        shapes = {shape_of(self.center), shape_of(self.scale)} - {()}
        if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
            raise ValueError(f"center and scale must be numbers or (d,), but have shapes {shapes}.")

    @property
    def _stated_inputs(self) -> int | None:
        return max((*shape_of(self.center), *shape_of(self.scale)), default=None)

    def _frame(self, inputs: int) -> tuple[Any, Any]:
        xp = namespace(self)
        return xp.broadcast_to(self.center, (inputs,)), xp.broadcast_to(self.scale, (inputs,))


class Hermite(_Unbounded):
    """Heₖ / √k!, orthonormal under the normal density of mean `center` and sd `scale`."""

    __init__ = _Unbounded.__init__

    def _jacobi(self, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 0 * k, np.sqrt(k + 1)

    def _unweighted_rule(self, n: int) -> Rule:
        t, log_weights = self._gauss(n)
        return Rule(t, np.exp(log_weights + t**2 / 2) * np.sqrt(2 * np.pi))


class Laguerre(_Unbounded):
    """Lₖ, orthonormal under the exponential density that starts at `center` with mean `scale`."""

    __init__ = _Unbounded.__init__

    def _jacobi(self, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 2 * k + 1, -(k + 1)

    def _unweighted_rule(self, n: int) -> Rule:
        t, log_weights = self._gauss(n)
        return Rule(t, np.exp(log_weights + t))


class HermiteFunction(_Unbounded):
    """Hₖ(t) exp(−t²/2), normalised: orthonormal on the whole line under a weight of 1."""

    __init__ = _Unbounded.__init__

    def _jacobi(self, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 0 * k, np.sqrt((k + 1) / 2)

    def _univariate(self, t: Array) -> Array:
        # The polynomial overflows where the Gaussian underflows, so their sizes meet as logarithms.
        def step(state: tuple[Array, ...], abc: Array) -> tuple[tuple[Array, ...], Array]:
            previous, current, log_size = state
            following = abc[0] * t * current - abc[2] * previous
            growth = jax.lax.stop_gradient(jnp.maximum(jnp.abs(following), 1))
            state = current / growth, following / growth, log_size + jnp.log(growth)
            return state, current * jnp.exp(log_size)

        table = jnp.asarray(np.stack(self._recurrence(), axis=1), t.dtype)
        first = jnp.zeros_like(t), jnp.ones_like(t), -(t**2) / 2 - math.log(math.pi) / 4
        return jax.lax.scan(step, first, table)[1]

    def _terms(self, x: Array) -> Terms:
        return super()._terms(x) / jnp.sqrt(jnp.prod(self._frame(len(x))[1]))

    def _unweighted_rule(self, n: int) -> Rule:
        t, log_weights = self._gauss(n)
        return Rule(t, np.exp(log_weights + t**2) * np.sqrt(np.pi))

    def _rules(self, n: int, *, unweighted: bool) -> list[Rule]:
        return super()._rules(n, unweighted=True)

    @property
    def _has_density(self) -> bool:
        return False

    def _constant(self, inputs: int) -> np.ndarray:
        return np.zeros(self._size(inputs))

    def _pooled(self, squares: Array, inputs: int) -> Array:
        return jnp.full_like(squares, squares.mean())
