"""What `bayesops/_internals` assumes of Numba, PyTensor and nutpie."""

import re
import sys
import threading
import tomllib
from dataclasses import replace
from pathlib import Path

import numba
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numba.extending import intrinsic
from packaging.requirements import Requirement
from pymc.model.fgraph import clone_model
from pytensor.graph import vectorize_graph

from bayesops._internals import of_numba, of_nutpie, of_pymc, of_pytensor

ROOT = Path(__file__).parents[1]
SHORT = {"draws": 5, "tune": 5, "chains": 1, "progress_bar": False}


@pytest.mark.parametrize("name", ["numba", "nutpie", "pymc", "pytensor"])
def test_each_of_these_libraries_is_capped_at_the_version_that_is_tested(name):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    [allowed] = [wanted.specifier for wanted in map(Requirement, listed) if wanted.name == name]
    pin = re.search(rf"(?m)^{name}==(\d+)\.(\d+)\.(\d+)$", (ROOT / "constraints.txt").read_text())
    major, minor, patch = map(int, pin.groups())
    assert f"{major}.{minor}.{patch}" in allowed
    assert f"{major}.{minor + 1}" not in allowed
    if name == "nutpie":  # its private parts have changed between patch releases
        assert f"{major}.{minor}.{patch + 1}" not in allowed


def halve(x):
    if x < 0:
        raise ValueError("negative")
    return x / 2


@pytest.fixture(scope="module")
def halving():
    return numba.njit("f8(f8)")(halve).overloads[numba.float64,]


def test_numba_saves_and_loads_through_the_cache_that_it_is_given():
    saved = {}

    class Cache(of_numba.Cache):
        def load_overload(self, arguments, context):
            return of_numba.load_code(saved[arguments]) if arguments in saved else None

        def save_overload(self, arguments, compiled):
            saved[arguments] = of_numba.save_code(compiled)

    for hits in (0, 1):
        dispatcher = numba.njit(halve)
        of_numba.set_cache(dispatcher, Cache())
        assert dispatcher(3.0) == 1.5
        assert dispatcher.stats.cache_hits.total() == hits
    assert list(saved) == [(numba.float64,)]


def test_compiled_code_is_called_by_address_with_its_exceptions(halving):
    @intrinsic
    def call(typing_context, address, x):
        def codegen(context, builder, signature, values):
            return of_numba.emit_call(context, builder, values[0], halving.signature, values[1:])

        return numba.float64(numba.int64, numba.float64), codegen

    caller, address = numba.njit(lambda at, x: call(at, x)), of_numba.address_of(halving)
    assert caller(address, 3.0) == 1.5
    with pytest.raises(ValueError, match="negative"):
        caller(address, -1.0)


def square_roots(x):
    if (x < 0).any():
        raise ValueError("negative")
    return np.sqrt(x)


def test_compiled_code_calls_python_and_leaks_nothing():
    @intrinsic
    def call(typing_context, x):
        def codegen(context, builder, signature, values):
            return of_numba.emit_python_call(context, builder, square_roots, signature, values)

        return x(x), codegen

    caller, x = numba.njit(lambda x: call(x), nogil=True), np.array([4.0])
    references = sys.getrefcount(x)
    result = caller(x)
    assert (result[0], sys.getrefcount(x), sys.getrefcount(result)) == (2, references, references)
    with pytest.raises(ValueError, match="negative"):
        caller(-x)


def test_machine_code_is_saved_and_loaded(halving):
    assert of_numba.load_code(of_numba.save_code(halving)).entry_point(3.0) == 1.5


def test_numbas_matrix_product_takes_the_dtype_and_then_the_arguments_of_blas():
    arguments = of_numba.gemm(numba.float64).sig.args
    assert arguments[:6] == (numba.types.char,) * 3 + (numba.intp,) * 3
    assert len(arguments) == 14


class Doubled(pytensor.graph.Op):
    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, storage):
        raise NotImplementedError


def test_pytensor_uses_a_registered_lowering_and_passes_shared_variables_last():
    @of_pytensor.register_lowering(Doubled)
    def lower(op, node, **_):
        source = "def doubled(x): return np.asarray(2 * x)"
        return of_pytensor.function_from_source(source, "doubled", {"np": np}), source

    x, held = pt.dscalar(), pytensor.shared(1.0)
    function = pytensor.function([x], [Doubled()(x) - held], mode="NUMBA")
    assert of_pytensor.dispatcher_of(function)(np.array(5.0), np.array(3.0))[0] == 7


def test_pytensor_uses_a_registered_batching_rule():
    of_pytensor.register_batching(Doubled)(lambda op, node, x: (2 * x).owner)
    x, many = pt.dscalar(), pt.dvector()
    batched = vectorize_graph(Doubled()(x), {x: many})
    assert list(batched.eval({many: [1, 2]}, mode="FAST_COMPILE")) == [2, 4]


def test_a_model_is_viewed_without_its_initial_values():
    with pm.Model() as model:
        x = pm.Normal("x", initval=2.0)
    copy = clone_model(of_pymc.without_initial_values(model))
    assert list(copy.named_vars) == ["x"] and model.rvs_to_initial_values == {x: 2.0}


@pytest.fixture(scope="module")
def compiled():
    with pm.Model() as model:
        pm.Normal("x", pm.Data("mean", np.zeros(2)))
    return nutpie.compile_pymc_model(model)


def test_a_chain_finds_its_initial_point_on_its_own_thread(compiled):
    def failing():
        raise OSError("from the chain")

    def initial_point(*seed):
        assert threading.current_thread() is not threading.main_thread()
        with pytest.raises(OSError):
            of_nutpie.call_from_chain(failing)
        return compiled.initial_point_func(*seed)

    of_nutpie.propagate_errors()
    with pytest.raises(OSError, match="from the chain"):
        nutpie.sample(replace(compiled, initial_point_func=initial_point), **SHORT)
