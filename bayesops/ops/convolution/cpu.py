"""Kernels of linear convolution, over three axes.

The value and both gradients are correlations, out[t] = sum_j taps[j] * signal[t + j + shift]. The
part of the signal that they read is first copied to a frame, with zeros outside the signal. The
sum is then taken directly, or by FFT over the flattened frame, in blocks (overlap-save).

The FFT's error follows the largest values, and it spreads a NaN over its block. So each result
that is too small to trust, or not finite, is summed again directly.
"""

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray
from rocket_fft import c2r, good_size, r2c

from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.simd import WIDE, fma, load, load_whole, store
from bayesops._cpu.vectors import dot

FULL, SAME, VALID, CAUSAL = range(4)
MODES = {"full": FULL, "same": SAME, "valid": VALID, "causal": CAUSAL}
# The direct sum costs a product for each pair of entries, and the FFT a fixed start and about
# log(n) for each entry. So a filter this short, or so few products in all, go directly.
SHORT_FILTER = 256
FEW_PRODUCTS = 1_000_000
# The FFT's error is at most about 1e-16 of the product of the inputs' norms. A result above this
# share of that product has its sign and eight digits.
LEAST_TRUSTED = 1e-8
BLOCKS_AT_ONCE = 8  # DUCC vectorises across the transforms of one call
LAST = np.array([1])

Triple = tuple[int, int, int]


@register_jitable
def is_direct(x_size: int, y_size: int) -> bool:
    return min(x_size, y_size) <= SHORT_FILTER or x_size * y_size <= FEW_PRODUCTS


@register_jitable
def output_length(mode: int, n: int, k: int) -> int:
    if mode == FULL:
        return n + k - 1
    return abs(n - k) + 1 if mode == VALID else n


@register_jitable
def output_start(mode: int, n: int, k: int) -> int:
    """Where the output begins within the full convolution."""
    if mode == VALID:
        return min(n, k) - 1
    return (k - 1) // 2 if mode == SAME else 0


@register_jitable
def slides_x(mode: int, x_size: int, y_size: int) -> bool:
    """Whether x gives the taps and y the signal. The output's length then follows y's."""
    return x_size < y_size and mode != SAME and mode != CAUSAL


@register_jitable
def one_covers_the_other(n: Triple, k: Triple) -> bool:
    gaps = n[0] - k[0], n[1] - k[1], n[2] - k[2]
    return min(gaps) >= 0 or max(gaps) <= 0


@subroutine
def _add_directly(frame: ndarray, taps: ndarray, out: ndarray) -> None:
    for t0 in range(out.shape[0]):
        for t1 in range(out.shape[1]):
            for t2 in range(0, out.shape[2], WIDE):
                sums = load(out, (t0, t1, t2), WIDE)
                for j0 in range(taps.shape[0]):
                    for j1 in range(taps.shape[1]):
                        for j2 in range(taps.shape[2]):
                            window = load_whole(frame, (t0 + j0, t1 + j1, t2 + j2), WIDE)
                            sums = fma(window, taps[j0, j1, j2], sums)
                store(out, (t0, t1, t2), sums)


@subroutine
def _transform_blocks(
    source: ndarray, start: int, step: int, length: int, blocks: ndarray, spectra: ndarray
) -> None:
    """Transform pieces of that length, `step` apart, each padded with zeros to fill a block."""
    for row in range(len(blocks)):
        piece, block = source[start + row * step :][:length], blocks[row]
        for i in range(len(piece)):
            block[i] = piece[i]
        block[len(piece) :] = 0.0
    r2c(blocks, spectra[: len(blocks)], LAST, True, 1.0, 1)


@subroutine
def _correlate_by_fft(signal: ndarray, taps: ndarray, out: ndarray) -> None:
    """out[t] = sum_j taps[j] * signal[t + j], in blocks along the longer of `taps` and `out`."""
    short, long = min(len(taps), len(out)), max(len(taps), len(out))
    size = good_size(min(max(4 * short, 2048), short + long - 1), True)
    step = size - short + 1
    count = (long + step - 1) // step
    blocks = np.empty((min(count, BLOCKS_AT_ONCE), size))
    spectra = np.empty((len(blocks), size // 2 + 1), np.complex128)
    tap_spectra = np.empty_like(spectra)
    summed = np.zeros((1, size // 2 + 1), np.complex128)
    splits_taps = len(taps) > len(out)
    if not splits_taps:
        _transform_blocks(taps, np.intp(0), step, len(taps), blocks[:1], tap_spectra)
    for first in range(0, count, BLOCKS_AT_ONCE):
        chunk = blocks[: count - first]
        _transform_blocks(signal, first * step, step, size, chunk, spectra)
        if splits_taps:
            _transform_blocks(taps, first * step, step, step, chunk, tap_spectra)
            for row in range(len(chunk)):
                for k in range(spectra.shape[1]):
                    summed[0, k] += spectra[row, k] * tap_spectra[row, k].conjugate()
            continue
        for row in range(len(chunk)):
            for k in range(spectra.shape[1]):
                spectra[row, k] *= tap_spectra[0, k].conjugate()
        c2r(spectra[: len(chunk)], chunk, LAST, False, 1 / size, 1)
        for row in range(len(chunk)):
            piece = out[(first + row) * step :][:step]
            for i in range(len(piece)):
                piece[i] = chunk[row, i]
    if splits_taps:
        c2r(summed, blocks[:1], LAST, False, 1 / size, 1)
        for i in range(len(out)):
            out[i] = blocks[0, i]


@subroutine
def _spread(box: ndarray, frame: ndarray) -> ndarray:
    """The box flattened with the frame's strides, so that their lags agree."""
    _, rows, columns = frame.shape
    flat = np.zeros(((len(box) - 1) * rows + box.shape[1] - 1) * columns + box.shape[2])
    for i0 in range(box.shape[0]):
        for i1 in range(box.shape[1]):
            line = flat[(i0 * rows + i1) * columns :]
            for i2 in range(box.shape[2]):
                line[i2] = box[i0, i1, i2]
    return flat


@subroutine
def _norm(values: ndarray) -> float:
    return np.sqrt(dot(values.reshape(-1), values.reshape(-1)))


@subroutine
def _support(values: ndarray) -> tuple[int, int]:
    """The stretch of the last axis outside which all values are zero."""
    start, stop = 0, values.shape[2]
    while start < stop and not values[:, :, start].any():
        start += 1
    while start < stop and not values[:, :, stop - 1].any():
        stop -= 1
    return start, stop


@subroutine
def _sum_at(signal: ndarray, taps: ndarray, at: Triple, used: tuple[int, int]) -> float:
    """sum_j taps[j] * signal[at + j], where the signal has that entry and j[2] is `used`."""
    start, stop, result = max(-at[2], used[0]), min(signal.shape[2] - at[2], used[1]), 0.0
    if start < stop:
        for j0 in range(max(-at[0], 0), min(len(signal) - at[0], len(taps))):
            for j1 in range(max(-at[1], 0), min(signal.shape[1] - at[1], taps.shape[1])):
                window = signal[at[0] + j0, at[1] + j1, at[2] + start : at[2] + stop]
                result += dot(taps[j0, j1, start:stop], window)
    return result


@subroutine
def _add_by_fft(
    signal: ndarray, shift: Triple, frame: ndarray, taps: ndarray, out: ndarray
) -> None:
    _, rows, columns = frame.shape
    flat = np.empty(((len(out) - 1) * rows + out.shape[1] - 1) * columns + out.shape[2])
    _correlate_by_fft(frame.reshape(-1), _spread(taps, frame), flat)
    least = LEAST_TRUSTED * _norm(frame) * _norm(taps)
    # Zeros at the ends add nothing, unless they meet an infinity or a NaN.
    if np.isfinite(least):
        used, (first, last) = _support(taps), _support(frame)
    else:
        used, (first, last) = (0, taps.shape[2]), (0, columns)
    for t0 in range(out.shape[0]):
        for t1 in range(out.shape[1]):
            line = flat[(t0 * rows + t1) * columns :]
            for t2 in range(out.shape[2]):
                result = line[t2]
                if not least < abs(result) < np.inf:
                    at = t0 + shift[0], t1 + shift[1], t2 + shift[2]
                    overlap = max(used[0], first - t2), min(used[1], last - t2)
                    result = _sum_at(signal, taps, at, overlap)
                out[t0, t1, t2] += result


@subroutine
def _fill_frame(signal: ndarray, shift: Triple, frame: ndarray) -> None:
    """frame[i] = signal[i + shift], where the signal has that entry."""
    for i0 in range(max(-shift[0], 0), min(frame.shape[0], signal.shape[0] - shift[0])):
        for i1 in range(max(-shift[1], 0), min(frame.shape[1], signal.shape[1] - shift[1])):
            source = signal[i0 + shift[0], i1 + shift[1], max(shift[2], 0) :]
            target = frame[i0, i1, max(-shift[2], 0) :]
            for i2 in range(min(len(source), len(target))):
                target[i2] = source[i2]


@subroutine
def _member(batch: ndarray, s: int, p: int, q: int) -> ndarray:
    return batch[s, min(p, batch.shape[1] - 1), min(q, batch.shape[2] - 1)]


@subroutine
def _correlate(
    signals: ndarray, filters: ndarray, reverse: bool, shift: Triple, direct: bool, out: ndarray
) -> None:
    """Add to `out`. Each array is (S, P or 1, Q or 1, ...): `out` sums over what it lacks."""
    if signals.size == 0 or filters.size == 0 or out.size == 0:
        return
    taps, (t0, t1, t2) = np.empty(filters.shape[3:]), out.shape[3:]
    j0, j1, j2 = taps.shape
    frame = np.zeros((t0 + j0 - 1, t1 + j1 - 1, t2 + j2 - 1 + WIDE * direct))
    flat_taps = taps.reshape(-1)
    batch = (
        len(out),
        max(signals.shape[1], filters.shape[1]),
        max(signals.shape[2], filters.shape[2]),
    )
    for s, p, q in np.ndindex(batch):
        signal = _member(signals, s, p, q)
        _fill_frame(signal, shift, frame)
        given = _member(filters, s, p, q).reshape(-1)
        for j in range(len(given)):
            flat_taps[j] = given[np.uintp(len(given) - 1 - j if reverse else j)]
        # A tap that is not finite would make NaN of the frame's padding too.
        if direct and np.isfinite(dot(flat_taps, flat_taps)):
            _add_directly(frame, taps, _member(out, s, p, q))
        else:
            _add_by_fft(signal, shift, frame, taps, _member(out, s, p, q))


@subroutine
def _plan(x: ndarray, y: ndarray, mode: int) -> tuple[ndarray, ndarray, Triple, bool]:
    """Both as (S, P or 1, Q or 1, ...), the output's start, and whether sums are direct."""
    n, k = x.shape[2:], y.shape[2:]
    start = (
        output_start(mode, n[0], k[0]),
        output_start(mode, n[1], k[1]),
        output_start(mode, n[2], k[2]),
    )
    direct = is_direct(n[0] * n[1] * n[2], k[0] * k[1] * k[2])
    return x.reshape((*x.shape[:2], 1, *n)), y.reshape((len(y), 1, *y.shape[1:])), start, direct


@kernel
def value(x: ndarray, y: ndarray, mode: int) -> tuple[ndarray]:
    n, k = x.shape[2:], y.shape[2:]
    if mode == VALID and not one_covers_the_other(n, k):
        raise ValueError('For mode="valid", one of x and y must be the longer along all of axes.')
    window = (
        max(output_length(mode, n[0], k[0]), 0),
        max(output_length(mode, n[1], k[1]), 0),
        max(output_length(mode, n[2], k[2]), 0),
    )
    out = np.zeros((*x.shape[:2], y.shape[1], *window))
    signals, filters, start, direct = _plan(x, y, mode)
    if slides_x(mode, n[0] * n[1] * n[2], k[0] * k[1] * k[2]):
        signals, filters, k = filters, signals, n
    shift = start[0] - k[0] + 1, start[1] - k[1] + 1, start[2] - k[2] + 1
    _correlate(signals, filters, np.bool_(True), shift, direct, out)
    return (np.asarray(out, x.dtype),)


@kernel
def gradient(
    x: ndarray, y: ndarray, cotangent: ndarray, mode: int, want_x: bool, want_y: bool
) -> tuple[ndarray, ndarray]:
    signals, filters, start, direct = _plan(x, y, mode)
    shift, reverse = (-start[0], -start[1], -start[2]), np.bool_(False)
    d_x = np.zeros(x.shape if want_x else (0, 0, 0, 0, 0))
    d_y = np.zeros(y.shape if want_y else (0, 0, 0, 0, 0))
    if want_x:
        _correlate(cotangent, filters, reverse, shift, direct, d_x.reshape(signals.shape))
    if want_y:
        _correlate(cotangent, signals, reverse, shift, direct, d_y.reshape(filters.shape))
    return np.asarray(d_x, x.dtype), np.asarray(d_y, x.dtype)
