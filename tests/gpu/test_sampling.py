"""A device inside PyMC."""

import ctypes
import itertools
import multiprocessing
import threading

import cloudpickle
import numpy as np
import nutpie
import pymc as pm
import pytest
from scipy import special

import bayesops as bo
from bayesops._gpu import cuda_graphs
from bayesops._gpu.device import DeviceError
from bayesops.ops.framework.node_call import NodeCall
from models import tumour_deconvolution
from tests.gpu.tools import cost_of, forget_steps

pytestmark = pytest.mark.slow

_rng = np.random.default_rng(0)
PROFILES = _rng.dirichlet(np.ones(40), 2)
SHORT = {"draws": 100, "tune": 100, "progressbar": False, "random_seed": 1}
SHORT |= {"compute_convergence_checks": False}
ONE_CHAIN = {"draws": 100, "tune": 100, "chains": 1, "seed": 1, "progress_bar": False}


def counts_at(fraction):
    mixture = [fraction, 1 - fraction] @ PROFILES
    return np.random.default_rng(1).multinomial(5000, mixture, 3).astype(float)


def two_sources(device):
    with pm.Model() as model:
        counts = pm.Data("counts", counts_at(0.3))
        weights = pm.Dirichlet("weights", np.ones(2), shape=(3, 2))
        logp = bo.ops.mixture_logp(counts, weights, np.log(PROFILES), device=device)
        pm.Potential("likelihood", logp)
    return model


def assert_recovers(idata, fraction):
    assert not idata.sample_stats["diverging"].any()
    np.testing.assert_allclose(idata.posterior["weights"][..., 0].mean(), fraction, atol=0.02)


@pytest.fixture(scope="module")
def compiled(device):
    return nutpie.compile_pymc_model(two_sources(device))


def test_plain_sampling_runs_chains_on_threads_and_follows_set_data(device, gpu, monkeypatch):
    results, in_python, original = [], [], NodeCall.__call__

    def counted(call, *arrays, **options):
        in_python.append(call.op.device)
        return original(call, *arrays, **options)

    with two_sources(device):
        results.append(pm.sample(chains=2, cores=2, **SHORT))
        pm.set_data({"counts": counts_at(0.8)})
        monkeypatch.setattr(NodeCall, "__call__", counted)
        cost = cost_of(gpu, lambda: results.append(pm.sample(chains=2, cores=2, **SHORT)))
    assert_recovers(results[0], 0.3)
    assert_recovers(results[1], 0.8)
    assert cost["waits"] > 400
    assert cost["bytes uploaded"] < 100 * cost["waits"]  # the counts take 960
    assert in_python.count("cpu") < 10
    assert (in_python.count(device) < 10) == gpu.device.records_graphs


def test_two_runs_at_once_keep_their_own_data(compiled):
    models = {f: compiled.with_data(counts=counts_at(f)) for f in (0.2, 0.7)}
    runs = {f: nutpie.sample(model, blocking=False, **ONE_CHAIN) for f, model in models.items()}
    for fraction, run in runs.items():
        assert_recovers(run.wait(), fraction)


def test_observed_counts_stay_on_the_device(device, gpu):
    counts = counts_at(0.3).astype(int)
    with bo.use_device(device), pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones(2), shape=(3, 2))
        bo.MixtureMultinomial("counts", 5000, weights, np.log(PROFILES), observed=counts)
    step = model.logp_dlogp_function(ravel_inputs=True)
    step.set_extra_values({})
    step(np.zeros(3))
    cost = cost_of(gpu, lambda: step(np.ones(3)))
    assert (cost["waits"], cost["bytes uploaded"]) == (1, 3 * 2 * 8)


@pytest.mark.parametrize("batch_size", [20, None])
def test_stochastic_gradients_leave_the_data_on_the_device(device, gpu, batch_size):
    """A batch of counts takes 6,400 bytes, and all of them 96,000."""
    counts = np.random.default_rng(1).multinomial(500, [0.3, 0.7] @ PROFILES, 300)
    with bo.use_device(device), pm.Model(coords={"row": range(300), "gene": range(40)}):
        share = pm.math.sigmoid(pm.Normal("logit"))
        weights = pm.math.stack([share, 1 - share]) * np.ones((300, 1))
        bo.MixtureMultinomial(
            "counts", 500, weights, np.log(PROFILES), observed=counts, dims=("row", "gene")
        )
        options = SHORT | {"batch_dim": batch_size and "row", "batch_size": batch_size}
        results = []
        cost = cost_of(gpu, lambda: results.append(bo.sample_sgmcmc(chains=2, cores=2, **options)))

    grid = np.linspace(-1, -0.7, 2000)
    mixtures = np.c_[special.expit(grid), special.expit(-grid)] @ PROFILES
    density = special.softmax(np.log(mixtures) @ counts.sum(0) - grid**2 / 2)
    mean = density @ grid
    standardised = (results[0].posterior["logit"] - mean) / np.sqrt(density @ (grid - mean) ** 2)
    np.testing.assert_allclose([standardised.mean(), standardised.std()], [0, 1], atol=0.25)
    assert cost["waits"] > 400
    assert cost["bytes uploaded"] < (2500 if batch_size else 8000) * cost["waits"]


@pytest.mark.extra
def test_the_tumour_model_has_the_same_density_as_on_the_cpu(device, gpu):
    cohort = tumour_deconvolution.simulate(6, 40, np.random.default_rng(0))
    results, waits = [], []
    for where in ("cpu", device):
        model = tumour_deconvolution.build_model(*cohort[:4], device=where)
        step = model.compile_fn([model.logp(), model.dlogp()], inputs=model.value_vars)
        rng = np.random.default_rng(1)
        point = {name: rng.normal(start, 0.1) for name, start in model.initial_point(0).items()}
        waits.append(cost_of(gpu, lambda f=step, at=point: results.append(f(at)))["waits"])
    assert waits[0] == 0 < waits[1]
    for on_cpu, on_device in zip(*results, strict=True):
        assert np.isfinite(on_cpu).all()
        np.testing.assert_allclose(on_device, on_cpu, rtol=1e-8, atol=1e-8)


def test_a_pickled_model_samples_in_spawned_processes(device):
    with cloudpickle.loads(cloudpickle.dumps(two_sources(device))):
        idata = pm.sample(chains=2, cores=2, nuts_sampler="pymc", mp_ctx="spawn", **SHORT)
    assert_recovers(idata, 0.3)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_chains_say_what_to_pass(device):
    with two_sources(device), pytest.raises(Exception, match='Pass mp_ctx="spawn" or cores=1'):
        pm.sample(chains=2, cores=2, nuts_sampler="pymc", mp_ctx="fork", **SHORT)


@pytest.fixture
def fail_when(gpu, monkeypatch):
    """Make a sampler's wait for the device fail whenever a function says so."""
    conditions = []

    def must_fail():
        is_chain = threading.current_thread() is not threading.main_thread()
        return is_chain and any(condition() for condition in conditions)

    class Fault(Exception):
        pass

    def synchronize(original=gpu.device.synchronize):
        original()
        if must_fail():
            raise Fault("the card fell off the bus")

    if gpu.device.records_graphs:
        push, launch, wait, pop = cuda_graphs.step_functions()
        of_a_stream = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
        faulty = of_a_stream(lambda stream: of_a_stream(wait)(stream) or 999 * must_fail())
        address = ctypes.cast(faulty, ctypes.c_void_p).value
        monkeypatch.setattr(cuda_graphs, "step_functions", lambda: [push, launch, address, pop])
    else:
        monkeypatch.setattr(gpu.device, "synchronize", synchronize)
        monkeypatch.setattr(gpu.device, "errors", (Fault,))
    forget_steps(gpu)
    yield conditions.append
    forget_steps(gpu)


def at_call(nth):
    calls = itertools.count(1)
    return lambda: next(calls) == nth


def test_a_device_error_stops_plain_sampling(device, fail_when):
    fail_when(at_call(100))
    with two_sources(device), pytest.raises(DeviceError, match=f"{device} .* failed"):
        pm.sample(chains=2, cores=2, **SHORT)


def test_an_error_at_the_start_spares_the_next_run(compiled, fail_when):
    fail_when(at_call(1))
    with pytest.raises(DeviceError, match="failed"):
        nutpie.sample(compiled, **ONE_CHAIN)
    assert_recovers(nutpie.sample(compiled, **ONE_CHAIN), 0.3)


def test_an_error_reaches_only_its_own_run(compiled, fail_when):
    threads, started, failed = [], threading.Event(), threading.Event()

    def in_the_first_run_once_the_second_is_under_way():
        threads.append(threading.get_ident())
        started.set()
        if threads[-1] == threads[0] and len(set(threads)) > 1 and not failed.is_set():
            failed.set()
            return True
        return False

    fail_when(in_the_first_run_once_the_second_is_under_way)
    first = nutpie.sample(compiled, blocking=False, **ONE_CHAIN | {"draws": 100_000})
    assert started.wait(60)
    assert_recovers(nutpie.sample(compiled, **ONE_CHAIN), 0.3)
    assert failed.is_set()
    with pytest.raises(DeviceError, match="failed"):
        first.wait()
