"""How much of the accuracy with references comes from having chosen the settings on the same data.

Each data set is left out in turn. Every setting is chosen on the other eight, by the geometric mean
of their RMSEs, and the set that was left out is then fitted with all those choices.
The fits are by laplace.
"""

import logging
from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

from benchmarks.harness import print_table  # isort: skip

import numpy as np

from bayesops.deconvolution.inference.pilot import concentration
from bayesops.deconvolution.inputs import denoising, type_markers
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.families import Normal
from benchmarks.reference_accuracy import REAL, Score, fit, read_real, score

# The module that holds each, and the values that are tried beside the default.
SETTINGS = {
    "n_genes": (None, (1000, 3000)),
    "LEAST_CONCENTRATION": (concentration, (0.2, 1.0)),
    "_COMMON_NOISE_KEPT": (denoising, (0.4, 1.0)),
    "_LOST_ACROSS_PROTOCOLS": (type_markers, (0.1, 0.4)),
    "BLUR": (priors, (Normal(0.0, 1.75), Normal(0.6, 1.75))),
}
type Choices = tuple[tuple[str, object], ...]

_read = cache(read_real)


@cache
def scored(name: str, choices: Choices) -> Score:
    bulk, cells, unit = REAL[name]
    counts, reference, truth = _read(name, bulk, cells)
    options = {"reference": reference, "unit": unit, "method": "laplace"}
    with ExitStack() as patches:
        for setting, value in choices:
            if module := SETTINGS[setting][0]:
                patches.enter_context(patch.object(module, setting, value))
            else:
                options[setting] = value
        return score(fit(counts, **options), truth)


def chosen_without(left_out: str) -> Choices:
    def error(choices: Choices) -> float:
        return sum(np.log(scored(name, choices).rmse) for name in REAL if name != left_out)

    best = (
        min([(), *(((setting, value),) for value in values)], key=error)
        for setting, (_, values) in SETTINGS.items()
    )
    return sum(best, ())


if __name__ == "__main__":
    logging.getLogger("bayesops").setLevel(logging.ERROR)
    rows = []
    for name in REAL:
        choices = chosen_without(name)
        found = scored(name, choices)
        rows.append([name, scored(name, ()), found, found.rounded_coverage, dict(choices)])
    header = ["Data", "Defaults", "Chosen without it", "Coverage", "Choices that differ"]
    print_table("Each data set left out: mean r of a type / RMSE", header, rows)
