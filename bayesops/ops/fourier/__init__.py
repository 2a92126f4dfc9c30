"""Fourier transforms, and the filters built on them."""
