"""Move one channel of an (N, C, P) array to and from rows of scratch space.

A tile runs on from one sample into the next, so vectors stay full however short P is.
"""

from numpy import ndarray

from bayesops._cpu.jit import subroutine
from bayesops._cpu.simd import REGISTER, load, store


@subroutine
def read_tile(x: ndarray, channel: int, start: int, count: int, tile: ndarray, row: int) -> None:
    """Copy `count` of the channel's N * P values, from `start` on, to the head of a row.

    The rest of the row keeps its contents.
    """
    sample, position = divmod(start, x.shape[2])
    done = 0
    while done < count:
        run = min(count - done, x.shape[2] - position)
        whole = run - run % REGISTER
        for i in range(0, whole, REGISTER):
            store(tile, (row, done + i), load(x, (sample, channel, position + i), REGISTER))
        for i in range(whole, run):
            tile[row, done + i] = x[sample, channel, position + i]
        done, sample, position = done + run, sample + 1, 0


@subroutine
def write_tile(x: ndarray, channel: int, start: int, count: int, tile: ndarray, row: int) -> None:
    """The reverse of `read_tile`."""
    sample, position = divmod(start, x.shape[2])
    done = 0
    while done < count:
        run = min(count - done, x.shape[2] - position)
        whole = run - run % REGISTER
        for i in range(0, whole, REGISTER):
            store(x, (sample, channel, position + i), load(tile, (row, done + i), REGISTER))
        for i in range(whole, run):
            x[sample, channel, position + i] = tile[row, done + i]
        done, sample, position = done + run, sample + 1, 0
