"""Reading the data's scales, for values and for operators alike."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact

from gpbasis.core.component import replace
from gpbasis.core.parameters import Fixed, is_unset, start
from gpbasis.core.trees import map_parameters, parameters_of, resolve, tie, unstated_fields
from gpbasis.data.dataset import Dataset, Rows
from gpbasis.data.fields import Field
from gpbasis.data.noise import with_start
from gpbasis.data.observations import Obs
from gpbasis.data.scales import RANKS, Guess, Scales, average, spread
from gpbasis.operators.sites import Sites

PerOutput = Float[Array, " q"]


def guesses(model: Any, dataset: Dataset) -> list[Guess]:
    """Guesses that differ in whatever is unstated, which goes by the name of its field."""
    unstated = unstated_fields(model)
    unknown_noise = any(
        block.noise is None or any(is_unset(p) for _, p in parameters_of(block.noise))
        for block in dataset.blocks
    )
    # The evidence has a narrow peak in a wavenumber, and a broad one in a length.
    count = 48 if ".wavenumber" in unstated else 8 if unstated & {".lengthscale", ".radius"} else 1
    details = np.linspace(0, 1, count)
    noises = [0.1, 0.02, 0.5] if unknown_noise else [0.1]
    ranks = range(RANKS if unstated & {".period", ".span"} else 1)
    return list(itertools.starmap(Guess, itertools.product(details, noises, ranks)))


class Survey(NamedTuple):
    dataset: Dataset
    rows: Rows
    guess: Guess
    # Which entries are plain values of the function, and their average and spread.
    is_value: Bool[Array, "n q"]
    level: Inexact[Array, " q"]
    variation: PerOutput

    @classmethod
    def of(cls, dataset: Dataset, guess: Guess | None) -> Self:
        rows = dataset.rows(with_repeats=True)
        masks = zip(rows.sites, rows.split(rows.observed), strict=True)
        is_value = jnp.concatenate([mask & (group.op is None) for group, mask in masks])
        level = average(rows.values, is_value)
        variation = spread(rows.values - level[None], is_value, level)
        return cls(dataset, rows, guess or Guess(), is_value, level, variation)

    @property
    def has_operators(self) -> bool:
        return any(group.op is not None for group in self.rows.sites)

    def scales(self, residual: Array, amplitude: Any = 1.0, may_center: bool = True) -> Scales:
        points, signal, seen, plain = [], [], [], []
        parts = map(self.rows.split, (residual.real, self.rows.observed))
        for group, values, mask in zip(self.rows.sites, *parts, strict=True):
            locations, first = group.locations(), values[:: group.width]
            first /= spread(first, mask[:: group.width], jnp.ones((), first.dtype))[None]
            points.append(locations.reshape(-1, group.inputs))
            signal.append(jnp.repeat(first, locations.shape[1], axis=0))
            seen.append(jnp.repeat(mask.reshape(len(group), -1).any(axis=1), locations.shape[1]))
            plain.append(jnp.full(len(points[-1]), group.op is None))
        size = jnp.asarray(amplitude, self.dataset.dtype)
        points, signal, seen, plain = map(jnp.concatenate, (points, signal, seen, plain))
        return Scales(points, signal, seen, plain, size, self.guess, may_center)

    def with_operator_starts(self, unit_variance: Callable[[Sites], Array]) -> Self:
        """Start each unstated coefficient where its term matters as much as the others."""
        blocks = tuple(
            _with_operator_starts(b, unit_variance, self.dataset.dtype) for b in self.dataset.blocks
        )
        if all(new is old for new, old in zip(blocks, self.dataset.blocks, strict=True)):
            return self
        return self.of(tie(replace(self.dataset, blocks=blocks)), self.guess)

    def sizes(
        self, residual: Array, unit_variance: Callable[[Sites], Array]
    ) -> tuple[PerOutput, Dataset]:
        """The function's likely standard deviation, and the data with their noise started.

        `unit_variance` gives the rows' variances under a prior of amplitude 1. It converts each
        operator's units to the function's.
        """
        size = spread(residual, self.is_value, self.level)
        if len(size) > 1:
            # A constant output takes no part in a fit, so it starts where it would end.
            size *= jnp.where(jnp.any(residual != 0, axis=0), 1, jnp.finfo(size.dtype).eps)
        scatter = spread(residual - average(residual, self.is_value)[None], self.is_value, size)
        typical = []
        if self.has_operators:
            found = []
            parts = map(self.rows.split, (residual, self.rows.observed))
            for group, values, mask in zip(self.rows.sites, *parts, strict=True):
                variance = jnp.ones((len(values), 1), size.dtype)
                if group.op is not None:
                    variance = unit_variance(group)[:, None]
                    typical.append(jnp.sqrt(average(variance, mask.any(axis=1, keepdims=True))))
                ratio = jnp.abs(values) ** 2 / jnp.where(variance > 0, variance, 1)
                found.append(average(ratio, mask & (variance > 0)))
            # Rows of zeros, such as a homogeneous equation's, say nothing about the size.
            square = jnp.max(jnp.stack(found), axis=0)
            size = scatter = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), size)

        levels, gains = [], iter(typical)
        for block in self.dataset.blocks:
            level = scatter
            if block.op is not None:
                y, mask = (jnp.reshape(a, (len(block.y), -1)) for a in (block.y, block.mask))
                floor = jnp.repeat(size * next(gains), block._width)
                level = spread(_less_a_constant(block, jnp.where(mask, y, 0), mask), mask, floor)
            levels.append((self.guess.noise * level).reshape(block.y.shape[1:]).astype(size.dtype))
        return size, replace(
            self.dataset, blocks=tuple(map(self._started, self.dataset.blocks, levels))
        )

    def _started(self, block: Obs, level: Array) -> Obs:
        """The block with any unknown noise at `level`, which is shaped like one row of its y."""
        if not isinstance(block.noise, Field):
            return replace(block, noise=with_start(block.noise, level))
        own = self.of(replace(self.dataset, blocks=(block,), used=(None,), kept=(None,)), None)
        return replace(block, noise=block.noise._started(own.scales(own.rows.values), level))


def _less_a_constant(block: Obs, y: Array, mask: Array) -> Array:
    """Each column of y, less what a constant function explains of it, as in an integral."""
    gain = resolve(block._clean_sites(), y.real.dtype).measure(lambda x: jnp.ones((), x.dtype))
    gain = jnp.where(mask, jnp.tile(gain.reshape(len(y), -1), (1, math.prod(block.outputs))), 0)
    square = jnp.sum(gain**2, axis=0, keepdims=True)
    rest = y - gain * jnp.sum(gain * y, axis=0, keepdims=True) / jnp.where(square > 0, square, 1)
    return jnp.where(jnp.sum(mask, axis=0, keepdims=True) > 2, rest, y)


def _with_operator_starts(
    block: Obs, unit_variance: Callable[[Sites], Array], dtype: np.dtype
) -> Obs:
    if not any(is_unset(parameter) for _, parameter in parameters_of(block.op)):
        return block

    def variance(value: Array, varied: Any) -> Array:
        def trial(p: Any) -> Any:
            if not is_unset(p):
                return p
            return Fixed(value * (p is varied or (p.name is not None and p.name == varied.name)))

        filled = replace(block, op=map_parameters(trial, block.op))._clean_sites()
        middle = filled.map_rows(lambda array: array[len(array) // 2][None])
        return jnp.sum(unit_variance(resolve(middle, dtype)))

    def started(parameter: Any) -> Any:
        if not is_unset(parameter):
            return parameter
        decades = 40 if dtype == np.float64 else 10
        trials = jnp.asarray(np.append(0, np.logspace(-decades, decades, 8 * decades)), dtype)
        found = jax.vmap(lambda value: variance(value, parameter))(trials)
        matters = (found[0] > 0) & (jnp.abs(found - found[0]) > found[0])
        return start(parameter, jnp.where(matters.any(), trials[jnp.argmax(matters)], 1))

    return replace(block, op=map_parameters(started, block.op))
