"""Tests that look at the stand-in driver's own records. test_cuda.py runs them on it."""

from collections import Counter

import numpy as np
import pymc as pm
import pytest

from bayesops._gpu import fft, linalg
from bayesops._gpu.device import DeviceError
from tests.gpu.standin.driver import Card
from tests.gpu.test_linkers import MODES, step_function
from tests.gpu.test_sampling import SHORT, two_sources
from tests.mixture.reference import problem


def driver_calls(action):
    before = Counter(Card.calls)
    action()
    return Card.calls - before


def test_the_driver_sees_a_lean_step(device):
    data = problem(6, 2, 500, rank=3)
    step = step_function(device, data, MODES["python"], np.array)
    step(data["weights"], data["latents"])
    parameters = data["weights"].nbytes + data["latents"].nbytes
    assert driver_calls(lambda: step(data["weights"][::-1], -data["latents"])) == {
        "launches": 7,
        "cublas": 2,
        "waits": 1,
        "bytes uploaded": parameters,
        "bytes downloaded": parameters + 6 * 8,
    }


def test_transforms_go_to_cufft_and_old_plans_are_destroyed(gpu):
    def transform(gpu, x):
        return fft.transform_axis(gpu, "real_forward", x.size, [x], 0)

    def many():
        for length in range(2, 102):
            assert gpu.call(transform, [np.ones(length)])[0][0] == pytest.approx(length)

    assert driver_calls(many)["cufft"] == 100
    assert sum(hasattr(thing, "work_area") for thing in Card.objects.values()) <= 64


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
