"""Fused ops, stochastic-gradient samplers and RNA-seq deconvolution for PyMC."""

from importlib import import_module
from typing import Any

from bayesops._errors import InputError
from bayesops._version import __version__

# Names load on first use, so that the command line answers without importing PyMC.
_HOMES = {
    "Deconvolution": "bayesops.deconvolution.result",
    "DeviceError": "bayesops._gpu.device",
    "GaussianMixture": "bayesops.distributions.gaussian_mixture",
    "MixtureMultinomial": "bayesops.distributions.count_mixture",
    "MixtureNegativeBinomial": "bayesops.distributions.count_mixture",
    "SGHMC": "bayesops.sgmcmc",
    "SGLD": "bayesops.sgmcmc",
    "Scores": "bayesops.deconvolution.result",
    "apply": "bayesops.deconvolution.apply",
    "deconvolution_model": "bayesops.deconvolution.fit",
    "deconvolve": "bayesops.deconvolution.fit",
    "kernel_stein_discrepancy": "bayesops.sgmcmc",
    "laplacian_sgd": "bayesops.sgmcmc",
    "load": "bayesops.deconvolution.result",
    "read_counts": "bayesops.io",
    "sample_sgmcmc": "bayesops.sgmcmc",
    "set_num_threads": "bayesops._cpu.threads",
    "use_device": "bayesops.ops._device",
}
_SUBMODULES = ("datasets", "ops")

__all__ = ["InputError", "__version__"]
__all__ += [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"bayesops.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'bayesops' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
