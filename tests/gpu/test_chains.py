"""Consecutive ops on a device, and the arithmetic between them."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesops as bo
from bayesops.ops.framework.base import FusedOp
from tests.gpu.test_linkers import MODES
from tests.gpu.tools import cost_of
from tests.ops.driver import assert_close

pytestmark = pytest.mark.slow

_rng = np.random.default_rng(0)
SIGNAL, GAIN = _rng.normal(size=(3, 20)), _rng.uniform(0.5, 2, 11)


def filtered(x, gain, device):
    re, im = bo.ops.rfft(x, device=device)
    return bo.ops.irfft(re * gain, im * gain, s=x.shape[-1], device=device)


def device_nodes(function):
    nodes = function.maker.fgraph.apply_nodes
    return [node for node in nodes if isinstance(node.op, FusedOp) and node.op.device != "cpu"]


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_filter_and_its_gradient_cross_once_each_way(device, gpu, mode):
    x, gain = pt.matrix("x"), pytensor.shared(GAIN)
    out = filtered(x, gain, device)
    function = pytensor.function([x], [out, pytensor.grad(None, x, known_grads={out: out})], mode)
    function(-SIGNAL)
    cost = cost_of(gpu, lambda: function(SIGNAL))
    assert cost["waits"] == 1
    assert (cost["bytes uploaded"], cost["bytes downloaded"]) == (SIGNAL.nbytes, 2 * SIGNAL.nbytes)
    for values in (GAIN, 1 / GAIN):
        gain.set_value(values)
        for power, found in enumerate(function(SIGNAL), 1):
            assert_close(found, np.fft.irfft(np.fft.rfft(SIGNAL) * values**power), 1e-13)


def test_wrong_shapes_are_refused_inside_a_chain(device):
    x, gain = pt.matrix(), pt.vector()
    re, im = bo.ops.fft(x, device=device)
    out = bo.ops.fft(re * gain, im, device=device)
    with pytest.raises((ValueError, AssertionError), match=r"shape"):
        pytensor.function([x, gain], out, MODES["python"])(SIGNAL, GAIN)


BETWEEN = {
    "arithmetic": lambda m, x: -(x**2) / (1 + abs(x)) - 1 / m.exp(x / 9),
    "powers": lambda m, x: m.log(m.sqrt(abs(x) + 1) ** 1.5) * x * x,
    "a sum": lambda m, x: x / (9 + abs(x).sum(axis=0)),
    "a transpose": lambda m, x: x.T,
    "on the host": lambda m, x: x + m.sin(x),
}


@settings(max_examples=15)
@given(st.lists(st.sampled_from(sorted(BETWEEN)), min_size=1, max_size=3), st.booleans())
def test_any_path_between_transforms(device, path, single):
    signal = SIGNAL.astype("float32" if single else "float64")
    x = pt.tensor(dtype=signal.dtype, shape=(None, None))
    out, expected = bo.ops.fft(x, device=device)[0], np.fft.fft(SIGNAL).real
    for name in path:
        out = bo.ops.fft(BETWEEN[name](pt, out).astype(x.dtype), norm="forward", device=device)[0]
        expected = np.fft.fft(BETWEEN[name](np, expected), norm="forward").real
    function = pickle.loads(pickle.dumps(pytensor.function([x], out, MODES["python"])))
    assert_close(function(signal), expected, 1e-4 if single else 1e-11)
    if not single:
        assert len(device_nodes(function)) <= 1 + 2 * path.count("on the host")


def test_indices_are_still_checked_inside_a_chain(device):
    x, buckets = pt.tensor4(), pt.lvector()
    y = bo.ops.local_response_norm(x, 3, device=device)
    out = bo.ops.compact_bilinear_pooling(y, y, 4, h1=buckets, device=device)
    function = pytensor.function([x, buckets], out, MODES["python"])
    assert len(device_nodes(function)) == 1
    assert function(np.ones((1, 2, 2, 2)), [0, 3]).shape == (1, 2, 2, 4)
    with pytest.raises(ValueError, match="from 0 to output_dim - 1"):
        function(np.ones((1, 2, 2, 2)), [0, 4])
