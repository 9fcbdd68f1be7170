"""Nonlinear dimension reduction by an autoencoder."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from gpbasis.core.arrays import as_count
from gpbasis.core.compiling import compiled
from gpbasis.core.precision import boundary, to_host
from gpbasis.core.storable import storable
from gpbasis.core.streaming import map_chunks
from gpbasis.data.labels import Labels
from gpbasis.data.scales import Standardizer
from gpbasis.inference.descent import Descent, annealed_adam
from gpbasis.inference.engines import OneDevice
from gpbasis.inference.fitting import run
from gpbasis.inference.search import Settings
from gpbasis.nested.perceptron import (
    as_key,
    as_seed,
    as_widths,
    forward,
    layer_sizes,
    random_weights,
)
from gpbasis.nested.reduction import as_table, by_rows
from gpbasis.operators.sites import Sites

_BATCH_SIZE = 128
_WEIGHT_DECAY = 1e-3


@storable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Autoencoder:
    """An encoder and a decoder, each the principal components plus a tanh network.

    Attributes:
        unexplained: The fraction of the standardised data's variance that a round trip loses.
    """

    unexplained: Any
    _weights: Any
    _components: Any
    _standardizer: Standardizer
    _widths: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    _labels: Labels = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self._components.dtype

    @boundary
    def transform(self, x: Any) -> Any:
        """The codes `(n, rank)` of the rows of x."""
        encode = functools.partial(_apply, Autoencoder._encode_raw, self)
        return by_rows(encode, self._labels.ordered(x), len(self._components), self.dtype)

    @boundary
    def inverse_transform(self, codes: Any) -> Any:
        """The points `(n, d)` that these codes stand for."""
        decode = functools.partial(_apply, Autoencoder._decode_raw, self)
        return by_rows(decode, codes, self._components.shape[1], self.dtype)

    def __repr__(self) -> str:
        inputs, rank = self._components.shape
        return f"Autoencoder({inputs} to {rank}, unexplained={self.unexplained:.2%})"

    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        inward = (len(self._components), *self._widths, self._components.shape[1])
        return inward, inward[::-1]

    def _network(self, half: int, x: Array) -> Array:
        halves = jnp.split(self._weights, [sum(layer_sizes(self._shapes()[0]))])
        return forward(halves[half], self._shapes()[half], x)

    def _encode(self, standard: Array) -> Array:
        return standard @ self._components + self._network(0, standard)

    def _decode(self, codes: Array) -> Array:
        return codes @ self._components.T + self._network(1, codes)

    def _encode_raw(self, x: Array) -> Array:
        return self._encode(jax.vmap(self._standardizer)(x))

    def _decode_raw(self, codes: Array) -> Array:
        frame = self._standardizer
        return frame.center[None] + frame.scale[None] * self._decode(codes)


@functools.partial(compiled, static_argnums=0)
def _apply(half: Any, coder: Autoencoder, sites: Sites) -> Array:
    return map_chunks(lambda part: half(coder, part.x), sites, max(coder._shapes()[0]))


class _Reconstruction(eqx.Module):
    coder: Autoencoder
    standard: Array
    is_stochastic = True

    def __call__(self, weights: Array, key: PRNGKeyArray) -> Array:
        coder = dataclasses.replace(self.coder, _weights=weights)
        rows = self.standard[
            jax.random.randint(key, (_BATCH_SIZE,), 0, len(self.standard), jnp.int32)
        ]
        error = jnp.mean(jnp.sum((coder._decode(coder._encode(rows)) - rows) ** 2, axis=1))
        return error + _WEIGHT_DECAY * jnp.sum(weights**2) / len(self.standard)


def autoencoder(
    x: Any,
    rank: int,
    *,
    key: PRNGKeyArray,
    widths: Any = (64, 32),
    steps: int = 8000,
    progress: bool | None = None,
) -> Autoencoder:
    """Learn to compress the rows of x to `rank` numbers, starting from principal components.

    Each column is standardised, so all count equally whatever their units. `widths` lists the
    encoder's hidden layers, which the decoder mirrors, and `steps` counts minibatches.
    """
    table, rank, labels = as_table(x, rank)
    if rank > table.shape[1]:
        raise ValueError(f"rank is {rank}, but x has only {table.shape[1]} column(s).")
    steps = as_count(steps, "steps")
    settings = Settings(annealed_adam(steps), steps, 0, as_key(as_seed(key)))
    return _trained(table, rank, as_widths(widths), labels, settings, progress)


@boundary
def _trained(
    table: np.ndarray, rank: int, widths: tuple, labels: Labels, settings: Settings, progress: Any
) -> Autoencoder:
    frame = to_host(jax.jit(Standardizer.of_points)(table))
    standard = (table - frame.center) / frame.scale
    components = np.linalg.eigh(standard.T @ standard)[1][:, : -rank - 1 : -1]
    components = components * np.where(np.sum(components**3, axis=0) < 0, -1, 1).astype(table.dtype)
    coder = Autoencoder(0.0, None, components, frame, widths, labels)

    # The last layer of each half starts at 0, which leaves the principal components.
    sizes = [layer_sizes(shape) for shape in coder._shapes()]
    spread = np.concatenate([np.repeat(np.arange(len(s)) < len(s) - 1, s) for s in sizes])
    weights = to_host(random_weights(as_seed(settings.key), spread.shape, table.dtype)) * spread
    descent = to_host(_descent_at(weights, settings.optimizer, settings.key, settings.capacity))
    end = run(OneDevice(_Reconstruction(coder, standard)), descent, settings, progress)
    coder = dataclasses.replace(coder, _weights=end.best.z)
    lost = (coder.inverse_transform(coder.transform(table)) - table) / frame.scale
    return dataclasses.replace(coder, unexplained=np.sum(lost**2) / (np.sum(standard**2) or 1))


_descent_at = jax.jit(Descent.at, static_argnums=(1, 3))
