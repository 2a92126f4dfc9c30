"""Run one of the three methods. Each imports only what it needs, since imports take seconds."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr

from bayesops.deconvolution.inference import calibration, cluster, laplace
from bayesops.deconvolution.inference.draws import Recorder
from bayesops.deconvolution.inference.target import Target, numpy_target
from bayesops.deconvolution.inference.whitening import Whitening
from bayesops.deconvolution.model.specification import Specification
from bayesops.deconvolution.options import Settings
from bayesops.deconvolution.progress import Reporter

if TYPE_CHECKING:
    import pymc as pm
    from distributed import Client

_APPROXIMATE_DRAWS = 1000


class Inference(NamedTuple):
    idata: xr.DataTree
    departure: laplace.Departure | None  # of the Laplace approximation from the posterior
    extended_model: "pm.Model | None"


def _compiled_target(
    specification: Specification, device: str, extend: "Callable[[pm.Model], object] | None"
) -> tuple[Target, Recorder]:
    if extend is not None:
        from bayesops.deconvolution.inference.extension import Extension

        extension = Extension(specification, device, extend)
        return extension.target, Recorder(specification, extension)
    from bayesops.deconvolution.inference.compiled import CompiledDensity

    target = replace(
        numpy_target(specification), log_density=CompiledDensity(specification, device)
    )
    return target, Recorder(specification, None)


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
    if settings.method == "laplace" and extend is None and device == "cpu":
        target, recorder = numpy_target(specification), Recorder(specification, None)
    else:
        target, recorder = _compiled_target(specification, device, extend)
        if client is None:
            first = target.log_density.needs_compiling  # type: ignore[attr-defined]
            with reporter.task(
                "Compiling (about a minute)" if first else "Compiling (already done)"
            ):
                target.log_density(target.centre)
    rng, density = np.random.default_rng([settings.seed, 0]), target.log_density
    whitening, departure = _whitening(target, rng, client, reporter), None
    if settings.method == "nuts":
        from bayesops.deconvolution.inference import nuts

        with reporter.task("Sampling") as advance:
            idata = nuts.sample(density, whitening, recorder, settings, client, advance)
    else:
        if settings.method == "advi":
            with reporter.task("Fitting by ADVI", laplace.ADVI_STEPS) as advance:
                whitening = laplace.refine_by_advi(whitening, density, rng, advance)
        else:
            with reporter.task("Checking the approximation"):
                departure = laplace.check(whitening, density, rng)
        idata = laplace.draw(whitening, recorder, settings.draws or _APPROXIMATE_DRAWS, rng)
    return Inference(idata, departure, recorder.extension.model if recorder.extension else None)
