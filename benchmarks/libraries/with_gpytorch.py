import functools
import operator

import gpytorch
import numpy as np
import torch
from cases import Case
from gpytorch import kernels

from libraries import Call

torch.set_default_dtype(torch.float64)

KERNELS = {
    "RBF": kernels.RBFKernel,
    "Matern32": functools.partial(kernels.MaternKernel, nu=1.5),
    "Matern52": functools.partial(kernels.MaternKernel, nu=2.5),
}
ALWAYS_CHOLESKY = gpytorch.settings.max_cholesky_size(10**9)


def _logarithmic(power: int) -> gpytorch.constraints.Positive:
    return gpytorch.constraints.Positive(
        transform=lambda raw: torch.exp(power * raw), inv_transform=lambda v: torch.log(v) / power
    )


class Model(gpytorch.models.ExactGP):
    def __init__(self, case: Case) -> None:
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=_logarithmic(2))
        likelihood.noise = case.noise**2
        super().__init__(*map(torch.tensor, case.xy), likelihood)

        def factor(name: str, i: int, j: int) -> kernels.Kernel:
            kernel = KERNELS[name](ard_num_dims=case.d, lengthscale_constraint=_logarithmic(1))
            kernel.lengthscale = torch.tensor(case.lengthscale(i, j))
            return kernel

        terms = []
        for i, term in enumerate(case.terms):
            product = functools.reduce(operator.mul, (factor(n, i, j) for j, n in enumerate(term)))
            terms.append(kernels.ScaleKernel(product, outputscale_constraint=_logarithmic(2)))
            terms[-1].outputscale = case.amplitude**2
        self.kernel = functools.reduce(operator.add, terms)

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.kernel(x))


class GradientModel(gpytorch.models.ExactGP):
    def __init__(self, case: Case) -> None:
        likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(
            case.d + 1, noise_constraint=_logarithmic(2), has_task_noise=False
        )
        likelihood.noise = torch.tensor(case.noise**2)
        x, y, slopes = case.with_gradients
        super().__init__(torch.tensor(x), torch.tensor(np.c_[y, slopes]), likelihood)
        shape = kernels.RBFKernelGrad(ard_num_dims=case.d, lengthscale_constraint=_logarithmic(1))
        shape.lengthscale = torch.tensor(case.lengthscale(0, 0))
        self.kernel = kernels.ScaleKernel(shape, outputscale_constraint=_logarithmic(2))
        self.kernel.outputscale = case.amplitude**2

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultitaskMultivariateNormal:
        mean = torch.zeros(len(x), x.shape[1] + 1)
        return gpytorch.distributions.MultitaskMultivariateNormal(mean, self.kernel(x))


def evidence(case: Case) -> Call:
    return _evidence(Model(case))


def vfe(case: Case) -> Call:
    model = Model(case)
    model.kernel = kernels.InducingPointKernel(
        model.kernel, torch.tensor(case.inducing), model.likelihood
    )
    return _evidence(model)


def gradients(case: Case) -> Call:
    return _evidence(GradientModel(case))


def _evidence(model: gpytorch.models.ExactGP) -> Call:
    rows = model.train_targets.numel()
    per_row = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def call() -> tuple:
        with ALWAYS_CHOLESKY:
            value = rows * per_row(model(*model.train_inputs), model.train_targets)
            gradient = torch.autograd.grad(value, list(model.parameters()))
        return value.item(), np.sort(np.hstack([part.numpy().ravel() for part in gradient]))

    return call


def predict(case: Case) -> Call:
    model, chunks = Model(case).eval(), torch.tensor(case.query_points).chunk(50)

    def call() -> tuple:
        # With a Cholesky factor, fast_pred_var caches its inverse and is exact.
        with ALWAYS_CHOLESKY, torch.no_grad(), gpytorch.settings.fast_pred_var():
            parts = (model(chunk) for chunk in chunks)
            return tuple(np.hstack([(part.mean.numpy(), part.variance.numpy()) for part in parts]))

    return call
