"""Kernels of the grid ops.

Sampling works on blocks of points. It first finds each point's taps along each axis, which
all channels share, and then runs over one channel's image at a time.
"""

from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray

from bayesops._cpu.jit import Kernel, kernel, subroutine

ZEROS, BORDER, REFLECTION = range(3)
BLOCK = 128
OUTSIDE = -(2**60)  # an offset that stays negative whatever the other axes add
A = -0.75  # the free parameter of Keys' cubic


@register_jitable
def cubic_near(distance: Any) -> Any:
    return ((A + 2) * distance - (A + 3)) * distance * distance + 1


@register_jitable
def cubic_far(distance: Any) -> Any:
    return A * (distance - 1) * (distance - 2) * (distance - 2)


@subroutine
def _pixel(coordinate: float, size: int, padding: int, aligned: bool) -> tuple[float, float]:
    """A position in pixels, near the image or else NaN, and its slope in the coordinate."""
    span, low = (max(size - 1.0, 0.0), 0.0) if aligned else (float(size), -0.5)
    if span == 0:
        return np.nan if np.isnan(coordinate) else low, 0.0
    slope = span / 2
    distance = (coordinate + 1) * slope
    if padding == REFLECTION:
        if distance < 0:
            distance, slope = -distance, -slope
        if distance >= 2 * span:
            distance = np.fmod(distance, 2 * span)
        if distance > span:
            distance, slope = 2 * span - distance, -slope
    elif distance + low < -3:
        return -3.0, 0.0
    elif distance + low > span + 3:
        return span + 3, 0.0
    return distance + low, slope


@subroutine
def _padded_offset(index: int, size: int, stride: int, padding: int, aligned: bool) -> int:
    if 0 <= index < size:
        return index * stride
    if padding == ZEROS or size == 0:
        return OUTSIDE
    if padding == BORDER:
        return 0 if index < 0 else (size - 1) * stride
    period = max(2 * (size - aligned), 1)
    phase = index % period
    return (phase if phase < size else period - phase - (not aligned)) * stride


@subroutine
def _find_taps(
    points: ndarray,
    sizes: tuple[int, ...],
    padding: int,
    aligned: bool,
    offsets: ndarray,
    weights: ndarray,
    taps: int,
) -> None:
    """Fill `offsets` (point, axis, tap) and `weights` (point, axis, taps then their slopes).

    Axis 0 is x. A point without a position gets no taps, and NaN for its first weight.
    """
    stride = 1
    for axis in range(len(sizes)):
        size = sizes[len(sizes) - 1 - axis]
        for p in range(len(points)):
            position, slope = _pixel(np.float64(points[p, axis]), size, padding, aligned)
            if np.isnan(position):
                for tap in range(4):
                    offsets[p, axis, tap] = OUTSIDE
                    weights[p, axis, tap] = weights[p, axis, 4 + tap] = 0.0
                weights[p, axis, 0] = np.nan
                continue
            floor = np.floor(position)
            t, first = position - floor, int(floor)
            if taps == 1:
                first = int(np.rint(position))
                weights[p, axis, 0], weights[p, axis, 4] = 1.0, 0.0
            elif taps == 2:
                weights[p, axis, 0], weights[p, axis, 4] = 1 - t, -slope
                weights[p, axis, 1], weights[p, axis, 5] = t, slope
            else:
                first, u = first - 1, 1 - t
                weights[p, axis, 0], weights[p, axis, 1] = cubic_far(1 + t), cubic_near(t)
                weights[p, axis, 3], weights[p, axis, 2] = cubic_far(1 + u), cubic_near(u)
                weights[p, axis, 4] = slope * A * u * (1 - 3 * t)
                weights[p, axis, 5] = slope * t * (3 * (A + 2) * t - 2 * (A + 3))
                weights[p, axis, 6] = -slope * u * (3 * (A + 2) * u - 2 * (A + 3))
                weights[p, axis, 7] = -slope * A * t * (1 - 3 * u)
            for tap in range(taps):
                offsets[p, axis, tap] = _padded_offset(first + tap, size, stride, padding, aligned)
        stride *= size


@subroutine
def _product(lengths: tuple[int, ...]) -> int:
    product = 1
    for length in lengths:
        product *= length
    return product


@cache
def sampling_kernels(dims: int, taps: int) -> tuple[Kernel, Kernel]:
    """The value and gradient kernels, with the loops over taps unrolled."""
    planes = taps if dims == 3 else 1
    nothing = (0,) * (dims + 2)

    @kernel(fastmath={"contract"})
    def sample(x: ndarray, grid: ndarray, padding: int, aligned: bool) -> tuple[ndarray]:
        samples, channels = x.shape[:2]
        count = _product(grid.shape[1:-1])
        images = x.reshape(samples, channels, _product(x.shape[2:]))
        points = grid.reshape(samples, count, dims)
        out = np.empty((samples, channels, count), x.dtype)
        offsets, weights = np.empty((BLOCK, 3, 4), np.int64), np.empty((BLOCK, 3, 8))
        for n in range(samples):
            for start in range(0, count, BLOCK):
                block = points[n, start : start + BLOCK]
                _find_taps(block, x.shape[2:], padding, aligned, offsets, weights, taps)
                for c in range(channels):
                    image, results = images[n, c], out[n, c, start:]
                    for p in range(len(block)):
                        volume = 0.0
                        for k in range(planes):
                            base, plane = offsets[p, 2, k] if dims == 3 else 0, 0.0
                            for j in range(taps):
                                row = 0.0
                                for i in range(taps):
                                    at = base + offsets[p, 1, j] + offsets[p, 0, i]
                                    row += weights[p, 0, i] * (image[at] if at >= 0 else 0.0)
                                plane += weights[p, 1, j] * row
                            volume += weights[p, 2, k] * plane if dims == 3 else plane
                        results[p] = volume
        return (out.reshape(x.shape[:2] + grid.shape[1:-1]),)

    @kernel(fastmath={"contract"})
    def sample_gradient(
        x: ndarray,
        grid: ndarray,
        cotangent: ndarray,
        padding: int,
        aligned: bool,
        want_x: bool,
        want_grid: bool,
    ) -> tuple[ndarray, ndarray]:
        samples, channels = x.shape[:2]
        count, pixels = _product(grid.shape[1:-1]), _product(x.shape[2:])
        images, points = x.reshape(samples, channels, pixels), grid.reshape(samples, count, dims)
        seeds = cotangent.reshape(samples, channels, count)
        d_images = np.zeros((samples, channels, pixels * want_x), x.dtype)
        d_points = np.zeros((samples, count * want_grid, dims), x.dtype)
        offsets, weights = np.empty((BLOCK, 3, 4), np.int64), np.empty((BLOCK, 3, 8))
        for n in range(samples):
            for start in range(0, count, BLOCK):
                block, d_block = points[n, start : start + BLOCK], d_points[n, start:]
                _find_taps(block, x.shape[2:], padding, aligned, offsets, weights, taps)
                for c in range(channels):
                    image, d_image, seed = images[n, c], d_images[n, c], seeds[n, c, start:]
                    for p in range(len(block) if want_x else 0):
                        for k in range(planes):
                            base = offsets[p, 2, k] if dims == 3 else 0
                            plane_seed = seed[p] * (weights[p, 2, k] if dims == 3 else 1.0)
                            for j in range(taps):
                                row_at = base + offsets[p, 1, j]
                                row_seed = plane_seed * weights[p, 1, j]
                                for i in range(taps):
                                    at = row_at + offsets[p, 0, i]
                                    if at >= 0:
                                        d_image[at] += row_seed * weights[p, 0, i]
                    for p in range(len(block) if want_grid and taps > 1 else 0):
                        along_x = along_y = along_z = 0.0
                        for k in range(planes):
                            base = offsets[p, 2, k] if dims == 3 else 0
                            plane = plane_x = plane_y = 0.0
                            for j in range(taps):
                                row = row_x = 0.0
                                for i in range(taps):
                                    at = base + offsets[p, 1, j] + offsets[p, 0, i]
                                    pixel = image[at] if at >= 0 else 0.0
                                    row += weights[p, 0, i] * pixel
                                    row_x += weights[p, 0, 4 + i] * pixel
                                plane += weights[p, 1, j] * row
                                plane_x += weights[p, 1, j] * row_x
                                plane_y += weights[p, 1, 4 + j] * row
                            depth = weights[p, 2, k] if dims == 3 else 1.0
                            along_x += depth * plane_x
                            along_y += depth * plane_y
                            along_z += weights[p, 2, 4 + k] * plane
                        d_block[p, 0] += seed[p] * along_x
                        d_block[p, 1] += seed[p] * along_y
                        if dims == 3:
                            d_block[p, 2] += seed[p] * along_z
        return (
            d_images.reshape(x.shape if want_x else nothing),
            d_points.reshape(grid.shape if want_grid else nothing),
        )

    return sample, sample_gradient


@subroutine
def _positions(n: int, aligned: bool) -> ndarray:
    positions = np.empty(n)
    for i in range(n):
        positions[i] = (2 * i + 1 - n) / max(n - aligned, 1)
    return positions


@cache
def affine_kernels(dims: int) -> tuple[Kernel, Kernel]:
    """The value and gradient kernels. An image is treated as a volume of one plane."""

    @kernel
    def affine(theta: ndarray, size: ndarray, aligned: bool) -> tuple[ndarray]:
        xs, ys = _positions(size.shape[-2], aligned), _positions(size.shape[-3], aligned)
        zs = _positions(size.shape[2] if dims == 3 else 1, aligned)
        grid = np.empty((len(theta), len(zs), len(ys), len(xs), dims), theta.dtype)
        for n, k, j in np.ndindex(grid.shape[:3]):
            for axis in range(dims):
                start, step = theta[n, axis, dims] + theta[n, axis, 1] * ys[j], theta[n, axis, 0]
                if dims == 3:
                    start += theta[n, axis, 2] * zs[k]
                for i in range(len(xs)):
                    grid[n, k, j, i, axis] = start + step * xs[i]
        return (grid.reshape(size.shape[:1] + size.shape[2:-1] + grid.shape[-1:]),)

    @kernel(fastmath={"reassoc"})
    def affine_gradient(
        theta: ndarray, size: ndarray, cotangent: ndarray, aligned: bool
    ) -> tuple[ndarray]:
        xs, ys = _positions(size.shape[-2], aligned), _positions(size.shape[-3], aligned)
        zs = _positions(size.shape[2] if dims == 3 else 1, aligned)
        seeds = cotangent.reshape(len(theta), len(zs), len(ys), len(xs), dims)
        d_theta = np.zeros(theta.shape)
        for n, k, j in np.ndindex(seeds.shape[:3]):
            for axis in range(dims):
                row = moment = 0.0
                for i in range(len(xs)):
                    row += seeds[n, k, j, i, axis]
                    moment += seeds[n, k, j, i, axis] * xs[i]
                d_theta[n, axis, 0] += moment
                d_theta[n, axis, 1] += row * ys[j]
                d_theta[n, axis, dims] += row
                if dims == 3:
                    d_theta[n, axis, 2] += row * zs[k]
        return (d_theta.astype(theta.dtype),)

    return affine, affine_gradient
