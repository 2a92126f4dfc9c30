"""The posterior as the methods see it: a log density over one vector of unconstrained variables."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

import numpy as np

from bayesops.deconvolution.model.density import Values, log_density
from bayesops.deconvolution.model.specification import (
    COUNT_VARIABLES,
    NOISE_VARIABLES,
    Specification,
)

# The log density and its gradient. Given only the counts' variables, it has only their terms.
type Density = Callable[[Values], tuple[float, Values]]


ADDED = "added: "  # marks the variables of `extend=`, whose names may be those of unused ones


def key_of(specification: Specification, variable: str) -> str:
    """What a free variable of the PyMC model is called among the values."""
    return variable if variable in specification.variables else ADDED + variable


class Layout:
    """Variables laid end to end."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes, self.size = dict(shapes), 0
        self.slices: dict[str, slice] = {}
        for name, shape in shapes.items():
            self.slices[name] = slice(self.size, self.size + prod(shape))
            self.size += prod(shape)

    def split(self, vector: np.ndarray) -> Values:
        leading = vector.shape[:-1]
        return {n: vector[..., s].reshape(leading + self.shapes[n]) for n, s in self.slices.items()}

    def positions(self, names: Iterable[str]) -> np.ndarray:
        chosen = set(names)
        return np.flatnonzero(self.join({name: name in chosen for name in self.shapes}))

    @property
    def added(self) -> np.ndarray:
        return self.positions(name for name in self.shapes if name.startswith(ADDED))

    def join(self, values: Mapping[str, np.ndarray | float]) -> np.ndarray:
        vector = np.empty(self.size)
        for name, part in self.split(vector).items():
            part[...] = values[name]
        return vector


@dataclass(frozen=True)
class Target:
    specification: Specification
    log_density: Density
    centre: Values  # where to start, for each variable that is fitted
    sds: Values  # a first guess at the spread of those beyond the counts'

    @cached_property
    def layout(self) -> Layout:
        return Layout({name: value.shape for name, value in self.centre.items()})


def numpy_target(specification: Specification, every_variable: bool = False) -> Target:
    """A variable that no observation depends on is left out: its posterior is its prior."""
    design, families = specification.design, specification.data.priors
    of_scale = [name for name in specification.variables if name not in COUNT_VARIABLES]
    if not every_variable:
        of_scale = [
            name for name in of_scale if design.has_measurements and name not in NOISE_VARIABLES
        ]
    centre, sds = specification.values_at(specification.pilot), {}
    for name in of_scale:
        shape = specification.shape_of(name)
        centre[name], sds[name] = (np.full(shape, x) for x in families[name].mode_and_sd())
    return Target(specification, partial(log_density, specification), centre, sds)
