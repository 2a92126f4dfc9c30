"""The terms that depend on the data alone follow the data, however those are changed."""

import gc
import weakref

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.compile.mode import Mode
from scipy import stats

import bayesops as bo
from bayesops.ops.framework import node_call
from bayesops.ops.framework.data import FrozenInput
from bayesops.ops.mixture.terms_op import DataTerms

PROFILES = np.random.default_rng(0).dirichlet(np.ones(5), 2)
WEIGHTS = np.array([[0.2, 0.8], [0.6, 0.4], [0.5, 0.5]])
MODES = {"numba": "NUMBA", "python": Mode("py", "fast_run")}


def some_counts(seed):
    return np.random.default_rng(seed).poisson(20, (3, 5)).astype(float)


def logp_function(counts, mode, inputs=()):
    weights = pt.matrix()
    logp = bo.ops.mixture_logp(counts, weights, np.log(PROFILES))
    return pytensor.function([weights, *inputs], logp, mode=mode)


def assert_is_of(logp, counts):
    expected = stats.multinomial(counts.sum(axis=1), WEIGHTS @ PROFILES).logpmf(counts)
    np.testing.assert_allclose(logp, expected, rtol=1e-12)


@pytest.fixture(scope="module", params=MODES.values(), ids=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def shared_counts(mode):
    counts = pytensor.shared(some_counts(0))
    early_view = counts.get_value(borrow=True)[:]
    function = logp_function(counts, mode)
    function(WEIGHTS)
    early_view[0, 0] += 7
    assert_is_of(function(WEIGHTS), early_view)
    exposed = pytensor.function([], pytensor.Out(counts, borrow=True), mode="FAST_COMPILE")
    return counts, function, exposed


@given(st.lists(st.sampled_from(["set", "lend", "borrow", "output", "storage"]), max_size=6))
def test_any_sequence_of_changes_is_followed(shared_counts, changes):
    counts, function, exposed = shared_counts
    for seed, change in enumerate(changes):
        new = some_counts(seed)
        if change in ("set", "lend"):
            counts.set_value(new, borrow=change == "lend")
        elif change == "borrow":
            counts.get_value(borrow=True)[1] = new[1]
        elif change == "output":
            exposed()[2, 4] += 1
        else:
            counts.container.storage[0][0] += 2
        assert_is_of(function(WEIGHTS), counts.get_value())


def test_a_copy_of_a_function_with_other_data_follows_those(shared_counts):
    counts, function, _ = shared_counts
    other = pytensor.shared(some_counts(1))
    swapped = function.copy(swap={counts: other})
    for _ in range(2):
        assert_is_of(swapped(WEIGHTS), other.get_value())
        assert_is_of(function(WEIGHTS), counts.get_value())
        other.get_value(borrow=True)[0] += 3


def test_an_array_that_is_edited_later_counts_as_it_was_given():
    counts = some_counts(0)
    function = logp_function(counts, MODES["python"])
    counts[0] += 5
    assert_is_of(function(WEIGHTS), some_counts(0))


@pytest.fixture
def computations(monkeypatch):
    """How often the terms have been computed."""
    done, run = [], DataTerms.run
    monkeypatch.setattr(DataTerms, "run", lambda *arguments: done.append(1) or run(*arguments))
    return done


def test_each_set_of_data_is_read_once_and_its_copy_goes_with_it(computations):
    data = [pytensor.shared(some_counts(seed), "one name") for seed in (0, 1)]
    functions = [logp_function(counts, MODES["python"]) for counts in data]
    for turn in (0, 1) * 3:
        assert_is_of(functions[turn](WEIGHTS), some_counts(turn))
    assert len(computations) == 2

    def copies():
        calls = [call for call in node_call._calls.values() if "one name" in str(call._origins)]
        return sum(len(call.replayer._entries) for call in calls)

    for seed in range(2, 9):
        data[0].set_value(some_counts(seed))
        functions[0](WEIGHTS)
    assert copies() == 2
    del data, functions
    gc.collect()
    logp_function(pytensor.shared(some_counts(0)), MODES["python"])
    assert copies() == 0


def test_frozen_data_are_known_by_an_address_that_cannot_be_reused(mode, computations):
    counts = FrozenInput.like(pt.matrix("frozen"))
    function = logp_function(counts, mode, [counts])
    for seed in range(5):
        array = some_counts(seed)
        for _ in range(2):
            assert_is_of(function(WEIGHTS, array), array)
        held = weakref.ref(array)
        del array
        assert held() is not None
    assert len(computations) == 5
