"""One compilation serves every cohort, and only the model that it was made from."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pymc as pm
import pytest

import bayesops as bo
from bayesops import _saved_densities
from bayesops._caches import cache_folder
from bayesops.deconvolution.inference.posterior import compiled
from bayesops.deconvolution.inference.posterior.target import numpy_target
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.families import Normal
from bayesops.deconvolution.model.specification import Specification
from bayesops.deconvolution.simulate import simulate_cohort
from tests.deconvolution.cohorts import specification_of

pytestmark = [pytest.mark.slow, pytest.mark.starts_first]

PACKAGE = Path(bo.__file__).parent


def python(script, *arguments, folder=PACKAGE.parent, **environment):
    finished = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def evaluated(specification):
    density = compiled.CompiledDensity(specification, "cpu")
    return density, density(numpy_target(specification).centre)[0]


def test_other_cohorts_compile_nothing_here_or_on_a_worker():
    first = simulate_cohort(mixtures=3, genes=50, anchors=2)
    with pm.Model("a model that the caller is building"):
        bo.deconvolve(first.counts, first.samples, draws=10, tune=10, progressbar=False)
    script = """
import sys
from distributed import Client, LocalCluster
from numba.core import event
import bayesops as bo
from bayesops.deconvolution.simulate import simulate_cohort

def watch():
    sys.compiled = event.RecordingListener()
    event.register("numba:compile", sys.compiled)

def check():
    assert "bayesops.deconvolution.inference.posterior.compiled" in sys.modules
    assert not sys.compiled.buffer
    assert "pymc" not in sys.modules

options = {"draws": 10, "tune": 10, "chains": 1, "progressbar": False}
watch()
one = simulate_cohort(sources=("a", "b"), mixtures=1, references=1, genes=33)
bo.deconvolve(one.counts, one.samples, **options)
check()
many = simulate_cohort(
    sources=tuple("abcde"), mixtures=40, genes=99, dispersion=0.002, unknown=True, anchors=3
)
cluster = LocalCluster(n_workers=1, dashboard_address=None, host="127.0.0.1")
with cluster, Client(cluster) as client:
    client.run(watch)
    result = bo.deconvolve(many.counts, many.samples, unknown="a", client=client, **options)
    client.run(check)
assert "latents" in result.idata["posterior"]
"""
    python(script)


def test_the_sampler_that_is_compiled_alongside_serves_a_real_cohort():
    python("""
import bayesops as bo
from bayesops.deconvolution.inference.posterior import nuts_kernel, precompile, whitening_kernel
from bayesops.deconvolution.simulate import simulate_cohort

precompile._sample_nothing()
cohort = simulate_cohort(mixtures=3, genes=50, anchors=2)
bo.deconvolve(cohort.counts, cohort.samples, draws=10, tune=10, progressbar=False)
assert len(nuts_kernel._transitions.overloads) == len(whitening_kernel.log_density.overloads) == 1
""")


def test_an_edited_model_is_compiled_again(tmp_path):
    specification = specification_of("plain")
    _, logp = evaluated(specification)
    # The copy starts with the cache entry of the unedited model, and with the kernels.
    shutil.copytree(PACKAGE, tmp_path / "bayesops")
    shutil.copytree(cache_folder("models"), tmp_path / "cache" / "models")
    (tmp_path / "cohort").write_bytes(pickle.dumps(specification))
    script = """
import pickle
from bayesops.deconvolution.inference.posterior.compiled import CompiledDensity
from bayesops.deconvolution.inference.posterior.target import numpy_target
specification = pickle.load(open("cohort", "rb"))
density = CompiledDensity(specification, "cpu")
print(density.needs_compiling, density(numpy_target(specification).centre)[0])
"""
    where = {"folder": tmp_path, "BAYESOPS_CACHE_DIR": str(tmp_path / "cache")}
    assert python(script, **where).split() == ["False", str(logp)]

    model = tmp_path / "bayesops" / "deconvolution" / "model" / "pymc_model.py"
    model.write_text(model.read_text().replace("=data.exposure", "=2 * data.exposure"))
    needed, edited = python(script, **where).split()
    assert needed == "True"
    assert float(edited) < logp - 100


def test_a_prior_changed_in_memory_is_not_served_from_the_cache(monkeypatch):
    old = specification_of("plain")
    assert not evaluated(old)[0].needs_compiling
    monkeypatch.setattr(priors, "LATENT", Normal(sigma=2.0))
    assert compiled.CompiledDensity(
        Specification(old.design, old.pilot, old.centre, old.spread), "cpu"
    ).needs_compiling


@pytest.mark.parametrize("fault", ["none", "foreign", "truncated", "empty", "other versions"])
def test_only_its_own_whole_entry_is_used(fault, tmp_path, monkeypatch):
    specification = specification_of("anchors")
    density, _ = evaluated(specification)
    own, other = (
        compiled._entry(part, "cpu", "float64", specification).key for part in ("counts", "scale")
    )
    folder = Path(shutil.copytree(cache_folder("models"), tmp_path / "models"))
    monkeypatch.setenv("BAYESOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_saved_densities, "_loaded", {})
    content = (folder / own).read_bytes()
    damaged = {"foreign": (folder / other).read_bytes(), "truncated": content[:-999], "empty": b""}
    (folder / own).write_bytes(damaged.get(fault, content))
    if fault == "other versions":
        monkeypatch.setattr(_saved_densities, "_environment", lambda: "another PyMC")
    assert density.needs_compiling == (fault != "none")
