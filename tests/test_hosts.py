"""bayesops leaves other libraries, the process and the user's objects as it found them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import bayesops as bo

IMPORT = """
import logging, os, sys

def refuse_writing(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.putenv", "os.rename"):
        os._exit(print(event, arguments, file=sys.stderr) or 1)

sys.addaudithook(refuse_writing)
import bayesops
assert not {"numba", "pytensor", "pymc"} & set(sys.modules)
assert not any(name.startswith("bayesops") for name in logging.root.manager.loggerDict)
"""

# Every function and class of the hosts must still be the one that they defined.
RUN = """
import inspect, os, sys
import numba.core.caching, numpy as np, nutpie.compile_pymc, pymc as pm, pytensor
import pytensor.link.numba.dispatch, scipy.linalg, threadpoolctl
import anndata  # it sets off ArviZ's lazy import of JAX, which sets variables

def definitions():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in ("numba", "nutpie", "pymc", "pytensor"):
            for key, value in list(vars(module).items()):
                if isinstance(value, type) or inspect.isfunction(value):
                    found[name, key] = value
                if isinstance(value, type):
                    methods = {k: v for k, v in vars(value).items() if inspect.isfunction(v)}
                    found |= {(name, key, k): method for k, method in methods.items()}
    return found

def threads():
    return {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

quiet = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 1}
with pm.Model():  # PyMC rebinds some of its own names, and loads more libraries, on its first run
    pm.Normal("x")
    pm.sample(1, tune=0, chains=1, **quiet)
threadpoolctl.threadpool_limits(2)
before, pools, environment = definitions(), threads(), dict(os.environ)
plain = pytensor.shared(np.ones(1))

import bayesops as bo

profiles = np.random.default_rng(0).dirichlet(np.ones(20), 2)
counts = np.random.default_rng(1).multinomial(500, [0.3, 0.7] @ profiles, 30).astype(float)
with pm.Model() as model:
    data = pm.Data("counts", counts)
    array, attributes = data.container.storage[0], set(vars(data.container))
    weights = pm.Dirichlet("weights", np.ones(2), initval=[0.4, 0.6])
    bo.MixtureMultinomial("y", 500, weights, profiles=profiles, observed=data)
    names, starts = dict(model.named_vars), dict(model.rvs_to_initial_values)
    pm.sample(20, tune=20, chains=1, **quiet)
    idata = bo.sample_sgmcmc(20, tune=20, chains=1, **quiet)
    bo.compute_log_likelihood(idata)
    bulk, cells, _ = bo.datasets.simulate_blood()
    options = {"method": "laplace", "progressbar": False}
    bo.deconvolve(bulk, reference=cells, cell_type="cell_type", **options)

after = definitions()
assert not [key for key, value in before.items() if after[key] is not value]
assert pools.items() <= threads().items() and environment == dict(os.environ)
assert type(data.container) is type(plain.container) and attributes == set(vars(data.container))
assert data.container.storage[0] is array and array.flags.writeable and (array == counts).all()
assert model.named_vars == names and model.rvs_to_initial_values == starts
"""


def python(*arguments):
    paths = {"PYTHONPATH": str(Path(bo.__file__).parents[1])}
    process = subprocess.run(
        [sys.executable, *arguments], env=os.environ | paths, capture_output=True, text=True
    )
    return process.returncode, process.stderr


def test_importing_writes_nothing_and_sets_nothing():
    assert python("-B", "-c", IMPORT) == (0, "")


@pytest.mark.slow
def test_a_cpu_run_changes_no_host_and_nothing_of_the_user_s():
    status, errors = python("-c", RUN)
    assert status == 0, errors
