"""Compiled graphs on a device: what crosses to it, and what is noticed."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph import vectorize_graph

import bayesops as bo
from bayesops._gpu.device import DeviceError
from bayesops.ops.framework import on_device
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.lrn.op import Lrn
from tests.gpu.tools import cost_of
from tests.mixture import reference
from tests.mixture.reference import problem
from tests.ops.driver import PYTHON, assert_close

pytestmark = pytest.mark.slow

MODES = {"numba": "NUMBA", "c": Mode("cvm", "fast_run"), "python": Mode("py", "fast_run")}
every_linker = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def step_function(device, data, mode, hold):
    fixed = {name: hold(data[name]) for name in ("counts", "offset", "basis")}
    free = [pt.matrix("weights"), pt.tensor3("latents")]
    logp = bo.ops.mixture_logp(weights=free[0], latents=free[1], **fixed, device=device).sum()
    return pytensor.function(free, [logp, *pytensor.grad(logp, free)], mode=mode)


@every_linker
@pytest.mark.parametrize("hold", [np.asfortranarray, pytensor.shared], ids=["constant", "shared"])
def test_a_step_moves_only_parameters_and_gradients(device, gpu, mode, hold):
    data = problem(6, 2, 500, rank=3)
    step = step_function(device, data, mode, hold)
    step(data["weights"], data["latents"])
    data |= {"weights": data["weights"][::-1], "latents": 2 * data["latents"]}
    cost = cost_of(gpu, lambda: step(data["weights"], data["latents"]))
    parameters = data["weights"].nbytes + data["latents"].nbytes
    assert cost["bytes uploaded"] in (parameters, parameters + 6 * 8)  # with the cotangent
    assert cost["bytes downloaded"] == parameters + 6 * 8
    assert (cost["waits"], cost["allocations"]) == (1, 0)
    assert step(data["weights"], data["latents"])[0] == pytest.approx(reference.logp(**data).sum())


@every_linker
def test_an_edit_in_place_is_noticed(device, mode):
    data = problem(6, 2, 500, rank=3)
    step = step_function(device, data, mode, lambda array: pytensor.shared(array, borrow=True))
    for name in ("counts", "counts", "basis", "offset"):
        data[name][-1, -1] += 1
        logp = step(data["weights"], data["latents"])[0]
        assert logp == pytest.approx(reference.logp(**data).sum(), rel=1e-12)


def logp_of_shared(device, data, mode, **options):
    """The likelihood, a function that compares it with the reference, and the shared data."""
    held = {name: pytensor.shared(array) for name, array in data.items() if name != "weights"}
    weights = pt.matrix()
    logp = bo.ops.mixture_logp(weights=weights, **held, device=device)
    function = pytensor.function([weights], logp, mode=mode, **options)

    def is_right():
        now = {name: variable.container.storage[0].copy() for name, variable in held.items()}
        expected = reference.logp(weights=data["weights"], **now)
        return np.allclose(function(data["weights"]), expected, rtol=1e-11, atol=0)

    return is_right, held


@every_linker
def test_data_are_followed_however_they_are_changed(device, mode):
    is_right, held = logp_of_shared(device, problem(6, 2, 50, dispersion=1), mode)
    for variable in (held["counts"], held["dispersion"], held["offset"]):
        assert is_right()
        variable.container.storage[0][..., 0] += 1  # behind PyTensor's back
        assert is_right()
        variable.set_value(variable.get_value())
        assert is_right()
        borrowed = variable.get_value(borrow=True)
        for _ in range(2):
            borrowed[..., 0] += 1
            assert is_right()
        del borrowed
        variable.get_value(borrow=True)[..., -1] += 1
        assert is_right()


@every_linker
def test_data_that_a_function_updates_are_followed(device, mode):
    is_right, held = logp_of_shared(device, problem(6, 2, 50, dispersion=1), mode)
    assert is_right()
    add_one = pytensor.function([], updates={held["counts"]: held["counts"] + 1}, mode=mode)
    for _ in range(3):
        add_one()
        assert is_right()


def test_functions_that_differ_only_in_constants_keep_their_own(device, gpu):
    problems = [problem(3, 2, 40, rank=2, seed=seed) for seed in (0, 1)]
    steps = [step_function(device, data, "NUMBA", np.array) for data in problems]
    for data, step in [*zip(problems, steps, strict=True)] * 2:
        logp = step(data["weights"], data["latents"])[0]
        assert logp == pytest.approx(reference.logp(**data).sum(), rel=1e-12)


def test_memory_is_bounded_and_evicted_inputs_come_back(device, gpu, monkeypatch):
    x = pt.vector()
    doubled = pytensor.function(
        [x], bo.ops.local_response_norm(x[None], 1, 0, 1, 0.5, device=device)[0], mode=PYTHON
    )
    monkeypatch.setattr(gpu.device, "capacity", 100_000)
    for length in [*range(1000, 1200), 1000]:
        assert_close(doubled(np.arange(length)), 2 * np.arange(length), 1e-14)
    assert gpu.memory._allocated <= 100_000


def test_threads_share_a_device(device):
    problems = [problem(4, 2, 300, rank=2, seed=seed) for seed in range(4)]
    steps = [step_function(device, data, PYTHON, pytensor.shared) for data in problems]

    def repeat(step, data):
        return {float(step(data["weights"], data["latents"])[0]) for _ in range(15)}

    with ThreadPoolExecutor(4) as pool:
        for found, data in zip(pool.map(repeat, steps, problems), problems, strict=True):
            assert list(found) == [pytest.approx(reference.logp(**data).sum())]


def test_perform_and_pickling(device):
    data = problem(3, 2, 40, rank=2)
    node = pickle.loads(pickle.dumps(bo.ops.mixture_logp(**data, device=device))).owner
    storage = [[None] for _ in node.outputs]
    node.op.perform(node, [value.eval(mode=PYTHON) for value in node.inputs], storage)
    assert_close(storage[0][0], reference.logp(**data), 1e-12)
    step = pickle.loads(pickle.dumps(step_function(device, data, "NUMBA", np.array)))
    assert step(data["weights"], data["latents"])[0] == pytest.approx(storage[0][0].sum())


@every_linker
def test_vectorising_with_scalar_and_strided_inputs(device, mode):
    x, sigma, sigmas = pt.matrix(), pt.scalar(), pt.vector()
    out = vectorize_graph(bo.ops.laplacian_smooth(x, sigma, device=device), {sigma: sigmas})
    signal = np.random.default_rng(0).normal(size=(5, 4))[:, ::2].T
    found = pytensor.function([x, sigmas], out, mode=mode)(signal, [0.0, 2.0])
    laplacian = np.roll(np.eye(5), 1, 0) + np.roll(np.eye(5), -1, 0) - 2 * np.eye(5)
    assert_close(found, [signal, signal @ np.linalg.inv(np.eye(5) - 2 * laplacian)], 1e-12)


@every_linker
def test_wrong_shapes_never_reach_a_kernel(device, mode):
    data = problem(6, 2, 500, rank=3)
    step = step_function(device, data, mode, pytensor.shared)
    step(data["weights"], data["latents"])
    with pytest.raises(ValueError, match=r"latents has shape \(5, 2, 3\)"):
        step(data["weights"], data["latents"][:5])


def test_a_kernel_that_disagrees_with_the_cpu_is_refused(device, monkeypatch):
    monkeypatch.setattr(Lrn, "gpu_launches", lambda op: Launches(lambda op, gpu, x, *others: [x]))
    on_device.compare_with_cpu.cache_clear()
    x = pt.matrix()
    out = bo.ops.local_response_norm(x, 3, device=device)
    for mode in MODES.values():
        with pytest.raises(DeviceError, match="Lrn in float64 gives wrong results"):
            pytensor.function([x], out, mode=mode)(np.ones((2, 2)))


def test_choosing_a_device(device, monkeypatch):
    def chosen(**options):
        return bo.ops.mixture_logp(**problem(1, 2, 3), **options).owner.op.device

    monkeypatch.setenv("BAYESOPS_DEVICE", device)
    assert chosen() == device
    with bo.use_device("cpu"):
        assert (chosen(), chosen(device=device)) == ("cpu", device)
    with pytest.raises(DeviceError, match=f'no device .*This machine has .*"{device}"'):
        chosen(device=device.split(":")[0] + ":99")
