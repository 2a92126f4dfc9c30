"""Sources defined by marker genes, beside a tumour and with no pure sample."""

from itertools import chain

import numpy as np
import pandas as pd
import pytest

import bayesops as bo
from bayesops.deconvolution import io
from bayesops.deconvolution.inputs.cohort import assemble
from bayesops.deconvolution.inputs.marker_shares import marker_shares
from bayesops.deconvolution.inputs.markers import MARKER_SETS, built_in_markers

GENES = [f"g{n}" for n in range(400)]
MARKERS = {"immune": GENES[:12], "stromal": GENES[12:24]}
FOLLOWERS, TUMOURS_OWN = GENES[24:40], GENES[40:80]


def simulate():
    rng = np.random.default_rng(0)
    profiles = rng.lognormal(0, 1, 400) * rng.lognormal(0, 0.5, (3, 400))
    profiles[[0, 2], :12] = profiles[:2, 12:40] = profiles[1:, 40:80] = 0.002
    truth = rng.dirichlet([6, 1.5, 1.5], 50)
    parts = truth[:, :, None] * profiles / profiles.sum(axis=1, keepdims=True)
    counts = rng.poisson(5e5 * (parts * rng.gamma(15, 1 / 15, parts.shape)).sum(axis=1))
    return pd.DataFrame(counts.T, GENES).add_prefix("S"), truth[:, 0]


COUNTS, PURITY = simulate()


def fit(markers, sheet=None):
    options = {"method": "laplace", "draws": 200, "random_seed": 0, "progressbar": False}
    return bo.deconvolve(COUNTS, sheet, unknown="tumor", markers=markers, **options)


def purity(result):
    return result.proportions.query("source == 'tumor'")["mean"].to_numpy()


@pytest.fixture(scope="module")
def result():
    return fit(MARKERS)


def test_the_first_shares_do_not_depend_on_the_order_of_samples_or_genes():
    def shares(counts):
        return pd.DataFrame(marker_shares(assemble(counts, None, "tumor", MARKERS)), counts.columns)

    shuffled = COUNTS.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0)
    np.testing.assert_allclose(shares(shuffled).loc[COUNTS.columns], shares(COUNTS), rtol=1e-9)


def test_markers_alone_give_the_purity(result):
    assert np.corrcoef(purity(result), PURITY)[0, 1] > 0.95
    assert purity(result).mean() == pytest.approx(PURITY.mean(), abs=0.07)


def test_splitting_a_source_does_not_move_the_purity(result):
    finer = {"T": GENES[:4], "B": GENES[4:8], "myeloid": GENES[8:12], "stromal": GENES[12:24]}
    assert purity(fit(finer)).mean() == pytest.approx(purity(result).mean(), abs=0.04)


@pytest.mark.parametrize(("genes", "source"), [(FOLLOWERS, "stromal"), (TUMOURS_OWN, "tumor")])
def test_genes_go_to_the_source_that_they_follow(result, genes, source):
    reads = result.expression.sel(gene=genes).sum("sample")
    assert (reads.sel(source=source) / reads.sum("source")).min() > 0.8


@pytest.mark.parametrize("agree", [True, False])
def test_estimates_fix_the_scale_only_if_the_fit_follows_them(agree):
    given = PURITY if agree else np.random.default_rng(0).uniform(0, 1, len(PURITY))
    sheet = pd.DataFrame({"sample": COUNTS.columns, "source": "", "estimate_tumor": given})
    result = fit(MARKERS, sheet)
    assert ("estimates_disagree" not in result.warning_codes) == agree
    assert ("fixed the scale" in result.scale) == agree
    # Estimates that order the samples badly must not squeeze the fractions together.
    assert purity(result).std() > 0.6 * PURITY.std()


@pytest.mark.parametrize("name", ["human", "human-immune"])
@pytest.mark.parametrize("kind", ["symbol", "ensembl", "entrez"])
def test_built_in_human_markers_are_found_by_any_id(name, kind):
    symbols = list(chain(*MARKER_SETS[name].values()))
    ids = io.annotate_genes(symbols)[kind].tolist()
    counts = COUNTS[: len(ids)].set_axis(ids) + 1
    cohort = assemble(counts, None, "tumor", name)
    expected = [source for source, genes in MARKER_SETS[name].items() for _ in genes]
    assert list(cohort.sources[cohort.marker_source]) == expected


def test_mouse_markers_are_the_human_ones_by_symbol_or_id():
    by_symbol = built_in_markers("mouse", pd.Index(["Actb"]))["gene"]
    assert list(by_symbol.str.upper()) == list(chain(*MARKER_SETS["human"].values()))
    by_id = built_in_markers("mouse", pd.Index(["ENSMUSG00000029580"]))["gene"]
    counts = COUNTS[:44].set_axis(by_id + ".3") + 1
    assert (assemble(counts, None, "tumor", "mouse").marker_source > 0).all()
