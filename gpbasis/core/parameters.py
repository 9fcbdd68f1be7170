"""Parameter types: a value, the unconstrained coordinate it trains in, a prior and a name."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike

from gpbasis.core.arrays import as_finite
from gpbasis.core.component import Component, describe, hold_static, replace
from gpbasis.core.precision import is_traced, namespace, to_host

# A `Parameter` as the user sees it, and a plain array once a computation has resolved it.
Hyperparameter = Any


class Parameter(Component):
    """A number or array with a role in a fit. `value` reads it in natural units."""

    @property
    @abc.abstractmethod
    def value(self) -> Any: ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype=dtype)

    def __float__(self) -> float:
        return np.asarray(self.value).item()


class Fixed(Parameter):
    """A value that a fit leaves bit-identical."""

    held: Any

    def __init__(self, value: ArrayLike | Any) -> None:
        self.held = as_finite(value, "A Fixed value")

    @property
    def value(self) -> Any:
        return self.held

    def __repr__(self) -> str:
        return f"Fixed({describe(self.held)})"


class Free(Parameter):
    """A parameter that trains, stored as its unconstrained coordinate `raw`."""

    raw: Any
    prior: Any
    # The change of `raw` that matters about as much as any other parameter's. None means 1.
    stride: Any
    name: str | None = eqx.field(static=True)
    # Made by gpbasis from a plain number or None, so the user never held it as one object.
    implicit: bool = eqx.field(static=True)

    def __init__(self, value: Any = None, prior: Any = None, name: str | None = None) -> None:
        if prior is not None and not hasattr(prior, "log_prob"):
            raise TypeError(f"A prior needs a log_prob method, which {prior!r} lacks.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"A parameter's name must be a string, but is {name!r}.")
        self.raw = None if value is None else self._checked_raw(value, name or "The value")
        self.prior = jax.tree.map(hold_static, prior)
        self.stride = None
        self.name = name
        self.implicit = False

    @abc.abstractmethod
    def _to_raw(self, value: Any) -> Any: ...

    @abc.abstractmethod
    def _from_raw(self, raw: Any) -> Any: ...

    @abc.abstractmethod
    def _log_jacobian(self, raw: Any) -> Any: ...

    def _check(self, value: np.ndarray, label: str) -> None:
        """Raise if a concrete value is outside the parameter's range."""

    def _checked_raw(self, value: Any, label: str) -> Any:
        value = as_finite(value, label)
        if not is_traced(value):
            self._check(value, label)
        return self._to_raw(value)

    @property
    def value(self) -> Any:
        """The natural value, or None while it waits for a start from the data."""
        return None if self.raw is None else self._from_raw(to_host(self.raw))

    def started_at(self, value: Any) -> Self:
        """This parameter, given `value` if it has none yet."""
        return self if self.raw is not None else replace(self, raw=self._to_raw(value))

    def __repr__(self) -> str:
        parts = [] if self.raw is None else [describe(self.value)]
        parts += [f"{k}={v!r}" for k, v in (("prior", self.prior), ("name", self.name)) if v]
        return f"{type(self).__name__}({', '.join(parts)})"


class Positive(Free):
    """A value above zero, trained as its logarithm. `None` starts it from the data.

    >>> Positive(2.0, name="wavenumber")
    Positive(2, name='wavenumber')
    """

    __init__ = Free.__init__

    def _check(self, value: np.ndarray, label: str) -> None:
        require_positive(value, label)

    def _to_raw(self, value: Any) -> Any:
        return namespace(value).log(value)

    def _from_raw(self, raw: Any) -> Any:
        return namespace(raw).exp(raw)

    def _log_jacobian(self, raw: Any) -> Any:
        return raw


class Real(Free):
    """A value of either sign. `None` starts it from the data."""

    __init__ = Free.__init__

    def _to_raw(self, value: Any) -> Any:
        return value

    def _from_raw(self, raw: Any) -> Any:
        return raw

    def _log_jacobian(self, raw: Any) -> Any:
        return 0 * raw


class Latent(Real):
    """Numbers of order 1 that make up a function and mean nothing alone, like a network's weights.

    They train, but have no place in `params`, and `laplace` holds them at their optimum.
    """

    __init__ = Free.__init__

    def __repr__(self) -> str:
        return f"Latent{shape_of(self)}"


class Bounded(Free):
    """A value strictly between `low` and `high`, trained as the logit of its position."""

    low: Any
    high: Any

    def __init__(
        self, value: Any, low: Any, high: Any, prior: Any = None, name: str | None = None
    ) -> None:
        self.low, self.high = as_finite(low, "low"), as_finite(high, "high")
        super().__init__((self.low + self.high) / 2 if value is None else value, prior, name)
        # With the value's own shape, the ends still fit it once both have a batch axis.
        xp = namespace(self.low, self.high)
        self.low, self.high = (xp.broadcast_to(e, self.raw.shape) for e in (self.low, self.high))

    def _check(self, value: np.ndarray, label: str) -> None:
        if not is_traced(self.low, self.high) and np.any(
            (value <= self.low) | (value >= self.high)
        ):
            raise ValueError(
                f"{label} must lie strictly between low={self.low} and high={self.high}, "
                f"but is {value}."
            )

    def _to_raw(self, value: Any) -> Any:
        odds = (value - self.low) / (self.high - value)
        return namespace(odds).log(odds)

    def _from_raw(self, raw: Any) -> Any:
        xp = namespace(raw, self.low, self.high)
        low, high = (xp.broadcast_to(end, raw.shape) for end in (self.low, self.high))
        return xp.minimum(low + (high - low) * xp.exp(-xp.logaddexp(0, -raw)), high)

    def _log_jacobian(self, raw: Any) -> Any:
        xp = namespace(raw, self.low, self.high)
        log_width = xp.broadcast_to(xp.log(self.high - self.low), raw.shape)
        return log_width - xp.logaddexp(0, raw) - xp.logaddexp(0, -raw)

    def __repr__(self) -> str:
        return f"Bounded({', '.join(describe(v) for v in (self.value, self.low, self.high))})"


def require_positive(value: Any, label: str) -> None:
    if not is_traced(value) and np.any(value <= 0):
        raise ValueError(f"{label} must be positive, but is {value}.")


def as_positive(value: Any, label: str) -> Parameter:
    """A hyperparameter as the user gave it: a parameter, a starting value, or None."""
    if isinstance(value, Parameter):
        if getattr(value, "raw", True) is not None and not is_traced(value):
            require_positive(value.value, label)
        return value
    parameter = Positive()
    raw = None if value is None else parameter._checked_raw(value, label)
    return replace(parameter, raw=raw, implicit=True)


def as_known(value: Any, label: str) -> Any:
    """A number that stays as it is, unless it is a parameter or None."""
    return value if value is None or isinstance(value, Parameter) else as_finite(value, label)


def as_positive_scalar(value: Any, label: str) -> Parameter:
    parameter = as_positive(value, label)
    if shape_of(parameter) != ():
        raise ValueError(f"{label} must be one number, but has shape {shape_of(parameter)}.")
    return parameter


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of a parameter or array, and `()` for one that has no value yet."""
    return getattr(getattr(value, "raw", getattr(value, "held", value)), "shape", ())


def is_unset(value: Any) -> bool:
    """Whether this is a parameter that waits for a start from the data."""
    return isinstance(value, Free) and value.raw is None


def start(value: Any, at: Any) -> Any:
    """`value`, given the start `at` if it is a parameter that waits for one."""
    return value.started_at(at) if is_unset(value) else value
