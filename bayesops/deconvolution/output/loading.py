"""Read a saved result, and refuse one that is damaged or was edited."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import xarray as xr

from bayesops import InputError
from bayesops.deconvolution import io
from bayesops.deconvolution.output import checksums, consistency, record
from bayesops.deconvolution.output.comparison import TABLES, Comparison
from bayesops.deconvolution.output.result import Deconvolution, Scores

_SENTENCES = ("unit", "scale", "convergence")
_TEXT_COLUMNS = ["sample", "source", "gene", "symbol", "contrast", "changed_in"]
_SINGLE_PRECISION = 1e-6  # beyond the relative error of the expression's float32
_TABLES = {
    "scores": ("proportions", "fit"),
    "deconvolution": ("proportions", "fit", "profiles"),
    "comparison": TABLES,
}


@contextmanager
def _reading_file(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (InputError, MemoryError):
        raise
    except Exception as error:  # h5py, xarray and pandas raise all kinds on damaged bytes
        cause = "it is not there" if not path.exists() else str(error).partition("\n")[0]
        cause = f"it lacks {error}" if isinstance(error, KeyError) else cause
        raise checksums.damaged(path, cause or type(error).__name__) from error


def _read_run(folder: Path) -> record.Record:
    run = record.read_record(folder)
    version = run.get("format_version")
    if isinstance(version, int) and version > record.FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this bayesops reads up to version "
            f"{record.FORMAT_VERSION}. Upgrade bayesops to open it."
        )
    with _reading_file(folder / record.NAME) as path:
        run = checksums.verified(run, path)
        expected = dict.fromkeys(_SENTENCES, str) | {
            "seed": int,
            "options": dict,
            "warnings": list,
            "notes": list,
        }
        if run["kind"] == "deconvolution":
            expected |= {"converged": bool, "counts_sha256": str}
        elif run["kind"] not in ("scores", "comparison"):
            raise ValueError(f"{run['kind']!r} is no kind of result")
        for name, kind in expected.items():
            if not isinstance(run[name], kind):
                raise ValueError(f"{name} is {run[name]!r}")
    run.pop("files", None)
    return run


def load(folder: str | os.PathLike[str]) -> Deconvolution | Scores | Comparison:
    """Read a saved result: a `Deconvolution`, the `Scores` of `apply`, or a `Comparison`.

    Raises
    ------
    InputError
        If a file is missing, damaged or edited. The message names it.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, cells, truth = bo.datasets.simulate_blood()
    >>> result = bo.deconvolve(counts, reference=cells, cell_type="cell_type", method="laplace")
    >>> result.save("blood")
    >>> bo.load("blood").proportions.shape
    (48, 8)
    """
    return read_result(folder, with_expression=True)


def read_result(folder: str | os.PathLike[str], with_expression: bool) -> Scores | Comparison:
    folder = Path(folder).expanduser()
    run, tables = _read_run(folder), {}
    sums = ["sums"] if run.get("similar_sources") else []  # from format 3 on
    text_columns = [*_TEXT_COLUMNS, "value"] if run.get("groups") else _TEXT_COLUMNS
    for name in [*_TABLES[run["kind"]], *sums]:
        with _reading_file(folder / f"{name}.csv") as path:
            tables[name] = io.read_written_csv(path, text_columns)
    if run["kind"] == "comparison":
        return Comparison(**tables, run=run)
    if run["kind"] == "scores":
        result = Scores(**tables, run=run)
    else:
        with _reading_file(folder / "posterior.nc") as path:
            idata = xr.load_datatree(path, engine="h5netcdf")
        with _reading_file(folder / "expression.nc") as path:
            expression = (
                xr.load_dataarray(path, engine="h5netcdf") if with_expression else xr.DataArray()
            )
        result = Deconvolution(**tables, run=run, idata=idata, expression=expression)
        if run["format_version"] == 3 and with_expression:
            _restore_observed_counts(idata, expression)
    if run["format_version"] == 1:
        _check_format_1(result, folder, with_expression)
    return result


def _restore_observed_counts(idata: xr.DataTree, expression: xr.DataArray) -> None:
    """Format 3 saved a reference's deep libraries as scaled down. The expression has their size."""
    design = idata["design"]
    if "platform_size" not in design:
        return
    exposure = expression.sum(("source", "gene"), dtype=float).to_numpy() / design["totals"]
    counts = design["counts"] * exposure.where(exposure > 1 + _SINGLE_PRECISION, 1.0)
    is_whole = abs(counts - counts.round()) <= _SINGLE_PRECISION * counts
    counts = counts.round().where(is_whole.all("gene"), counts)
    idata["observed_data"] = xr.Dataset({"counts": counts})


def _check_format_1(result: Scores, folder: Path, with_expression: bool) -> None:
    if not isinstance(result, Deconvolution):
        # With only two tables, the one with fewer samples has lost some.
        with _reading_file(folder / "fit.csv"):
            samples = pd.Index(result.fit["sample"])
        with _reading_file(folder / "proportions.csv"):
            samples = max(samples, pd.Index(result.proportions["sample"].unique()), key=len)
            consistency.check_proportions(result.proportions, samples, None)
        with _reading_file(folder / "fit.csv"):
            consistency.check_fit(result.fit, samples)
        return
    with _reading_file(folder / "posterior.nc"):
        specification = consistency.check_posterior(result.idata)
    design, draws = specification.design, result.idata["posterior"]["proportion"]
    with _reading_file(folder / "proportions.csv"):
        consistency.check_proportions(result.proportions, design.mixtures, draws)
    with _reading_file(folder / "fit.csv"):
        consistency.check_fit(result.fit, design.samples)
    if with_expression:
        with _reading_file(folder / "expression.nc"):
            consistency.check_expression(result.expression, specification)
        with _reading_file(folder / "profiles.csv"):
            genes = result.expression["gene"].to_numpy()
            consistency.check_profiles(result.profiles, genes, design.sources)
