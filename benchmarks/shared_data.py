"""What a step of the likelihood costs with arrays, with `pm.Data`, and in `sample_sgmcmc`.

It uses public names only, so `--beside CHECKOUT` can time another version of the package too. The
two take turns, each in new processes, and the best time of each counts.
"""

import argparse
import json
import logging
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import best_times, one_core, print_table  # isort: skip

import numpy as np
import pymc as pm

import bayesops as bo
from benchmarks.mixture_peers import simulate

CASES = (
    ("multinomial", (500, 1000, 8)),
    ("NB", (500, 1000, 0)),
    ("NB", (200, 20000, 0)),
    ("NB", (200, 20000, 16)),
    ("NB, a dispersion for each count", (3000, 600, 2)),
)
TURNS = 2


def build(noise: str, shape: tuple[int, int, int], is_shared: bool) -> pm.Model:
    data = simulate(*shape, "multinomial" if noise == "multinomial" else "fixed").data
    data["counts"] = data["counts"].astype(int)
    if "each count" in noise:
        data["dispersion"] = np.tile(data["dispersion"], (shape[0], 1))
    with pm.Model() as model:

        def given(name: str) -> object:
            return pm.Data(name, data[name]) if is_shared else data[name]

        sources = {"weights": pm.Dirichlet("weights", np.ones(2), shape=data["weights"].shape)}
        if shape[2]:
            latents = pm.Normal("latents", shape=data["latents"].shape)
            sources |= {"offset": data["offset"], "latents": latents, "basis": data["basis"]}
        else:
            sources["offset"] = pm.Normal("offset", data["offset"])
        reads, counts = data["counts"].sum(axis=1), given("counts")
        if noise == "multinomial":
            bo.MixtureMultinomial("y", reads, **sources, observed=counts)
        else:
            bo.MixtureNegativeBinomial("y", reads, given("dispersion"), **sources, observed=counts)
    return model


def gradient_times(noise: str, shape: tuple[int, int, int]) -> dict[str, float]:
    calls = {}
    for kind in ("arrays", "pm.Data"):
        model = build(noise, shape, kind == "pm.Data")
        function = model.logp_dlogp_function(ravel_inputs=True)
        function.set_extra_values({})
        point = np.concatenate([value.ravel() for value in model.initial_point(0).values()])
        calls[f"{noise} {shape}, {kind}"] = lambda f=function, at=point: f(at)
    return best_times(calls)


def sampler_time() -> dict[str, float]:
    """The difference between a long run and a short one, which have the same set-up."""
    model, short, long = build("NB", (500, 1000, 8), is_shared=True), 10, 1010
    options = {"step_size": 1e-9, "preconditioner": None, "control_variates": False, "thin": 1}
    options |= {"progressbar": False, "compute_convergence_checks": False}

    def seconds(draws: int) -> float:
        start = time.perf_counter()
        bo.sample_sgmcmc(draws, tune=0, chains=1, model=model, random_seed=1, **options)
        return time.perf_counter() - start

    _, of_short, of_long = map(seconds, (short, short, long))
    return {"NB (500, 1000, 8), sample_sgmcmc": (of_long - of_short) / (long - short)}


def measure() -> dict[str, float]:
    logging.getLogger("pymc").setLevel(logging.ERROR)
    with one_core():
        times = [*(gradient_times(*case) for case in CASES), sampler_time()]
    return {name: seconds for part in times for name, seconds in part.items()}


def measure_in(checkout: Path) -> dict[str, float]:
    """With that checkout's package, and these benchmarks."""
    script = (
        f"import sys, json; sys.path.insert(0, {str(checkout.resolve())!r}); import bayesops; "
        "del sys.path[0]; from benchmarks.shared_data import measure; print(json.dumps(measure()))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    checkouts = [Path(__file__).parents[1], *filter(None, [parser.parse_args().beside])]
    turns = [[measure_in(checkout) for checkout in checkouts] for _ in range(TURNS)]
    rows = [
        [name, *(1e3 * min(run[name] for run in runs) for runs in zip(*turns, strict=True))]
        for name in turns[0][0]
    ]
    print_table("One step, ms", ["Case", "This checkout", "The other"][: len(rows[0])], rows)
