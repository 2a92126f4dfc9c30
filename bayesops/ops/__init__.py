"""Fused PyTensor ops with native kernels for values and gradients."""

from bayesops.ops.bilinear.op import compact_bilinear_pooling
from bayesops.ops.fourier.filters import circular_convolve, laplacian_smooth
from bayesops.ops.fourier.transforms import fft, ifft, irfft, rfft
from bayesops.ops.gmm.op import gaussian_mixture_logp
from bayesops.ops.grid.op import affine_grid, grid_sample
from bayesops.ops.lrn.op import local_response_norm
from bayesops.ops.mixture.op import mixture_logp
from bayesops.ops.rbf.op import gaussian_rbf

__all__ = [
    "affine_grid",
    "circular_convolve",
    "compact_bilinear_pooling",
    "fft",
    "gaussian_mixture_logp",
    "gaussian_rbf",
    "grid_sample",
    "ifft",
    "irfft",
    "laplacian_smooth",
    "local_response_norm",
    "mixture_logp",
    "rfft",
]
