"""What `deconvolve` and `apply` return, and how it is saved and loaded."""

import logging
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from bayesops import InputError
from bayesops.deconvolution import io
from bayesops.deconvolution.arguments import (
    Sheet,
)
from bayesops.deconvolution.inputs.design import Design
from bayesops.deconvolution.model.purity import PurityModel
from bayesops.deconvolution.model.specification import Specification
from bayesops.deconvolution.output import design_group, folders, purity_group, record

if TYPE_CHECKING:
    import pymc as pm
    from matplotlib.figure import Figure

_log = logging.getLogger("bayesops.deconvolution")


@dataclass(eq=False, repr=False)
class Scores:
    """The fractions of some samples, and how well they fit: what `bayesops.apply` returns.

    Attributes
    ----------
    proportions
        One row for each mixture and source: sample, source, mean, sd, lower and upper (a 90%
        interval), r_hat and ess_bulk.
    fit
        One row for each sample: its source if it is pure, its score (about 1 where the model
        holds), and whether it is an outlier.
    run
        The contents of run.json: versions, seed, options, checksums and messages.
    sums
        As `proportions`, for each group of sources that cannot be told apart, such as "A + B".
        It is empty if there is none.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, cells, truth = bo.datasets.simulate_blood()
    >>> result = bo.deconvolve(counts, reference=cells, cell_type="cell_type", method="laplace")
    >>> scores = bo.apply(result, counts[["mixture_1"]])
    >>> round(float(scores.proportions["mean"].sum()), 6)
    1.0
    """

    proportions: pd.DataFrame
    fit: pd.DataFrame
    run: record.Record
    sums: pd.DataFrame = field(default_factory=pd.DataFrame, kw_only=True)

    def __post_init__(self) -> None:
        if self.sums.empty:
            self.sums = self.proportions[:0]

    @property
    def unit(self) -> str:
        """What the fractions mean, as a sentence."""
        return self.run["unit"]

    @property
    def scale(self) -> str:
        """What fixed their scale, as a sentence."""
        return self.run["scale"]

    @property
    def warnings(self) -> list[str]:
        """Reasons for caution."""
        return list(self.run["warnings"])

    @property
    def warning_codes(self) -> list[str]:
        """A code for each of the `warnings`, such as "batch_effect", for programs to test."""
        # Earlier releases saved the words alone.
        return list(self.run.get("warning_codes", ["other"] * len(self.warnings)))

    def __repr__(self) -> str:
        table = self.proportions.to_string(index=False, max_rows=12, float_format="{:.3f}".format)
        lines = [table, self.unit, self.scale, self.run["convergence"]]
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])

    def plot_proportions(self) -> "Figure":
        """Each source's fraction in each mixture, with its 90% interval."""
        return self._draw_proportions(self._new_figure())

    def plot_composition(self, samples: Sheet | None = None, by: str | None = None) -> "Figure":
        """A stacked bar for each mixture, in the groups of the column `by` of a sample sheet."""
        if (samples is None) != (by is None):
            raise InputError("To group the bars, give both a sheet and one of its columns, by=.")
        groups = None
        if by is not None:
            mixtures = list(self.proportions["sample"].unique())
            groups = io.read_covariates(samples, [by], mixtures).table.iloc[:, 0]
        from bayesops.deconvolution.output import fraction_plots

        return fraction_plots.stacked_bars(self._new_figure(), self.proportions, groups, self._noun)

    def plot_fit(self) -> "Figure":
        """Each sample's fit score, with the outliers named."""
        from bayesops.deconvolution.output import plots

        return plots.fit_scores(self._new_figure(), self.fit)

    @property
    def _noun(self) -> str:
        """What an axis calls the fractions. Only a reference's can be of either unit."""
        fit = self.run.get("fit", self.run)
        unit = fit["options"].get("unit") if "reference_types" in fit else ""
        return {"cells": "share of the cells", "reads": "share of the RNA"}.get(unit, "fraction")

    @property
    def _names(self) -> list[str]:
        return [*self.fit["sample"], *self.proportions["source"].unique()]

    @cached_property
    def _font_note(self) -> str | None:
        """It is logged when it is first asked for."""
        from bayesops.deconvolution.output import fonts

        if note := fonts.note_on(self._names):
            _log.warning(note)
        return note

    def _new_figure(self) -> "Figure":
        import matplotlib.pyplot as plt

        _ = self._font_note
        return plt.figure()

    def _draw_proportions(self, figure: "Figure") -> "Figure":
        from bayesops.deconvolution.output import fraction_plots

        is_approximate = self.run["options"].get("method", "nuts") != "nuts"
        return fraction_plots.intervals(figure, self.proportions, is_approximate, self._noun)

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the result to a new folder, which appears whole or not at all.

        With `force`, replace an earlier result, but never files that bayesops did not write, nor
        an input of this result. The scores of `apply` never replace a fit.
        """
        if self.run["kind"] == "scores":
            folders.refuse_to_replace_a_fit(folder)
        folders.refuse_to_replace_inputs(folder, (f["path"] for f in self.run.get("inputs", ())))
        with folders.writing(folder, force) as staging:
            self._write(staging)
            record.write_record(self.run, staging)

    def _write(self, folder: Path) -> None:
        from matplotlib.figure import Figure

        from bayesops.deconvolution.output import figures, fraction_plots

        _ = self._font_note
        io.write_csv(self.proportions, folder / "proportions.csv")
        if len(self.sums):
            io.write_csv(self.sums, folder / "sums.csv")
        io.write_csv(self.fit, folder / "fit.csv")
        figures.write(self._draw_proportions(Figure()), folder, "proportions")
        means = fraction_plots.wide(self.proportions, "mean")
        io.write_csv(means.reset_index(allow_duplicates=True), folder / "composition.csv")
        bars = fraction_plots.stacked_bars(Figure(), self.proportions, noun=self._noun)
        figures.write(bars, folder, "composition")


@dataclass(eq=False, repr=False)
class Deconvolution(Scores):
    """A fitted cohort: what `bayesops.deconvolve` returns. It has all that `Scores` has.

    Attributes
    ----------
    idata
        The posterior, as ArviZ reads it.
    profiles
        Each source's mean expression of each gene, per million of its reads: gene, source,
        mean, lower and upper.
    expression
        The counts that came from each source, with the dimensions source, gene and sample.
        They add up to the observed counts.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, cells, truth = bo.datasets.simulate_blood()
    >>> result = bo.deconvolve(counts, reference=cells, cell_type="cell_type", method="laplace")
    >>> result.warning_codes
    ['batch_effect']
    >>> result.expression.sel(source="NK").shape
    (1500, 12)
    """

    idata: xr.DataTree
    profiles: pd.DataFrame
    expression: xr.DataArray
    _model: "pm.Model | None" = None
    _device: str | None = None

    @property
    def converged(self) -> bool:
        """Whether the chains agree, with an ESS of at least 400 throughout and no divergence.

        It is False for any approximation, whose own check is in `run["approximation_check"]`.
        """
        return self.run["converged"]

    @cached_property
    def _specification(self) -> Specification:
        return design_group.from_groups(self.idata)

    @property
    def _purity(self) -> PurityModel | None:
        """Only `estimate_purity` makes one."""
        if "purity" not in self.idata.children:
            return None
        return purity_group.from_dataset(self.idata["purity"].to_dataset())

    @property
    def _design(self) -> Design:
        return self._specification.design

    @property
    def _names(self) -> list[str]:
        return [*super()._names, *self.signature_genes()["gene"]]

    @property
    def model(self) -> "pm.Model":
        """The PyMC model that was fitted. A loaded result rebuilds it, without what `extend` added.

        Raises
        ------
        InputError
            For purities from both normal samples and `known_` or `estimate_` values.
        """
        from bayesops._toolkit import devices_elsewhere
        from bayesops.deconvolution.model.pymc_model import build_model

        if self._purity and self._purity.needs_two_stages:
            raise InputError(
                "With both normal samples and known_ or estimate_ values, purity is fitted in two "
                "stages, so that those values do not act back on the counts' model. No one PyMC "
                "model has that posterior. For a model, leave out either of the two, or use "
                "`deconvolution_model`."
            )
        if self._model is None:
            with devices_elsewhere():  # a cluster's card need not be here until it is compiled
                self._model = build_model(self._specification, self._device, purity=self._purity)
        return self._model

    def signature_genes(self, count: int = 10) -> pd.DataFrame:
        """For each source, up to `count` genes that set it furthest apart from the others."""
        from bayesops.deconvolution.analysis.expression import signature_genes

        return signature_genes(self.profiles, count)

    def plot_agreement(self) -> "Figure":
        """The inferred fractions against the sheet's `estimate_` and `known_` columns."""
        from bayesops.deconvolution.output import plots

        columns = plots.supplied_columns(self._design, self._purity)
        return plots.agreement(self._new_figure(), self.proportions, columns)

    def plot_predictive(self) -> "Figure":
        """The mixtures' counts beside counts drawn from the fitted model."""
        from bayesops.deconvolution.output import plots

        return plots.predictive(self._new_figure(), self.idata["predictive_checks"])

    def plot_diagnostics(self) -> "Figure":
        """R-hat and ESS of every proportion, and the trace of the slowest."""
        from bayesops.deconvolution.output import plots

        return plots.diagnostics(self._new_figure(), self.proportions, self.idata)

    def plot_signatures(self) -> "Figure":
        """The mean expression of the signature genes in each source."""
        from bayesops.deconvolution.output import plots

        return plots.signatures(self._new_figure(), self.profiles)

    def _write(self, folder: Path) -> None:
        from bayesops.deconvolution.output.report import write_report

        super()._write(folder)
        io.write_csv(self.profiles, folder / "profiles.csv")
        # HDF5 can crash on a full disk, so it writes to memory and Python writes the file.
        (folder / "posterior.nc").write_bytes(self.idata.to_netcdf(engine="h5netcdf"))
        (folder / "expression.nc").write_bytes(self.expression.to_netcdf(engine="h5netcdf"))
        write_report(
            folder,
            run=self.run,
            font_note=self._font_note,
            specification=self._specification,
            purity=self._purity,
            idata=self.idata,
            proportions=self.proportions,
            sums=self.sums,
            fit=self.fit,
            profiles=self.profiles,
        )
