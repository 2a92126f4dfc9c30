"""Bilinear sampling of the points whose four pixels all lie inside the image.

They are the usual case, and need neither padding nor a test for each tap. Each function takes one
block of one sample's points, and leaves the others to the general kernels in `cpu`.
"""

import numpy as np
from numpy import ndarray

from bayesops._cpu.jit import subroutine

BLOCK = 256  # points, whose places and weights stay in the first-level cache for every channel
ONE = np.uintp(1)


@subroutine(fastmath=False)
def locate(
    points: ndarray,
    height: int,
    width: int,
    aligned: bool,
    skip_outside: bool,
    places: ndarray,
    fractions: ndarray,
    others: ndarray,
) -> tuple[np.intp, np.intp]:
    """Count the interior points and the others, less those that touch no pixel if `skip_outside`.

    An interior point gets its index and its first pixel's offset in a row of `places`, and its
    distances from that pixel in a row of `fractions`. The others' indices go to `others`.
    """
    scale_x, scale_y = max(width - aligned, 0) / 2, max(height - aligned, 0) / 2
    low, inside, other = 0.0 if aligned else -0.5, np.uintp(0), np.uintp(0)
    for p in range(len(points)):
        x = (np.float64(points[p, 0]) + 1) * scale_x + low
        y = (np.float64(points[p, 1]) + 1) * scale_y + low
        if x >= 0 and y >= 0 and x < width - 1 and y < height - 1:
            places[inside, 0], places[inside, 1] = p, int(y) * width + int(x)
            fractions[inside, 0], fractions[inside, 1] = x - np.floor(x), y - np.floor(y)
            inside += ONE
        elif not (skip_outside and (x < -1 or y < -1 or x > width or y > height)) or np.isnan(
            x + y
        ):
            others[other] = p
            other += ONE
    return np.intp(inside), np.intp(other)


@subroutine(fastmath={"contract"})
def sample(
    image: ndarray, width: int, count: int, places: ndarray, fractions: ndarray, out: ndarray
) -> None:
    for i in range(count):
        top, s, t = places[i, 1], fractions[i, 0], fractions[i, 1]
        bottom = top + np.uintp(width)
        upper = (1 - s) * image[top] + s * image[top + ONE]
        lower = (1 - s) * image[bottom] + s * image[bottom + ONE]
        out[places[i, 0]] = (1 - t) * upper + t * lower


@subroutine(fastmath={"contract"})
def add_gradients(
    image: ndarray,
    cotangents: ndarray,
    width: int,
    count: int,
    places: ndarray,
    fractions: ndarray,
    scales: tuple[float, float],
    d_image: ndarray,
    d_points: ndarray,
) -> None:
    """An empty `d_image` or `d_points` is not wanted."""
    for i in range(count):
        p, top, s, t = places[i, 0], places[i, 1], fractions[i, 0], fractions[i, 1]
        bottom, d_out = top + np.uintp(width), cotangents[p]
        upper, lower = d_out * (1 - t), d_out * t
        if len(d_points):
            a, b, c, d = image[top], image[top + ONE], image[bottom], image[bottom + ONE]
            d_points[p, 0] += scales[0] * (upper * (b - a) + lower * (d - c))
            d_points[p, 1] += scales[1] * d_out * ((1 - s) * (c - a) + s * (d - b))
        if len(d_image):
            d_image[top] += upper * (1 - s)
            d_image[top + ONE] += upper * s
            d_image[bottom] += lower * (1 - s)
            d_image[bottom + ONE] += lower * s
