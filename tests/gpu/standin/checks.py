"""Tests that look at the stand-in driver's own records. test_cuda.py runs them on it."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import bayesops as bo
from bayesops._gpu import fft, linalg
from bayesops._gpu.device import DeviceError
from tests.gpu.standin.driver import Card
from tests.gpu.test_linkers import MODES, step_function
from tests.gpu.test_sampling import SHORT, two_sources
from tests.mixture.reference import problem
from tests.ops.driver import PYTHON


def driver_calls(action):
    before = Counter(Card.calls)
    action()
    return Card.calls - before


def test_the_driver_sees_a_lean_step(device):
    data = problem(6, 2, 500, rank=3)
    step = step_function(device, data, MODES["python"], np.array)
    step(data["weights"], data["latents"])
    parameters = 256 + data["latents"].nbytes  # the weights, padded
    assert driver_calls(lambda: step(data["weights"][::-1], -data["latents"])) == {
        "graphs": 1,
        "launches": 7,
        "waits": 1,
        "bytes uploaded": parameters,
        "bytes downloaded": 256 + 512 + 6 * 8,
    }


def test_chains_wait_on_their_own_streams_at_once(device, monkeypatch):
    waits, streams, both = Counter(), set(), threading.Barrier(2, timeout=60)

    def meet(stream):
        waits[threading.get_ident()] += 1
        is_chain = threading.current_thread() is not threading.main_thread()
        if is_chain and waits[threading.get_ident()] == 50:
            both.wait()
            streams.add(stream)

    monkeypatch.setattr(Card, "before_wait", meet)
    with two_sources(device):
        pm.sample(chains=2, cores=2, **SHORT)
    assert len(streams) == 2


def test_new_shapes_on_other_threads_leave_nothing_behind(device, recwarn):
    counts, weights, live = pytensor.shared(np.ones((1, 5))), pt.matrix(), []
    logp = bo.ops.mixture_logp(counts, weights, np.zeros((2, 5)), device=device)
    step = pytensor.function([weights], logp, mode=PYTHON)
    for samples in range(2, 12):
        counts.set_value(np.ones((samples, 5)))
        with ThreadPoolExecutor(1) as chain:
            chain.submit(step, np.full((samples, 2), 0.5)).result()
        live.append((len(Card.page_locked), [*Card.objects.values()].count("stream")))
    # A run's buffers are freed at the next use of the device after the one that replaces them.
    assert live[1:] == live[1:2] * 9
    assert not [warning for warning in recwarn if "out-of-thread" in str(warning.message)]


def test_cublas_is_recorded_only_with_a_workspace(device, gpu, monkeypatch):
    theta = pt.tensor3()
    grid = pytensor.function(
        [theta], bo.ops.affine_grid(theta, (7, 1, 2, 2), device=device), PYTHON
    )
    with monkeypatch.context() as patch:
        patch.setattr(gpu.device.matmul_library._bindings, "set_workspace", lambda *_: None)
        with pytest.raises(DeviceError, match="ALLOC_FAILED"):
            grid(np.zeros((7, 2, 3)))
    assert driver_calls(lambda: grid(np.zeros((7, 2, 3))))["cublas"]


@pytest.mark.parametrize("copy", ["write", "read"])
def test_host_memory_cannot_be_used_before_the_wait(gpu, monkeypatch, copy):
    def too_early(gpu):
        host, array = gpu.device.allocate_host(8), linalg.zeros(gpu, (1,), np.float64)
        host[:] = 0
        getattr(gpu.device, copy)(array.buffer, host)
        assert np.isnan(host.view(float)[0]) == (copy == "read")
        host[0] = 1
        gpu.device.synchronize()
        return []

    monkeypatch.setattr(Card, "fault", 0)
    with pytest.raises(DeviceError, match="used before its stream was synchronised"):
        try:
            gpu.call(too_early, [])
        finally:
            Card.fault = 0


def test_two_copies_of_one_stream_may_go_to_the_same_host_memory(gpu):
    def twice(gpu, first, second):
        host = gpu.device.allocate_host(8)
        for array in (first, second):
            gpu.device.read(array.buffer, host)
        gpu.device.synchronize()
        assert host.view(float) == 2
        return []

    gpu.call(twice, [np.ones(1), np.full(1, 2.0)])


def test_transforms_go_to_cufft_and_old_plans_are_destroyed(gpu):
    def transform(gpu, x):
        return fft.transform_axis(gpu, "real_forward", x.size, [x], 0)

    def many():
        for length in range(2, 102):
            assert gpu.call(transform, [np.ones(length)])[0][0] == pytest.approx(length)

    def plans():
        return sum(hasattr(thing, "work_area") for thing in Card.objects.values())

    before = plans()  # the limit is for each stream, and earlier tests have theirs
    assert driver_calls(many)["cufft"] == 100
    assert plans() - before <= 64


def test_memory_that_another_program_took(gpu, monkeypatch):
    def zeros(count):
        return gpu.call(lambda gpu: [linalg.zeros(gpu, (count,), np.float64)], [])[0]

    zeros(100_000)
    monkeypatch.setattr(Card, "memory", 1_000_000)
    assert not zeros(100_001).any()  # fits once our own idle buffers are freed
    with pytest.raises(DeviceError, match=r"needs 1.6 MB.*Other programs hold the rest"):
        zeros(200_000)


def test_a_fault_in_a_kernel_reaches_the_user_of_nutpie(device, monkeypatch):
    monkeypatch.setattr(Card, "launches_until_fault", 1000)
    monkeypatch.setattr(Card, "fault", 0)
    with two_sources(device), pytest.raises(DeviceError, match="illegal memory access"):
        pm.sample(chains=2, cores=2, **SHORT)
