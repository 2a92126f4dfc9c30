"""Fused ops, stochastic-gradient samplers and RNA-seq deconvolution for PyMC."""

import lazy_loader

# The public names are those in __init__.pyi. They load on first use, so that the command line
# answers without importing PyMC.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
