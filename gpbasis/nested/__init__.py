"""Models that nest linear and nonlinear parts, as do `kernels.Embedded`, `Mapped` and `Gibbs`."""

from gpbasis.nested.autoencoders import Autoencoder, autoencoder
from gpbasis.nested.deep import DeepGP
from gpbasis.nested.latent_field import LatentField
from gpbasis.nested.network import Network
from gpbasis.nested.neural_basis import NeuralBasis
from gpbasis.nested.principal_components import KernelPCA, kernel_pca

__all__ = [
    "Autoencoder",
    "DeepGP",
    "KernelPCA",
    "LatentField",
    "Network",
    "NeuralBasis",
    "autoencoder",
    "kernel_pca",
]
