"""What the figures of proportions draw, read back from their artists."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from bayesops.deconvolution import io
from bayesops.deconvolution.output import figures, fraction_plots


def proportions(samples, sources):
    means = np.random.default_rng(0).dirichlet(np.arange(sources) + 1, samples)
    names = [f"$s{n}$" for n in range(samples)], [f"type {j}" for j in range(sources)]
    index = pd.MultiIndex.from_product(names, names=["sample", "source"])
    columns = {"mean": means.ravel(), "lower": 0.9 * means.ravel(), "upper": 1.1 * means.ravel()}
    return pd.DataFrame(columns, index).reset_index(), pd.DataFrame(means, *names)


def bar_names(panel):
    return [label.get_text().replace("\\", "") for label in panel.get_xticklabels()]


def test_thirty_sources_stack_in_groups_each_in_its_own_colour():
    table, means = proportions(9, 30)
    groups = pd.Series(pd.Categorical(["b", "a", "b", None] * 2 + ["a"]), means.index)
    figure = fraction_plots.stacked_bars(Figure(), table, groups)
    assert [panel.get_title() for panel in figure.axes] == ["a (n = 3)", "b (n = 4)", "no group"]
    (legend,) = figure.legends
    keys = zip(legend.get_patches(), legend.get_texts(), strict=True)
    source_of = {patch.get_facecolor(): label.get_text() for patch, label in keys}
    assert len(source_of) == 30
    for panel in figure.axes:
        for layer in panel.patches:
            tops, _, bottoms = layer.get_data()
            expected = means.loc[bar_names(panel), source_of[layer.get_facecolor()]]
            np.testing.assert_allclose(tops - bottoms, expected)


@pytest.mark.parametrize("samples", [5, 60])
def test_all_panels_have_one_order_of_samples(samples):
    table, means = proportions(samples, 5)
    order = bar_names(fraction_plots.stacked_bars(Figure(), table).axes[0])
    panels = fraction_plots.intervals(Figure(), table, False).axes
    assert [panel.get_title() for panel in panels] == list(means)
    for panel in panels:
        drawn = panel.lines[0].get_data()[samples > 40]
        np.testing.assert_allclose(drawn, means.loc[order, panel.get_title()])


def test_vector_files_keep_names_as_text_and_repeat_exactly():
    table, means = proportions(3, 2)
    first, second = (
        figures.rendered(fraction_plots.stacked_bars(Figure(), table), ["svg", "pdf"]) for _ in "12"
    )
    assert first == second
    assert {*means.index, *means} <= set(ElementTree.fromstring(first["svg"]).itertext())


def test_ids_are_shown_as_symbols():
    assert io.gene_symbols(["ENSG00000141510.17", "Cd3e", "x"]) == ["TP53", "Cd3e", "x"]
    assert io.gene_symbols(["7157", "1277"]) == ["TP53", "COL1A1"]


def test_long_names_are_shown_whole():
    table, _ = proportions(3, 2)
    names = [f"central memory CD{n}-positive, alpha-beta T cell" for n in (4, 8)]
    table["source"] = names * 3
    titles = [panel.get_title() for panel in fraction_plots.intervals(Figure(), table, False).axes]
    keys = [key.get_text() for key in fraction_plots.stacked_bars(Figure(), table).legends[0].texts]
    for labels in (titles, sorted(keys)):
        assert ["".join(label.split()) for label in labels] == [n.replace(" ", "") for n in names]
