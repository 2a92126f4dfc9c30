"""Compile the sampler's kernels on another core, while this process compiles the model.

Numba compiles one function at a time in a process. The other process only fills the cache, so if
it fails, the kernels are compiled here when they are first called.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bayesops.deconvolution.inference.posterior.bijections import Linear, Subspace
from bayesops.deconvolution.inference.posterior.nuts_kernel import run_segment
from bayesops.deconvolution.inference.posterior.target import Layout
from bayesops.deconvolution.inference.posterior.whitening import NO_BLOCKS, without_genes
from bayesops.deconvolution.inference.posterior.whitening_kernel import Term, assemble, log_density


@contextmanager
def sampler_alongside() -> Iterator[None]:
    if log_density.overloads:
        yield
        return
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        except BaseException:
            process.kill()
            raise


def _sample_nothing() -> None:
    """A posterior with no variables has the same types as any other."""
    shared = Subspace(((slice(0), np.eye(0)),) * 3, (Linear(np.eye(0)),))
    whitening = without_genes(Layout({}), shared, NO_BLOCKS, {}, {})
    posterior = assemble(whitening, [Term(0, np.zeros(0, np.int64), np.zeros(0, np.uint8))], 0)
    rng, stop = np.random.default_rng(0), np.zeros(1, bool)
    run_segment(log_density, posterior, np.zeros(0), rng, 1, 1.0, 1, stop)


if __name__ == "__main__":
    _sample_nothing()
