"""The PyMC model's log density as machine code, compiled once for every cohort to come.

It has two parts: the counts, and the scale, which only a sheet with anchors or estimates needs.
Each is compiled from a model that has every optional variable, and takes the cohort's arrays as
arguments. A cache entry's key covers all that the code was made from, so that a later run can load
it without importing PyMC or building a graph.
"""

import hashlib
import pickle
import sys
import threading
import uuid
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numba
import numpy as np
import pytensor

from bayesops._caches import cache_folder, read_cached, write_cached
from bayesops._internals.of_numba import processor
from bayesops._seals import seal
from bayesops.deconvolution.inference.posterior.target import Density, key_of
from bayesops.deconvolution.model.density import Values
from bayesops.deconvolution.model.specification import (
    COUNT_VARIABLES,
    NOISE_VARIABLES,
    Specification,
    map_arrays,
)
from bayesops.ops.framework.machine_code import MachineCode

if TYPE_CHECKING:
    import pymc as pm

type Part = Literal["counts", "scale"]

_PACKAGE = Path(__file__).parents[3]
_SOURCES = ("deconvolution/model", "distributions", "ops", "_cpu", "_gpu", "_internals")
_LIBRARIES = ("pymc", "pytensor", "numba", "llvmlite", "numpy", "scipy")
_MOST_ENTRIES = 32
_compiling = threading.Lock()  # PyTensor's flags are shared by a Dask worker's threads


def _source_digest() -> str:
    paths = sorted(path for name in _SOURCES for path in (_PACKAGE / name).rglob("*.py"))
    digest = hashlib.sha256()
    for path in [*paths, Path(__file__), Path(__file__).with_name("graphs.py")]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


_SOURCE_DIGEST = _source_digest()  # now, lest a later edit be taken for the code that is running


class _Function(NamedTuple):
    code: MachineCode
    free: list[str]
    shared: list[str]


_loaded: dict[str, _Function] = {}
_extension: dict[uuid.UUID, Density] = {}  # the latest one


@cache
def _environment() -> str:
    versions = [version(name) for name in _LIBRARIES]
    return repr((sys.version, versions, processor(), numba.config.BOUNDSCHECK))


def _key(part: Part, device: str, specification: Specification) -> str:
    constants = map_arrays(lambda name, array: (array.dtype.str, array.ndim), specification.data)
    identity = (
        part,
        device if part == "counts" else "cpu",
        _SOURCE_DIGEST,
        _environment(),
        constants,
    )
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _compile(part: Part, device: str, specification: Specification) -> _Function:
    import pymc as pm

    from bayesops.deconvolution.inference.posterior import graphs
    from bayesops.deconvolution.model.pymc_model import build_model

    # Neither the caller's settings nor a model that they are building may reach the cache.
    with pytensor.config.change_flags(floatX="float64"), pm.Model(model=None):
        model = build_model(specification, device, list(specification.data.priors))
        terms = graphs.count_terms(model) if part == "counts" else graphs.other_terms(model)
        terms = [term for term in terms if term.name not in NOISE_VARIABLES]  # drawn afterwards
        code, free, shared = graphs.compile_terms(model, terms, checked=False)
    return _Function(code, free, [variable.name for variable in shared])


def _read_entry(key: str) -> bytes | None:
    """An entry starts with its key, so one that was copied from elsewhere is never run."""
    saved = read_cached(cache_folder("models") / key)
    return saved[len(key) :] if saved and saved.startswith(key.encode()) else None


def _write_entry(key: str, function: _Function) -> None:
    folder, content = cache_folder("models"), pickle.dumps((function.code.dumps(), *function[1:]))
    write_cached(folder / key, key.encode() + content)
    with suppress(FileNotFoundError):  # another process may be tidying too
        for old in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-_MOST_ENTRIES]:
            old.unlink()


def _function(part: Part, device: str, specification: Specification) -> _Function:
    key = _key(part, device, specification)
    if key not in _loaded:
        if saved := _read_entry(key):
            code, free, shared = pickle.loads(saved)
            _loaded[key] = _Function(MachineCode.loads(code), free, shared)
        else:
            _loaded[key] = _compile(part, device, specification)
            _write_entry(key, _loaded[key])
    return _loaded[key]


def _evaluate(
    code: MachineCode, free: list[str], arrays: list[np.ndarray], values: Values
) -> tuple[float, Values]:
    logp, *gradient = code(*(values[name] for name in free), *arrays)
    return float(logp), dict(zip(free, gradient, strict=True))


class CompiledDensity:
    """It can be pickled: each process loads or compiles the code on first use.

    With an `extended` model, every term beyond the counts comes from that model. Those terms
    may run any code, so they are never cached.
    """

    def __init__(
        self, specification: Specification, device: str, extended: "pm.Model | None" = None
    ) -> None:
        self._specification, self._device, self._extended = specification, device, extended
        self._identity = uuid.uuid4()
        self._parts: list[Part] = (
            ["counts", "scale"]
            if specification.design.has_measurements and not extended
            else ["counts"]
        )
        self._terms: list[Density] = []
        # The scale's code has variables that this cohort may lack. They have no effect.
        self._unused = {n: np.zeros(specification.shape_of(n)) for n in specification.data.priors}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_terms": []}

    @property
    def needs_compiling(self) -> bool:
        keys = [_key(part, self._device, self._specification) for part in self._parts]
        return self._extended is not None or not all(k in _loaded or _read_entry(k) for k in keys)

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {dim: np.array(len(labels)) for dim, labels in self._specification.coords.items()}
        map_arrays(arrays.__setitem__, self._specification.data)
        if self._extended:  # it may have set other data
            arrays |= {n: self._extended[n].get_value() for n in ("observed_counts", "dispersion")}
        return {name: np.asarray(array, order="C") for name, array in arrays.items()}

    def _extension_term(self) -> Density:
        from bayesops.deconvolution.inference.posterior import graphs

        if self._identity not in _extension:
            terms = graphs.other_terms(self._extended)
            code, free, shared = graphs.compile_terms(self._extended, terms, checked=True)
            _extension.clear()
            arrays = [variable.get_value() for variable in shared]
            for array in arrays:
                seal(array)
            keys = [key_of(self._specification, name) for name in free]
            _extension[self._identity] = partial(_evaluate, code, keys, arrays)
        return _extension[self._identity]

    def _load(self) -> None:
        with _compiling:
            if self._terms:
                return
            arrays, terms = self._arrays(), []
            for array in arrays.values():
                seal(array)  # a specification never changes
            for part in self._parts:
                code, free, shared = _function(part, self._device, self._specification)
                terms.append(partial(_evaluate, code, free, [arrays[name] for name in shared]))
            self._terms = [*terms, self._extension_term()] if self._extended else [*terms]

    def __call__(self, values: Values) -> tuple[float, Values]:
        if not self._terms:
            self._load()
        logp, gradient = self._terms[0](values)
        for term in self._terms[1:] if len(values) > len(COUNT_VARIABLES) else ():
            value, slopes = term(self._unused | values)
            logp += value
            gradient |= {name: gradient.get(name, 0.0) + slope for name, slope in slopes.items()}
        return logp, gradient
