"""Kernels of local response normalisation.

Every window is summed afresh: a running sum would lose small channels after a large one.
"""

import numpy as np
from numpy import ndarray

from bayesops._cpu.jit import kernel
from bayesops._cpu.simd import WIDE, fma, full, load_whole, store_whole, total
from bayesops._cpu.special import exp, log
from bayesops._cpu.tiles import read_tile, write_tile

TILE = 256  # positions, so that the channels of one window stay in the first-level cache


@kernel
def value(x: ndarray, alpha: ndarray, beta: ndarray, k: ndarray, size: int) -> tuple[ndarray]:
    channels, positions = x.shape[1], x.shape[0] * x.shape[2]
    gain, power, floor = alpha[()] / size, -np.float64(beta[()]), np.float64(k[()])
    width = min(TILE, positions + -positions % WIDE)
    out = np.empty(x.shape, x.dtype)
    values, results = np.ones((channels, width)), np.empty((1, width))
    for start in range(0, positions, TILE):
        count = min(TILE, positions - start)
        for c in range(channels):
            read_tile(x, c, start, count, values, c)
        for c in range(channels):
            for i in range(0, count, WIDE):
                energy = full(0.0, WIDE)
                for other in range(max(c - size // 2, 0), min(c + (size + 1) // 2, channels)):
                    neighbour = load_whole(values, (other, i), WIDE)
                    energy = fma(neighbour, neighbour, energy)
                damping = exp(log(fma(energy, gain, floor)) * power)
                store_whole(results, (0, i), load_whole(values, (c, i), WIDE) * damping)
            write_tile(out, c, start, count, results, 0)
    return (out,)


@kernel
def gradient(
    x: ndarray,
    alpha: ndarray,
    beta: ndarray,
    k: ndarray,
    cotangent: ndarray,
    size: int,
    want_x: bool,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    channels, positions = x.shape[1], x.shape[0] * x.shape[2]
    gain, power, floor = alpha[()] / size, -np.float64(beta[()]), np.float64(k[()])
    width = min(TILE, positions + -positions % WIDE)
    d_x = np.empty(x.shape if want_x else (0, 0, 0), x.dtype)
    values, cotangents = np.ones((channels, width)), np.empty((channels, width))
    d_bases = np.empty((channels, width))
    d_gain = d_power = d_floor = full(0.0, WIDE)
    for start in range(0, positions, TILE):
        count = min(TILE, positions - start)
        for c in range(channels):
            read_tile(x, c, start, count, values, c)
        for c in range(channels):
            read_tile(cotangent, c, start, count, cotangents, c)
            for i in range(count, count + -count % WIDE):
                cotangents[c, i] = 0.0
            for i in range(0, count, WIDE):
                energy = full(0.0, WIDE)
                for other in range(max(c - size // 2, 0), min(c + (size + 1) // 2, channels)):
                    neighbour = load_whole(values, (other, i), WIDE)
                    energy = fma(neighbour, neighbour, energy)
                base = fma(energy, gain, floor)
                log_base = log(base)
                direct = load_whole(cotangents, (c, i), WIDE) * exp(log_base * power)
                weighted = direct * load_whole(values, (c, i), WIDE)
                d_base = weighted * power / base
                store_whole(cotangents, (c, i), direct)
                store_whole(d_bases, (c, i), d_base)
                d_gain = fma(d_base, energy, d_gain)
                d_power = fma(weighted, log_base, d_power)
                d_floor += d_base
        for c in range(d_x.shape[1]):
            for i in range(0, count, WIDE):
                d_energy = full(0.0, WIDE)
                for other in range(max(c - (size - 1) // 2, 0), min(c + size // 2 + 1, channels)):
                    d_energy += load_whole(d_bases, (other, i), WIDE)
                through_energy = load_whole(values, (c, i), WIDE) * d_energy * (2 * gain)
                store_whole(
                    cotangents, (c, i), load_whole(cotangents, (c, i), WIDE) + through_energy
                )
            write_tile(d_x, c, start, count, cotangents, c)
    return (
        d_x,
        np.full((), total(d_gain) / size, x.dtype),
        np.full((), -total(d_power), x.dtype),
        np.full((), total(d_floor), x.dtype),
    )
