"""Fused PyTensor ops with native kernels for values and gradients."""

import lazy_loader

# The public names are those in __init__.pyi. Each op is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
