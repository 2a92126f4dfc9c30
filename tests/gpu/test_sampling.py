"""A device inside PyMC."""

import itertools
import multiprocessing
import threading

import cloudpickle
import numpy as np
import nutpie
import pymc as pm
import pytest

import bayesops as bo
from bayesops._gpu.device import DeviceError
from models import tumour_deconvolution
from tests.gpu.tools import cost_of

_rng = np.random.default_rng(0)
PROFILES = _rng.dirichlet(np.ones(40), 2)
SHORT = {"draws": 100, "tune": 100, "progressbar": False, "random_seed": 1}
SHORT |= {"compute_convergence_checks": False}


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


def test_plain_sampling_runs_chains_on_threads_and_follows_set_data(device, gpu):
    results = []
    with two_sources(device):
        cost = cost_of(gpu, lambda: results.append(pm.sample(chains=2, cores=2, **SHORT)))
        pm.set_data({"counts": counts_at(0.8)})
        assert_recovers(pm.sample(chains=2, cores=2, **SHORT), 0.8)
    assert_recovers(results[0], 0.3)
    assert cost["waits"] > 400
    assert cost["bytes uploaded"] < 100 * cost["waits"]  # the counts take 960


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
    mirrored = [resident.mirror for resident in gpu.memory._residents.values()][-4:]
    assert max(mirror.size for mirror in mirrored if mirror is not None) == 3 * 2 * 8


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
def fail_once(gpu, monkeypatch):
    """Make the nth wait in a sampler's thread fail, once `ready` is set."""

    class Fault(Exception):
        pass

    def arm(nth, ready=None):
        calls = itertools.count(1)

        def synchronize():
            original()
            if threading.current_thread() is not threading.main_thread() and next(calls) == nth:
                assert ready is None or ready.wait(60)
                raise Fault("the card fell off the bus")

        monkeypatch.setattr(gpu.device, "synchronize", synchronize)

    original = gpu.device.synchronize
    monkeypatch.setattr(gpu.device, "errors", (Fault,))
    return arm


def test_a_device_error_stops_plain_sampling(device, fail_once):
    fail_once(100)
    with two_sources(device), pytest.raises(DeviceError, match="the card fell off the bus"):
        pm.sample(chains=2, cores=2, **SHORT)


def test_errors_at_the_start_or_in_the_background(device, fail_once, caplog):
    model = nutpie.compile_pymc_model(two_sources(device))
    options = {"draws": 100, "tune": 100, "chains": 1, "seed": 1, "progress_bar": False}
    fail_once(1)
    with pytest.raises(DeviceError, match="the card fell off the bus"):
        nutpie.sample(model, **options)
    assert_recovers(nutpie.sample(model, **options), 0.3)

    ready, logged = threading.Event(), threading.Event()
    fail_once(100, ready)
    caplog.handler.addFilter(lambda record: logged.set() or True)
    sampler = nutpie.sample(model, blocking=False, **options)
    ready.set()
    assert logged.wait(60)
    # The error is raised here if the chain is still running, and otherwise by the next run.
    with pytest.raises(DeviceError, match="the card fell off the bus"):
        sampler.wait()
        nutpie.sample(model, **options)
    assert "draws of this run are not valid" in caplog.text
