"""NumPy's n-dimensional transforms on (re, im) pairs, one axis at a time."""

from collections.abc import Sequence

from pytensor.tensor import TensorLike, TensorVariable

from bayesops.ops.fourier.arguments import (
    LAST_AXIS,
    AxesLike,
    Length,
    LengthsLike,
    axes_and_lengths,
    forward_exponent,
)
from bayesops.ops.fourier.op import ComplexFft, InverseRealFft, RealFft, Resize
from bayesops.ops.framework.base import FusedOp, as_floats
from bayesops.ops.framework.checks import checked, numbered_axes
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.layout import fold, length_carrier, lengths, unfold

Pair = tuple[TensorVariable, TensorVariable]


def fft(
    re: TensorLike,
    im: TensorLike | None = None,
    axes: AxesLike = LAST_AXIS,
    norm: str = "backward",
    *,
    s: LengthsLike = None,
    n: Length | None = None,
    axis: int | None = None,
    device: str | None = None,
) -> Pair:
    """The discrete Fourier transform of ``re + 1j * im``, as `numpy.fft.fft` and `numpy.fft.fftn`.

    Parameters
    ----------
    re, im : tensors of one shape
        `im` defaults to zeros.
    axes : int or sequence of int
        The axes to transform, each of any length. None transforms them all.
    norm : "backward", "ortho" or "forward"
        The direction that divides by the length; "ortho" divides both by its square root.
    s : sequence of int, optional
        The input is first cut, or padded with zeros, to these lengths along `axes`; -1 leaves an
        axis as it is. Without `axes`, the last ``len(s)`` axes are transformed.
    n, axis : int, optional
        `s` and `axes` for a single axis.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Returns
    -------
    The real and the imaginary part.

    Examples
    --------
    >>> import bayesops as bo
    >>> re, im = bo.ops.fft([1.0, 2.0], n=4)
    >>> re.eval(), im.eval()
    (array([ 3.,  1., -1.,  1.]), array([ 0., -2.,  0.,  2.]))
    """
    op = ComplexFft(device=resolve_device(device), inverse=False, exponent=forward_exponent(norm))
    parts = _pair(re, im)
    return _along_each(op, parts, *axes_and_lengths(parts[0], axes, s, axis, n))


def ifft(
    re: TensorLike,
    im: TensorLike | None = None,
    axes: AxesLike = LAST_AXIS,
    norm: str = "backward",
    *,
    s: LengthsLike = None,
    n: Length | None = None,
    axis: int | None = None,
    device: str | None = None,
) -> Pair:
    """The inverse of `fft`, as `numpy.fft.ifft` and `numpy.fft.ifftn`.

    It has the same arguments and results as `fft`.

    Examples
    --------
    >>> import bayesops as bo
    >>> re, im = bo.ops.ifft(*bo.ops.fft([1.0, 2.0, 3.0, 4.0]))
    >>> re.eval()
    array([1., 2., 3., 4.])
    """
    exponent = 1 - forward_exponent(norm)
    op = ComplexFft(device=resolve_device(device), inverse=True, exponent=exponent)
    parts = _pair(re, im)
    return _along_each(op, parts, *axes_and_lengths(parts[0], axes, s, axis, n))


def rfft(
    x: TensorLike,
    axes: AxesLike = LAST_AXIS,
    norm: str = "backward",
    *,
    s: LengthsLike = None,
    n: Length | None = None,
    axis: int | None = None,
    device: str | None = None,
) -> Pair:
    """The Fourier transform of a real tensor, as `numpy.fft.rfft` and `numpy.fft.rfftn`.

    The arguments after `x` are those of `fft`.

    Returns
    -------
    The real and the imaginary part. The last of `axes` shrinks from n to ``n // 2 + 1``.

    Examples
    --------
    >>> import bayesops as bo
    >>> re, im = bo.ops.rfft([1.0, 2.0, 3.0, 4.0])
    >>> re.eval(), im.eval()
    (array([10., -2., -2.]), array([0., 2., 0.]))
    """
    (x,) = as_floats(x)
    positions, sizes = axes_and_lengths(x, axes, s, axis, n)
    props = {"device": resolve_device(device), "exponent": forward_exponent(norm)}
    re, im = _along(RealFft(doubled=False, **props), [resized(x, positions, sizes)], positions[-1])
    return _along_each(ComplexFft(inverse=False, **props), (re, im), positions[:-1])


def irfft(
    re: TensorLike,
    im: TensorLike,
    s: LengthsLike = None,
    axes: AxesLike = LAST_AXIS,
    norm: str = "backward",
    *,
    n: Length | None = None,
    axis: int | None = None,
    device: str | None = None,
) -> TensorVariable:
    """The inverse of `rfft`, as `numpy.fft.irfft` and `numpy.fft.irfftn`.

    `s` or `n` gives the result's length along each of `axes`, and the input is cut or padded with
    zeros to fit. By default m bins along the last of `axes` give the even length ``2 * (m - 1)``,
    so an odd length must be given. The other arguments are those of `fft`.

    Examples
    --------
    >>> import bayesops as bo
    >>> bo.ops.irfft(*bo.ops.rfft([1.0, 2.0, 3.0]), n=3).eval()
    array([1., 2., 3.])
    """
    re, im = _pair(re, im)
    positions, sizes = axes_and_lengths(re, axes, s, axis, n)
    if sizes is None:
        if re.type.shape[positions[-1]] in (0, 1):
            raise ValueError(
                f"re has shape {re.type.shape}, but needs two or more bins along axis "
                f"{positions[-1]} for the result's length to be inferred. Pass s or n."
            )
        return real_signal(re, im, 2 * (lengths(re)[positions[-1]] - 1), positions, norm, device)
    bins = [*sizes[:-1], sizes[-1] // 2 + 1]
    re, im = resized(re, positions, bins), resized(im, positions, bins)
    return real_signal(re, im, sizes[-1], positions, norm, device)


def real_signal(
    re: TensorVariable,
    im: TensorVariable,
    length: Length,
    axes: Sequence[int],
    norm: str,
    device: str | None,
) -> TensorVariable:
    """`irfft` of a spectrum that already has ``length // 2 + 1`` bins along the last of `axes`."""
    props = {"device": resolve_device(device), "exponent": 1 - forward_exponent(norm)}
    parts = _along_each(ComplexFft(inverse=True, **props), (re, im), axes[:-1])
    op = InverseRealFft(doubled=True, **props)
    return _along(op, parts, axes[-1], length_carrier(length))[0]


def resized(
    x: TensorVariable, axes: Sequence[int], sizes: Sequence[Length] | None
) -> TensorVariable:
    """Cut the end of each axis, or pad it with zeros. None leaves x as it is."""
    for axis, length in zip(axes, sizes or (), strict=False):
        if not (isinstance(length, int) and x.type.shape[axis] == length):
            (x,) = _along(Resize(device="cpu"), [x], axis, length_carrier(length))
    return x


def _pair(re: TensorLike, im: TensorLike | None) -> Pair:
    if im is None:
        (re,) = as_floats(re)
        return re, re.zeros_like()
    re, im = as_floats(re, im)
    if re.ndim != im.ndim:
        raise ValueError(
            f"im has shape {im.type.shape} and re has shape {re.type.shape}, but they must match."
        )
    return checked(re=(re, numbered_axes(re.ndim)), im=(im, numbered_axes(re.ndim))), im


def _along(
    op: FusedOp, parts: Sequence[TensorVariable], axis: int, *extra: TensorVariable
) -> list[TensorVariable]:
    runs = (axis, 1, parts[0].ndim - 1 - axis)
    outputs = op(*(fold(part, *runs) for part in parts), *extra, return_list=True)
    return [unfold(out, parts[0], *runs) for out in outputs]


def _along_each(
    op: ComplexFft, parts: Pair, axes: Sequence[int], sizes: Sequence[Length] | None = None
) -> Pair:
    re, im = (resized(part, axes, sizes) for part in parts)
    for axis in axes:
        re, im = _along(op, (re, im), axis)
    return re, im
