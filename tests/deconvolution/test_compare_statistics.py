"""The statistics of `compare`, against textbook tests and on cohorts whose fractions are given."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from bayesops.deconvolution.analysis import gene_model
from bayesops.deconvolution.analysis.composition_changes import compare_composition
from bayesops.deconvolution.analysis.expression_changes import compare_expression
from bayesops.deconvolution.analysis.library_sizes import library_sizes
from bayesops.deconvolution.analysis.moderation import moderate
from bayesops.deconvolution.analysis.noise import Noise
from bayesops.deconvolution.analysis.q_values import source_q_values
from bayesops.deconvolution.analysis.regression import model_variance, regress, uncertainty
from bayesops.deconvolution.inputs.contrasts import make_contrasts

N = np.arange(48)
DESIGNS = {
    "independent": {"arm": N % 2},
    "unequal groups": {"arm": N < 10},
    "paired": {"arm": N % 2, "subject": N // 2},
    "nested": {"arm": N // 4 % 2, "subject": N // 4},
    "unbalanced": {"arm": N % 5 < 2, "subject": np.sqrt(8 * N).astype(int)},
    "batched": {"arm": N % 8 < 2 + N // 8 % 2 * 4, "batch": N // 8},
}


def contrasts_of(columns):
    table = pd.DataFrame(columns).astype("category")
    return make_contrasts(table, None, "sheet", "subject" if "subject" in columns else None)


def simulate(columns, seed, genes=600, folds=1.0, depth=1.0, shift=0.0):
    """Counts and fractions of two sources. `folds` (genes, sources) act in the second arm."""
    rng, arm = np.random.default_rng(seed), np.asarray(columns["arm"], bool)
    first = (1 - shift) * rng.beta(2, 2, len(arm)) + shift * arm
    fractions = np.column_stack([first, 1 - first])
    levels = rng.lognormal(5, 1, (genes, 1)) * rng.lognormal(0, 0.4, (genes, 2))
    mean = np.where(arm, levels * folds @ fractions.T, levels @ fractions.T)
    for name in columns.keys() - {"arm"}:
        mean *= rng.lognormal(0, 0.5, (genes, len(arm)))[:, columns[name]]
    dispersion = rng.lognormal(np.log(0.04), 0.6, (genes, 1))
    mean *= (
        depth * rng.lognormal(0, 0.3, len(arm)) * rng.gamma(1 / dispersion, dispersion, mean.shape)
    )
    return rng.poisson(mean), fractions


def run(columns, counts, fractions):
    draws = fractions if fractions.ndim == 3 else fractions[None]
    everywhere = np.ones((len(counts), 2), bool)
    return compare_expression(counts, everywhere, draws, contrasts_of(columns), lambda _: None)


def assert_uniform(p_values):
    """The larger of two variances errs on the safe side, most with few subjects."""
    for level, least in ((0.01, 0.7), (0.05, 0.75), (0.5, 0.9)):
        noise = 3 * np.sqrt(level / p_values.size)
        assert least * level - noise < (p_values < level).mean() < level + noise


@pytest.mark.parametrize("design", DESIGNS)
def test_null_p_values_of_genes_are_uniform(design):
    results = [run(DESIGNS[design], *simulate(DESIGNS[design], seed)) for seed in range(4)]
    assert_uniform(np.array([changes.p_value for changes, _ in results]))
    # Simes's combination of tests that are not independent errs on the safe side.
    anywhere = np.array([overall.p_value for _, overall in results])
    assert 0.025 < (anywhere < 0.05).mean() < 0.06
    assert sum((overall.q_value < 0.05).any() for _, overall in results) <= 1


def test_a_source_that_a_group_lacks_gets_no_impossible_levels():
    columns = DESIGNS["independent"]
    counts, fractions = simulate(columns, 0)
    is_second, rng = columns["arm"] == 1, np.random.default_rng(0)
    fractions[is_second, 0] = rng.uniform(0, 1e-4, is_second.sum())
    fractions[:, 1] = 1 - fractions[:, 0]
    changes, _ = run(columns, counts, fractions)
    is_untested = np.isnan(changes.log2_fold_change)
    assert is_untested[..., 0].any()
    assert not is_untested[..., 1].any()
    assert (changes.q_value[is_untested] == 1).all()
    assert np.nanmax(changes.group_cpm) < 1e6


@pytest.mark.parametrize("design", DESIGNS)
def test_null_p_values_of_the_composition_are_uniform(design):
    rng, columns = np.random.default_rng(0), DESIGNS[design]
    values = rng.normal(size=(len(N), 3000))
    for name in columns.keys() - {"arm"}:
        values += rng.normal(size=values.shape)[columns[name]]
    assert_uniform(compare_composition(values[None], contrasts_of(columns))["p_value"])


@pytest.mark.parametrize("design", ["independent", "paired", "nested"])
@given(seed=st.integers(0, 1000))
@settings(max_examples=10)
def test_balanced_designs_give_the_textbook_t_tests(design, seed):
    rng, columns = np.random.default_rng(seed), DESIGNS[design]
    arm, subject = columns["arm"] == 1, columns.get("subject", N)
    values = 0.5 + 0.02 * arm + rng.normal(0, 0.03, len(N)) + rng.normal(0, 0.1, len(N))[subject]
    if design == "paired":
        expected = stats.ttest_rel(values[arm], values[~arm])
    else:
        means = pd.Series(values).groupby([arm, subject]).mean()
        expected = stats.ttest_ind(means[True], means[False])
    found = compare_composition(values[None, :, None], contrasts_of(columns))
    assert np.log(found["p_value"].item()) == pytest.approx(np.log(expected.pvalue), rel=0.02)
    ends = found["lower"].item(), found["upper"].item()
    assert ends == pytest.approx(expected.confidence_interval(0.9), abs=1e-3)


def test_doubt_about_the_scale_widens_the_interval_and_leaves_the_p_value():
    rng, contrasts = np.random.default_rng(0), contrasts_of(DESIGNS["independent"])
    values = rng.normal(0.3 + 0.2 * (N % 2), 0.05)[:, None]
    scales = 1 + 0.2 * stats.norm.ppf((np.arange(400) + 0.5) / 400)
    certain = compare_composition(values[None], contrasts)
    doubtful = compare_composition(scales[:, None, None] * values, contrasts)
    assert np.log(doubtful["p_value"]) == pytest.approx(np.log(certain["p_value"]))
    width = np.hypot(certain["upper"] - certain["lower"], 2 * 1.645 * 0.2 * certain["effect"])
    assert doubtful["upper"] - doubtful["lower"] == pytest.approx(width, rel=0.02)


@given(st.integers(0, 1000))
@settings(max_examples=10)
def test_the_mixed_model_equals_reml_with_dense_matrices(seed):
    rng = np.random.default_rng(seed)
    subjects = rng.permutation(DESIGNS["unbalanced"]["subject"])
    subjects, weights = pd.factorize(subjects)[0], rng.uniform(0.5, 1.5, len(N))
    design = np.column_stack([np.ones(len(N)), subjects % 2, rng.normal(size=len(N))])
    y = rng.normal(0, weights**-0.5) + rng.normal(0, 2, len(N))[subjects]
    parts = np.array([np.diag(1 / weights), subjects[:, None] == subjects])

    def gls(variances):
        inverse = np.linalg.inv(np.tensordot(variances, parts, 1))
        covariance = np.linalg.inv(design.T @ inverse @ design)
        solver = covariance @ design.T @ inverse
        return inverse, covariance, solver, inverse - inverse @ design @ solver

    def deviance(logs):
        inverse, covariance, _, projector = gls(np.exp(logs))
        return y @ projector @ y - np.linalg.slogdet(inverse)[1] - np.linalg.slogdet(covariance)[1]

    variances = np.exp(optimize.minimize(deviance, [0, 1]).x)
    _, covariance, solver, projector = gls(variances)
    information = np.einsum("aij,bji->ab", projector @ parts, projector @ parts) / 2
    slopes = solver[1] @ parts @ solver[1]
    satterthwaite = 2 * covariance[1, 1] ** 2 / (slopes @ np.linalg.solve(information, slopes))

    noise = Noise(weights[None], subjects, np.zeros(1)).fitted_to(design[None], y[None])
    fit, each = regress(design[None], y[None], noise), np.eye(3)[None]
    assert noise.ratio[0] == pytest.approx(variances[1] / variances[0], rel=0.03)
    np.testing.assert_allclose(fit.coefficients[0], solver @ y, atol=0.01)
    np.testing.assert_allclose(model_variance(fit, each)[0], covariance.diagonal(), rtol=0.02)
    errors = uncertainty(fit, each)
    np.testing.assert_allclose(errors.influence[0], solver.T, atol=0.002)
    assert errors.degrees[0, 1] == pytest.approx(satterthwaite, rel=0.02)


def test_a_small_and_noisy_group_gets_welchs_variance():
    rng, small = np.random.default_rng(0), N < 10
    y, design = rng.normal(0, 1 + 4 * small), np.column_stack([small, np.ones(len(N))])
    fit = regress(design[None], y[None], Noise(np.ones((1, len(N))), None, np.zeros(1)))
    welch = stats.sem(y[small]) ** 2 + stats.sem(y[~small]) ** 2
    assert uncertainty(fit, np.eye(2)[None]).variance[0, 0] == pytest.approx(welch)


def test_the_gene_model_equals_nonlinear_least_squares():
    counts, fractions = simulate(DESIGNS["independent"], 0, genes=5, folds=[3, 1])
    terms = gene_model.Terms(fractions, N[:, None] % 2)
    logs = gene_model.log_rates(counts, np.ones(len(N)))
    fit = gene_model.rough_fit(logs, terms)
    for y, found in zip(logs, fit.regression.coefficients, strict=True):
        expected = optimize.least_squares(
            lambda c, y=y: y - np.log(fractions @ c[:2]) - c[2] * (N % 2),
            [100, 100, 0],
            bounds=([1, 1, -5], np.inf),
        )
        np.testing.assert_allclose(found, expected.x, rtol=0.02)


def test_moderation_recovers_the_prior_of_the_variances():
    rng, abundance = np.random.default_rng(0), np.arange(20_000)
    prior = np.exp(-abundance / 10_000)
    variances = prior * stats.f.rvs(3, 5, size=len(prior), random_state=rng)
    moderated, degrees = moderate(variances, np.full(len(prior), 3.0), abundance)
    np.testing.assert_allclose(degrees, 3 + 5, atol=0.5)
    np.testing.assert_allclose(moderated, (5 * prior + 3 * variances) / 8, rtol=0.08)


@pytest.mark.parametrize("changed", [60, 180])
def test_changes_that_go_one_way_do_not_bias_the_sizes(changed):
    columns, folds = DESIGNS["independent"], np.ones((600, 2))
    folds[:changed] = 3
    counts, fractions = simulate(columns, 0, folds=folds)
    sizes = library_sizes(counts, counts.sum(axis=0, dtype=float), fractions, contrasts_of(columns))
    errors = np.log(sizes / counts[changed:].sum(axis=0))
    assert errors[1::2].mean() == pytest.approx(errors[::2].mean(), abs=0.02)
    is_called = run(columns, counts, fractions)[1].q_value[:, 0] < 0.05
    assert is_called[:changed].mean() > 0.95
    assert is_called[changed:].sum() <= 0.1 * is_called.sum()


def test_pairs_find_what_a_paired_t_test_does():
    columns, folds = {"arm": N[:24] % 2, "subject": N[:24] // 2}, np.ones((600, 2))
    folds[:60] = 1.7
    counts, fractions = simulate(columns, 0, folds=folds)
    logs = np.log((counts + 0.5) / counts[60:].sum(axis=0))
    paired = stats.false_discovery_control(stats.ttest_rel(logs.T[1::2], logs.T[::2]).pvalue)
    found = (run(columns, counts, fractions)[1].q_value[:60] < 0.05).sum()
    unpaired = (run({"arm": columns["arm"]}, counts, fractions)[1].q_value[:60] < 0.05).sum()
    assert found >= (paired[:60] < 0.05).sum() > unpaired + 20


def test_large_fold_changes_are_reported_as_they_are_or_as_bounds():
    columns, folds = DESIGNS["independent"], np.ones((600, 2))
    folds[:10], folds[10:20], folds[20:30] = 1000, 0, 1 / 50
    changes, overall = run(columns, *simulate(columns, 0, folds=folds))
    np.testing.assert_allclose(overall.log2_fold_change[:10], np.log2(1000), atol=0.4)
    assert np.median(changes.log2_fold_change[:10]) == pytest.approx(np.log2(1000), abs=0.4)
    assert np.median(overall.log2_fold_change[20:30]) == pytest.approx(-np.log2(50), abs=0.3)
    assert not overall.is_bound[:10].any()
    assert overall.is_bound[10:20].all()
    assert changes.is_bound[10:20].mean() > 0.9
    assert (overall.log2_fold_change[10:20] < -7).all()


@pytest.mark.parametrize("depth", [0.02, 0.1])
def test_a_difference_in_depth_is_no_change_in_faint_genes(depth):
    columns = {"arm": np.arange(100) % 2}
    _, overall = run(columns, *simulate(columns, 0, depth=depth * (1 + 4 * columns["arm"])))
    assert (overall.q_value < 0.05).sum() <= 1


def test_noisy_fractions_do_not_turn_a_change_of_composition_into_one_of_genes():
    rng, columns = np.random.default_rng(0), {"arm": np.arange(200) % 2}
    counts, fractions = simulate(columns, 1, shift=0.4)
    errors = rng.normal(0, 0.07, 200) + rng.normal(0, 0.07, (100, 200))
    _, overall = run(columns, counts, fractions + errors[:, :, None] * [1, -1])
    assert (overall.q_value < 0.05).sum() <= 1


def test_auxiliary_p_values_find_more_and_keep_the_false_discovery_rate():
    rng = np.random.default_rng(0)
    is_true, is_promising = np.arange(1000) < 50, np.arange(1000) < 150
    plain, found, false = [], [], []
    for _ in range(100):
        p_values, auxiliary = 2 * stats.norm.sf(np.abs(rng.normal([3 * is_true, 5 * is_promising])))
        calls = source_q_values(p_values, auxiliary, np.zeros(1000)) < 0.05
        plain.append((stats.false_discovery_control(p_values)[is_true] < 0.05).mean())
        found.append(calls[is_true].mean())
        false.append(calls[~is_true].sum() / max(calls.sum(), 1))
    assert np.mean(found) > np.mean(plain) + 0.1
    assert np.mean(false) < 0.05
