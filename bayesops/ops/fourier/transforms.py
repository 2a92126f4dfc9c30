"""NumPy's n-dimensional transforms on (re, im) pairs, one axis at a time."""

from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple
from pytensor.tensor import TensorVariable

from bayesops.ops._base import FusedOp, as_floats
from bayesops.ops._checks import checked, numbered_axes, positive_integer
from bayesops.ops._device import resolve_device
from bayesops.ops._layout import fold, length_carrier, lengths, unfold
from bayesops.ops.fourier.op import ComplexFft, InverseRealFft, RealFft, Resize

Pair = tuple[TensorVariable, TensorVariable]
_FORWARD_EXPONENTS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def fft(
    re: Any,
    im: Any = None,
    axes: Sequence[int] | int = (-1,),
    norm: str = "backward",
    *,
    device: str | None = None,
) -> Pair:
    """The discrete Fourier transform of ``re + 1j * im``, as `numpy.fft.fftn`.

    Parameters
    ----------
    re, im : tensors of one shape
        `im` defaults to zeros.
    axes : int or sequence of int
        The axes to transform, each of any length.
    norm : "backward", "ortho" or "forward"
        The direction that divides by the length; "ortho" divides both by its square root.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Returns
    -------
    The real and the imaginary part.
    """
    parts = _pair(re, im)
    op = ComplexFft(device=resolve_device(device), inverse=False, exponent=_exponent(norm))
    return _along_each(op, parts, as_axes(axes, parts[0].ndim))


def ifft(
    re: Any,
    im: Any = None,
    axes: Sequence[int] | int = (-1,),
    norm: str = "backward",
    *,
    device: str | None = None,
) -> Pair:
    """The inverse of `fft`, as `numpy.fft.ifftn`. It has the same arguments and results."""
    parts = _pair(re, im)
    op = ComplexFft(device=resolve_device(device), inverse=True, exponent=1 - _exponent(norm))
    return _along_each(op, parts, as_axes(axes, parts[0].ndim))


def rfft(
    x: Any, axes: Sequence[int] | int = (-1,), norm: str = "backward", *, device: str | None = None
) -> Pair:
    """The Fourier transform of a real tensor, as `numpy.fft.rfftn`.

    `axes`, `norm` and `device` are those of `fft`.

    Returns
    -------
    The real and the imaginary part. The last of `axes` shrinks from n to ``n // 2 + 1``.
    """
    (x,) = as_floats(x)
    *others, last = as_axes(axes, x.ndim)
    props = {"device": resolve_device(device), "exponent": _exponent(norm)}
    re, im = _along(RealFft(doubled=False, **props), [x], last)
    return _along_each(ComplexFft(inverse=False, **props), (re, im), others)


def irfft(
    re: Any,
    im: Any,
    s: Any = None,
    axes: Sequence[int] | int = (-1,),
    norm: str = "backward",
    *,
    device: str | None = None,
) -> TensorVariable:
    """The inverse of `rfft`, as `numpy.fft.irfftn`.

    `s` gives the result's length along each of `axes`, and the input is cut or padded with
    zeros to fit. By default m bins along the last of `axes` give the even length ``2 * (m - 1)``,
    so an odd length needs `s`. The other arguments are those of `fft`.
    """
    re, im = _pair(re, im)
    axes = as_axes(axes, re.ndim)
    if s is None:
        if re.type.shape[axes[-1]] in (0, 1):
            raise ValueError(
                f"re has shape {re.type.shape}, but needs two or more bins along axis "
                f"{axes[-1]} for the result's length to be inferred. Pass s."
            )
        return real_signal(re, im, 2 * (lengths(re)[axes[-1]] - 1), axes, norm, device)
    sizes = [
        n if isinstance(n, TensorVariable) else positive_integer("Each length in s", n)
        for n in (s if isinstance(s, Sequence) or (hasattr(s, "ndim") and s.ndim) else [s])
    ]
    if len(sizes) != len(axes):
        raise ValueError(
            f"s has {len(sizes)} lengths, but axes has {len(axes)}. Give one for each."
        )
    for axis, bins in zip(axes, [*sizes[:-1], sizes[-1] // 2 + 1], strict=True):
        re, im = _resized(re, axis, bins), _resized(im, axis, bins)
    return real_signal(re, im, sizes[-1], axes, norm, device)


def real_signal(
    re: TensorVariable,
    im: TensorVariable,
    length: Any,
    axes: Sequence[int],
    norm: str,
    device: str | None,
) -> TensorVariable:
    """`irfft` of a spectrum that already has ``length // 2 + 1`` bins along the last of `axes`."""
    props = {"device": resolve_device(device), "exponent": 1 - _exponent(norm)}
    parts = _along_each(ComplexFft(inverse=True, **props), (re, im), axes[:-1])
    op = InverseRealFft(doubled=True, **props)
    return _along(op, parts, axes[-1], length_carrier(length))[0]


def as_axes(axes: Sequence[int] | int, ndim: int) -> tuple[int, ...]:
    axes = normalize_axis_tuple(axes, ndim, "axes")
    if not axes:
        raise ValueError("axes is empty. Name at least one axis to transform.")
    return axes


def _exponent(norm: str) -> float:
    if norm not in _FORWARD_EXPONENTS:
        raise ValueError(f'norm must be "backward", "ortho" or "forward", not {norm!r}.')
    return _FORWARD_EXPONENTS[norm]


def _pair(re: Any, im: Any) -> Pair:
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


def _along_each(op: ComplexFft, parts: Pair, axes: Sequence[int]) -> Pair:
    re, im = parts
    for axis in axes:
        re, im = _along(op, (re, im), axis)
    return re, im


def _resized(x: TensorVariable, axis: int, length: Any) -> TensorVariable:
    if isinstance(length, int) and x.type.shape[axis] == length:
        return x
    return _along(Resize(device="cpu"), [x], axis, length_carrier(length))[0]
