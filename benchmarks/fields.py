"""GridGP against PyMC's Gaussian processes and JAX, and convolve against PyTensor's.

python -m benchmarks.fields [gradient] [convolution] [cox_process]
"""

from benchmarks.harness import Contender, best_times, one_core, print_table, race, run_checks  # isort: skip

import math
import time
from collections.abc import Callable
from functools import partial

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.tensor.signal import convolve1d
from scipy import linalg, spatial

import bayesops as bo
from benchmarks.ops import in_jax, in_pytensor

type Shape = tuple[int, ...]
type Prior = Callable[[pm.gp.cov.Covariance], pt.TensorVariable]

LENGTH_SCALE = 5.0  # in cells
LOG_MEDIAN, LOG_SD = math.log(6), 0.35  # of the length scale's prior


def cells_of(shape: Shape) -> np.ndarray:
    return np.indices(shape).reshape(len(shape), -1).T.astype(float)


def random_kernel(ndim: int) -> pm.gp.cov.Covariance:
    length_scale = pm.LogNormal("length_scale", LOG_MEDIAN, LOG_SD)
    return pm.HalfNormal("sd", 1.5) ** 2 * pm.gp.cov.Matern32(ndim, ls=length_scale)


def logp_and_gradient(model: pm.Model, point: list[np.ndarray]) -> Contender:
    logp, values = model.logp(), model.value_vars
    outputs = [logp, *pytensor.grad(logp, values)]
    return partial(pm.compile(values, outputs, trust_input=True), *point)


def same_model_in_jax(gp: bo.GridGP, data: np.ndarray, point: list[np.ndarray]) -> Contender:
    """The same embedding and the same savings: half the lags, and transforms cut to the grid."""
    torus = gp.embedding_shape
    squares = sum(np.square(lags) for lags in np.ix_(*gp._embedder.lags(torus)))

    def mirrored(half: jax.Array, axis: int) -> jax.Array:
        images = jnp.flip(jax.lax.slice_in_dim(half, 1, torus[axis] // 2, axis=axis), axis)
        return jnp.concatenate([half, images], axis)

    def logp(log_scale: jax.Array, log_sd: jax.Array, noise: jax.Array) -> jax.Array:
        sd, distance = jnp.exp(log_sd), jnp.sqrt(3 * (squares * jnp.exp(-2 * log_scale) + 1e-12))
        spectrum = sd**2 * (1 + distance) * jnp.exp(-distance)
        for axis in range(len(torus)):
            spectrum = jnp.fft.rfft(mirrored(spectrum, axis), axis=axis).real
        field = jnp.sqrt(spectrum / math.prod(torus))
        for axis in range(len(torus)):
            field = mirrored(field, axis)
        field *= noise
        for axis in reversed(range(len(torus))):
            bins = jax.lax.slice_in_dim(
                jnp.fft.rfft(field, axis=axis), 0, gp.shape[axis], axis=axis
            )
            field = bins.real + bins.imag
        normal = jax.scipy.stats.norm.logpdf
        priors = normal(log_scale, LOG_MEDIAN, LOG_SD) + normal(sd, 0, 1.5) + math.log(2) + log_sd
        return priors + normal(noise).sum() + normal(data, field).sum()

    compiled, placed = jax.jit(jax.value_and_grad(logp, (0, 1, 2))), jax.device_put(point)
    return lambda: jax.tree.leaves(jax.block_until_ready(compiled(*placed)))


def gradient_row(shape: Shape, torus: Shape) -> list[object]:
    rng = np.random.default_rng(0)
    data, scalars = rng.normal(size=shape), [np.array(math.log(LENGTH_SCALE)), np.array(0.0)]
    contenders = {}
    for name, embedding_shape in {"default": None, "embedded": torus}.items():
        with pm.Model() as model:
            gp = bo.GridGP(random_kernel(len(shape)), shape, embedding_shape=embedding_shape)
            pm.Normal("y", gp.prior("f"), observed=data)
        point = [*scalars, rng.normal(size=gp.embedding_shape)]
        contenders[name] = logp_and_gradient(model, point)
        if embedding_shape is None:
            free_shape = gp.embedding_shape
    contenders["JAX"] = same_model_in_jax(gp, data, point)
    race({name: contenders[name] for name in ("embedded", "JAX")})  # these two must agree
    with one_core():
        times = best_times(contenders)
    ours = times["default"]
    row = [shape, free_shape, 1e3 * ours, torus, 1e3 * times["embedded"], 1e3 * times["JAX"]]
    if data.size > 2048:
        return [*row, "", ""]
    with pm.Model() as model:
        latent = pm.gp.Latent(cov_func=random_kernel(len(shape)))
        pm.Normal("y", latent.prior("f", cells_of(shape)), observed=data.ravel())
    dense = logp_and_gradient(model, [*scalars, rng.normal(size=data.size)])
    with one_core():
        seconds = best_times({"Latent": dense}, rounds=1)["Latent"]
    return [*row, round(1e3 * seconds), round(seconds / ours)]


def gradient() -> None:
    # The smallest embeddings that are exact for nearly all of the length scale's prior.
    tori = {(2048,): (4096,), (32, 64): (96, 160), (64, 64): (144, 144)}
    tori |= {(side, side): (2 * side, 2 * side) for side in (128, 256, 512)}
    header = ["Grid", "Free variable", "GridGP", "Embedding", "GridGP on it", "JAX on it"]
    header += ["pm.gp.Latent", "x Latent"]
    rows = [gradient_row(shape, torus) for shape, torus in tori.items()]
    print_table("Log-density and gradient, ms", header, rows)


def convolution_row(x_shape: Shape, y_shape: Shape, mode: str) -> list[object]:
    rng, n, k = np.random.default_rng(0), x_shape[-1], y_shape[-1]
    kept = n if mode == "causal" else n + k - 1
    arrays = [rng.normal(size=x_shape), rng.normal(size=y_shape)]
    cotangents = [rng.normal(size=(*x_shape[:-1], kept))]

    def padded_first(x: pt.TensorVariable, y: pt.TensorVariable) -> pt.TensorVariable:
        zeros = [pt.zeros((*x_shape[:-1], count)) for count in (k - 1, kept - n)]
        return convolve1d(pt.concatenate([zeros[0], x, zeros[1]], axis=-1), y, "valid")

    def in_jax_by(method: str) -> Contender:
        one = partial(jax.scipy.signal.convolve, method=method)
        batched = jnp.vectorize(lambda x, y: one(x, y)[:kept], signature="(n),(k)->(m)")
        return in_jax(batched, arrays, cotangents)

    versions = {
        "bayesops": partial(bo.ops.convolve, mode=mode),
        "PyTensor: full": lambda x, y: convolve1d(x, y)[..., :kept],
        "PyTensor: padded": padded_first,
    }
    contenders = {name: in_pytensor(build, arrays, cotangents) for name, build in versions.items()}
    contenders["JAX: fft"] = in_jax_by("fft")
    if k < 100:
        contenders["JAX: direct"] = in_jax_by("direct")
    times = race(contenders)
    ours, pytensors, jaxs = (
        min(seconds for name, seconds in times.items() if name.startswith(library))
        for library in ("bayesops", "PyTensor", "JAX")
    )
    return [x_shape, y_shape, mode, 1e3 * ours, 1e3 * pytensors, 1e3 * jaxs, pytensors / ours]


def convolution() -> None:
    works = [((6, 156), (6, 12), "causal"), ((100_000,), (1000,), "full")]
    header = ["Signal", "Filter", "Mode", "bayesops", "convolve1d", "JAX", "x convolve1d"]
    print_table("convolve, ms", header, [convolution_row(*work) for work in works])


def cox_row(name: str, prior: Prior, truth: np.ndarray, counts: np.ndarray) -> list[object]:
    with pm.Model() as model:
        field = prior(random_kernel(2)).reshape(counts.shape)
        log_intensity = pm.Deterministic("log_intensity", pm.Normal("level", 0, 2) + field)
        pm.Poisson("counts", pt.exp(log_intensity), observed=counts)
    scalars = ["length_scale", "sd", "level"]
    compiled = nutpie.compile_pymc_model(model, var_names=[*scalars, "log_intensity"])
    with one_core():
        start = time.perf_counter()
        idata = nutpie.sample(compiled, draws=300, tune=200, chains=1, seed=0, progress_bar=False)
        seconds = time.perf_counter() - start
    ess, mean = az.ess(idata), idata.posterior.mean(("chain", "draw"))
    of_scalars = min(float(ess[scalar]) for scalar in scalars)
    of_cells = float(ess["log_intensity"].median())
    error = np.sqrt(np.mean((mean["log_intensity"].values - truth) ** 2))
    steps = round(float(idata.sample_stats["n_steps"].mean()))
    accuracy = [float(error), float(mean["length_scale"])]
    return [name, *accuracy, steps, seconds, of_scalars / seconds, of_cells / seconds]


def cox_process(shape: Shape = (64, 64), bases: tuple[int, ...] = (24, 36)) -> None:
    rng, cells = np.random.default_rng(0), cells_of(shape)
    distance = math.sqrt(3) * spatial.distance.cdist(cells, cells) / LENGTH_SCALE
    factor = linalg.cholesky((1 + distance) * np.exp(-distance), lower=True)
    truth = 0.3 + (factor @ rng.normal(size=len(cells))).reshape(shape)
    counts = rng.poisson(np.exp(truth))

    def hsgp(m: int) -> Prior:
        return lambda kernel: pm.gp.HSGP([m, m], c=1.25, cov_func=kernel).prior("f", cells)

    priors = {"GridGP": lambda kernel: bo.GridGP(kernel, shape).prior("f")}
    priors |= {f"HSGP, {m} x {m}": hsgp(m) for m in bases}
    header = ["Prior", "RMSE", "Length scale", "Steps a draw", "Seconds"]
    header += ["ESS/s, worst scalar", "ESS/s, median cell"]
    rows = [cox_row(name, prior, truth, counts) for name, prior in priors.items()]
    print_table("A Cox process under NUTS", header, rows)


if __name__ == "__main__":
    run_checks(gradient, convolution, cox_process)
