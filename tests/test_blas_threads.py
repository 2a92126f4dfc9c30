"""A fit leaves the BLAS threads as it found them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client
from threadpoolctl import threadpool_info, threadpool_limits

import bayesops as bo
from bayesops._blas_threads import one_blas_thread
from bayesops.deconvolution.inference.cluster import ordered_map
from bayesops.deconvolution.simulate import simulate_cohort
from bayesops.sgmcmc.tuning import recipes
from tests.sgmcmc.helpers import regression, regression_data, sample


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture(autouse=True)
def two_threads():
    """As if by default. For as long as a thread that set a limit lives, no other may set one."""
    limits = in_another_thread(threadpool_limits, 2, "blas")
    if blas_threads() != {2}:
        pytest.skip("this BLAS has no limit for the whole process")
    yield
    in_another_thread(limits.restore_original_limits)


def test_of_two_jobs_that_overlap_the_last_restores_them():
    job = one_blas_thread()
    with ThreadPoolExecutor(1) as other:
        other.submit(job.__enter__).result()
        with one_blas_thread():
            other.submit(job.__exit__, None, None, None).result()
            assert blas_threads() == {1}
        assert blas_threads() == {2}


def test_workers_in_the_users_process_restore_them():
    with Client(
        processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None
    ) as client:
        assert list(ordered_map(client, blas_threads, [()] * 6)) == [{1}] * 6
    assert blas_threads() == {2}


def test_a_fit_restores_them():
    counts, sheet, _, _ = simulate_cohort(mixtures=3, references=3, genes=40)
    bo.deconvolve(counts, sheet, method="laplace", draws=10, progressbar=False)
    assert blas_threads() == {2}


def test_a_sampler_that_outlasts_another_job_restores_them(monkeypatch):
    job, set_up = one_blas_thread(), recipes.set_up
    with ThreadPoolExecutor(1) as other:

        def end_the_job_first(*arguments):
            other.submit(job.__exit__, None, None, None).result()
            assert blas_threads() == {1}
            return set_up(*arguments)

        monkeypatch.setattr(recipes, "set_up", end_the_job_first)
        other.submit(job.__enter__).result()
        sample(regression(*regression_data()), 5, tune=0, batch_dim="row", batch_size=100)
    assert blas_threads() == {2}
