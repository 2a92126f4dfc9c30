"""The PyMC model's log density as machine code, compiled once for every cohort to come.

It has two parts: the counts, and the scale, which only a sheet with anchors or estimates needs.
Each is compiled from a model that has every optional variable, and takes the cohort's arrays as
arguments. A cache entry's key covers all that the code was made from, so that a later run can load
it without importing PyMC or building a graph.
"""

import threading
import uuid
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import pytensor
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from bayesops import _toolkit
from bayesops._toolkit import BoundTerms, CacheEntry, CompiledTerms, digest_of_files
from bayesops.deconvolution.inference.posterior.target import Layout, key_of
from bayesops.deconvolution.inference.posterior.whitening import Whitening
from bayesops.deconvolution.inference.posterior.whitening_kernel import Posterior, Term, assemble
from bayesops.deconvolution.model.density import Values
from bayesops.deconvolution.model.specification import (
    COUNT_VARIABLES,
    NOISE_VARIABLES,
    Specification,
    map_arrays,
)

if TYPE_CHECKING:
    import pymc as pm

type Part = Literal["counts", "scale"]

_MODEL_FOLDER = Path(__file__).parents[2] / "model"
_SOURCE_DIGEST = digest_of_files([Path(__file__), *_MODEL_FOLDER.rglob("*.py")])
_compiling = threading.Lock()  # PyTensor's flags are shared by a Dask worker's threads
_extension: dict[uuid.UUID, BoundTerms] = {}  # the latest one


def count_terms(model: "pm.Model") -> list[Variable]:
    """The likelihood, and the priors of the variables that it depends on."""
    counts = model["counts"]
    used = set(ancestors([counts]))
    return [*(rv for rv in model.free_RVs if rv in used), counts]


def _other_terms(model: "pm.Model") -> list[Variable]:
    of_counts = set(count_terms(model))
    return [term for term in (*model.basic_RVs, *model.potentials) if term not in of_counts]


def _entry(part: Part, device: str, dtype: str, specification: Specification) -> CacheEntry:
    constants = map_arrays(lambda name, array: (array.dtype.str, array.ndim), specification.data)
    likelihood = (device, dtype) if part == "counts" else None
    return CacheEntry((part, likelihood, _SOURCE_DIGEST, constants))


def _compile(part: Part, device: str, dtype: str, specification: Specification) -> CompiledTerms:
    from bayesops.deconvolution.model.pymc_model import build_model

    # The caller's settings must not reach the cache.
    with pytensor.config.change_flags(floatX="float64"):
        model = build_model(specification, device, list(specification.data.priors), dtype=dtype)
        terms = count_terms(model) if part == "counts" else _other_terms(model)
        terms = [term for term in terms if term.name not in NOISE_VARIABLES]  # drawn afterwards
        return _toolkit.compile_terms(model, terms, checked=False)[0]


class CompiledDensity:
    """It can be pickled: each process loads or compiles the code on first use.

    With an `extended` model, every term beyond the counts comes from that model. Those terms
    may run any code, so they are never cached.
    """

    def __init__(
        self,
        specification: Specification,
        device: str,
        extended: "pm.Model | None" = None,
        dtype: str = "float64",
    ) -> None:
        self._specification, self._extended = specification, extended
        self._likelihood = device, dtype
        self._identity = uuid.uuid4()
        self._parts: list[Part] = (
            ["counts", "scale"]
            if specification.design.has_measurements and not extended
            else ["counts"]
        )
        self._terms: list[BoundTerms] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_terms": []}

    @property
    def needs_compiling(self) -> bool:
        entries = (_entry(part, *self._likelihood, self._specification) for part in self._parts)
        return self._extended is not None or not all(entry.exists() for entry in entries)

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {dim: np.array(len(labels)) for dim, labels in self._specification.coords.items()}
        map_arrays(arrays.__setitem__, self._specification.data)
        return arrays

    def _extension_term(self) -> BoundTerms:
        if self._identity not in _extension:
            model = self._extended
            terms, shared = _toolkit.compile_terms(model, _other_terms(model), checked=True)
            terms = terms._replace(free=[key_of(self._specification, n) for n in terms.free])
            _extension.clear()
            _extension[self._identity] = BoundTerms(terms, [data.get_value() for data in shared])
        return _extension[self._identity]

    def _load(self) -> None:
        with _compiling:
            if self._terms:
                return
            arrays, terms = self._arrays(), []
            for part in self._parts:
                identity = part, *self._likelihood, self._specification
                compiled = _entry(*identity).load_or(partial(_compile, *identity))
                terms.append(BoundTerms(compiled, [arrays[name] for name in compiled.data]))
            self._terms = [*terms, self._extension_term()] if self._extended else [*terms]

    def _terms_for(self, layout: Layout) -> tuple[list[BoundTerms], Layout]:
        """With the layout that they read. Their code has variables that this cohort may lack."""
        if not self._terms:
            self._load()
        terms = self._terms if len(layout.shapes) > len(COUNT_VARIABLES) else self._terms[:1]
        unused = [name for term in terms for name in term.free if name not in layout.shapes]
        return terms, Layout(layout.shapes | {n: self._specification.shape_of(n) for n in unused})

    def __call__(self, values: Values) -> tuple[float, Values]:
        given = Layout({name: value.shape for name, value in values.items()})
        terms, layout = self._terms_for(given)
        vector = layout.join(dict.fromkeys(layout.shapes, 0.0) | values)
        logp, gradient = 0.0, np.zeros(layout.size)
        for term in terms:
            logp += term.call(term.table(layout.slices, layout.shapes), term.data, vector, gradient)
        return logp, given.split(gradient)

    def whitened(self, whitening: Whitening) -> Posterior:
        """What `whitening_kernel.log_density` takes, for one thread."""
        terms, layout = self._terms_for(whitening.layout)
        calls = [Term(t.address, t.table(layout.slices, layout.shapes), t.data) for t in terms]
        return assemble(whitening, calls, layout.size)
