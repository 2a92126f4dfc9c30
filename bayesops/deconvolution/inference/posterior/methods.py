"""Run NUTS or Laplace's approximation. Each imports only what it needs, as imports take seconds."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr

from bayesops._toolkit import Reporter, devices_elsewhere
from bayesops.deconvolution.inference import cluster
from bayesops.deconvolution.inference.posterior import calibration, laplace
from bayesops.deconvolution.inference.posterior.draws import Recorder
from bayesops.deconvolution.inference.posterior.target import Target, numpy_target
from bayesops.deconvolution.inference.posterior.whitening import Whitening
from bayesops.deconvolution.model.specification import Specification
from bayesops.deconvolution.options import Settings

if TYPE_CHECKING:
    import pymc as pm
    from distributed import Client

_APPROXIMATE_DRAWS = (200, 1000)  # the error of a mean is then 7% or 3% of the posterior sd
_MOST_VALUES = 15_000_000  # of the fractions' draws, to bound the memory


class Inference(NamedTuple):
    idata: xr.DataTree
    divergence: laplace.FisherDivergence | None  # of the Laplace approximation from the posterior
    extended_model: "pm.Model | None"
    added: list[str]  # the free variables of `extend=`
    tuning: dict[str, float]  # of NUTS, for the record


def _compiled_target(
    specification: Specification,
    device: str,
    extend: "Callable[[pm.Model], object] | None",
    reporter: Reporter | None,
    settings: Settings,
) -> tuple[Target, Recorder]:
    """With no `reporter`, compiling is left to the cluster."""
    from bayesops.deconvolution.inference.posterior.compiled import CompiledDensity
    from bayesops.deconvolution.inference.posterior.precompile import sampler_alongside

    extension = None
    if extend is not None:
        from bayesops.deconvolution.inference.posterior.extension import Extension

        with devices_elsewhere(reporter is None):
            extension = Extension(specification, device, extend)
    extended = extension.model if extension else None
    density = CompiledDensity(specification, device, extended, settings.dtype)
    target = extension.target if extension else numpy_target(specification)
    if reporter:
        is_new = density.needs_compiling
        has_two_jobs = is_new and settings.method == "nuts" and settings.threads > 1
        with (
            reporter.task(f"Compiling ({'under a minute' if is_new else 'already done'})"),
            sampler_alongside() if has_two_jobs else nullcontext(),
        ):
            density(target.centre)
    return replace(target, log_density=density), Recorder(specification, extension)


def _whitening(
    target: Target, rng: np.random.Generator, client: "Client | None", reporter: Reporter
) -> Whitening:
    if client is not None:
        with reporter.task("Compiling and whitening"):
            return next(cluster.ordered_map(client, calibration.calibrate, [(target, rng)]))
    with reporter.task("Whitening the posterior", calibration.STAGES) as advance:
        return calibration.calibrate(target, rng, advance)


def infer(
    specification: Specification,
    settings: Settings,
    device: str,
    extend: "Callable[[pm.Model], object] | None",
    client: "Client | None",
    reporter: Reporter,
) -> Inference:
    needs_no_kernel = extend is None and (device, settings.dtype) == ("cpu", "float64")
    if settings.method == "laplace" and needs_no_kernel:
        target, recorder = numpy_target(specification), Recorder(specification, None)
    else:
        here = reporter if client is None else None
        target, recorder = _compiled_target(specification, device, extend, here, settings)
    rng, density = np.random.default_rng([settings.seed, 0]), target.log_density
    whitening, divergence = _whitening(target, rng, client, reporter), None
    tuning: dict[str, float] = {}
    if settings.method == "nuts":
        from bayesops.deconvolution.inference.posterior import nuts
        from bayesops.deconvolution.inference.posterior.compiled import CompiledDensity

        assert isinstance(density, CompiledDensity)
        with reporter.task("Sampling") as advance:
            idata, tuning = nuts.sample(density, whitening, recorder, settings, client, advance)
    else:
        with reporter.task("Checking the approximation"):
            divergence = laplace.check(whitening, density, rng)
        draws = np.clip(_MOST_VALUES // specification.pilot.abundance.size, *_APPROXIMATE_DRAWS)
        idata = laplace.draw(whitening, recorder, settings.draws or int(draws), rng)
    model = recorder.extension.model if recorder.extension else None
    return Inference(idata, divergence, model, recorder.added, tuning)
