"""The ops behind `GridGP`: on a torus (op.py), as a sum of waves, or through a Toeplitz matrix.

A torus has three axes. The covariance is even along each, and so are its eigenvalues. Both are kept
as a *half*: the lags, or the frequencies, from 0 to m // 2 along each axis of length m. The
eigenvectors are the Hartley basis with DUCC's sign, cos - sin along each axis. It is real and
symmetric, so it is its own adjoint, and a field of m cells has exactly m coefficients.
"""
