import functools
import operator

import gpytorch
import numpy as np
import torch
from cases import DEEP_STEPS, DEVICE, DTYPE, Case
from gpytorch import kernels

from libraries import Call

torch.set_default_dtype(getattr(torch, DTYPE.name))
torch.set_default_device(DEVICE)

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
            kernel.lengthscale = torch.tensor(case.lengthscale(i, j).astype(DTYPE))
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
        shape.lengthscale = torch.tensor(case.lengthscale(0, 0).astype(DTYPE))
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
    rows = model.train_targets[0 if isinstance(model, BatchModel) else ...].numel()
    per_row = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def call() -> tuple:
        with ALWAYS_CHOLESKY:
            value = rows * per_row(model(*model.train_inputs), model.train_targets)
            gradient = torch.autograd.grad(value.sum(), list(model.parameters()))
        return value.detach().cpu().numpy(), np.sort(
            np.hstack([part.cpu().numpy().ravel() for part in gradient])
        )

    return call


def predict(case: Case) -> Call:
    model, chunks = Model(case).eval(), torch.tensor(case.query_points).chunk(50)

    def call() -> tuple:
        # With a Cholesky factor, fast_pred_var caches its inverse and is exact.
        with ALWAYS_CHOLESKY, torch.no_grad(), gpytorch.settings.fast_pred_var():
            parts = (model(chunk) for chunk in chunks)
            return tuple(
                np.hstack(
                    [(part.mean.cpu().numpy(), part.variance.cpu().numpy()) for part in parts]
                )
            )

    return call


def update(case: Case) -> Call:
    model, x = Model(case).eval(), torch.tensor(case.query_points)
    with ALWAYS_CHOLESKY, torch.no_grad(), gpytorch.settings.fast_pred_var():
        model(x)

    def call() -> tuple:
        with ALWAYS_CHOLESKY, torch.no_grad(), gpytorch.settings.fast_pred_var():
            prediction = model.get_fantasy_model(x, x[:, 0])(x)
            return prediction.mean.cpu().numpy(), prediction.variance.cpu().numpy()

    return call


class BatchModel(gpytorch.models.ExactGP):
    def __init__(self, case: Case) -> None:
        batch = {"batch_shape": torch.Size([case.members])}
        likelihood = gpytorch.likelihoods.GaussianLikelihood(
            noise_constraint=_logarithmic(2), **batch
        )
        likelihood.noise = case.noise**2
        super().__init__(*map(torch.tensor, case.stacked), likelihood)
        shape = KERNELS["Matern52"](
            ard_num_dims=case.d, lengthscale_constraint=_logarithmic(1), **batch
        )
        shape.lengthscale = torch.tensor(case.lengthscale(0, 0).astype(DTYPE))
        self.kernel = kernels.ScaleKernel(shape, outputscale_constraint=_logarithmic(2), **batch)
        self.kernel.outputscale = case.amplitude**2

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros(x.shape[:2]), self.kernel(x))


def batch_evidence(case: Case) -> Call:
    return _evidence(BatchModel(case))


class Layer(gpytorch.models.deep_gps.DeepGPLayer):
    def __init__(self, case: Case, outputs: int | None) -> None:
        batch = {"batch_shape": torch.Size([outputs] if outputs else [])}
        belief = gpytorch.variational.CholeskyVariationalDistribution(case.size, **batch)
        strategy = gpytorch.variational.VariationalStrategy(
            self, torch.tensor(case.inducing), belief
        )
        super().__init__(strategy, case.d, outputs)
        # As in gpbasis, a layer's outputs share their kernel and pseudo-inputs.
        self.kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=case.d))
        self.mean = gpytorch.means.LinearMean(case.d) if outputs else gpytorch.means.ConstantMean()

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class DeepModel(gpytorch.models.deep_gps.DeepGP):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.hidden, self.last = Layer(case, case.d), Layer(case, None)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return self.last(self.hidden(x))


def deep_step(case: Case) -> Call:
    model, (x, y) = DeepModel(case), map(torch.tensor, case.xy)
    bound = gpytorch.mlls.DeepApproximateMLL(
        gpytorch.mlls.VariationalELBO(model.likelihood, model, case.n)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def call() -> tuple:
        for rows in torch.randint(case.n, (DEEP_STEPS, 256)):
            with gpytorch.settings.num_likelihood_samples(1):
                optimizer.zero_grad()
                (-bound(model(x[rows]), y[rows])).backward()
                optimizer.step()
        torch.zeros(1).item()  # waits for a GPU
        return (DEEP_STEPS,)

    return call
