"""Each construction of GridGP against PyMC's kernel, far beyond what any prior would favour."""

from functools import cache, cached_property

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pymc.gp import cov
from pytensor.graph.replace import graph_replace
from scipy import linalg

import bayesops as bo
from bayesops.distributions.grid_gp.frequencies import nodes_for
from bayesops.distributions.grid_gp.modes import from_modes
from bayesops.ops.field.spectrum_op import gaussian_spectra
from bayesops.ops.field.toeplitz_op import ToeplitzProduct
from bayesops.ops.field.waves_op import sum_waves
from tests.fields.test_circulant_normal import INTERPRETED
from tests.ops.driver import assert_close

TOLERANCE = 3e-7  # of the variance


class Cauchy(cov.Stationary):
    def full_from_distance(self, dist, squared=False):
        return 1 / (1 + (dist if squared else dist**2))


class Stable(cov.Stationary):
    def full(self, X, Xs=None):
        return 2 * pt.exp(-(self.euclidean_dist(*self._slice(X, Xs)) ** 1.5))


def seasonal(a, b, c):
    season = cov.Periodic(1, 1.0, c) * cov.Matern52(1, a)
    return 4 * cov.ExpQuad(1, b) + season + cov.RatQuad(1, c, a) + 0.5


# The kernel, from two length scales and a shape parameter; the grid; and the bases that it takes.
CASES = {
    "ExpQuad": (lambda a, b, c: cov.ExpQuad(1, a), [(60,)], "Waves"),
    "long axis": (lambda a, b, c: cov.Matern32(1, a) + cov.Matern12(1, b), [(2001,)], "Waves"),
    "RatQuad": (lambda a, b, c: cov.RatQuad(1, c**3, a), [(150,), 0.1], "Waves"),
    "powers": (
        lambda a, b, c: cov.Exponential(1, a) ** c + cov.RatQuad(1, c, b) ** c,
        [(90,)],
        "Waves",
    ),
    "square": (lambda a, b, c: cov.Matern52(1, a) ** 2 * cov.ExpQuad(1, b) ** c, [(90,)], "Waves"),
    "image": (lambda a, b, c: cov.Matern52(2, [a, b]), [(33, 40), (1, 0.5)], "Waves Waves"),
    "separable": (lambda a, b, c: cov.ExpQuad(2, [a, b]), [(64, 64)], "Waves Waves"),
    "volume": (lambda a, b, c: cov.Matern32(3, [a, b, a]), [(9, 10, 11)], "Waves Waves Waves"),
    "small volume": (lambda a, b, c: cov.ExpQuad(3, a), [(5, 6, 7)], "Cholesky " * 3),
    "space and time": (
        lambda a, b, c: (
            cov.Matern32(3, a, active_dims=[0, 2]) * cov.Matern12(3, b, active_dims=[1])
        ),
        [(3, 70, 4)],
        "Cholesky Waves",
    ),
    "additive": (
        lambda a, b, c: cov.Matern32(2, a, active_dims=[0]) + cov.ExpQuad(2, b, active_dims=[1]),
        [(30, 40)],
        "Waves Waves",
    ),
    "seasonal": (seasonal, [(528,), 1 / 12], "Waves Waves"),
    "odd cycle": (
        lambda a, b, c: cov.Matern32(2, [a, b]) * cov.Periodic(2, 3.5, c, active_dims=[0]),
        [(101, 20)],
        "Waves Waves",
    ),
    "cycle": (
        lambda a, b, c: cov.Kron([cov.WrappedPeriodic(cov.Matern12(1, c), 7), cov.Cosine(1, 30.5)]),
        [(40, 400)],
        "Harmonics Harmonics",
    ),
    "two periods": (
        lambda a, b, c: cov.Periodic(2, np.array([np.pi, 4]), c) * cov.ExpQuad(2, [a, b]),
        [(45, 200)],
        "Cholesky Waves",
    ),
    "weeks": (lambda a, b, c: cov.Periodic(1, 52.1775, c), [(300,)], "Cholesky"),
    "any period": (
        lambda a, b, c: cov.Periodic(1, 2 + a, c) + cov.Cosine(1, b),
        [(40,)],
        "Cholesky",
    ),
    "own kernel": (lambda a, b, c: Cauchy(2, [a, b]), [(7, 9)], "Cholesky"),
    "own image": (lambda a, b, c: Cauchy(2, [a, b]) + c * Stable(2, a), [(41, 50)], "Waves Waves"),
    "any power": (lambda a, b, c: cov.Matern32(2, a) ** 1.5, [(41, 41)], "Waves Waves"),
    "one row": (lambda a, b, c: cov.Matern32(2, [a, b]), [(1, 80)], "Waves"),
}
QUICK = ("ExpQuad", "long axis", "image")
EACH_CASE = [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
SCALES = st.floats(-2, 7).map(lambda power: 10.0**power)
SHAPES = st.floats(-1.3, 1.3).map(lambda power: 10.0**power)


class Field:
    """The field is A @ noise, where A depends on the parameters."""

    def __init__(self, build, arguments):
        self.parameters = pt.dscalars("a", "b", "c")
        with pm.Model() as model:
            self.kernel = build(*self.parameters)
            self.gp = bo.GridGP(self.kernel, *arguments)
            field = self.gp.prior("f")
        self.noise = model["f_rotated_"].type()
        self.field = graph_replace(field, {model["f_rotated_"]: self.noise})
        self.cotangent = self.field.type()

    def compile(self, inputs, outputs, mode=INTERPRETED):
        inputs = [*self.parameters, *inputs]
        return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")

    @cached_property
    def covariance_with(self):
        row = pytensor.grad(None, self.noise, known_grads={self.field: self.cotangent})
        zeros = {self.noise: pt.zeros(self.noise.type.shape)}
        row = graph_replace(row, zeros, strict=False)
        return self.compile([self.cotangent], graph_replace(self.field, {self.noise: row}))

    @cached_property
    def kernel_at(self):
        lags = pt.dmatrix()
        return self.compile([lags], self.kernel(lags, np.zeros((1, len(self.gp.shape))))[:, 0])

    def with_gradients(self, mode=INTERPRETED):
        total, free = (self.field * self.cotangent).sum(), [*self.parameters, self.noise]
        gradients = pytensor.grad(total, free, disconnected_inputs="ignore")
        return self.compile([self.noise, self.cotangent], [total, *gradients], mode)

    def random_arrays(self):
        rng = np.random.default_rng(0)
        return rng.normal(size=self.gp.embedding_shape), rng.normal(size=self.gp.shape)


@cache
def field_of(case):
    return Field(*CASES[case][:2])


@pytest.mark.parametrize("case", EACH_CASE)
def test_each_term_takes_its_construction(case):
    components = field_of(case).gp._construction._components
    kinds = [type(basis).__name__ for component in components for basis in component.bases]
    assert kinds == CASES[case][2].split()


@pytest.mark.parametrize("case", EACH_CASE)
@settings(max_examples=15)
@given(a=SCALES, b=SCALES, c=SHAPES, place=st.floats(0, 1))
def test_the_covariance_at_any_parameters(case, a, b, c, place):
    field = field_of(case)
    shape, spacing = field.gp.shape, field.gp.spacing
    cells = np.indices(shape).reshape(len(shape), -1).T
    chosen = round(place * (len(cells) - 1))
    got = field.covariance_with(a, b, c, (np.arange(len(cells)) == chosen).reshape(shape) * 1.0)
    expected = field.kernel_at(a, b, c, (cells - cells[chosen]) * np.array(spacing))
    assert_allclose(got.ravel(), expected, rtol=0, atol=TOLERANCE * expected[chosen])


SMOOTH = ["ExpQuad", "seasonal", "image"]
SMOOTH += [
    pytest.param(case, marks=pytest.mark.extra)
    for case in ("long axis", "RatQuad", "odd cycle", "space and time")
]


@pytest.mark.slow
@pytest.mark.parametrize("case", SMOOTH)
def test_the_map_is_continuous_and_its_gradients_are_right(case):
    """Along a path through all scales, each change of the field is the integral of its slope."""
    field, logs = field_of(case), np.linspace(-2, 9, 221)
    function, arrays = field.with_gradients(), field.random_arrays()
    rates = np.array([1.0, 0.7, 0.2])
    values, slopes = [], []
    for parameters in np.exp(logs[:, None] * rates):
        value, *gradients, by_noise = function(*parameters, *arrays)
        assert_allclose(np.sum(by_noise * arrays[0]), value, rtol=1e-8, atol=1e-8)
        values.append(value)
        slopes.append(np.sum(np.array(gradients) * parameters * rates))
    values, slopes = np.array(values), np.array(slopes)
    by_simpson = (slopes[:-2] + 4 * slopes[1:-1] + slopes[2:]) * (logs[1] - logs[0]) / 3
    assert_allclose(values[2:] - values[:-2], by_simpson, atol=2e-3 * abs(slopes).max())


@pytest.mark.parametrize("ls", [3.0, 6.0, 12.0])
def test_the_level_of_an_image_rests_on_a_few_free_variables(ls):
    """A diagonal mass matrix can then adapt to data that fix it."""
    field = field_of("image")
    *_, slopes = field.with_gradients()(2 * ls, ls, 1.0, *map(np.ones_like, field.random_arrays()))
    assert np.sort(slopes.ravel() ** 2)[-4:].sum() > 0.8 * np.sum(slopes**2)


@pytest.mark.parametrize("shape", [(3, 76, 1), (2, 76, 5)])
def test_the_rotation_is_one_and_has_its_formula(shape):
    x = np.random.default_rng(0).normal(size=shape)
    rotated = from_modes(pt.constant(x), 1, 16).owner.inputs[0]
    formula = rotated.owner.op.formula(*rotated.owner.inputs)
    got, by_formula = pytensor.function([], [rotated, *formula], mode=INTERPRETED)()
    assert_close(got, by_formula, 1e-12)
    assert_close(np.linalg.norm(got, axis=1), np.linalg.norm(x, axis=1), 1e-12)


def test_the_spectrum_does_not_jump_where_its_formula_changes():
    precisions = np.array([[1 - 1e-12], [1 + 1e-12]]) / 2.7**2
    nodes = nodes_for(64)
    offset = nodes.frequencies[0] ** 2 / 30
    wide, narrow = gaussian_spectra(np.ones((2, 1)), precisions - offset, *nodes).eval(
        mode=INTERPRETED
    )
    assert_allclose(wide, narrow, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize(
    ("case", "mode"),
    [
        pytest.param("seasonal", "JAX", marks=pytest.mark.slow),
        pytest.param("weeks", "JAX", marks=pytest.mark.extra),
        pytest.param("image", "JAX", marks=pytest.mark.extra),
        pytest.param("image", "NUMBA", marks=pytest.mark.extra),
        pytest.param("seasonal", "NUMBA", marks=pytest.mark.extra),
        pytest.param("space and time", "NUMBA", marks=pytest.mark.extra),
        pytest.param("space and time", "JAX", marks=pytest.mark.extra),
        pytest.param("seasonal", "CVM", marks=pytest.mark.extra),
    ],
)
def test_the_back_ends_agree(case, mode):
    field = field_of(case)
    point = (3.0, 20.0, 0.2, *field.random_arrays())
    results = (field.with_gradients(each)(*point) for each in (mode, INTERPRETED))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-4 if case == "weeks" else 1e-7)  # its matrix is nearly singular


@pytest.mark.slow
@pytest.mark.parametrize("cells", [1, 2, 17, 50])
def test_schurs_algorithm_and_its_gradients(cells):
    rng = np.random.default_rng(0)
    arrays = [2 * 0.8 ** np.arange(cells) * np.cos(np.arange(cells)), rng.normal(size=(2, cells))]
    inputs, op = [pt.tensor(shape=array.shape) for array in arrays], ToeplitzProduct(device="cpu")
    results = []
    for field in (op(*inputs), *op.formula(*inputs)):
        outputs = [field, *pytensor.grad(pt.sin(field).sum(), inputs)]
        results.append(pytensor.function(inputs, outputs, mode=INTERPRETED)(*arrays))
    assert_close(results[0][0], arrays[1] @ linalg.cholesky(linalg.toeplitz(arrays[0])), 1e-12)
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-11)


@pytest.mark.parametrize(("count", "cells"), [(3, 7), (3, 8), (201, 5), (201, 131)])
def test_waves_of_any_frequencies_have_their_covariance(count, cells):
    frequencies = np.append(np.random.default_rng(0).uniform(0, np.pi, count - 2), [0, np.pi])
    waves = sum_waves(pt.constant(np.eye(2 * count)), frequencies, cells, "cpu")
    formula = waves.owner.op.formula(*waves.owner.inputs)
    basis, by_formula = pytensor.function([], [waves, *formula], mode=INTERPRETED)()
    expected = np.cos(np.outer(np.arange(cells), frequencies)).sum(axis=1)
    assert_close(basis @ basis.T, linalg.toeplitz(expected), 1e-9)
    assert_close(by_formula, basis, 1e-10)
