"""Periodic filters, as products in the frequency domain."""

from pytensor.tensor import TensorLike, TensorVariable

from bayesops.ops.fourier import device_filters, spectral
from bayesops.ops.fourier.arguments import AxesLike, as_axes
from bayesops.ops.fourier.pairing import broadcast_pair
from bayesops.ops.framework.base import as_floats
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.shapes import check_shapes


def circular_convolve(
    x: TensorLike, y: TensorLike, axes: AxesLike = (-1,), *, device: str | None = None
) -> TensorVariable:
    """Convolve two real tensors that wrap around: ``out[n] = sum_m x[m] * y[(n - m) % N]``.

    The end of `x` spills into its start. For a series in time, use `convolve`.

    Parameters
    ----------
    x, y : tensors
        They have the same lengths along `axes`, and broadcast along the others.
    axes : int or sequence of int
        The axes to convolve over, counted in the result.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Examples
    --------
    >>> import bayesops as bo
    >>> bo.ops.circular_convolve([1.0, 2.0, 3.0, 4.0], [0.0, 1.0, 0.0, 0.0]).eval()
    array([4., 1., 2., 3.])
    """
    x, y = as_floats(x, y)
    x, y, positions = broadcast_pair(x, y, axes, same_lengths=True)
    if (device := resolve_device(device)) != "cpu":
        return device_filters.convolve(x, y, positions, device)
    return spectral.convolve(x, y, positions)


def laplacian_smooth(
    x: TensorLike,
    sigma: TensorLike,
    power: TensorLike = -1,
    axes: AxesLike = (-1,),
    *,
    device: str | None = None,
) -> TensorVariable:
    """Apply ``(I - sigma * L) ** power``, where L is the periodic second difference.

    Parameters
    ----------
    x : tensor
    sigma : scalar
        The strength, 0 or more.
    power : scalar
        -1 smooths; -0.5 turns white noise into a draw with precision ``I - sigma * L``.
    axes : int or sequence of int
        L is the sum of the second differences along these axes.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Returns
    -------
    A tensor with the shape of `x`.

    References
    ----------
    Osher et al. (2022). Laplacian smoothing gradient descent.

    Examples
    --------
    >>> import bayesops as bo
    >>> bo.ops.laplacian_smooth([0.0, 12.0, 0.0, 0.0], sigma=0.5).eval()
    array([2., 7., 2., 1.])
    """
    x, sigma, power = as_floats(x, sigma, power)
    check_shapes({"sigma": (), "power": ()}, [sigma.type.shape, power.type.shape])
    axes = as_axes(axes, x.ndim)
    if (device := resolve_device(device)) != "cpu":
        return device_filters.Smooth(device=device, ndim=x.ndim, axes=axes)(x, sigma, power)
    return spectral.smooth(x, sigma, power, axes)
