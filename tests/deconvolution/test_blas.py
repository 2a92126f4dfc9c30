"""A fit leaves the BLAS threads as it found them."""

import pytest
from distributed import Client
from threadpoolctl import threadpool_info, threadpool_limits

import bayesops as bo
from bayesops.deconvolution.blas import one_blas_thread
from bayesops.deconvolution.inference.cluster import ordered_map
from bayesops.deconvolution.simulate import simulate_cohort


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_threads():
    with threadpool_limits(2, "blas"):
        if blas_threads() != {2}:
            pytest.skip("this BLAS has no threads to set")
        yield


def test_of_two_jobs_that_overlap_the_last_restores_them():
    first, second = one_blas_thread(), one_blas_thread()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
    assert blas_threads() == {2}


def test_workers_in_the_users_process_restore_them():
    with Client(processes=False, threads_per_worker=2, dashboard_address=None) as client:
        assert list(ordered_map(client, blas_threads, [()] * 6)) == [{1}] * 6
    assert blas_threads() == {2}


def test_a_fit_restores_them():
    counts, sheet, _, _ = simulate_cohort(mixtures=3, references=3, genes=40)
    bo.deconvolve(counts, sheet, method="laplace", draws=10, progressbar=False)
    assert blas_threads() == {2}
