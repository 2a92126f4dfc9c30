"""Score new samples against a saved fit, a chunk at a time.

Given the genes' parameters, each sample has a small posterior of its own, which an independence
sampler explores. The uncertainty of the profiles is then added to first order.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import xarray as xr
from threadpoolctl import threadpool_limits

from bayesops import io
from bayesops._errors import InputError
from bayesops.deconvolution import advice, checks, cluster, record, scale
from bayesops.deconvolution.cohort import MIXTURE, Evidence
from bayesops.deconvolution.model import mixture_arguments
from bayesops.deconvolution.options import seed_from, whole_number
from bayesops.deconvolution.pilot import fit_samples
from bayesops.deconvolution.point import Point, sample_features
from bayesops.deconvolution.progress import Reporter
from bayesops.deconvolution.result import Deconvolution, Scores, read_result
from bayesops.deconvolution.summary import summarise
from bayesops.ops.mixture.op import mixture_logp

_CHAINS, _DRAWS = 4, 1000
_FIT_DRAWS = 400
_PROPOSAL_DEGREES = 8
_LEAST_GENE_OVERLAP = 0.8
_SOUND_R_HAT = 1.05
_log = logging.getLogger("bayesops.deconvolution")


@dataclass(frozen=True)
class _Reference:
    """What a worker needs of the fit."""

    point: Point  # at the posterior mean of the profiles
    profile_errors: np.ndarray  # (J G, picks), relative
    scale: dict[str, np.ndarray]  # each (picks, 1, J or 1)
    unknown: np.ndarray
    sources: list[str]
    seed: int


def _reference(result: Deconvolution, genes: np.ndarray, seed: int) -> _Reference:
    design, pilot = result._design, result._design.pilot
    draws = checks.some_draws(result.idata["posterior"].to_dataset(), _FIT_DRAWS)
    logs = draws["log_profile"].to_numpy()[:, :, genes].astype(float)
    # Scaling a profile up and its abundances down changes nothing, so that is no error.
    level = np.median(logs - logs.mean(axis=0), axis=2)
    draws = draws.assign(reads_per_abundance=draws["reads_per_abundance"] * np.exp(-level))
    profiles = np.exp(logs - level[:, :, None])
    mean = profiles.mean(axis=0)
    point = replace(
        pilot.of_samples(slice(0)),
        profile=np.where(np.isfinite(pilot.profile[:, genes]), np.log(mean), -np.inf),
        basis=pilot.basis[:, :, genes],
        dispersion=pilot.dispersion[:, genes],
    )
    return _Reference(
        point=point,
        profile_errors=(profiles / mean - 1).reshape(len(profiles), -1).T.astype("float32"),
        scale={
            n: draws[n].to_numpy().reshape(len(profiles), 1, -1)
            for n in scale.VARIABLES
            if n in draws
        },
        unknown=design.defined_by(Evidence.NONE),
        sources=list(design.sources),
        seed=seed,
    )


def _compile_logp(point: Point) -> Callable[..., np.ndarray]:
    """The log posterior of many values of one sample's abundances and latents."""
    sources, x, counts, dispersion = len(point.profile), pt.dmatrix(), pt.dmatrix(), pt.dvector()
    abundance, latents = x[:, :sources], x[:, sources:]
    arguments = mixture_arguments(point, abundance, latents, pt.constant(point.profile))
    logp = mixture_logp(counts, dispersion=dispersion, device="cpu", **arguments)
    logp -= abundance.sum(axis=1) * sources / counts[0].sum() + (latents**2).sum(axis=1) / 2
    # Nearly all the time is the kernel's, so the rest is not worth compiling.
    return pytensor.function([x, counts, dispersion], logp, mode="FAST_COMPILE")


def _metropolis(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which proposal each chain holds at each step. Chains start at their best proposal."""
    held, hurdles = [], (log_weights + rng.exponential(size=log_weights.shape)).tolist()
    for chain, weights in enumerate(log_weights.tolist()):
        current = int(np.argmax(weights[:100]))
        for step, hurdle in enumerate(hurdles[chain]):
            current = step if hurdle > weights[current] else current
            held.append(chain * len(weights) + current)
    return np.array(held)


def _draw_sample(
    reference: _Reference, logp: Callable[..., np.ndarray], name: str, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Draws of its abundances, the draw of the fit that goes with each, noise, and its score."""
    # Seeded by name, so that neither chunks nor order nor workers change a sample's result.
    rng = np.random.default_rng([reference.seed, *hashlib.sha256(name.encode()).digest()[:8]])
    mode, (covariance,) = fit_samples(reference.point, counts[None], np.array([MIXTURE]))
    expected, sources, total = mode.expected(), len(mode.profile), _CHAINS * _DRAWS

    # The likelihood is nearly Gaussian in the abundances themselves, not in their logarithms.
    steps = rng.normal(size=(total, len(covariance)))
    steps /= np.sqrt(rng.chisquare(_PROPOSAL_DEGREES, (total, 1)) / _PROPOSAL_DEGREES)
    log_proposal = np.log1p((steps**2).sum(axis=1) / _PROPOSAL_DEGREES)
    log_proposal *= -(_PROPOSAL_DEGREES + len(covariance)) / 2
    x = steps @ np.linalg.cholesky(covariance).T
    x[:, :sources] = np.exp(mode.abundance) * (1 + x[:, :sources])
    x[:, sources:] += mode.latents[:, *mode.active]
    log_weights = np.full(total, -np.inf)
    for rows in np.array_split(np.flatnonzero((x[:, :sources] > 0).all(axis=1)), _CHAINS):
        log_weights[rows] = logp(x[rows], np.tile(counts, (len(rows), 1)), expected.dispersion[0])
    abundance = x[_metropolis((log_weights - log_proposal).reshape(_CHAINS, -1), rng), :sources]

    pull = (sample_features(mode, expected)[0] * expected.information)[:, None] * expected.shares[
        :, 0
    ]
    shifts = covariance[:sources] @ pull.reshape(len(covariance), -1) @ reference.profile_errors
    picks = rng.integers(shifts.shape[1], size=total)
    score = checks.fit_scores(mode, counts[None])[0]
    return (
        np.abs(abundance - np.exp(mode.abundance) * shifts.T[picks]),
        picks,
        scale.scatter_noise(rng, abundance.shape),
        score,
    )


def _score_chunk(
    reference: _Reference, names: list[str], counts: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    logp = _compile_logp(reference.point)
    with threadpool_limits(1):
        results = [
            _draw_sample(reference, logp, *sample) for sample in zip(names, counts, strict=True)
        ]
    abundance, picks, noise = (np.stack([r[n] for r in results], axis=1) for n in range(3))
    variables = {name: pt.constant(draws[picks, 0]) for name, draws in reference.scale.items()}
    reported = scale.fractions(reference.unknown, pt.constant(abundance), variables, noise)[2]
    draws = reported.eval(mode="FAST_COMPILE").reshape(_CHAINS, _DRAWS, len(names), -1)
    labelled = xr.DataArray(
        draws,
        {"mixture": names, "source": reference.sources},
        ("chain", "draw", "mixture", "source"),
    )
    return summarise(labelled), np.array([r[3] for r in results])


def apply(
    result: Deconvolution | str | os.PathLike[str],
    counts: Any,
    *,
    chunk_size: int = 64,
    random_seed: Any = None,
    client: Any = None,
    progressbar: bool = True,
    **reading: Any,
) -> Scores:
    """Estimate the fractions in new mixtures from an earlier fit, without fitting again.

    Parameters
    ----------
    result
        A `Deconvolution`, or the folder that holds one.
    counts
        Anything that `read_counts` takes. Files are streamed, so memory stays bounded.
    chunk_size
        How many samples to hold at once. It does not change the result.
    random_seed
        The same seed gives the same result.
    client
        A `distributed.Client` or a scheduler's address, to run the chunks on.
    progressbar
        Whether to show progress.
    **reading
        Options of `read_counts`.
    """
    chunk_size, seed = (
        whole_number(chunk_size, 1, "chunk-size", "chunk_size"),
        seed_from(random_seed),
    )
    fitted = result if isinstance(result, Scores) else read_result(result, with_expression=False)
    if not isinstance(fitted, Deconvolution):
        raise InputError("That is the output of apply, not a fit. Give the result of deconvolve.")
    genes = fitted._design.genes
    chunks = io.iter_counts(counts, chunk_size, expected_genes=list(genes), **reading)
    first = next(chunks)
    files, total = [*first.attrs.get("files", ())], first.attrs["n_samples"]
    origin = files[0] if files else "The counts"
    positions, notes = io.match_genes(list(genes), first.index)
    found, notes = positions >= 0, [*first.attrs.get("notes", ()), *notes]
    if found.mean() < _LEAST_GENE_OVERLAP:
        raise InputError(
            f"{origin}: only {found.sum()} of the fit's {len(genes)} genes are there. The fit has "
            f"ids like {genes[~found][0]!r}, and the counts like {first.index[0]!r}. Give "
            "unfiltered counts with the same kind of id."
        )
    if not found.all():
        notes.append(f"{(~found).sum()} of the fit's {len(genes)} genes are missing, and left out.")
    reference, empty = _reference(fitted, np.flatnonzero(found), seed), []

    def jobs() -> Iterator[tuple[Any, ...]]:
        chunk: pd.DataFrame | None = first
        while chunk is not None:
            values = np.ascontiguousarray(chunk.to_numpy()[positions[found]].T, float)
            has_reads = values.any(axis=1)
            empty.extend(chunk.columns[~has_reads])
            if has_reads.any():
                yield reference, list(chunk.columns[has_reads]), values[has_reads]
            chunk = next(chunks, None)

    tables: list[pd.DataFrame] = []
    scores: list[float] = []
    with (
        cluster.connect(client) as connection,
        Reporter(progressbar).task("Scoring samples", total) as advance,
    ):
        for table, score in cluster.ordered_map(connection, _score_chunk, jobs()):
            tables.append(table)
            scores.extend(score)
            advance(len(scores))
    if not tables:
        raise InputError(f"{origin}: no sample has reads in the fit's genes. Check the file.")

    proportions = pd.concat(tables, ignore_index=True)
    names = proportions["sample"][:: len(reference.sources)]
    threshold = checks.outlier_threshold(fitted.fit["score"].to_numpy())
    fit = checks.fit_table(names, [""] * len(names), np.array(scores), threshold)
    unsure = proportions["sample"][proportions["r_hat"] > _SOUND_R_HAT].nunique()
    warnings = advice.warn_of_outliers(fit)
    if empty:
        warnings.append(f"Not scored, having no reads in the fit's genes: {', '.join(empty)}.")
    if unsure:
        warnings.append(
            f"{unsure} sample(s) have an R-hat above {_SOUND_R_HAT}: their intervals are rough."
        )
    run = record.new_record("scores", seed, {"chunk_size": chunk_size}, files) | {
        "fit": {key: fitted.run[key] for key in ("seed", "options", "counts_sha256")},
        "unit": fitted.unit,
        "scale": fitted.scale,
        "convergence": f"Of the earlier fit: {fitted.run['convergence']}",
        "warnings": warnings + [f"Of the earlier fit: {warning}" for warning in fitted.warnings],
        "notes": list(dict.fromkeys(notes)),
    }
    for warning in warnings:
        _log.warning(warning)
    return Scores(proportions, fit, run)
