"""Distorted scales are undone or refused, and true ones never are."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import bayesops as bo
from bayesops.deconvolution.inputs.reference_cohort import assemble_with_reference
from tests.io.checks import assert_refused
from tests.io.test_references import assert_means, cells_of


def transcriptomes(genes, columns, seed=0, spread=0.5):
    rng = np.random.default_rng(seed)
    levels = rng.lognormal(0, 2, (genes, 1)) * rng.lognormal(0, spread, (genes, columns))
    return pd.DataFrame(levels / levels.sum(axis=0)).add_prefix("g", axis=0).add_prefix("s")


def shallow_cells(seed=0):
    rng = np.random.default_rng(seed)
    depth = np.tile([300, 900], 20) * rng.lognormal(0, 0.3, 40)
    return cells_of(rng.poisson(transcriptomes(400, 40, seed).T * depth[:, None]), ["a", "b"] * 20)


@settings(max_examples=25)
@given(
    st.integers(0, 100),
    st.sampled_from([1, 1e4, 1e6]),
    st.sampled_from([None, np.e, 2, 10]),
    st.sampled_from([np.asarray, sparse.csr_matrix, sparse.csc_matrix]),
)
def test_counts_are_recovered_from_scaled_and_logged_cells(seed, total, base, layout):
    cells = shallow_cells(seed)
    values = cells.X / cells.X.sum(axis=1, keepdims=True) * total
    values = values if base is None else np.log1p(values) / np.log(base)
    changed = cells_of(layout(values.astype("float32")), cells.obs["cell_type"])
    reference = bo.read_reference(changed, "cell_type")
    assert_means(reference, cells)
    assert reference._content_from == "cells"


def test_cells_whose_counts_are_lost_show_no_content_and_their_logs_are_refused():
    tpm = transcriptomes(400, 40).T.to_numpy() * 1e6
    assert bo.read_reference(cells_of(tpm, ["a", "b"] * 20), "cell_type")._content_from is None
    logged = cells_of(np.log1p(tpm), ["a", "b"] * 20)
    assert_refused(lambda: bo.read_reference(logged, "cell_type"), "log values")


@pytest.mark.parametrize("place", ["counts", "raw", "X"])
def test_estimated_counts_are_found_and_kept(place):
    estimated = shallow_cells()
    whole = estimated.X
    estimated.X = whole + 0.5 * (np.random.default_rng(0).random(whole.shape) < 0.02)
    cells = estimated.copy()
    cells.layers["unspliced"] = whole // 3
    if place == "raw":
        cells.raw = estimated
    elif place == "counts":
        cells.layers["counts"] = estimated.X
    cells.X = estimated.X if place == "X" else np.log1p(estimated.X)
    assert_means(bo.read_reference(cells, "cell_type"), estimated)


def test_means_of_logged_cells_are_refused_and_small_mean_counts_are_not():
    cells = shallow_cells().to_df()
    logs = np.log1p(cells.div(cells.sum(axis=1), axis=0) * 1e4)
    types = np.array(["a", "b"] * 20)
    assert_refused(lambda: bo.read_reference(logs.groupby(types).mean().T), "means of logged cells")
    means = cells.groupby(types).mean().T
    assert bo.read_reference(means * 20 / means.max(axis=None))._content_from == "signature"


@pytest.mark.parametrize(("genes", "samples"), [(8000, 1), (8000, 6), (500, 6)])
@pytest.mark.parametrize("log", [np.log, np.log2])
def test_rounded_logs_are_refused(genes, samples, log):
    rounded = log(transcriptomes(genes, samples) * 1e6 + 1).round()
    assert_refused(lambda: bo.read_counts(rounded, allow_normalized=True), "rounded log values")


@pytest.mark.parametrize("depth", [30, 300, 3000])
@pytest.mark.parametrize(("genes", "samples"), [(8000, 1), (8000, 6), (150, 6)])
def test_shallow_counts_are_no_logs(depth, genes, samples):
    counts = transcriptomes(genes, samples).pow(0.5)
    counts[:] = np.random.default_rng(0).poisson(counts / counts.sum() * depth)
    assert bo.read_counts(counts).to_numpy().sum() == counts.to_numpy().sum()


def test_a_microarray_is_refused_on_either_side_and_filtered_tpm_is_not():
    rng, signature = np.random.default_rng(1), transcriptomes(5000, 3) * 1e6
    tpm = (signature @ rng.dirichlet([3, 3, 3], 5).T).mul(rng.lognormal(0, 0.7, 5000), axis=0)

    def on_array(table):
        return 20 * table**0.7 + rng.lognormal(np.log(60), 0.2, table.shape)

    def assemble(bulk, reference):
        return assemble_with_reference(bulk, None, None, bo.read_reference(reference), "cells")

    assert_refused(lambda: assemble(on_array(tpm), signature), "counts seems to hold microarray")
    assert_refused(lambda: assemble(tpm, on_array(signature)), "reference seems to hold microarray")
    for table in (tpm, signature):
        kept = table.min(axis=1) > 20
        assert len(assemble(tpm[kept], signature[kept]).genes) == kept.sum()
