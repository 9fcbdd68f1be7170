"""What a kernel is."""

import abc
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

import gpbasis.kernels.features as features
from gpbasis.core.arrays import in_one_precision
from gpbasis.core.compiling import compiled
from gpbasis.core.component import Component, replace
from gpbasis.core.memory import require_memory
from gpbasis.core.parameters import Free, is_unset, shape_of, start
from gpbasis.core.precision import boundary
from gpbasis.core.trees import adopt, resolve, unstated_fields
from gpbasis.data.scales import Scales

Point = Float[Array, " d"]
Points = Float[Array, "n d"]
Scalar = Float[Array, ""]
Block = Float[Array, "n m"]


def as_dims(dims: Any) -> tuple[int, ...] | None:
    if dims is None:
        return None
    columns = np.atleast_1d(dims)
    if columns.ndim != 1 or columns.dtype.kind not in "iu":
        raise TypeError(f"dims must be a column number or a list of them, but is {dims!r}.")
    return tuple(columns.tolist())


class Kernel(Component):
    """A covariance function of two points.

    A subclass needs only `__call__`, which sees two arrays of shape `(d,)`, already cut to
    `dims`, and sees parameter fields as plain arrays. Bare numbers stay fixed.

    >>> import gpbasis as gb
    >>> class Cauchy(Kernel):
    ...     lengthscale: gb.Positive
    ...     def __call__(self, x, x2):
    ...         return 1 / (1 + jnp.sum((x - x2) ** 2) / self.lengthscale**2)
    >>> float(Cauchy(gb.Positive(2.0))(0.0, 2.0))
    0.5
    """

    dims: Any = eqx.field(static=True, default=None, kw_only=True, converter=as_dims)

    # How many derivatives the kernel's functions have.
    smoothness: ClassVar[float] = math.inf
    # Whether adding a constant to a sample keeps what the kernel promises of it.
    _allows_constant: ClassVar[bool] = True
    # Fields that hold one value for all inputs, or one for each.
    _per_input: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__call__" in vars(cls):
            cls.__call__ = _with_plain_arguments(vars(cls)["__call__"])
            # An inherited shortcut would compute the parent's formula.
            for shortcut in {"_block", "_features"} - set(vars(cls)):
                setattr(cls, shortcut, getattr(Kernel, shortcut))

    @abc.abstractmethod
    def __call__(self, x: Any, x2: Any) -> Any:
        """The covariance of the function's values at two points."""

    def matrix(self, X: Any, X2: Any = None) -> Block:
        """The covariances between the rows of X and those of X2, or of X with itself."""
        arrays = in_one_precision(self, X, X if X2 is None else X2)
        first, second = (a.reshape(-1, 1) if a.ndim < 2 else a for a in arrays)
        if first.ndim != 2 or first.shape[1:] != second.shape[1:]:
            shapes = " and ".join(str(array.shape) for array in arrays)
            raise ValueError(f"X and X2 must be (n, d) and (m, d), but are {shapes}.")
        check_inputs(self, first.shape[1])
        require_memory(
            2 * len(first) * len(second) * first.dtype.itemsize,
            f"A kernel matrix of {len(first):,} × {len(second):,}",
            "Ask for fewer rows at a time.",
        )
        return _matrix(first, second, adopt(self))

    def __add__(self, other: "Kernel") -> "Kernel":
        return _combined().Sum(self, other)

    def __radd__(self, other: Any) -> "Kernel":
        # The built-in sum starts from 0.
        return self if np.isscalar(other) and not other else self + cast(Kernel, other)

    def __mul__(self, other: "Kernel") -> "Kernel":
        return _combined().Product(self, other)

    def __rmul__(self, other: Any) -> "Kernel":
        return _combined().Product(other, self)

    def _block(self, X: Points, X2: Points) -> Block:
        """`__call__` for all pairs. Override it where whole blocks can be had faster."""
        return jax.vmap(lambda x: jax.vmap(lambda x2: self(x, x2))(X2))(X)

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        """`count` random features of a resolved kernel. Override it where they are known."""
        return features.by_interpolation(key, adopt(self), scales, count)

    def _check(self, inputs: int) -> None:
        """Refuse points of this many columns, counted after `dims`, if they do not suit."""

    def _parts(self) -> Iterator["Kernel"]:
        """The kernels that this one is built from."""
        nodes = jax.tree.leaves(list(vars(self).values()), is_leaf=lambda n: isinstance(n, Kernel))
        return (node for node in nodes if isinstance(node, Kernel))

    def _with_starts(self, scales: Scales) -> Self:
        """Start what is unstated from the data, going by the field's name."""
        starts = {
            "lengthscale": scales.lengthscale,
            "amplitude": lambda: scales.amplitude,
            "variance": lambda: scales.amplitude**2,
        }
        fields = {}
        for name, value in vars(self).items():
            if isinstance(value, Kernel):
                fields[name] = with_starts(value, scales)
            elif name in starts and is_unset(value):
                fields[name] = start(value, starts[name]())
        return replace(self, **fields)

    def _with_unit_amplitude(self, scales: Scales) -> Self:
        """This kernel as a factor, when another factor already learns the product's size."""
        amplitude = getattr(self, "amplitude", None)
        unstated = isinstance(amplitude, Free) and amplitude.raw is None and amplitude.implicit
        return replace(self, amplitude=np.ones(())) if unstated else self


def _combined() -> Any:
    # Sums and products are kernels themselves, so their module has to import this one first.
    return importlib.import_module("gpbasis.kernels.combined")


def select(kernel: Kernel, *arrays: Array) -> tuple[Any, ...]:
    """The kernel without its `dims`, and the columns that it acts on."""
    if kernel.dims is None:
        return kernel, *arrays
    return replace(kernel, dims=None), *(array[..., np.array(kernel.dims)] for array in arrays)


def block(kernel: Kernel, X: Points, X2: Points) -> Block:
    """The matrix of a resolved kernel."""
    kernel, X, X2 = select(kernel, X, X2)
    return kernel._block(X, X2)


def random_features(kernel: Kernel, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
    own = replace(kernel, dims=None)._features(key, scales.columns(kernel.dims), count)
    if kernel.dims is None:
        return own
    return features.after(own, Partial(_columns_of, np.array(kernel.dims, np.int32)))


def _columns_of(columns: Array, x: Array) -> Array:
    return x[columns]


def diagonal(kernel: Kernel, X: Points) -> Float[Array, " n"]:
    return jax.vmap(lambda x: kernel(x, x))(X)


def with_starts(kernel: Kernel, scales: Scales) -> Kernel:
    return kernel._with_starts(scales.columns(kernel.dims))


def walk(kernel: Kernel) -> Iterator[Kernel]:
    yield kernel
    for part in kernel._parts():
        yield from walk(part)


def unstated(kernel: Kernel, field: str) -> bool:
    """Whether a field of this name waits for its start anywhere in the kernel."""
    return f".{field}" in unstated_fields(kernel)


def check_inputs(kernel: Kernel, inputs: int) -> None:
    """Refuse `dims` or per-input parameters that do not suit points of this many columns."""
    name = type(kernel).__name__
    if kernel.dims is not None:
        if not all(-inputs <= column < inputs for column in kernel.dims):
            raise ValueError(f"{name} has dims={list(kernel.dims)}, but x has {inputs} column(s).")
        inputs = len(kernel.dims)
    for field in kernel._per_input:
        shape = shape_of(getattr(kernel, field))
        if shape not in ((), (inputs,)):
            raise ValueError(
                f"{name}'s {field} has shape {shape}, but the kernel acts on {inputs} column(s): "
                f"give one number, or shape ({inputs},)."
            )
    kernel._check(inputs)


def check_order(kernel: Kernel, order: int) -> None:
    for part in walk(kernel):
        if order > part.smoothness:
            smoother = {1: "Matern32, Matern52 or RBF", 2: "Matern52 or RBF", 3: "Matern72 or RBF"}
            raise ValueError(
                f"{type(part).__name__} describes functions with {part.smoothness} derivative(s), "
                f"too few for an operator of order {order}. Use {smoother.get(order, 'RBF')}."
            )


def as_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel):
        hint = f" Write {kernel.__name__}()." if isinstance(kernel, type) else ""
        raise TypeError(f"Expected an instance of kernels.Kernel, but got {kernel!r}.{hint}")
    return adopt(kernel)


@boundary
@compiled
def _matrix(X: Points, X2: Points, kernel: Kernel) -> Block:
    return block(resolve(kernel, X.dtype), X, X2)


def _with_plain_arguments(formula: Callable[..., Any]) -> Any:
    """Let a formula for two plain vectors take what users pass, and honour `dims`."""

    @boundary
    def evaluate(x: Point, x2: Point, kernel: Kernel) -> Scalar:
        plain = select(resolve(kernel, x.dtype), jnp.asarray(x), jnp.asarray(x2))
        value = jnp.asarray(formula(*plain), x.dtype)
        if value.size != 1:
            raise ValueError(
                f"{type(kernel).__name__} must give one number for two points, but gave shape "
                f"{value.shape}."
            )
        return value.reshape(())

    @functools.wraps(formula)
    def call(self: Kernel, x: Any, x2: Any) -> Scalar:
        x, x2 = (p.reshape(1) if p.ndim == 0 else p for p in in_one_precision(self, x, x2))
        if x.ndim != 1 or x.shape != x2.shape:
            raise ValueError(
                f"A kernel takes two points of one shape (d,), but got {x.shape} and {x2.shape}. "
                "Use .matrix for many points."
            )
        check_inputs(self, len(x))
        return evaluate(x, x2, self)

    return call
