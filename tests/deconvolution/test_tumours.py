"""A source without pure samples, with markers, estimates and anchors."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import bayesops as bo
from bayesops.deconvolution.analysis.expression import split_counts
from bayesops.deconvolution.model.mean import without_factors
from bayesops.deconvolution.simulate import simulate_cohort

pytestmark = [pytest.mark.slow, pytest.mark.starts_first]

ANCHORS, AGES = 6, np.linspace(50, 70, 20)
COHORT = simulate_cohort(
    sources=("tumor", "normal"),
    mixtures=40,
    references=8,
    genes=600,
    unknown=True,
    own_noise=True,
    anchors=ANCHORS,
)


@pytest.fixture(scope="module")
def result():
    sheet = COHORT.samples.assign(
        estimate_tumor=COHORT.truth["tumor"].round(1).reset_index(drop=True)[20:]
    )

    def extend(model):
        pm.Normal(
            "mean_purity",
            model["proportion"][:, model.coords["source"].index("tumor")].mean(),
            0.01,
        )
        # Its posterior is a Gamma(53, 2001), far from where it starts, and from its prior.
        rate = pm.Gamma("rate", 3, 1)
        pm.Poisson("events", 2000 * rate, observed=50)
        # A regression far from its start, with a correlation of -0.99.
        line = pm.Flat("line", shape=2)
        pm.Normal("heights", line[0] + line[1] * AGES, 1, observed=50 + AGES / 20)
        pm.Deterministic("doubled", 2 * rate + pm.math.zeros(2), dims="source")

    return bo.deconvolve(
        COHORT.counts,
        sheet,
        unknown="tumor",
        n_genes=200,
        draws=400,
        chains=2,
        random_seed=0,
        extend=extend,
        progressbar=False,
    )


def test_anchors_set_the_scale(result):
    table, truth = (
        result.proportions.query("source == 'tumor'")[ANCHORS:],
        COHORT.truth["tumor"].values[ANCHORS:],
    )
    assert np.sqrt(np.mean((table["mean"] - truth) ** 2)) < 0.05
    assert np.mean((table["lower"] < truth) & (truth < table["upper"])) > 0.75
    assert "known_" in result.unit
    assert f"{ANCHORS} mixture(s)" in result.scale


def test_extended_variables_are_sampled(result):
    assert result.idata["posterior"]["mean_purity"].mean() == pytest.approx(
        COHORT.truth["tumor"].mean(), abs=0.04
    )
    posterior = result.idata["posterior"]
    assert posterior["rate"].mean() == pytest.approx(53 / 2001, rel=0.03)
    assert posterior["rate"].std() == pytest.approx(53**0.5 / 2001, rel=0.15)
    np.testing.assert_allclose(posterior["doubled"].sel(source="tumor"), 2 * posterior["rate"])
    features = np.c_[np.ones(20), AGES]
    sds = np.diag(np.linalg.inv(features.T @ features)) ** 0.5
    np.testing.assert_allclose(
        posterior["line"].mean(("chain", "draw")) / sds, [50, 0.05] / sds, atol=0.2
    )
    np.testing.assert_allclose(posterior["line"].std(("chain", "draw")), sds, rtol=0.15)
    assert "events" in result.model.named_vars


def test_apply_refuses_an_extended_fit(result):
    with pytest.raises(bo.InputError, match="extend="):
        bo.apply(result, COHORT.counts)


def test_an_extension_must_be_continuous():
    with pytest.raises(bo.InputError, match="discrete variable 'coin'"):
        bo.deconvolve(
            COHORT.counts,
            COHORT.samples,
            unknown="tumor",
            n_genes=20,
            extend=lambda _: pm.Bernoulli("coin", 0.5),
        )


def test_tumour_expression_beats_the_bulk(result):
    def log_profile(counts):
        return np.log(counts / counts.sum(axis=0) + 1e-5)

    truth, bulk = log_profile(COHORT.parts[0]), log_profile(COHORT.parts.sum(axis=0))
    inferred = log_profile(result.expression.sel(source="tumor").values)
    assert np.abs(inferred - truth).mean() < 0.6 * np.abs(bulk - truth).mean()

    profile = result.profiles.query("source == 'tumor'")
    true = 1e6 * (COHORT.parts[0] / COHORT.parts[0].sum(axis=0)).mean(axis=1)
    assert np.mean((profile["lower"] < true) & (true < profile["upper"])) > 0.75
    signature = result.signature_genes(5).query("source == 'tumor'")["gene"]
    parts = COHORT.parts.sum(axis=2)[:, COHORT.counts.index.get_indexer(signature)]
    assert len(signature) == 5
    assert (parts[0] > 3 * parts[1]).all()


@pytest.mark.parametrize(
    "name", ["proportions", "agreement", "fit", "predictive", "diagnostics", "signatures"]
)
def test_plots_draw(result, name):
    figure = getattr(result, f"plot_{name}")()
    figure.canvas.draw()
    assert all(panel.has_data() for panel in figure.axes)
    plt.close(figure)


def test_the_predictive_plot_shows_the_density_of_the_counts(result):
    figure = result.plot_predictive()
    edges = figure.axes[0].patches[0].get_data().edges
    counts = COHORT.counts.loc[result.idata["predictive_checks"]["gene"].values]
    mixtures = counts[result.proportions["sample"].unique()].to_numpy()
    density, _ = np.histogram(np.log10(mixtures + 1), edges, density=True)
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), density)
    plt.close(figure)


def with_markers():
    """Tumour, normal, and a third source whose only evidence is ten genes of its own."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, 300) + rng.normal(0, 0.8, (3, 300))
    logits[:2, :10] = -9
    weights = np.vstack([rng.dirichlet([4, 2, 2], 40), np.tile([0, 1, 0], (8, 1))])
    counts = rng.poisson(1e6 * weights @ softmax(logits, axis=1) * rng.gamma(30, 1 / 30, (48, 300)))
    counts = COHORT.counts[:300].mul(0).add(counts.T)
    arguments = {"unknown": "tumor", "markers": {"immune": list(counts.index[:10])}}
    return counts, COHORT.samples[["sample", "source"]], arguments, weights[:40]


def test_markers_define_a_source_and_an_approximation_is_labelled(tmp_path):
    counts, sheet, arguments, truth = with_markers()
    result = bo.deconvolve(
        counts, sheet, **arguments, method="laplace", random_seed=0, progressbar=False
    )
    means = result.proportions.pivot(index="sample", columns="source", values="mean")
    for j, source in enumerate(["tumor", "normal", "immune"]):
        assert np.corrcoef(means.loc[sheet["sample"][:40], source], truth[:, j])[0, 1] > 0.95
    assert (result.expression.sel(source="tumor")[:10] == 0).all()
    assert not result.converged
    result.save(tmp_path / "out")
    assert "Approximate" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "Marker genes" in bo.load(tmp_path / "out").scale


def test_laplace_says_when_it_fails():
    """With few reads and no pure tumour, the profiles' uncertainty is far from Gaussian."""
    cohort = simulate_cohort(
        sources=("tumor", "normal"), mixtures=4, references=1, genes=30, depth=200, unknown=True
    )
    result = bo.deconvolve(
        cohort.counts,
        cohort.samples,
        unknown="tumor",
        method="laplace",
        random_seed=0,
        progressbar=False,
    )
    assert not result.run["approximation_check"]["passed"]
    assert "failed its own check" in result.run["convergence"]
    assert "--method nuts" in result.run["convergence"]


@given(st.integers(0, 1000), st.floats(0, 1), st.sampled_from([0, 1, 1e9]))
def test_any_count_is_split_without_loss(seed, independence, size):
    rng = np.random.default_rng(seed)
    point = without_factors(rng.normal(5, 5, (4, 3)), rng.normal(0, 5, (3, 6)))
    point.profile[0, 0] = -np.inf
    point.dispersion, point.independence = 10 ** rng.uniform(-5, 1.3, (3, 6)), independence
    counts = size * rng.exponential(size=(4, 6))
    parts = split_counts(point, counts)
    assert (parts >= 0).all()
    assert (parts[0, :, 0] == 0).all()
    np.testing.assert_allclose(parts.sum(axis=0), counts)
