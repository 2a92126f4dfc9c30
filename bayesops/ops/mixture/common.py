"""Profiles that all samples share: the mixture is one matrix product, and its gradient two more."""

import math

import numpy as np

from bayesops._cpu.lanes import Lanes
from bayesops._cpu.parts import deferred, inlined
from bayesops._cpu.simd import (
    fma,
    full,
    lanewise,
    load,
    load_padded,
    load_whole,
    store,
    store_whole,
    total,
    vectors_for,
)
from bayesops.ops.mixture.layout import GROUP, SUMS_PER_ROW, TILE, Block, at
from bayesops.ops.mixture.products import add_dots
from bayesops.ops.mixture.profiles import finite_exp

_PANEL = 64  # genes; so many of each profile, or of each sample's u, stay in the first-level cache
_ROW = SUMS_PER_ROW // 2  # which of `vectors_for` has that many registers


@lanewise
def _larger(peak: Lanes, logit: Lanes) -> Lanes:
    return peak.at_least(logit)


@lanewise
def _nan_if_negative(profile: Lanes) -> Lanes:
    return (profile < 0.0).select(math.nan, profile)


@deferred
def read_profiles(profiles: np.ndarray, block: Block) -> None:
    """Fill `common` and `totals`. A negative entry sends every sample to the log-space path."""
    zero = vectors_for(block.u)[2]
    for j in range(len(block.profiles)):
        running = zero
        for g in range(0, block.common.shape[1], len(zero)):
            profile = _nan_if_negative(load(profiles, (0, at(profiles, 1, j), g), zero))
            store_whole(block.common, (j, g), profile)
            running += profile
        block.totals[j, 0] = total(running)


@inlined
def _peak(offset: np.ndarray, source: int, block: Block) -> float:
    register = vectors_for(block.u)[0]
    peaks = full(-np.inf, register)
    for g in range(0, offset.shape[2], len(register)):
        peaks = _larger(peaks, load_padded(offset, (0, source, g), register, -np.inf))
    store_whole(block.tile, 0, peaks)
    peak = block.tile[0]
    for lane in range(1, len(register)):
        peak = max(peak, block.tile[lane])
    return peak


@deferred
def read_offset(offset: np.ndarray, block: Block, normalize: bool) -> None:
    """Fill `common` with exp(offset), over its largest entry if it is normalised, and `totals`."""
    wide = vectors_for(block.u)[2]
    for j in range(len(block.profiles)):
        source, running = at(offset, 1, j), wide
        peak = _peak(offset, source, block) if normalize else 0.0
        for g in range(0, block.common.shape[1], len(wide)):
            profile = finite_exp(load_padded(offset, (0, source, g), wide, -np.inf) - peak)
            store_whole(block.common, (j, g), profile)
            running += profile
        block.totals[j, 0] = total(running)


@deferred
def mix(block: Block, count: int) -> None:
    """Leave each sample's mixture, gain.T @ profiles, in its row of u."""
    gain, lanes, genes = block.gain, vectors_for(block.u)[_ROW], block.u.shape[1]
    for start in range(0, genes, _PANEL):
        for i in range(0, count, GROUP):
            for g in range(start, min(start + _PANEL, genes), len(lanes)):
                a = b = c = d = lanes
                for j in range(len(block.common)):
                    profile = load_whole(block.common, (j, g), lanes)
                    a, b = fma(profile, gain[j, i], a), fma(profile, gain[j, i + 1], b)
                    c, d = fma(profile, gain[j, i + 2], c), fma(profile, gain[j, i + 3], d)
                store_whole(block.u, (i, g), a)
                store_whole(block.u, (i + 1, g), b)
                store_whole(block.u, (i + 2, g), c)
                store_whole(block.u, (i + 3, g), d)


@deferred
def find_dots(block: Block, count: int) -> None:
    """u @ profiles.T"""
    genes = block.u.shape[1]
    for start in range(0, genes, TILE):
        for i in range(0, count, GROUP):
            add_dots(block.u, i, block.common, block.dots, start, min(start + TILE, genes))


@deferred
def pull_back(block: Block, out: np.ndarray, count: int, takes_profiles: bool) -> None:
    """Add gain @ u - the baselines' sums: the profiles' partial. The offset's is that times them.

    GROUP sources at a time, where the last stands in for any that the group lacks.
    """
    gain, baseline, lanes = block.gain, block.baseline, vectors_for(block.u)[_ROW]
    sources, genes = len(block.common), out.shape[2]
    for j in range(sources):
        for i in range(1, count):
            baseline[j, 0] += baseline[j, i]
    for start in range(0, genes, _PANEL):
        for j in range(0, sources, GROUP):
            k, m, n = min(j + 1, sources - 1), min(j + 2, sources - 1), min(j + 3, sources - 1)
            for g in range(start, min(start + _PANEL, genes), len(lanes)):
                a = b = c = d = lanes
                for i in range(count):
                    u = load_whole(block.u, (i, g), lanes)
                    a, b = fma(u, gain[j, i], a), fma(u, gain[k, i], b)
                    if m > k:
                        c, d = fma(u, gain[m, i], c), fma(u, gain[n, i], d)
                for source, sums in ((j, a), (j + 1, b), (j + 2, c), (j + 3, d)):
                    if source < sources:
                        place = (0, at(out, 1, source), g)
                        factor = full(1.0, lanes)
                        if not takes_profiles:
                            factor = load_whole(block.common, (source, g), lanes)
                        slope = sums - baseline[source, 0]
                        store(out, place, fma(factor, slope, load(out, place, lanes)))
