"""What `compare` returns, and how it is saved."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bayesops.deconvolution import io
from bayesops.deconvolution.output import folders, record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CALLED_BELOW = 0.05  # the customary false discovery rate
UNASSIGNED = "unassigned"
TABLES = ("composition", "expression", "genes", "fractions")


@dataclass(eq=False, repr=False)
class Comparison:
    """Tests of one column of the sheet: what `bayesops.compare` returns.

    An effect is that of a group over the baseline, or of one unit of a quantity. With more than
    two groups, the first three tables also have the column `contrast`. Those three have the
    groups' numbers of samples, `baseline_n` and `group_n`. For a quantity, one column without a
    prefix takes the place of each such pair.

    Attributes
    ----------
    composition
        For each source: effect (a difference of fractions), lower and upper (a 90% interval),
        p_value, q_value, and the mean fractions baseline_mean and group_mean.
    expression
        For each gene and source: log2_fold_change, se, p_value and q_value. Where a gene was not
        tested, the first two are NaN and the others are 1. Then is_bound, if the true change may be
        much larger; the source's fitted levels baseline_cpm and group_cpm; and the symbol.
    genes
        For each gene, the test of a change in any source beyond what the composition explains:
        symbol, log2_fold_change (in the bulk), p_value, q_value, is_bound, the bulk's means
        baseline_cpm and group_cpm, and changed_in. That names the sources with q < 0.05, or is
        "unassigned" if the gene changed and no source can be named.
    fractions
        The proportions of the mixtures that were compared, with the `value` of the tested column.
    run
        The contents of run.json: versions, options, the contrasts and messages.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, samples, truth = bo.datasets.simulate_tumours()
    >>> result = bo.deconvolve(counts, unknown="tumor", markers="human", method="laplace")
    >>> comparison = bo.compare(result, samples, by="treated")
    >>> calls = comparison.expression.query("source == 'tumor' and q_value < 0.05")
    >>> bool(calls["gene"].isin(counts.attrs["changed"]).mean() > 0.8)
    True
    """

    composition: pd.DataFrame
    expression: pd.DataFrame
    genes: pd.DataFrame
    fractions: pd.DataFrame
    run: record.Record

    @property
    def warnings(self) -> list[str]:
        """Reasons for caution."""
        return list(self.run["warnings"])

    @property
    def warning_codes(self) -> list[str]:
        """A code for each of the `warnings`, such as "unassigned_changes"."""
        return list(self.run["warning_codes"])

    def _labelled(self, table: pd.DataFrame) -> pd.DataFrame:
        """One of the tests' tables, with the contrast, whether it is called, and genes' symbols."""
        added = {"called": table["q_value"] < CALLED_BELOW}
        if "contrast" not in table:
            added["contrast"] = self.run["contrasts"][0]
        if "gene" in table:
            added["symbol"] = table["gene"].map(self.genes.groupby("gene")["symbol"].first())
            added["is_bound"] = table.get("is_bound", False)  # format 3 did not save it
        return table.assign(**added)

    def _summary(self) -> pd.DataFrame:
        """The composition's table, with the number of genes that are called in each source."""
        keys = ["contrast", "source"]
        calls = self._labelled(self.expression).groupby(keys)["called"].sum().rename("genes")
        return self._labelled(self.composition).join(calls, on=keys)

    def __repr__(self) -> str:
        lines, names = [], {"genes": "genes with q < 0.05"}
        shown = ["source", "effect", "lower", "upper", "p_value", "q_value"]
        for contrast, rows in self._summary().groupby("contrast", sort=False):
            table = rows[[*shown, *names]].rename(columns=names)
            lines.append(f"Change in each source's fraction, {contrast}, with its 90% interval:")
            lines.append(table.to_string(index=False, float_format="{:.3g}".format))
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])

    @property
    def _tested_column(self) -> pd.Series:
        """Its value for each sample."""
        values = self.fractions.groupby("sample", sort=False)["value"].first()
        if groups := self.run["groups"]:
            values = values.astype(pd.CategoricalDtype(groups))
        return values.rename(self.run["options"]["by"])

    def _draw(self, name: str, figure: "Figure") -> "Figure":
        from bayesops.deconvolution.output import comparison_plots, fraction_plots

        if name == "volcano":
            return comparison_plots.volcano(figure, self._labelled(self.expression), CALLED_BELOW)
        values = self._tested_column
        if name == "groups":
            return comparison_plots.groups(figure, self.fractions, values, self.composition)
        return fraction_plots.stacked_bars(figure, self.fractions, values)

    def _plot(self, name: str) -> "Figure":
        import matplotlib.pyplot as plt

        return self._draw(name, plt.figure())

    def plot_composition(self) -> "Figure":
        """A stacked bar for each mixture, in groups."""
        return self._plot("composition")

    def plot_groups(self) -> "Figure":
        """Each source's fraction as box plots by group, or against a quantity."""
        return self._plot("groups")

    def plot_volcano(self) -> "Figure":
        """Each gene's fold change and q-value within each source."""
        return self._plot("volcano")

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the tables, figures and report to a new folder, which appears whole or not at all.

        With `force`, replace an earlier comparison, but never a fit or anyone's own files.
        """
        folders.refuse_to_replace_a_fit(folder)
        folders.refuse_to_replace_inputs(folder, (f["path"] for f in self.run.get("inputs", ())))
        with folders.writing(folder, force) as staging:
            for name in TABLES:
                io.write_csv(getattr(self, name), staging / f"{name}.csv")
            self._write_report(staging)
            record.write_record(self.run, staging)

    def _write_report(self, folder: Path) -> None:
        """With its figures, in every format."""
        from matplotlib.figure import Figure

        from bayesops.deconvolution.output import figures, report

        genes, names = self._labelled(self.genes), ["composition", "groups"]
        if genes["log2_fold_change"].notna().any():
            names.append("volcano")
        report.write_comparison_report(
            folder,
            run=self.run,
            images={
                name: figures.write(self._draw(name, Figure()), folder, name) for name in names
            },
            samples=list(self.fractions["sample"].unique()),
            summary=self._summary(),
            expression=self._labelled(self.expression),
            genes=genes,
            unassigned=genes[genes["changed_in"] == UNASSIGNED],
        )
