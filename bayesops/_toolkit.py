"""All that the deconvolution uses of the library, besides its public names.

import-linter holds it to that. Anything else that it needs should become public, or stay its own.

Compiling
    `compile_terms` turns terms of a PyMC model into machine code that takes the data as arguments.
    A `CacheEntry` keeps that code on disk, and `digest_of_files` helps to name one.
    `BoundTerms` gives it its data. The sampler around it is a `kernel` with its `subroutine`s,
    which calls other code with `address_for` and `call_address`.
Where it runs
    `resolve_device`, `devices_elsewhere`, `available_cores`, `num_threads`, `one_blas_thread` and
    `cache_folder`.
Talking to the user, as the samplers do
    `Reporter` and `Advance` for progress, and `whole_number` and `listed` for messages.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from bayesops._blas_threads import one_blas_thread as one_blas_thread
from bayesops._caches import cache_folder as cache_folder
from bayesops._cores import available_cores as available_cores
from bayesops._progress import Advance as Advance
from bayesops._progress import Reporter as Reporter
from bayesops._wording import listed as listed
from bayesops._wording import whole_number as whole_number
from bayesops.ops.framework.device import devices_elsewhere as devices_elsewhere
from bayesops.ops.framework.device import resolve_device as resolve_device

if TYPE_CHECKING:
    from bayesops._cpu.indirect import address_for as address_for
    from bayesops._cpu.indirect import call_address as call_address
    from bayesops._cpu.jit import Kernel as Kernel
    from bayesops._cpu.jit import kernel as kernel
    from bayesops._cpu.jit import subroutine as subroutine
    from bayesops._cpu.threads import num_threads as num_threads
    from bayesops._densities import compile_terms as compile_terms
    from bayesops._saved_densities import BoundTerms as BoundTerms
    from bayesops._saved_densities import CacheEntry as CacheEntry
    from bayesops._saved_densities import CompiledTerms as CompiledTerms
    from bayesops._saved_densities import digest_of_files as digest_of_files

# These import Numba, PyTensor or PyMC, which takes seconds, so they load on first use.
_HOMES = {
    "address_for": "bayesops._cpu.indirect",
    "call_address": "bayesops._cpu.indirect",
    "Kernel": "bayesops._cpu.jit",
    "kernel": "bayesops._cpu.jit",
    "subroutine": "bayesops._cpu.jit",
    "num_threads": "bayesops._cpu.threads",
    "compile_terms": "bayesops._densities",
    "BoundTerms": "bayesops._saved_densities",
    "CacheEntry": "bayesops._saved_densities",
    "CompiledTerms": "bayesops._saved_densities",
    "digest_of_files": "bayesops._saved_densities",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(_HOMES[name]), name)
