"""What exact and sparse Gaussian processes share: a kernel, a mean, and their starts."""

import itertools
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.core.component import replace
from gpbasis.core.parameters import Hyperparameter, as_positive, is_unset, shape_of, start
from gpbasis.core.trees import adopt, parameters_of, resolve
from gpbasis.data.dataset import Dataset
from gpbasis.data.scales import Guess, Scales, average, spread
from gpbasis.kernels.base import Kernel, check_inputs, unstated, with_starts
from gpbasis.kernels.periodic import PERIOD_RANKS
from gpbasis.models.base import Model
from gpbasis.models.mean import as_mean, check_mean, mean_at, with_mean_start


class Process(Model):
    """A Gaussian process prior. The kernel describes the first output, and any others differ
    from it by the factors `output_scale`."""

    kernel: Kernel
    mean: Any
    output_scale: Hyperparameter

    def __init__(self, kernel: Kernel, mean: Any = None) -> None:
        if not isinstance(kernel, Kernel):
            hint = f" Write {kernel.__name__}()." if isinstance(kernel, type) else ""
            raise TypeError(f"Expected an instance of kernels.Kernel, but got {kernel!r}.{hint}")
        self.kernel, self.mean, self.output_scale = adopt(kernel), as_mean(mean), None

    def _check(self, dataset: Dataset) -> None:
        check_inputs(self.kernel, dataset.inputs)
        check_mean(self.mean, dataset.outputs)
        if self.output_scale is not None:
            outputs = (shape_of(self.output_scale)[0] + 1,)
            if outputs != dataset.outputs:
                shape = dataset.blocks[0].y.shape
                raise ValueError(f"The model has {outputs[0]} outputs, but y has shape {shape}.")

    def _guesses(self, dataset: Dataset) -> list[Guess]:
        unknown_noise = any(
            block.noise is None or any(is_unset(p) for _, p in parameters_of(block.noise))
            for block in dataset.blocks
        )
        details = np.linspace(0, 1, 8) if unstated(self.kernel, "lengthscale") else [0.0]
        noises = [0.1, 0.02, 0.5] if unknown_noise else [0.1]
        ranks = range(PERIOD_RANKS if unstated(self.kernel, "period") else 1)
        return list(itertools.starmap(Guess, itertools.product(details, noises, ranks)))

    def _with_starts(self, dataset: Dataset, guess: Guess | None) -> tuple[Self, Dataset]:
        points, values, observed = dataset.rows(with_repeats=True)
        outputs, level = values.shape[1], average(values, observed)
        variation = spread(values - level[None], observed, level)
        mean = with_mean_start(self.mean, *(a.reshape(dataset.outputs) for a in (level, variation)))

        residual = values - mean_at(resolve(mean, dataset.dtype), points, outputs)
        residual = jnp.where(observed, residual, 0)
        size = variation if self.mean is None else spread(residual, observed, level)
        if callable(mean):
            variation = spread(residual - average(residual, observed)[None], observed, size)

        output_scale = self.output_scale
        if outputs > 1 and output_scale is None:
            # A stated amplitude holds for every output, unless a fit is about to move it anyway.
            from_data = guess is not None or unstated(self.kernel, "amplitude")
            ratios = size[1:] / size[0] if from_data else jnp.ones_like(size[1:])
            output_scale = start(as_positive(None, "output_scale"), ratios)

        guess = guess or Guess()
        signal = residual[:, 0] / size[0]
        scales = Scales(points, signal, observed.any(axis=1), size[0], guess, self.mean is None)
        kernel = with_starts(self.kernel, scales)
        started = replace(self, kernel=kernel, mean=mean, output_scale=output_scale)
        return started, dataset.with_noise_start(guess.noise * variation)

    def _output_scales(self, dtype: np.dtype) -> Float[Array, " q"]:
        first = jnp.ones(1, dtype)
        return first if self.output_scale is None else jnp.append(first, self.output_scale)

    def _mean_at(self, points: Array) -> Float[Array, "n q"]:
        return mean_at(self.mean, points, 1 + math.prod(shape_of(self.output_scale) or (0,)))
