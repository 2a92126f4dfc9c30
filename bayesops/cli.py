"""The `bayesops` command. Heavy imports wait until a command runs."""

import gc
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import click

import bayesops
from bayesops._command_caches import set_up_caches
from bayesops._errors import InputError
from bayesops._version import __version__

if TYPE_CHECKING:
    import pandas as pd

    from bayesops import Comparison, Scores
    from bayesops.deconvolution.arguments import Counts, Sheet

_FAILURE, _BAD_INPUT, _NOT_CONVERGED = 1, 2, 3
_INPUT_OPTIONS = (
    *("result", "counts", "sheet", "samples", "reference", "reference_labels", "content"),
    *("markers", "signature", "tx2gene"),
)
_SAVING_MEMORY = {
    "deconvolve": ", or lower --genes, --draws or --threads. For a large cohort, fit a few hundred "
    "samples, and score the rest with `bayesops apply`",
    "purity": ", or lower --draws or --threads",
    "apply": ", or lower --chunk-size",
}


type _Command = Callable[..., None]
type _Decorator = Callable[[_Command], _Command]


def _options(*options: _Decorator) -> _Decorator:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_running = _options(
    click.option("--seed", "random_seed", type=int, help="Makes the run repeatable."),
    click.option("--force", is_flag=True, help="Replace an earlier result in the folder."),
    click.option("--quiet", is_flag=True, help="Show no progress."),
)
_scheduler = click.option("--scheduler", "client", metavar="ADDRESS", help="Run on a Dask cluster.")
_output = click.option(
    "-o", "--output", required=True, metavar="FOLDER", help="Where the result goes."
)
_reading = _options(
    click.option("--tx2gene", metavar="FILE", help="Sum transcripts to genes by this table."),
    click.option(
        "--strand",
        type=click.Choice(["unstranded", "forward", "reverse"]),
        help="The column of STAR files.  [default: unstranded]",
    ),
    click.option("--layer", metavar="NAME", help="The layer of an h5ad file that holds counts."),
    click.option("--allow-normalized", is_flag=True, help="Accept TPM or CPM as counts."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The counts' decimal mark."),
    click.option("--worksheet", metavar="NAME", help="The worksheet that holds the counts."),
)
_reference = _options(
    click.option("--reference", metavar="FILE", help="Single cells, or a signature table."),
    click.option("--cell-type", metavar="COLUMN", help="The cells' column of types."),
    click.option("--donor", metavar="COLUMN", help="The cells' column of donors."),
    click.option(
        "--unit",
        type=click.Choice(["cells", "reads"]),
        help="What the fractions are shares of.  [default: cells, if their mRNA content is known]",
    ),
    click.option("--content", metavar="FILE", help="Each type's relative mRNA content."),
    click.option(
        "--reference-labels", metavar="FILE", help="The cells' types, if they are not in an h5ad."
    ),
    click.option("--reference-layer", metavar="NAME", help="The cells' layer that holds counts."),
    click.option(
        "--reference-decimal", type=click.Choice([".", ","]), help="The signature's decimal mark."
    ),
    click.option("--reference-worksheet", metavar="NAME", help="The signature's worksheet."),
)
_fitting = _options(
    click.option(
        "--method",
        metavar="[nuts|laplace]",
        help="laplace is quick and approximate.  [default: nuts]",
    ),
    click.option(
        "--genes",
        "n_genes",
        type=int,
        help="Genes to fit.  [default: 600, or 1500 to 4000 with --reference]",
    ),
    click.option(
        "--draws", type=int, help="Draws for each chain.  [default: until converged, up to 1000]"
    ),
    click.option("--tune", type=int, help="Tuning steps for each chain.  [default: 100]"),
    click.option("--chains", type=int, help="Chains of NUTS.  [default: 4]"),
    click.option(
        "--target-accept",
        type=float,
        help="Raise it against divergences.  [default: 0.7, or 0.9 with known_ columns]",
    ),
    click.option("--threads", type=int, help="Cores to use.  [default: all]"),
    click.option("--device", metavar="D", help="cpu, cuda[:n] or opencl[:n]."),
    click.option(
        "--dtype",
        type=click.Choice(["float64", "float32"]),
        help="Of the likelihood; float32 suits a card with slow float64.  [default: float64]",
    ),
)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _check_output(output: str, force: bool, may_replace_a_fit: bool = False) -> None:
    """Before any work is done."""
    from bayesops.deconvolution.output import folders

    if not may_replace_a_fit:
        folders.refuse_to_replace_a_fit(output)
    given = click.get_current_context().params
    for value in filter(None, map(given.get, _INPUT_OPTIONS)):
        folders.refuse_to_replace_inputs(output, [value] if isinstance(value, str) else value)
    folders.check_destination(output, force)


def _exit_unless_converged(result: "Scores") -> None:
    from bayesops.deconvolution.output.record import fell_short

    if fell_short(result.run):
        sys.exit(_NOT_CONVERGED)


def _save(result: "Scores | Comparison", output: str, force: bool) -> None:
    """If the folder was taken while the model was being fitted, the fit is not thrown away."""
    try:
        result.save(output, force=force)
    except InputError as error:
        spare = f"{Path(output).resolve()}-seed-{result.run['seed']}"
        result.save(spare)
        raise click.ClickException(f"{error} This result was saved to {spare} instead.") from error


def _fit(
    counts: "Counts",
    sheet: "Sheet | None",
    output: str,
    force: bool,
    quiet: bool,
    truth: "pd.DataFrame | None" = None,
    function: str = "deconvolve",
    **options: Any,
) -> None:
    from bayesops import _terminal
    from bayesops.deconvolution import io

    _check_output(output, force, may_replace_a_fit=True)
    worksheet = options.pop("samples_worksheet", None)
    if sheet is None and worksheet is not None:
        raise InputError("--samples-worksheet needs the workbook too: give it with --samples.")
    samples = None if sheet is None else io.read_samples(sheet, worksheet=worksheet)
    result = getattr(bayesops, function)(counts, samples, progressbar=not quiet, **_given(options))
    _save(result, output, force)
    _terminal.show(result, output, truth)
    _exit_unless_converged(result)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="bayesops %(version)s")
def _commands() -> None:
    """Split bulk RNA-seq counts into their sources, with honest uncertainty."""


@_commands.command()
@click.argument("counts", nargs=-1, required=True)
@click.option("--samples", "sheet", metavar="SHEET", help="Without it, all samples are mixtures.")
@click.option("--samples-worksheet", metavar="NAME", help="The worksheet that holds the sheet.")
@_output
@click.option("--unknown", metavar="NAME", help="A source without pure samples, such as tumor.")
@click.option(
    "--markers", metavar="FILE|human|human-immune|mouse", help="Sources defined by marker genes."
)
@_reference
@click.option("--factors", type=int, help="The most patterns of variation that a source may have.")
@_options(_running, _fitting, _scheduler, _reading)
def deconvolve(counts: tuple[str, ...], **options: Any) -> None:
    """Estimate each source's fraction in each mixture.

    COUNTS is a table of raw counts (genes x samples), or files or a folder with one sample each.
    SHEET has the columns `sample` and `source`: the source of a pure sample, and empty for a
    mixture. It may add `estimate_<source>` and `known_<source>` fractions. With --reference,
    no sheet is needed, and COUNTS may be in TPM.
    """
    names = "labels", "layer", "decimal", "worksheet"
    reading = {name: options.pop(f"reference_{name}") for name in names}
    if given := _given(reading):
        if options["reference"] is None:
            raise InputError(f"--reference-{next(iter(given))} needs --reference too.")
        columns = options.pop("cell_type"), options.pop("donor")
        options["reference"] = bayesops.read_reference(options["reference"], *columns, **given)
    _fit(counts[0] if len(counts) == 1 else list(counts), **options)


@_commands.command()
@click.argument("counts", nargs=-1, required=True)
@click.option("--samples", "sheet", metavar="SHEET", help="Normals, estimates and known purities.")
@click.option("--samples-worksheet", metavar="NAME", help="The worksheet that holds the sheet.")
@_output
@click.option("--signature", metavar="FILE", help="A signature that you trained yourself.")
@click.option(
    "--method",
    metavar="[nuts|laplace]",
    help="How the fractions of the reads are fitted.  [default: laplace, then nuts if needed]",
)
@click.option("--draws", type=int, help="[default: 1000, or with nuts until converged]")
@click.option("--threads", type=int, help="Cores to use.  [default: all]")
@_options(_running, _reading)
def purity(counts: tuple[str, ...], **options: Any) -> None:
    """Estimate the purity of human solid tumours, from their counts alone.

    COUNTS is as for deconvolve, or TPM or FPKM, and one sample is enough. SHEET is optional. It may
    name normal samples under `source`, and have the columns `estimate_tumor` and `known_tumor`.
    """
    _fit(counts[0] if len(counts) == 1 else list(counts), function="estimate_purity", **options)


@_commands.command()
@click.argument("result")
@click.argument("counts", nargs=-1, required=True)
@_output
@click.option("--chunk-size", type=int, help="Samples to hold at once.  [default: 64]")
@_options(_running, _scheduler, _reading)
def apply(
    result: str, counts: tuple[str, ...], output: str, force: bool, quiet: bool, **options: Any
) -> None:
    """Score new samples against the fit in the folder RESULT."""
    from bayesops import _terminal

    _check_output(output, force)
    files = counts[0] if len(counts) == 1 else list(counts)
    scores = bayesops.apply(result, files, progressbar=not quiet, **_given(options))
    _save(scores, output, force)
    _terminal.show(scores, output)
    _exit_unless_converged(scores)


@_commands.command()
@click.argument("result")
@click.option("--samples", required=True, metavar="SHEET", help="With the columns named below.")
@click.option("--samples-worksheet", "worksheet", metavar="NAME", help="The sheet's worksheet.")
@click.option("--by", required=True, metavar="COLUMN", help="The groups or the quantity to test.")
@click.option("--adjust", multiple=True, metavar="COLUMN", help="A covariate. May be repeated.")
@click.option("--subject", metavar="COLUMN", help="The patient, if some have several samples.")
@click.option(
    "--baseline",
    metavar="GROUP",
    help="The group to compare with.  [default: first in sorted order]",
)
@_output
@click.option("--force", is_flag=True, help="Replace an earlier comparison in the folder.")
@click.option("--quiet", is_flag=True, help="Show no progress.")
def compare(result: str, output: str, force: bool, quiet: bool, **options: Any) -> None:
    """Compare groups in composition, and in each source's expression.

    RESULT is the folder that deconvolve or purity wrote. To say what a column of numbers holds,
    name it as COLUMN:labels or COLUMN:quantity.
    """
    from bayesops import _terminal

    _check_output(output, force)
    comparison = bayesops.compare(result, progressbar=not quiet, **options)
    _save(comparison, output, force)
    _terminal.show_comparison(comparison, output)


@_commands.command()
@click.option("-o", "--output", default="bayesops-demo", show_default=True, metavar="FOLDER")
@_options(_running, _fitting)
def demo(random_seed: int | None, **options: Any) -> None:
    """Simulate a cohort, deconvolve it, and show the estimates beside the truth."""
    from bayesops.deconvolution.options import seed_from
    from bayesops.deconvolution.simulate import simulate_cohort

    seed = seed_from(random_seed or 0)
    cohort = simulate_cohort(mixtures=8, seed=seed)
    _fit(cohort.counts, cohort.samples, truth=cohort.truth, random_seed=seed, **options)


@_commands.command()
def doctor() -> None:
    """List versions and devices, and check each device against the CPU."""
    from bayesops._doctor import run_doctor

    sys.exit(run_doctor())


def _interrupt(signal_number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def main() -> None:
    """Exit with 0 when done, 2 for bad input, 3 if not converged, and 1 for any other failure."""
    gc.set_threshold(100_000, 20, 20)  # imports and compiling make millions of lasting objects
    logging.getLogger("bayesops").setLevel(logging.ERROR)  # the summary repeats the notes
    logging.getLogger("bayesops._caches").setLevel(logging.WARNING)  # but not these
    set_up_caches()
    signal.signal(signal.SIGTERM, _interrupt)  # so that a half-written folder is removed
    try:
        _commands()
    except MemoryError:
        advice = _SAVING_MEMORY.get("".join(sys.argv[1:2]), "")
        click.echo(f"Error: The run is out of memory. Give it more{advice}.", err=True)
        sys.exit(_FAILURE)
    except (InputError, bayesops.DeviceError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(_BAD_INPUT if isinstance(error, InputError) else _FAILURE)
    finally:
        gc.freeze()  # or Python would spend half a second on them as it exits
