"""Stochastic-gradient samplers for PyMC models."""

from bayesops.sgmcmc.diagnostics import kernel_stein_discrepancy
from bayesops.sgmcmc.optimizers import laplacian_sgd
from bayesops.sgmcmc.sample import sample_sgmcmc
from bayesops.sgmcmc.steps import SGHMC, SGLD

__all__ = ["SGHMC", "SGLD", "kernel_stein_discrepancy", "laplacian_sgd", "sample_sgmcmc"]
